//! Two streams with one row each. The first can be locked, paused, refused and loaded, and the second only written.

mod producer;
mod sink;

use std::collections::BTreeSet;

use stateright::Property;
use tidemark_rules::Seq;
use tidemark_rules::pins::is_in_hole;
use tidemark_rules::suspension::{Hold, StreamMark};

use self::producer::Term;
use self::sink::Sink;
use crate::promises::{NO_DEADLOCK, NOTHING_SKIPPED, PIN_IS_WHOLE, SERVED_IS_COVERED};
use crate::{Checked, System};

const TROUBLED: usize = 0;
const UNTOUCHED: usize = 1;

/// A row's content is the number of its last write. The troubled stream's has 1 before the first, if it is loaded.
type Content = u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// A batch waits for a locked table for as long as it takes.
    NoSuspension,
    /// It also keeps the tables that it has read meanwhile.
    WaitsWhileHolding,
    /// The sink goes by the manifest's watermark, as one of format 1 does.
    NoStreamWatermark,
    LeftOutOfManifest,
    SkippedPinsAreAnswered,
    /// The hold ends when the keys are queued again, and not when they are published.
    ReleasedWhenQueued,
    /// A hold stays where an earlier term left it, though that term's batches never reached Kafka.
    HoldIsNotLowered,
    /// The sink stores a batch that it had read before the stream's last one was refused.
    StoresPastRefusal,
    /// A load's cursor moves with the intent, and not once Kafka has the chunk.
    CursorBeforeKafka,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Streams {
    pub writes: u8,
    /// Of the producer.
    pub crashes: u8,
    /// Migrations and pauses.
    pub troubles: u8,
    /// Inserts that ClickHouse refuses.
    pub refusals: u8,
    pub load: bool,
    pub variant: Option<Variant>,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
enum Trouble {
    #[default]
    None,
    Paused,
    /// A migration has the troubled table, and may go on to ask for the other.
    Locked {
        wants_other: bool,
    },
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct Row {
    seq: Seq,
    stream: usize,
    /// 0 for a key that is queued again.
    write: Content,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
struct Postgres {
    table: [Content; 2],
    sequence: Seq,
    outbox: Vec<Row>,
    trouble: Trouble,
    hold: Option<Hold>,
    has_kept_key: bool,
    is_load_pending: bool,
    loaded_through: Seq,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct Event {
    previous: Seq,
    seq: Seq,
    content: Content,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
struct Manifest {
    watermark: Seq,
    /// Each stream's last seq and mark, unless it is left out.
    streams: [Option<(Seq, StreamMark)>; 2],
}

/// Compaction may leave a sink only the last manifest.
#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
struct Kafka {
    events: [Vec<Event>; 2],
    manifest: Manifest,
    /// Of every manifest so far. Only these can be pins.
    watermarks: BTreeSet<Seq>,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct State {
    postgres: Postgres,
    kafka: Kafka,
    term: Option<Term>,
    sink: Sink,
    writes: u8,
    crashes: u8,
    troubles: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Write {
        stream: usize,
    },
    Pause,
    Lock,
    WantOtherTable,
    /// The pause or the migration ends.
    Recover,
    Crash,
    Lead,
    Producer(producer::Work),
    Sink(sink::Work),
}

impl Postgres {
    fn queue(&mut self, stream: usize, write: Content) {
        self.sequence += 1;
        self.outbox.push(Row { seq: self.sequence, stream, write });
    }

    fn head(&self) -> Seq {
        self.outbox.last().map_or(0, |row| row.seq)
    }

    /// The last write to a stream up to a seq.
    fn due(&self, stream: usize, seq: Seq) -> Content {
        let rows = self.outbox.iter().filter(|row| row.stream == stream && row.seq <= seq);
        rows.map(|row| row.write).max().unwrap_or(0)
    }
}

impl State {
    fn is_whole(&self, stream: usize) -> bool {
        let postgres = &self.postgres;
        self.sink.served[stream] >= postgres.head().max(postgres.loaded_through)
            && (stream == UNTOUCHED || !postgres.is_load_pending)
    }

    fn pins(&self) -> impl Iterator<Item = Seq> {
        self.kafka.watermarks.range(..=self.sink.served[TROUBLED]).copied()
    }

    fn is_pinnable(&self, pin: Seq) -> bool {
        !self.sink.skipped.iter().any(|span| is_in_hole(pin, span.after, span.through + 1))
    }
}

impl System for Streams {
    type State = State;
    type Step = Step;

    fn bounds(&self) -> Vec<(&'static str, usize)> {
        let counts = [self.writes, self.crashes, self.troubles, self.refusals, self.load.into()];
        ["writes", "crashes", "troubles", "refusals", "load"]
            .into_iter()
            .zip(counts.map(usize::from))
            .collect()
    }

    fn start(&self) -> State {
        let postgres =
            Postgres { table: [self.load.into(), 0], is_load_pending: self.load, ..Postgres::default() };
        State { postgres, ..State::default() }
    }

    fn duties(&self, state: &State, steps: &mut Vec<Step>) {
        match &state.term {
            Some(term) => term.work(&state.postgres, self.variant, |work| steps.push(Step::Producer(work))),
            None => steps.push(Step::Lead),
        }
        state.sink.work(&state.kafka, self.variant, |work| steps.push(Step::Sink(work)));
    }

    /// Nothing has to end a pause or a migration, so the other stream must converge under either.
    fn accidents(&self, state: &State, steps: &mut Vec<Step>) {
        let trouble = state.postgres.trouble;
        if state.writes < self.writes {
            steps.push(Step::Write { stream: UNTOUCHED });
            steps.extend(
                (!matches!(trouble, Trouble::Locked { .. })).then_some(Step::Write { stream: TROUBLED }),
            );
        }
        let is_other_read = state.term.as_ref().is_some_and(Term::is_waiting);
        match trouble {
            Trouble::None if state.troubles < self.troubles => steps.extend([Step::Pause, Step::Lock]),
            Trouble::None => {}
            Trouble::Locked { wants_other: false } if is_other_read => {
                steps.extend([Step::WantOtherTable, Step::Recover])
            }
            Trouble::Locked { wants_other: true } if is_other_read => {}
            _ => steps.push(Step::Recover),
        }
        steps.extend((state.term.is_some() && state.crashes < self.crashes).then_some(Step::Crash));
        steps.extend(state.sink.may_be_refused(self.refusals).then_some(Step::Sink(sink::Work::Refuse)));
    }

    fn take(&self, state: &mut State, step: Step) {
        let State { postgres, kafka, term, sink, .. } = state;
        match step {
            Step::Write { stream } => {
                state.writes += 1;
                postgres.table[stream] = state.writes + 1;
                postgres.queue(stream, state.writes + 1);
            }
            Step::Pause | Step::Lock => {
                state.troubles += 1;
                postgres.trouble = if step == Step::Pause {
                    Trouble::Paused
                } else {
                    Trouble::Locked { wants_other: false }
                };
            }
            Step::WantOtherTable => postgres.trouble = Trouble::Locked { wants_other: true },
            Step::Recover => postgres.trouble = Trouble::None,
            Step::Crash => (*term, state.crashes) = (None, state.crashes + 1),
            Step::Lead => *term = Some(Term::open(postgres, kafka, self.variant)),
            Step::Producer(work) => {
                term.iter_mut().for_each(|term| term.perform(work, postgres, kafka, self.variant))
            }
            Step::Sink(work) => sink.perform(work, kafka, self.variant),
        }
    }

    fn has_converged(&self, state: &State) -> bool {
        let is_equal = |stream| {
            state.is_whole(stream) && state.sink.content(stream, Seq::MAX) == state.postgres.table[stream]
        };
        is_equal(UNTOUCHED) && (state.postgres.trouble != Trouble::None || is_equal(TROUBLED))
    }

    fn properties(&self) -> Vec<Property<Checked<Self>>> {
        let mut properties = vec![
            Property::always(NOTHING_SKIPPED, |_, state: &State| !state.sink.has_hole),
            Property::always(SERVED_IS_COVERED, |_, state: &State| {
                [TROUBLED, UNTOUCHED].into_iter().all(|stream| {
                    let (content, served) = (state.sink.content(stream, Seq::MAX), state.sink.served[stream]);
                    content >= state.postgres.due(stream, served)
                        && (!state.is_whole(stream) || content == state.postgres.table[stream])
                })
            }),
            Property::always(PIN_IS_WHOLE, |_, state: &State| {
                let mut pins = state.pins().filter(|pin| state.is_pinnable(*pin));
                pins.all(|pin| state.sink.content(TROUBLED, pin) >= state.postgres.due(TROUBLED, pin))
            }),
            Property::always(NO_DEADLOCK, |_, state: &State| {
                state.postgres.trouble != Trouble::Locked { wants_other: true }
            }),
        ];
        if self.troubles > 0 {
            properties.extend([
                Property::sometimes("the other stream is served past a kept key", |_, state: &State| {
                    state.postgres.has_kept_key && state.sink.served[UNTOUCHED] > state.sink.served[TROUBLED]
                }),
                Property::sometimes("a pin is refused", |_, state: &State| {
                    state.pins().any(|pin| !state.is_pinnable(pin))
                }),
            ]);
        }
        if self.load {
            properties.push(Property::sometimes(
                "a chunk is published with no outbox row",
                |_, state: &State| {
                    state.kafka.events[TROUBLED]
                        .iter()
                        .any(|event| state.postgres.outbox.iter().all(|row| row.seq != event.seq))
                },
            ));
        }
        properties
    }
}
