//! Holds a load back while the sinks are behind it.

use std::time::{Duration, Instant};

use tidemark_connect::clickhouse::ClickHouse;
use tidemark_rules::Seq;
use tidemark_rules::pace::Pace;
use tidemark_schemas::stream::StreamSchema;

use crate::stage::Producer;

const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const LOOK_TIMEOUT: Duration = Duration::from_millis(250);
/// After this long without progress the sinks are taken to be stopped, and no longer pace the load.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Pacer<'a> {
    clickhouse: Option<&'a ClickHouse>,
    pace: Pace,
    began: Instant,
    /// The highest served watermark that was seen.
    served: Seq,
    /// Since when the load has been waiting for it to rise.
    stalled: Option<Instant>,
    has_warned: bool,
}

impl<'a> Pacer<'a> {
    pub fn new(producer: &'a Producer) -> Self {
        Self {
            clickhouse: producer.clickhouse.as_ref(),
            pace: Pace::new(producer.config.sink.cadence().longest),
            began: Instant::now(),
            served: 0,
            stalled: None,
            has_warned: false,
        }
    }

    /// Returns when another chunk may follow the one of this stream that ends at `last`.
    pub async fn follow(&mut self, schema: &StreamSchema, last: Seq) {
        let Some(clickhouse) = self.clickhouse else { return };
        self.pace.queued(self.began.elapsed(), last);
        while self.pace.must_wait(self.began.elapsed()) {
            let ledger = tokio::time::timeout(LOOK_TIMEOUT, clickhouse.ledger_of(&schema.stream)).await.ok();
            if let Some(Err(error)) = &ledger
                && !std::mem::replace(&mut self.has_warned, true)
            {
                tracing::warn!("a load cannot be paced by what is served: {error}");
            }
            let served = ledger.and_then(|ledger| ledger.ok()?.served(schema)).unwrap_or(0);
            if served > self.served {
                (self.served, self.stalled) = (served, None);
            }
            self.pace.served(self.began.elapsed(), self.served);
            if !self.pace.must_wait(self.began.elapsed()) {
                return;
            }
            if self.stalled.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return self.pace.forget();
            }
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    }
}
