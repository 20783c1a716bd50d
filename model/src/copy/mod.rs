//! From Kafka to a reader: sinks, merges, reclaim, repair and pins. The bounds say which of them take part.

mod log;
mod properties;
mod reader;
mod reclaim;
mod repair;
mod sink;
mod store;

use std::sync::Arc;

use stateright::Property;
use tidemark_rules::Seq;
use tidemark_rules::ledger::{covers, is_servable};

use self::log::{Event, Log, MAX_PARTITIONS};
use self::properties::Witness;
use self::reader::Reader;
use self::reclaim::Reclaim;
use self::repair::Pass;
use self::sink::{Lane, Offsets, Sink, Work, Write};
use self::store::{Store, TableName};
use crate::{Checked, System};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    OffsetsBeforeInsert,
    LedgerBeforeInsert,
    RankByInsertTime,
    /// The ledger keeps the last write, and not the highest.
    LedgerByInsertTime,
    TombstoneTtl,
    ReclaimInOneStep,
    ReclaimIgnoresKafka,
    /// Not a safeguard but an assumption: here a sink holds a batch for longer than Kafka retains it.
    SinkOutsleepsRetention,
    ServesBelowUnmetIntent,
    GapsCheckedOnlyAfterRead,
    /// The reconciler closes a hole at the served watermark, without waiting for the head.
    HoleClosedAtOnce,
    /// The reconciler closes a hole without outranking those of its events that Kafka still holds.
    HoleClosedOverHeldEvents,
}

#[derive(Clone, Copy, Debug)]
pub struct Copying {
    pub keys: u8,
    pub partitions: usize,
    pub sinks: usize,
    pub writes: u8,
    /// Crashes of a sink, rebalances, and offsets that are reset backward.
    pub faults: u8,
    pub tears: u8,
    /// Offsets that are reset forward, and events that expire before they are stored.
    pub losses: u8,
    /// With it, Kafka also expires what is stored.
    pub reclaim: bool,
    /// Keeps history, and has a reader that pins it.
    pub pins: bool,
    pub variant: Option<Variant>,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
struct Spent {
    writes: u8,
    faults: u8,
    tears: u8,
    losses: u8,
    reclaim: bool,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct State {
    /// Shared, because most steps leave it alone.
    log: Arc<Log>,
    offsets: Offsets,
    owners: [usize; MAX_PARTITIONS],
    sinks: [Sink; 2],
    store: Store,
    reclaim: Option<Reclaim>,
    pass: Option<Pass>,
    reader: Option<Reader>,
    witness: Witness,
    spent: Spent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Write {
        key: u8,
        is_delete: bool,
    },
    Publish {
        through: Seq,
    },
    Tear {
        through: Seq,
        events: usize,
    },
    Expire {
        partition: usize,
    },
    Lane {
        sink: usize,
        partition: usize,
        work: Work,
    },
    Store {
        sink: usize,
    },
    Serve {
        watermark: Seq,
    },
    /// The old owner reads and writes on until it hears of this.
    Rebalance {
        partition: usize,
    },
    Revoke {
        sink: usize,
        partition: usize,
    },
    Crash {
        sink: usize,
    },
    Reset {
        partition: usize,
        offset: usize,
    },
    /// A merge, a mutation or a TTL takes one version away.
    Drop(TableName, Event),
    Reclaim {
        floor: Seq,
    },
    Reconcile,
    Read,
}

impl State {
    fn is_stored(&self, partition: usize, event: &Event) -> bool {
        Some(Seq::from(event.seq)) <= self.store.ledger[partition]
    }

    fn is_forward(&self, partition: usize, offset: usize) -> bool {
        offset > self.offsets[partition].unwrap_or(0)
    }
}

impl Copying {
    /// One of everything, and no fault.
    pub const LEAST: Self = Self {
        keys: 1,
        partitions: 1,
        sinks: 1,
        writes: 1,
        faults: 0,
        tears: 0,
        losses: 0,
        reclaim: false,
        pins: false,
        variant: None,
    };

    fn is(&self, variant: Variant) -> bool {
        self.variant == Some(variant)
    }

    /// Any sink may act on any manifest that it has seen, with books of any age.
    fn servable(&self, State { log, store, .. }: &State) -> impl Iterator<Item = Seq> {
        let manifests = log.manifests.iter().filter(|manifest| {
            (is_servable(manifest.watermark, manifest.unmet) || self.is(Variant::ServesBelowUnmetIntent))
                && covers(&manifest.lasts, |partition| store.ledger[partition].unwrap_or(0))
        });
        manifests.map(|manifest| manifest.watermark)
    }

