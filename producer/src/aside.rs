//! The streams that have stepped aside: why, their kept keys, and their way back.
//!
//! The reader owns this, so nothing here runs beside a batch. What is in memory may be ahead of PostgreSQL, but a change is
//! passed over only in the transaction that records its stream's hold.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tidemark_connect::suspension::{Announcer, Trouble};
use tidemark_connect::{Error, ErrorKind, Result, failpoint};
use tidemark_control::suspensions::{Suspension, Suspensions};
use tidemark_control::{KeyList, Store, Transaction};
use tidemark_rules::Seq;
use tidemark_rules::suspension::{Cause, Hold};
use tidemark_schemas::binding::Problem;

use crate::changes::Changes;
use crate::plan::{Plan, StreamPlan};
use crate::term::Term;

/// How often a suspended stream is looked at. With none, only a pause is looked for, and less often.
const LOOK_INTERVAL: Duration = Duration::from_millis(400);
const PAUSE_LOOK_INTERVAL: Duration = Duration::from_secs(2);
/// Each attempt to read an unreadable table leaves an error in PostgreSQL's log, and the other streams wait for it.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBED_KEYS: usize = 10;
const PROBE_TIMEOUT: &str = "SET LOCAL statement_timeout = '1s'";

#[derive(Default)]
struct Stream {
    suspension: Option<Suspension>,
    /// As PostgreSQL has it.
    recorded: Option<Suspension>,
    probed: Option<Instant>,
    /// The last seq that a kept key was given.
    requeued: Seq,
}

pub struct Aside {
    /// In the plan's order.
    streams: Vec<Stream>,
    looked: Option<Instant>,
    announcer: Announcer,
}

/// What suspends a stream for as long as it is true, with no attempt to read it.
fn standing_trouble(stream: &StreamPlan, stored: &Suspensions) -> Option<Trouble> {
    let of = |cause, problem: &Option<Problem>| Some(Trouble::new(cause, problem.clone()?));
    let paused = stored.paused.get(stream.binding().name()).cloned();
    paused
        .or_else(|| of(Cause::Blocked, &stream.blocked))
        .or_else(|| of(Cause::Unregistered, &stream.unregistered))
}

fn trouble_of(error: Error) -> Trouble {
    Trouble::new(if error.kind == ErrorKind::Busy { Cause::Locked } else { Cause::Unreadable }, error.problem)
}

impl Stream {
    fn trouble(&self) -> Option<&Trouble> {
        self.suspension.as_ref()?.trouble.as_ref()
    }

    fn has_keys_to_requeue(&self) -> bool {
        self.suspension.as_ref().is_some_and(|it| it.trouble.is_none() && it.hold.until.is_none())
    }

    fn suspend(&mut self, mut trouble: Trouble, watermark: Seq) {
        let earlier = self.suspension.take();
        let hold = Hold::extended(earlier.as_ref().map(|it| it.hold), watermark);
        let (kept_bytes, has_overflowed) =
            earlier.as_ref().map_or((0, false), |it| (it.kept_bytes, it.has_overflowed));
        trouble.since = earlier.and_then(|it| it.trouble).map_or(trouble.since, |earlier| earlier.since);
        self.suspension = Some(Suspension { trouble: Some(trouble), hold, kept_bytes, has_overflowed });
    }

    fn resume(&mut self) {
        self.suspension.iter_mut().for_each(|suspension| suspension.trouble = None);
    }
}

impl Aside {
    pub fn new(plan: &Plan, mut stored: Suspensions, watermark: Seq) -> Self {
        let stream = |stream: &StreamPlan| {
            let recorded = stored.recorded.remove(stream.binding().name());
            Stream { suspension: recorded.clone(), recorded, ..Stream::default() }
        };
        let streams = plan.streams.iter().map(stream).collect();
        let mut aside = Self { streams, looked: None, announcer: Announcer::new("producer") };
        aside.follow(plan, &stored, watermark);
        aside
    }

    pub fn is_suspended(&self, place: usize) -> bool {
        self.streams[place].trouble().is_some()
    }

    /// For a batch that leaves the copy covering `covered`.
    pub fn held(&self, covered: Seq) -> Vec<Option<Seq>> {
        self.streams.iter().map(|stream| stream.suspension.as_ref()?.hold.at(covered)).collect()
    }

