//! Everything that Tidemark stores or sends, each stated once: the type mapping, the Avro schemas, the
//! records in Kafka, the codecs between them, and the SQL for both databases. Nothing here does I/O.

pub mod absence;
pub mod archive;
pub mod binding;
pub mod casts;
pub mod clickhouse;
pub mod codec;
pub mod defaults;
pub mod derived;
pub mod evolve;
pub mod filter;
pub mod fit;
mod joins;
pub mod keyless;
pub mod layout;
pub mod names;
pub mod outline;
pub mod partitions;
pub mod patterns;
pub mod postgres;
pub mod records;
pub mod selection;
pub mod serving;
pub mod source;
pub mod spec;
pub mod stream;
pub mod types;
pub mod value;
pub mod wire;

/// The version of events, manifests and schema records in Kafka.
pub const KAFKA_FORMAT: u32 = 2;
/// The version of the tables in ClickHouse.
pub const CLICKHOUSE_FORMAT: u32 = 2;

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}
