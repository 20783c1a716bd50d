//! Whether a stream's copy is whole. Every command, metric and view that answers that has its answer from here.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Seq;
use crate::suspension::Cause;

/// Changes that have waited this long are overdue, and a heartbeat of this age no longer vouches for the copy.
pub const STALE_AFTER: Duration = Duration::from_secs(30);

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Every change that had committed when PostgreSQL was observed is in the copy.
    Whole,
    /// Nothing has gone wrong, and running stages make it whole.
    Behind,
    /// Something has failed or is lost.
    NotWhole,
}

impl State {
    pub const ALL: [Self; 3] = [Self::Whole, Self::Behind, Self::NotWhole];

    pub fn name(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::Behind => "behind",
            Self::NotWhole => "not_whole",
        }
    }
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $state:ident;)+) => {
        /// Why a copy is not whole, in the order in which to deal with them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Reason {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)+
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            pub fn state(self) -> State {
                match self {
                    $(Self::$variant => State::$state,)+
                }
            }
        }
    };
}

reasons! {
    /// ClickHouse could not be read. Unknown is not whole.
    Unobserved = "unobserved", NotWhole;
    /// The stream was removed or uninstalled, and its table stayed.
    NotFed = "not_fed", NotWhole;
    /// The table has changed in a way that the stream cannot follow.
    Blocked = "blocked", NotWhole;
    Paused = "paused", NotWhole;
    Uncaptured = "uncaptured", NotWhole;
    /// Capture could not queue changes, and no resync is recorded for them yet.
    Unqueued = "unqueued", NotWhole;
    /// The copy has changes that PostgreSQL no longer knows of.
    LostHistory = "lost_history", NotWhole;
    /// A partition was archived before all of its changes were copied.
    LostChanges = "lost_changes", NotWhole;
    Braked = "braked", NotWhole;
    Differences = "differences", NotWhole;
    FailedLoad = "failed_load", NotWhole;
    DamagedTable = "damaged_table", NotWhole;
    /// Changes wait for a stage that has an error.
    Stalled = "stalled", NotWhole;
    Hole = "hole", NotWhole;
    Parked = "parked", NotWhole;
    /// Another transaction has the table, and the stream has stepped aside.
    Locked = "locked", Behind;
    /// The table has changed, and a stage has yet to follow.
    SchemaChange = "schema_change", Behind;
    Load = "load", Behind;
    Resync = "resync", Behind;
    /// An earlier generation serves, until the new one is loaded and verified.
    Rebuild = "rebuild", Behind;
    Lag = "lag", Behind;
}

/// What PostgreSQL says of a stream. It must be observed before the copy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Source {
    /// A copy that covers this has every committed change, and every row of a finished load.
    pub head: Seq,
    pub reasons: BTreeSet<Reason>,
}

/// What ClickHouse says of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Copy {
    /// `None` until something of today's schema is served.
    pub served: Option<Seq>,
    /// The same, or less while late rows are on their way: [`crate::snapshot::Extent::covered`].
    pub covered: Option<Seq>,
    pub holes: u64,
    pub parked: u64,
    pub is_damaged: bool,
    /// The view reads an earlier generation.
    pub awaits_swap: bool,
    /// Why a sink has suspended the stream.
    pub suspension: Option<Cause>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observation {
    pub source: Source,
    /// `None` if ClickHouse could not be read.
    pub copy: Option<Copy>,
    /// The highest seq that PostgreSQL knows may be published, read after the copy.
    pub intent: Seq,
    /// The producer or a sink reports an error.
    pub has_failing_stage: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub reasons: BTreeSet<Reason>,
}

impl Verdict {
    pub fn state(&self) -> State {
        self.reasons.iter().map(|reason| reason.state()).max().unwrap_or(State::Whole)
    }

    /// The reason for which waiting is of no use, if there is one.
    pub fn needs_operator(&self, has_reconciler: bool) -> Option<Reason> {
        // A change that is on its way may be the one that closes a parked record.
        // A swap is not on its way while one is open.
        let is_settled = self.reasons.iter().all(|it| it.state() != State::Behind || *it == Reason::Rebuild);
        self.reasons.iter().copied().find(|reason| match reason {
            Reason::NotFed
            | Reason::Blocked
            | Reason::Paused
            | Reason::Uncaptured
            | Reason::Braked
            | Reason::LostChanges => true,
            Reason::Parked => is_settled,
            Reason::Hole | Reason::Differences => is_settled && !has_reconciler,
            _ => false,
        })
    }
}

/// A pipeline's verdict, from those of its streams.
impl<'a> FromIterator<&'a Verdict> for Verdict {
    fn from_iter<I: IntoIterator<Item = &'a Verdict>>(streams: I) -> Self {
        Self { reasons: streams.into_iter().flat_map(|stream| &stream.reasons).copied().collect() }
    }
}

