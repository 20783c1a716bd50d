//! Reads the partitions that the group has assigned into batches. All of it blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Message, Offset, TopicPartitionList};
use tidemark_connect::kafka::{PartitionReader, REQUEST_TIMEOUT, Reach};
use tidemark_connect::{Error, ErrorKind, Result, metrics};
use tidemark_rules::Seq;
use tidemark_rules::batching::FlushLimits;
use tidemark_rules::ledger::start_offset;
use tidemark_schemas::records::Manifest;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, watch};

use crate::Sink;
use crate::batch::Batch;
use crate::group::Group;
use crate::intake::Intake;
use crate::served::progress;
use crate::suspensions::Suspensions;
use crate::targets::Lane;

const POLL: Duration = Duration::from_millis(100);
/// A silence this long ends a burst of records.
const STRAGGLER: Duration = Duration::from_millis(1);
const RECORDS_PER_CLOCK_READING: u64 = 8;
/// Pausing throws away what was fetched ahead, so a writer is given this long before it is done.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// How long a partition may stay behind a manifest, with nothing arriving, before Kafka is asked why.
const SILENCE: Duration = Duration::from_secs(1);

pub struct Poller {
    sink: Sink,
    limits: FlushLimits,
    group: Group,
    runtime: Handle,
    intake: Intake,
    batches: mpsc::Sender<Batch>,
    /// Is free while no rows are being inserted. One batch fills meanwhile, and none waits in between.
    writer: Arc<Semaphore>,
    /// Tells the writer which lanes are ours.
    lanes: watch::Sender<BTreeSet<Lane>>,
    manifest: watch::Receiver<Arc<Manifest>>,
    /// What the group has assigned.
    assigned: Vec<Lane>,
    suspensions: Suspensions,
    /// As of the last look at those.
    refusals: BTreeMap<usize, u64>,
    /// For each lane that is behind a manifest: its offset and that manifest's last seq, at the last look.
    behind: BTreeMap<Lane, (i64, Seq)>,
    paused: bool,
    /// See [`FlushLimits::gathering`].
    gathers_until: Instant,
}

impl Poller {
    pub fn new(
        sink: &Sink,
        group: Group,
        batches: mpsc::Sender<Batch>,
        lanes: watch::Sender<BTreeSet<Lane>>,
        manifest: watch::Receiver<Arc<Manifest>>,
        suspensions: Suspensions,
    ) -> Self {
        let intake = Intake::new(group.targets.clone());
        let (sink, runtime) = (sink.clone(), Handle::current());
        Self {
            limits: sink.limits(),
            sink,
            group,
            runtime,
            intake,
            batches,
            writer: Arc::new(Semaphore::new(1)),
            lanes,
            manifest,
            assigned: Vec::new(),
            suspensions,
            refusals: BTreeMap::new(),
            behind: BTreeMap::new(),
            paused: false,
            gathers_until: Instant::now(),
        }
    }

    /// Returns at shutdown, having handed over what it had read, or when the writer has gone.
    pub fn run(mut self) -> Result<()> {
        let mut flushed: Option<(Instant, Duration)> = None;
        let mut looked = Instant::now();
        while !self.batches.is_closed() && !self.sink.shutdown.is_cancelled() {
            self.limits = self.sink.limits();
            let limits = self.limits;
            let since_flush = || flushed.map_or(Duration::MAX, |(at, head_start)| at.elapsed() + head_start);
            let wait = if self.paused {
                STRAGGLER
            } else if self.intake.is_idle() {
                POLL
            } else {
                limits.interval.saturating_sub(since_flush()).min(POLL)
            };
            // A batch that is already due still takes the rest of the transaction that has begun to arrive.
            self.read(wait.max(STRAGGLER))?;
            self.close_refused()?;
            if looked.elapsed() > SILENCE {
                self.take_up_assignment()?;
                self.look_for_lost_tails()?;
                looked = Instant::now();
            }
            let batch = &self.intake.batch;
            metrics::BUFFERED.set(batch.records as i64);
            if !batch.is_empty()
                && limits.is_due(batch.records, batch.bytes, since_flush())
                && self.hand_over()
            {
                flushed = Some((Instant::now(), limits.head_start(since_flush())));
            }
            self.pause_if_needed()?;
        }
        if !self.intake.is_idle() {
            let batch = self.take();
            _ = self.batches.blocking_send(batch);
        }
        Ok(())
    }

