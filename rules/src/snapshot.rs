//! Snapshot order: the watermark passes open writers, and their rows go out under new seqs once they have committed.
//!
//! A *late* row lies below the watermark and was invisible when that passed it. Each batch looks for late rows in its
//! own snapshot, and only where a writer that may have ended can have left some. The steps, in their order:
//!
//! 1. draw a *marker* seq, and note which rows are published and not yet trimmed;
//! 2. take the snapshot;
//! 3. search [`LateRows::unread`], and draw a seq for each row that is found;
//! 4. read who holds the sequence's lock;
//! 5. publish the page, and [`LateRows::advance`].

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::Seq;
use crate::frontier::Holder;
use crate::ledger::Span;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Nothing above an open gap is published.
    #[default]
    Strict,
    Snapshot,
}

/// What is known of the changes below a watermark. None of these is above it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Extent {
    /// Every seq up to this is published, or can never commit.
    pub settled: Seq,
    /// So is every change that committed before any higher seq was drawn.
    pub covered: Seq,
    /// The term's last watermark at which the copy equals one snapshot of the source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consistent: Option<Seq>,
}

impl Extent {
    pub fn strict(watermark: Seq) -> Self {
        Self { settled: watermark, covered: watermark, consistent: None }
    }
}

/// Where a term resumes, and what the terms before it have left.
#[derive(Clone, Copy, Debug)]
pub struct Legacy {
    pub watermark: Seq,
    pub extent: Extent,
    /// The highest intent of any of them.
    pub unmet: Seq,
    /// The last one kept track of late rows.
    pub had_late_rows: bool,
}

/// A late row, and the seq that it goes out under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Renumbered {
    pub queued_as: Seq,
    pub seq: Seq,
    /// It committed only after a higher seq than this was drawn.
    covered: Seq,
}

/// What one batch saw and did.
#[derive(Clone, Debug)]
pub struct Pass<'a> {
    pub marker: Seq,
    /// The search stopped after this seq, for want of room.
    pub cut: Option<Seq>,
    /// Read after the batch's last draw. They matter only if [`LateRows::wants_holders`].
    pub holders: &'a BTreeSet<Holder>,
    pub through: Seq,
    /// The lowest seq that the batch passes and that may yet commit.
    pub gap: Option<Seq>,
    /// It has every row of the outbox that it saw, and nothing else in its snapshot is missing from the copy.
    pub is_complete: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LateRows {
    watermark: Seq,
    extent: Extent,
    /// Who may have rows below the watermark, each with a seq that all of those are above.
    writers: BTreeMap<Holder, Seq>,
    /// The same for writers that have ended, perhaps only after the last snapshot.
    ended: Option<Seq>,
    /// Nobody was watched, so any holder may have rows above the settled seq.
    is_blind: bool,
    /// In the order of their new seqs.
    renumbered: Vec<Renumbered>,
    /// What `covered` becomes once all that the last whole search saw is published.
    searched: Seq,
}

impl LateRows {
    /// `None` if the term has none to look for. Strict order has, until the writers that were passed have ended.
    ///
    /// It resumes above the unmet intent. Kafka may hold that batch's events without their manifest, and one of those
    /// would outrank a row that has committed below it since.
    pub fn begin(order: Order, Legacy { watermark, extent, unmet, had_late_rows }: Legacy) -> Option<Self> {
        let is_unsettled = extent.settled < watermark || had_late_rows && unmet > watermark;
        let extent = Extent { consistent: None, ..extent };
        (order == Order::Snapshot || is_unsettled).then(|| Self::blind(watermark.max(unmet), extent))
    }

    fn blind(watermark: Seq, extent: Extent) -> Self {
        let is_blind = extent.settled < watermark;
        Self {
            watermark,
            extent,
            writers: BTreeMap::new(),
            ended: is_blind.then_some(extent.settled),
            is_blind,
            renumbered: Vec::new(),
            searched: extent.covered,
        }
    }

    /// A restart of the server renames holders, and can hand out the new seqs again.
    pub fn restart(&mut self) {
        *self = Self::blind(self.watermark, self.extent);
    }

