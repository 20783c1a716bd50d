//! Runs first loads and backfills: walks a table in key order, a chunk at a time.
//!
//! Where it can, it has the reader publish a chunk straight from its range, and moves the load's cursor once Kafka
//! has that batch. Otherwise it queues the chunk's keys, and they commit together with the cursor. Either way a
//! load resumes where it stopped. The next chunk waits for the pipeline to take the last, so a live change never
//! finds much of a load ahead of it.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use tidemark_connect::postgres::{KeyBound, Load, Param, Store};
use tidemark_connect::{ErrorKind, Result, failpoint, metrics};
use tidemark_rules::Seq;
use tidemark_schemas::postgres::rows::Bounds;
use tokio::sync::oneshot;

use crate::pacer::Pacer;
use crate::plan::{Plan, StreamPlan};
use crate::scan::Scan;
use crate::term::Term;

const IDLE_POLL: Duration = Duration::from_millis(500);
const RETRY_FAILED_AFTER: Duration = Duration::from_secs(5);
const MIN_CHUNK: usize = 64;
/// For loads into a pipeline that is already serving.
const GENTLE_CHUNK: usize = 4_000;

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
    let mut failed_at: Option<Instant> = None;
    loop {
        let retry = failed_at.is_none_or(|at| at.elapsed() > RETRY_FAILED_AFTER);
        let mut worked = false;
        // A chunk of each in turn, so that a small table is not kept waiting by a large one.
        for load in loader.store.loads().await?.into_iter().filter(|load| load.error.is_none() || retry) {
            match loader.chunk(&load).await {
                Ok(queued) => worked |= queued,
                Err(error) if error.kind == ErrorKind::Busy => {}
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                Err(error) => {
                    failed_at = Some(Instant::now());
                    loader.record_failure(&load, &error.without_values()).await?;
                }
            }
        }
        if !worked {
            tokio::time::sleep(IDLE_POLL).await;
        }
    }
}

fn note_loaded(load: &Load, rows: u64) {
    failpoint("after_load_chunk");
    metrics::LOADED_ROWS.with_label_values(&[&load.stream]).inc_by(rows);
}

/// A partition may have been detached since its load was owed.
fn has_source(stream: &StreamPlan, load: &Load) -> bool {
    let members = &stream.binding().source.table.members;
    load.partition.as_ref().is_none_or(|partition| members.values().any(|member| member.name == *partition))
}

