//! Two producers that contend for the lease, crash, and lose track of their commits.

mod servers;
mod term;

use stateright::Property;

use self::servers::{KEYS, Kafka, Postgres};
use self::term::{Term, Work};
use crate::promises::{AT_MOST_ONCE, DEPOSED_MOVES_NOTHING, NOTHING_SKIPPED, ONE_CONTENT, WATERMARKS_RISE};
use crate::{Checked, System};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// Carries on when the intent's write matched no row.
    UncheckedFence,
    /// Resumes at PostgreSQL's copy of the published watermark.
    PostgresIsTheAuthority,
    ManifestBeforeFence,
    /// Commits again after a timeout, and goes on with the same Kafka producer.
    ProducerOutlivesTimeout,
}

#[derive(Clone, Copy, Debug)]
pub struct Publishing {
    pub writes: u8,
    /// Crashes, expired leases, commits with an unknown outcome, and torn transactions.
    pub faults: u8,
    /// Whether a standby that lags may be promoted, once. Kafka then tears nothing: events without a manifest
    /// leave no sign that PostgreSQL has lost them.
    pub failover: bool,
    pub variant: Option<Variant>,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct State {
    postgres: Postgres,
    standby: Option<Postgres>,
    kafka: Kafka,
    terms: [Option<Term>; 2],
    writes: u8,
    faults: u8,
    was_torn: bool,
    failed_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Write {
        key: usize,
    },
    Acquire(usize),
    Producer(usize, Work),
    Trim,
    /// The lease runs out under a producer that is only slow.
    Usurp(usize),
    /// Also any error, such as a reply that is lost after its write.
    Crash(usize),
    CommitTimesOut(usize),
    LateCommit,
    /// Kafka commits the events that were sent so far, without their manifest.
    Tear(usize),
    StandbyStalls,
    Promote,
}

impl State {
    fn terms(&self) -> impl Iterator<Item = (usize, &Term)> {
        self.terms.iter().enumerate().filter_map(|(place, term)| Some((place, term.as_ref()?)))
    }

    fn is_lease_held(&self) -> bool {
        self.terms().any(|(_, term)| term.holds_lease(&self.postgres))
    }

    /// The producers are alike, so only the first that is idle needs to try.
    fn standby_producer(&self) -> Option<usize> {
        self.terms.iter().position(Option::is_none)
    }
}

impl Publishing {
    fn perform(&self, state: &mut State, place: usize, work: Work) {
        let State { postgres, kafka, terms, .. } = state;
        terms[place].take_if(|term| term.perform(work, postgres, kafka, self.variant).is_none());
    }
}

impl System for Publishing {
    type State = State;
    type Step = Step;

    fn bounds(&self) -> Vec<(&'static str, usize)> {
        vec![
            ("writes", self.writes.into()),
            ("faults", self.faults.into()),
            ("failover", self.failover.into()),
        ]
    }

    fn start(&self) -> State {
        State::default()
    }

    fn duties(&self, state: &State, steps: &mut Vec<Step>) {
        for (place, term) in state.terms() {
            term.work(&state.postgres, |work| steps.push(Step::Producer(place, work)));
        }
        steps.extend(state.standby_producer().filter(|_| !state.is_lease_held()).map(Step::Acquire));
    }

    fn accidents(&self, state: &State, steps: &mut Vec<Step>) {
        if state.writes < self.writes {
            // The keys are alike too, until one is written.
            steps.extend((0..KEYS.min(usize::from(state.writes) + 1)).map(|key| Step::Write { key }));
        }
        steps.extend((state.postgres.trimmed < state.postgres.published).then_some(Step::Trim));
        steps.extend(state.kafka.late_commit.then_some(Step::LateCommit));
        if self.failover && !state.failed_over {
            steps.push(if state.standby.is_some() { Step::Promote } else { Step::StandbyStalls });
        }
        if state.faults == self.faults {
            return;
        }
        steps.extend(state.standby_producer().filter(|_| state.is_lease_held()).map(Step::Usurp));
        for (place, term) in state.terms() {
            steps.push(Step::Crash(place));
            if !term.is_fenced(&state.kafka) {
                steps.extend(term.is_committing().then_some(Step::CommitTimesOut(place)));
                let is_half_sent = !state.kafka.open_events.is_empty() && state.kafka.open_manifest.is_none();
                steps.extend((is_half_sent && !self.failover).then_some(Step::Tear(place)));
            }
        }
    }