    pub fn watermark(&self) -> Seq {
        self.watermark
    }

    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Those that wait for the watermark to reach their new seqs.
    pub fn renumbered(&self) -> &[Renumbered] {
        &self.renumbered
    }

    /// Whether a term that begins after the last batch would have none to look for.
    pub fn may_leave(&self, order: Order) -> bool {
        order == Order::Strict && self.extent.settled == self.watermark
    }

    /// Whether there is a batch to make, given the sequence's last value. A commit draws no seq, so there is one for as
    /// long as any writer that was passed is open.
    pub fn is_behind(&self, last_drawn: Seq) -> bool {
        self.extent.covered < last_drawn
    }

    pub fn wants_holders(&self, gap: Option<Seq>) -> bool {
        gap.is_some() || self.is_blind || !self.writers.is_empty()
    }

    /// Where the snapshot may show late rows, in rising order. `hidden` are holders that it certainly does not see: a
    /// commit shows before it lets go of its locks. `read` are published, and were not trimmed before the snapshot.
    pub fn unread(&self, hidden: &BTreeSet<Holder>, read: &[Span]) -> Vec<Span> {
        let shown = self.writers.iter().filter(|(holder, _)| !hidden.contains(holder));
        let Some(mut after) = shown.map(|(_, after)| *after).chain(self.ended).min() else {
            return Vec::new();
        };
        let mut known = runs(self.renumbered.iter().map(|row| row.queued_as));
        known.extend(read.iter().filter(|span| span.through > after));
        known.push(Span { after: self.watermark, through: Seq::MAX });
        known.sort();
        let mut unread = Vec::new();
        for span in known {
            unread.extend(Span { after, through: span.after }.above(after));
            after = after.max(span.through);
        }
        unread
    }

    /// Gives the rows that were found the seqs that were then drawn.
    pub fn renumber(&mut self, found: &[Seq], drawn: &[Seq]) {
        let row = |(&queued_as, &seq)| Renumbered { queued_as, seq, covered: self.searched };
        self.renumbered.extend(found.iter().zip(drawn).map(row));
    }

    /// Takes in a batch whose intent is recorded.
    pub fn advance(&mut self, Pass { marker, cut, holders, through, gap, is_complete }: Pass<'_>) -> Extent {
        // A writer with a seq below the old watermark was already a holder when that was passed.
        let (mut earlier, in_page) = (std::mem::take(&mut self.writers), gap.map(|gap| gap - 1));
        for holder in holders {
            let may_be_older = self.is_blind || holder.may_be_anyone();
            let after = earlier.remove(holder).or(may_be_older.then_some(self.extent.settled)).or(in_page);
            self.writers.extend(after.map(|after| (holder.clone(), after)));
        }
        let unwatched = self.is_blind.then_some(self.extent.settled);
        self.ended = earlier.into_values().chain(in_page).chain(cut).chain(unwatched).min();
        self.renumbered.retain(|row| row.seq > through);
        (self.watermark, self.is_blind) = (through, false);
        if cut.is_none() {
            self.searched = marker - 1;
        }

        let waiting = self.renumbered.iter();
        let open = self.writers.values().copied().chain(self.ended);
        let settled = open.chain(waiting.clone().map(|row| row.queued_as - 1)).fold(through, Seq::min);
        let covered = waiting.map(|row| row.covered).fold(through.min(self.searched), Seq::min);
        self.extent.settled = self.extent.settled.max(settled);
        self.extent.covered = self.extent.covered.max(covered).max(settled);
        if is_complete && cut.is_none() && self.renumbered.is_empty() {
            self.extent.consistent = Some(through);
        }
        self.extent
    }
}

/// The seqs as spans without a gap, in rising order.
fn runs(seqs: impl IntoIterator<Item = Seq>) -> Vec<Span> {
    let mut seqs = Vec::from_iter(seqs);
    seqs.sort();
    let run = |run: &[Seq]| Span { after: run[0] - 1, through: run[run.len() - 1] };
    seqs.chunk_by(|seq, next| seq + 1 == *next).map(run).collect()
}

