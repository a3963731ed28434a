//! The pods of the namespaces that want sidecars, and how well each is covered.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use kube::{Api, ResourceExt};
use serde::Serialize;

use crate::cli::api::{Error, Server};
use crate::cli::text::{count, table};
use crate::hold::Policy;
use crate::routes::sidecar::{Coverage, is_wanted_in};

#[derive(Serialize, Debug)]
pub struct SidecarPod {
    namespace: String,
    pod: String,
    coverage: &'static str,
    detail: String,
}

/// Someone who may not list their pods is shown none.
pub async fn list(server: &Server, namespaces: &[core::Namespace]) -> Result<Vec<SidecarPod>, Error> {
    let mut all = Vec::new();
    for namespace in namespaces.iter().filter(|namespace| is_wanted_in(namespace)) {
        if Policy::read("namespace", namespace.annotations()).hold == Some(false) {
            continue;
        }
        let api = Api::namespaced(server.client.clone(), &namespace.name_any());
        let read = server.each("pods", api, None, |pod| all.extend(SidecarPod::new(&pod))).await;
        read.or_else(|error| if error.code == Some(403) { Ok(()) } else { Err(error) })?;
    }
    Ok(all)
}

impl SidecarPod {
    fn new(pod: &core::Pod) -> Option<Self> {
        let coverage =
            Some(Coverage::of(pod)).filter(|coverage| !matches!(coverage, Coverage::Skipped(_)))?;
        let (namespace, detail) = (pod.namespace()?, coverage.problem().unwrap_or_default());
        let this = Self { namespace, pod: pod.name_any(), coverage: coverage.name(), detail };
        pod.metadata.deletion_timestamp.is_none().then_some(this)
    }

    pub fn is_covered(&self) -> bool {
        self.detail.is_empty()
    }
}

/// A table of those that are not covered, and a line for all.
pub fn text(pods: &[SidecarPod], wide: bool) -> String {
    let amiss = pods.iter().filter(|pod| !pod.is_covered());
    let mut others = BTreeMap::new();
    amiss.clone().for_each(|pod| *others.entry(pod.coverage).or_insert(0) += 1);
    let others: String = others.iter().map(|(coverage, number)| format!(", {number} {coverage}")).collect();
    let summary = format!(
        "{} of {} covered by a sidecar{others}\n",
        pods.len() - amiss.clone().count(),
        count(pods.len(), "pod")
    );
    let rows =
        amiss.map(|pod| [format!("{}/{}", pod.namespace, pod.pod), pod.coverage.into(), pod.detail.clone()]);
    if pods.is_empty() { String::new() } else { table(["POD", "SIDECAR", "DETAIL"], rows, wide) + &summary }
}
