//! How far a pipeline has got, and moving its sinks from there.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use crate::{Pipeline, Server, eventually};

impl Pipeline {
    async fn head_is(&self, watermark: &str) {
        eventually(&format!("the head is {watermark}"), async || {
            let status = self.status().await;
            status[watermark] == status["head"]
        })
        .await;
    }

    pub async fn published(&self) {
        self.head_is("published").await;
    }

    /// Waits until all that has committed is served, whatever is missing below it.
    pub async fn served(&self) {
        self.head_is("served").await;
    }

    /// While no sink runs, leaves the books as a sink of format 1 did after a reset forward: with a hole over events that
    /// Kafka still has.
    pub async fn skip_as_hole(&self, stream: &str) {
        let lasts: BTreeMap<_, _> =
            self.topic(stream).records().iter().map(|it| (it.partition, it.seq())).collect();
        let ledger =
            format!("FROM {{db}}._tidemark_ledger FINAL WHERE stream = '{stream}' AND partition = -1");
        for (partition, last) in lasts {
            let into = "INSERT INTO {db}._tidemark";
            let unserved = format!("{ledger} AND through < {last}");
            self.clickhouse(&format!(
                "{into}_holes SELECT stream, table_uuid, {partition}, through, {last}, 0 {unserved}"
            ))
            .await;
            self.clickhouse(&format!(
                "{into}_ledger SELECT stream, table_uuid, {partition}, {last}, generation, version {unserved}"
            ))
            .await;
        }
        self.reset_offsets(stream, "--to-latest").await;
    }

    /// Waits until `status` has the stream suspended for this cause, and returns what it says of that.
    pub async fn suspended(&self, stream: &str, cause: &str) -> Json {
        let mut found = Json::Null;
        eventually(&format!("stream {stream} is suspended as {cause}"), async || {
            let status = self.status().await;
            let streams = status["streams"].as_array().into_iter().flatten();
            found = streams
                .filter(|it| it["name"] == stream)
                .map(|it| it["suspension"].clone())
                .next()
                .unwrap_or_default();
            found["cause"] == cause
        })
        .await;
        found
    }

    /// [`Self::wait`] for one stream.
    pub async fn wait_for(&self, stream: &str) -> i64 {
        let printed = self.ok(&["wait", stream, "--timeout", &crate::PATIENCE.as_secs().to_string()]).await;
        printed.trim().parse().expect("wait prints a watermark")
    }

    /// Resets the sinks' offsets in a stream with Kafka's own tool. `to` is like `--to-earliest`.
    pub async fn reset_offsets(&self, stream: &str, to: &str) {
        let (topic, group) = (self.topic(stream), format!("{}.sink", self.name));
        let before = topic.committed(&group);
        let target = ["--bootstrap-server", &topic.brokers, "--group", &group, "--topic", &topic.name];
        let printed = Server::kafka_tool(
            "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
            &[&target[..], &["--reset-offsets", to, "--execute"]].concat(),
        )
        .await;
        // The tool exits with 0 even when it refuses.
        assert_ne!(topic.committed(&group), before, "{printed}");
    }
}
