//! `drainhold status`: each node's state, and the holds under way.

mod local;
mod namespaces;
mod sidecars;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use super::api;
use super::nodes::{self, Node};
use super::text::{count, printable, table};
use super::{Output, Report};
use crate::hold::Mode;
use crate::socket;
use crate::status::{Action, AgentStatus, Hold, NodeState};

const AT_ONCE: usize = 64;
/// Where a firewall drops the API server's calls to pods, every agent takes its whole time.
const ASK_ALL: Duration = Duration::from_secs(20);

#[derive(clap::Args, Debug)]
#[group(id = "status")]
pub struct Flags {
    /// Show only this namespace's holds, and the nodes that run its pods. The role `view` there is enough
    #[arg(short, long, env = "DRAINHOLD_NAMESPACE", value_name = "NAME", value_parser = api::namespace)]
    namespace: Option<String>,

    /// How the report is written
    #[arg(short, long, env = "DRAINHOLD_OUTPUT", default_value = "text", ignore_case = true)]
    pub(super) output: Output,

    /// Look at this host alone, without the API server. On a node, that is also what happens when the
    /// cluster cannot be read
    #[arg(long, env = "DRAINHOLD_LOCAL", value_parser = clap::builder::BoolishValueParser::new())]
    local: bool,

    /// The agent's socket, on a node
    #[arg(long, env = "DRAINHOLD_AGENT", value_name = "PATH", value_parser = socket::parse)]
    #[arg(default_value = crate::api::DEFAULT_SOCKET)]
    agent: PathBuf,

    #[command(flatten)]
    cluster: api::Flags,
}

#[derive(Serialize, Default)]
pub struct Status {
    nodes: Vec<NodeStatus>,
    sidecars: Vec<sidecars::SidecarPod>,
    namespaces: Vec<namespaces::OwnMode>,
    /// Whether the user may not read the nodes, so that only Events tell of holds.
    from_events: bool,
    /// It is of one namespace, which need not have a pod.
    #[serde(skip)]
    may_have_no_node: bool,
}

/// The optional parts are known only if the agent answered.
#[derive(Serialize, Debug)]
struct NodeStatus {
    #[serde(flatten)]
    node: Node,
    agent_version: Option<String>,
    proxy_version: Option<String>,
    holds: Option<Vec<Hold>>,
    actions: Option<Vec<Action>>,
    /// Why it did not.
    agent_error: Option<String>,
}

pub async fn run(flags: &Flags) -> anyhow::Result<Status> {
    let here = async || {
        let node = local::look(&flags.agent).await?;
        anyhow::Ok(Status { nodes: vec![node], ..Status::default() }.within(flags.namespace.as_deref()))
    };
    if flags.local {
        return here().await;
    }
    match of_cluster(&flags.cluster, flags.namespace.as_deref()).await {
        Err(error) if !flags.cluster.is_explicit() && local::is_node(&flags.agent).await => {
            eprintln!("drainhold: showing this node alone: {}", printable(&error.to_string()));
            here().await
        }
        status => status,
    }
}

async fn of_cluster(flags: &api::Flags, namespace: Option<&str>) -> anyhow::Result<Status> {
    let server = &flags.connect().await?;
    let mut nodes = nodes::list(server, flags.install_namespace.as_deref()).await;
    let all = namespaces::list(server, namespace).await?;
    let mut status = Status {
        sidecars: sidecars::list(server, &all).await?,
        namespaces: all.iter().filter_map(namespaces::own_mode).collect(),
        ..Status::default()
    };
    if let Some(namespace) = namespace {
        let pods =
            server.list("pods", Api::<core::Pod>::namespaced(server.client.clone(), namespace), None).await?;
        let used: HashSet<_> = pods.iter().filter_map(|pod| pod.spec.as_ref()?.node_name.as_ref()).collect();
        nodes.iter_mut().for_each(|nodes| nodes.retain(|node| used.contains(&node.name)));
        let refusal = nodes.as_ref().err().and_then(|error| error.downcast_ref::<api::Error>());
        if refusal.is_some_and(|error| error.code == Some(403)) {
            let holds = namespaces::holds(server, namespace, &pods).await?;
            let nodes = BTreeSet::from_iter(used).into_iter().map(|name| NodeStatus::unseen(name, &holds));
            return Ok(Status { nodes: nodes.collect(), from_events: true, ..status });
        }
    }
    let end = Instant::now() + ASK_ALL;
    let asked = stream::iter(nodes?).map(async |node| {
        let Some(pod) = &node.pod else { return NodeStatus::new(node, None) };
        let answer = timeout_at(end, nodes::ask(server, pod)).await;
        NodeStatus::new(node, Some(answer.context("no answer").flatten()))
    });
    status.nodes = asked.buffer_unordered(AT_ONCE).collect().await;
    status.nodes.sort_by(|a, b| (a.node.state, &a.node.name).cmp(&(b.node.state, &b.node.name)));
    Ok(status.within(namespace))
}

