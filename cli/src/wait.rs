//! `wait`: returns once the verdict on all that was committed before the call is whole.

use std::process::ExitCode;
use std::time::Duration;

use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_control::Context;
use tidemark_control::assess::{Assessment, Assessor, Finding, gap_problem, producer_problem};
use tidemark_rules::Seq;
use tidemark_rules::snapshot::Order;
use tidemark_rules::verdict::{Reason, State};
use tidemark_schemas::binding::Problem;
use tokio::time::Instant;

use crate::output::{self, NO};
use crate::progress::LoadBars;

/// The first look is always taken in full, so a timeout of zero asks whether it is served already.
const FIRST_LOOK: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(150);
/// For finding out why the time ran out.
const LAST_LOOK: Duration = Duration::from_secs(5);

struct Waiter<'a> {
    context: &'a Context,
    /// Empty means all.
    streams: &'a [String],
    assessor: Option<Assessor>,
    /// The outbox's head at the call, or when PostgreSQL could first be reached.
    head: Option<Seq>,
    /// When PostgreSQL last said that a stream was not whole.
    troubled_at: Option<i64>,
    bars: LoadBars,
}

fn may_pass(error: &Error) -> bool {
    error.kind.is_stale()
        || matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Busy | ErrorKind::Outdated)
}

pub async fn run(
    context: &Context,
    streams: &[String],
    consistent: bool,
    timeout: Duration,
) -> Result<ExitCode> {
    context.clickhouse()?;
    if consistent && context.config.producer.order != Order::Snapshot {
        return Err(Error::refused(
            "in strict order no watermark is known to be consistent",
            "set `order = \"snapshot\"` under [producer], and restart the producers",
        ));
    }
    // The watermark at which the copy was first found whole.
    let mut whole_at = None;
    let mut waiter =
        Waiter { context, streams, assessor: None, head: None, troubled_at: None, bars: LoadBars::default() };
    let deadline = Instant::now() + timeout;
    let (mut limit, mut last) = (deadline.max(Instant::now() + FIRST_LOOK), None);
    while let Ok(look) = tokio::time::timeout_at(limit, Box::pin(waiter.look())).await {
        limit = deadline;
        match (&look, &mut waiter.assessor) {
            (Ok(seen), Some(assessor)) if seen.verdict.state() == State::Whole => {
                let served = seen.served.unwrap_or(0);
                let (least, found) = (
                    *whole_at.get_or_insert(served),
                    if consistent { seen.consistent } else { Some(served) },
                );
                if let Some(watermark) = found.filter(|watermark| *watermark >= least) {
                    if seen.pipeline().leader.is_some() {
                        assessor.until_recorded(waiter.troubled_at).await;
                    }
                    output::line(watermark);
                    return Ok(ExitCode::SUCCESS);
                }
                tokio::time::sleep_until(deadline.min(Instant::now() + RETRY_AFTER)).await;
            }
            (Ok(seen), Some(assessor)) => {
                let lasting = seen.verdict.needs_operator(seen.pipeline().has_reconciler);
                if let Some(finding) = seen.findings.iter().find(|finding| Some(finding.reason) == lasting) {
                    output::error(&Error::from(finding.problem.clone()).during("the copy is not whole"));
                    return Ok(ExitCode::from(NO));
                }
                _ = tokio::time::timeout_at(deadline, assessor.pause(seen)).await;
            }
            (Err(error), _) if !may_pass(error) => return Err(error.clone()),
            _ => {
                waiter.assessor = None;
                tokio::time::sleep_until(deadline.min(Instant::now() + RETRY_AFTER)).await;
            }
        }
        last = Some(look);
        if Instant::now() >= deadline {
            break;
        }
    }
    drop(waiter.bars);
    let Problem { cause, mend, .. } = match last.transpose()? {
        Some(seen) if seen.verdict.state() == State::Whole => why_not_consistent(&seen),
        Some(seen) => why_not_served(context, &seen).await,
        None => Problem::new("the servers have not answered in that time", "see `tidemark status`"),
    };
    output::error(&Error::refused(
        format!("not served after {}: {cause}", humantime::format_duration(timeout)),
        mend,
    ));
    Ok(ExitCode::from(NO))
}

impl Waiter<'_> {
    async fn look(&mut self) -> Result<Assessment> {
        let assessor = match &mut self.assessor {
            Some(assessor) => assessor,
            none => none.insert(Assessor::new(self.context).await?.only(self.streams)?),
        };
        assessor.head = self.head;
        let mut seen = assessor.assess(None).await?;
        self.head = assessor.head;
        seen.failure.take().map_or(Ok(()), Err)?;
        if seen.streams.iter().any(|stream| stream.is_troubled) {
            self.troubled_at = Some(seen.source.observed.observed_at);
        }
        let streams = assessor.survey().streams.iter().map(|stream| &stream.state);
        let streams = streams.filter(|state| assessor.concerns(state.binding.name()));
        self.bars.show(assessor.store(), streams, &seen.source.loads).await?;
        Ok(seen)
    }
}

fn why_not_consistent(seen: &Assessment) -> Problem {
    producer_problem(seen.pipeline()).unwrap_or_else(|| match seen.pipeline().order {
        Order::Strict => Problem::new("the leading producer still runs in strict order", "restart the producers with this file"),
        Order::Snapshot => Problem::new(
            "no consistent watermark has come, which needs every stream to be captured, and free of a backlog, a load, a resync and a suspension",
            "see `tidemark status`, or allow more time with --timeout",
        ),
    })
}

/// The most pressing reason, and what keeps the stages from ending it.
async fn why_not_served(context: &Context, seen: &Assessment) -> Problem {
    let hold = async {
        let (assessor, pipeline) = (Assessor::new(context).await.ok()?, seen.pipeline());
        let gap = assessor.store().holding_gap(&assessor.survey().outbox, pipeline).await.ok()?;
        match producer_problem(pipeline).or(gap.as_ref().map(gap_problem)) {
            None => assessor.sink_problem(seen).await,
            held => held,
        }
    };
    let hold = tokio::time::timeout(LAST_LOOK, Box::pin(hold)).await.ok().flatten();
    // A stage's error or a lock is the hold, and is not said twice.
    let is_hold = |finding: &&Finding| matches!(finding.reason, Reason::Stalled | Reason::Locked);
    let stall = seen.findings.iter().find(is_hold);
    let hold = hold.or_else(|| stall.map(|finding| finding.problem.clone()));
    let Some(first) = seen.findings.iter().find(|finding| !is_hold(finding)) else {
        return hold.unwrap_or_else(|| Problem::new("the copy is behind", "see `tidemark status`"));
    };
    let Problem { cause, mend, .. } = first.problem.clone();
    match hold {
        Some(hold) => Problem::new(format!("{cause}; {}", hold.cause), hold.mend),
        None if first.reason == Reason::Resync && !seen.pipeline().has_reconciler => {
            Problem::new(format!("{cause}; no reconciler is running"), mend)
        }
        None if first.reason.state() == State::Behind => {
            Problem::new(cause, "see `tidemark status`, or allow more time with --timeout")
        }
        None => Problem::new(cause, mend),
    }
}
