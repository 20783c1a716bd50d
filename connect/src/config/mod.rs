//! The configuration file, and the connections that the environment gives.

mod environment;
mod file;
mod tls;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::Duration;

use bytesize::ByteSize;
pub use environment::{Environment, HttpEndpoint};
use serde::Deserialize;
use tidemark_rules::batching::Cadence;
use tidemark_rules::snapshot::Order;
use tidemark_schemas::clickhouse::cluster::Cluster;
use tidemark_schemas::names::{Names, Places};
use tidemark_schemas::patterns::TablesSpec;
use tidemark_schemas::spec::{OutboxSpec, StreamSpec};
pub(crate) use tls::{Pem, TlsSources};
pub use tls::{Tls, tls_failure};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub name: String,
    #[serde(default, rename = "stream")]
    pub streams: Vec<StreamSpec>,
    #[serde(default)]
    pub tables: Vec<TablesSpec>,
    pub outbox: Option<OutboxSpec>,
    #[serde(default)]
    pub producer: ProducerConfig,
    #[serde(default)]
    pub sink: SinkConfig,
    #[serde(default)]
    pub reconciler: ReconcilerConfig,
    #[serde(default)]
    pub kafka: KafkaConfig,
    #[serde(default)]
    pub clickhouse: ClickHouseConfig,
}

impl Config {
    pub fn names(&self) -> Names {
        let ClickHouseConfig { database, cluster, quorum } = self.clickhouse.clone();
        let places = Places { database, topic_template: self.kafka.topic_template.clone() };
        let own_topics =
            self.streams.iter().map(|it| &it.topic).chain(self.tables.iter().map(|it| &it.topic));
        Names::new(&self.name)
            .on(cluster.map(|name| Cluster { name, quorum }))
            .at(places, own_topics.flatten().cloned().collect())
    }
}

const fn count(count: usize) -> NonZeroUsize {
    NonZeroUsize::new(count).expect("defaults are not zero")
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ProducerConfig {
    pub order: Order,
    pub batch_rows: NonZeroUsize,
    #[serde(deserialize_with = "file::size")]
    pub batch_bytes: ByteSize,
    #[serde(with = "humantime_serde")]
    pub flush_interval: Option<Duration>,
    #[serde(deserialize_with = "file::size")]
    pub max_row_bytes: ByteSize,
    #[serde(deserialize_with = "file::size")]
    pub max_outbox_bytes: ByteSize,
    /// Of each suspended stream's keys.
    #[serde(deserialize_with = "file::size")]
    pub max_kept_bytes: ByteSize,
    #[serde(with = "humantime_serde")]
    pub lease: Duration,
    pub load_rows_per_second: Option<NonZeroUsize>,
}

impl ProducerConfig {
    pub fn cadence(&self) -> Cadence {
        let by_work = Cadence { shortest: Duration::from_millis(25), longest: Duration::from_millis(100) };
        self.flush_interval.map_or(by_work, Cadence::fixed)
    }
}

impl Default for ProducerConfig {
    fn default() -> Self {
        Self {
            order: Order::Strict,
            batch_rows: count(20_000),
            batch_bytes: ByteSize::mib(8),
            flush_interval: None,
            max_row_bytes: ByteSize::mib(20),
            max_outbox_bytes: ByteSize::gib(10),
            max_kept_bytes: ByteSize::mib(256),
            lease: Duration::from_secs(5),
            load_rows_per_second: None,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct SinkConfig {
    pub batch_rows: NonZeroUsize,
    #[serde(deserialize_with = "file::size")]
    pub batch_bytes: ByteSize,
    #[serde(with = "humantime_serde")]
    pub flush_interval: Option<Duration>,
}

impl SinkConfig {
    pub fn cadence(&self) -> Cadence {
        let by_work = Cadence { shortest: Duration::from_millis(50), longest: Duration::from_millis(500) };
        self.flush_interval.map_or(by_work, Cadence::fixed)
    }
}

impl Default for SinkConfig {
    fn default() -> Self {
        Self { batch_rows: count(100_000), batch_bytes: ByteSize::mib(16), flush_interval: None }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ReconcilerConfig {
    #[serde(with = "humantime_serde")]
    pub summary_interval: Duration,
    #[serde(with = "humantime_serde")]
    pub full_interval: Duration,
    #[serde(with = "humantime_serde")]
    pub reclaim_interval: Duration,
    pub sample_keys: NonZeroUsize,
    pub chunk_rows: NonZeroUsize,
    pub rows_per_second: Option<NonZeroUsize>,
    pub max_delete_share: f64,
    pub repair: bool,
    /// How long the served watermark may stand still before a comparison is given up.
    #[serde(with = "humantime_serde")]
    pub patience: Duration,
}

impl Default for ReconcilerConfig {
    fn default() -> Self {
        Self {
            summary_interval: Duration::from_secs(60),
            full_interval: Duration::from_secs(6 * 3600),
            reclaim_interval: Duration::from_secs(24 * 3600),
            sample_keys: count(1000),
            chunk_rows: count(50_000),
            rows_per_second: None,
            max_delete_share: 0.2,
            repair: true,
            patience: Duration::from_secs(30),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct KafkaConfig {
    pub partitions: i32,
    pub topic_template: Option<String>,
    /// The broker's default when absent.
    pub replication_factor: Option<i32>,
    /// Settings for the data topics that `init` creates.
    #[serde(deserialize_with = "file::flat_settings")]
    pub topic: BTreeMap<String, String>,
    /// Passed to librdkafka.
    #[serde(deserialize_with = "file::flat_settings")]
    pub properties: BTreeMap<String, String>,
}

impl Default for KafkaConfig {
    fn default() -> Self {
        Self {
            partitions: 4,
            topic_template: None,
            replication_factor: None,
            topic: BTreeMap::new(),
            properties: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ClickHouseConfig {
    pub database: Option<String>,
    pub cluster: Option<String>,
    pub quorum: Option<u8>,
}
