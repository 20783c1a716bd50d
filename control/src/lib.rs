//! The pipeline's state, and the only code with SQL on its PostgreSQL tables: how it is set up and migrated, whose
//! it is, what work is pending, and whether the copy is whole.

pub mod archive;
pub mod assess;
pub mod capture;
mod context;
pub mod discovery;
mod key_lists;
mod late_rows;
pub mod lease;
pub mod loads;
mod lockers;
pub mod matching;
pub mod migrations;
mod outbox;
pub mod ownership;
pub mod passes;
mod pipeline;
mod resyncs;
mod secrets;
pub mod setup;
mod store;
mod streams;
mod survey;
pub mod suspensions;
pub mod tables;

pub use context::Context;
pub use key_lists::{KeyList, Requeued};
pub use lockers::Lockers;
pub use outbox::{Blocker, Gap, Guard};
pub use pipeline::PipelineState;
pub use resyncs::Resync;
pub use store::{Store, Transaction};
pub use streams::{StreamCache, StreamState};
pub use survey::{Survey, Surveyed, no_such_stream};
