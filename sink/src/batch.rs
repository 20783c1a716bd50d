//! What one flush writes.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidemark_connect::clickhouse::{Hole, ParkedRecord};
use tidemark_rules::Seq;
use tokio::sync::OwnedSemaphorePermit;

use crate::targets::Lane;

const CHUNK_BYTES: usize = 256 << 10;

/// One stream's rows as RowBinary. They are kept in chunks of one size, which the next batch reuses. One growing
/// buffer would be copied again and again, and leave twice its size behind.
#[derive(Default)]
pub struct Rows {
    full: Vec<Bytes>,
    open: Vec<u8>,
    /// The partition that each row came from, which is needed if ClickHouse refuses the row.
    pub partitions: Vec<i32>,
}

impl Rows {
    /// Where to append a row of about `bytes`.
    pub fn room_for(&mut self, bytes: usize) -> &mut Vec<u8> {
        if !self.open.is_empty() && self.open.len() + bytes > CHUNK_BYTES {
            let next = Vec::with_capacity(CHUNK_BYTES.max(bytes));
            self.full.push(std::mem::replace(&mut self.open, next).into());
        }
        &mut self.open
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
    pub positions: BTreeMap<Lane, Position>,
    /// The records read, and the bytes held for them.
    pub records: usize,
    pub bytes: usize,
    /// Keeps the next batch from being handed over until this one's rows are inserted.
    pub turn: Option<OwnedSemaphorePermit>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.records == 0 && self.holes.is_empty() && self.positions.is_empty()
    }
}
