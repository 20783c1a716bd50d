//! Waits for the pipeline, for as long as it moves.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::Seq;
use tidemark_rules::backoff::Backoff;
use tidemark_schemas::stream::StreamSchema;

const LOG_INTERVAL: Duration = Duration::from_secs(5);

pub struct Patience {
    limit: Duration,
    /// A seq that was waited for in vain. Every stream of a stuck pipeline would otherwise take as long again.
    overdue: AtomicI64,
}

impl Patience {
    pub fn new(limit: Duration) -> Self {
        Self { limit, overdue: AtomicI64::new(-1) }
    }

    fn stood_still(&self, what: &str) -> Error {
        let mend = "start the producer and the sink, or see what holds them with `tidemark status`";
        Error::new(ErrorKind::Unavailable, format!("{what} has stood still for {:?}", self.limit), mend)
    }

    /// Gives the streams that were given up on their full time again.
    pub fn forgive(&self) {
        self.overdue.store(-1, Ordering::Relaxed);
    }

    /// Polls until `look` says that it is done, for as long as the progress that it reports keeps changing.
    pub async fn until<P: PartialEq, F: Future<Output = Result<(bool, P)>>>(
        &self,
        what: &str,
        look: impl Fn() -> F,
    ) -> Result<P> {
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(200));
        let (mut last, mut moved, mut logged) = (None, Instant::now(), Instant::now());
        loop {
            let (done, progress) = look().await?;
            if done {
                return Ok(progress);
            }
            if last.as_ref() != Some(&progress) {
                (last, moved) = (Some(progress), Instant::now());
            } else if moved.elapsed() > self.limit {
                return Err(self.stood_still(what));
            }
            if logged.elapsed() > LOG_INTERVAL.min(self.limit / 2) {
                logged = Instant::now();
                tracing::info!("waiting for {what}, which last moved {} s ago", moved.elapsed().as_secs());
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    /// Returns the stream's served watermark once the copy covers `seq`.
    pub async fn served(&self, clickhouse: &ClickHouse, schema: &StreamSchema, seq: Seq) -> Result<Seq> {
        const WHAT: &str = "the served watermark";
        let overdue = Some(self.overdue.load(Ordering::Relaxed).min(seq)).filter(|overdue| *overdue >= 0);
        let look = || async {
            let ledger = clickhouse.ledger_of(&schema.stream).await?;
            match ledger.covered(schema) {
                covered if covered < overdue => Err(self.stood_still(WHAT)),
                covered => Ok((covered >= Some(seq), ledger.served(schema))),
            }
        };
        let began = Instant::now();
        let served = self.until(WHAT, look).await;
        if served.is_err() && began.elapsed() > self.limit {
            self.overdue.store(seq, Ordering::Relaxed);
        }
        Ok(served?.unwrap_or(seq))
    }
}
