//! What must hold of the copy. None of it asks the rules that it judges.

use std::cmp::Reverse;

use stateright::Property;
use tidemark_rules::Seq;

use super::log::{Event, Log, MAX_KEYS};
use super::sink::Lane;
use super::store::Store;
use super::{Copying, State};
use crate::Checked;
use crate::promises::*;

const KEYS: std::ops::Range<u8> = 0..MAX_KEYS as u8;

/// What someone who read the copy after every step would remember.
#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Witness {
    /// Of all that was ever inserted for each key, the event that should count.
    winners: [Option<Event>; MAX_KEYS],
    /// How far into the source's history each key has been shown.
    shown: [Seq; MAX_KEYS],
    went_back: bool,
    highest_served: Seq,
}

impl Witness {
    pub fn note_insert(&mut self, event: Event) {
        let winner = &mut self.winners[usize::from(event.key)];
        *winner =
            winner.iter().copied().chain([event]).max_by_key(|event| (event.seq, Reverse(event.offset)));
    }

    pub fn watch(&mut self, log: &Log, store: &Store) {
        for (key, shown) in KEYS.zip(&mut self.shown) {
            match log.held_since(key, store.rows.read(key, Seq::MAX), *shown) {
                Some(seq) => *shown = seq,
                None => self.went_back = true,
            }
        }
        self.highest_served = self.highest_served.max(store.served);
    }
}

type Condition = fn(&Checked<Copying>, &State) -> bool;

const ALWAYS: [(&str, Condition); 7] = [
    // A hole is reported and mended, but only Kafka may cause one.
    (NOTHING_SKIPPED, |_, State { log, store, spent, .. }| {
        store.holes.is_empty()
            || spent.losses > 0
            || log.partitions.iter().any(|partition| partition.start > 0)
    }),
    (WATERMARKS_RISE, |_, state| state.store.served == state.witness.highest_served),
    (SERVED_IS_COVERED, |_, State { log, store, .. }| {
        KEYS.into_iter().all(|key| {
            log.held_since(key, store.rows.read(key, Seq::MAX), store.served).is_some()
                || store.open_holes().any(|hole| hole.partition == log.partition_of(key))
        })
    }),
    (HIGHEST_SEQ_WINS, |_, State { store, witness, .. }| {
        let mut winners = KEYS.zip(witness.winners);
        winners.all(|(key, winner)| store.rows.read(key, Seq::MAX) == winner.and_then(|event| event.content))
    }),
    (NOTHING_COMES_BACK, |_, state| !state.witness.went_back),
    (PIN_IS_STABLE, |_, state| state.reader.is_none_or(|reader| !reader.has_flipped)),
    (PIN_IS_WHOLE, |_, State { log, reader, .. }| {
        let answered = reader.and_then(|reader| Some((reader.pin, reader.answer?)));
        answered.is_none_or(|(pin, answer)| {
            KEYS.zip(answer).all(|(key, content)| log.held_since(key, content, pin).is_some())
        })
    }),
];

pub fn of(model: &Copying) -> Vec<Property<Checked<Copying>>> {
    let sometimes: [(bool, &str, Condition); 10] = [
        (true, "a merge drops a version", |_, State { log, store, .. }| {
            let published: usize = log.partitions.iter().map(|partition| partition.events.len()).sum();
            store.served == log.head() && store.holes.is_empty() && store.rows.versions.len() < published
        }),
        (model.faults > 0, "an old version is read again", |_, state| {
            let mut events = state.log.partitions.iter().flat_map(|partition| &partition.events);
            events.any(|event| {
                state.sinks.iter().any(|sink| sink.holds(event))
                    && state.witness.winners[usize::from(event.key)]
                        .is_some_and(|winner| winner.seq > event.seq)
            })
        }),
        (model.faults > 0 && model.sinks > 1, "two sinks write one partition", |_, state| {
            state
                .sinks
                .iter()
                .all(|sink| !sink.writes.is_empty() && matches!(sink.lanes[0], Lane::Open { .. }))
        }),
        (model.tears > 0, "one seq is stored with two contents", |_, state| {
            let versions = &state.store.rows.versions;
            versions.windows(2).any(|pair| pair[0].seq == pair[1].seq && pair[0].content != pair[1].content)
        }),
        (model.losses > 0, "a repair closes a hole", |_, state| {
            state.log.head() > state.spent.writes.into() && state.pass.is_none() && state.store.is_whole()
        }),
        (model.losses > 0 && model.faults > 0, "a replay fills a hole", |_, state| {
            state.store.holes.iter().any(|hole| hole.mended_at == hole.span.after + 1)
        }),
        (model.reclaim, "a tombstone is reclaimed", |_, state| {
            state.witness.winners[0].is_some() && state.store.rows.newest(0, Seq::MAX).is_none()
        }),
        (model.pins, "a pin shows what has since been overwritten", |_, state| {
            let answer = state.reader.and_then(|reader| reader.answer);
            answer.is_some_and(|answer| answer[0] != state.store.rows.read(0, Seq::MAX))
        }),
        (model.pins && model.reclaim, "pruning overtakes a pin", |_, state| {
            state.reader.is_some_and(|reader| reader.answer.is_some() && reader.pin < state.store.floor)
        }),
        (model.pins && model.losses > 0, "a pin stays refused after the repair", |_, state| {
            state.store.is_whole() && state.reader.is_some_and(|reader| state.store.is_in_gap(reader.pin))
        }),
    ];
    let sometimes = sometimes.into_iter().filter(|(applies, ..)| *applies);
    let always = ALWAYS.into_iter().map(|(name, holds)| Property::always(name, holds));
    always.chain(sometimes.map(|(_, name, holds)| Property::sometimes(name, holds))).collect()
}
