//! Each reason in words, with the way on.

use std::collections::BTreeMap;

use serde::Serialize;
use tidemark_connect::Result;
use tidemark_connect::clickhouse::{Hole, ParkedRecord};
use tidemark_connect::suspension::Trouble;
use tidemark_rules::Seq;
use tidemark_rules::verdict::{Observation, Reason};
use tidemark_schemas::binding::Problem;
use tidemark_schemas::stream::StreamSchema;

use super::copy::CopyView;
use crate::loads::Load;
use crate::outbox::Gap;
use crate::passes::Leftover;
use crate::pipeline::PipelineState;
use crate::resyncs::Resync;
use crate::survey::Surveyed;

const RECONCILE: &str = "a running reconciler repairs it, and so does `tidemark reconcile --once --repair`";
const SEE_PARKED: &str = "see `tidemark parked list`, then `parked retry` or `parked drop`";
const START_PRODUCER: &str = "start `tidemark run` or `tidemark produce`";
pub(super) const REALIGN: &str = "a running producer and reconciler bring the copy back in line";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub reason: Reason,
    /// `None` for what holds for the whole pipeline.
    pub stream: Option<String>,
    #[serde(flatten)]
    pub problem: Problem,
}

impl Finding {
    pub(super) fn new(reason: Reason, stream: &str, problem: Problem) -> Self {
        Self { reason, stream: Some(stream.to_owned()), problem }
    }

    pub(super) fn general(reason: Reason, problem: Problem) -> Self {
        Self { reason, stream: None, problem }
    }
}

pub fn hole_problem(hole: &Hole) -> Problem {
    Problem::new(hole.to_string(), RECONCILE)
}

pub fn parked_problem(record: &ParkedRecord) -> Problem {
    let cause =
        format!("record {} with key {} is parked: {}", record.id(), record.shown_key(), record.reason);
    Problem::new(cause, SEE_PARKED)
}

pub fn gap_problem(gap: &Gap) -> Problem {
    Problem::new(
        gap.to_string(),
        "commit it, roll it back, or end it with pg_terminate_backend or ROLLBACK PREPARED; \
         with `order = \"snapshot\"` under [producer], an open transaction holds up nothing else",
    )
}

pub fn producer_problem(pipeline: &PipelineState) -> Option<Problem> {
    let absent = || pipeline.leader.is_none().then(|| Problem::new("no producer is running", START_PRODUCER));
    pipeline.problem.clone().or_else(absent)
}

pub(super) fn of_resync(resync: &Resync) -> Finding {
    Finding::new(Reason::Resync, &resync.stream, Problem::new(resync.to_string(), RECONCILE))
}

pub(super) fn of_trouble(stream: &str, trouble: &Trouble) -> Finding {
    Finding::new(trouble.cause.reason(), stream, trouble.in_words(stream))
}

pub(super) fn of_rebuild(stream: &str) -> Finding {
    let cause = format!(
        "stream {stream} is being rebuilt, and its view has the old rows until the new ones are verified"
    );
    Finding::new(
        Reason::Rebuild,
        stream,
        Problem::new(
            cause,
            "`tidemark wait` returns when it is done, which needs any parked record of it closed",
        ),
    )
}

