//! Runs first loads and backfills: walks a table in key order, a chunk at a time.
//!
//! Where it can, it has the reader publish a chunk straight from its range, and moves the load's cursor once Kafka
//! has that batch. Otherwise it queues the chunk's keys, and they commit together with the cursor. Either way a
//! load resumes where it stopped. The next chunk waits for the pipeline to take the last, so a live change never
//! finds much of a load ahead of it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use tidemark_connect::postgres::KeyBound;
use tidemark_connect::{ErrorKind, Result, failpoint, metrics};
use tidemark_control::Store;
use tidemark_control::loads::{Load, Step};
use tidemark_rules::Seq;
use tidemark_rules::provenance::Provenance;
use tidemark_schemas::postgres::rows::Bounds;
use tokio::sync::oneshot;

use crate::pacer::Pacer;
use crate::plan::Plan;
use crate::scan::Scan;
use crate::term::Term;

pub const IDLE_POLL: Duration = Duration::from_millis(500);
const RETRY_FAILED_AFTER: Duration = Duration::from_secs(5);
const MIN_CHUNK: usize = 64;
/// For loads into a pipeline that is already serving.
pub const GENTLE_CHUNK: usize = 4_000;

/// A chunk that the reader has taken from its range, and that the load's cursor has yet to pass.
struct Scanned {
    load: Load,
    revision: i64,
    range: (KeyBound, KeyBound),
    rows: usize,
    through: Seq,
}

struct Loader<'a> {
    term: &'a Term<'a>,
    store: Store,
    pacer: Pacer<'a>,
    last_seq: Seq,
    scanned: Option<Scanned>,
}

pub async fn run(term: &Term<'_>) -> Result<Infallible> {
    let store = term.producer.connect().await?;
    let mut loader = Loader { term, store, pacer: Pacer::new(term.producer), last_seq: 0, scanned: None };
    let mut failures = Failures::default();
    loop {
        let (filtered, loads): (Vec<_>, Vec<_>) =
            loader.store.loads().await?.into_iter().partition(|load| load.scope.predicate.is_some());
        if !filtered.is_empty() {
            term.filtered.notify_one();
        }
        let mut worked = false;
        // A chunk of each in turn, so that a small table is not kept waiting by a large one.
        for load in failures.due(loads) {
            term.news.notify_one();
            let (plan, began) = (term.plan.borrow().clone(), Instant::now());
            let outcome = loader.chunk(&plan, &load).await;
            worked |= failures.settle(&loader.store, &plan, &load, began, outcome).await?;
        }
        if !worked {
            tokio::time::sleep(IDLE_POLL).await;
        }
    }
}

/// When each load that has failed is tried again.
#[derive(Default)]
pub struct Failures(HashMap<i64, Instant>);

impl Failures {
    pub fn due(&mut self, mut loads: Vec<Load>) -> Vec<Load> {
        self.0.retain(|_, retry_at| Instant::now() < *retry_at);
        loads.retain(|load| !self.0.contains_key(&load.id));
        loads
    }

    /// Takes in the outcome of a load's turn, and says whether that did anything. A load fails alone.
    pub async fn settle(
        &mut self,
        store: &Store,
        plan: &Plan,
        load: &Load,
        began: Instant,
        outcome: Result<bool>,
    ) -> Result<bool> {
        let error = match outcome {
            Err(error) if error.kind == ErrorKind::Busy => return Ok(false),
            Err(error) if !error.is_servers() => error.problem.cause,
            outcome => return outcome,
        };
        // Otherwise the table has changed under the plan, which the reader is about to follow.
        if store.is_current(&plan.survey).await? {
            // One that takes long to fail must leave the others their turns.
            self.0.insert(load.id, Instant::now() + RETRY_FAILED_AFTER.max(began.elapsed() * 10));
            if load.error.as_ref() != Some(&error) {
                tracing::error!(stream = load.stream, reason = load.reason, "rows cannot be queued: {error}");
                store.step_load(load, Step::Failed(&error)).await?;
            }
        }
        Ok(false)
    }
}

pub fn note_loaded(load: &Load, rows: u64) {
    failpoint("after_load_chunk");
    metrics::LOADED_ROWS.with_label_values(&[&load.stream]).inc_by(rows);
}

