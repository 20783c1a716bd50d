//! Stores Kafka's events in ClickHouse, keeps the ledger, and advances the served watermark.
//!
//! The order is the promise: rows, then holes and parked records, then the ledger, then offsets. Each step
//! can be repeated, so a crash anywhere, or a sink that wakes after its partitions have moved, does no harm.
//!
//! A *session* lasts while the streams, their schemas and their tables stay as they were. When one changes,
//! what is in memory is dropped and the next session starts from the committed offsets.

mod batch;
mod consumer_lag;
mod group;
mod heartbeats;
mod inserts;
mod intake;
mod manifests;
mod open_records;
mod poller;
mod refusals;
pub mod replay;
mod served;
mod session;
mod suspensions;
mod swaps;
mod targets;
mod writer;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::config::{Config, SinkConfig};
use tidemark_connect::health::{StageHealth, pause};
use tidemark_connect::kafka::{Kafka, KafkaEndpoint};
use tidemark_connect::{Error, ErrorKind, Result, Server};
use tidemark_rules::batching::{FlushLimits, RecentWork};
use tidemark_rules::verdict::STALE_AFTER;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::group::Member;

/// A complaint is only for `status`, and must not hold up the next attempt.
const COMPLAINT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Sink {
    kafka: Kafka,
    clickhouse: ClickHouse,
    config: SinkConfig,
    flushes: watch::Sender<RecentWork>,
    /// How long a heartbeat vouches for the copy.
    fresh_for: Duration,
    member: Arc<Mutex<Member>>,
    /// Tells this process's notes from those of other sinks.
    id: String,
    /// When each stream that is suspended stepped aside, which outlasts a session.
    suspended_since: Arc<Mutex<BTreeMap<String, (i64, std::time::Instant)>>>,
    health: StageHealth,
    shutdown: CancellationToken,
}

impl Sink {
    pub fn new(config: &Config, health: StageHealth, shutdown: CancellationToken) -> Result<Self> {
        Ok(Self {
            kafka: Kafka::new(&KafkaEndpoint::from_environment(config)?)?,
            clickhouse: ClickHouse::from_environment(&config.names())?,
            config: config.sink.clone(),
            flushes: watch::Sender::default(),
            fresh_for: STALE_AFTER + config.producer.cadence().longest + config.sink.cadence().longest,
            member: Arc::default(),
            id: format!("{:016x}", fastrand::u64(..)),
            suspended_since: Arc::default(),
            health,
            shutdown,
        })
    }

    /// Runs until shutdown.
    pub async fn run(mut self) -> Result<()> {
        tracing::info!(
            kafka = self.kafka.endpoint.shown(),
            clickhouse = self.clickhouse.shown(),
            "the sink is starting"
        );
        while !self.shutdown.is_cancelled() {
            if let Err(error) = session::run(&self).await {
                self.back_off(&error).await;
                if error.kind == ErrorKind::Unavailable && !self.shutdown.is_cancelled() {
                    self.kafka.reconnect().await?;
                }
            }
        }
        Ok(())
    }

    fn limits(&self) -> FlushLimits {
        FlushLimits {
            rows: self.config.batch_rows.get(),
            bytes: self.config.batch_bytes.as_u64() as usize,
            interval: self.config.cadence().after(self.flushes.borrow().usual()),
        }
    }

    async fn back_off(&self, error: &Error) {
        let delay = self.health.failed(error);
        self.complain(error).await;
        pause(delay, &self.shutdown).await;
    }

    /// Lets `status` show why ClickHouse takes nothing.
    async fn complain(&self, error: &Error) {
        if error.server != Some(Server::ClickHouse) || error.kind.is_stale() {
            return;
        }
        let member = self.member.lock().unwrap_or_else(PoisonError::into_inner).upgrade();
        let problem = error.problem.clone();
        let complaint =
            self.kafka.blocking(move |kafka| kafka.complain(member.as_ref().map(|it| &***it), &problem));
        if let Ok(Err(error)) = tokio::time::timeout(COMPLAINT_TIMEOUT, complaint).await {
            tracing::debug!("`status` cannot be told: {error}");
        }
    }

    /// Repeats a request, with backoff, for as long as ClickHouse is away or overloaded.
    async fn patiently<T, F: Future<Output = Result<T>>>(&self, request: impl Fn() -> F) -> Result<T> {
        self.repeating(|error| error.kind == ErrorKind::Unavailable, request).await
    }

    async fn repeating<T, F: Future<Output = Result<T>>>(
        &self,
        may_pass: fn(&Error) -> bool,
        request: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            match request().await {
                Err(error) if may_pass(&error) && !self.shutdown.is_cancelled() => {
                    self.back_off(&error).await;
                }
                outcome => return outcome,
            }
        }
    }
}
