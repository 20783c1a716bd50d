//! The steps that a batch takes in snapshot order alone. [`tidemark_rules::snapshot`] has their order.

use std::collections::BTreeSet;

use tidemark_connect::{Error, Result};
use tidemark_control::Store;
use tidemark_rules::Seq;
use tidemark_rules::frontier::Holder;
use tidemark_rules::ledger::Span;

use super::Reader;
use crate::plan::Plan;

/// What a search for late rows leaves for the end of its batch.
#[derive(Clone, Copy)]
pub(super) struct Search {
    pub marker: Seq,
    pub cut: Option<Seq>,
}

impl Reader<'_> {
    /// Whether there is a batch to make though no row may lie above the watermark.
    pub(super) async fn owes_marker(&self, store: &Store, plan: &Plan) -> Result<bool> {
        let Some(late) = &self.late else { return Ok(false) };
        if late.is_behind(store.last_drawn(&plan.survey.outbox).await?) {
            return Ok(true);
        }
        Ok(late.extent().consistent != Some(late.watermark())
            && self.aside.held(late.extent().covered).iter().all(Option::is_none)
            && store.outbox_has_all(&plan.survey).await?)
    }

    /// `None` if the server has restarted.
    pub(super) async fn draw(
        &self,
        store: &Store,
        count: usize,
        incarnation: &str,
    ) -> Result<Option<Vec<Seq>>> {
        let (seqs, drawn_in) = store.draw(&self.plan.survey.outbox, count).await?;
        if seqs[0] <= self.frontier.watermark() {
            return Err(Error::changed("the outbox's sequence has gone back"));
        }
        Ok((drawn_in.as_deref() == Some(incarnation)).then_some(seqs))
    }

    /// Finds the late rows that `snapshot` shows, up to a page of them, and gives them new seqs. `None` as for [`Self::draw`].
    pub(super) async fn search(
        &mut self,
        (snapshot, outside): (&Store, &Store),
        (marker, read): (Seq, &[Span]),
        incarnation: &str,
    ) -> Result<Option<Search>> {
        let (Some(late), outbox) = (&self.late, &self.plan.survey.outbox) else { return Ok(None) };
        if !snapshot.is_in(incarnation).await? {
            return Ok(None);
        }
        let hidden =
            if late.wants_holders(None) { snapshot.hidden_holders(outbox).await? } else { BTreeSet::new() };
        let (spans, room) =
            (late.unread(&hidden, read), self.page.rows().saturating_sub(late.renumbered().len()));
        let Some(first) = spans.first() else { return Ok(Some(Search { marker, cut: None })) };
        let found = snapshot.seqs_within(outbox, &spans, room).await?;
        let cut = (found.len() == room).then(|| found.last().copied().unwrap_or(first.after));
        if !found.is_empty() {
            let Some(drawn) = self.draw(outside, found.len(), incarnation).await? else { return Ok(None) };
            self.late.iter_mut().for_each(|late| late.renumber(&found, &drawn));
        }
        Ok(Some(Search { marker, cut }))
    }

    /// Who may have the seqs that the batch passes over.
    pub(super) async fn holders(&self, store: &Store, gap: Option<Seq>) -> Result<BTreeSet<Holder>> {
        match self.late.as_ref().is_some_and(|late| late.wants_holders(gap)) {
            true => store.holders(&self.plan.survey.outbox).await,
            false => Ok(BTreeSet::new()),
        }
    }
}
