//! drainhold's commands, run as people run them: as a kubectl plugin.

use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::Value;

use crate::{Lab, Scenario, wait_until};

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:?}"))
    }
}

impl Lab {
    /// Runs a line in a shell that has `kubectl`, and `kubectl drainhold`, set up for this cluster.
    pub fn shell(&self, line: &str) -> Ran {
        Ran::of(&mut self.shell_command(line))
    }

    pub fn shell_command(&self, line: &str) -> Command {
        // It is there already after the first time.
        let _ = symlink("drainhold", self.dir.join("kubectl-drainhold"));
        let path = format!("{}:{}/bin:/usr/bin:/bin", self.dir.display(), self.tools.display());
        let mut shell = Command::new("/bin/sh");
        shell
            .env_clear()
            .env("PATH", path)
            .env("HOME", &self.dir)
            .env("KUBECONFIG", self.dir.join("kubeconfig"));
        shell.args(["-ec", line]);
        shell
    }
}

impl Scenario {
    /// Returns the flag for a kubeconfig that has this role in this namespace, and nothing else.
    pub fn tenant(&self, role: &str) -> String {
        let account = format!("--serviceaccount={}:default", self.namespace);
        self.kubectl(&["create", "rolebinding", role, "--clusterrole", role, &account]);
        let (token, file) =
            (self.kubectl(&["create", "token", "default"]), self.lab.dir.join(&self.namespace));
        std::fs::copy(self.lab.dir.join("kubeconfig"), &file).unwrap();
        let flag = format!("--kubeconfig={}", file.display());
        self.lab.kubectl(&["config", &flag, "set-credentials", "admin", "--token", token.trim()]);
        let look = format!("kubectl {flag} -n {} get pods", self.namespace);
        wait_until("the role to apply", || self.lab.shell(&look).code == 0);
        flag
    }
}
