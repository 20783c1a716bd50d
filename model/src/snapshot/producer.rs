//! The producer's steps. They follow `producer/src/reader/` and `producer/src/trim.rs`.

use std::collections::BTreeSet;

use tidemark_rules::Seq;
use tidemark_rules::choice::Choice;
use tidemark_rules::frontier::{Frontier, Holder};
use tidemark_rules::ledger::{Span, is_servable};
use tidemark_rules::snapshot::{Extent, LateRows, Legacy, Order, Pass, Spent, Untrimmed};
use tidemark_rules::suspension::Hold;

use super::{Changes, Database, PAUSED, Row, Snapshot, Stage, State, Step, Variant};

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub(super) struct Look {
    marker: Option<Seq>,
    read: Vec<Span>,
    seen: Database,
    /// The writers that had not committed by the snapshot.
    hidden: BTreeSet<Holder>,
    cut: Option<Seq>,
    early_holders: Option<BTreeSet<Holder>>,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub(super) struct Batch {
    through: Seq,
    extent: Extent,
    events: [Option<(Seq, Changes)>; 2],
    has_chunk: bool,
    snapshot: [Changes; 2],
}

/// What the reader does next.
#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Idle,
    Observe {
        head: Seq,
        marker: Option<Seq>,
    },
    Snapshot {
        marker: Option<Seq>,
    },
    Search(Look),
    Intend(Look),
    Send(Batch),
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub(super) struct Term {
    pub order: Order,
    pub frontier: Frontier,
    pub late: Option<LateRows>,
    pub phase: Phase,
    pub reserved: Option<Seq>,
    saw_gap: bool,
    untrimmed: Untrimmed,
}

impl Default for Term {
    fn default() -> Self {
        let (order, late, phase, reserved, saw_gap, untrimmed) = Default::default();
        Self { order, frontier: Frontier::new(0), late, phase, reserved, saw_gap, untrimmed }
    }
}

impl Term {
    pub fn lose_connection(&mut self) {
        self.reserved = None;
        if !matches!(self.phase, Phase::Send(_)) {
            self.phase = Phase::Idle;
        }
    }
}

impl State {
    /// Of two events with one seq, the first counts.
    fn store(&mut self, batch: &Batch) {
        for (copy, event) in self.copies.iter_mut().zip(batch.events) {
            if let Some(newer) = event.filter(|(seq, _)| *seq > copy.seq) {
                (copy.seq, copy.content) = newer;
            }
        }
    }
}

impl Snapshot {
    pub(super) fn open_term(&self, state: &mut State, order: Order) {
        state.unmet = state.unmet.max(state.intent);
        let (watermark, mut extent) = state.manifest;
        if self.is(Variant::ForgetsOnSwitch) && order == Order::Strict {
            extent = Extent::strict(watermark);
        }
        let unmet = if self.is(Variant::ResumesBelowUnmet) { 0 } else { state.unmet };
        let late =
            LateRows::begin(order, Legacy { watermark, extent, unmet, had_late_rows: state.has_late_rows });
        let admits = if self.is(Variant::HeldByGap) { Order::Strict } else { order };
        let frontier = Frontier::in_order(admits, late.as_ref().map_or(watermark, LateRows::watermark));
        (state.intent, state.has_late_rows) = (watermark, late.is_some());
        state.manifest.1 = late.as_ref().map_or(Extent::strict(watermark), LateRows::extent);
        state.term = Term { order, frontier, late, ..Term::default() };
    }

    pub(super) fn crash(&self, state: &mut State, order: Order, tears: bool) {
        if let (Phase::Send(batch), true) = (std::mem::take(&mut state.term.phase), tears) {
            state.store(&batch);
        }
        state.crashes += 1;
        self.open_term(state, order);
    }

    fn has_work(&self, state: &State) -> bool {
        let Term { frontier, late, reserved, .. } = &state.term;
        let owes_marker = |late: &LateRows| {
            let may_be_consistent =
                !state.database.is_loading && state.hold.is_none() && late.watermark() > 0;
            late.is_behind(state.sequence)
                || late.extent().consistent != Some(late.watermark()) && may_be_consistent
        };
        state.database.outbox.iter().any(|row| row.seq > frontier.watermark())
            || reserved.is_some()
            || late.as_ref().is_some_and(owes_marker) && !self.is(Variant::OnlyNewSeqsWake)
    }

    fn due(&self, state: &State) -> Option<Spent> {
        let published = state.manifest.0;
        match state.term.late {
            Some(_) => state.term.untrimmed.due(published),
            None => (published > state.trimmed).then_some(Spent {
                through: published,
                settled: published,
                rows: Vec::new(),
            }),
        }
    }

    pub(super) fn producers_duties(&self, state: &State, steps: &mut Vec<Step>) {
        let is_idle = state.term.phase == Phase::Idle;
        steps.extend((is_idle && state.is_paused).then_some(Step::Resume));
        steps.extend(
            (is_idle && state.database.is_loading && state.term.reserved.is_none()).then_some(Step::Reserve),
        );
        steps.extend(self.due(state).map(|_| Step::Trim));
        steps.extend((!is_idle || self.has_work(state)).then_some(Step::Read));
    }

    pub(super) fn trim(&self, state: &mut State) {
        let Some(Spent { through, settled, rows }) = self.due(state) else { return };
        let range = if self.is(Variant::TrimsByRange) { through } else { settled };
        state.database.outbox.retain(|row| row.seq > range && !rows.iter().any(|span| span.holds(row.seq)));
        state.trimmed = state.trimmed.max(if self.is(Variant::MarkAtWatermark) { through } else { settled });
        state.term.untrimmed.forget(through);
    }

    pub(super) fn read(&self, state: &mut State) {
        state.term.phase = match std::mem::take(&mut state.term.phase) {
            Phase::Idle => self.begin(state),
            Phase::Observe { head, marker } => {
                state.term.frontier.observe(head, &state.holders());
                Phase::Snapshot { marker }
            }
            Phase::Snapshot { marker } => {
                let hidden = state
                    .holders_where(|stage| stage != Stage::Committed || self.is(Variant::HolderIsHidden));
                let (read, seen) = (state.term.untrimmed.rows(), state.database.clone());
                let look = Look { marker, read, seen, hidden, ..Look::default() };
                match (&state.term.late, self.is(Variant::HoldersBeforeDraw)) {
                    (None, _) => Phase::Intend(look),
                    (_, is_early) => {
                        Phase::Search(Look { early_holders: is_early.then(|| state.holders()), ..look })
                    }
                }
            }
            Phase::Search(look) => Phase::Intend(self.search(state, look)),
            Phase::Intend(look) => self.intend(state, &look).map_or(Phase::Idle, Phase::Send),
            Phase::Send(batch) => return self.send(state, &batch),
        };
    }

    fn begin(&self, state: &mut State) -> Phase {
        state.polls = self.polls.min(state.polls + u8::from(state.has_writer()));
        let Term { frontier, late, .. } = &mut state.term;
        if frontier.enter(&state.restarts.to_string()) && !self.is(Variant::OutlivesRestart) {
            late.iter_mut().for_each(LateRows::restart);
        }
        let marker =
            (state.term.late.is_some() && !self.is(Variant::MarkerAfterSnapshot)).then(|| state.draw());
        let head =
            state.database.outbox.last().map(|row| row.seq).max(marker).max(state.term.reserved).unwrap_or(0);
        if state.term.saw_gap { Phase::Observe { head, marker } } else { Phase::Snapshot { marker } }
    }

    fn search(&self, state: &mut State, mut look: Look) -> Look {
        look.marker = look.marker.or_else(|| Some(state.draw()));
        // A hidden writer is seen as that only while it still holds the lock.
        let hidden = state.holders().intersection(&std::mem::take(&mut look.hidden)).cloned().collect();
        let Some(late) = state.term.late.as_mut().filter(|_| !self.is(Variant::NoSearch)) else {
            return look;
        };
        let (spans, room) = (
            late.unread(&hidden, &std::mem::take(&mut look.read)),
            self.page.saturating_sub(late.renumbered().len()),
        );
        let seqs = look.seen.outbox.iter().map(|row| row.seq);
        let found: Vec<_> = seqs.filter(|seq| spans.iter().any(|span| span.holds(*seq))).take(room).collect();
        look.cut =
            spans.first().filter(|_| found.len() == room).map(|first| *found.last().unwrap_or(&first.after));
        let drawn: Vec<_> = (1..=found.len() as Seq).map(|place| state.sequence + place).collect();
        state.sequence += drawn.len() as Seq;
        late.renumber(&found, &drawn);
        look
    }

    /// Each row with the seq that it goes out under.
    fn page(&self, term: &Term, seen: &Database) -> Vec<(Seq, Row)> {
        let renumbered = term.late.as_ref().map(LateRows::renumbered).unwrap_or_default();
        let placed = |row: &Row| match renumbered.iter().find(|late| late.queued_as == row.seq) {
            Some(late) => Some((late.seq, *row)),
            None => (row.seq > term.frontier.watermark()).then_some((row.seq, *row)),
        };
        let mut page: Vec<_> = seen.outbox.iter().filter_map(placed).collect();
        page.sort();
        page.truncate(self.page);
        page
    }

    fn intend(
        &self,
        state: &mut State,
        Look { marker, seen, cut, early_holders, .. }: &Look,
    ) -> Option<Batch> {
        let (holders, page) =
            (early_holders.clone().unwrap_or_else(|| state.holders()), self.page(&state.term, seen));
        let Term { frontier, late, reserved, saw_gap, untrimmed, .. } = &mut state.term;
        let seqs: Vec<_> = page.iter().map(|(seq, _)| *seq).collect();
        let choice = Choice::of(frontier, (&seqs, self.page), reserved.as_slice(), *marker, false);
        let (observed, chunk) = (*saw_gap, reserved.filter(|_| choice.has_chunk));
        *saw_gap = frontier.wants_barrier(choice.prefix);
        reserved.take_if(|_| !choice.keeps_reservation);
        let through = choice.through.filter(|_| observed || choice.prefix.gap.is_none())?;

        // A seq from before a restart has carried the watermark past the sequence, which the producer refuses.
        if self.is(Variant::OutlivesRestart) && through < frontier.watermark() {
            return None;
        }

        let (rows, mut events) = (&page[..choice.prefix.rows], [None; 2]);
        for (seq, row) in
            rows.iter().copied().chain(chunk.map(|seq| (seq, Row { seq, stream: 0, change: 0 })))
        {
            let as_queued = if self.is(Variant::TrustsOp) && row.change != 0 {
                row.change | (row.change - 1)
            } else {
                !0
            };
            events[row.stream] = events[row.stream].max(Some((seq, seen.contents[row.stream] & as_queued)));
        }
        if state.is_paused && events[PAUSED].take().is_some() {
            state.hold = Some(Hold::extended(state.hold, frontier.watermark()));
        }
        let is_complete = (choice.drains || self.is(Variant::ConsistentInBacklog))
            && (!seen.is_loading || self.is(Variant::ConsistentDuringLoad))
            && state.hold.and_then(|hold| hold.at(through)).is_none();
        let extent = late.as_mut().zip(*marker).map_or(Extent::strict(through), |(late, marker)| {
            let extent = late.advance(Pass {
                marker,
                cut: *cut,
                holders: &holders,
                through,
                gap: choice.passed,
                is_complete,
            });
            untrimmed.push(through, extent.settled, rows.iter().map(|(_, row)| row.seq));
            extent
        });
        frontier.advance(through);
        (state.intent, state.flushed) = (through, state.sequence);
        Some(Batch { through, extent, events, has_chunk: chunk.is_some(), snapshot: seen.contents })
    }

    fn send(&self, state: &mut State, batch: &Batch) {
        let Batch { through, mut extent, .. } = *batch;
        state.store(batch);
        state.manifest = (through, extent);
        state.database.is_loading &= !batch.has_chunk;
        state.has_misled |=
            extent.consistent == Some(through) && state.copies.map(|copy| copy.content) != batch.snapshot;
        let reached = if self.is(Variant::HoldEndsByWatermark) { through } else { extent.covered };
        state.hold.take_if(|hold| hold.at(reached).is_none());
        if is_servable(extent.covered, state.unmet) || self.is(Variant::HoldEndsByWatermark) {
            if self.is(Variant::ServedIsEnough) {
                extent.covered = through;
            }
            let flowing = if state.hold.is_some() { PAUSED } else { 2 };
            for stored in state.copies[..flowing].iter_mut().map(|copy| &mut copy.extent) {
                (stored.settled, stored.covered) =
                    (stored.settled.max(extent.settled), stored.covered.max(extent.covered));
            }
        }
        if state.term.late.as_ref().is_some_and(|late| late.may_leave(state.term.order)) {
            self.open_term(state, Order::Strict);
        }
    }
}
