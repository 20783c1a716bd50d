//! A status in words. The first lines answer its three questions.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use bytesize::ByteSize;
use tidemark_rules::snapshot::Order;
use tidemark_rules::verdict::{Reason, STALE_AFTER, State};

use super::reading::{Status, StreamStatus};
use crate::output::{self, or_dash};

const LABEL_WIDTH: usize = 12;
/// With more streams than this, the report is cut to a screen.
const FEW_STREAMS: usize = 10;
const SCREEN_LINES: usize = 23;
const SHOWN_PROBLEMS: usize = 2;

/// How a terminal colours a line.
#[derive(Clone, Copy)]
pub enum Tone {
    Plain,
    Good,
    Doubtful,
    Bad,
    Faint,
}

pub struct Line {
    pub tone: Tone,
    pub text: String,
    /// Where it continues if it has to be broken.
    pub indent: usize,
}

impl Line {
    pub fn new(tone: Tone, text: impl Into<String>) -> Self {
        Self { tone, text: text.into(), indent: 4 }
    }

    pub fn labelled(tone: Tone, label: &str, text: impl std::fmt::Display) -> Self {
        Self { tone, text: format!("{label:LABEL_WIDTH$}{text}"), indent: LABEL_WIDTH }
    }
}

pub fn age(seconds: f64) -> String {
    if seconds < 60.0 {
        format!("{:.1}s", seconds.max(0.0))
    } else {
        humantime::format_duration(Duration::from_secs(seconds as u64)).to_string()
    }
}

pub fn whole(status: &Status) -> (Tone, String) {
    match status.whole {
        Some(true) => (Tone::Good, "yes".to_owned()),
        Some(false) if status.verdict == State::Behind => {
            (Tone::Doubtful, format!("behind: {}", status.lacks.join(", ")))
        }
        Some(false) => (Tone::Bad, format!("no: {}", status.lacks.join(", "))),
        None => (Tone::Doubtful, "unknown".to_owned()),
    }
}

pub fn lag(status: &Status) -> (Tone, String) {
    let seqs = output::counted(status.lag as u64, "seq");
    match status.lag_seconds {
        None if status.served.is_none() => (Tone::Doubtful, "unknown".to_owned()),
        _ if status.lag == 0 => (Tone::Good, "none".to_owned()),
        None => (Tone::Doubtful, seqs),
        Some(seconds) => {
            let tone = if seconds > STALE_AFTER.as_secs_f64() { Tone::Bad } else { Tone::Good };
            (tone, format!("{}, {seqs}", age(seconds)))
        }
    }
}

pub fn stuck_on(status: &Status) -> (Tone, String) {
    match &status.stuck_on {
        Some(problem) => (Tone::Bad, problem.cause.clone()),
        None => (Tone::Good, "nothing".to_owned()),
    }
}

pub fn report(status: &Status, shows_all: bool) -> Vec<Line> {
    summary(status).into_iter().chain(details(status, shows_all)).collect()
}

pub fn summary(status: &Status) -> Vec<Line> {
    let Status { pipeline, head, published, served, .. } = status;
    let answer = |label, (tone, text): (Tone, String)| Line::labelled(tone, label, text);
    let verdict = if status.clean { "clean" } else { "NOT CLEAN" };
    let late = match (status.order, status.settled == *served) {
        (Order::Strict, true) => String::new(),
        _ => format!(", settled {}, consistent {}", or_dash(status.settled), or_dash(status.consistent)),
    };
    vec![
        Line::labelled(Tone::Plain, "pipeline", format_args!("{pipeline}: {verdict}")),
        answer("whole", whole(status)),
        answer("lag", lag(status)),
        answer("stuck on", stuck_on(status)),
        Line::new(Tone::Plain, ""),
        Line::labelled(
            Tone::Plain,
            "watermarks",
            format_args!("head {head}, published {published}, served {}{late}", or_dash(*served)),
        ),
    ]
}

