//! One observation of the servers, which [`tidemark_rules::verdict`] turns into the verdict.

mod copy;
mod findings;
mod neighbours;
mod source;

use std::time::{Duration, Instant};

use tidemark_connect::clickhouse::{Books, ClickHouse, Hole, ParkedRecord};
use tidemark_connect::config::Config;
use tidemark_connect::kafka::{Kafka, KafkaEndpoint};
use tidemark_connect::suspension::Trouble;
use tidemark_connect::{Error, Result};
use tidemark_rules::Seq;
use tidemark_rules::backoff::Backoff;
use tidemark_rules::verdict::{Observation, Reason, State, Verdict, judge};
use tidemark_schemas::binding::Problem;
use tidemark_schemas::stream::StreamSchema;

pub use self::copy::until_reached;
use self::copy::{CopyView, lowest};
pub use self::findings::{Finding, gap_problem, hole_problem, parked_problem, producer_problem};
pub use self::source::{SourceObserver, SourceView};
use crate::context::Context;
use crate::matching::Uncaptured;
use crate::pipeline::PipelineState;
use crate::store::Store;
use crate::survey::{Survey, Surveyed};

/// The longest that `status` and `check` give changes that are on their way.
const MAX_GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct StreamAssessment {
    pub name: String,
    pub observation: Observation,
    pub verdict: Verdict,
    /// The served watermark of the generation that its view reads.
    pub viewed: Option<Seq>,
    /// Why the producer or a sink has suspended it.
    pub suspension: Option<Trouble>,
    /// Whether PostgreSQL says anything against it.
    pub is_troubled: bool,
}

pub struct Assessment {
    pub verdict: Verdict,
    /// For each reason of each stream, what it is and the way on. The most pressing come first.
    pub findings: Vec<Finding>,
    /// In the survey's order.
    pub streams: Vec<StreamAssessment>,
    pub source: SourceView,
    /// The lowest of the streams' served watermarks.
    pub served: Option<Seq>,
    /// The same of their settled seqs, and of their consistent watermarks.
    pub settled: Option<Seq>,
    pub consistent: Option<Seq>,
    /// Where their lag is counted from. A stream that is new, or has a new schema, is not behind by all that went before.
    pub reached: Option<Seq>,
    /// The first few.
    pub holes: Vec<Hole>,
    pub parked: Vec<ParkedRecord>,
    /// Why ClickHouse could not be read.
    pub failure: Option<Error>,
}

impl Assessment {
    pub fn pipeline(&self) -> &PipelineState {
        &self.source.pipeline
    }

    /// Whether a running producer and sink may end all of its reasons in a moment.
    pub fn is_in_passing(&self) -> bool {
        let is_brief =
            |reason: &Reason| matches!(reason, Reason::Lag | Reason::SchemaChange | Reason::DamagedTable);
        self.pipeline().leader.is_some()
            && !self.verdict.reasons.is_empty()
            && self.verdict.reasons.iter().all(is_brief)
    }
}

/// Asks about all that had committed when it first looked.
pub struct Assessor {
    observer: SourceObserver,
    clickhouse: Result<ClickHouse>,
    config: Config,
    pub head: Option<Seq>,
    /// The streams that are asked about. Empty means all.
    only: Vec<String>,
}

impl Assessor {
    pub async fn new(context: &Context) -> Result<Self> {
        let store = context.store().await?;
        let survey = store.survey().await?;
        let (observer, config) = (SourceObserver::new(store, survey), context.config.clone());
        Ok(Self { observer, clickhouse: context.clickhouse(), config, head: None, only: Vec::new() })
    }

    /// Leaves the other streams out of every assessment.
    pub fn only(self, streams: &[String]) -> Result<Self> {
        streams.iter().try_for_each(|name| self.survey().stream(name).map(drop))?;
        Ok(Self { only: streams.to_vec(), ..self })
    }