    fn source_accidents(&self, State { log, spent, .. }: &State, steps: &mut Vec<Step>) {
        // The keys are alike until one is written.
        for key in (0..self.keys.min(spent.writes + 1)).filter(|_| spent.writes < self.writes) {
            steps.push(Step::Write { key, is_delete: false });
            steps.extend(log.row(key).map(|_| Step::Write { key, is_delete: true }));
        }
        for through in (log.manifest().watermark + 1..=log.head()).filter(|_| spent.tears < self.tears) {
            steps.extend((1..=log.batch(through).len()).map(|events| Step::Tear { through, events }));
        }
    }

    fn group_accidents(&self, state: &State, steps: &mut Vec<Step>) {
        let (may_fail, may_lose) = (state.spent.faults < self.faults, state.spent.losses < self.losses);
        steps.extend((0..self.sinks).filter(|_| may_fail).map(|sink| Step::Crash { sink }));
        for (partition, held) in state.log.partitions.iter().enumerate() {
            steps.extend((may_fail && self.sinks > 1).then_some(Step::Rebalance { partition }));
            for offset in held.start..=held.events.len() {
                if if state.is_forward(partition, offset) { may_lose } else { may_fail } {
                    steps.push(Step::Reset { partition, offset });
                }
            }
            let may_expire = |oldest: &Event| {
                let is_in_hand = state.sinks.iter().any(|sink| sink.holds(oldest));
                (!is_in_hand || self.is(Variant::SinkOutsleepsRetention))
                    && if state.is_stored(partition, oldest) { self.reclaim } else { may_lose }
            };
            if held.held_from(0).first().is_some_and(may_expire) {
                steps.push(Step::Expire { partition });
            }
        }
    }

    fn store_accidents(&self, state: &State, steps: &mut Vec<Step>) {
        let Store { rows, history, served, .. } = &state.store;
        let has_ttl = |event: &Event| event.content.is_none() && self.is(Variant::TombstoneTtl);
        let from_rows =
            rows.outranked(|event| event.key).chain(rows.versions.iter().copied().filter(has_ttl));
        steps.extend(from_rows.chain(rows.doomed.clone()).map(|event| Step::Drop(TableName::Rows, event)));
        let from_history = history.outranked(|event| (event.key, event.seq)).chain(history.doomed.clone());
        steps.extend(from_history.map(|event| Step::Drop(TableName::History, event)));
        match &state.reclaim {
            Some(reclaim) if rows.doomed.is_empty() && history.doomed.is_empty() => {
                steps.extend(reclaim.floors(&state.store).map(|floor| Step::Reclaim { floor }))
            }
            None if self.reclaim && !state.spent.reclaim && *served > 0 && state.store.is_whole() => {
                steps.push(Step::Reclaim { floor: state.store.floor })
            }
            _ => {}
        }
        steps.extend((self.pins && *served > 0).then_some(Step::Read));
        let late = self.servable(state).filter(|watermark| watermark < served);
        steps.extend(late.map(|watermark| Step::Serve { watermark }));
    }

    /// What a sink remembers matters only at a break in a chain, and would otherwise tell equal states apart.
    fn read_books(&self, state: &mut State, sink: usize) {
        if self.losses > 0 {
            state.sinks[sink].served = state.store.served;
        }
    }

    fn store(&self, state: &mut State, sink: usize, write: Write) {
        let store = &mut state.store;
        match write {
            Write::Insert(events) => {
                for event in events {
                    store.rows.insert(event, self.variant);
                    if self.pins {
                        store.history.insert(event, self.variant);
                    }
                    state.witness.note_insert(event);
                }
            }
            Write::Hole(hole) => store.write_hole(hole),
            Write::Ledger { partition, through } => {
                store.ledger[partition] = store.ledger[partition].max(Some(through));
                self.read_books(state, sink);
            }
            Write::Offset { partition, next } => state.offsets[partition] = Some(next),
        }
    }
}

impl System for Copying {
    type State = State;
    type Step = Step;

    fn bounds(&self) -> Vec<(&'static str, usize)> {
        vec![
            ("keys", self.keys.into()),
            ("partitions", self.partitions),
            ("sinks", self.sinks),
            ("writes", self.writes.into()),
            ("faults", self.faults.into()),
            ("tears", self.tears.into()),
            ("losses", self.losses.into()),
            ("reclaim", self.reclaim.into()),
            ("pins", self.pins.into()),
        ]
    }

    fn start(&self) -> State {
        let mut state = State { log: Arc::new(Log::new(self.partitions)), ..State::default() };
        for partition in 0..self.partitions {
            // A table that has nothing of a partition ignores its offset, so a reset could lose nothing.
            state.store.ledger[partition] = (self.losses > 0).then_some(0);
            let owner = &mut state.sinks[partition % self.sinks];
            owner.lanes[partition] = Lane::HasOffset(None);
            owner.open(partition, &state.offsets, &state.store);
            state.owners[partition] = partition % self.sinks;
        }
        state
    }

