//! Stores a range of the topics again, beside any running sinks.
//!
//! It reads outside the consumer group and goes through the sink's own intake and writer. Storing an event
//! twice changes nothing, so nobody has to stop.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use tidemark_connect::clickhouse::Books;
use tidemark_connect::kafka::{Kafka, PartitionReader, Reach};
use tidemark_connect::{Result, failpoint};
use tidemark_control::no_such_stream;
use tidemark_rules::Seq;
use tidemark_rules::ledger::Span;
use tokio::runtime::Handle;

use crate::Sink;
use crate::inserts::insert_batch;
use crate::intake::Intake;
use crate::served::progress;
use crate::suspensions::Suspensions;
use crate::targets::{Lane, Targets, Unready};
use crate::writer::Writer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum From {
    Earliest,
    Seq(Seq),
    UnixMillis(i64),
}

/// What would be read from one partition.
#[derive(Clone, Debug)]
pub struct Stretch {
    pub stream: String,
    pub partition: i32,
    /// Commit markers have offsets too, so there are somewhat fewer events than this.
    pub offsets: Range<i64>,
    /// The first seq that Kafka still has in those offsets.
    pub first_seq: Option<Seq>,
    /// The partition's last seq that Kafka no longer holds, or 0.
    pub expired_through: Seq,
}

/// Works out what a replay would read, and changes nothing. It starts earlier than asked wherever the ledger
/// does not reach that far, since skipping ahead would leave a hole.
pub async fn plan(sink: &Sink, from: From, only: Option<String>) -> Result<Vec<Stretch>> {
    let (tables, books) = (sink.clickhouse.tables().await?, sink.clickhouse.ledger().await?);
    let through = move |stream: &str, generation, partition| {
        let table =
            tables.iter().find(|table| (table.stream(), table.schema().generation) == (stream, generation));
        table.and_then(|table| books.through(table, partition)).unwrap_or(0)
    };
    sink.kafka.blocking(move |kafka| stretches(kafka, from, only.as_deref(), through)).await
}

fn stretches(
    kafka: &Kafka,
    from: From,
    only: Option<&str>,
    through: impl Fn(&str, u32, i32) -> Seq,
) -> Result<Vec<Stretch>> {
    kafka.require(&kafka.control_topics())?;
    let reader = PartitionReader::new(kafka)?;
    let manifest = reader.last_manifest(Reach::Decided)?.unwrap_or_default();
    if let Some(unknown) = only.filter(|only| !manifest.streams.contains_key(*only)) {
        return Err(no_such_stream(unknown, manifest.streams.keys().map(String::as_str).collect()));
    }
    let mut stretches = Vec::new();
    for (stream, progress) in
        manifest.streams.iter().filter(|(stream, _)| only.is_none_or(|only| only == *stream))
    {
        let topic = kafka.names().topic(stream, progress.topic.as_deref());
        let partitions = kafka.require(std::slice::from_ref(&topic))?[&topic].partitions;
        for (partition, &last) in (0..).zip(&progress.lasts) {
            let mut stretch = Stretch {
                stream: stream.clone(),
                partition,
                offsets: 0..0,
                first_seq: None,
                expired_through: last,
            };
            if (partition as usize) < partitions {
                let (low, end) =
                    (kafka.offsets(&topic, partition)?.0, reader.end(&topic, partition, Reach::Written)?);
                let unstored = through(stream, progress.generation, partition) + 1;
                let start = match from {
                    From::Earliest => low,
                    From::Seq(seq) => reader.offset_of_seq(&topic, partition, seq.min(unstored), end)?,
                    From::UnixMillis(time) => {
                        (reader.offset_of_time(&topic, partition, time)?.unwrap_or(end))
                            .min(reader.offset_of_seq(&topic, partition, unstored, end)?)
                    }
                };
                stretch.offsets = start..end;
                stretch.first_seq = reader.first_event(&topic, partition, start..end)?.map(|(.., seq)| seq);
                stretch.expired_through = reader
                    .first_event(&topic, partition, low..end)?
                    .map_or(last, |(_, previous, _)| previous);
            }
            stretches.push(stretch);
        }
    }
    Ok(stretches)
}

