//! ClickHouse: the client, the streams' tables, and the books that say what those hold.

mod archive;
mod books;
mod client;
mod cluster;
mod digests;
mod errors;
mod heartbeats;
mod history;
mod layouts;
mod making;
mod owner;
mod parked;
mod server;
mod showing;
mod statements;
mod suspensions;
mod swap;
mod tables;
mod views;

pub use books::{Books, CONSISTENT, COVERED, Hole, LedgerEntry, SERVED, SETTLED};
pub use client::ClickHouse;
pub use cluster::Replicas;
pub use digests::Digests;
pub use heartbeats::{HeartbeatRow, Recorded};
pub use history::HistoryTables;
pub use parked::{PARKED, ParkedRecord, ParkedState};
pub use server::Abilities;
pub use tables::Table;
