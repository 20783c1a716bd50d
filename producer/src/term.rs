//! What the tasks of one term of leadership share.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidemark_control::lease::Lease;
use tidemark_rules::Seq;
use tidemark_rules::snapshot::Untrimmed;
use tokio::sync::{Notify, watch};

use crate::plan::Plan;
use crate::scan::Scan;
use crate::stage::Producer;

pub struct Term<'a> {
    pub producer: &'a Producer,
    pub lease: &'a Lease,
    pub plan: watch::Sender<Arc<Plan>>,
    /// The reader has taken every seq up to this.
    pub read_through: watch::Sender<Seq>,
    /// What the last manifest covers.
    pub covered: watch::Sender<Seq>,
    /// Only where rows can be late.
    pub untrimmed: Option<Mutex<Untrimmed>>,
    /// The streams whose loads have to wait.
    pub suspended: watch::Sender<BTreeSet<String>>,
    /// How many rows fit a batch at present.
    pub page_rows: AtomicUsize,
    /// The loader has queued rows, so the reader need not wait out its interval.
    pub queued: Notify,
    /// A load or a table's change has come up, so the next heartbeat need not wait for its time.
    pub news: Notify,
    /// There is a load with a predicate.
    pub filtered: Notify,
    /// The chunk that the loader would like published from its range.
    pub scan: Mutex<Option<Scan>>,
}

impl Term<'_> {
    pub fn untrimmed(&self) -> Option<MutexGuard<'_, Untrimmed>> {
        Some(self.untrimmed.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The place of a stream whose rows can be loaded now.
    pub fn loadable(&self, plan: &Plan, stream: &str) -> Option<usize> {
        let place = plan.streams.iter().position(|planned| planned.binding().name() == stream)?;
        // Until then changes are passed over, so the table must be read after they have committed.
        let has_begun = *self.covered.borrow() >= plan.streams[place].binding().schema.since;
        (has_begun && !self.suspended.borrow().contains(stream)).then_some(place)
    }
}
