//! Compares PostgreSQL with its copy, and repairs what differs by queuing its keys.
//!
//! A pass has two halves. The *walk* compares chunks of both sides with no regard for timing, and yields
//! suspects. *Confirmation* reads each suspect again inside a window of the served watermark, which is what
//! tells damage from a change that is still on its way.

pub mod archive;
mod checkpoint;
mod confirm;
mod holes;
mod pass;
mod patience;
pub mod reclaim;
mod report;
mod round;
mod schedule;
mod service;
mod subject;
mod walk;

use std::time::{Duration, Instant};

use tidemark_connect::Result;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::config::Config;
use tidemark_connect::kafka::KafkaEndpoint;
use tidemark_connect::postgres::PostgresEndpoint;
use tidemark_control::Store;

use crate::patience::Patience;
pub use crate::report::{Depth, Outcome, Report, StreamReport};
use crate::round::Round;

/// How often a pass starts again because the tables changed under it.
const MAX_RESTARTS: usize = 10;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub depth: Depth,
    pub repair: bool,
    /// Releases the brake.
    pub allow_deletes: bool,
    /// Carries on from where an interrupted pass stopped.
    pub resume: bool,
    pub rows_per_second: Option<usize>,
    /// Names the checkpoint, so that a command and the service do not take up each other's.
    pub runner: &'static str,
}

/// Is told a stream's name, the rows compared so far, and an estimate of their total.
pub type Progress<'a> = &'a (dyn Fn(&str, u64, u64) + Sync);

pub struct Reconciler {
    config: Config,
    postgres: PostgresEndpoint,
    clickhouse: ClickHouse,
    /// Only read, for the events of a hole that it still holds, and for which tombstones may go.
    kafka: Option<KafkaEndpoint>,
    patience: Patience,
}

impl Reconciler {
    pub fn new(config: &Config) -> Result<Self> {
        let postgres = PostgresEndpoint::from_environment()?;
        Ok(Self {
            config: config.clone(),
            postgres,
            patience: Patience::new(config.reconciler.patience),
            kafka: KafkaEndpoint::if_configured(config)?,
            clickhouse: ClickHouse::from_environment(&config.names())?,
        })
    }

    async fn connect(&self) -> Result<Store> {
        Store::connect_to_primary(&self.postgres, &self.clickhouse.names).await
    }

    /// One pass over a stream, or over each.
    pub async fn once(
        &self,
        stream: Option<&str>,
        options: Options,
        progress: Progress<'_>,
    ) -> Result<Report> {
        let round = Round::open(self, None).await?;
        let streams: Vec<_> =
            round.survey.select(stream)?.iter().map(|it| it.binding().name().to_owned()).collect();
        let streams: Vec<_> = streams.iter().map(String::as_str).collect();
        Ok(Report::new(self.passes(Some(round), &streams, options, progress).await))
    }

    /// A report for each stream, in order. The short passes share `round`, if there is one.
    async fn passes(
        &self,
        round: Option<Round<'_>>,
        streams: &[&str],
        options: Options,
        progress: Progress<'_>,
    ) -> Vec<StreamReport> {
        let mut shared = Vec::new();
        if let Some(round) = round {
            // Whatever failed is met again below, and reported for each stream that it concerns.
            shared = Box::pin(round.short_passes(streams, options, progress)).await.unwrap_or_default();
        }
        let mut reports = Vec::new();
        for stream in streams {
            reports.push(match shared.extract_if(.., |report| report.stream == *stream).next() {
                Some(report) if !report.is_worth_repeating() => report,
                attempt => Box::pin(self.pass(stream, options, progress)).await.after(attempt),
            });
        }
        reports
    }

    /// A failure is part of the report, beside whatever was found before it.
    async fn pass(&self, stream: &str, mut options: Options, progress: Progress<'_>) -> StreamReport {
        let (began, mut restarts, mut attempt) = (Instant::now(), 0, None);
        loop {
            let mut report = StreamReport::new(stream, options.depth);
            let outcome =
                async { Round::open(self, Some(stream)).await?.pass(options, &mut report, progress).await };
            let outcome = outcome.await;
            report.end(outcome, began.elapsed());
            let report = report.after(attempt.take());
            if !report.is_worth_repeating() || restarts == MAX_RESTARTS {
                return report;
            }
            tracing::debug!(stream, error = report.error, "the pass starts again");
            (options.resume, restarts, attempt) = (true, restarts + 1, Some(report));
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}
