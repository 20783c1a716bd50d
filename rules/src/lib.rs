//! Tidemark's decisions, with no I/O and no clock. The stages observe the servers, ask these rules,
//! and carry out the answer.

pub mod archive;
pub mod backoff;
pub mod batching;
pub mod choice;
pub mod comparison;
pub mod frontier;
pub mod fusion;
pub mod guard;
pub mod ledger;
pub mod loads;
pub mod ownership;
pub mod pace;
pub mod pins;
pub mod provenance;
pub mod query;
pub mod reclaim;
pub mod recovery;
pub mod replicas;
pub mod reservation;
pub mod snapshot;
pub mod space;
pub mod suspension;
pub mod verdict;
pub mod versions;

/// A position in the outbox. Zero lies before the first row.
pub type Seq = i64;
