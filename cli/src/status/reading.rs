//! One reading: the verdict, and around it the watermarks, the lag and what holds them. Its fields are `status --json`.

use std::collections::BTreeSet;
use std::time::SystemTime;

use serde::Serialize;
use tidemark_connect::clickhouse::{Hole, ParkedRecord};
use tidemark_connect::kafka::{PartitionReader, Reach};
use tidemark_connect::{Result, unix_millis};
use tidemark_control::assess::{
    Assessment, Assessor, Finding, StreamAssessment, gap_problem, producer_problem,
};
use tidemark_control::capture::OutboxSize;
use tidemark_control::{Context, Gap, Store, Survey, Surveyed};
use tidemark_rules::Seq;
use tidemark_rules::snapshot::Order;
use tidemark_rules::suspension::Cause;
use tidemark_rules::verdict::{Reason, STALE_AFTER, State};
use tidemark_schemas::binding::Problem;

/// Writers that overlap open gaps all the time. One that is younger than this is not what the pipeline is stuck on.
const BRIEF_GAP_SECONDS: f64 = 1.0;

#[derive(Serialize)]
pub struct Status {
    pub pipeline: String,
    /// There is nothing under `problems`.
    pub clean: bool,
    pub verdict: State,
    /// The verdict is `whole`. `None` if all that is against it is that ClickHouse could not be read.
    pub whole: Option<bool>,
    pub reasons: Vec<Finding>,
    /// The reasons in a few words each.
    pub lacks: Vec<&'static str>,
    pub stuck_on: Option<Problem>,
    pub head: Seq,
    pub published: Seq,
    pub served: Option<Seq>,
    pub order: Order,
    /// Every seq up to this is served, or can never commit.
    pub settled: Option<Seq>,
    /// The newest served watermark at which the copy equals one snapshot of PostgreSQL.
    pub consistent: Option<Seq>,
    #[serde(skip)]
    reached: Option<Seq>,
    /// Seqs between the served watermark and the head.
    pub lag: Seq,
    /// The age of the oldest change that is not served.
    pub lag_seconds: Option<f64>,
    pub outbox: OutboxSize,
    pub leader: Option<String>,
    pub epoch: i64,
    pub reconciler: bool,
    pub gap: Option<Gap>,
    pub streams: Vec<StreamStatus>,
    pub holes: Vec<Hole>,
    pub parked: Vec<ParkedRecord>,
    pub problems: Vec<Problem>,
    pub last_incident: Option<String>,
}

#[derive(Serialize)]
pub struct StreamStatus {
    pub name: String,
    pub table: String,
    pub verdict: State,
    pub reasons: BTreeSet<Reason>,
    pub suspension: Option<Suspension>,
    pub served: Option<Seq>,
    pub holes: u64,
    pub parked: u64,
    pub loads: Vec<String>,
    pub resyncs: Vec<String>,
    pub verified: Option<Seq>,
    pub verified_seconds_ago: Option<f64>,
}

#[derive(Serialize)]
pub struct Suspension {
    pub cause: Cause,
    pub blocker: Option<String>,
    pub since: String,
    pub problem: Problem,
}

fn in_words(reason: Reason) -> Option<&'static str> {
    Some(match reason {
        Reason::Unobserved => return None,
        Reason::NotFed => "a stream that is not fed",
        Reason::Blocked => "a change that cannot be followed",
        Reason::Paused => "a paused stream",
        Reason::Locked => "a locked table",
        Reason::Rebuild => "a rebuild",
        Reason::Uncaptured => "changes that are not captured",
        Reason::Unqueued => "changes that were not queued",
        Reason::LostHistory => "lost history",
        Reason::LostChanges => "changes that an archive lacks",
        Reason::Braked | Reason::Differences => "rows that differ",
        Reason::FailedLoad => "a failed load",
        Reason::DamagedTable => "a damaged table",
        Reason::Stalled => "a failing stage",
        Reason::Hole => "holes",
        Reason::Parked => "parked records",
        Reason::SchemaChange => "a schema change",
        Reason::Load => "a load under way",
        Reason::Resync => "a pending resync",
        Reason::Lag => "lag",
    })
}

impl StreamStatus {
    fn new(surveyed: &Surveyed, stream: &StreamAssessment, findings: &[Finding]) -> Self {
        let causes = |reasons: &[Reason]| {
            let is_one =
                |it: &&Finding| it.stream.as_ref() == Some(&stream.name) && reasons.contains(&it.reason);
            findings.iter().filter(is_one).map(|finding| finding.problem.cause.clone()).collect()
        };
        let copy = stream.observation.copy.unwrap_or_default();
        Self {
            name: stream.name.clone(),
            table: surveyed.binding().source.relation().to_string(),
            verdict: stream.verdict.state(),
            reasons: stream.verdict.reasons.clone(),
            suspension: stream.suspension.as_ref().map(|trouble| Suspension {
                cause: trouble.cause,
                blocker: trouble.blocker.clone(),
                since: trouble.began(),
                problem: trouble.in_words(&stream.name),
            }),
            served: stream.viewed,
            holes: copy.holes,
            parked: copy.parked,
            loads: causes(&[Reason::Load, Reason::FailedLoad]),
            resyncs: causes(&[Reason::Resync]),
            verified: surveyed.state.verified,
            verified_seconds_ago: surveyed.state.verified_seconds_ago,
        }
    }
}

