//! One sink, as `group.rs`, `intake.rs` and `writer.rs` in `sink/src` run it.

use tidemark_rules::Seq;
use tidemark_rules::ledger::{Chain, Link, Span, start_offset};

use super::Variant;
use super::log::{Event, Log, MAX_PARTITIONS};
use super::store::{Hole, Store};

pub type Offsets = [Option<usize>; MAX_PARTITIONS];

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub enum Lane {
    #[default]
    Unassigned,
    Assigned,
    /// The books are read after the group's offset.
    HasOffset(Option<usize>),
    Open {
        chain: Chain,
        next_offset: usize,
        open_holes: Vec<Span>,
    },
}

/// One request of a batch that is being stored.
#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub enum Write {
    Insert(Vec<Event>),
    Hole(Hole),
    Ledger { partition: usize, through: Seq },
    Offset { partition: usize, next: usize },
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Sink {
    pub lanes: [Lane; MAX_PARTITIONS],
    /// In the order in which they are made.
    pub writes: Vec<Write>,
    /// The served watermark, when it last read the books.
    pub served: Seq,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Open,
    /// With no events, it finds a tail that Kafka has lost.
    Fetch {
        events: usize,
    },
}

impl Sink {
    pub fn work(&self, partition: usize, log: &Log, mut offer: impl FnMut(Work)) {
        match &self.lanes[partition] {
            Lane::Assigned | Lane::HasOffset(_) => offer(Work::Open),
            Lane::Open { chain, next_offset, .. } if self.writes.is_empty() => {
                let held = log.partitions[partition].held_from(*next_offset).len();
                (1..=held).for_each(|events| offer(Work::Fetch { events }));
                if held == 0 && chain.through() < log.manifest().lasts[partition] {
                    offer(Work::Fetch { events: 0 });
                }
            }
            _ => {}
        }
    }

    pub fn open(&mut self, partition: usize, offsets: &Offsets, store: &Store) {
        self.lanes[partition] = match self.lanes[partition] {
            Lane::HasOffset(offset) => Lane::Open {
                chain: Chain::new(store.ledger[partition].unwrap_or(0)),
                next_offset: start_offset(offset.map(|offset| offset as i64), store.ledger[partition])
                    as usize,
                open_holes: store
                    .open_holes()
                    .filter(|hole| hole.partition == partition)
                    .map(|hole| hole.span)
                    .collect(),
            },
            _ => Lane::HasOffset(offsets[partition]),
        };
    }

    pub fn fetch(&mut self, partition: usize, events: usize, log: &Log, variant: Option<Variant>) {
        let Lane::Open { chain, next_offset, open_holes } = &mut self.lanes[partition] else { return };
        let events = &log.partitions[partition].held_from(*next_offset)[..events];
        let mut found = Vec::new();
        for event in events {
            if let Link::AfterHole(span) = chain.follow(event.previous.into(), event.seq.into()) {
                found.extend(span.above(self.served));
            }
            *next_offset = usize::from(event.offset) + 1;
        }
        if events.is_empty() {
            found.extend(
                chain.end_at(log.manifest().lasts[partition]).and_then(|span| span.above(self.served)),
            );
        }
        open_holes.extend(&found);
        let filled = open_holes.extract_if(.., |span| chain.fills(*span));

        let hole = |span, mended_at| Write::Hole(Hole { partition, span, mended_at });
        let writes = &mut self.writes;
        writes.extend((!events.is_empty()).then(|| Write::Insert(events.to_vec())));
        writes.extend(found.into_iter().map(|span| hole(span, 0)));
        writes.extend(filled.map(|span| hole(span, span.after + 1)));
        let ledger = Write::Ledger { partition, through: chain.through() };
        writes.insert(if variant == Some(Variant::LedgerBeforeInsert) { 0 } else { writes.len() }, ledger);
        if !events.is_empty() {
            let place = if variant == Some(Variant::OffsetsBeforeInsert) { 0 } else { writes.len() };
            writes.insert(place, Write::Offset { partition, next: *next_offset });
        }
    }

    /// Whether it has read the event, and has yet to insert it.
    pub fn holds(&self, event: &Event) -> bool {
        self.writes.iter().any(|write| matches!(write, Write::Insert(events) if events.contains(event)))
    }
}
