//! One term of leadership: the tasks that it runs, and how it ends.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use tidemark_connect::{Error, Result, metrics};
use tidemark_control::lease::Lease;
use tidemark_rules::ownership::ServerRun;
use tokio::sync::{Notify, mpsc, watch};

use crate::reader::Reader;
use crate::recovery::Opening;
use crate::stage::Producer;
use crate::term::Term;
use crate::{announce, filtered, heartbeat, loader, recovery, space, trim};

/// `Ok` means shutdown, or a change that needs a new term at once. `last_term` is the epoch in which this process last
/// led, and the run of PostgreSQL under which it did.
pub async fn lead(producer: &Producer, lease: Lease, last_term: &mut Option<(i64, ServerRun)>) -> Result<()> {
    tracing::debug!(epoch = lease.epoch, "took the lease");
    metrics::LEADER.set(1);
    let outcome = tokio::select! {
        outcome = work(producer, &lease, last_term) => outcome,
        Err(lost) = lease.keep() => Err(lost),
    };
    metrics::LEADER.set(0);
    metrics::GAP_AGE.set(0.0);
    metrics::GAP_BLOCKER.set(0);
    match outcome {
        Ok(()) => lease.release().await,
        Err(error) => {
            if !error.kind.is_stale() {
                lease.report(Some(error.problem.clone()));
            }
            Err(error.after_cleanup(lease.release().await))
        }
    }
}

pub fn export_counters(stream: &str) {
    for counter in [&metrics::PUBLISHED_EVENTS, &metrics::PUBLISHED_BYTES, &metrics::LOADED_ROWS] {
        counter.with_label_values(&[stream]);
    }
}

async fn work(producer: &Producer, lease: &Lease, last_term: &mut Option<(i64, ServerRun)>) -> Result<()> {
    let store = producer.connect().await?;
    let opening =
        producer.shutdown.run_until_cancelled(recovery::open(producer, lease, &store, *last_term)).await;
    let Some(Opening { plan, aside, late, publisher }) = opening.transpose()?.flatten() else {
        return Ok(());
    };
    *last_term = Some((lease.epoch, store.now().await?.server));
    let watermark = *lease.published.borrow();
    tracing::info!(epoch = lease.epoch, watermark, "leading");

    let of_outbox = producer.connect().await?;
    let (batches, pending) = mpsc::channel(1);
    let (heartbeats, unsent) = mpsc::channel(1);
    let covered = publisher.covered.clone();
    let mut publishing = tokio::task::spawn_blocking(move || publisher.run(pending, unsent));
    let plan = Arc::new(plan);
    plan.streams.iter().for_each(|stream| export_counters(stream.binding().name()));
    let suspended = plan.streams.iter().enumerate().filter(|(place, _)| aside.is_suspended(*place));
    let term = Term {
        producer,
        lease,
        plan: watch::Sender::new(plan.clone()),
        suspended: watch::Sender::new(
            suspended.map(|(_, stream)| stream.binding().name().to_owned()).collect(),
        ),
        read_through: watch::Sender::new(watermark),
        covered,
        untrimmed: late.is_some().then(Mutex::default),
        page_rows: AtomicUsize::new(1),
        queued: Notify::new(),
        news: Notify::new(),
        filtered: Notify::new(),
        scan: Mutex::default(),
    };
    let joined = |result: Result<Result<()>, _>| {
        result.unwrap_or_else(|_| Err(Error::superseded("the publisher's thread ended")))
    };
    tokio::select! {
        read = Box::pin(Reader::new(&term, aside, late, batches).run(store)) => read?,
        registered = Box::pin(announce::until_registered(producer, &plan)) => registered?,
        published = &mut publishing => return joined(published),
        Err(error) = loader::run(&term) => return Err(error),
        Err(error) = Box::pin(filtered::run(&term)) => return Err(error),
        Err(error) = Box::pin(heartbeat::run(&term, heartbeats)) => return Err(error),
        Err(error) = trim::run(&term, &of_outbox) => return Err(error),
        Err(error) = Box::pin(space::run(&term, &of_outbox)) => return Err(error),
    }
    joined(publishing.await)?;
    trim::finish(&term, &of_outbox).await;
    Ok(())
}