impl Status {
    /// Fails only without PostgreSQL. Either other server being away is one of the problems.
    pub async fn read(context: &Context) -> Result<Self> {
        let mut assessor = Assessor::new(context).await?;
        let seen = Box::pin(assessor.assess_settled()).await?;
        let (store, survey, has_copy) = (assessor.store(), assessor.survey(), seen.failure.is_none());
        let mut status = Self::new(context, survey, seen);
        // From the end of the pipeline to its start, so that no watermark is shown above the one before it.
        let kafka = status.read_kafka(context, survey).await;
        status.read_postgres(store, survey).await?;
        // Without ClickHouse nothing says what is served, and without Kafka nothing dates what is not.
        if !has_copy || (kafka.is_err() && status.reached < Some(status.published)) {
            status.lag_seconds = None;
        }
        let is_obstacle = |finding: &&Finding| matches!(finding.reason, Reason::Unobserved | Reason::Stalled);
        let obstacles = status.reasons.iter().filter(is_obstacle).map(|finding| finding.problem.clone());
        for problem in obstacles.chain(kafka.err().map(|error| error.problem)).collect::<Vec<_>>() {
            status.note_obstacle(problem);
        }
        let suspension = status.streams.iter().find_map(|stream| stream.suspension.as_ref());
        status.stuck_on = status.stuck_on.take().or(suspension.map(|suspension| suspension.problem.clone()));
        if status.stuck_on.is_none() && status.lag_seconds.is_some_and(|lag| lag > STALE_AFTER.as_secs_f64())
        {
            let stage = if status.reached < Some(status.published) { "sink" } else { "producer" };
            let mend = "check that it is running, and read its log";
            status.note_obstacle(Problem::new(format!("the {stage} is far behind"), mend));
        }
        let refusals: Vec<_> =
            store.refusals().await?.into_values().filter(|it| !status.problems.contains(it)).collect();
        status.problems.extend(refusals);
        status.problems.extend(context.unapplied_edit(survey));
        status.problems.extend(store.unreadable_own_sequence().await?);
        status.problems.extend(store.abandoned_capture(survey).await?);
        for binding in survey.streams.iter().map(Surveyed::current) {
            let harmless = binding.warnings().into_iter().filter(|warning| !warning.loses_changes);
            let named = |Problem { cause, mend, .. }| {
                Problem::new(format!("stream {}: {cause}", binding.name()), mend)
            };
            status.problems.extend(harmless.map(|warning| named(warning.problem)));
        }
        status.clean = status.problems.is_empty();
        Ok(status)
    }

    fn new(context: &Context, survey: &Survey, seen: Assessment) -> Self {
        let Assessment {
            verdict,
            findings,
            streams,
            source,
            served,
            settled,
            consistent,
            reached,
            holes,
            parked,
            ..
        } = seen;
        let mut lacks: Vec<_> = verdict.reasons.iter().copied().filter_map(in_words).collect();
        lacks.dedup();
        // Changes that are on their way are a problem only once they are overdue, and a stage's error is an obstacle.
        let problems = findings.iter().filter(|finding| {
            !matches!(finding.reason, Reason::Lag | Reason::SchemaChange | Reason::Stalled)
        });
        let streams = survey.streams.iter().zip(&streams);
        let pipeline = source.pipeline;
        Self {
            pipeline: context.config.name.clone(),
            clean: false,
            verdict: verdict.state(),
            whole: (verdict.reasons.is_empty() || !lacks.is_empty()).then_some(lacks.is_empty()),
            lacks,
            stuck_on: None,
            head: source.head,
            published: pipeline.published,
            served,
            order: pipeline.order,
            settled,
            consistent,
            reached,
            lag: 0,
            lag_seconds: None,
            outbox: OutboxSize::default(),
            leader: pipeline.leader,
            epoch: pipeline.epoch,
            reconciler: pipeline.has_reconciler,
            gap: None,
            streams: streams
                .map(|(surveyed, stream)| StreamStatus::new(surveyed, stream, &findings))
                .collect(),
            holes,
            parked,
            problems: problems.map(|finding| finding.problem.clone()).collect(),
            reasons: findings,
            last_incident: pipeline.incident,
        }
    }

    /// A problem that keeps changes from flowing. The first one is what the pipeline is stuck on.
    fn note_obstacle(&mut self, problem: Problem) {
        self.stuck_on.get_or_insert_with(|| problem.clone());
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    async fn read_kafka(&mut self, context: &Context, survey: &Survey) -> Result<()> {
        let (kafka, served) = (context.kafka()?, self.reached.unwrap_or(0));
        let topics = kafka.topics(survey.schemas());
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

    async fn read_postgres(&mut self, store: &Store, survey: &Survey) -> Result<()> {
        let (pipeline, outbox) = (store.pipeline().await?, &survey.outbox);
        (self.head, self.outbox) = (store.head(outbox).await?, store.outbox_size(outbox).await?);
        self.lag = (self.head - self.reached.unwrap_or(0)).max(0);
        if self.lag_seconds.is_none() {
            self.lag_seconds =
                store.first_above(outbox, self.published).await?.map_or(Some(0.0), |(_, age)| age);
        }
        self.gap = store.holding_gap(outbox, &pipeline).await?;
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
        if self.published > pipeline.intent.watermark
            && self.reasons.iter().all(|it| it.reason != Reason::LostHistory)
        {
            let cause = format!(
                "PostgreSQL has gone back in time: it remembers seq {}, and seq {} was published",
                pipeline.intent.watermark, self.published
            );
            self.problems
                .push(Problem::new(cause, "a running producer and reconciler bring the copy back in line"));
        }
        Ok(())
    }
}
