//! What one flush writes.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidemark_connect::clickhouse::{Hole, ParkedRecord};
use tidemark_rules::Seq;

use crate::targets::Lane;

/// One stream's rows as RowBinary.
#[derive(Default)]
pub struct Rows {
    pub bytes: Vec<u8>,
    /// The partition that each row came from, which is needed if ClickHouse refuses the row.
    pub partitions: Vec<i32>,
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
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.records == 0 && self.holes.is_empty() && self.positions.is_empty()
    }
}
