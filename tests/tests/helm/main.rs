//! The Helm chart, on a real Kubernetes control plane, and what else a release ships.

mod cluster;
mod credentials;
mod examples;
mod kubelet;
mod lifecycle;
mod packaging;
mod release;
mod schedule;
mod standby;
mod strimzi;
mod tools;
mod values;
