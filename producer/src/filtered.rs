//! Runs the backfills that have a predicate, on a connection of their own, since a user's SQL can take any time.
//!
//! The keys that meet it are first listed, and then queued a part at a time. A statement that queued them as it found them
//! would hold the outbox's sequence, and so every stream, for as long as it ran.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use tidemark_connect::Result;
use tidemark_control::Store;
use tidemark_control::loads::{Load, Step};

use crate::loader::{Failures, GENTLE_CHUNK, IDLE_POLL, note_loaded};
use crate::pacer::Pacer;
use crate::plan::Plan;
use crate::term::Term;

/// For the one statement in which PostgreSQL may use any index. It holds the table meanwhile.
const AT_ONCE_TIMEOUT: &str = "SET LOCAL statement_timeout = '10s'";

struct Lister<'a> {
    term: &'a Term<'a>,
    store: Store,
    pacer: Pacer<'a>,
    /// The loads whose keys could not be found at once, and that walk their table instead.
    walking: HashSet<i64>,
}

pub async fn run(term: &Term<'_>) -> Result<Infallible> {
    loop {
        term.filtered.notified().await;
        let store = term.producer.connect().await?;
        let mut lister = Lister { term, store, pacer: Pacer::new(term.producer), walking: HashSet::new() };
        let mut failures = Failures::default();
        loop {
            let mut loads = lister.store.loads().await?;
            loads.retain(|load| load.scope.predicate.is_some());
            if loads.is_empty() {
                break;
            }
            let mut worked = false;
            for load in failures.due(loads) {
                term.news.notify_one();
                let (plan, began) = (term.plan.borrow().clone(), Instant::now());
                let outcome = lister.step(&plan, &load).await;
                worked |= failures.settle(&lister.store, &plan, &load, began, outcome).await?;
            }
            if !worked {
                tokio::time::sleep(IDLE_POLL).await;
            }
        }
    }
}

impl Lister<'_> {
    /// Says whether it did anything.
    async fn step(&mut self, plan: &Plan, load: &Load) -> Result<bool> {
        let Some(place) = self.term.loadable(plan, &load.stream) else { return Ok(false) };
        let (state, began) = (&plan.survey.streams[place].state, Instant::now());
        let transaction = self.store.begin().await?;
        if transaction.claim_load(load, state.revision).await?.is_none() {
            return Ok(false);
        }
        let Some(queued) = transaction.requeue(load.list(&state.binding), &plan.survey.outbox).await? else {
            if load.is_listed {
                transaction.step_load(load, Step::Finished).await?;
                return transaction.commit().await.map(|()| true);
            }
            drop(transaction);
            return self.list(plan, place, load).await;
        };
        transaction
            .queued_chunk(load, queued.last_seq, Step::Advanced { to: &None, rows: queued.keys as usize })
            .await?;
        transaction.commit().await?;
        note_loaded(load, queued.keys as u64);
        self.term.queued.notify_one();
        _ = self.term.lease.published.subscribe().wait_for(|published| *published >= queued.last_seq).await;
        self.pacer.follow(&state.binding.schema, queued.last_seq).await;
        if let Some(rate) = self.term.producer.config.producer.load_rows_per_second {
            let due = began + Duration::from_secs_f64(queued.keys as f64 / rate.get() as f64);
            tokio::time::sleep_until(due.into()).await;
        }
        Ok(true)
    }

    /// Lists all of the keys, or else the next chunk's. It takes the load's row last, so that it can be cancelled meanwhile.
    async fn list(&mut self, plan: &Plan, place: usize, load: &Load) -> Result<bool> {
        let (stream, lower) = (&plan.streams[place], &load.after_key);
        let walks = lower.is_some() || self.walking.contains(&load.id);
        let transaction = self.store.begin().await?;
        let backend: i64 = transaction.one("SELECT pg_backend_pid()::int8", &[]).await?.get(0);
        let upper = match walks {
            true => stream.rows.chunk_end(&transaction, None, lower, GENTLE_CHUNK).await?,
            false => transaction.bare(AT_ONCE_TIMEOUT).await.map(|()| None)?,
        };
        let listed = tokio::select! {
            listed = transaction.list_matches(load, stream.binding(), (lower, &upper)) => listed,
            Err(error) = cancel_once_unwanted(self.term, load, backend) => return Err(error),
        };
        if !walks && listed.as_ref().is_err_and(|error| error.is_cancelled()) {
            return Ok(self.walking.insert(load.id));
        }
        listed?;
        // The table is locked by now. Until then, its name could have passed to another.
        if !transaction.is_current(&plan.survey).await?
            || transaction.claim_load(load, plan.survey.streams[place].state.revision).await?.as_ref()
                != Some(lower)
        {
            return Ok(false);
        }
        let step = if upper.is_some() { Step::Advanced { to: &upper, rows: 0 } } else { Step::Listed };
        transaction.step_load(load, step).await?;
        transaction.commit().await.map(|()| true)
    }
}

/// Ends the backend's statement if the load is cancelled while that runs.
async fn cancel_once_unwanted(term: &Term<'_>, load: &Load, backend: i64) -> Result<Infallible> {
    tokio::time::sleep(IDLE_POLL).await;
    let store = term.producer.connect().await?;
    while store.loads().await?.iter().any(|now| now.id == load.id) {
        tokio::time::sleep(IDLE_POLL).await;
    }
    store.query("SELECT pg_cancel_backend($1::int)", &[&backend]).await?;
    std::future::pending().await
}
