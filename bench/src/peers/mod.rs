//! The products that are measured beside Tidemark.

mod debezium;
mod kafka_engine;

pub use debezium::{Connect, Connector};
pub use kafka_engine::KafkaEngine;