impl NodeStatus {
    /// Of a node that the user may not read. `holds` has each with its node.
    fn unseen(name: &str, holds: &[(String, Hold)]) -> Self {
        let (state, detail) = (NodeState::Unknown, "you may not read nodes".into());
        let node = Node { name: name.into(), state, detail, kubelet_version: None, mode: None, pod: None };
        let holds = holds.iter().filter(|(node, _)| node == name).map(|(_, hold)| hold.clone());
        Self { holds: Some(holds.collect()), ..Self::new(node, None) }
    }

    /// `node` is what the host says, which may be seconds old. The agent knows who is connected now.
    fn new(mut node: Node, answer: Option<anyhow::Result<AgentStatus>>) -> Self {
        let (agent, agent_error) = match answer.transpose() {
            Ok(agent) => (agent, None),
            Err(error) => (None, Some(error.to_string())),
        };
        let Some(agent) = agent else {
            return Self {
                node,
                agent_version: None,
                proxy_version: None,
                holds: None,
                actions: None,
                agent_error,
            };
        };
        use NodeState::{KubeletNotConnected, Protected};
        let (state, detail) = match (node.state, agent.state) {
            (NodeState::Bypassed, _) => (node.state, node.detail),
            _ if node.only_observes() => {
                (node.state, Some(agent.caveat()).filter(|text| !text.is_empty()).unwrap_or(node.detail))
            }
            (_, Protected) if agent.mode != Mode::Hold => {
                (NodeState::NotHolding, format!("the mode is {}", agent.mode))
            }
            // An upgrade that failed has left the old proxy in charge.
            (NodeState::NotInstalled, Protected) => (NodeState::Protected, node.detail),
            (_, Protected) => (NodeState::Protected, agent.caveat()),
            (NodeState::NotInstalled | NodeState::Unsupported, _)
            | (NodeState::KubeletNotConfigured, KubeletNotConnected) => (node.state, node.detail),
            (_, KubeletNotConnected) => (
                NodeState::KubeletNotConnected,
                "the kubelet is not connected to the proxy; restart it".into(),
            ),
            _ => (NodeState::ProxyAway, "the agent has not heard from the proxy".into()),
        };
        (node.state, node.detail, node.mode) = (state, detail, Some(agent.mode));
        Self {
            node,
            agent_version: Some(agent.agent_version),
            proxy_version: agent.proxy_version,
            holds: Some(agent.holds),
            actions: Some(agent.actions),
            agent_error,
        }
    }
}

impl Status {
    fn within(mut self, namespace: Option<&str>) -> Self {
        let is_in = |other: &str| namespace.is_none_or(|namespace| namespace == other);
        let own = self.namespaces.iter().find(|own| Some(&*own.name) == namespace).map(|own| own.mode);
        self.may_have_no_node = namespace.is_some();
        for status in &mut self.nodes {
            status.node.set_namespace_mode(own);
            status.holds.iter_mut().for_each(|holds| holds.retain(|hold| is_in(&hold.namespace)));
            status.actions.iter_mut().for_each(|actions| actions.retain(|action| is_in(&action.namespace)));
        }
        self
    }

    fn has_only_sidecars(&self) -> bool {
        !self.from_events
            && !self.sidecars.is_empty()
            && self.nodes.iter().all(|status| status.node.pod.is_none())
    }
}