    pub fn concerns(&self, stream: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|name| name == stream)
    }

    fn schemas(&self) -> Vec<&StreamSchema> {
        self.survey().schemas().into_iter().filter(|schema| self.concerns(&schema.stream)).collect()
    }

    /// What PostgreSQL says against each stream that is asked about. `source` must be the last observation.
    fn said<'a>(&'a self, source: &'a SourceView) -> impl Iterator<Item = (&'a Surveyed, &'a Vec<Finding>)> {
        self.survey()
            .streams
            .iter()
            .zip(&source.streams)
            .filter(|(stream, _)| self.concerns(stream.binding().name()))
    }

    pub fn store(&self) -> &Store {
        &self.observer.store
    }

    pub fn survey(&self) -> &Survey {
        &self.observer.survey
    }

    /// Fails only without PostgreSQL, or over a copy that is another database's. `sink_problem` is what
    /// [`Self::sink_problem`] last gave.
    pub async fn assess(&mut self, sink_problem: Option<&Problem>) -> Result<Assessment> {
        let mut source = self.observer.observe(self.head).await?;
        self.head = Some(source.committed);
        let (store, survey) = (self.store(), self.survey());
        self.only.iter().try_for_each(|name| survey.stream(name).map(drop))?;
        let copy = match &self.clickhouse {
            Ok(clickhouse) => CopyView::read(clickhouse, survey).await,
            Err(error) => Err(error.clone()),
        };
        if let Some(owner) = copy.as_ref().ok().and_then(|copy| copy.owner.as_ref()) {
            store.check_owns_tables(&source.pipeline, Some(owner)).await?;
        }
        let (ledger, schemas) = (copy.as_ref().ok().map(|copy| &copy.ledger), self.schemas());
        let [served, covered, settled, consistent] =
            [Books::served, Books::covered, Books::settled, Books::consistent]
                .map(|measure| lowest(ledger?, &schemas, measure));
        let reached = match covered >= Some(source.head) {
            true => served,
            false => schemas.iter().filter_map(|schema| ledger?.reached(&schema.stream)).min(),
        };
        self.observer.look_again(&mut source, served).await?;

        let failing = source.pipeline.problem.as_ref().or(sink_problem);
        let (mut streams, mut findings) = (Vec::new(), Vec::new());
        for (stream, said) in self.said(&source) {
            let observation = Observation {
                source: source.of(said),
                copy: copy.as_ref().ok().map(|copy| copy.of(stream.binding())),
                intent: source.pipeline.intent.watermark,
                has_failing_stage: failing.is_some(),
            };
            let (name, verdict) = (stream.binding().name().to_owned(), judge(&observation));
            findings.extend(said.iter().cloned());
            let unexplained = verdict.reasons.difference(&observation.source.reasons);
            findings.extend(unexplained.flat_map(|reason| {
                findings::of_copy(*reason, &stream.binding().schema, &copy, &observation, covered, failing)
            }));
            let of_sink = copy.as_ref().ok().and_then(|copy| copy.suspensions.get(&name));
            let suspension = source.suspensions.trouble(&name).or(of_sink).cloned();
            streams.push(StreamAssessment {
                name,
                observation,
                verdict,
                viewed: copy.as_ref().ok().and_then(|copy| copy.viewed(&stream.binding().schema)),
                suspension,
                is_troubled: !said.is_empty(),
            });
        }
        let mut verdict: Verdict = streams.iter().map(|stream| &stream.verdict).collect();
        for Uncaptured { stream, problem } in source.uncaptured.iter().filter(|_| self.only.is_empty()) {
            verdict.reasons.insert(Reason::Uncaptured);
            findings.push(Finding::new(Reason::Uncaptured, stream, problem.clone()));
        }
        findings.sort_by_key(|finding| finding.reason);
        findings.dedup();
        let (holes, parked, failure) = match copy {
            Ok(copy) => (copy.holes, copy.parked, None),
            Err(error) => (Vec::new(), Vec::new(), Some(error)),
        };
        Ok(Assessment {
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
            failure,
        })
    }

    /// The assessment once ordinary lag has had time to pass. A copy that still lags is asked why.
    pub async fn assess_settled(&mut self) -> Result<Assessment> {
        let flushes = self.config.producer.cadence().longest + self.config.sink.cadence().longest;
        let deadline = Instant::now() + (flushes + Duration::from_secs(1)).min(MAX_GRACE);
        let mut assessment = self.assess(None).await?;
        while assessment.is_in_passing() && Instant::now() < deadline {
            _ = tokio::time::timeout_at(deadline.into(), self.pause(&assessment)).await;
            assessment = self.assess(None).await?;
        }
        match self.sink_problem(&assessment).await {
            Some(problem) => self.assess(Some(&problem)).await,
            None => Ok(assessment),
        }
    }

    /// What a sink says holds up a copy that lags. Without Kafka there is no word of it.
    pub async fn sink_problem(&self, assessment: &Assessment) -> Option<Problem> {
        if !assessment.verdict.reasons.contains(&Reason::Lag) {
            return None;
        }
        let kafka = Kafka::new(&KafkaEndpoint::if_configured(&self.config).ok()??).ok()?;
        let Problem { cause, mend, .. } =
            tokio::time::timeout(MAX_GRACE, kafka.blocking(Kafka::complaint)).await.ok()?.ok()??;
        Some(Problem::new(format!("the sink fails: {cause}"), mend))
    }

    /// Waits until a whole new look is worth its cost, by polling only for the end of what is under way.
    pub async fn pause(&mut self, seen: &Assessment) {
        let deadline = Instant::now() + self.observer.rest(LONGEST_PAUSE);
        let reasons = |assessor: &Self, source: &SourceView| {
            assessor.said(source).flat_map(|(_, said)| said).map(|it| it.reason).collect::<Vec<_>>()
        };
        let (said, mut head) = (reasons(self, &seen.source), seen.source.head);
        let is_under_way = said.iter().any(|reason| reason.state() == State::Behind);
        if !is_under_way && !seen.verdict.reasons.contains(&Reason::Lag) {
            return tokio::time::sleep(POLL * 3).await;
        }
        while is_under_way && Instant::now() < deadline {
            tokio::time::sleep(self.observer.rest(POLL)).await;
            let Ok(now) = self.observer.observe(self.head).await else { return };
            head = now.head;
            if reasons(self, &now) != said {
                break;
            }
        }
        if let Ok(clickhouse) = &self.clickhouse {
            _ = tokio::time::timeout_at(
                deadline.into(),
                until_reached(clickhouse, &self.schemas(), Books::covered, head),
            )
            .await;
        }
    }

    /// Gives `_tidemark_served` a moment to say of a whole copy that it is. `since` is when PostgreSQL last said
    /// otherwise, since a heartbeat of that time may still be on its way.
    pub async fn until_recorded(&self, since: Option<i64>) {
        let Ok(clickhouse) = &self.clickhouse else { return };
        let agrees = async {
            let mut backoff = Backoff::new(Duration::from_millis(30), Duration::from_millis(200));
            while let Ok(recorded) = clickhouse.recorded_verdicts().await {
                let is_ours = |name: &str| self.concerns(name) && self.survey().stream(name).is_ok();
                let mut ours = recorded.iter().filter(|recorded| is_ours(&recorded.stream));
                if ours.all(|recorded| recorded.verdict == State::Whole && recorded.as_of_millis > since) {
                    break;
                }
                tokio::time::sleep(backoff.next_delay()).await;
            }
        };
        _ = tokio::time::timeout(MAX_GRACE, agrees).await;
    }
}
