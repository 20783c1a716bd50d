//! What the tasks of one term of leadership share.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use tidemark_control::lease::Lease;
use tidemark_rules::Seq;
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
    /// How many rows fit a batch at present.
    pub page_rows: AtomicUsize,
    /// The loader has queued rows, so the reader need not wait out its interval.
    pub queued: Notify,
    /// A load or a table's change has come up, so the next heartbeat need not wait for its time.
    pub news: Notify,
    /// The chunk that the loader would like published from its range.
    pub scan: Mutex<Option<Scan>>,
}
