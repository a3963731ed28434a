//! The commands that people run to see what drainhold does, or would do. Only `test` changes anything.

mod api;
mod check;
mod explain;
mod nodes;
mod status;
mod test;
mod text;
mod timeline;
mod told;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Find what drops requests, in a cluster or in manifests. Exits with 1 on a risk
    Check(check::Flags),
    /// Roll a small app under load, with and without the hold. Exits with 1 if the hold did not protect it
    Test(test::Flags),
    /// Show which nodes are protected, their mode, and the holds under way. Exits with 1 if one is not
    Status(status::Flags),
    /// Draw one pod's stop as a timeline, during its hold or afterwards
    Explain(explain::Flags),
    #[command(hide = true)]
    TestApp(test::app::Flags),
    #[command(hide = true)]
    TestClient(test::client::Flags),
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
enum Output {
    /// Text, with long lists cut short
    Text,
    /// Text, with every node, hold and finding
    Wide,
    Json,
}

/// What a command found.
trait Report: serde::Serialize {
    fn text(&self, wide: bool) -> String;
    fn passed(&self) -> bool;
}

impl Command {
    /// Scripts can tell bad news, 1, from no news, 2.
    pub async fn run(self) -> ExitCode {
        let passed = match self {
            Self::Check(flags) => check::run(&flags).await.and_then(|report| print(&report, flags.output)),
            Self::Test(flags) => test::run(&flags).await.and_then(|report| print(&report, flags.output)),
            Self::Explain(flags) => {
                explain::run(&flags).await.and_then(|report| print(&report, flags.output))
            }
            Self::TestApp(flags) => test::app::run(flags).await.map(|()| true),
            Self::TestClient(flags) => test::client::run(flags).await.map(|()| true),
            Self::Status(flags) => status::run(&flags).await.and_then(|report| print(&report, flags.output)),
        };
        passed.map(|passed| u8::from(!passed).into()).unwrap_or_else(|error| {
            eprintln!("drainhold: {}", text::printable(&format!("{error:#}")));
            2.into()
        })
    }
}

fn print(report: &impl Report, output: Output) -> anyhow::Result<bool> {
    let text = match output {
        Output::Json => serde_json::to_string_pretty(report)? + "\n",
        _ => report.text(output == Output::Wide),
    };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(report.passed()),
    }
}
