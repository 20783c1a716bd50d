//! Membership of the consumer group.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tidemark_connect::Result;
use tidemark_connect::kafka::{Client, Reporter};

use crate::Sink;
use crate::batch::Position;
use crate::targets::{Lane, Targets};

/// A broker that has restarted can wait this long for members that have gone, whatever their session's timeout, and
/// no sink has a partition meanwhile. The client's default is five minutes.
const REBALANCE_TIMEOUT: &str = "max.poll.interval.ms";
const REBALANCE_MILLIS: u64 = 60_000;

/// Holds each new assignment back until the poll loop has chosen where its partitions start.
pub struct Membership {
    pub reporter: Reporter,
    pub assigned: Mutex<Option<Vec<(String, i32)>>>,
}

impl ClientContext for Membership {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.reporter.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.reporter.error(error, reason);
    }
}

impl ConsumerContext for Membership {
    fn rebalance(
        &self,
        consumer: &BaseConsumer<Self>,
        event: RDKafkaRespErr,
        partitions: &mut TopicPartitionList,
    ) {
        let mut assigned = Vec::new();
        let outcome = if event == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            assigned.extend(
                partitions.elements().iter().map(|element| (element.topic().to_owned(), element.partition())),
            );
            consumer.assign(&TopicPartitionList::new())
        } else {
            consumer.unassign()
        };
        if let Err(error) = outcome {
            tracing::debug!("cannot take part in a rebalance: {error}");
        }
        *self.assigned.lock().unwrap_or_else(PoisonError::into_inner) = Some(assigned);
    }
}

/// This sink's client in the group, while it has one.
pub type Member = Weak<Client<BaseConsumer<Membership>>>;

#[derive(Clone)]
pub struct Group {
    pub consumer: Arc<Client<BaseConsumer<Membership>>>,
    pub targets: Arc<Targets>,
}

impl Group {
    pub fn join(sink: &Sink, targets: Arc<Targets>) -> Result<Self> {
        let mut config = sink.kafka.endpoint.consumer_config(&[
            ("partition.assignment.strategy", "roundrobin"),
            ("session.timeout.ms", "6000"),
            ("heartbeat.interval.ms", "500"),
            ("fetch.wait.max.ms", "250"),
            ("topic.metadata.refresh.interval.ms", "30000"),
        ]);
        if config.get(REBALANCE_TIMEOUT).is_none() {
            // The client refuses one below the session's timeout.
            let session = config.get("session.timeout.ms").and_then(|millis| millis.parse().ok());
            config.set(REBALANCE_TIMEOUT, REBALANCE_MILLIS.max(session.unwrap_or(0)).to_string());
        }
        let membership = Membership { reporter: sink.kafka.endpoint.reporter(), assigned: Mutex::default() };
        let group = Self { consumer: Arc::new(sink.kafka.endpoint.open(&config, membership)?), targets };
        // Also those of the streams that are left out, so that the group shares them alike among all sinks.
        let topics = group.targets.manifest.topics(sink.kafka.names());
        if !topics.is_empty() {
            group.explained(
                group.consumer.subscribe(&topics.iter().map(String::as_str).collect::<Vec<_>>()),
            )?;
        }
        *sink.member.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(&group.consumer);
        Ok(group)
    }

    pub fn explained<T>(&self, result: KafkaResult<T>) -> Result<T> {
        result.map_err(|error| self.consumer.context().reporter.explain(&error))
    }

    /// Call it only for positions that are stored. A commit that is refused or lost just means reading again.
    pub fn commit(&self, positions: &BTreeMap<Lane, Position>) {
        let mut offsets = TopicPartitionList::new();
        for (lane, offset) in
            positions.iter().filter_map(|(lane, position)| Some((lane, position.next_offset?)))
        {
            let target = &self.targets.streams[lane.stream];
            let mut element = offsets.add_partition(&target.topic, lane.partition);
            // A topic that is made again reuses the offsets.
            element.set_metadata(&target.info.id);
            element.set_offset(Offset::Offset(offset)).expect("a record's offset is not negative");
        }
        if offsets.count() > 0
            && let Err(error) = self.consumer.commit(&offsets, CommitMode::Async)
        {
            tracing::debug!("offsets were not committed: {error}");
        }
    }
}
