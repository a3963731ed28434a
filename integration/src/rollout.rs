//! The experiment that the tests, the demo and the benchmark share: a rollout under load, behind an
//! HAProxy that learns of each removal late.

use crate::load::Requests;
use crate::{App, Haproxy, Load, Scenario, Spec, sleep};

pub const REQUESTS_PER_SECOND: f64 = 60.0;
/// Long enough for a history that has forgotten the silence before the load began.
pub const FULL_HISTORY: f64 = 85.0;

#[derive(Clone, Copy)]
pub struct Plan {
    /// To all pods together.
    pub per_second: f64,
    pub lag: f64,
    /// The seconds of load before the rollout.
    pub warm_up: f64,
}

pub struct Rollout {
    pub pods: Vec<Timeline>,
    /// In the same order.
    pub names: Vec<String>,
    pub requests: Requests,
}

/// One old pod's times.
#[derive(Clone, Copy, Debug)]
pub struct Timeline {
    pub deleted: f64,
    pub let_go: f64,
    pub signalled: f64,
    /// 0 if it had none.
    pub last_request: f64,
}

impl Rollout {
    /// Of a new, busy app with an Ingress.
    pub fn run(scenario: &Scenario, spec: Spec, lag: f64) -> Self {
        Self::of(
            &scenario.deploy(spec.ingress()),
            Plan { per_second: REQUESTS_PER_SECOND, lag, warm_up: 1.0 },
        )
    }

    pub fn of(app: &App, plan: Plan) -> Self {
        Self::seeded(app, plan, fastrand::u64(..))
    }

    pub fn seeded(app: &App, plan: Plan, seed: u64) -> Self {
        let (scenario, haproxy) = (app.scenario, Haproxy::before(app, plan.lag));
        let load = Load::seeded(haproxy.address, plan.per_second, seed);
        sleep(plan.warm_up);
        let old = app.roll();
        let let_go: Vec<f64> = old.iter().map(|pod| haproxy.removed_at(pod)).collect();
        sleep(1.0);
        let requests = load.finish();
        let pods = old.iter().zip(let_go).map(|(pod, let_go)| Timeline {
            deleted: scenario.deleted_at(pod),
            let_go,
            signalled: scenario.signalled_at(pod),
            last_request: requests.last_to(pod).unwrap_or_default(),
        });
        Self { pods: pods.collect(), names: old, requests }
    }

    /// The longest that a pod outlived its place in the balancer. Negative if all stopped too soon.
    pub fn outlived(&self) -> f64 {
        self.pods.iter().map(|pod| pod.signalled - pod.let_go).fold(f64::MIN, f64::max)
    }

    /// The longest from a pod's last request, or from the end of `settle` if that is later, to its SIGTERM.
    pub fn slack(&self, settle: f64) -> f64 {
        self.pods
            .iter()
            .map(|pod| pod.signalled - pod.last_request.max(pod.deleted + settle))
            .fold(f64::MIN, f64::max)
    }
}
