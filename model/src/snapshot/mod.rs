//! Snapshot order: writers that commit late, and a producer that passes them, crashes and changes its order. There are
//! two streams of one row each. A row's content is the set of the changes that it has had.

mod producer;

use std::collections::BTreeSet;

use stateright::Property;
use tidemark_rules::Seq;
use tidemark_rules::frontier::Holder;
use tidemark_rules::snapshot::{Extent, Order};
use tidemark_rules::suspension::Hold;

use self::producer::{Phase, Term};
use crate::promises::{
    CONSISTENT_IS_A_SNAPSHOT, NO_FALSE_ALARM, NOBODY_IS_HELD, NOTHING_SKIPPED, WAITING_IS_ENOUGH,
};
use crate::writers::Stage;
use crate::{Checked, System};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// Asks of strict order what snapshot order promises.
    HeldByGap,
    NoSearch,
    /// Looks only when a row lies above the watermark.
    OnlyNewSeqsWake,
    TrimsByRange,
    /// Trims single rows, and records the watermark as trimmed.
    MarkAtWatermark,
    /// Takes whoever still holds the lock for not committed.
    HolderIsHidden,
    HoldersBeforeDraw,
    MarkerAfterSnapshot,
    /// Readers go by the served watermark.
    ServedIsEnough,
    ConsistentInBacklog,
    ConsistentDuringLoad,
    /// A late row goes out as it was queued, and is not looked up.
    TrustsOp,
    ResumesBelowUnmet,
    HoldEndsByWatermark,
    OutlivesRestart,
    /// Strict order takes over at once.
    ForgetsOnSwitch,
}

#[derive(Clone, Copy, Debug)]
pub struct Snapshot {
    pub writers: usize,
    pub writes: u8,
    /// Batches that are begun while a writer is open. Each draws a seq, so there would be no end to them.
    pub polls: u8,
    pub page: usize,
    /// Of the producer. With `switches` it may start in, and come back in, either order.
    pub crashes: u8,
    pub switches: bool,
    /// A crash may leave events without their manifest, and a write may be a repair, which locks no row.
    pub tears: bool,
    /// Restarts of PostgreSQL, or failovers to a synchronous standby, behind a pooler.
    pub restarts: u8,
    pub load: bool,
    pub pauses: u8,
    pub variant: Option<Variant>,
}

impl Snapshot {
    pub const LEAST: Self = Self {
        writers: 2,
        writes: 2,
        polls: 2,
        page: 2,
        crashes: 0,
        switches: false,
        tears: false,
        restarts: 0,
        load: false,
        pauses: 0,
        variant: None,
    };
}

/// A set of changes, one bit each.
type Changes = u8;
/// What the first stream's row had before capture began.
const UNLOADED: Changes = 1 << 7;
/// The stream that is paused. The other is loaded.
const PAUSED: usize = 1;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    seq: Seq,
    stream: usize,
    /// None for a repair.
    change: Changes,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
struct Writer {
    stage: Stage,
    rows: Vec<Row>,
    transactions: u8,
}

/// What a snapshot sees.
#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
struct Database {
    outbox: Vec<Row>,
    contents: [Changes; 2],
    is_loading: bool,
}

/// What ClickHouse has of a stream. A batch is stored as soon as it is published.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
struct Copy {
    seq: Seq,
    content: Changes,
    extent: Extent,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub struct State {
    writers: Vec<Writer>,
    database: Database,
    sequence: Seq,
    /// The sequence as a restart would leave it.
    flushed: Seq,
    /// Each committed change, with the sequence's last value at its commit.
    commits: Vec<(Row, Seq)>,
    intent: Seq,
    unmet: Seq,
    trimmed: Seq,
    has_late_rows: bool,
    is_paused: bool,
    hold: Option<Hold>,
    manifest: (Seq, Extent),
    copies: [Copy; 2],
    term: Term,
    /// A watermark was called consistent, and the copy was not its batch's snapshot.
    has_misled: bool,
    writes: u8,
    polls: u8,
    crashes: u8,
    restarts: u8,
    pauses: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Write {
        writer: usize,
        stream: usize,
        is_repair: bool,
    },
    Prepare(usize),
    Commit(usize),
    /// Lets go of the locks, which rolls back what was not committed.
    End(usize),
    Restart,
    Crash {
        order: Order,
        tears: bool,
    },
    Pause,
    Resume,
    Reserve,
    Trim,
    /// The reader's next step.
    Read,
}

impl State {
    fn draw(&mut self) -> Seq {
        self.sequence += 1;
        self.sequence
    }

    fn holders(&self) -> BTreeSet<Holder> {
        self.holders_where(|_| true)
    }

