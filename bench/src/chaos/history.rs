//! What a round leaves behind for the checker. Nothing here comes from the product's code.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

pub type Seq = i64;
pub type Key = i64;
/// Each write has a number of its own, drawn before it begins. An upsert stores it as the row's value.
pub type WriteId = i64;

/// A write that committed, as the journal has it. The journal is written in the write's own transaction, so it
/// also knows those whose reply was lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Write {
    pub id: WriteId,
    pub seq: Seq,
    pub key: Key,
    pub deletes: bool,
}

/// A record of the data topic, as a `read_committed` consumer gets it.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub partition: i32,
    pub seq: Seq,
    pub previous: Seq,
    pub key: Key,
    pub is_tombstone: bool,
    pub value: Option<WriteId>,
}

#[derive(Clone, Copy, Debug)]
pub struct Manifest {
    pub epoch: i64,
    pub watermark: Seq,
    /// The watermark, unless rows below that may be late.
    pub settled: Seq,
    pub consistent: Option<Seq>,
    /// Milliseconds since 1970.
    pub sent_at: i64,
}

pub type Rows = BTreeMap<Key, WriteId>;

pub fn digest(rows: &Rows) -> u64 {
    let mut hasher = DefaultHasher::new();
    rows.hash(&mut hasher);
    hasher.finish()
}

/// Why a reader takes a watermark to be served.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claim {
    View {
        has_hole: bool,
    },
    /// When `wait` was called, this many of [`History::acknowledged`] were, and this was their highest seq.
    Wait {
        writes: usize,
        acknowledged: Seq,
    },
}

/// The live rows, read after `watermark` was claimed. One read ends before the next begins.
#[derive(Clone, Debug)]
pub struct Read {
    pub watermark: Seq,
    /// Every write up to this seq was claimed with it.
    pub settled: Seq,
    pub claim: Claim,
    pub rows: Vec<(Key, WriteId)>,
    /// No later write had begun when the read ended.
    pub last_begun: WriteId,
}

#[derive(Clone, Debug)]
pub struct PinRead {
    pub pin: Seq,
    /// The digest of its rows, or why the pin was refused.
    pub answer: Result<u64, String>,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    /// In seq order.
    pub journal: Vec<Write>,
    /// The writes that their writers were told were durable.
    pub acknowledged: Vec<WriteId>,
    /// In the order of each partition.
    pub events: Vec<Event>,
    pub manifests: Vec<Manifest>,
    pub reads: Vec<Read>,
    pub pins: Vec<PinRead>,
    /// Events may then have seqs that no write drew.
    pub has_backfills: bool,
    /// So they may in snapshot order, where a write can go out in a later batch than its seq.
    pub has_late_rows: bool,
}