/// `_tidemark_served` restates the copy's part in SQL, since that changes between heartbeats.
pub fn judge(Observation { source, copy, intent, has_failing_stage }: &Observation) -> Verdict {
    let mut reasons = source.reasons.clone();
    let Some(copy) = copy else {
        reasons.insert(Reason::Unobserved);
        return Verdict { reasons };
    };
    let lags = copy.covered < Some(source.head);
    let found = [
        (Reason::LostHistory, copy.served > Some(*intent)),
        (Reason::DamagedTable, copy.is_damaged),
        (Reason::Stalled, lags && *has_failing_stage),
        (Reason::Hole, copy.holes > 0),
        (Reason::Parked, copy.parked > 0),
        (Reason::Rebuild, copy.awaits_swap),
        (Reason::Lag, lags),
    ];
    reasons.extend(copy.suspension.map(Cause::reason));
    reasons.extend(found.into_iter().filter_map(|(reason, holds)| holds.then_some(reason)));
    Verdict { reasons }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Mostly healthy, or hardly any would be whole.
    fn observations() -> impl Strategy<Value = Observation> {
        let rarely = || proptest::bool::weighted(0.15);
        let reasons = (rarely(), proptest::sample::subsequence(Reason::ALL, 1..3))
            .prop_map(|(has_any, reasons)| reasons.into_iter().filter(|_| has_any).collect());
        let copy = (proptest::option::weighted(0.9, 0..4_i64), [(); 5].map(|()| rarely())).prop_map(
            |(served, [hole, parked, is_damaged, awaits_swap, is_refused])| Copy {
                awaits_swap,
                suspension: is_refused.then_some(Cause::Refused),
                served,
                covered: served,
                holes: hole.into(),
                parked: parked.into(),
                is_damaged,
            },
        );
        (0..3_i64, reasons, proptest::option::weighted(0.9, copy), 1..5_i64, rarely()).prop_map(
            |(head, reasons, copy, intent, has_failing_stage)| Observation {
                source: Source { head, reasons },
                copy,
                intent,
                has_failing_stage,
            },
        )
    }

    /// Each way in which one more thing can be wrong.
    fn worsened(seen: &Observation) -> Vec<Observation> {
        let with = |change: &dyn Fn(&mut Observation)| {
            let mut worse = seen.clone();
            change(&mut worse);
            worse
        };
        let of_copy = |change: fn(&mut Copy)| with(&|seen| seen.copy.iter_mut().for_each(change));
        let mut all = vec![
            with(&|seen| seen.copy = None),
            with(&|seen| seen.source.head = Seq::MAX),
            with(&|seen| seen.intent = -1),
            of_copy(|copy| copy.covered = Some(-1)),
            of_copy(|copy| copy.holes += 1),
            of_copy(|copy| copy.parked += 1),
            of_copy(|copy| copy.is_damaged = true),
            of_copy(|copy| copy.awaits_swap = true),
            of_copy(|copy| copy.suspension = Some(Cause::Refused)),
        ];
        all.extend(Reason::ALL.iter().map(|reason| with(&|seen| _ = seen.source.reasons.insert(*reason))));
        all
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(13), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn whole_is_said_exactly_when_all_the_evidence_is_there(seen in observations()) {
            let has_evidence = seen.source.reasons.is_empty() && seen.copy.is_some_and(|copy| {
                copy.served.is_some_and(|served| (seen.source.head..=seen.intent).contains(&served))
                    && (copy.holes, copy.parked, copy.is_damaged) == (0, 0, false)
                    && (copy.awaits_swap, copy.suspension) == (false, None)
            });
            prop_assert_eq!(judge(&seen).state() == State::Whole, has_evidence);
        }

        #[test]
        fn more_trouble_is_never_whole_and_never_better(seen in observations()) {
            for worse in worsened(&seen) {
                let state = judge(&worse).state();
                prop_assert!(state > State::Whole && state >= judge(&seen).state(), "{worse:?}");
            }
        }

        #[test]
        fn a_copy_that_is_behind_is_worth_waiting_for_and_whole_once_the_stages_are_done(mut seen in observations()) {
            let verdict = judge(&seen);
            if verdict.state() == State::Behind {
                prop_assert_eq!(verdict.needs_operator(false), None);
                seen.intent = seen.intent.max(seen.source.head);
                seen.source.reasons.clear();
                seen.copy.iter_mut().for_each(|copy| (copy.served, copy.covered, copy.awaits_swap) = (Some(seen.intent), Some(seen.intent), false));
                prop_assert_eq!(judge(&seen).state(), State::Whole);
            }
        }

        #[test]
        fn a_pipeline_is_as_whole_as_its_worst_stream(streams in proptest::collection::vec(observations(), 1..4)) {
            let verdicts: Vec<_> = streams.iter().map(judge).collect();
            prop_assert_eq!(Some(verdicts.iter().collect::<Verdict>().state()), verdicts.iter().map(Verdict::state).max());
        }
    }
}