    fn take(&self, state: &mut State, step: Step) {
        if let Step::Usurp(_) | Step::Crash(_) | Step::CommitTimesOut(_) | Step::Tear(_) = step {
            state.faults += 1;
        }
        match step {
            Step::Write { key } => {
                state.writes += 1;
                state.postgres.table[key] = state.writes;
                state.postgres.queue(key, state.writes);
            }
            Step::Acquire(place) | Step::Usurp(place) => {
                state.terms[place] = Some(Term::acquire(&mut state.postgres))
            }
            Step::Producer(place, work) => self.perform(state, place, work),
            Step::Trim => state.postgres.trimmed = state.postgres.published,
            Step::Crash(place) => state.terms[place] = None,
            Step::CommitTimesOut(place) => {
                state.kafka.late_commit = true;
                match self.variant {
                    Some(Variant::ProducerOutlivesTimeout) => self.perform(state, place, Work::Commit),
                    _ => state.terms[place] = None,
                }
            }
            Step::LateCommit => {
                state.kafka.late_commit = false;
                state.kafka.commit();
            }
            Step::Tear(place) => {
                state.kafka.commit();
                (state.terms[place], state.was_torn) = (None, true);
            }
            Step::StandbyStalls => state.standby = Some(state.postgres.clone()),
            Step::Promote => {
                (state.postgres, state.failed_over) = (state.standby.take().unwrap_or_default(), true);
                for term in &mut state.terms {
                    term.take_if(|term| term.is_opening());
                    term.iter_mut().for_each(Term::lose_primary);
                }
                for manifest in state.kafka.manifest.iter_mut().chain(&mut state.kafka.open_manifest) {
                    manifest.is_from_lost_primary = true;
                }
            }
        }
    }

    /// Kafka carries every change, and content that a failover took back has been noticed.
    fn has_converged(&self, State { postgres, kafka, .. }: &State) -> bool {
        let is_current = |key: usize| {
            let events = kafka.events.iter().rev().filter(|event| event.key == key);
            events.max_by_key(|event| event.seq).map_or(0, |event| event.content) == postgres.table[key]
        };
        postgres.outbox.iter().all(|row| row.seq <= kafka.watermark() && kafka.carries(row))
            && (postgres.owes_resync || (0..KEYS).all(is_current))
    }

    fn properties(&self) -> Vec<Property<Checked<Self>>> {
        let mut properties = vec![
            Property::always(NOTHING_SKIPPED, |_, State { postgres, kafka, .. }: &State| {
                kafka.manifest.is_some_and(|manifest| manifest.is_from_lost_primary)
                    || postgres.outbox.iter().all(|row| row.seq > kafka.watermark() || kafka.carries(row))
            }),
            // After a tear the first publication counts, which the model of the copy checks.
            Property::always(ONE_CONTENT, |_, state: &State| {
                state.was_torn || !state.kafka.repeats(|first, later| first != later)
            }),
            Property::always(AT_MOST_ONCE, |_, state: &State| {
                state.was_torn || !state.kafka.repeats(|_, _| true)
            }),
            Property::always(WATERMARKS_RISE, |_, state: &State| {
                !state.kafka.watermark_fell && state.postgres.published <= state.kafka.watermark()
            }),
            Property::always(DEPOSED_MOVES_NOTHING, |_, state: &State| {
                state.failed_over
                    || state.kafka.manifest.is_none_or(|last| last.mark <= state.postgres.intent)
            }),
            Property::sometimes("an event is newer than its seq", |_, state: &State| {
                state.kafka.events.iter().any(|event| i64::from(event.content) > event.seq)
            }),
        ];
        if self.faults > 0 {
            properties.extend([
                Property::sometimes("a deposed producer is about to commit", |_, state: &State| {
                    state.terms().any(|(_, term)| term.is_committing() && !term.holds_lease(&state.postgres))
                }),
                Property::sometimes("a deposed producer fences the leader", |_, state: &State| {
                    state
                        .terms()
                        .any(|(_, term)| term.is_fenced(&state.kafka) && term.holds_lease(&state.postgres))
                }),
                Property::sometimes("a commit is in flight when the next term starts", |_, state: &State| {
                    state.kafka.late_commit && state.is_lease_held()
                }),
            ]);
        }
        if self.failover {
            properties.push(Property::sometimes("a failover is noticed", |_, state: &State| {
                state.postgres.owes_resync
            }));
        } else if self.faults > 0 {
            properties.push(Property::sometimes(
                "a torn seq comes again with other content",
                |_, state: &State| state.kafka.repeats(|first, later| first != later),
            ));
        }
        properties
    }
}
