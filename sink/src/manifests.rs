//! Follows the progress topic, on a thread of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use tidemark_connect::kafka::{Kafka, PartitionReader, Reach, Reporter, parse_manifest};
use tidemark_connect::{Error, Result};
use tidemark_schemas::records::Manifest;
use tokio::sync::{mpsc, watch};

use crate::targets::Targets;

/// How many offsets back a session starts. Earlier manifests would only let the watermark rise in finer steps
/// while a backlog drains.
const LOOK_BACK: i64 = 1000;
const TOPIC_CHECK_INTERVAL: Duration = Duration::from_secs(3);

/// Sends each manifest to `each`, and the last to `latest`, until `each` is closed or the session is outdated.
pub fn follow(
    kafka: &Kafka,
    targets: &Targets,
    each: &mpsc::Sender<Arc<Manifest>>,
    latest: &watch::Sender<Arc<Manifest>>,
) -> Result<()> {
    let topic = kafka.names().progress_topic();
    let topics = kafka.topics(targets.streams.iter().map(|target| target.table.stream()));
    let described = kafka.require(&topics)?;
    let mut next_offset = 0;
    let mut last = None;
    PartitionReader::new(kafka)?.recent_manifests(LOOK_BACK, Reach::Decided, |offset, manifest| {
        next_offset = offset + 1;
        _ = each.blocking_send(last.insert(Arc::new(manifest)).clone());
    })?;
    let outdated = || Error::superseded("the streams, their schemas or their topics have changed");
    latest.send_replace(last.filter(|last| targets.still_fit(last)).ok_or_else(outdated)?);

    let reporter = kafka.endpoint.reporter();
    let consumer: BaseConsumer<Reporter> = kafka
        .endpoint
        .consumer_config(&[])
        .create_with_context(reporter.clone())
        .map_err(|error| reporter.explain(&error))?;
    let mut assignment = TopicPartitionList::new();
    (assignment
        .add_partition_offset(&topic, 0, Offset::Offset(next_offset))
        .and_then(|()| consumer.assign(&assignment)))
    .map_err(|error| reporter.explain(&error))?;
    let mut checked = Instant::now();
    while !each.is_closed() {
        // Errors are left to the check below: the client reconnects by itself.
        if let Some(Ok(message)) = consumer.poll(Duration::from_millis(100))
            && let Some(manifest) = parse_manifest(&message)?.map(Arc::new)
        {
            if !targets.still_fit(&manifest) {
                return Err(outdated());
            }
            latest.send_replace(manifest.clone());
            _ = each.blocking_send(manifest);
        }
        if checked.elapsed() > TOPIC_CHECK_INTERVAL {
            let now = kafka.require(&topics)?;
            if now != described || targets.streams.iter().any(|target| now[&target.topic] != target.info) {
                tracing::warn!("a topic was made again, or given more partitions");
                return Err(outdated());
            }
            checked = Instant::now();
        }
    }
    Ok(())
}
