//! `status`: is the copy whole, how fresh is it, and if it is stuck, on what?

mod screen;
mod text;
mod watch;

use std::process::ExitCode;
use std::time::SystemTime;

use serde::Serialize;
use tidemark_connect::clickhouse::{Hole, ParkedRecord, ParkedState};
use tidemark_connect::kafka::{PartitionReader, Reach};
use tidemark_connect::postgres::{Gap, Load, PipelineState, Resync, Store, Survey};
use tidemark_connect::{Error, Result, unix_millis};
use tidemark_rules::Seq;
use tidemark_schemas::binding::Problem;

use crate::arguments::Status as Options;
use crate::context::{Context, current_tables};
use crate::{NO, output, wait};

/// How many holes and parked records are listed. The streams' counts are complete.
const MAX_LISTED: usize = 20;
/// Writers that overlap open gaps all the time. One that is younger than this is not what the pipeline is stuck on.
const BRIEF_GAP_SECONDS: f64 = 1.0;
/// Changes that have waited this long, with nothing to explain it, are reported as a problem.
const STALE_AFTER_SECONDS: f64 = 30.0;

#[derive(Default, Serialize)]
struct Status {
    pipeline: String,
    /// There is nothing under `problems`.
    clean: bool,
    /// Nothing is known to be missing up to the served watermark. `None` if ClickHouse could not be read.
    whole: Option<bool>,
    /// The kinds of problem that keep it from being whole.
    lacks: Vec<&'static str>,
    stuck_on: Option<Problem>,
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

const MEND_LOAD: &str = "mend the cause, or replace it with another `tidemark backfill`";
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
    let failed = store.loads().await?.into_iter().find(|load| load.error.is_some());
    Ok((producer_problem(&pipeline).or(gap.as_ref().map(gap_problem)))
        .or(failed.map(|load| Problem::new(describe_load(&load), MEND_LOAD)))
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

pub async fn run(context: &Context, options: &Options) -> Result<ExitCode> {
    if options.watch {
        return watch::run(context, options).await.map(|()| ExitCode::SUCCESS);
    }
    let status = Status::read(context).await?;
    if options.json {
        output::json(&status);
    } else {
        text::report(&status).into_iter().for_each(|line| output::line(line.text));
    }
    Ok(ExitCode::from(if options.check && !status.clean { NO } else { 0 }))
}

impl Status {
    /// Fails only without PostgreSQL. Either other server being away is one of the problems.
    async fn read(context: &Context) -> Result<Self> {
        let store = context.store().await?;
        let survey = store.survey().await?;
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
        let mut status =
            Self { pipeline: context.config.name.clone(), streams: streams.collect(), ..Self::default() };
        // From the end of the pipeline to its start, so that no watermark is shown above the one before it.
        let clickhouse = status.read_clickhouse(context, &survey).await;
        let kafka = status.read_kafka(context, &survey).await;
        status.read_postgres(context, &store, &survey).await?;
        status.whole = if status.lacks.is_empty() { clickhouse.is_ok().then_some(true) } else { Some(false) };
        // Without ClickHouse nothing says what is served, and without Kafka nothing dates what is not.
        if clickhouse.is_err() || (kafka.is_err() && status.served < Some(status.published)) {
            status.lag_seconds = None;
        }
        for error in [clickhouse, kafka].into_iter().filter_map(Result::err) {
            status.note_obstacle(error.problem);
        }
        if status.stuck_on.is_none() && status.lag_seconds.is_some_and(|lag| lag > STALE_AFTER_SECONDS) {
            let stage = if status.served < Some(status.published) { "sink" } else { "producer" };
            status.note_obstacle(Problem::new(
                format!("the {stage} is far behind"),
                "check that it is running, and read its log",
            ));
        }
        status.clean = status.problems.is_empty();
        Ok(status)
    }

    /// A problem that keeps changes from flowing. The first one is what the pipeline is stuck on.
    fn note_obstacle(&mut self, problem: Problem) {
        self.stuck_on.get_or_insert_with(|| problem.clone());
        self.problems.push(problem);
    }

    /// A problem that leaves the copy short of PostgreSQL, however little it lags.
    fn note_lack(&mut self, lack: &'static str, problem: Problem) {
        if !self.lacks.contains(&lack) {
            self.lacks.push(lack);
        }
        self.problems.push(problem);
    }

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
            }
        }
        for damage in tables.iter().filter_map(|table| table.check_intact().err()) {
            self.note_lack("a damaged table", damage.problem);
        }
        self.holes = clickhouse.open_holes(&tables).await?.into_iter().take(MAX_LISTED).collect();
        self.parked = clickhouse
            .parked(&tables, ParkedState::Waiting, None)
            .await?
            .into_iter()
            .take(MAX_LISTED)
            .collect();
        let holes = self.holes.iter().map(|hole| ("holes", hole_problem(hole)));
        let parked = self.parked.iter().map(|record| ("parked records", parked_problem(record)));
        for (lack, problem) in holes.chain(parked).collect::<Vec<_>>() {
            self.note_lack(lack, problem);
        }
        Ok(())
    }

    async fn read_kafka(&mut self, context: &Context, survey: &Survey) -> Result<()> {
        self.published = survey.pipeline.published;
        let (kafka, served) = (context.kafka()?, self.served.unwrap_or(0));
        let topics = kafka.topics(self.streams.iter().map(|stream| stream.name.as_str()));
        let read = kafka.blocking(move |kafka| {
            kafka.require(&topics)?;
            let reader = PartitionReader::new(kafka)?;
            let published = reader.last_manifest(Reach::Decided)?.map(|manifest| manifest.watermark);
            let unserved = if published > Some(served) { reader.first_manifest_above(served)? } else { None };
            Ok((published, unserved.map(|manifest| manifest.queued_at)))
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
        if let Some(problem) = unsound.or_else(|| producer_problem(&pipeline)) {
            self.note_obstacle(problem);
        }
        // An old gap with only young transactions in it waits for the producer, and not for them.
        let is_brief = |age: Option<f64>| age.is_some_and(|age| age < BRIEF_GAP_SECONDS);
        match self.gap.clone() {
            Some(gap)
                if is_brief(gap.age_seconds) || gap.blockers.iter().all(|it| is_brief(it.age_seconds)) =>
            {
                self.problems.push(gap_problem(&gap))
            }
            Some(gap) => self.note_obstacle(gap_problem(&gap)),
            None => {}
        }
        if self.published > pipeline.intent.watermark {
            let cause = format!(
                "PostgreSQL has gone back in time: it remembers seq {}, and seq {} was published",
                pipeline.intent.watermark, self.published
            );
            self.note_lack(
                "lost history",
                Problem::new(cause, "a running producer and reconciler bring the copy back in line"),
            );
        }
        self.problems.extend(context.unapplied_edit(survey));

        let (loads, resyncs) = (store.loads().await?, store.resyncs().await?);
        for (place, stream) in survey.streams.iter().enumerate() {
            let name = stream.binding().name();
            let warnings = stream.current().warnings().into_iter().map(|warning| warning.problem);
            for problem in stream.blocked().cloned().into_iter().chain(warnings) {
                self.problems.retain(|known| *known != problem);
                self.problems.push(Problem::new(format!("stream {name}: {}", problem.cause), problem.mend));
            }
            if let Some(finding) = &stream.state.finding {
                self.note_lack("rows that differ", finding_problem(name, finding));
            }
            for load in loads.iter().filter(|load| load.stream == name) {
                self.streams[place].loads.push(describe_load(load));
                let (lack, mend) = if load.error.is_some() {
                    ("a failed load", MEND_LOAD)
                } else {
                    ("a load under way", "`tidemark wait` returns when it is done")
                };
                self.note_lack(lack, Problem::new(describe_load(load), mend));
            }
            let mut owed: Vec<_> =
                resyncs.iter().filter(|resync| resync.stream == name).map(describe_resync).collect();
            if stream
                .change
                .as_ref()
                .is_ok_and(|change| change.as_ref().is_some_and(|change| !change.owed.is_empty()))
            {
                owed.push(format!(
                    "stream {name} is owed a resync, because its table changed without firing a trigger"
                ));
            }
            owed.iter()
                .for_each(|resync| self.note_lack("a resync that is owed", Problem::new(resync, RECONCILE)));
            self.streams[place].resyncs = owed;
        }
        (self.leader, self.epoch, self.reconciler) =
            (pipeline.leader, pipeline.epoch, pipeline.has_reconciler);
        self.last_incident = pipeline.incident;
        Ok(())
    }
}
