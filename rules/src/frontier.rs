//! Which outbox rows may be published: the contiguous-prefix rule and the lock barrier.
//!
//! A seq is drawn at INSERT, so an absent one may belong to a transaction that has yet to commit.
//! `nextval` locks the sequence until its top-level transaction ends. Whoever can still fill a gap
//! below the head was therefore holding that lock when the head was read; once all of them have let
//! go, what a later snapshot lacks up to that head is absent for good.

use std::collections::BTreeSet;

use crate::Seq;
use crate::snapshot::Order;

/// A transaction that holds the sequence's lock, named by its virtual transaction id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Holder(pub String);

impl Holder {
    /// Recovery renames a prepared transaction to `-1/xid`, so it may be any holder seen earlier.
    pub(crate) fn may_be_anyone(&self) -> bool {
        self.0.starts_with("-1/")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Barrier {
    head: Seq,
    holders: BTreeSet<Holder>,
}

/// The rows at the start of a page that may be published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    pub rows: usize,
    /// The lowest absent seq, when an open gap withholds the rest of the page.
    pub gap: Option<Seq>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frontier {
    order: Order,
    watermark: Seq,
    settled: Seq,
    barrier: Option<Barrier>,
    incarnation: Option<String>,
}

impl Frontier {
    pub fn new(watermark: Seq) -> Self {
        Self::in_order(Order::Strict, watermark)
    }

    /// In snapshot order no gap withholds a row, and [`crate::snapshot`] looks after what is passed.
    pub fn in_order(order: Order, watermark: Seq) -> Self {
        Self { order, watermark, settled: watermark, barrier: None, incarnation: None }
    }

    pub fn watermark(&self) -> Seq {
        self.watermark
    }

    /// No transaction can still commit a seq up to this one.
    pub fn settled(&self) -> Seq {
        self.settled
    }

    /// Names the run of the server that the next observations come from. A restart renames holders and
    /// can hand out unflushed seqs again, so it voids all that was learned above the watermark. Says whether it did.
    pub fn enter(&mut self, incarnation: &str) -> bool {
        let is_new = self.incarnation.as_deref() != Some(incarnation);
        if is_new {
            *self = Self {
                incarnation: Some(incarnation.to_owned()),
                ..Self::in_order(self.order, self.watermark)
            };
        }
        is_new
    }

    /// Takes in the outbox's highest seq and the holders that were read *after* it.
    pub fn observe(&mut self, head: Seq, holders: &BTreeSet<Holder>) {
        let anyone = holders.iter().any(Holder::may_be_anyone);
        let cleared = |barrier: &mut Barrier| !anyone && barrier.holders.is_disjoint(holders);
        if let Some(barrier) = self.barrier.take_if(cleared) {
            self.settled = self.settled.max(barrier.head);
        }
        if holders.is_empty() {
            self.settled = self.settled.max(head);
        } else if self.barrier.is_none() && head > self.settled {
            // A pending barrier is never replaced: under constant writes a newer one would never clear.
            self.barrier = Some(Barrier { head, holders: holders.clone() });
        }
    }

    /// Judges the ascending seqs above the watermark, from a snapshot taken *after* the last `observe`.
    pub fn admit(&self, page: impl IntoIterator<Item = Seq>) -> Prefix {
        match self.order {
            Order::Strict => self.contiguous(page),
            Order::Snapshot => Prefix { rows: page.into_iter().count(), gap: None },
        }
    }

    /// The rows before the first gap that may yet be filled.
    pub fn contiguous(&self, page: impl IntoIterator<Item = Seq>) -> Prefix {
        let mut reached = self.watermark;
        let mut rows = 0;
        for seq in page {
            let known = reached.max(self.settled);
            if seq - 1 > known {
                return Prefix { rows, gap: Some(known + 1) };
            }
            reached = seq;
            rows += 1;
        }
        Prefix { rows, gap: None }
    }

    /// Whether the next read should look at the holders. Gaps come in runs, and most pages have none.
    pub fn wants_barrier(&self, last: Prefix) -> bool {
        last.gap.is_some() || self.settled > self.watermark
    }

    /// Moves the watermark to an admitted seq.
    pub fn advance(&mut self, through: Seq) {
        assert!(through >= self.watermark, "the watermark only rises");
        self.watermark = through;
        self.settled = self.settled.max(through);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn holders(names: &[&str]) -> BTreeSet<Holder> {
        names.iter().map(|name| Holder((*name).to_owned())).collect()
    }

    #[test]
    fn rows_above_a_gap_are_withheld_until_its_holders_are_gone() {
        let mut frontier = Frontier::new(0);
        frontier.observe(3, &holders(&["4/1"]));
        assert_eq!(frontier.admit([1, 3]), Prefix { rows: 1, gap: Some(2) });
        frontier.observe(9, &holders(&["4/1", "5/1"]));
        assert_eq!(frontier.admit([1, 3]).rows, 1);
        frontier.observe(9, &holders(&["5/1"]));
        assert_eq!(frontier.admit([1, 3, 9]), Prefix { rows: 2, gap: Some(4) });
    }

    #[test]
    fn a_restart_voids_the_barrier_and_what_it_settled() {
        let mut frontier = Frontier::new(0);
        frontier.enter("first");
        frontier.observe(2, &holders(&[]));
        frontier.observe(5, &holders(&["4/1"]));
        frontier.enter("second");
        frontier.observe(2, &holders(&["7/1"]));
        assert_eq!(frontier.admit([2]).rows, 0);
    }

    #[test]
    fn a_recovered_prepared_transaction_blocks_every_barrier() {
        let mut frontier = Frontier::new(0);
        frontier.observe(2, &holders(&["4/1"]));
        frontier.observe(2, &holders(&["-1/735"]));
        assert_eq!(frontier.admit([2]).rows, 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn exactly_the_committed_seqs_are_published(steps in prop::collection::vec((0..4_u8, 0..4_usize), 0..200)) {
            let mut open: [Vec<Seq>; 4] = Default::default();
            let mut ended = [0; 4];
            let (mut drawn, mut committed, mut published) = (0, BTreeSet::new(), BTreeSet::new());
            let mut frontier = Frontier::new(0);
            let wind_down = (0..4).map(|writer| (1, writer)).chain([(3, 0)]);
            for (action, writer) in steps.into_iter().chain(wind_down) {
                match action {
                    0 => {
                        drawn += 1;
                        open[writer].push(drawn);
                    }
                    1 | 2 => {
                        committed.extend(open[writer].drain(..).filter(|_| action == 1));
                        ended[writer] += 1;
                    }
                    _ => {
                        let holding = (0..4).filter(|&w| !open[w].is_empty());
                        let holding = holding.map(|w| Holder(format!("{w}/{}", ended[w]))).collect();
                        frontier.observe(committed.last().copied().unwrap_or(0), &holding);
                        let page: Vec<Seq> = committed.range(frontier.watermark() + 1..).copied().collect();
                        for &seq in &page[..frontier.admit(page.iter().copied()).rows] {
                            published.insert(seq);
                            frontier.advance(seq);
                        }
                    }
                }
            }
            prop_assert_eq!(published, committed);
        }
    }
}
