//! Things that go wrong on a node that is `installed`, and things that its operator does.

use crate::installed::UNINSTALL;
use crate::{Node, sleep, wait_until};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    ProxyKilled,
    /// SIGSTOP, until a watchdog notices.
    ProxyFrozen,
    /// With `systemctl`, as is the next.
    ProxyStopped,
    ProxyRestarted,
    Upgraded,
    Uninstalled,
    AgentKilled,
    /// It stays away until `mend`.
    AgentAway,
    KubeletRestarted,
    ContainerdRestarted,
    /// The node's packets to the API server vanish for 12 s.
    ApiUnreachable,
    /// The kubelet's connection breaks while the proxy lives on. It needs a wired node.
    ConnectionCut,
    /// The stop comes while systemd waits to restart it.
    ProxyKilledAndStopped,
    /// The bypass unit looks at the proxies, as it may long after a crash on a busy node.
    BypassIsLate,
}

impl Fault {
    /// Those that the soak draws from.
    pub const ALL: [Self; 12] = [
        Self::ProxyKilled,
        Self::ProxyFrozen,
        Self::ProxyStopped,
        Self::ProxyRestarted,
        Self::Upgraded,
        Self::Uninstalled,
        Self::AgentKilled,
        Self::AgentAway,
        Self::KubeletRestarted,
        Self::ContainerdRestarted,
        Self::ApiUnreachable,
        Self::ConnectionCut,
    ];

    /// Returns false if there was nothing to strike, as can be after another fault.
    #[must_use]
    pub fn inject(self, node: &Node) -> bool {
        let struck = node.succeeds(match self {
            Self::ProxyKilled => "systemctl kill -s KILL 'drainhold-proxy-*'",
            Self::ProxyFrozen => "systemctl kill --kill-whom=main -s STOP 'drainhold-proxy-*'",
            Self::ProxyStopped => "systemctl stop --no-block 'drainhold-proxy-*'",
            Self::ProxyRestarted => "systemctl restart --no-block 'drainhold-proxy-*'",
            Self::ProxyKilledAndStopped => {
                "unit=$(systemctl show -P Id 'drainhold-proxy-*'); systemctl kill -s KILL $unit
                 while [ $(systemctl show -P SubState $unit) = running ]; do :; done
                 while [ $(systemctl show -P SubState $unit) = stop-post ]; do :; done
                 systemctl stop --no-block $unit"
            }
            Self::BypassIsLate => "systemctl start --no-block drainhold-bypass",
            Self::Upgraded => {
                node.install();
                return true;
            }
            Self::Uninstalled => UNINSTALL,
            Self::AgentKilled => "systemctl kill -s KILL agent",
            Self::AgentAway => "systemctl kill -s KILL agent; systemctl stop agent",
            Self::KubeletRestarted => "systemctl restart kubelet",
            Self::ContainerdRestarted => "systemctl restart containerd",
            Self::ApiUnreachable => {
                "nft 'add table ip cut; add chain ip cut out { type filter hook output priority 0; };
                      add rule ip cut out tcp dport 6443 drop'"
            }
            Self::ConnectionCut => {
                "pid=$(systemctl show -P MainPID wire); kill -9 $(cat /proc/$pid/task/$pid/children)"
            }
        });
        if self == Self::ApiUnreachable {
            sleep(12.0);
            node.run("nft delete table ip cut");
        }
        struck
    }

    /// Whether the operator has asked for the node to be left unprotected.
    pub fn removes_the_proxy(self) -> bool {
        matches!(self, Self::ProxyStopped | Self::Uninstalled)
    }
}

/// Returns when the node is protected again. Only a proxy that was told to go is given any help.
pub fn mend(node: &Node, faults: &[Fault]) {
    node.run("systemctl start agent");
    if faults.iter().any(|fault| fault.removes_the_proxy())
        || (faults.len() > 1 && faults.contains(&Fault::ProxyRestarted))
    {
        // This also spares the wait for a proxy that stays on after a second fault.
        node.install();
    }
    wait_until("the proxies that are leaving to go", || node.proxies() == ["active"]);
    if faults.iter().any(|fault| fault.removes_the_proxy()) {
        node.run("systemctl restart kubelet");
    }
    wait_until("the kubelet to use the proxy", || node.kubelet_uses_proxy());
    node.wait_until_protected();
    // Or the starts of many rounds would add up to a bypass.
    node.run("systemctl reset-failed");
}
