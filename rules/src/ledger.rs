//! What a sink may claim about a partition, and which manifest those claims add up to.
//!
//! Offsets prove nothing: commit markers look like holes, and a new topic reuses them. Each event names
//! the previous seq of its partition instead, and each manifest names every partition's last.

use serde::{Deserialize, Serialize};

use crate::Seq;

/// The seqs of one partition in `(after, through]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Span {
    pub after: Seq,
    pub through: Seq,
}

impl Span {
    pub fn holds(self, seq: Seq) -> bool {
        self.after < seq && seq <= self.through
    }

    /// What a break in a chain can have lost. The break starts at its partition's last event, which may lie far
    /// below the served watermark, and a hole from there would void pins that are whole.
    pub fn above(self, served: Seq) -> Option<Span> {
        let after = self.after.max(served);
        (after < self.through).then_some(Span { after, ..self })
    }

    pub fn contains(self, other: Span) -> bool {
        self.after <= other.after && other.through <= self.through
    }
}

/// How an event relates to the ones accounted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Next,
    Redelivered,
    /// Events before this one were never seen. The hole must be stored before the chain's new position.
    AfterHole(Span),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Chain {
    through: Seq,
    run: Option<Span>,
}

impl Chain {
    /// Starts from what the ledger says.
    pub fn new(through: Seq) -> Self {
        Self { through, run: None }
    }

    /// Every event up to here has been read, or lies in a hole that this chain reported.
    pub fn through(&self) -> Seq {
        self.through
    }

    /// Whether this chain has read every event of `hole`, as a replay does.
    pub fn fills(&self, hole: Span) -> bool {
        self.run.is_some_and(|run| run.contains(hole))
    }

    pub fn follow(&mut self, previous: Seq, seq: Seq) -> Link {
        self.run = Some(match self.run {
            Some(run) if previous <= run.through => Span { through: run.through.max(seq), ..run },
            _ => Span { after: previous, through: seq },
        });
        let link = match self.end_at(previous) {
            Some(hole) => Link::AfterHole(hole),
            None if seq > self.through => Link::Next,
            None => Link::Redelivered,
        };
        self.through = self.through.max(seq);
        link
    }

    /// Kafka has nothing more to give up to `last`: what has not been read by now is a hole.
    pub fn end_at(&mut self, last: Seq) -> Option<Span> {
        let hole = (last > self.through).then_some(Span { after: self.through, through: last });
        self.through = self.through.max(last);
        hole
    }
}

/// Whether the ledger, asked by partition, covers a manifest's last seqs for one stream.
pub fn covers(lasts: &[Seq], through: impl Fn(usize) -> Seq) -> bool {
    lasts.iter().enumerate().all(|(partition, &last)| last <= through(partition))
}

/// Whether a manifest may be served once it is covered. `unmet` is the highest intent of any earlier term. In snapshot
/// order the manifest's covered seq stands for its watermark.
///
/// Kafka may have committed some of that term's events without their manifest. They carry the ledger past seqs
/// that a shorter batch publishes later, so below `unmet` a manifest can look covered before its events are stored.
pub fn is_servable(watermark: Seq, unmet: Seq) -> bool {
    watermark >= unmet
}

/// Where a sink starts to read a partition. The group's offset means nothing to a table that has none of it.
pub fn start_offset(committed: Option<i64>, ledger: Option<Seq>) -> i64 {
    ledger.and(committed).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_break_in_the_chain_is_a_hole_and_a_replay_is_not() {
        let mut chain = Chain::new(10);
        assert_eq!(chain.follow(4, 10), Link::Redelivered);
        assert_eq!(chain.follow(10, 12), Link::Next);
        assert_eq!(chain.follow(20, 25), Link::AfterHole(Span { after: 12, through: 20 }));
        assert_eq!(chain.through(), 25);
    }

    #[test]
    fn a_lost_tail_is_a_hole() {
        let mut chain = Chain::new(10);
        assert_eq!(chain.end_at(10), None);
        assert_eq!(chain.end_at(15), Some(Span { after: 10, through: 15 }));
    }

    #[test]
    fn only_an_unbroken_replay_fills_a_hole() {
        let hole = Span { after: 2, through: 6 };
        let replay = |events: &[(Seq, Seq)]| {
            let mut chain = Chain::new(9);
            events.iter().for_each(|&(previous, seq)| _ = chain.follow(previous, seq));
            chain.fills(hole)
        };
        assert!(replay(&[(2, 4), (4, 5), (5, 6)]));
        assert!(!replay(&[(2, 4), (5, 6)]));
        assert!(!replay(&[(2, 4), (4, 5)]));
    }

    #[test]
    fn a_manifest_is_covered_only_when_every_partition_is() {
        assert!(covers(&[4, 0, 9], |partition| [4, 0, 12][partition]));
        assert!(!covers(&[4, 0, 9], |partition| [99, 99, 8][partition]));
    }
}
