//! `status`: is the copy whole, how fresh is it, and if it is stuck, on what?

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tidemark_connect::clickhouse::{Hole, ParkedRecord, ParkedState};
use tidemark_connect::kafka::{PartitionReader, Reach};
use tidemark_connect::postgres::{Gap, Load, PipelineState, Resync, Store, Survey};
use tidemark_connect::{Error, Result, unix_millis};
use tidemark_rules::Seq;
use tidemark_schemas::binding::Problem;

use crate::context::{Context, current_tables};
use crate::output::{self, or_dash};
use crate::{NO, wait};

/// How many holes and parked records are listed. The streams' counts are complete.
const MAX_LISTED: usize = 20;
/// How far back in the progress topic the oldest unserved batch is looked for.
const MANIFEST_WINDOW: i64 = 4000;
/// Changes that have waited this long, with nothing to explain it, are reported as a problem.
const STALE_AFTER_SECONDS: f64 = 30.0;

#[derive(Default, Serialize)]
struct Status {
    pipeline: String,
    /// There is nothing under `problems`.
    clean: bool,
    head: Seq,
    published: Seq,
    served: Option<Seq>,
    /// Seqs between the served watermark and the head.
    lag: Seq,
    /// The age of the oldest change that is not served.
    lag_seconds: Option<f64>,
    leader: Option<String>,
    epoch: i64,
    reconciler: bool,
    gap: Option<Gap>,
    streams: Vec<StreamStatus>,
    holes: Vec<Hole>,
    parked: Vec<ParkedRecord>,
    problems: Vec<Problem>,
    last_incident: Option<String>,
}

#[derive(Serialize)]
struct StreamStatus {
    name: String,
    table: String,
    served: Option<Seq>,
    holes: i64,
    parked: i64,
    loads: Vec<String>,
    resyncs: Vec<String>,
    verified: Option<Seq>,
    verified_seconds_ago: Option<f64>,
}

pub fn describe_load(load: &Load) -> String {
    let Load { stream, reason, scanned, .. } = load;
    match &load.error {
        Some(error) => format!("the load of stream {stream} ({reason}) has failed: {error}"),
        None => format!("stream {stream} is loading ({reason}), with {scanned} rows scanned"),
    }
}

pub fn describe_resync(resync: &Resync) -> String {
    format!("stream {} is owed a resync, because {}", resync.stream, resync.reason)
}

const RECONCILE: &str = "a running reconciler mends it, and so does `tidemark reconcile --once --repair`";

pub fn hole_problem(hole: &Hole) -> Problem {
    Problem::new(hole.to_string(), RECONCILE)
}

pub fn parked_problem(record: &ParkedRecord) -> Problem {
    Problem::new(
        format!("record {} with key {} is parked: {}", record.id(), record.shown_key(), record.reason),
        "see `tidemark parked list`, then `parked retry` or `parked drop`",
    )
}

fn gap_problem(gap: &Gap) -> Problem {
    Problem::new(
        gap.to_string(),
        "commit it, roll it back, or end it with pg_terminate_backend or ROLLBACK PREPARED",
    )
}

fn producer_problem(pipeline: &PipelineState) -> Option<Problem> {
    let absent = || {
        pipeline
            .leader
            .is_none()
            .then(|| Problem::new("no producer is running", "start `tidemark run` or `tidemark produce`"))
    };
    pipeline.problem.clone().or_else(absent)
}

/// What PostgreSQL knows that would keep `wait` from returning.
pub async fn what_holds(context: &Context) -> Result<Option<Problem>> {
    let store = context.store().await?;
    let Survey { pipeline, outbox, streams, .. } = store.survey().await?;
    let gap = store.gap(&outbox, pipeline.intent.watermark).await?;
    let unattended = !pipeline.has_reconciler && !store.resyncs().await?.is_empty();
    Ok((producer_problem(&pipeline).or(gap.as_ref().map(gap_problem)))
        .or(streams.iter().find_map(|stream| {
            stream.state.finding.as_deref().map(|finding| finding_problem(stream.binding().name(), finding))
        }))
        .or(unattended.then(|| Problem::new("no reconciler is running", RECONCILE))))
}

/// The reconciler words its findings as a cause and a mend.
fn finding_problem(stream: &str, finding: &str) -> Problem {
    let (cause, mend) = finding.split_once("; ").unwrap_or((finding, RECONCILE));
    Problem::new(format!("stream {stream}: {cause}"), mend)
}