    fn duties(&self, state: &State, steps: &mut Vec<Step>) {
        let State { log, store, .. } = state;
        steps.extend((log.manifest().watermark + 1..=log.head()).map(|through| Step::Publish { through }));
        for (sink, own) in state.sinks.iter().enumerate() {
            steps.extend(own.writes.first().map(|_| Step::Store { sink }));
            for partition in 0..self.partitions {
                if state.owners[partition] != sink && own.lanes[partition] != Lane::Unassigned {
                    steps.push(Step::Revoke { sink, partition });
                }
                own.work(partition, log, |work| steps.push(Step::Lane { sink, partition, work }));
            }
        }
        let due = self.servable(state).filter(|watermark| *watermark > store.served);
        steps.extend(due.map(|watermark| Step::Serve { watermark }));
        // Only a hole starts the reconciler, so it covers for nothing else.
        if state.pass.as_ref().map_or(!store.is_whole(), |pass| pass.awaits <= store.served) {
            steps.push(Step::Reconcile);
        }
    }

    fn accidents(&self, state: &State, steps: &mut Vec<Step>) {
        self.source_accidents(state, steps);
        self.group_accidents(state, steps);
        self.store_accidents(state, steps);
    }

    fn take(&self, state: &mut State, step: Step) {
        match step {
            Step::Write { key, is_delete } => {
                state.spent.writes += 1;
                Arc::make_mut(&mut state.log).write(key, is_delete);
            }
            Step::Publish { through } => Arc::make_mut(&mut state.log).publish(through),
            Step::Tear { through, events } => {
                state.spent.tears += 1;
                Arc::make_mut(&mut state.log).tear(through, events);
            }
            Step::Expire { partition } => {
                let oldest = state.log.partitions[partition].held_from(0)[0];
                state.spent.losses += u8::from(!state.is_stored(partition, &oldest));
                Arc::make_mut(&mut state.log).partitions[partition].start += 1;
            }
            Step::Lane { sink, partition, work: Work::Open } => {
                state.sinks[sink].open(partition, &state.offsets, &state.store);
                self.read_books(state, sink);
            }
            Step::Lane { sink, partition, work: Work::Fetch { events } } => {
                state.sinks[sink].fetch(partition, events, &state.log, self.variant)
            }
            Step::Store { sink } => {
                let write = state.sinks[sink].writes.remove(0);
                self.store(state, sink, write);
            }
            Step::Serve { watermark } if self.is(Variant::LedgerByInsertTime) => {
                state.store.served = watermark
            }
            Step::Serve { watermark } => state.store.served = state.store.served.max(watermark),
            Step::Rebalance { partition } => {
                state.spent.faults += 1;
                state.owners[partition] = 1 - state.owners[partition];
                state.sinks[state.owners[partition]].lanes[partition] = Lane::Assigned;
            }
            Step::Revoke { sink, partition } => state.sinks[sink].lanes[partition] = Lane::Unassigned,
            Step::Crash { sink } => {
                state.spent.faults += 1;
                state.sinks[sink] = Sink::default();
                for partition in (0..self.partitions).filter(|partition| state.owners[*partition] == sink) {
                    state.sinks[sink].lanes[partition] = Lane::Assigned;
                }
            }
            Step::Reset { partition, offset } => {
                let is_forward = state.is_forward(partition, offset);
                *if is_forward { &mut state.spent.losses } else { &mut state.spent.faults } += 1;
                state.offsets[partition] = Some(offset);
                state.sinks[state.owners[partition]].lanes[partition] = Lane::Assigned;
            }
            Step::Drop(table, event) => state.store.table(table).remove(event),
            Step::Reclaim { floor } if state.spent.reclaim => {
                state
                    .reclaim
                    .take_if(|reclaim| reclaim.advance(floor, &state.log, &mut state.store, self.variant));
            }
            Step::Reclaim { .. } => {
                (state.reclaim, state.spent.reclaim) = (Some(Reclaim::new(&state.store)), true)
            }
            Step::Reconcile if state.pass.is_some() => {
                state
                    .pass
                    .take_if(|pass| pass.advance(self, Arc::make_mut(&mut state.log), &mut state.store));
            }
            Step::Reconcile => state.pass = Some(Pass::new(&state.store)),
            Step::Read => {
                state.reader.get_or_insert(Reader::new(&state.store)).advance(&state.store, self.variant)
            }
        }
        state.witness.watch(&state.log, &state.store);
    }

    fn has_converged(&self, State { log, store, .. }: &State) -> bool {
        store.served == log.head()
            && store.is_whole()
            && (0..self.keys).all(|key| store.rows.read(key, Seq::MAX) == log.row(key))
    }

    fn properties(&self) -> Vec<Property<Checked<Self>>> {
        properties::of(self)
    }
}
