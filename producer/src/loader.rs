//! Runs first loads and backfills: walks a table in key order and queues its keys, a chunk at a time.
//!
//! A chunk and its cursor commit together, so a load resumes where it stopped. The next chunk waits for the
//! pipeline to take the last, so a live change never finds much of a load ahead of it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tidemark_connect::postgres::{KeyBound, Load, Store};
use tidemark_connect::{ErrorKind, Result, failpoint, metrics};
use tidemark_rules::Seq;
use tidemark_schemas::postgres::rows::Bounds;
use tidemark_schemas::stream::StreamSchema;

use crate::plan::Plan;
use crate::term::Term;

const IDLE_POLL: Duration = Duration::from_millis(500);
const RETRY_FAILED_AFTER: Duration = Duration::from_secs(5);
const MIN_CHUNK: usize = 64;
/// For loads into a pipeline that is already serving.
const GENTLE_CHUNK: usize = 4_000;
/// How far beyond their flush interval the sinks may fall behind such a load.
const SINK_SLACK: Duration = Duration::from_millis(250);
/// After this long without progress the sinks are taken to be stopped, and no longer pace the load.
const SINK_PATIENCE: Duration = Duration::from_secs(5);

struct Loader<'a> {
    term: &'a Term<'a>,
    store: Store,
    /// When recent chunks were queued, and their last seqs.
    unserved: VecDeque<(Instant, Seq)>,
    served: (Instant, Seq),
    last_seq: Seq,
}

pub async fn run(term: &Term<'_>) -> Result<Infallible> {
    let store = term.producer.connect().await?;
    let mut loader =
        Loader { term, store, unserved: VecDeque::new(), served: (Instant::now(), 0), last_seq: 0 };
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
        let rows = limits
            .into_iter()
            .flatten()
            .fold(self.term.page_rows.load(Ordering::Relaxed).max(MIN_CHUNK), usize::min);

        let began = Instant::now();
        let Some((queued, seq)) = self.store.transaction(self.queue(&plan, index, load, rows)).await? else {
            return Ok(false);
        };
        failpoint("after_load_chunk");
        metrics::LOADED_ROWS.with_label_values(&[&load.stream]).inc_by(queued as u64);
        self.term.queued.notify_one();

        // One chunk may wait in the outbox while the one before it is read.
        let previous = std::mem::replace(&mut self.last_seq, seq);
        let progress = if gentle { &self.term.lease.published } else { &self.term.read_through };
        _ = progress.subscribe().wait_for(|through| *through >= previous).await;
        if gentle {
            self.unserved.push_back((Instant::now(), seq));
            self.wait_for_sinks(schema).await;
        }
        if let Some(rate) = rate {
            tokio::time::sleep_until((began + Duration::from_secs_f64(rows as f64 / rate as f64)).into())
                .await;
        }
        Ok(true)
    }

    /// Returns how many keys it queued and their last seq, or `None` if the load or its stream has changed.
    async fn queue(&self, plan: &Plan, index: usize, load: &Load, rows: usize) -> Result<Option<(i64, Seq)>> {
        let (store, schema, stream) = (&self.store, &self.store.schema, &plan.streams[index]);
        let claim = format!(
            "SELECT l.after_key FROM {schema}.loads l JOIN {schema}.streams s ON s.name = l.stream \
             WHERE l.id = $1 AND s.revision = $2 FOR UPDATE OF l"
        );
        let Some(claimed) =
            store.optional(&claim, &[&load.id, &plan.survey.streams[index].state.revision]).await?
        else {
            return Ok(None);
        };
        let partition = load.partition.as_deref();
        let lower: KeyBound = claimed.get(0);
        let (mut upper, mut queued, mut seq) = (None, 0_i64, 0);
        let is_member =
            |partition| stream.binding().source.table.members.values().any(|member| member.name == partition);
        if partition.is_none_or(is_member) {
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

    async fn wait_for_sinks(&mut self, schema: &StreamSchema) {
        let producer = self.term.producer;
        let overdue =
            |(at, _): &mut (Instant, Seq)| at.elapsed() > producer.config.sink.flush_interval + SINK_SLACK;
        while let Some((_, seq)) = self.unserved.pop_front_if(overdue) {
            let Some(clickhouse) = &producer.clickhouse else { continue };
            let is_patient = |served: &(Instant, Seq)| served.0.elapsed() < SINK_PATIENCE;
            while self.served.1 < seq {
                let ledger =
                    tokio::time::timeout(SINK_SLACK, clickhouse.ledger()).await.ok().and_then(Result::ok);
                let served = ledger.and_then(|ledger| ledger.served(schema)).unwrap_or(0);
                if served > self.served.1 {
                    self.served = (Instant::now(), served);
                } else if is_patient(&self.served) {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                } else {
                    self.unserved.clear();
                    break;
                }
            }
        }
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
