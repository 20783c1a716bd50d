//! Reads one partition at a time, outside any consumer group.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};
use tidemark_rules::Seq;

use super::{Client, EventHeaders, Kafka, REQUEST_TIMEOUT, Reporter};
use crate::{Error, ErrorKind, Result};

/// A running producer ends its transactions sooner, so they are not taken for the one that hangs.
const LIVE_TRANSACTION: Duration = Duration::from_secs(3);

/// How far a scan must get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Up to the first transaction that is still open.
    Decided,
    /// Past everything that had been written when it began, waiting for open transactions to end.
    Written,
}

pub struct PartitionReader {
    pub(super) kafka: Kafka,
    pub(super) consumer: Client<BaseConsumer<Reporter>>,
}

impl PartitionReader {
    pub fn new(kafka: &Kafka) -> Result<Self> {
        let mut config = kafka.endpoint.consumer_config(&[("enable.partition.eof", "true")]);
        // The end of a partition is known only once a fetch has come back empty.
        let consumer =
            kafka.endpoint.open(config.set("fetch.wait.max.ms", "10"), kafka.endpoint.reporter())?;
        Ok(Self { kafka: kafka.clone(), consumer })
    }

    pub(super) fn explain(&self, error: &KafkaError) -> Error {
        self.consumer.context().explain(error)
    }

    /// Returns the offset past the last record that a scan will reach.
    pub fn end(&self, topic: &str, partition: i32, reach: Reach) -> Result<i64> {
        let written = if reach == Reach::Written { self.kafka.offsets(topic, partition)?.1 } else { 0 };
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        loop {
            let (_, decided) = self
                .consumer
                .fetch_watermarks(topic, partition, REQUEST_TIMEOUT)
                .map_err(|error| self.explain(&error))?;
            if decided >= written {
                return Ok(decided);
            }
            if Instant::now() > deadline {
                let cause = format!("a transaction was open for too long in Kafka topic {topic}");
                let passed = || Error::new(ErrorKind::Unavailable, cause, "try again");
                return Err(self.hanging(LIVE_TRANSACTION)?.unwrap_or_else(passed));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Hands over the committed records in `offsets` until `each` breaks. A start that the partition does not
    /// have means its first record.
    pub fn scan<T>(
        &self,
        topic: &str,
        partition: i32,
        offsets: std::ops::Range<i64>,
        mut each: impl FnMut(&BorrowedMessage<'_>) -> Result<ControlFlow<T>>,
    ) -> Result<Option<T>> {
        let mut assignment = TopicPartitionList::new();
        let start = if offsets.start <= 0 { Offset::Beginning } else { Offset::Offset(offsets.start) };
        (assignment
            .add_partition_offset(topic, partition, start)
            .and_then(|()| self.consumer.assign(&assignment)))
        .map_err(|error| self.explain(&error))?;
        let mut last_heard = Instant::now();
        let outcome = loop {
            match self.consumer.poll(Duration::from_millis(100)) {
                Some(Ok(message)) if message.offset() >= offsets.end => break Ok(None),
                Some(Ok(message)) => match each(&message) {
                    Ok(ControlFlow::Continue(())) => last_heard = Instant::now(),
                    stopped => break stopped.map(ControlFlow::break_value),
                },
                Some(Err(KafkaError::PartitionEOF(_))) => break Ok(None),
                _ if last_heard.elapsed() < REQUEST_TIMEOUT => {}
                Some(Err(error)) => break Err(self.explain(&error)),
                None => {
                    break Err(self
                        .consumer
                        .context()
                        .explain_code(None, &format!("topic {topic} gave no records in time")));
                }
            }
        };
        self.consumer.unassign().map_err(|error| self.explain(&error))?;
        outcome
    }

    /// The offset, previous seq and seq of the first event in `offsets`.
    pub fn first_event(
        &self,
        topic: &str,
        partition: i32,
        offsets: std::ops::Range<i64>,
    ) -> Result<Option<(i64, Seq, Seq)>> {
        self.scan(topic, partition, offsets, |message| {
            Ok(match EventHeaders::of(message) {
                Some(headers) => ControlFlow::Break((message.offset(), headers.previous, headers.seq)),
                None => ControlFlow::Continue(()),
            })
        })
    }

    /// An offset from which every event at or above `seq` follows, and few others.
    pub fn offset_of_seq(&self, topic: &str, partition: i32, seq: Seq, end: i64) -> Result<i64> {
        let (mut low, mut high) = (self.kafka.offsets(topic, partition)?.0, end);
        while low < high {
            let middle = low + (high - low) / 2;
            match self.first_event(topic, partition, middle..end)? {
                Some((offset, _, found)) if found < seq => low = offset + 1,
                _ => high = middle,
            }
        }
        Ok(low)
    }

    /// The offset of the first record published at or after a time, if there is one.
    pub fn offset_of_time(&self, topic: &str, partition: i32, unix_millis: i64) -> Result<Option<i64>> {
        let mut wanted = TopicPartitionList::new();
        let found = (wanted.add_partition_offset(topic, partition, Offset::Offset(unix_millis.max(0))))
            .and_then(|()| self.consumer.offsets_for_times(wanted, REQUEST_TIMEOUT))
            .map_err(|error| self.explain(&error))?;
        Ok(found
            .elements()
            .first()
            .and_then(|element| element.offset().to_raw())
            .filter(|offset| *offset >= 0))
    }
}
