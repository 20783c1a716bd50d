//! Writes a batch to ClickHouse: rows first, and only then what vouches for them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tidemark_connect::clickhouse::{Books, LedgerEntry, ParkedRecord};
use tidemark_connect::{Error, ErrorKind, Result, failpoint, metrics};
use tidemark_rules::Seq;
use tidemark_schemas::codec::{StoredRow, key_text};

use crate::Sink;
use crate::batch::{Batch, Position, Rows};
use crate::served::Served;
use crate::targets::{Lane, Target, Targets};

const CONCURRENT_INSERTS: usize = 4;

pub struct Writer {
    sink: Sink,
    pub targets: Arc<Targets>,
    pub served: Served,
    /// As they were last read, with what has been written since.
    pub books: Books,
    /// What this writer knows the ledger to have held.
    vouched: BTreeMap<Lane, Seq>,
}

impl Writer {
    pub fn new(sink: &Sink, targets: Arc<Targets>) -> Self {
        // A counter's first rise shows in a rate only if it was scraped at 0.
        for target in &targets.streams {
            metrics::STORED_ROWS.with_label_values(&[target.table.stream()]);
            metrics::STORED_BYTES.with_label_values(&[target.table.stream()]);
        }
        Self {
            sink: sink.clone(),
            served: Served::new(&targets),
            targets,
            books: Books::default(),
            vouched: BTreeMap::new(),
        }
    }

    /// Repeats a request, with backoff, for as long as ClickHouse is away or overloaded.
    pub async fn patiently<T, F: Future<Output = Result<T>>>(
        sink: &Sink,
        request: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            match request().await {
                Err(error) if error.kind == ErrorKind::Unavailable && !sink.shutdown.is_cancelled() => {
                    sink.health.back_off(&error, &sink.shutdown).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// An empty batch still checks the books, and advances the served watermark if it can.
    pub async fn store(&mut self, batch: Batch) -> Result<BTreeMap<Lane, Position>> {
        let Batch { rows, holes, mut parked, positions, records, turn: _turn, .. } = batch;
        let (sink, targets) = (&self.sink, &self.targets);
        let written: Vec<usize> = rows.keys().copied().collect();
        if !rows.is_empty() {
            failpoint("before_insert");
            let inserts: Vec<_> =
                rows.into_iter().map(|(stream, rows)| insert(sink, &targets.streams[stream], rows)).collect();
            parked.extend(stream::iter(inserts).buffer_unordered(CONCURRENT_INSERTS).try_concat().await?);
            metrics::BATCH_ROWS.with_label_values(&["sink"]).observe(records as f64);
            failpoint("after_insert");
        }
        for (record, _) in parked.iter().take(10) {
            tracing::warn!(id = record.id(), "parking a record: {}", record.reason);
        }
        // A hole and its filling can be in one batch, and the later write is the one that counts.
        let (found, filled): (Vec<_>, Vec<_>) = holes.into_iter().partition(|hole| hole.mended_at == 0);
        Self::patiently(sink, || sink.clickhouse.write_holes(&found)).await?;
        Self::patiently(sink, || sink.clickhouse.write_holes(&filled)).await?;
        Self::patiently(sink, || sink.clickhouse.park(&parked)).await?;

        self.books = Self::patiently(sink, || sink.clickhouse.books()).await?;
        self.check_books()?;
        targets.streams.iter().for_each(|target| target.note_served(&self.books));
        for table in written
            .iter()
            .map(|stream| &targets.streams[*stream].table)
            .filter(|table| self.books.has_parked(table))
        {
            Self::patiently(sink, || sink.clickhouse.supersede_parked(table)).await?;
        }
        let entry = |(lane, position): (&Lane, &Position)| {
            LedgerEntry::new(&targets.streams[lane.stream].table, lane.partition, position.through)
        };
        let mut entries: Vec<_> = positions.iter().map(entry).collect();
        entries.iter().for_each(|entry| self.books.note(entry));
        let advance = self.served.advance(targets, &self.books);
        entries.extend(advance.entries.iter().cloned());
        if !positions.is_empty() {
            failpoint("before_ledger");
        }
        Self::patiently(sink, || sink.clickhouse.write_ledger(&entries)).await?;
        if !positions.is_empty() {
            failpoint("after_ledger");
        }
        advance.report();
        for entry in &entries {
            let stream = targets.streams.iter().position(|target| target.table.uuid == entry.table_uuid);
            self.vouched
                .extend(stream.map(|stream| (Lane { stream, partition: entry.partition }, entry.through)));
        }
        for table in targets.streams.iter().map(|target| &target.table) {
            metrics::HOLES.with_label_values(&[table.stream()]).set(self.books.open_holes(table));
            metrics::PARKED.with_label_values(&[table.stream()]).set(self.books.parked_waiting(table));
        }
        sink.health.ready();
        Ok(positions)
    }

    /// The ledger's claims are cumulative, so none may be added to one that has lost an earlier claim.
    fn check_books(&self) -> Result<()> {
        let is_lost = |(lane, through): &(&Lane, &Seq)| {
            self.books.through(&self.targets.streams[lane.stream].table, lane.partition) < Some(**through)
        };
        match self.vouched.iter().find(is_lost) {
            Some((lane, _)) => {
                let stream = self.targets.streams[lane.stream].table.stream();
                Err(Error::superseded(format!(
                    "ClickHouse has lost the table or the ledger of stream {stream}, which is read again from Kafka"
                )))
            }
            None => Ok(()),
        }
    }
}

async fn send(sink: &Sink, target: &Target, rows: &[Bytes]) -> Result<()> {
    let (statement, header) = (target.table.queries.insert(), Bytes::from(target.table.layout().header()));
    Writer::patiently(sink, || sink.clickhouse.insert(&statement, [&header].into_iter().chain(rows).cloned()))
        .await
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
    let mut reason = error.without_values();
    let mut tombstone = Vec::new();
    table.layout().put_tombstone(&mut tombstone, row.key, row.seq, row.offset);
    match send(sink, target, &[tombstone.into()]).await {
        Err(error) if error.kind == ErrorKind::BadData => {
            reason += " (its tombstone was refused too, so an older version may still show)"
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
    Ok((record, Bytes::copy_from_slice(row.bytes)))
}