/// What may be deleted from the outbox once a batch is published.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spent {
    /// The batch's watermark.
    pub through: Seq,
    /// Every row up to this.
    pub settled: Seq,
    /// Above that only these, since a late row may turn up between them.
    pub rows: Vec<Span>,
}

/// The batches whose rows are still in the outbox, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Untrimmed(VecDeque<Spent>);

impl Untrimmed {
    /// How many batches and runs of rows are remembered, at 16 bytes or so each. Publishing then waits for the trim.
    pub const LIMIT: usize = 1_000_000;

    pub fn push(&mut self, through: Seq, settled: Seq, queued_as: impl IntoIterator<Item = Seq>) {
        let rows = runs(queued_as.into_iter().filter(|seq| *seq > settled));
        self.0.push_back(Spent { through, settled, rows });
    }

    pub fn is_full(&self) -> bool {
        self.0.iter().map(|batch| batch.rows.len() + 1).sum::<usize>() >= Self::LIMIT
    }

    pub fn rows(&self) -> Vec<Span> {
        self.0.iter().flat_map(|batch| &batch.rows).copied().collect()
    }

    /// The batches up to `published`, as one.
    pub fn due(&self, published: Seq) -> Option<Spent> {
        let due = self.0.iter().take_while(|batch| batch.through <= published);
        let &Spent { through, settled, .. } = due.clone().last()?;
        let rows = due.flat_map(|batch| &batch.rows).filter_map(|span| span.above(settled)).collect();
        Some(Spent { through, settled, rows })
    }

    /// Comes only once they are deleted.
    pub fn forget(&mut self, through: Seq) {
        self.0.retain(|batch| batch.through > through);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(after: Seq, through: Seq) -> Span {
        Span { after, through }
    }

    fn holders(name: &str) -> BTreeSet<Holder> {
        BTreeSet::from([Holder(name.to_owned())])
    }

    fn pass(marker: Seq, gap: Option<Seq>, holders: &BTreeSet<Holder>) -> Pass<'_> {
        Pass { marker, cut: None, holders, through: marker, gap, is_complete: true }
    }

    #[test]
    fn an_open_writers_seqs_are_searched_once_and_then_not_until_it_may_have_ended() {
        let legacy = Legacy { watermark: 0, extent: Extent::strict(0), unmet: 0, had_late_rows: false };
        let (mut late, bulk) = (LateRows::begin(Order::Snapshot, legacy).unwrap(), holders("4/1"));
        late.advance(pass(1000, Some(2), &bulk));
        assert_eq!(late.unread(&bulk, &[span(10, 20)]), [span(1, 10), span(20, 1000)]);
        let extent = late.advance(pass(1001, None, &bulk));
        assert_eq!(extent, Extent { settled: 1, covered: 1000, consistent: Some(1001) });
        assert_eq!(late.unread(&bulk, &[]), []);
        assert_eq!(late.unread(&BTreeSet::new(), &[]), [span(1, 1001)]);
    }

    #[test]
    fn a_prepared_transaction_that_was_renamed_keeps_the_settled_seq_down() {
        let legacy = Legacy { watermark: 0, extent: Extent::strict(0), unmet: 0, had_late_rows: false };
        let mut late = LateRows::begin(Order::Snapshot, legacy).unwrap();
        late.advance(pass(5, Some(2), &holders("4/1")));
        let settled = [6, 7, 8].map(|marker| late.advance(pass(marker, None, &holders("-1/735"))).settled);
        assert_eq!(settled, [1; 3]);
    }

    #[test]
    fn only_published_batches_are_trimmed_and_above_the_settled_seq_only_their_rows() {
        let mut untrimmed = Untrimmed::default();
        untrimmed.push(6, 1, [1, 3, 4]);
        untrimmed.push(9, 3, [7, 2]);
        untrimmed.push(12, 12, [5, 10]);
        assert_eq!(untrimmed.due(5), None);
        assert_eq!(
            untrimmed.due(11),
            Some(Spent { through: 9, settled: 3, rows: vec![span(3, 4), span(6, 7)] })
        );
    }
}