/// Replays from `from`, telling `advance` the offsets that are done and their total. Returns the records read.
pub async fn run(
    sink: &Sink,
    from: From,
    only: Option<String>,
    advance: impl Fn(u64, u64) + Send + 'static,
) -> Result<u64> {
    let targets = Arc::new(Targets::prepare(&sink.kafka, &sink.clickhouse, Duration::MAX).await?);
    let is_wanted = |unready: &&Unready| only.as_ref().is_none_or(|only| *only == unready.schema.stream);
    if let Some(Unready { schema, error }) = targets.unready.iter().find(is_wanted) {
        return Err(error.clone().of_stream(&schema.stream));
    }
    failpoint("before_replay");
    let stretches = plan(sink, from, only).await?;
    let mut floors = Vec::new();
    for target in &targets.streams {
        let sql = format!(
            "SELECT if(count() = 0, toUInt64({}), min(_seq)) FROM {}",
            Seq::MAX,
            target.table.queries.table()
        );
        floors.push(sink.clickhouse.count(&sql).await? as Seq);
    }
    let books = sink.clickhouse.books().await?;
    let holes = sink.clickhouse.open_holes(&targets.tables()).await?;
    let mut intake = Intake::new(targets.clone());
    intake.is_replay = true;
    let mut lanes = Vec::new();
    for stretch in stretches {
        let Some(stream) = targets.streams.iter().position(|it| it.table.stream() == stretch.stream) else {
            continue;
        };
        let lane = Lane { stream, partition: stretch.partition };
        intake.open_lane(lane, stretch.offsets.start, &books, &holes);
        if let Some(span) = lost_for_good(&targets, &books, lane, stretch.expired_through, floors[stream]) {
            intake.record_hole(lane, span);
        }
        lanes.push((lane, stretch.offsets));
    }
    let (replayer, runtime) = (sink.clone(), Handle::current());
    sink.kafka.blocking(move |_| replay(&replayer, &runtime, targets, intake, &lanes, advance)).await
}

/// A table that was emptied keeps its UUID, so its ledger still vouches for what Kafka has since expired. The
/// sign of that is a table whose lowest seq, `floor`, lies above those events.
fn lost_for_good(
    targets: &Targets,
    books: &Books,
    lane: Lane,
    expired_through: Seq,
    floor: Seq,
) -> Option<Span> {
    let target = &targets.streams[lane.stream];
    let span = Span {
        after: target.table.schema().since,
        through: expired_through.min(target.through(books, lane.partition)),
    };
    (span.after < span.through && span.through < floor).then_some(span)
}

fn replay(
    sink: &Sink,
    runtime: &Handle,
    targets: Arc<Targets>,
    mut intake: Intake,
    lanes: &[(Lane, Range<i64>)],
    advance: impl Fn(u64, u64),
) -> Result<u64> {
    let reader = PartitionReader::new(&sink.kafka)?;
    let mut writer = Writer::new(sink, targets.clone(), Suspensions::default());
    writer.served.push(Arc::new(targets.manifest.clone()));
    let mut store = |batch| {
        let mut inserted = runtime.block_on(insert_batch(sink, &targets, batch))?;
        match inserted.refused.pop() {
            Some((stream, error, _)) => Err(error.of_stream(targets.streams[stream].table.stream())),
            None => runtime.block_on(writer.store(inserted)),
        }
    };
    let total: i64 = lanes.iter().map(|(_, offsets)| offsets.end - offsets.start).sum();
    let (mut done, mut records) = (0, 0);
    for (lane, offsets) in lanes {
        let target = &targets.streams[lane.stream];
        if !offsets.is_empty() {
            reader.scan::<()>(&target.topic, lane.partition, offsets.clone(), |message| {
                intake.accept(lane.stream, message, || PartitionReader::new(&sink.kafka))?;
                records += 1;
                if sink.limits().is_full(intake.batch.records, intake.batch.bytes) {
                    store(intake.take())?;
                    advance((done + intake.lanes[lane].next_offset - offsets.start) as u64, total as u64);
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        // The manifest is older than the end that was just reached.
        let last = progress(&targets.manifest, target)
            .and_then(|progress| progress.lasts.get(lane.partition as usize));
        intake.end_lane(*lane, last.copied().unwrap_or(0));
        done += offsets.end - offsets.start;
    }
    store(intake.take())?;
    advance(total as u64, total as u64);
    Ok(records)
}
