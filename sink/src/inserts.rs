//! Inserts a batch's rows, and sets aside those that ClickHouse refuses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tidemark_connect::clickhouse::{Hole, ParkedRecord};
use tidemark_connect::kafka::PartitionReader;
use tidemark_connect::{Error, ErrorKind, Result, failpoint, metrics};
use tidemark_schemas::codec::{StoredRow, key_text};

use crate::Sink;
use crate::batch::{Batch, Position, Rows};
use crate::targets::{Lane, Target, Targets};

const CONCURRENT_INSERTS: usize = 4;

/// What is left of a batch once its rows are in their tables.
#[derive(Default)]
pub struct Inserted {
    /// Those that had rows, by their place among the targets.
    pub streams: Vec<usize>,
    pub holes: Vec<Hole>,
    pub parked: Vec<(ParkedRecord, Bytes)>,
    pub gone: Vec<ParkedRecord>,
    pub positions: BTreeMap<Lane, Position>,
}

pub async fn insert_batch(sink: &Sink, targets: &Arc<Targets>, batch: Batch) -> Result<Inserted> {
    if !batch.parked.is_empty() {
        // A setting that accepts these records, such as `clamp_dates`, may have been published just before them.
        let known = targets.clone();
        sink.kafka.blocking(move |kafka| known.check_no_new_schema(&PartitionReader::new(kafka)?)).await?;
    }
    let Batch { rows, holes, mut parked, gone, positions, records, turn: _turn, .. } = batch;
    let streams = rows.keys().copied().collect();
    if !rows.is_empty() {
        failpoint("before_insert");
        let inserts: Vec<_> =
            rows.into_iter().map(|(stream, rows)| insert(sink, &targets.streams[stream], rows)).collect();
        parked.extend(stream::iter(inserts).buffer_unordered(CONCURRENT_INSERTS).try_concat().await?);
        metrics::BATCH_ROWS.with_label_values(&["sink"]).observe(records as f64);
        failpoint("after_insert");
    }
    Ok(Inserted { streams, holes, parked, gone, positions })
}

async fn send(sink: &Sink, target: &Target, rows: &[Bytes]) -> Result<()> {
    let (statement, header) = (target.table.queries.insert(), Bytes::from(target.table.layout().header()));
    sink.patiently(|| sink.clickhouse.insert(&statement, [&header].into_iter().chain(rows).cloned())).await
}

/// Returns the rows that ClickHouse refused, which are found by halving the insert.
async fn insert(sink: &Sink, target: &Target, rows: Rows) -> Result<Vec<(ParkedRecord, Bytes)>> {
    let (table, (chunks, partitions)) = (&target.table, rows.into_parts());
    let mut refused = Vec::new();
    match send(sink, target, &chunks).await {
        Err(error) if error.kind == ErrorKind::BadData => {
            let (bytes, mut starts) = (Bytes::from(chunks.concat()), vec![0]);
            for place in 0..partitions.len() {
                starts.push(starts[place] + table.layout().read(&bytes[starts[place]..])?.bytes.len());
            }
            let mut pending = vec![(0..partitions.len(), error)];
            while let Some((Range { start, end }, error)) = pending.pop() {
                if end - start == 1 {
                    let row = table.layout().read(&bytes[starts[start]..])?;
                    refused.push(set_aside(sink, target, &row, partitions[start], &error).await?);
                    continue;
                }
                let middle = start.midpoint(end);
                for half in [start..middle, middle..end] {
                    match send(sink, target, &[bytes.slice(starts[half.start]..starts[half.end])]).await {
                        Err(error) if error.kind == ErrorKind::BadData => pending.push((half, error)),
                        outcome => outcome?,
                    }
                }
            }
        }
        outcome => outcome?,
    }
    metrics::STORED_ROWS
        .with_label_values(&[table.stream()])
        .inc_by((partitions.len() - refused.len()) as u64);
    metrics::STORED_BYTES
        .with_label_values(&[table.stream()])
        .inc_by(chunks.iter().map(|chunk| chunk.len() as u64).sum());
    Ok(refused)
}

async fn set_aside(
    sink: &Sink,
    target: &Target,
    row: &StoredRow<'_>,
    partition: i32,
    error: &Error,
) -> Result<(ParkedRecord, Bytes)> {
    let table = &target.table;
    let mut reason = error.problem.cause.clone();
    let mut tombstone = Vec::new();
    table.layout().put_tombstone(&mut tombstone, row.key, row.seq, row.offset);
    match send(sink, target, &[tombstone.into()]).await {
        Err(error) if error.kind == ErrorKind::BadData => {
            reason += " (its tombstone was refused too, so an older version may show until it is dropped or reclaimed)"
        }
        outcome => outcome?,
    }
    let record = ParkedRecord {
        stream: table.stream().to_owned(),
        table_uuid: table.uuid.clone(),
        partition,
        offset: row.offset,
        seq: row.seq,
        key: key_text(&table.layout().key_to_text(row.key)?),
        reason,
    };
    Ok((record, Bytes::new()))
}
