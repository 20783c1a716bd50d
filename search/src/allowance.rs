//! Bounds the bytes of rows that requests hold. A few small ones are answered at once, and one large one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

use crate::{Code, Failure, Result};

const AT_ONCE: usize = 16;
/// A request whose rows have more than this is a large one.
pub const SMALL_BYTES: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub struct Turns {
    any: Arc<Semaphore>,
    large: Arc<Semaphore>,
    /// For one request.
    max_bytes: usize,
}

/// One request's share, which it keeps until its answer is sent.
#[derive(Debug)]
pub struct Allowance {
    turns: Arc<Turns>,
    any: OnceCell<OwnedSemaphorePermit>,
    large: OnceCell<OwnedSemaphorePermit>,
    bytes: AtomicUsize,
}

impl Turns {
    /// An answer has room for any one row that the pipeline carries.
    pub fn new(max_row_bytes: usize) -> Arc<Self> {
        let max_bytes = max_row_bytes.max(20 << 20) + (4 << 20);
        Arc::new(Self { any: Semaphore::new(AT_ONCE).into(), large: Semaphore::new(1).into(), max_bytes })
    }
}

async fn wait_for(turn: &OnceCell<OwnedSemaphorePermit>, turns: &Arc<Semaphore>) -> Result<()> {
    match tokio::time::timeout(PATIENCE, turn.get_or_try_init(|| turns.clone().acquire_owned())).await {
        Ok(Ok(_)) => Ok(()),
        _ => Err(Failure::busy()),
    }
}

impl Allowance {
    pub fn new(turns: &Arc<Turns>) -> Arc<Self> {
        Arc::new(Self { turns: turns.clone(), any: OnceCell::new(), large: OnceCell::new(), bytes: 0.into() })
    }

    /// Waits until the request may hold `bytes` more. `false` means that it never may.
    pub async fn admits(&self, bytes: usize) -> Result<bool> {
        wait_for(&self.any, &self.turns.any).await?;
        let total = self.bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if total > SMALL_BYTES {
            wait_for(&self.large, &self.turns.large).await?;
        }
        Ok(total <= self.turns.max_bytes)
    }

    /// For an attempt whose rows were thrown away.
    pub fn start_over(&self) {
        self.bytes.store(0, Ordering::Relaxed);
    }

    pub fn is_large(&self) -> bool {
        self.large.initialized()
    }

    pub fn max_bytes(&self) -> usize {
        self.turns.max_bytes
    }
}

/// `limit` is a number and what it counts.
pub fn too_large(limit: String) -> Failure {
    Failure::new(
        Code::TooLarge,
        format!("the answer would have more than {limit}"),
        "ask for fewer rows, or leave the large column out with `exclude`",
    )
}