pub async fn run(context: &Context, json: bool, check: bool) -> Result<ExitCode> {
    let store = context.store().await?;
    let survey = store.survey().await?;
    let mut status = Status { pipeline: context.config.name.clone(), ..Status::default() };
    // From the end of the pipeline to its start, so that no watermark is shown above the one before it.
    let streams = survey.streams.iter().map(|stream| StreamStatus {
        name: stream.binding().name().to_owned(),
        table: stream.binding().source.relation().to_string(),
        served: None,
        holes: 0,
        parked: 0,
        loads: Vec::new(),
        resyncs: Vec::new(),
        verified: stream.state.verified,
        verified_seconds_ago: stream.state.verified_seconds_ago,
    });
    status.streams = streams.collect();
    let clickhouse = status.read_clickhouse(context, &survey).await;
    let kafka = status.read_kafka(context, &survey).await;
    status.read_postgres(context, &store, &survey).await?;
    status.problems.extend([clickhouse, kafka].into_iter().filter_map(|read| Some(read.err()?.problem)));
    if status.problems.is_empty() && status.lag_seconds.is_some_and(|lag| lag > STALE_AFTER_SECONDS) {
        let stage = if status.served < Some(status.published) { "sink" } else { "producer" };
        status.problems.push(Problem::new(
            format!("the {stage} is far behind"),
            "check that it is running, and read its log",
        ));
    }
    status.clean = status.problems.is_empty();
    if json {
        output::json(&status);
    } else {
        status.print();
    }
    Ok(ExitCode::from(if check && !status.clean { NO } else { 0 }))
}

impl Status {
    async fn read_clickhouse(&mut self, context: &Context, survey: &Survey) -> Result<()> {
        let clickhouse = context.clickhouse()?;
        let tables = current_tables(&clickhouse, survey).await?;
        if tables.len() < survey.streams.len() {
            return Err(Error::refused(
                "ClickHouse lacks a stream's table",
                "start a sink, or run `tidemark replay --from earliest`",
            ));
        }
        let books = clickhouse.books().await?;
        self.served = wait::served(&books, survey);
        for (status, stream) in self.streams.iter_mut().zip(&survey.streams) {
            status.served = books.served(&stream.binding().schema);
            for table in tables.iter().filter(|table| table.stream() == status.name) {
                (status.holes, status.parked) = (books.open_holes(table), books.parked_waiting(table));
                self.problems.extend(table.check_intact().err().map(|error| error.problem));
            }
        }
        self.holes = clickhouse.open_holes(&tables).await?.into_iter().take(MAX_LISTED).collect();
        self.parked = clickhouse
            .parked(&tables, ParkedState::Waiting, None)
            .await?
            .into_iter()
            .take(MAX_LISTED)
            .collect();
        self.problems
            .extend(self.holes.iter().map(hole_problem).chain(self.parked.iter().map(parked_problem)));
        Ok(())
    }

    async fn read_kafka(&mut self, context: &Context, survey: &Survey) -> Result<()> {
        self.published = survey.pipeline.published;
        let (kafka, served) = (context.kafka()?, self.served.unwrap_or(0));
        let topics = kafka.topics(self.streams.iter().map(|stream| stream.name.as_str()));
        let read = kafka.blocking(move |kafka| {
            kafka.require(&topics)?;
            let (mut published, mut oldest_unserved) = (None, None);
            PartitionReader::new(kafka)?.recent_manifests(
                MANIFEST_WINDOW,
                Reach::Decided,
                |_, manifest| {
                    published = Some(manifest.watermark);
                    oldest_unserved =
                        oldest_unserved.or((manifest.watermark > served).then_some(manifest.queued_at));
                },
            )?;
            Ok((published, oldest_unserved))
        });
        let (published, oldest_unserved) = read.await?;
        self.published = published.unwrap_or(self.published);
        self.lag_seconds = oldest_unserved
            .map(|queued_at| (unix_millis(SystemTime::now()) - queued_at).max(0) as f64 / 1000.0);
        Ok(())
    }

