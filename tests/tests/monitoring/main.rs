//! Metrics, rules, dashboards and `status --watch`, with a real Prometheus.

mod dashboards;
mod files;
mod lag;
mod panels;
mod prometheus;
mod watch;

// Other suites own these, and use more of them than this one does.
#[allow(dead_code)]
#[path = "../upkeep/broker.rs"]
mod broker;
#[allow(dead_code)]
#[path = "../search/support.rs"]
mod search;
#[allow(dead_code)]
#[path = "../helm/tools.rs"]
mod tools;
#[allow(dead_code)]
#[path = "../upkeep/support.rs"]
mod upkeep;
