//! Follows the progress topic, on a thread of its own.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaError;
use rdkafka::{ClientContext, Offset, Statistics, TopicPartitionList};
use tidemark_connect::kafka::{Client, Kafka, PartitionReader, Reach, Reporter, parse_manifest};
use tidemark_connect::{Error, Result};
use tidemark_schemas::records::Manifest;
use tokio::sync::{mpsc, watch};

use crate::targets::Targets;

/// How many offsets back a session starts. Earlier manifests would only let the watermark rise in finer steps
/// while a backlog drains.
const LOOK_BACK: i64 = 1000;
const TOPIC_CHECK_INTERVAL: Duration = Duration::from_secs(3);

pub enum Progress {
    Manifest(Arc<Manifest>),
    /// At this time Kafka had no manifest beyond those already sent.
    NothingNewer(SystemTime),
}

/// Tells an idle topic from one that cannot be read, by the client's own statistics, which cost no request.
struct Follower {
    reporter: Reporter,
    at_end: Mutex<Option<SystemTime>>,
}

impl ClientContext for Follower {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.reporter.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.reporter.error(error, reason);
    }

    fn stats(&self, statistics: Statistics) {
        *self.at_end.lock().unwrap_or_else(PoisonError::into_inner) = heard_of_end(&statistics);
    }
}

impl ConsumerContext for Follower {}

/// When the partition's broker last answered, if all that it had was fetched. A transaction that hangs keeps the
/// reader below the high offset, and so does not pass for idleness.
fn heard_of_end(statistics: &Statistics) -> Option<SystemTime> {
    let partition = statistics.topics.values().find_map(|topic| topic.partitions.get(&0))?;
    let silences = statistics
        .brokers
        .values()
        .filter(|broker| broker.nodeid == partition.broker && broker.source != "logical");
    let silence = silences.filter_map(|broker| u64::try_from(broker.rxidle).ok()).min()?;
    let is_at_end = (0..=partition.next_offset).contains(&partition.hi_offset);
    is_at_end.then(|| SystemTime::now() - Duration::from_micros(silence))
}

/// Sends each manifest to `each`, and the last to `latest`, until `each` is closed or the session is outdated.
pub fn follow(
    kafka: &Kafka,
    targets: &Targets,
    each: &mpsc::Sender<Progress>,
    latest: &watch::Sender<Arc<Manifest>>,
) -> Result<()> {
    let topic = kafka.names().progress_topic();
    let mut topics = kafka.control_topics();
    topics.extend(targets.streams.iter().map(|target| target.topic.clone()));
    let described = kafka.require(&topics)?;
    let mut next_offset = 0;
    let mut last = None;
    PartitionReader::new(kafka)?.recent_manifests(LOOK_BACK, Reach::Decided, |offset, manifest| {
        next_offset = offset + 1;
        _ = each.blocking_send(Progress::Manifest(last.insert(Arc::new(manifest)).clone()));
    })?;
    let outdated = || Error::changed("the streams, their schemas or their topics have changed");
    latest.send_replace(last.filter(|last| targets.still_fit(last)).ok_or_else(outdated)?);

    let reporter = kafka.endpoint.reporter();
    let follower = Follower { reporter: reporter.clone(), at_end: Mutex::default() };
    let mut config = kafka.endpoint.consumer_config(&[]);
    let consumer: Client<BaseConsumer<Follower>> =
        kafka.endpoint.open(config.set("statistics.interval.ms", "500"), follower)?;
    let mut assignment = TopicPartitionList::new();
    (assignment
        .add_partition_offset(&topic, 0, Offset::Offset(next_offset))
        .and_then(|()| consumer.assign(&assignment)))
    .map_err(|error| reporter.explain(&error))?;
    let mut checked = Instant::now();
    while !each.is_closed() {
        // Errors are left to the check below: the client reconnects by itself.
        let polled = consumer.poll(Duration::from_millis(100));
        // An empty poll shows that all that was fetched has also been sent on.
        if polled.is_none()
            && let Some(time) =
                consumer.context().at_end.lock().unwrap_or_else(PoisonError::into_inner).take()
        {
            _ = each.try_send(Progress::NothingNewer(time));
        }
        if let Some(Ok(message)) = polled
            && let Some(manifest) = parse_manifest(&message)?.map(Arc::new)
        {
            if !targets.still_fit(&manifest) {
                return Err(outdated());
            }
            latest.send_replace(manifest.clone());
            _ = each.blocking_send(Progress::Manifest(manifest));
        }
        if checked.elapsed() > TOPIC_CHECK_INTERVAL {
            let now = kafka.require(&topics)?;
            let prepared = targets.streams.iter().map(|target| (&target.topic, &target.info));
            if let Some((topic, before)) =
                described.iter().chain(prepared).find(|(topic, info)| now[*topic] != **info)
            {
                let change =
                    if now[topic].id == before.id { "has more partitions" } else { "was made again" };
                tracing::warn!("topic {topic} {change}");
                return Err(outdated());
            }
            checked = Instant::now();
        }
    }
    Ok(())
}