    fn holders_where(&self, is_chosen: impl Fn(Stage) -> bool) -> BTreeSet<Holder> {
        let name = |(backend, writer): (usize, &Writer)| writer.stage.holder(backend, writer.transactions);
        let holds = |(_, writer): &(usize, &Writer)| writer.stage != Stage::Idle && is_chosen(writer.stage);
        self.writers.iter().enumerate().filter(holds).map(name).collect()
    }

    fn has_writer(&self) -> bool {
        self.writers.iter().any(|writer| writer.stage != Stage::Idle)
    }

    fn is_copied(&self, row: &Row) -> bool {
        self.copies[row.stream].content & row.change == row.change
    }

    fn is_equal(&self) -> bool {
        self.copies.map(|copy| copy.content) == self.database.contents
    }
}

impl Snapshot {
    fn is(&self, variant: Variant) -> bool {
        self.variant == Some(variant)
    }

    /// Whether the producer gets all that has committed into the copy while no writer takes another step.
    fn holds_nobody(&self, state: &State) -> bool {
        let is_promised = state.term.order == Order::Snapshot && state.term.phase == Phase::Idle;
        if !(is_promised && state.has_writer() && state.hold.is_none()) {
            return true;
        }
        let (mut state, mut duties) = (state.clone(), Vec::new());
        (0..100).any(|_| {
            self.producers_duties(&state, &mut duties);
            duties.drain(..).take(1).for_each(|step| self.take(&mut state, step));
            state.is_equal()
        })
    }
}

impl System for Snapshot {
    type State = State;
    type Step = Step;

    fn bounds(&self) -> Vec<(&'static str, usize)> {
        vec![
            ("writers", self.writers),
            ("writes", self.writes.into()),
            ("polls", self.polls.into()),
            ("page", self.page),
            ("crashes", self.crashes.into()),
            ("switches", self.switches.into()),
            ("tears", self.tears.into()),
            ("restarts", self.restarts.into()),
            ("load", self.load.into()),
            ("pauses", self.pauses.into()),
        ]
    }

    fn start(&self) -> State {
        let contents = [if self.load { UNLOADED } else { 0 }, 0];
        let mut state = State {
            writers: vec![Writer::default(); self.writers],
            database: Database { outbox: Vec::new(), contents, is_loading: self.load },
            sequence: 0,
            flushed: 0,
            commits: Vec::new(),
            intent: 0,
            unmet: 0,
            trimmed: 0,
            has_late_rows: false,
            is_paused: false,
            hold: None,
            manifest: (0, Extent::strict(0)),
            copies: Default::default(),
            term: Term::default(),
            has_misled: false,
            writes: 0,
            polls: 0,
            crashes: 0,
            restarts: 0,
            pauses: 0,
        };
        self.open_term(&mut state, Order::Snapshot);
        state
    }

    fn duties(&self, state: &State, steps: &mut Vec<Step>) {
        for (place, writer) in state.writers.iter().enumerate() {
            steps.extend(
                (!matches!(writer.stage, Stage::Idle | Stage::Committed)).then_some(Step::Commit(place)),
            );
            steps.extend((writer.stage != Stage::Idle).then_some(Step::End(place)));
        }
        self.producers_duties(state, steps);
        if state.term.phase == Phase::Idle && state.has_writer() && state.polls >= self.polls {
            steps.retain(|step| *step != Step::Read);
        }
    }

    fn accidents(&self, state: &State, steps: &mut Vec<Step>) {
        let may_restart = state.restarts < self.restarts;
        for (place, writer) in state.writers.iter().enumerate() {
            steps.extend((may_restart && writer.stage == Stage::Open).then_some(Step::Prepare(place)));
            // Writers are alike, so a transaction begins on the first that is free.
            let is_first = state.writers[..place].iter().all(|earlier| earlier.stage != Stage::Idle);
            let may_write = writer.stage == Stage::Open || writer.stage == Stage::Idle && is_first;
            for stream in (0..2).filter(|_| may_write && state.writes < self.writes) {
                let others = state.writers.iter().enumerate().filter(|(other, _)| *other != place);
                let is_locked =
                    others.flat_map(|(_, it)| &it.rows).any(|row| row.stream == stream && row.change != 0);
                steps.extend((!is_locked).then_some(Step::Write { writer: place, stream, is_repair: false }));
                steps.extend(self.tears.then_some(Step::Write { writer: place, stream, is_repair: true }));
            }
        }
        steps.extend(may_restart.then_some(Step::Restart));
        let is_idle = state.term.phase == Phase::Idle;
        steps.extend((is_idle && !state.is_paused && state.pauses < self.pauses).then_some(Step::Pause));
        let orders = [Order::Snapshot, Order::Strict].into_iter().take(1 + usize::from(self.switches));
        for order in orders.filter(|_| state.crashes < self.crashes) {
            steps.push(Step::Crash { order, tears: false });
            let may_tear = self.tears && matches!(state.term.phase, Phase::Send(_));
            steps.extend(may_tear.then_some(Step::Crash { order, tears: true }));
        }
    }

