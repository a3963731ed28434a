//! Holds a Kubernetes pod's stop until its load balancers have let go.
//!
//! The library exists for the `drainhold` binary and its tests. It is not a stable interface.

pub mod agent;
pub mod api;
pub mod balancer;
mod cgroup;
pub mod cli;
pub mod cluster;
pub mod controller;
pub mod duration;
mod events;
#[cfg(test)]
mod fuzz;
pub mod hold;
pub mod host;
#[cfg(test)]
mod layers;
pub mod log;
mod netlink;
pub mod proxy;
pub mod routes;
mod savings;
mod serve;
pub mod sidecar;
pub mod socket;
mod stand_in;
pub mod status;
pub mod traffic;
