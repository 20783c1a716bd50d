//! PostgreSQL's half of an observation. The leader's heartbeats carry the same to ClickHouse's readers.

use std::collections::BTreeMap;
use std::time::Duration;

use tidemark_connect::Result;
use tidemark_rules::Seq;
use tidemark_rules::ownership::Beat;
use tidemark_rules::suspension::Cause;
use tidemark_rules::verdict::{Reason, Source};
use tidemark_schemas::binding::Problem;

use super::findings::{self, Finding};
use crate::loads::Load;
use crate::matching::Uncaptured;
use crate::pipeline::PipelineState;
use crate::resyncs::Resync;
use crate::store::Store;
use crate::survey::Survey;
use crate::suspensions::Suspensions;

pub struct SourceView {
    pub observed: Beat,
    /// No change that had committed by then has a higher seq.
    pub committed: Seq,
    /// A copy that covers this has those, and every row of a load that has ended.
    pub head: Seq,
    pub pipeline: PipelineState,
    pub loads: Vec<Load>,
    pub resyncs: Vec<Resync>,
    pub suspensions: Suspensions,
    /// What it says against each stream, in the survey's order.
    pub streams: Vec<Vec<Finding>>,
    pub uncaptured: Vec<Uncaptured>,
}

impl SourceView {
    pub fn of(&self, findings: &[Finding]) -> Source {
        Source { head: self.head, reasons: findings.iter().map(|finding| finding.reason).collect() }
    }
}

pub struct SourceObserver {
    pub store: Store,
    /// As of the last observation.
    pub survey: Survey,
    /// The loads that were under way at the last observation, and what covers the rows of all that had ended.
    loaded: Option<(Vec<i64>, Seq)>,
}

/// What is added for each stream to the time between two observations, since one costs more the more there are.
const REST_PER_STREAM: Duration = Duration::from_millis(4);

impl SourceObserver {
    pub fn new(store: Store, survey: Survey) -> Self {
        Self { store, survey, loaded: None }
    }

    /// How long to wait before the next observation, where `least` would do for a few streams.
    pub fn rest(&self, least: Duration) -> Duration {
        least.max(REST_PER_STREAM * self.survey.streams.len() as u32)
    }

    /// Work passes from the catalog or capture's mark to a resync or a load, and from a load to its last seq. Each is read
    /// before the next, so none is missed on its way. `committed` is an earlier observation's, to ask about no more than that did.
    pub async fn observe(&mut self, committed: Option<Seq>) -> Result<SourceView> {
        let store = &self.store;
        let observed = store.now().await?;
        let committed = match committed {
            Some(committed) => committed,
            None => store.head(&self.survey.outbox).await?,
        };
        if !store.is_current(&self.survey).await? {
            (self.survey, self.loaded) = (store.survey().await?, None);
        }
        let of_capture = self.capture().await?;
        let mut resyncs = store.resyncs_with_queued(&self.survey).await?;
        resyncs.retain(|resync| resync.concerns(committed));
        let (leftovers, loads) = (store.leftovers().await?, store.loads().await?);
        let last_loaded = store.loaded_through().await?;
        let under_way: Vec<_> = loads.iter().map(|load| load.id).collect();
        let loaded = match self.loaded.take().filter(|(ids, _)| ids.iter().all(|id| under_way.contains(id))) {
            Some((_, covering)) => covering,
            None => store.covering(&self.survey.outbox, last_loaded).await?,
        };
        self.loaded = Some((under_way, loaded));
        let (head, pipeline) = (committed.max(loaded).max(last_loaded), store.pipeline().await?);
        let said =
            |stream| [of_capture.clone(), findings::of_source(stream, &loads, &resyncs, &leftovers)].concat();
        let mut streams: Vec<Vec<_>> = self.survey.streams.iter().map(said).collect();
        let (suspensions, unverified) = (store.suspensions().await?, store.unverified().await?);
        let owes_passes = !resyncs.is_empty() || !unverified.is_empty();
        let mut refusals = if owes_passes { store.refusals().await? } else { BTreeMap::new() };
        let owes_pass =
            |name: &str| unverified.contains(name) || resyncs.iter().any(|resync| resync.stream == name);
        let bindings = self.survey.streams.iter().map(|stream| stream.binding());
        let has_archive = bindings.clone().any(|it| it.spec.archives() || it.schema.has_archive());
        let losses = if has_archive { store.archive_losses().await? } else { BTreeMap::new() };
        let lockers =
            store.lockers(bindings.filter(|binding| owes_pass(binding.name())).collect::<Vec<_>>()).await?;
        for (stream, said) in self.survey.streams.iter().zip(&mut streams) {
            let name = stream.binding().name();
            let lock = lockers
                .of(stream.binding())
                .filter(|_| owes_pass(name) && suspensions.trouble(name).is_none());
            said.extend(lock.map(|(_, problem)| Finding::new(Reason::Locked, name, problem)));
            let refusal = refusals.remove(name).filter(|_| owes_pass(name));
            said.extend(refusal.map(|problem| Finding::new(Reason::Stalled, name, problem)));
            said.extend(unverified.contains(name).then(|| findings::of_rebuild(name)));
            said.extend(
                losses.get(name).map(|loss| Finding::new(Reason::LostChanges, name, loss.problem(name))),
            );
            // The survey has the last word on whether it is blocked.
            let trouble = suspensions.trouble(name).filter(|trouble| trouble.cause != Cause::Blocked);
            said.extend(trouble.map(|trouble| findings::of_trouble(name, trouble)));
        }
        let uncaptured = store.uncaptured(&pipeline.patterns, &self.survey).await?;
        Ok(SourceView {
            observed,
            committed,
            head,
            pipeline,
            loads,
            resyncs,
            suspensions,
            streams,
            uncaptured,
        })
    }

    async fn capture(&self) -> Result<Vec<Finding>> {
        let state = self.store.capture_state().await?;
        if !state.is_installed() {
            return Ok(Vec::new());
        }
        Ok(Vec::from_iter(match self.store.lack_of_capture().await? {
            Some(lack) => Some(Finding::general(Reason::Uncaptured, lack)),
            None => {
                self.store.unqueued(&state).await?.map(|problem| Finding::general(Reason::Unqueued, problem))
            }
        }))
    }

    /// After the copy was read: whatever is missing below its watermark has been recorded by now.
    pub(super) async fn look_again(&self, view: &mut SourceView, served: Option<Seq>) -> Result<()> {
        view.pipeline = self.store.pipeline().await?;
        let is_set_back = self.store.sequence_is_behind(&self.survey.outbox, served.unwrap_or(0)).await?;
        let (resyncs, losses) = (self.store.resyncs().await?, self.store.archive_losses().await?);
        for (stream, said) in self.survey.streams.iter().zip(&mut view.streams) {
            let name = stream.binding().name();
            let is_new = |resync: &&Resync| {
                resync.stream == name
                    && resync.concerns(view.committed)
                    && view.resyncs.iter().all(|old| old.id != resync.id)
            };
            said.extend(resyncs.iter().filter(is_new).map(findings::of_resync));
            if let Some(loss) =
                losses.get(name).filter(|_| said.iter().all(|it| it.reason != Reason::LostChanges))
            {
                said.push(Finding::new(Reason::LostChanges, name, loss.problem(name)));
            }
            if is_set_back {
                let cause = "the outbox's sequence has gone back below what is served";
                said.push(Finding::general(Reason::LostHistory, Problem::new(cause, findings::REALIGN)));
            }
        }
        Ok(())
    }
}