    fn take(&mut self) -> Batch {
        Batch { refusals: self.refusals.clone(), ..self.intake.take() }
    }

    fn is_full(&self) -> bool {
        self.limits.is_full(self.intake.batch.records, self.intake.batch.bytes)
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
                let targets = &self.group.targets;
                let lane = |(topic, partition): (String, i32)| {
                    Some(Lane { stream: targets.place_of(&topic)?, partition })
                };
                self.assigned = assigned.into_iter().filter_map(lane).collect();
                (self.intake, self.behind, self.paused) =
                    (Intake::new(targets.clone()), BTreeMap::new(), false);
                self.lanes.send_replace(BTreeSet::new());
                tracing::debug!(partitions = self.assigned.len(), "the group has rebalanced");
                return self.take_up_assignment();
            }
            match polled {
                None => break,
                Some(Ok(message)) => {
                    if let Some(stream) = self.group.targets.place_of(message.topic()) {
                        self.intake.accept(stream, &message, || PartitionReader::new(&self.sink.kafka))?;
                    }
                    if let Some(lane) = self.intake.skipped.take() {
                        return self.go_back(&[lane]);
                    }
                }
                Some(Err(error)) => return self.on_error(&error),
            }
            let is_late = || began.elapsed() > self.limits.interval.min(POLL);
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

    /// Stops reading the streams that the writer has just been refused.
    fn close_refused(&mut self) -> Result<()> {
        let mut has_closed = false;
        for (stream, refusals, _) in self.suspensions.refusals() {
            if self.refusals.insert(stream, refusals) != Some(refusals) {
                self.intake.close_stream(stream);
                has_closed = true;
            }
        }
        if has_closed { self.fetch_open_lanes() } else { Ok(()) }
    }

    /// Opens the lanes that are not open, unless their stream has to wait. While ClickHouse is away they stay so.
    fn take_up_assignment(&mut self) -> Result<()> {
        let refusals = self.suspensions.refusals();
        let must_wait =
            |lane: &Lane| refusals.iter().any(|(stream, _, is_due)| *stream == lane.stream && !is_due);
        let closed =
            self.assigned.iter().filter(|lane| !self.intake.lanes.contains_key(lane) && !must_wait(lane));
        match self.open_lanes(&closed.copied().collect::<Vec<_>>()) {
            Err(error) if error.kind == ErrorKind::Unavailable => _ = self.sink.health.failed(&error),
            outcome => outcome?,
        }
        Ok(())
    }

    /// Has the client fetch the open lanes alone, each from where it stands.
    fn fetch_open_lanes(&mut self) -> Result<()> {
        let (Group { consumer, targets }, mut starts) = (&self.group, TopicPartitionList::new());
        for (lane, state) in self.intake.lanes.iter().filter(|(lane, _)| self.assigned.contains(lane)) {
            let offset =
                if state.next_offset == 0 { Offset::Beginning } else { Offset::Offset(state.next_offset) };
            self.group.explained(starts.add_partition_offset(
                &targets.streams[lane.stream].topic,
                lane.partition,
                offset,
            ))?;
        }
        self.group.explained(consumer.assign(&starts))?;
        self.lanes.send_replace(self.intake.lanes.keys().copied().collect());
        // A partition stays paused from one assignment to the next.
        self.paused = false;
        self.group.explained(consumer.resume(&starts))
    }

    /// Moves lanes back to where their ledger ends, as after a restore of ClickHouse or a reset of the offsets.
    fn go_back(&mut self, lanes: &[Lane]) -> Result<()> {
        let reader = PartitionReader::new(&self.sink.kafka)?;
        for (lane, state) in self.intake.lanes.iter_mut().filter(|(lane, _)| lanes.contains(lane)) {
            let (topic, partition) = (&self.group.targets.streams[lane.stream].topic, lane.partition);
            let end = reader.end(topic, partition, Reach::Decided)?;
            state.next_offset = reader.offset_of_seq(topic, partition, state.chain.through() + 1, end)?;
            state.may_have_skipped = false;
            tracing::warn!(
                topic,
                partition,
                offset = state.next_offset,
                "the group's offset is beyond the ledger; going back"
            );
        }
        self.fetch_open_lanes()
    }

