//! ClickHouse. Every version is a part of its own, which allows more than real merges and mutations do.

use tidemark_rules::Seq;
use tidemark_rules::ledger::Span;
use tidemark_rules::pins::is_in_hole;
use tidemark_rules::versions::rank;

use super::Variant;
use super::log::{Content, Event, MAX_PARTITIONS};

/// Ordered so that of a key's versions the last one wins.
#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Table {
    pub versions: Vec<Event>,
    /// What a running mutation has yet to delete.
    pub doomed: Vec<Event>,
}

impl Table {
    pub fn insert(&mut self, event: Event, variant: Option<Variant>) {
        // A mutation leaves later parts alone, so this copy outlives the one that it deletes.
        self.remove(event);
        self.versions.push(event);
        if variant != Some(Variant::RankByInsertTime) {
            self.versions.sort_by_key(|event| (event.key, rank(event.seq.into(), event.offset.into())));
        }
    }

    pub fn remove(&mut self, event: Event) {
        self.versions.retain(|other| *other != event);
        self.doomed.retain(|other| *other != event);
    }

    pub fn newest(&self, key: u8, at: Seq) -> Option<Event> {
        self.versions.iter().rfind(|event| event.key == key && Seq::from(event.seq) <= at).copied()
    }

    pub fn read(&self, key: u8, at: Seq) -> Content {
        self.newest(key, at).and_then(|event| event.content)
    }

    /// The versions that a merge may drop, in a table with this sort key.
    pub fn outranked<K: PartialEq>(&self, sort_key: impl Fn(&Event) -> K) -> impl Iterator<Item = Event> {
        let versions = self.versions.iter().enumerate();
        versions.filter_map(move |(place, event)| {
            self.versions[place + 1..]
                .iter()
                .any(|later| sort_key(later) == sort_key(event))
                .then_some(*event)
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableName {
    Rows,
    History,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hole {
    pub partition: usize,
    pub span: Span,
    pub mended_at: Seq,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Store {
    pub rows: Table,
    pub history: Table,
    pub floor: Seq,
    pub ledger: [Option<Seq>; MAX_PARTITIONS],
    pub served: Seq,
    pub holes: Vec<Hole>,
}

impl Store {
    pub fn table(&mut self, name: TableName) -> &mut Table {
        match name {
            TableName::Rows => &mut self.rows,
            TableName::History => &mut self.history,
        }
    }

    /// The last write of a hole is the one that counts.
    pub fn write_hole(&mut self, hole: Hole) {
        self.holes.retain(|other| (other.partition, other.span) != (hole.partition, hole.span));
        self.holes.push(hole);
        self.holes.sort();
    }

    pub fn open_holes(&self) -> impl Iterator<Item = Hole> {
        self.holes.iter().copied().filter(|hole| hole.mended_at == 0)
    }

    pub fn is_whole(&self) -> bool {
        self.open_holes().next().is_none()
    }

    pub fn is_in_gap(&self, pin: Seq) -> bool {
        self.holes.iter().any(|hole| is_in_hole(pin, hole.span.after, hole.mended_at))
    }
}
