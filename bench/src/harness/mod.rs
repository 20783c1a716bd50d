//! What the workloads share: their data, their instruments, and the report.

pub mod dataset;
pub mod figures;
pub mod meter;
pub mod plots;
pub mod probe;
pub mod servers;
pub mod topics;
