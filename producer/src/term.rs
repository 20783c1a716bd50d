//! One term of leadership: the tasks that it runs, and how it ends.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use tidemark_connect::{Error, ErrorKind, Result, metrics};
use tidemark_rules::Seq;
use tokio::sync::{Notify, mpsc, watch};

use crate::lease::Lease;
use crate::plan::Plan;
use crate::reader::Reader;
use crate::scan::Scan;
use crate::{Producer, loader, recovery, trim};

/// What the reader shares with the loader and the trimmer.
pub struct Term<'a> {
    pub producer: &'a Producer,
    pub lease: &'a Lease,
    pub plan: watch::Sender<Arc<Plan>>,
    /// The reader has taken every seq up to this.
    pub read_through: watch::Sender<Seq>,
    /// How many rows fit a batch at present.
    pub page_rows: AtomicUsize,
    /// The loader has queued rows, so the reader need not wait out its interval.
    pub queued: Notify,
    /// The chunk that the loader would like published from its range.
    pub scan: Mutex<Option<Scan>>,
}

/// `Ok` means shutdown, or a change that needs a new term at once.
pub async fn lead(producer: &Producer, lease: Lease) -> Result<()> {
    tracing::debug!(epoch = lease.epoch, "took the lease");
    metrics::LEADER.set(1);
    let outcome = tokio::select! {
        outcome = work(producer, &lease) => outcome,
        Err(lost) = lease.keep() => Err(lost),
    };
    metrics::LEADER.set(0);
    metrics::GAP_AGE.set(0.0);
    metrics::GAP_BLOCKER.set(0);
    match outcome {
        Ok(()) => lease.release().await,
        Err(error) => {
            if error.kind != ErrorKind::Superseded {
                lease.report(Some(error.problem.clone()));
            }
            Err(error.after_cleanup(lease.release().await))
        }
    }
}

async fn work(producer: &Producer, lease: &Lease) -> Result<()> {
    let store = producer.connect().await?;
    let opening = producer.shutdown.run_until_cancelled(recovery::open(producer, lease, &store)).await;
    let Some((plan, publisher)) = opening.transpose()?.flatten() else { return Ok(()) };
    let watermark = *lease.published.borrow();
    tracing::info!(epoch = lease.epoch, watermark, "leading");

    let (batches, pending) = mpsc::channel(1);
    let mut publishing = tokio::task::spawn_blocking(move || publisher.run(pending));
    let term = Term {
        producer,
        lease,
        plan: watch::Sender::new(Arc::new(plan)),
        read_through: watch::Sender::new(watermark),
        page_rows: AtomicUsize::new(1),
        queued: Notify::new(),
        scan: Mutex::default(),
    };
    let joined = |result: Result<Result<()>, _>| {
        result.unwrap_or_else(|_| Err(Error::superseded("the publisher's thread ended")))
    };
    tokio::select! {
        read = Reader::new(&term, store, batches).run() => read?,
        published = &mut publishing => return joined(published),
        Err(error) = loader::run(&term) => return Err(error),
        Err(error) = trim::run(&term) => return Err(error),
    }
    joined(publishing.await)
}
