//! Writes what vouches for a batch, once its rows are inserted.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidemark_connect::clickhouse::{Books, LedgerEntry, ParkedState};
use tidemark_connect::{Error, Result, failpoint, metrics};
use tidemark_rules::Seq;

use crate::Sink;
use crate::batch::Position;
use crate::heartbeats::Heartbeats;
use crate::inserts::Inserted;
use crate::open_records::OpenRecords;
use crate::served::Served;
use crate::suspensions::Suspensions;
use crate::targets::{Lane, Targets};

pub struct Writer {
    sink: Sink,
    targets: Arc<Targets>,
    pub served: Served,
    pub heartbeats: Heartbeats,
    /// As they were last read, with what has been written since.
    pub books: Books,
    /// What this writer knows the ledger to have held.
    vouched: BTreeMap<Lane, Seq>,
    open_records: BTreeMap<usize, OpenRecords>,
    suspensions: Suspensions,
}

impl Writer {
    pub fn new(sink: &Sink, targets: Arc<Targets>, suspensions: Suspensions) -> Self {
        // A counter's first rise shows in a rate only if it was scraped at 0.
        for target in &targets.streams {
            metrics::STORED_ROWS.with_label_values(&[target.table.stream()]);
            metrics::STORED_BYTES.with_label_values(&[target.table.stream()]);
        }
        Self {
            sink: sink.clone(),
            served: Served::new(&targets),
            heartbeats: Heartbeats::new(&targets, sink.fresh_for),
            targets,
            books: Books::default(),
            vouched: BTreeMap::new(),
            open_records: BTreeMap::new(),
            suspensions,
        }
    }

    /// Vouches for a batch whose rows are in their tables. An empty one still checks the books, and advances the
    /// served watermark if it can.
    pub async fn store(&mut self, inserted: Inserted) -> Result<BTreeMap<Lane, Position>> {
        let Inserted { keys, holes, parked, gone, positions, .. } = inserted;
        let (sink, targets) = (&self.sink.clone(), &self.targets.clone());
        for (record, _) in parked.iter().take(10) {
            tracing::warn!(id = record.id(), "parking a record: {}", record.reason);
        }
        // A hole and its filling can be in one batch, and the later write is the one that counts.
        let (found, filled): (Vec<_>, Vec<_>) = holes.into_iter().partition(|hole| hole.mended_at == 0);
        sink.patiently(|| sink.clickhouse.write_holes(&found)).await?;
        sink.patiently(|| sink.clickhouse.write_holes(&filled)).await?;
        sink.patiently(|| sink.clickhouse.park(&parked)).await?;
        // Closed from the start. Like a tombstone in the table, each supersedes the earlier records of its key.
        let closed: Vec<_> = gone.iter().map(|record| (record, record.seq)).collect();
        sink.patiently(|| sink.clickhouse.set_parked(&closed, ParkedState::Superseded)).await?;

        self.books = sink.patiently(|| sink.clickhouse.books()).await?;
        self.check_books()?;
        targets.streams.iter().for_each(|target| target.note_served(&self.books));
        for (stream, table) in targets.streams.iter().map(|target| &target.table).enumerate() {
            let mut set_aside = parked.iter().map(|(record, _)| record).chain(&gone);
            let has_set_aside = set_aside.any(|record| record.table_uuid == table.uuid);
            if has_set_aside || self.may_supersede(stream, keys.get(&stream)).await? {
                self.open_records.remove(&stream);
                sink.patiently(|| sink.clickhouse.supersede_parked(table)).await?;
            }
        }
        let entry = |(lane, position): (&Lane, &Position)| {
            LedgerEntry::new(&targets.streams[lane.stream].table, lane.partition, position.through)
        };
        let mut entries: Vec<_> = positions.iter().map(entry).collect();
        entries.iter().for_each(|entry| self.books.note(entry));
        let advance = self.served.advance(targets, &self.books, &self.suspensions.suspended());
        sink.patiently(|| sink.clickhouse.write_holes(&advance.skipped)).await?;
        entries.extend(advance.entries.iter().cloned());
        if !positions.is_empty() {
            failpoint("before_ledger");
        }
        sink.patiently(|| sink.clickhouse.write_ledger(&entries)).await?;
        if !positions.is_empty() {
            failpoint("after_ledger");
        }
        advance.report();
        if let Some((observed_at, streams)) = self.heartbeats.take_uncaptured() {
            sink.patiently(|| sink.clickhouse.write_uncaptured(observed_at, &streams)).await?;
        }
        let heartbeats = self.heartbeats.take(self.served.covered());
        sink.patiently(|| sink.clickhouse.write_heartbeats(&heartbeats)).await?;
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

    /// Whether one of the keys that were written may be a parked record's.
    async fn may_supersede(&mut self, stream: usize, keys: Option<&Vec<u64>>) -> Result<bool> {
        let (sink, table) = (&self.sink, &self.targets.streams[stream].table);
        let count = self.books.parked(table);
        let Some(keys) = keys.filter(|_| count > 0) else { return Ok(false) };
        if !self.open_records.get(&stream).is_some_and(|open| open.is_current(count)) {
            self.open_records
                .insert(stream, sink.patiently(|| OpenRecords::read(&sink.clickhouse, table, count)).await?);
        }
        Ok(self.open_records[&stream].may_have_any(keys))
    }

    /// The ledger's claims are cumulative, so none may be added to one that has lost an earlier claim.
    fn check_books(&self) -> Result<()> {
        let is_lost = |(lane, through): &(&Lane, &Seq)| {
            self.books.through(&self.targets.streams[lane.stream].table, lane.partition) < Some(**through)
        };
        match self.vouched.iter().find(is_lost) {
            Some((lane, _)) => {
                let stream = self.targets.streams[lane.stream].table.stream();
                Err(Error::changed(format!(
                    "ClickHouse has lost the table or the ledger of stream {stream}, which is read again from Kafka"
                )))
            }
            None => Ok(()),
        }
    }
}