impl Loader<'_> {
    /// Says whether it did anything.
    async fn chunk(&mut self, load: &Load) -> Result<bool> {
        let plan = self.term.plan.borrow().clone();
        let Some(index) = plan.streams.iter().position(|stream| stream.binding().name() == load.stream)
        else {
            return Ok(false);
        };
        let (stream, schema) = (&plan.streams[index], &plan.streams[index].binding().schema);
        // Seqs up to `since` are passed over, so their transactions must have ended before the table is read.
        if stream.blocked.is_some() || *self.term.read_through.borrow() < schema.since {
            return Ok(false);
        }
        let gentle = !load.is_first || schema.since > 0;
        let rate = self.term.producer.config.producer.load_rows_per_second.map(usize::from);
        let limits = [gentle.then_some(GENTLE_CHUNK), rate.map(|rate| rate.div_ceil(4))];
        // The rest of the batch is for live changes, and for rows that come into the range.
        let fitting = self.term.page_rows.load(Ordering::Relaxed) / 8 * 7;
        let rows = limits.into_iter().flatten().fold(fitting.max(MIN_CHUNK), usize::min);

        let began = Instant::now();
        let seq = match self.scan(&plan, index, load, rows).await? {
            Some(through) => through,
            None => {
                self.pass_scanned().await?;
                let queue = self.store.transaction(self.queue(&plan, index, load, rows));
                let Some((queued, seq)) = queue.await? else { return Ok(false) };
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
        // A scan yields no tombstone for a hidden row, and cannot tell that a view repeats a key. The sequence of
        // an adopted outbox is not ours to draw from.
        let is_plain = source.view.is_none() && serving.soft_delete.is_none() && serving.expiry.is_none();
        if !is_plain
            || plan.survey.outbox.mapping.is_some()
            || load.predicate.is_some()
            || !has_source(stream, load)
        {
            return Ok(None);
        }
        let next_range = async {
            let lower = match self.scanned.as_ref().filter(|scanned| scanned.load.id == load.id) {
                Some(scanned) => Some(scanned.range.1.clone()),
                None => self.claim(load, revision).await?,
            };
            let Some(lower) = lower else { return Ok(None) };
            let upper = stream.rows.chunk_end(&self.store, load.partition.as_deref(), &lower, rows).await?;
            Ok(upper.is_some().then_some((lower, upper)))
        };
        let Some(range) = self.store.transaction(next_range).await? else { return Ok(None) };

        let ((taken, answer), partition) = (oneshot::channel(), load.partition.clone());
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
        let (lease, schema) = (self.term.lease, &self.store.schema);
        _ = lease.published.subscribe().wait_for(|published| *published >= through).await;
        // No outbox row could publish the chunk again, so if Kafka loses it, `published` has to show that.
        let sql = format!(
            "WITH led AS (UPDATE {schema}.pipeline SET published = greatest(published, $1) WHERE {} RETURNING true), \
             noted AS (UPDATE {schema}.streams SET loaded_through = greatest(loaded_through, $1) FROM led \
             WHERE name = $2 AND revision = $3 RETURNING true) \
             UPDATE {schema}.loads SET after_key = $6, scanned = scanned + $7, error = NULL FROM noted \
             WHERE id = $4 AND after_key IS NOT DISTINCT FROM $5 RETURNING true",
            lease.is_ours()
        );
        let params: [&dyn Param; 7] =
            [&through, &load.stream, &revision, &load.id, &range.0, &range.1, &(rows as i64)];
        let has_moved = self.store.optional(&sql, &params).await?.is_some();
        if has_moved {
            note_loaded(&load, rows as u64);
        }
        Ok(has_moved)
    }

    /// Locks the load and returns its cursor, or `None` if the load or its stream has changed.
    async fn claim(&self, load: &Load, revision: i64) -> Result<Option<KeyBound>> {
        let sql = format!(
            "SELECT l.after_key FROM {0}.loads l JOIN {0}.streams s ON s.name = l.stream \
             WHERE l.id = $1 AND s.revision = $2 FOR UPDATE OF l",
            self.store.schema
        );
        Ok(self.store.optional(&sql, &[&load.id, &revision]).await?.map(|row| row.get(0)))
    }

    /// Returns how many keys it queued and their last seq, or `None` if the load or its stream has changed.
    async fn queue(&self, plan: &Plan, index: usize, load: &Load, rows: usize) -> Result<Option<(i64, Seq)>> {
        let (store, schema, stream) = (&self.store, &self.store.schema, &plan.streams[index]);
        let Some(lower) = self.claim(load, plan.survey.streams[index].state.revision).await? else {
            return Ok(None);
        };
        let partition = load.partition.as_deref();
        let (mut upper, mut queued, mut seq) = (None, 0_i64, 0);
        if has_source(stream, load) {
            upper = stream.rows.chunk_end(store, partition, &lower, rows).await?;
            let bounds = Bounds { lower: lower.is_some(), upper: upper.is_some() };
            let keys =
                stream.rows.queries().within(partition).keys_to_queue(bounds, load.predicate.as_deref());
            let row =
                store.one(&plan.survey.outbox.queue(stream.binding(), &keys)?, &[&lower, &upper]).await?;
            (queued, seq) = (row.get(0), row.get(1));
        }
        let note = format!(
            "UPDATE {schema}.streams SET loaded_through = greatest(loaded_through, $2) WHERE name = $1"
        );
        store.query(&note, &[&load.stream, &seq]).await?;
        if upper.is_some() {
            let advance = format!(
                "UPDATE {schema}.loads SET after_key = $2, scanned = scanned + $3, error = NULL WHERE id = $1"
            );
            store.query(&advance, &[&load.id, &upper, &(rows as i64)]).await?;
        } else {
            store.query(&format!("DELETE FROM {schema}.loads WHERE id = $1"), &[&load.id]).await?;
            tracing::info!(stream = load.stream, reason = load.reason, "all rows are queued");
        }
        Ok(Some((queued, seq)))
    }

    async fn record_failure(&self, load: &Load, error: &str) -> Result<()> {
        if load.error.as_deref() != Some(error) {
            tracing::error!(stream = load.stream, reason = load.reason, "rows cannot be queued: {error}");
            self.store
                .query(
                    &format!("UPDATE {}.loads SET error = $2 WHERE id = $1", self.store.schema),
                    &[&load.id, &error],
                )
                .await?;
        }
        Ok(())
    }
}