    async fn read_postgres(&mut self, context: &Context, store: &Store, survey: &Survey) -> Result<()> {
        let (pipeline, outbox) = (store.pipeline().await?, &survey.outbox);
        self.head = store.head(outbox).await?;
        self.lag = (self.head - self.served.unwrap_or(0)).max(0);
        if self.lag_seconds.is_none() {
            self.lag_seconds =
                store.first_above(outbox, self.published).await?.map_or(Some(0.0), |(_, age)| age);
        }
        self.gap = store.gap(outbox, pipeline.intent.watermark).await?;
        let unsound = store.guard(outbox, self.head).await.err().map(|error| error.problem);
        self.problems.extend(
            unsound
                .or_else(|| producer_problem(&pipeline))
                .into_iter()
                .chain(self.gap.as_ref().map(gap_problem)),
        );
        if self.published > pipeline.intent.watermark {
            let cause = format!(
                "PostgreSQL has gone back in time: it remembers seq {}, and seq {} was published",
                pipeline.intent.watermark, self.published
            );
            self.problems
                .push(Problem::new(cause, "a running producer and reconciler bring the copy back in line"));
        }
        self.problems.extend(context.unapplied_edit(survey));

        let (loads, resyncs) = (store.loads().await?, store.resyncs().await?);
        for (status, stream) in self.streams.iter_mut().zip(&survey.streams) {
            let name = &status.name;
            let warnings = stream.current().warnings().into_iter().map(|warning| warning.problem);
            for problem in stream.blocked().cloned().into_iter().chain(warnings) {
                self.problems.retain(|known| *known != problem);
                self.problems.push(Problem::new(format!("stream {name}: {}", problem.cause), problem.mend));
            }
            self.problems
                .extend(stream.state.finding.as_deref().map(|finding| finding_problem(name, finding)));
            for load in loads.iter().filter(|load| load.stream == *name) {
                status.loads.push(describe_load(load));
                let mend = if load.error.is_some() {
                    "mend the cause, or replace it with another `tidemark backfill`"
                } else {
                    "`tidemark wait` returns when it is done"
                };
                self.problems.push(Problem::new(describe_load(load), mend));
            }
            status.resyncs =
                resyncs.iter().filter(|resync| resync.stream == *name).map(describe_resync).collect();
            if stream
                .change
                .as_ref()
                .is_ok_and(|change| change.as_ref().is_some_and(|change| !change.owed.is_empty()))
            {
                status.resyncs.push(format!(
                    "stream {name} is owed a resync, because its table changed without firing a trigger"
                ));
            }
            self.problems.extend(status.resyncs.iter().map(|resync| Problem::new(resync, RECONCILE)));
        }
        (self.leader, self.epoch, self.reconciler) =
            (pipeline.leader, pipeline.epoch, pipeline.has_reconciler);
        self.last_incident = pipeline.incident;
        Ok(())
    }

    fn print(&self) {
        let age = |seconds: f64| humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
        output::line(format_args!(
            "pipeline    {}: {}",
            self.pipeline,
            if self.clean { "clean" } else { "NOT CLEAN" }
        ));
        output::line(format_args!(
            "watermarks  head {}, published {}, served {}",
            self.head,
            self.published,
            or_dash(self.served)
        ));
        output::line(format_args!(
            "lag         {} seqs, {} s",
            self.lag,
            or_dash(self.lag_seconds.map(|lag| format!("{lag:.1}")))
        ));
        output::line(format_args!(
            "producer    {} (epoch {})",
            self.leader.as_deref().unwrap_or("none"),
            self.epoch
        ));
        output::line(format_args!("reconciler  {}", if self.reconciler { "running" } else { "none" }));
        if let Some(incident) = &self.last_incident {
            output::line(format_args!("incident    {incident}"));
        }
        output::line("");
        let row = |stream: &StreamStatus| {
            let verified = stream
                .verified
                .zip(stream.verified_seconds_ago)
                .map(|(seq, ago)| format!("{seq}, {} ago", age(ago)));
            [
                stream.name.clone(),
                stream.table.clone(),
                or_dash(stream.served),
                stream.holes.to_string(),
                stream.parked.to_string(),
                or_dash(verified),
            ]
        };
        output::table(
            ["STREAM", "TABLE", "SERVED", "HOLES", "PARKED", "VERIFIED"],
            self.streams.iter().map(row),
        );
        for problem in &self.problems {
            output::line(format_args!("\n! {}\n  mend: {}", problem.cause, problem.mend));
        }
    }
}