    /// `error` is why its rows could not be read.
    pub fn suspend(&mut self, place: usize, error: Error, watermark: Seq) {
        self.streams[place].suspend(trouble_of(error), watermark);
        self.streams[place].probed = Some(Instant::now());
        self.look_now();
    }

    /// Has the next [`Self::tend`] look at every stream.
    pub fn look_now(&mut self) {
        self.looked = None;
    }

    fn follow(&mut self, plan: &Plan, stored: &Suspensions, watermark: Seq) {
        for (stream, planned) in self.streams.iter_mut().zip(&plan.streams) {
            let needs_probe =
                stream.trouble().is_some_and(|it| matches!(it.cause, Cause::Locked | Cause::Unreadable));
            match standing_trouble(planned, stored) {
                Some(trouble) => stream.suspend(trouble, watermark),
                None if needs_probe => {}
                None => stream.resume(),
            }
        }
    }

    /// Keeps the suspended streams' keys of a batch above `watermark`, in its transaction.
    pub async fn keep(
        &mut self,
        transaction: &Transaction<'_>,
        (plan, max_bytes): (&Plan, u64),
        changes: &Changes<'_>,
        watermark: Seq,
    ) -> Result<Vec<(usize, Suspension)>> {
        let mut kept = Vec::new();
        for (place, changes) in
            changes.by_stream.iter().enumerate().filter(|(_, changes)| !changes.is_empty())
        {
            let Some(mut next) = self.streams[place].suspension.clone().filter(|it| it.trouble.is_some())
            else {
                continue;
            };
            let state = &plan.survey.streams[place].state;
            next.hold = Hold::extended(Some(next.hold), watermark);
            transaction.record_suspension(state, Some(&next)).await?;
            if !next.has_overflowed {
                let (list, keys): (_, Vec<_>) =
                    (KeyList::kept(&state.binding), changes.iter().map(|it| it.key()).collect());
                next.kept_bytes += transaction.keep_keys(list, &keys).await?;
                next.has_overflowed = next.kept_bytes > max_bytes;
                if next.has_overflowed {
                    let stream = state.binding.name();
                    tracing::warn!(
                        stream,
                        "its kept keys have passed `max_kept_bytes`, so it is rebuilt when it resumes"
                    );
                    transaction.forget_keys(list).await?;
                }
                transaction.record_suspension(state, Some(&next)).await?;
            }
            kept.push((place, next));
        }
        Ok(kept)
    }

    /// Takes in what [`Self::keep`] gave, once it has committed.
    pub fn note_recorded(&mut self, kept: impl IntoIterator<Item = (usize, Suspension)>) {
        for (place, suspension) in kept {
            let stream = &mut self.streams[place];
            (stream.suspension, stream.recorded) = (Some(suspension.clone()), Some(suspension));
        }
    }

