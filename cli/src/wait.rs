//! `wait`: returns once all that was committed before the call is served.

use std::process::ExitCode;
use std::time::Duration;

use tidemark_connect::clickhouse::{Books, ClickHouse, ParkedState};
use tidemark_connect::postgres::{Store, Survey};
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::Seq;
use tidemark_rules::backoff::Backoff;
use tidemark_schemas::binding::Problem;

use crate::context::{Context, current_tables};
use crate::progress::LoadBars;
use crate::{NO, output, status};

enum Look {
    Served(Seq),
    /// What is still being waited for.
    Pending(String),
    /// More waiting will not help.
    Incomplete(Problem),
}

struct Waiter<'a> {
    context: &'a Context,
    clickhouse: ClickHouse,
    session: Option<(Store, Survey)>,
    /// The outbox's head at the call, or when PostgreSQL could first be reached.
    target: Option<Seq>,
    bars: LoadBars,
}

pub async fn run(context: &Context, timeout: Duration) -> Result<ExitCode> {
    let mut waiter = Waiter {
        context,
        clickhouse: context.clickhouse()?,
        session: None,
        target: None,
        bars: LoadBars::default(),
    };
    let deadline = tokio::time::Instant::now() + timeout;
    let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(150));
    let mut last = Ok("no server has answered".to_owned());
    // The first look is always taken in full, so a timeout of zero asks whether it is served already.
    let mut limit = deadline.max(tokio::time::Instant::now() + Duration::from_secs(5));
    while let Ok(look) = tokio::time::timeout_at(limit, waiter.look()).await {
        last = match look {
            Ok(Look::Served(watermark)) => {
                output::line(watermark);
                return Ok(ExitCode::SUCCESS);
            }
            Ok(Look::Incomplete(problem)) => {
                output::error(&Error::from(problem).during("the copy is not whole"));
                return Ok(ExitCode::from(NO));
            }
            Ok(Look::Pending(reason)) => Ok(reason),
            Err(error)
                if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Busy | ErrorKind::Superseded) =>
            {
                waiter.session = None;
                Err(error)
            }
            Err(error) => return Err(error),
        };
        limit = deadline;
        if tokio::time::timeout_at(deadline, tokio::time::sleep(backoff.next_delay())).await.is_err() {
            break;
        }
    }
    drop(waiter);
    let cause = format!("not served after {}: {}", humantime::format_duration(timeout), last?);
    let hold = tokio::time::timeout(Duration::from_secs(3), status::what_holds(context))
        .await
        .ok()
        .and_then(Result::ok)
        .flatten();
    output::error(&match hold {
        Some(hold) if cause.contains(&hold.cause) => Error::refused(cause, hold.mend),
        Some(hold) => Error::refused(format!("{cause}; {}", hold.cause), hold.mend),
        None => Error::refused(cause, "see `tidemark status`, or allow more time with --timeout"),
    });
    Ok(ExitCode::from(NO))
}

/// The pipeline's served watermark, which is the lowest of its streams'.
pub fn served(books: &Books, survey: &Survey) -> Option<Seq> {
    survey.streams.iter().map(|stream| books.served(&stream.binding().schema)).min().flatten()
}

impl Waiter<'_> {
    async fn look(&mut self) -> Result<Look> {
        let (store, survey) = match &mut self.session {
            Some(session) => session,
            none => {
                let store = self.context.store().await?;
                let survey = store.survey().await?;
                none.insert((store, survey))
            }
        };
        let target = match self.target {
            Some(target) => target,
            None => *self.target.insert(store.head(&survey.outbox).await?),
        };
        if !store.is_current(survey).await? {
            *survey = store.survey().await?;
        }
        for stream in &survey.streams {
            let lost = stream
                .current()
                .warnings()
                .into_iter()
                .find(|warning| warning.loses_changes)
                .map(|warning| warning.problem);
            if let Some(problem) = stream.blocked().cloned().or(lost) {
                return Ok(Look::Incomplete(problem));
            }
            if matches!(stream.change, Ok(Some(_))) {
                return Ok(Look::Pending(format!(
                    "the producer has yet to notice a change to stream {}",
                    stream.binding().name()
                )));
            }
        }

        // Asked before the watermark is read as well, so that one which ends meanwhile has its repairs below it.
        if let Some(resync) = store.resyncs().await?.first() {
            return Ok(Look::Pending(status::describe_resync(resync)));
        }
        // A load leaves its last seq behind as it ends, so the streams are read after the loads.
        let (loads, streams) = (store.loads().await?, store.streams().await?);
        self.bars.show(store, &streams, &loads).await?;
        if let Some(load) = loads.iter().max_by_key(|load| load.error.is_some()) {
            return Ok(Look::Pending(status::describe_load(load)));
        }
        let target = streams.iter().map(|stream| stream.loaded_through).fold(target, Seq::max);
        let served = served(&self.clickhouse.ledger().await?, survey);
        let Some(watermark) = served.filter(|served| *served >= target) else {
            return Ok(Look::Pending(format!(
                "the served watermark is {} and must reach {target}",
                served.unwrap_or(0)
            )));
        };

        // Read after the watermark: whatever is missing below it has been recorded by now.
        let pipeline = store.pipeline().await?;
        if watermark > pipeline.intent.watermark
            || store.sequence_is_behind(&survey.outbox, watermark).await?
        {
            return Ok(Look::Pending(
                "the copy is ahead of PostgreSQL, which has gone back in time".to_owned(),
            ));
        }
        if let Some(resync) = store.resyncs().await?.first() {
            return Ok(Look::Pending(status::describe_resync(resync)));
        }
        let tables = current_tables(&self.clickhouse, survey).await?;
        if let Some(damage) = tables.iter().find_map(|table| table.check_intact().err()) {
            return Ok(Look::Pending(damage.problem.cause));
        }
        if let Some(hole) = self.clickhouse.open_holes(&tables).await?.first() {
            return Ok(if pipeline.has_reconciler {
                Look::Pending(hole.to_string())
            } else {
                Look::Incomplete(status::hole_problem(hole))
            });
        }
        let parked = self.clickhouse.parked(&tables, ParkedState::Waiting, None).await?;
        Ok(parked
            .first()
            .map_or(Look::Served(watermark), |record| Look::Incomplete(status::parked_problem(record))))
    }
}

/// Polls until the served watermark has reached `seq`, whatever is missing below it.
pub async fn until_served(clickhouse: &ClickHouse, survey: &Survey, seq: Seq) -> Result<()> {
    while served(&clickhouse.ledger().await?, survey) < Some(seq) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

pub async fn until_published_is_served(context: &Context) -> Result<()> {
    let survey = context.store().await?.survey().await?;
    until_served(&context.clickhouse()?, &survey, survey.pipeline.published).await
}
