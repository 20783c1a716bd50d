//! ClickHouse's Kafka table engine, which reads Debezium's topic into a ReplacingMergeTree.

use anyhow::Result;

use crate::harness::dataset::{Dataset, TABLE};
use crate::pipeline::{Pipeline, variable};

/// The types that Tidemark gives the same columns.
const COLUMNS: &str = "id Int64, number Int64, revision Int32, amount Nullable(Decimal(12, 2)), status String, \
     updated_at DateTime64(6, 'UTC'), body Nullable(String), __lsn UInt64, __deleted String";

pub struct KafkaEngine<'a> {
    pipeline: &'a Pipeline,
    /// The table with every version.
    pub rows: String,
    settings: String,
}

impl<'a> KafkaEngine<'a> {
    /// The view of the live rows gets the name that Tidemark's would have. Inserts are not synced to disk, which
    /// is the engine's default.
    pub async fn create(dataset: &'a Dataset, topic: &str, consumers: u32, flush_ms: u32) -> Result<Self> {
        let (pipeline, name) = (&dataset.pipeline, &dataset.pipeline.name);
        let rows = format!("{name}.{TABLE}__rows");
        for sql in [
            format!("CREATE DATABASE {name}"),
            format!("CREATE TABLE {rows} ({COLUMNS}) ENGINE = ReplacingMergeTree(__lsn) ORDER BY id"),
            format!("CREATE VIEW {name}.{TABLE} AS SELECT * FROM {rows} FINAL WHERE __deleted = 'false'"),
        ] {
            pipeline.clickhouse(&sql).await?;
        }
        // A consumer that finds nothing sleeps for 500 ms by default, which would be most of its latency.
        let settings = format!(
            "kafka_broker_list = '{}', kafka_topic_list = '{topic}', kafka_group_name = '{name}.sink', \
             kafka_format = 'JSONEachRow', date_time_input_format = 'best_effort', \
             kafka_num_consumers = {consumers}, kafka_thread_per_consumer = 1, kafka_flush_interval_ms = {flush_ms}, \
             kafka_poll_timeout_ms = {}, kafka_consumer_reschedule_ms = 10",
            variable("TIDEMARK_KAFKA_BROKERS")?,
            flush_ms / 5
        );
        Ok(Self { pipeline, rows, settings })
    }

    pub async fn start(&self) -> Result<()> {
        let Self { pipeline, rows, settings } = self;
        let name = &pipeline.name;
        pipeline
            .clickhouse(&format!("CREATE TABLE {name}.queue ({COLUMNS}) ENGINE = Kafka SETTINGS {settings}"))
            .await?;
        let feed = format!("CREATE MATERIALIZED VIEW {name}.feed TO {rows} AS SELECT * FROM {name}.queue");
        pipeline.clickhouse(&feed).await.map(drop)
    }

    pub async fn stop(&self) -> Result<()> {
        for table in ["feed", "queue"] {
            self.pipeline.clickhouse(&format!("DROP TABLE {}.{table} SYNC", self.pipeline.name)).await?;
        }
        Ok(())
    }
}