    /// Comes before each poll, with the reader at `watermark`. Says whether it has queued keys.
    pub async fn tend(
        &mut self,
        term: &Term<'_>,
        store: &Store,
        plan: &Plan,
        watermark: Seq,
    ) -> Result<bool> {
        let covered = *term.covered.borrow();
        for stream in &mut self.streams {
            stream.suspension.take_if(|suspension| suspension.hold.at(covered).is_none());
        }
        let has_any = self.streams.iter().any(|stream| stream.suspension.is_some());
        if self
            .looked
            .is_none_or(|at| at.elapsed() > if has_any { LOOK_INTERVAL } else { PAUSE_LOOK_INTERVAL })
        {
            self.follow(plan, &store.suspensions().await?, watermark);
            self.probe(store, plan, watermark).await?;
            self.looked = Some(Instant::now());
        }
        self.record(term, store, plan).await?;
        // One part at a time, whatever the number of streams, so that a live change never finds many ahead of it.
        let is_read = self.streams.iter().all(|stream| stream.requeued <= watermark);
        let next = self.streams.iter().position(Stream::has_keys_to_requeue).filter(|_| is_read);
        let Some(place) = next else { return Ok(false) };
        match self.requeue(term, store, plan, place).await {
            Err(error) if matches!(error.kind, ErrorKind::Refused | ErrorKind::BadData) => {
                self.suspend(place, error, watermark);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// Names who has each locked table, and resumes the streams that can be read again.
    async fn probe(&mut self, store: &Store, plan: &Plan, watermark: Seq) -> Result<()> {
        let has_cause =
            |stream: &Stream, cause| stream.trouble().is_some_and(|trouble| trouble.cause == cause);
        let locked =
            self.streams.iter().zip(&plan.streams).filter(|(stream, _)| has_cause(stream, Cause::Locked));
        let lockers = store.lockers(locked.map(|(_, planned)| planned.binding()).collect::<Vec<_>>()).await?;
        for (stream, planned) in self.streams.iter_mut().zip(&plan.streams) {
            let is_due = stream.probed.is_none_or(|at| at.elapsed() > PROBE_INTERVAL);
            if !(has_cause(stream, Cause::Locked) || has_cause(stream, Cause::Unreadable) && is_due) {
                continue;
            }
            if let Some((blocker, problem)) = lockers.of(planned.binding()) {
                stream.suspend(
                    Trouble { blocker: Some(blocker), ..Trouble::new(Cause::Locked, problem) },
                    watermark,
                );
                continue;
            }
            stream.probed = Some(Instant::now());
            match read_some(store, planned).await {
                Err(error) if error.is_servers() => return Err(error),
                // Such a row is parked.
                Err(error) if error.kind != ErrorKind::BadData => {
                    stream.suspend(trouble_of(error), watermark)
                }
                _ => stream.resume(),
            }
        }
        Ok(())
    }

    async fn record(&mut self, term: &Term<'_>, store: &Store, plan: &Plan) -> Result<()> {
        let is_changed = |stream: &Stream| stream.suspension != stream.recorded;
        if self.streams.iter().any(is_changed) {
            let transaction = store.begin().await?;
            for (stream, surveyed) in
                self.streams.iter().zip(&plan.survey.streams).filter(|(it, _)| is_changed(it))
            {
                transaction.record_suspension(&surveyed.state, stream.suspension.as_ref()).await?;
            }
            term.lease.commit_as_leader(transaction).await?;
            self.streams.iter_mut().for_each(|stream| stream.recorded.clone_from(&stream.suspension));
            term.news.notify_one();
        }
        let troubles = self.streams.iter().zip(&plan.streams);
        let troubles = troubles
            .filter_map(|(it, planned)| Some((planned.binding().name().to_owned(), it.trouble()?.clone())));
        let troubles: BTreeMap<_, _> = troubles.collect();
        term.suspended.send_replace(troubles.keys().cloned().collect());
        self.announcer.announce(troubles);
        Ok(())
    }

    async fn requeue(&mut self, term: &Term<'_>, store: &Store, plan: &Plan, place: usize) -> Result<()> {
        let (state, outbox) = (&plan.survey.streams[place].state, &plan.survey.outbox);
        let Some(mut next) = self.streams[place].suspension.clone() else { return Ok(()) };
        let transaction = store.begin().await?;
        if next.has_overflowed {
            let rebuild =
                state.binding.clone().rebuilt("it had too many changes while it was suspended".to_owned());
            transaction.save(state.revision, &rebuild, outbox).await?;
            term.lease.commit_as_leader(transaction).await?;
            return Err(Error::changed("a stream has a new generation"));
        }
        transaction.record_suspension(state, Some(&next)).await?;
        let requeued = transaction.requeue(KeyList::kept(&state.binding), outbox).await?;
        if requeued.as_ref().is_none_or(|requeued| !requeued.has_more) {
            // The head, because an earlier term may have queued the last of them.
            (next.hold.until, next.kept_bytes) = (Some(transaction.head(outbox).await?), 0);
            transaction.record_suspension(state, Some(&next)).await?;
        }
        term.lease.commit_as_leader(transaction).await?;
        failpoint("after_requeue");
        self.streams[place].requeued = requeued.map_or(0, |requeued| requeued.last_seq);
        self.note_recorded([(place, next)]);
        Ok(())
    }
}

/// Fails as a batch of the stream's kept keys would.
async fn read_some(store: &Store, stream: &StreamPlan) -> Result<()> {
    let keys = store.first_keys(KeyList::kept(stream.binding()), PROBED_KEYS).await?;
    let transaction = store.begin().await?;
    transaction.bare(PROBE_TIMEOUT).await?;
    stream.rows.by_keys(&transaction, &stream.rows.columns_of(&keys), &[], |_| Ok(())).await
}
