//! How far a pipeline has got, and moving its sinks from there.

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