pub(super) fn of_source(
    stream: &Surveyed,
    loads: &[Load],
    resyncs: &[Resync],
    leftovers: &BTreeMap<String, Leftover>,
) -> Vec<Finding> {
    let name = stream.binding().name();
    let named = |reason, Problem { cause, mend, .. }| {
        Finding::new(reason, name, Problem::new(format!("stream {name}: {cause}"), mend))
    };
    let mut found = Vec::new();
    match &stream.change {
        Ok(None) => {}
        Ok(Some(_)) if stream.is_paused => {
            let problem = Problem::new(
                "its table has changed during the pause",
                format!("run `tidemark resume {name}`"),
            );
            found.push(named(Reason::SchemaChange, problem));
        }
        Ok(Some(evolution)) => {
            let problem =
                Problem::new("the producer has yet to notice a change to its table", START_PRODUCER);
            found.push(named(Reason::SchemaChange, problem));
            if evolution.is_rebuild() {
                found.push(of_rebuild(name));
            } else if !evolution.owed.is_empty() {
                let cause = format!(
                    "stream {name} needs a resync, because its table changed without firing a trigger"
                );
                found.push(Finding::new(Reason::Resync, name, Problem::new(cause, RECONCILE)));
            }
        }
        Err(problem) => found.push(named(Reason::Blocked, problem.clone())),
    }
    let warnings = stream.current().warnings().into_iter().filter(|warning| warning.loses_changes);
    found.extend(warnings.map(|warning| named(Reason::Uncaptured, warning.problem)));
    found.extend(leftovers.get(name).map(|left| {
        named(if left.is_braked { Reason::Braked } else { Reason::Differences }, left.problem.clone())
    }));
    for load in loads.iter().filter(|load| load.stream == name) {
        let (reason, mend) = match (load.has_failed(), load.is_needed) {
            (true, true) => (Reason::FailedLoad, "remove the cause, and it goes on".to_owned()),
            (true, false) => (
                Reason::FailedLoad,
                format!("remove the cause, or run `tidemark backfill --cancel {}`", load.id),
            ),
            (false, _) => (Reason::Load, "`tidemark wait` returns when it is done".to_owned()),
        };
        found.push(Finding::new(reason, name, Problem::new(load.to_string(), mend)));
    }
    found.extend(resyncs.iter().filter(|resync| resync.stream == name).map(of_resync));
    found
}

/// For a reason that the copy gave. `failing` is the error of a stage.
pub(super) fn of_copy(
    reason: Reason,
    schema: &StreamSchema,
    copy: &Result<CopyView>,
    observation: &Observation,
    served: Option<Seq>,
    failing: Option<&Problem>,
) -> Vec<Finding> {
    let stream = &*schema.stream;
    let general = |problem| vec![Finding::general(reason, problem)];
    let copy = match copy {
        Ok(copy) => copy,
        Err(error) => return general(error.problem.clone()),
    };
    if let Some(trouble) = copy.suspensions.get(stream).filter(|trouble| trouble.cause.reason() == reason) {
        return vec![of_trouble(stream, trouble)];
    }
    let (mut problems, unlisted): (Vec<_>, _) = match reason {
        Reason::Hole => (
            copy.holes.iter().filter(|hole| hole.stream == stream).map(hole_problem).collect(),
            Problem::new(format!("stream {stream} has a hole"), RECONCILE),
        ),
        Reason::Parked => (
            copy.parked.iter().filter(|record| record.stream == stream).map(parked_problem).collect(),
            Problem::new(format!("stream {stream} has a parked record"), SEE_PARKED),
        ),
        Reason::DamagedTable => {
            return Vec::from_iter(copy.damage(schema).map(|it| Finding::new(reason, stream, it)));
        }
        Reason::Rebuild => return vec![of_rebuild(stream)],
        Reason::Stalled => return failing.cloned().map(general).unwrap_or_default(),
        Reason::LostHistory => {
            let remembered = observation.intent;
            let cause = format!(
                "the copy is ahead of PostgreSQL, which has gone back in time and remembers seq {remembered}"
            );
            let mend =
                format!("{REALIGN}; if this database is a clone, run `tidemark uninstall` here instead");
            return general(Problem::new(cause, mend));
        }
        _ => {
            let cause = format!(
                "the served watermark is {} and must reach {}",
                served.unwrap_or(0),
                observation.source.head
            );
            return general(Problem::new(cause, "`tidemark wait` returns when it has"));
        }
    };
    if problems.is_empty() {
        problems.push(unlisted);
    }
    problems.into_iter().map(|problem| Finding::new(reason, stream, problem)).collect()
}
