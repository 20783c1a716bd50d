//! What one flush writes.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use bytes::Bytes;
use tidemark_connect::clickhouse::{Hole, ParkedRecord, Table};
use tidemark_rules::Seq;
use tidemark_schemas::fit::Fit;
use tokio::sync::OwnedSemaphorePermit;

use crate::targets::Lane;

/// Small enough for the allocator to keep in a size class, where a freed chunk is the next to be given out.
const CHUNK_BYTES: usize = 64 << 10;

/// One stream's rows as RowBinary, cut into full chunks wherever that falls. One growing buffer would leave twice
/// its size behind, and chunks cut between rows would be partly empty, so that memory depended on the rows' size.
#[derive(Default)]
pub struct Rows {
    full: Vec<Bytes>,
    open: Vec<u8>,
    /// The partition that each row came from, which is needed if ClickHouse refuses the row.
    partitions: Vec<i32>,
    /// The [`key_digest`] of each row.
    pub keys: Vec<u64>,
    /// What the views need for them.
    pub fit: Fit,
}

/// Of a key as the table stores it.
pub fn key_digest(key: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(key)
}

impl Rows {
    pub fn push(&mut self, mut row: &[u8], partition: i32) {
        while let Some((fitting, rest)) = row.split_at_checked(CHUNK_BYTES - self.open.len()) {
            self.open.extend_from_slice(fitting);
            self.full.push(std::mem::replace(&mut self.open, Vec::with_capacity(CHUNK_BYTES)).into());
            row = rest;
        }
        self.open.extend_from_slice(row);
        self.partitions.push(partition);
    }

    pub fn into_parts(mut self) -> (Vec<Bytes>, Vec<i32>) {
        self.full.push(self.open.into());
        (self.full, self.partitions)
    }
}

/// Where a partition stands once the batch is stored.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub through: Seq,
    pub next_offset: Option<i64>,
}

#[derive(Default)]
pub struct Batch {
    /// By the stream's place among the targets.
    pub rows: BTreeMap<usize, Rows>,
    pub holes: Vec<Hole>,
    pub parked: Vec<(ParkedRecord, Bytes)>,
    /// Events that say that a key which no table can hold has no row.
    pub gone: Vec<ParkedRecord>,
    pub positions: BTreeMap<Lane, Position>,
    /// The records read, and the bytes held for them.
    pub records: usize,
    pub bytes: usize,
    /// How often each stream had been refused when its records were read. Most never were, and are not listed.
    pub refusals: BTreeMap<usize, u64>,
    /// Keeps the next batch from being handed over until this one's rows are inserted.
    pub _turn: Option<OwnedSemaphorePermit>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.records == 0 && self.holes.is_empty() && self.positions.is_empty()
    }

    /// Takes out all of one stream, which is read again from Kafka.
    pub fn leave_out(&mut self, stream: usize, table: &Table) {
        self.rows.remove(&stream);
        self.positions.retain(|lane, _| lane.stream != stream);
        self.holes.retain(|hole| hole.table_uuid != table.uuid);
        self.parked.retain(|(record, _)| record.table_uuid != table.uuid);
        self.gone.retain(|record| record.table_uuid != table.uuid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_of_any_size_fill_every_chunk_but_the_last() {
        let sizes = [CHUNK_BYTES, 1, CHUNK_BYTES - 1, 105_000, 300, 3 * CHUNK_BYTES + 7, 300];
        let given: Vec<Vec<u8>> = (0..).zip(sizes).map(|(byte, size)| vec![byte; size]).collect();
        let mut rows = Rows::default();
        (0..).zip(&given).for_each(|(partition, row)| rows.push(row, partition));
        let (chunks, partitions) = rows.into_parts();
        assert_eq!(chunks.concat(), given.concat());
        assert_eq!(partitions, [0, 1, 2, 3, 4, 5, 6]);
        assert!(chunks.iter().rev().skip(1).all(|chunk| chunk.len() == CHUNK_BYTES));
    }
}