    fn open_lanes(&mut self, lanes: &[Lane]) -> Result<()> {
        if lanes.is_empty() {
            return Ok(());
        }
        let Group { consumer, targets } = self.group.clone();
        let mut wanted = TopicPartitionList::new();
        lanes
            .iter()
            .for_each(|lane| _ = wanted.add_partition(&targets.streams[lane.stream].topic, lane.partition));
        let committed = self.group.explained(consumer.committed_offsets(wanted, REQUEST_TIMEOUT))?;
        let clickhouse = &self.sink.clickhouse;
        let (books, holes) = self.runtime.block_on(async {
            Ok::<_, Error>((clickhouse.books().await?, clickhouse.open_holes(&targets.tables()).await?))
        })?;

        for element in committed.elements() {
            let Some(stream) = targets.place_of(element.topic()) else { continue };
            let (target, partition) = (&targets.streams[stream], element.partition());
            // An offset means nothing in a topic that was made again.
            let offset = match element.offset() {
                Offset::Offset(offset) if ["", &target.info.id].contains(&element.metadata()) => Some(offset),
                _ => None,
            };
            // A new generation has no use for the events of the earlier ones.
            let since = Some(target.table.schema().since).filter(|_| target.table.schema().generation > 1);
            let start = start_offset(offset, books.through(&target.table, partition).or(since));
            self.intake.open_lane(Lane { stream, partition }, start, &books, &holes);
            // A topic that came back with fewer partitions leaves some to nobody. Partition 0 answers for them.
            let known = progress(&targets.manifest, target).map_or(0, |progress| progress.lasts.len());
            for gone in (target.info.partitions..known).filter(|_| partition == 0) {
                self.intake.open_lane(Lane { stream, partition: gone as i32 }, 0, &books, &holes);
            }
        }
        self.fetch_open_lanes()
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
        let (reader, mut skipped) = (PartitionReader::new(&self.sink.kafka)?, Vec::new());
        for (lane, (offset, last)) in silent {
            let target = &targets.streams[lane.stream];
            // The manifest was committed before this end is read, so its events lie below it if they exist at all.
            let has_more = || {
                let end = reader.end(&target.topic, lane.partition, Reach::Written)?;
                let start = if offset > end { 0 } else { offset };
                Ok::<_, Error>(reader.first_event(&target.topic, lane.partition, start..end)?.is_some())
            };
            match if (lane.partition as usize) < target.info.partitions { has_more() } else { Ok(false) } {
                Ok(false) if self.intake.lanes[&lane].may_have_skipped => skipped.push(lane),
                Ok(false) => self.intake.end_lane(lane, last),
                Ok(true) => {}
                // This is where a transaction that hangs in one partition shows. Each further look would wait as long.
                Err(error) => {
                    tracing::warn!(stage = "sink", "{error}");
                    break;
                }
            }
        }
        if skipped.is_empty() { Ok(()) } else { self.go_back(&skipped) }
    }

    /// Says whether the writer took the batch.
    fn hand_over(&mut self) -> bool {
        let patience = if self.is_full() && !self.paused { PAUSE_AFTER } else { Duration::from_millis(5) };
        let free =
            async { tokio::time::timeout(patience, self.writer.clone().acquire_owned()).await.ok()?.ok() };
        let Some(turn) = self.runtime.block_on(free) else { return false };
        let batch = Batch { _turn: Some(turn), ..self.take() };
        self.gathers_until =
            Instant::now() + self.limits.gathering(batch.records, batch.bytes, batch.rows.len());
        _ = self.batches.blocking_send(batch);
        true
    }

    /// Pauses the partitions while the writer cannot take a full batch, and while records gather. Polling goes on, so
    /// that this member stays in the group.
    fn pause_if_needed(&mut self) -> Result<()> {
        if !self.manifest.borrow().backlog {
            self.gathers_until = Instant::now();
        }
        let pause = self.is_full() || Instant::now() < self.gathers_until;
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
        Ok(())
    }
}