impl Report for Status {
    fn text(&self, wide: bool) -> String {
        let modes = self.namespaces.iter().map(|own| [own.name.clone(), own.mode.to_string()]);
        let modes = table(["NAMESPACE", "OWN MODE"], modes, wide);
        if self.has_only_sidecars() {
            return modes + &sidecars::text(&self.sidecars, wide);
        }
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let rows = self.nodes.iter().map(|status| {
            let Node { name, state, detail, kubelet_version, mode, .. } = &status.node;
            let [agent, proxy, kubelet] =
                [&status.agent_version, &status.proxy_version, kubelet_version].map(|v| or_dash(v.clone()));
            let holds = or_dash(status.holds.as_ref().map(|holds| holds.len().to_string()));
            [
                name.clone(),
                state.to_string(),
                or_dash(mode.map(|mode| mode.to_string())),
                agent,
                proxy,
                kubelet,
                holds,
                detail.clone(),
            ]
        });
        let mut text =
            table(["NODE", "STATE", "MODE", "AGENT", "PROXY", "KUBELET", "HOLDS", "DETAIL"], rows, wide)
                + &modes;

        let holds = self.nodes.iter().flat_map(|s| s.holds.iter().flatten().map(|hold| (&s.node.name, hold)));
        let mut holds: Vec<_> = holds.collect();
        holds.sort_by(|(_, a), (_, b)| b.held_seconds.total_cmp(&a.held_seconds));
        let rows = holds.iter().map(|(node, Hold { namespace, pod, held_seconds, waiting_for })| {
            [
                format!("{namespace}/{pod}"),
                (*node).clone(),
                format!("{held_seconds:.0}s"),
                waiting_for.clone(),
            ]
        });
        text += &table(["POD", "NODE", "HELD", "WAITING FOR"], rows, wide);

        let actions =
            self.nodes.iter().flat_map(|s| s.actions.iter().flatten().map(|action| (&s.node.name, action)));
        let mut actions: Vec<_> = actions.collect();
        actions.sort_by_key(|(_, action)| action.age_seconds);
        let rows = actions.iter().map(|(node, Action { kind, namespace, pod, age_seconds, detail })| {
            let kind = serde_json::json!(kind).as_str().unwrap_or_default().into();
            [format!("{namespace}/{pod}"), (*node).clone(), kind, format!("{age_seconds}s"), detail.clone()]
        });
        text += &table(["POD", "NODE", "ACTION", "AGE", "DETAIL"], rows, wide);

        let mut states = BTreeMap::new();
        self.nodes.iter().for_each(|status| *states.entry(status.node.state).or_insert(0) += 1);
        let protected = states.remove(&NodeState::Protected).unwrap_or(0);
        let others: String = states.iter().map(|(state, number)| format!(", {number} {state}")).collect();
        let (nodes, holds) = (count(self.nodes.len(), "node"), count(holds.len(), "hold"));
        text += &match self.from_events {
            true => format!("{holds} under way, going by Events\n"),
            false => format!("{protected} of {nodes} protected{others}; {holds} under way\n"),
        };

        let mut unasked = self.nodes.iter().filter_map(|s| Some((&s.node.name, s.agent_error.as_ref()?)));
        if let Some((node, error)) = unasked.next() {
            let agents = count(unasked.count() + 1, "agent");
            text += &printable(&format!(
                "{agents} could not be asked, so holds may be missing. On {node}: {error}"
            ));
            text += "\n";
        }
        text + &sidecars::text(&self.sidecars, wide)
    }

    /// Nodes that the DaemonSet leaves out are not its failures, unless that is all of them.
    fn passed(&self) -> bool {
        if self.has_only_sidecars() || self.from_events {
            return self.sidecars.iter().all(sidecars::SidecarPod::is_covered);
        }
        let protected = |status: &NodeStatus| status.node.state == NodeState::Protected;
        (self.nodes.iter().any(protected) || (self.may_have_no_node && self.nodes.is_empty()))
            && self.nodes.iter().all(|s| protected(s) || s.node.pod.is_none())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::cli::nodes::tests::{node, pod};

    fn status(reported: &str, agent: Option<(&str, &str)>) -> NodeStatus {
        let answer = agent.context("forbidden").map(|(state, mode)| {
            let holds =
                json!([{"namespace": "shop", "pod": "web-1", "held_seconds": 4.2, "waiting_for": "quiet"}]);
            let status =
                json!({"node": "a", "state": state, "mode": mode, "agent_version": "2", "holds": holds});
            from_value(status).unwrap()
        });
        NodeStatus::new(Node::new(&node("a", |_| {}), Some(pod(reported, |_| {}))), Some(answer))
    }

    #[test]
    fn the_agent_says_who_is_connected_and_the_installer_says_why_not() {
        for (reported, agent, expected) in [
            ("Protected", Some(("protected", "hold")), NodeState::Protected),
            ("Protected", Some(("protected", "off")), NodeState::NotHolding),
            ("Protected", Some(("kubelet-not-connected", "hold")), NodeState::KubeletNotConnected),
            ("Protected", Some(("proxy-away", "hold")), NodeState::ProxyAway),
            ("AgentAway", Some(("protected", "hold")), NodeState::Protected),
            ("Bypassed", Some(("proxy-away", "hold")), NodeState::Bypassed),
            (
                "KubeletNotConfigured",
                Some(("kubelet-not-connected", "hold")),
                NodeState::KubeletNotConfigured,
            ),
            ("NotInstalled", Some(("proxy-away", "hold")), NodeState::NotInstalled),
            ("AgentAway", None, NodeState::AgentAway),
        ] {
            assert_eq!(status(reported, agent).node.state, expected, "{reported} {agent:?}");
        }
    }

    #[test]
    fn a_thousand_nodes_fit_one_screen_and_agents_that_cannot_be_asked_are_owned_up_to() {
        let nodes =
            (0..1000).map(|number| status("Protected", (number > 1).then_some(("protected", "hold"))));
        let status = Status { nodes: nodes.collect(), ..Status::default() };
        let text = status.text(false);
        assert!(status.passed() && text.lines().count() < 40, "{text}");
        assert!(
            text.contains("1000 of 1000 nodes protected; 998 holds under way\n2 agents could not be asked")
        );
    }
}
