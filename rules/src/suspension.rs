//! How a stream steps aside, and how far it may be served meanwhile.
//!
//! The pipeline's watermark passes a suspended stream's changes, whose keys are kept. They get new seqs when it resumes,
//! so the stream has a watermark of its own, which stays below the first kept change until the last is published.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Seq;
use crate::ledger::Span;
use crate::verdict::Reason;

/// How long a batch is tried again for locks, before it goes on without the tables that have them.
pub const LOCK_GRACE: Duration = Duration::from_secs(1);
/// Beyond this many, a manifest lists the oldest two as one.
const MAX_SKIPPED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Paused,
    /// The table is gone, or has changed in a way that the stream cannot follow.
    Blocked,
    Locked,
    /// PostgreSQL refuses to read the table.
    Unreadable,
    /// The schema registry has not taken the stream's schema.
    Unregistered,
    /// ClickHouse refuses the stream's rows, or a change to its table.
    Refused,
    /// ClickHouse is at work on a change to its table.
    Migrating,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Paused => "paused",
            Self::Blocked => "blocked",
            Self::Locked => "locked",
            Self::Unreadable => "unreadable",
            Self::Unregistered => "unregistered",
            Self::Refused => "refused",
            Self::Migrating => "migrating",
        }
    }

    pub fn reason(self) -> Reason {
        match self {
            Self::Paused => Reason::Paused,
            Self::Blocked => Reason::Blocked,
            Self::Locked => Reason::Locked,
            Self::Unreadable | Self::Unregistered | Self::Refused => Reason::Stalled,
            Self::Migrating => Reason::SchemaChange,
        }
    }
}

/// What PostgreSQL remembers of a stream whose changes were passed. It commits with the keys, before their batch is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hold {
    /// Every change up to this was published.
    pub after: Seq,
    /// The kept keys are all back in the outbox, at or below this.
    pub until: Option<Seq>,
}

impl Hold {
    /// The hold of a stream whose changes above `watermark` are kept. The watermark can be lower than an earlier hold's,
    /// if Kafka never committed the batches in between.
    pub fn extended(earlier: Option<Self>, watermark: Seq) -> Self {
        Self { after: earlier.map_or(watermark, |hold| hold.after.min(watermark)), until: None }
    }

    /// Where the stream stays in a batch that ends at `watermark`. `None` once that has all of its keys.
    pub fn at(self, watermark: Seq) -> Option<Seq> {
        self.until.is_none_or(|until| watermark < until).then_some(self.after)
    }
}

/// What a manifest says of one stream's own watermark.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StreamMark {
    /// It is the manifest's unless this is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held: Option<Seq>,
    /// The watermarks that it has jumped over, oldest first. Later manifests repeat them, since a sink may miss any one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Span>,
}

impl StreamMark {
    pub fn watermark(&self, of_manifest: Seq) -> Seq {
        self.held.map_or(of_manifest, |held| held.min(of_manifest))
    }

    /// Moves on to the manifest of a batch that ends at `watermark`. `held` is what [`Hold::at`] gave for it.
    pub fn follow(&mut self, held: Option<Seq>, watermark: Seq) {
        match (self.held, held) {
            (Some(before), Some(now)) => self.held = Some(before.min(now)),
            (None, _) => self.held = held,
            (Some(after), None) => {
                self.held = None;
                self.skipped.extend(Span { after, through: watermark - 1 }.above(after));
                if self.skipped.len() > MAX_SKIPPED {
                    let oldest = self.skipped.remove(0);
                    self.skipped[0].after = oldest.after.min(self.skipped[0].after);
                }
            }
        }
    }

    /// The pins that a sink must close before the stream's served watermark rises above `served`.
    pub fn unpinnable_above(&self, served: Seq) -> impl Iterator<Item = Span> {
        self.skipped.iter().filter_map(move |span| span.above(served))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_ends_with_the_batch_that_has_the_last_key_and_begins_again_with_another() {
        let resumed = Hold { until: Some(30), ..Hold::extended(None, 10) };
        assert_eq!([29, 30].map(|watermark| resumed.at(watermark)), [Some(10), None]);
        assert_eq!(Hold::extended(Some(resumed), 25).at(99), Some(10));
        assert_eq!(Hold::extended(Some(resumed), 5).at(99), Some(5));
    }

    #[test]
    fn no_skipped_watermark_is_forgotten_however_many_suspensions_a_sink_misses() {
        let mut mark = StreamMark::default();
        for held in (10..100).step_by(10) {
            mark.follow(Some(held), held + 2);
            assert_eq!(mark.watermark(held + 2), held);
            mark.follow(None, held + 5);
        }
        let is_closed = |served, pin| mark.unpinnable_above(served).any(|span| span.holds(pin));
        assert_eq!(mark.skipped.len(), MAX_SKIPPED);
        assert!((11..100).filter(|pin| (1..5).contains(&(pin % 10))).all(|pin| is_closed(10, pin)));
        assert!(
            [(0, 10), (40, 40), (40, 90), (40, 95)].iter().all(|(served, pin)| !is_closed(*served, *pin))
        );
    }
}
