//! Inserts a batch's rows. A stream that ClickHouse refuses is left out, and the others go on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tidemark_connect::clickhouse::{Hole, ParkedRecord};
use tidemark_connect::kafka::PartitionReader;
use tidemark_connect::{Error, ErrorKind, Result, failpoint, metrics};

use crate::Sink;
use crate::batch::{Batch, Position, Rows};
use crate::refusals::Refused;
use crate::targets::{Lane, Target, Targets};

const CONCURRENT_INSERTS: usize = 4;

/// What is left of a batch once its rows are in their tables. Streams are given by their place among the targets.
#[derive(Default)]
pub struct Inserted {
    /// The digests of the rows' keys.
    pub keys: BTreeMap<usize, Vec<u64>>,
    pub holes: Vec<Hole>,
    pub parked: Vec<(ParkedRecord, Bytes)>,
    pub gone: Vec<ParkedRecord>,
    pub positions: BTreeMap<Lane, Position>,
    /// The streams that were left out, with the time that it took to learn why.
    pub refused: Vec<(usize, Error, Duration)>,
}

impl Inserted {
    /// It has only rows, so it takes little memory while it waits for the ledger.
    pub fn is_plain(&self) -> bool {
        self.holes.is_empty() && self.parked.is_empty() && self.gone.is_empty()
    }

    /// `earlier` must be plain.
    pub fn after(mut self, earlier: Self) -> Self {
        earlier.keys.into_iter().for_each(|(stream, keys)| self.keys.entry(stream).or_default().extend(keys));
        earlier.positions.into_iter().for_each(|(lane, at)| _ = self.positions.entry(lane).or_insert(at));
        self
    }
}

pub async fn insert_batch(sink: &Sink, targets: &Arc<Targets>, mut batch: Batch) -> Result<Inserted> {
    if !batch.parked.is_empty() {
        // A setting that accepts these records, such as `clamp_dates`, may have been published just before them.
        let known = targets.clone();
        sink.kafka.blocking(move |kafka| known.check_no_new_schema(&PartitionReader::new(kafka)?)).await?;
    }
    let (mut keys, mut refused, began) = (BTreeMap::new(), Vec::new(), Instant::now());
    if !batch.rows.is_empty() {
        failpoint("before_insert");
        let insert = async |(stream, mut rows): (usize, Rows)| {
            let (keys, began) = (std::mem::take(&mut rows.keys), Instant::now());
            (stream, keys, insert(sink, &targets.streams[stream], rows).await, began.elapsed())
        };
        let inserts: Vec<_> = std::mem::take(&mut batch.rows).into_iter().map(insert).collect();
        let outcomes: Vec<_> = stream::iter(inserts).buffer_unordered(CONCURRENT_INSERTS).collect().await;
        for (stream, written, outcome, cost) in outcomes {
            let target = &targets.streams[stream];
            match outcome {
                Ok(parked) => {
                    batch.parked.extend(parked);
                    keys.insert(stream, written);
                }
                Err(error)
                    if error.is_servers() || error.kind.is_stale() && has_changed(sink, target).await? =>
                {
                    return Err(error);
                }
                Err(error) => {
                    batch.leave_out(stream, &target.table);
                    refused.push((stream, error, cost));
                }
            }
        }
        metrics::BATCH_ROWS.with_label_values(&["sink"]).observe(batch.records as f64);
        sink.flushes.send_modify(|flushes| flushes.record(began.elapsed()));
        failpoint("after_insert");
    }
    let Batch { holes, parked, gone, positions, .. } = batch;
    Ok(Inserted { keys, holes, parked, gone, positions, refused })
}

/// Whether a new session would find something to put right. Otherwise what is missing is a user's, such as the target
/// of a view.
async fn has_changed(sink: &Sink, target: &Target) -> Result<bool> {
    let (was, tables) = (&target.table, sink.patiently(|| sink.clickhouse.tables()).await?);
    Ok(!tables.iter().any(|now| {
        (&now.uuid, now.schema(), &now.history) == (&was.uuid, was.schema(), &was.history)
            && now.check_intact().is_ok()
    }))
}

pub async fn send(sink: &Sink, target: &Target, rows: &[Bytes]) -> Result<()> {
    let (statement, header) = (target.table.queries.insert(), Bytes::from(target.table.layout().header()));
    let insert = || sink.clickhouse.insert(&statement, [&header].into_iter().chain(rows).cloned());
    sink.repeating(Error::is_servers, insert).await
}

/// Returns the rows that ClickHouse refused.
async fn insert(sink: &Sink, target: &Target, rows: Rows) -> Result<Vec<(ParkedRecord, Bytes)>> {
    let mut fit = target.fit.lock().await;
    if !fit.covers(&rows.fit) {
        let widen = || async { sink.clickhouse.maker().await?.widen(&target.table, &rows.fit).await };
        *fit = Box::pin(sink.repeating(Error::is_servers, widen)).await?;
    }
    drop(fit);
    let (stream, (chunks, partitions)) = ([target.table.stream()], rows.into_parts());
    let refused = match send(sink, target, &chunks).await {
        Err(error) if error.kind == ErrorKind::BadData => {
            Box::pin(Refused::new(sink, target, &chunks, &partitions)?.sort_out(error)).await?
        }
        outcome => outcome.map(|()| Vec::new())?,
    };
    metrics::STORED_ROWS.with_label_values(&stream).inc_by((partitions.len() - refused.len()) as u64);
    metrics::STORED_BYTES
        .with_label_values(&stream)
        .inc_by(chunks.iter().map(|chunk| chunk.len() as u64).sum());
    Ok(refused)
}
