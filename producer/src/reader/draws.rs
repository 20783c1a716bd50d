//! Learns that a writer has drawn a seq. Unlike a `NOTIFY`, this costs the writer nothing.

use std::time::{Duration, Instant};

use tidemark_connect::{ErrorKind, Result};
use tidemark_control::Store;
use tidemark_rules::Seq;
use tidemark_rules::backoff::relaxed;
use tidemark_schemas::postgres::outbox::Outbox;

use crate::stage::Producer;

/// How often PostgreSQL looks at the sequence.
const TICK: Duration = Duration::from_millis(2);
/// One statement holds a snapshot and a lock on the sequence for no longer than this.
const LONGEST_STATEMENT: Duration = Duration::from_millis(100);

pub(super) struct Draws {
    /// `None` where the outbox is only polled.
    store: Option<Store>,
    /// The last seq that was seen drawn.
    pub last: Seq,
}

impl Draws {
    pub async fn open(producer: &Producer, main: &Store, outbox: &Outbox) -> Result<Self> {
        let is_wanted =
            producer.config.producer.flush_interval.is_none() && main.may_watch_draws(outbox).await?;
        Ok(Self { store: if is_wanted { Some(producer.connect().await?) } else { None }, last: 0 })
    }

    /// Says whether a new seq above `watermark` was drawn before `deadline`. `quiet` is the time since the last change.
    pub async fn wait(
        &mut self,
        outbox: &Outbox,
        watermark: Seq,
        deadline: Instant,
        quiet: Duration,
    ) -> Result<bool> {
        let tick = relaxed(TICK, quiet);
        while let Some(store) = &self.store
            && let left = deadline.saturating_duration_since(Instant::now())
            && left > tick * 2
        {
            match store.next_draw(outbox, self.last.max(watermark), tick, left.min(LONGEST_STATEMENT)).await {
                Ok(None) => {}
                Ok(Some(seq)) => {
                    self.last = seq;
                    return Ok(true);
                }
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                Err(error) if error.kind == ErrorKind::Busy => break,
                // Each further attempt would be an error in PostgreSQL's log.
                Err(error) => {
                    tracing::warn!(
                        "the outbox is polled until the producer next takes the lease, since its sequence cannot be watched: {error}"
                    );
                    self.store = None;
                }
            }
        }
        tokio::time::sleep_until(deadline.into()).await;
        Ok(false)
    }
}
