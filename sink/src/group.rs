//! Membership of the consumer group: reads the assigned partitions into batches. All of it blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};
use tidemark_connect::kafka::{Client, PartitionReader, REQUEST_TIMEOUT, Reach, Reporter};
use tidemark_connect::{Error, ErrorKind, Result, metrics};
use tidemark_rules::Seq;
use tidemark_rules::ledger::start_offset;
use tidemark_schemas::records::Manifest;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, watch};

use crate::Sink;
use crate::batch::{Batch, Position};
use crate::intake::Intake;
use crate::served::progress;
use crate::targets::{Lane, Targets};

const POLL: Duration = Duration::from_millis(100);
/// A silence this long ends a burst of records.
const STRAGGLER: Duration = Duration::from_millis(2);
const RECORDS_PER_CLOCK_READING: u64 = 8;
/// Pausing throws away what was fetched ahead, so a writer is given this long before it is done.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// How long a partition may stay behind a manifest, with nothing arriving, before Kafka is asked why.
const SILENCE: Duration = Duration::from_secs(1);

/// Holds each new assignment back until the poll loop has chosen where its partitions start.
pub struct Membership {
    reporter: Reporter,
    assigned: Mutex<Option<Vec<(String, i32)>>>,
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
    consumer: Arc<Client<BaseConsumer<Membership>>>,
    targets: Arc<Targets>,
}

impl Group {
    pub fn join(sink: &Sink, targets: Arc<Targets>) -> Result<Self> {
        let config = sink.kafka.endpoint.consumer_config(&[
            ("partition.assignment.strategy", "roundrobin"),
            ("session.timeout.ms", "6000"),
            ("heartbeat.interval.ms", "500"),
            ("fetch.wait.max.ms", "250"),
            ("topic.metadata.refresh.interval.ms", "30000"),
        ]);
        let membership = Membership { reporter: sink.kafka.endpoint.reporter(), assigned: Mutex::default() };
        let group = Self { consumer: Arc::new(sink.kafka.endpoint.open(&config, membership)?), targets };
        let topics: Vec<&str> = group.targets.streams.iter().map(|target| target.topic.as_str()).collect();
        group.explained(group.consumer.subscribe(&topics))?;
        *sink.member.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(&group.consumer);
        Ok(group)
    }

