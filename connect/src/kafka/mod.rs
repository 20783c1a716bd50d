//! Kafka: clients, topics, and reading what a partition holds. All of it blocks; async callers go through
//! [`Kafka::blocking`].

mod abilities;
mod admin;
mod client;
mod complaint;
mod control;
mod describe;
mod durability;
mod handle;
mod hanging;
mod headers;
mod inspection;
mod oauth;
mod provision;
mod reader;
mod reporter;
mod security;
mod tokens;
mod topics;

pub(crate) use client::check_settings;
pub use client::{Kafka, KafkaEndpoint, REQUEST_TIMEOUT, TRANSACTION_TIMEOUT};
pub use control::{ControlRecords, parse_manifest};
pub use describe::TopicInfo;
pub use handle::Client;
pub use headers::{Damaged, EventHeaders, control_record, summed_record};
pub use inspection::Inspection;
pub use provision::NewTopics;
pub use reader::{PartitionReader, Reach};
pub use reporter::Reporter;
pub use topics::TopicKind;