pub fn details(status: &Status, shows_all: bool) -> Vec<Line> {
    let plain = |label, text: &str| Line::labelled(Tone::Plain, label, text);
    let limit = status.outbox.limit.map_or(String::new(), |limit| format!(" of {}", ByteSize(limit)));
    let mut lines = vec![
        plain("outbox", &format!("{}{limit}", ByteSize(status.outbox.bytes))),
        plain(
            "producer",
            &format!("{} (epoch {})", status.leader.as_deref().unwrap_or("none"), status.epoch),
        ),
        plain("reconciler", if status.reconciler { "running" } else { "none" }),
    ];
    lines.extend(status.last_incident.iter().map(|incident| plain("incident", incident)));
    lines.push(Line::new(Tone::Plain, ""));
    let is_cut = !shows_all && status.streams.len() > FEW_STREAMS;
    let mut streams: Vec<_> = status.streams.iter().collect();
    let has_problem = |stream: &StreamStatus| !stream.reasons.iter().all(|reason| *reason == Reason::Lag);
    streams.sort_by_key(|stream| (Reverse(stream.verdict), !has_problem(stream)));
    let problems = problems(status, is_cut);
    let room = SCREEN_LINES.saturating_sub(summary(status).len() + lines.len() + problems.len() + 2);
    let (shown, rest) = streams.split_at(if is_cut { room.min(streams.len()) } else { streams.len() });
    let header = ["STREAM", "TABLE", "VERDICT", "SERVED", "HOLES", "PARKED", "VERIFIED"];
    let table = output::aligned(header, shown.iter().copied().map(row));
    lines.extend(table.into_iter().map(|text| Line::new(Tone::Plain, text)));
    if !rest.is_empty() {
        let share = |state: State| {
            let count = rest.iter().filter(|stream| stream.verdict == state).count();
            (count > 0).then(|| format!("{count} {}", state.name().replace('_', " ")))
        };
        let shares: Vec<_> = State::ALL.into_iter().rev().filter_map(share).collect();
        lines.push(Line::new(
            Tone::Faint,
            format!("and {} more: {} (--all lists them)", rest.len(), shares.join(", ")),
        ));
    }
    lines.extend(problems);
    lines
}

/// Where they are cut, those that need different steps come before a second one that needs the same.
fn problems(status: &Status, is_cut: bool) -> Vec<Line> {
    let mut problems: Vec<_> = status.problems.iter().collect();
    if is_cut && problems.len() > SHOWN_PROBLEMS {
        let mut mends = BTreeSet::new();
        problems.retain(|problem| mends.insert(&problem.mend));
        problems.truncate(SHOWN_PROBLEMS);
    }
    let mut lines = Vec::new();
    for problem in &problems {
        lines.extend((!is_cut || lines.is_empty()).then(|| Line::new(Tone::Plain, "")));
        lines.push(Line::new(Tone::Doubtful, format!("! {}", problem.cause)));
        lines.push(Line::new(Tone::Plain, format!("  hint: {}", problem.mend)));
    }
    let rest = (status.problems.len() - problems.len()) as u64;
    lines.extend((rest > 0).then(|| {
        Line::new(Tone::Faint, format!("and {} (--all lists them)", output::counted(rest, "more problem")))
    }));
    lines
}

fn row(stream: &StreamStatus) -> [String; 7] {
    let verdict = stream.verdict.name().replace('_', " ");
    let verified = stream.verified.zip(stream.verified_seconds_ago);
    [
        stream.name.clone(),
        stream.table.clone(),
        match &stream.suspension {
            Some(suspension) => format!("{verdict} ({})", suspension.cause.name()),
            None => verdict,
        },
        or_dash(stream.served),
        stream.holes.to_string(),
        stream.parked.to_string(),
        or_dash(verified.map(|(seq, ago)| format!("{seq}, {} ago", age(ago)))),
    ]
}