    fn take(&self, state: &mut State, step: Step) {
        match step {
            Step::Write { writer, stream, is_repair } => {
                let row = Row { seq: state.draw(), stream, change: u8::from(!is_repair) << state.writes };
                state.writes += 1;
                state.writers[writer].stage = Stage::Open;
                state.writers[writer].rows.push(row);
            }
            Step::Prepare(writer) => {
                (state.writers[writer].stage, state.flushed) = (Stage::Prepared, state.sequence)
            }
            Step::Commit(writer) => {
                (state.writers[writer].stage, state.flushed) = (Stage::Committed, state.sequence);
                for row in std::mem::take(&mut state.writers[writer].rows) {
                    state.database.outbox.push(row);
                    state.database.contents[row.stream] |= row.change;
                    state.commits.push((row, state.sequence));
                }
                state.database.outbox.sort();
                state.commits.sort();
            }
            Step::End(writer) => {
                let transactions = state.writers[writer].transactions + 1;
                state.writers[writer] = Writer { transactions, ..Writer::default() };
            }
            Step::Restart => {
                (state.sequence, state.restarts) = (state.flushed, state.restarts + 1);
                for writer in &mut state.writers {
                    match writer.stage {
                        Stage::Prepared | Stage::Recovered => writer.stage = Stage::Recovered,
                        _ => *writer = Writer::default(),
                    }
                }
                state.term.lose_connection();
            }
            Step::Crash { order, tears } => self.crash(state, order, tears),
            Step::Pause => {
                (state.is_paused, state.pauses) = (true, state.pauses + 1);
                state.hold = Some(Hold::extended(state.hold, state.term.frontier.watermark()));
            }
            Step::Resume => {
                let seq = state.draw();
                state.database.outbox.push(Row { seq, stream: PAUSED, change: 0 });
                state.hold.iter_mut().for_each(|hold| hold.until = Some(seq));
                (state.is_paused, state.flushed) = (false, seq);
            }
            Step::Reserve => state.term.reserved = Some(state.draw()),
            Step::Trim => self.trim(state),
            Step::Read => self.read(state),
        }
        // What can no longer matter would only tell equal states apart.
        if state.restarts == self.restarts {
            state.flushed = 0;
        }
    }

    fn has_converged(&self, state: &State) -> bool {
        let Term { order, late, .. } = &state.term;
        let has_come_to_rest = match order {
            Order::Snapshot => state.manifest.0 == 0 || state.manifest.1.consistent == Some(state.manifest.0),
            Order::Strict => late.is_none(),
        };
        state.is_equal() && state.database.outbox.is_empty() && has_come_to_rest
    }

    fn properties(&self) -> Vec<Property<Checked<Self>>> {
        let mut properties = vec![
            Property::always(NOTHING_SKIPPED, |_, state: &State| {
                let is_settled = |row: &Row| row.seq <= state.copies[row.stream].extent.settled;
                state.commits.iter().all(|(row, _)| !is_settled(row) || state.is_copied(row))
                    && !state.writers.iter().flat_map(|writer| &writer.rows).any(is_settled)
            }),
            // Whoever waits for a change reads the sequence after its commit.
            Property::always(WAITING_IS_ENOUGH, |_, state: &State| {
                let is_covered =
                    |row: &Row, last_drawn| last_drawn <= state.copies[row.stream].extent.covered;
                state
                    .commits
                    .iter()
                    .all(|(row, last_drawn)| !is_covered(row, *last_drawn) || state.is_copied(row))
            }),
            Property::always(CONSISTENT_IS_A_SNAPSHOT, |_, state: &State| !state.has_misled),
            Property::always(NO_FALSE_ALARM, |_, state: &State| {
                state.database.outbox.iter().all(|row| row.seq > state.trimmed)
            }),
            Property::always(NOBODY_IS_HELD, |model: &Checked<Self>, state| model.system.holds_nobody(state)),
            Property::sometimes("a late row has a new seq", |_, state: &State| {
                state.term.late.as_ref().is_some_and(|late| !late.renumbered().is_empty())
            }),
            Property::sometimes("a watermark above an open writer is consistent", |_, state: &State| {
                let mut open = state.writers.iter().flat_map(|writer| &writer.rows);
                open.any(|row| Some(row.seq) < state.manifest.1.consistent)
            }),
        ];
        if self.switches {
            properties.push(Property::sometimes("strict order has a late row", |_, state: &State| {
                let has_late = state.term.late.as_ref().is_some_and(|late| !late.renumbered().is_empty());
                state.term.order == Order::Strict && has_late
            }));
        }
        properties
    }
}
