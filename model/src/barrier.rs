//! Writers that draw seqs, and the producer's reader, which decides how far the outbox may be published.
//! It follows `producer/src/reader.rs`.

use std::collections::BTreeSet;

use stateright::Property;
use tidemark_rules::Seq;
use tidemark_rules::frontier::{Frontier, Holder};

use crate::promises::NOTHING_SKIPPED;
use crate::writers::Stage;
use crate::{Checked, System};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    NoBarrier,
    /// Waits for the transactions below the snapshot's `xmax`.
    XmaxBarrier,
    /// Waits for every transaction that has an id.
    FreshXidBarrier,
    NoIntentWrite,
    BarrierOutlivesRestart,
}

#[derive(Clone, Copy, Debug)]
pub struct Barrier {
    pub writers: usize,
    pub draws: u8,
    pub crashes: u8,
    pub variant: Option<Variant>,
}

/// A set of seqs, one bit each.
type Seqs = u16;

fn ascending(seqs: Seqs) -> impl DoubleEndedIterator<Item = Seq> {
    (1..Seq::from(Seqs::BITS)).filter(move |seq| seqs >> seq & 1 == 1)
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
struct Writer {
    stage: Stage,
    rows: Seqs,
    /// The second half of its virtual transaction id.
    transactions: u8,
    /// Given out only in the variants that look at it.
    xid: Option<u8>,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Reading {
    Idle,
    Holders { head: Seq },
    Page,
    Intent { rows: Seqs, through: Seq },
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub struct State {
    writers: Vec<Writer>,
    sequence: u8,
    committed: Seqs,
    /// The sequence and the rows that a crash would leave.
    flushed: (u8, Seqs),
    next_xid: u8,
    xmax: u8,
    frontier: Frontier,
    wants_barrier: bool,
    reading: Reading,
    published: Seqs,
    draws: u8,
    crashes: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    TakeXid(usize),
    Draw(usize),
    RollBackSavepoint(usize),
    Prepare(usize),
    /// With `synchronous_commit = off`. A synchronous one is this and a flush.
    Commit(usize),
    /// Lets go of the locks, which rolls back what was not committed.
    End(usize),
    Flush,
    /// Behind a pooler, so the reader loses its transaction and keeps its memory.
    Crash,
    ReadHead,
    ReadHolders {
        head: Seq,
    },
    ReadPage {
        limit: usize,
    },
    Intend {
        rows: Seqs,
        through: Seq,
    },
}

impl State {
    fn unread(&self) -> impl DoubleEndedIterator<Item = Seq> {
        ascending(self.committed).filter(|seq| *seq > self.frontier.watermark())
    }

    fn flush(&mut self) {
        self.flushed = (self.sequence, self.committed);
    }

    fn has(&self, stage: Stage) -> bool {
        self.writers.iter().any(|writer| writer.stage == stage)
    }
}

impl Barrier {
    fn uses_xids(&self) -> bool {
        matches!(self.variant, Some(Variant::XmaxBarrier | Variant::FreshXidBarrier))
    }

    fn holders(&self, state: &State) -> BTreeSet<Holder> {
        let is_awaited = |writer: &Writer| match self.variant {
            Some(Variant::NoBarrier) => false,
            Some(Variant::XmaxBarrier) => writer.xid.is_some_and(|xid| xid < state.xmax),
            Some(Variant::FreshXidBarrier) => writer.xid.is_some(),
            _ => writer.stage != Stage::Idle,
        };
        let name = |(backend, writer): (usize, &Writer)| writer.stage.holder(backend, writer.transactions);
        state.writers.iter().enumerate().filter(|(_, writer)| is_awaited(writer)).map(name).collect()
    }

    fn take_xid(&self, state: &mut State, writer: usize) {
        if self.uses_xids() && state.writers[writer].xid.is_none() {
            state.writers[writer].xid = Some(state.next_xid);
            state.next_xid += 1;
        }
    }

    fn finish_xid(state: &mut State, writer: usize) {
        state.xmax = state.xmax.max(state.writers[writer].xid.take().map_or(0, |xid| xid + 1));
    }
}

impl System for Barrier {
    type State = State;
    type Step = Step;

    fn bounds(&self) -> Vec<(&'static str, usize)> {
        vec![("writers", self.writers), ("draws", self.draws.into()), ("crashes", self.crashes.into())]
    }

    fn start(&self) -> State {
        State {
            writers: vec![Writer::default(); self.writers],
            sequence: 0,
            committed: 0,
            flushed: (0, 0),
            next_xid: 0,
            xmax: 0,
            frontier: Frontier::new(0),
            wants_barrier: false,
            reading: Reading::Idle,
            published: 0,
            draws: 0,
            crashes: 0,
        }
    }

    fn duties(&self, state: &State, steps: &mut Vec<Step>) {
        for (place, writer) in state.writers.iter().enumerate() {
            if !matches!(writer.stage, Stage::Idle | Stage::Committed) {
                steps.push(Step::Commit(place));
            }
            if writer.stage != Stage::Idle || writer.xid.is_some() {
                steps.push(Step::End(place));
            }
        }
        match state.reading {
            Reading::Idle => steps.extend(state.unread().next().map(|_| Step::ReadHead)),
            Reading::Holders { head } => steps.push(Step::ReadHolders { head }),
            Reading::Page => {
                steps.extend((1..=state.unread().count().max(1)).map(|limit| Step::ReadPage { limit }))
            }
            Reading::Intent { rows, through } => steps.push(Step::Intend { rows, through }),
        }
    }

    fn accidents(&self, state: &State, steps: &mut Vec<Step>) {
        let (may_draw, may_crash) = (state.draws < self.draws, state.crashes < self.crashes);
        for (place, writer) in state.writers.iter().enumerate() {
            let is_running = matches!(writer.stage, Stage::Idle | Stage::Open);
            steps.extend((is_running && may_draw).then_some(Step::Draw(place)));
            if is_running && self.uses_xids() && writer.xid.is_none() && state.next_xid < self.draws {
                steps.push(Step::TakeXid(place));
            }
            if writer.stage == Stage::Open && writer.rows != 0 {
                steps.push(Step::RollBackSavepoint(place));
                // Until a crash, a prepared transaction is like any open one.
                steps.extend(may_crash.then_some(Step::Prepare(place)));
            }
        }
        if may_crash {
            steps.extend([Step::Flush, Step::Crash]);
        }
    }

    fn take(&self, state: &mut State, step: Step) {
        match step {
            Step::TakeXid(place) => self.take_xid(state, place),
            Step::Draw(place) => {
                (state.sequence, state.draws) = (state.sequence + 1, state.draws + 1);
                state.writers[place].stage = Stage::Open;
                state.writers[place].rows |= 1 << state.sequence;
            }
            Step::RollBackSavepoint(place) => {
                let rows = &mut state.writers[place].rows;
                *rows ^= 1 << rows.ilog2();
            }
            Step::Prepare(place) => {
                state.writers[place].stage = Stage::Prepared;
                state.flush();
            }
            Step::Commit(place) => {
                self.take_xid(state, place);
                Self::finish_xid(state, place);
                let writer = &mut state.writers[place];
                let was_prepared = std::mem::replace(&mut writer.stage, Stage::Committed) != Stage::Open;
                state.committed |= std::mem::take(&mut writer.rows);
                if was_prepared {
                    state.flush();
                }
            }
            Step::End(place) => {
                Self::finish_xid(state, place);
                let transactions = state.writers[place].transactions + 1;
                state.writers[place] = Writer { transactions, ..Writer::default() };
            }
            Step::Flush => state.flush(),
            Step::Crash => {
                (state.sequence, state.committed) = state.flushed;
                state.published &= state.committed;
                for writer in &mut state.writers {
                    *writer = match writer.stage {
                        Stage::Prepared | Stage::Recovered => Writer { stage: Stage::Recovered, ..*writer },
                        _ => Writer::default(),
                    };
                }
                (state.reading, state.crashes) = (Reading::Idle, state.crashes + 1);
            }
            Step::ReadHead => {
                if self.variant != Some(Variant::BarrierOutlivesRestart) {
                    state.frontier.enter(&state.crashes.to_string());
                }
                let head = state.unread().next_back().unwrap_or(state.frontier.watermark());
                state.reading = if state.wants_barrier { Reading::Holders { head } } else { Reading::Page };
            }
            Step::ReadHolders { head } => {
                state.frontier.observe(head, &self.holders(state));
                state.reading = Reading::Page;
            }
            Step::ReadPage { limit } => {
                let prefix = state.frontier.admit(state.unread().take(limit));
                let observed = state.wants_barrier;
                state.wants_barrier = state.frontier.wants_barrier(prefix);
                let rows: Seqs = state.unread().take(prefix.rows).map(|seq| 1 << seq).sum();
                state.reading = match ascending(rows).next_back() {
                    Some(through) if observed || prefix.gap.is_none() => Reading::Intent { rows, through },
                    _ => Reading::Idle,
                };
            }
            Step::Intend { rows, through } => {
                if self.variant != Some(Variant::NoIntentWrite) {
                    state.flush();
                }
                state.frontier.advance(through);
                (state.published, state.reading) = (state.published | rows, Reading::Idle);
            }
        }
        // With no crash to come, what is flushed would only tell equal states apart.
        if state.crashes == self.crashes {
            state.flushed = (0, 0);
        }
    }

    fn has_converged(&self, state: &State) -> bool {
        state.published == state.committed
    }

    fn properties(&self) -> Vec<Property<Checked<Self>>> {
        let mut properties = vec![
            Property::always(NOTHING_SKIPPED, |_, state: &State| {
                ascending(state.committed & !state.published).all(|seq| seq > state.frontier.watermark())
            }),
            Property::sometimes("an open gap withholds a row", |_, state: &State| {
                state.wants_barrier
                    && state.has(Stage::Open)
                    && state.frontier.admit(state.unread()).gap.is_some()
            }),
            Property::sometimes("a burnt seq is passed while a writer is open", |_, state: &State| {
                state.has(Stage::Open) && Seq::from(state.published.count_ones()) < state.frontier.watermark()
            }),
        ];
        if self.crashes > 0 {
            properties.extend([
                Property::sometimes("a recovered transaction holds a gap", |_, state: &State| {
                    state.has(Stage::Recovered) && state.frontier.admit(state.unread()).gap.is_some()
                }),
                Property::sometimes("a crash takes back settled seqs", |_, state: &State| {
                    Seq::from(state.sequence) < state.frontier.settled()
                }),
            ]);
        }
        properties
    }
}
