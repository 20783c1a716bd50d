//! Kafka: clients, topics, and reading what a partition holds. All of it blocks; async callers go through
//! [`Kafka::blocking`].

mod client;
mod control;
mod describe;
mod reader;
mod reporter;
mod security;
mod topics;

pub(crate) use client::check_settings;
pub use client::{Kafka, KafkaEndpoint, REQUEST_TIMEOUT};
pub use control::{ControlRecords, parse_manifest};
pub use describe::TopicInfo;
pub use reader::{EventHeaders, PartitionReader, Reach};
pub use reporter::Reporter;
pub use topics::TopicKind;