    fn explained<T>(&self, result: KafkaResult<T>) -> Result<T> {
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

pub struct Poller {
    sink: Sink,
    group: Group,
    runtime: Handle,
    intake: Intake,
    batches: mpsc::Sender<Batch>,
    /// Is free while no rows are being inserted. One batch fills meanwhile, and none waits in between.
    writer: Arc<Semaphore>,
    /// Tells the writer which lanes are ours.
    lanes: watch::Sender<BTreeSet<Lane>>,
    manifest: watch::Receiver<Arc<Manifest>>,
    /// An assignment that has yet to be taken up, because ClickHouse is away.
    unopened: Option<Vec<(String, i32)>>,
    /// For each lane that is behind a manifest: its offset and that manifest's last seq, at the last look.
    behind: BTreeMap<Lane, (i64, Seq)>,
    paused: bool,
}

impl Poller {
    pub fn new(
        sink: &Sink,
        group: Group,
        batches: mpsc::Sender<Batch>,
        lanes: watch::Sender<BTreeSet<Lane>>,
        manifest: watch::Receiver<Arc<Manifest>>,
    ) -> Self {
        let intake = Intake::new(group.targets.clone());
        let (sink, runtime) = (sink.clone(), Handle::current());
        Self {
            sink,
            group,
            runtime,
            intake,
            batches,
            writer: Arc::new(Semaphore::new(1)),
            lanes,
            manifest,
            unopened: None,
            behind: BTreeMap::new(),
            paused: false,
        }
    }

    /// Returns at shutdown, having handed over what it had read, or when the writer has gone.
    pub fn run(mut self) -> Result<()> {
        let limits = self.sink.limits;
        let mut flushed: Option<(Instant, Duration)> = None;
        let mut looked = Instant::now();
        while !self.batches.is_closed() && !self.sink.shutdown.is_cancelled() {
            let since_flush = || flushed.map_or(Duration::MAX, |(at, head_start)| at.elapsed() + head_start);
            let wait = if self.intake.is_idle() {
                POLL
            } else {
                limits.interval.saturating_sub(since_flush()).min(POLL)
            };
            // A batch that is already due still takes the rest of the transaction that has begun to arrive.
            self.read(wait.max(STRAGGLER))?;
            if looked.elapsed() > SILENCE {
                self.take_up_assignment()?;
                self.look_for_lost_tails()?;
                looked = Instant::now();
            }
            let batch = &self.intake.batch;
            metrics::BUFFERED.set(batch.records as i64);
            if !batch.is_empty()
                && limits.is_due(batch.records, batch.bytes, since_flush())
                && self.hand_over()?
            {
                flushed = Some((Instant::now(), limits.head_start(since_flush())));
            }
        }
        if !self.intake.is_idle() {
            _ = self.batches.blocking_send(self.intake.take());
        }
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.sink.limits.is_full(self.intake.batch.records, self.intake.batch.bytes)
    }

    /// Waits up to `wait` for a record, and then takes what follows it closely.
    fn read(&mut self, mut wait: Duration) -> Result<()> {
        let (consumer, began) = (self.group.consumer.clone(), Instant::now());
        for taken in 1_u64.. {
            let polled = consumer.poll(wait);
            if let Some(assigned) =
                consumer.context().assigned.lock().unwrap_or_else(PoisonError::into_inner).take()
            {
                // What was read is read again by whoever gets these partitions.
                (self.intake, self.unopened) = (Intake::new(self.group.targets.clone()), Some(assigned));
                (self.behind, self.paused) = (BTreeMap::new(), false);
                return self.take_up_assignment();
            }
            match polled {
                None => break,
                Some(Ok(message)) => {
                    if let Some(stream) = self.group.targets.place_of(message.topic()) {
                        self.intake.accept(stream, &message, || PartitionReader::new(&self.sink.kafka))?;
                    }
                }
                Some(Err(error)) => return self.on_error(&error),
            }
            let is_late = || began.elapsed() > self.sink.limits.interval.min(POLL);
            if self.is_full() || (taken.is_multiple_of(RECORDS_PER_CLOCK_READING) && is_late()) {
                break;
            }
            wait = STRAGGLER;
        }
        Ok(())
    }

    fn on_error(&self, error: &KafkaError) -> Result<()> {
        let explained = self.group.consumer.context().reporter.explain(error);
        let is_fatal = matches!(error, KafkaError::MessageConsumptionFatal(_))
            || error.rdkafka_error_code() == Some(RDKafkaErrorCode::Fatal);
        if is_fatal || explained.kind == ErrorKind::Refused {
            return Err(explained);
        }
        tracing::debug!("{explained}");
        Ok(())
    }

    fn take_up_assignment(&mut self) -> Result<()> {
        let Some(assigned) = self.unopened.clone() else { return Ok(()) };
        match self.open_lanes(&assigned) {
            Err(error) if error.kind == ErrorKind::Unavailable => _ = self.sink.health.failed(&error),
            outcome => {
                outcome?;
                self.unopened = None;
                self.lanes.send_replace(self.intake.lanes.keys().copied().collect());
                tracing::debug!(partitions = assigned.len(), "the group has rebalanced");
            }
        }
        Ok(())
    }

    fn open_lanes(&mut self, assigned: &[(String, i32)]) -> Result<()> {
        if assigned.is_empty() {
            return Ok(());
        }
        let Group { consumer, targets } = self.group.clone();
        let mut wanted = TopicPartitionList::new();
        assigned.iter().for_each(|(topic, partition)| _ = wanted.add_partition(topic, *partition));
        let committed = self.group.explained(consumer.committed_offsets(wanted, REQUEST_TIMEOUT))?;
        let clickhouse = &self.sink.clickhouse;
        let (books, holes) = self.runtime.block_on(async {
            Ok::<_, Error>((clickhouse.books().await?, clickhouse.open_holes(&targets.tables()).await?))
        })?;

        let mut starts = TopicPartitionList::new();
        for element in committed.elements() {
            let Some(stream) = targets.place_of(element.topic()) else { continue };
            let (target, partition) = (&targets.streams[stream], element.partition());
            // An offset means nothing in a topic that was made again.
            let offset = match element.offset() {
                Offset::Offset(offset) if ["", &target.info.id].contains(&element.metadata()) => Some(offset),
                _ => None,
            };
            let start = start_offset(offset, books.through(&target.table, partition));
            self.intake.open_lane(Lane { stream, partition }, start, &books, &holes);
            let offset = if start == 0 { Offset::Beginning } else { Offset::Offset(start) };
            self.group.explained(starts.add_partition_offset(&target.topic, partition, offset))?;
            // A topic that came back with fewer partitions leaves some to nobody. Partition 0 answers for them.
            let known = progress(&targets.manifest, target).map_or(0, |progress| progress.lasts.len());
            for gone in (target.info.partitions..known).filter(|_| partition == 0) {
                self.intake.open_lane(Lane { stream, partition: gone as i32 }, 0, &books, &holes);
            }
        }
        self.group.explained(consumer.assign(&starts))
    }

    /// A break in the chain shows only when a later event arrives. This finds the holes that none follows.
    fn look_for_lost_tails(&mut self) -> Result<()> {
        let (targets, manifest) = (self.group.targets.clone(), self.manifest.borrow().clone());
        let last_of = |lane: &Lane| {
            progress(&manifest, &targets.streams[lane.stream])?.lasts.get(lane.partition as usize).copied()
        };
        let behind = self.intake.lanes.iter().filter(|_| !self.paused).filter_map(|(lane, state)| {
            Some((*lane, (state.next_offset, last_of(lane).filter(|last| *last > state.chain.through())?)))
        });
        let before = std::mem::replace(&mut self.behind, behind.collect());
        let is_silent = |(lane, (offset, _)): &(Lane, (i64, Seq))| {
            self.behind.get(lane).is_some_and(|now| now.0 == *offset)
        };
        let silent: Vec<_> = before.into_iter().filter(is_silent).collect();
        if silent.is_empty() || self.is_full() {
            return Ok(());
        }
        let reader = PartitionReader::new(&self.sink.kafka)?;
        for (lane, (offset, last)) in silent {
            let target = &targets.streams[lane.stream];
            // The manifest was committed before this end is read, so its events lie below it if they exist at all.
            let has_more = || {
                let end = reader.end(&target.topic, lane.partition, Reach::Written)?;
                let start = if offset > end { 0 } else { offset };
                Ok::<_, Error>(reader.first_event(&target.topic, lane.partition, start..end)?.is_some())
            };
            match if (lane.partition as usize) < target.info.partitions { has_more() } else { Ok(false) } {
                Ok(false) => self.intake.end_lane(lane, last),
                Ok(true) => {}
                // This is where a transaction that hangs in one partition shows. Each further look would wait as long.
                Err(error) => {
                    tracing::warn!(stage = "sink", "{error}");
                    break;
                }
            }
        }
        Ok(())
    }

    /// Says whether the writer took the batch. While it cannot, a full batch pauses the partitions, and polling
    /// goes on so that this member stays in the group.
    fn hand_over(&mut self) -> Result<bool> {
        let patience = if self.is_full() && !self.paused { PAUSE_AFTER } else { Duration::from_millis(5) };
        let free =
            async { tokio::time::timeout(patience, self.writer.clone().acquire_owned()).await.ok()?.ok() };
        let turn = self.runtime.block_on(free);
        let (taken, pause) = (turn.is_some(), turn.is_none() && self.is_full());
        if taken {
            _ = self.batches.blocking_send(Batch { turn, ..self.intake.take() });
        }
        if pause != self.paused {
            let consumer = &self.group.consumer;
            let switch =
                |assignment| if pause { consumer.pause(&assignment) } else { consumer.resume(&assignment) };
            self.group.explained(consumer.assignment().and_then(switch))?;
            self.paused = pause;
        }
        if self.paused {
            std::thread::sleep(POLL / 2);
        }
        Ok(taken)
    }
}