impl Loader<'_> {
    /// Says whether it did anything.
    async fn chunk(&mut self, plan: &Arc<Plan>, load: &Load) -> Result<bool> {
        let Some(index) = self.term.loadable(plan, &load.stream) else { return Ok(false) };
        let schema = &plan.streams[index].binding().schema;
        let gentle = !load.is_first || schema.since > 0;
        let rate = self.term.producer.config.producer.load_rows_per_second.map(usize::from);
        let limits = [gentle.then_some(GENTLE_CHUNK), rate.map(|rate| rate.div_ceil(4))];
        // The rest of the batch is for live changes, and for rows that come into the range.
        let fitting = self.term.page_rows.load(Ordering::Relaxed) / 8 * 7;
        let rows = limits.into_iter().flatten().fold(fitting.max(MIN_CHUNK), usize::min);

        let began = Instant::now();
        let seq = match self.scan(plan, index, load, rows).await? {
            Some(through) => through,
            None => {
                self.pass_scanned().await?;
                let Some((queued, seq)) = self.queue(plan, index, load, rows).await? else {
                    return Ok(false);
                };
                note_loaded(load, queued as u64);
                self.term.queued.notify_one();
                seq
            }
        };

        // One chunk may wait in the outbox while the one before it is read.
        let previous = std::mem::replace(&mut self.last_seq, seq);
        let progress = if gentle { &self.term.lease.published } else { &self.term.read_through };
        _ = progress.subscribe().wait_for(|through| *through >= previous).await;
        if gentle {
            self.pacer.follow(schema, seq).await;
        }
        if let Some(rate) = rate {
            tokio::time::sleep_until((began + Duration::from_secs_f64(rows as f64 / rate as f64)).into())
                .await;
        }
        Ok(true)
    }

    /// Has the reader publish the next chunk from its range, and returns that batch's watermark. `None` means that
    /// the chunk has to be queued, as a load's last always is: its range has no end, so it can grow without bound.
    async fn scan(
        &mut self,
        plan: &Arc<Plan>,
        index: usize,
        load: &Load,
        rows: usize,
    ) -> Result<Option<Seq>> {
        let (stream, revision) = (&plan.streams[index], plan.survey.streams[index].state.revision);
        let (source, serving) = (&stream.binding().source, &stream.binding().schema.serving);
        // A scan yields no tombstone for a hidden row, and cannot tell that a view, or a table without a key, repeats
        // one. The sequence of an adopted outbox is not ours to draw from.
        let is_plain = source.view.is_none() && serving.soft_delete.is_none() && serving.expiry.is_none();
        let is_scanned =
            is_plain && stream.binding().keyless.is_none() && plan.survey.outbox.mapping.is_none();
        let Some(partition) = load.partition(stream.binding()).filter(|_| is_scanned) else {
            return Ok(None);
        };
        let transaction = self.store.begin().await?;
        let lower = match self.scanned.as_ref().filter(|scanned| scanned.load.id == load.id) {
            Some(scanned) => Some(scanned.range.1.clone()),
            None => transaction.claim_load(load, revision).await?,
        };
        let Some(lower) = lower else { return Ok(None) };
        let range =
            (lower.clone(), stream.rows.chunk_end(&transaction, partition.as_deref(), &lower, rows).await?);
        drop(transaction);
        if range.1.is_none() {
            return Ok(None);
        }

        let (taken, answer) = oneshot::channel();
        let scan = Scan { plan: plan.clone(), stream: index, partition, range: range.clone(), rows, taken };
        *self.term.scan.lock().unwrap_or_else(PoisonError::into_inner) = Some(scan);
        self.term.queued.notify_one();
        let Ok(through) = answer.await else { return Ok(None) };
        if self.pass_scanned().await? {
            self.scanned = Some(Scanned { load: load.clone(), revision, range, rows, through });
        }
        Ok(Some(through))
    }

    /// Waits until the chunk that was scanned is in Kafka, and moves its load's cursor past it. `false` means that
    /// the load, its stream or the leader has changed, and that the load goes on from the stored cursor.
    async fn pass_scanned(&mut self) -> Result<bool> {
        let Some(Scanned { load, revision, range, rows, through }) = self.scanned.take() else {
            return Ok(true);
        };
        let lease = self.term.lease;
        _ = lease.published.subscribe().wait_for(|published| *published >= through).await;
        let has_moved = self.store.pass_chunk(lease, (&load, revision), &range, rows, through).await?;
        if has_moved {
            note_loaded(&load, rows as u64);
        }
        Ok(has_moved)
    }

    /// Returns how many keys it queued and their last seq, or `None` if the load or its stream has changed.
    async fn queue(&self, plan: &Plan, index: usize, load: &Load, rows: usize) -> Result<Option<(i64, Seq)>> {
        let (transaction, stream) = (self.store.begin().await?, &plan.streams[index]);
        let Some(lower) = transaction.claim_load(load, plan.survey.streams[index].state.revision).await?
        else {
            return Ok(None);
        };
        let Some(partition) = load.partition(stream.binding()) else {
            transaction.step_load(load, Step::Cancelled).await?;
            return transaction.commit().await.map(|()| None);
        };
        let partition = partition.as_deref();
        let upper = stream.rows.chunk_end(&transaction, partition, &lower, rows).await?;
        // The table is locked by now. Until then, its name could have passed to another.
        if !transaction.is_current(&plan.survey).await? {
            return Ok(None);
        }
        let bounds = Bounds { lower: lower.is_some(), upper: upper.is_some() };
        let keys = stream.rows.queries().within(partition).keys_to_queue(bounds, None);
        let prelude = plan.survey.outbox.queue_prelude(stream.binding());
        let row = transaction
            .under(&prelude)
            .one(&plan.survey.outbox.queue(stream.binding(), Provenance::Load, &keys)?, &[&lower, &upper])
            .await?;
        let (queued, seq) = (row.get(0), row.get(1));
        let step = if upper.is_some() { Step::Advanced { to: &upper, rows } } else { Step::Finished };
        transaction.queued_chunk(load, seq, step).await?;
        transaction.commit().await?;
        if upper.is_none() {
            tracing::info!(stream = load.stream, reason = load.reason, "all rows are queued");
        }
        Ok(Some((queued, seq)))
    }
}
