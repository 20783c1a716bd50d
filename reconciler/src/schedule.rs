//! Which pass a stream is due. Those that its copy is not whole without go before the routine ones.

use std::time::{Duration, Instant};

use tidemark_connect::config::ReconcilerConfig;
use tidemark_control::StreamState;

use crate::{Depth, StreamReport};

const RETRY_FAILED_AFTER: Duration = Duration::from_secs(5);

/// What a stream's verdict waits for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Owed {
    pub resyncs: Vec<i64>,
    /// One of them is for more than a partition.
    pub is_whole_table: bool,
    pub holes: usize,
    /// A generation that awaits its first pass.
    pub unverified: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Due {
    pub stream: String,
    pub depth: Depth,
    pub owed: Owed,
}

impl Due {
    pub fn is_urgent(&self) -> bool {
        self.owed != Owed::default()
    }
}

#[derive(Default)]
pub struct Schedule {
    summarised: Option<Instant>,
    /// When this process last took a full pass to its end, clean or not.
    passed: Option<Instant>,
    /// A summary found something, or a pass left it.
    pub wants_full: bool,
    /// A pass failed or left something unmended, and would do so again at once. What was owed then is kept, so
    /// that a new resync or hole does not have to wait.
    rests: Option<(Instant, Owed)>,
    pub has_failed: bool,
    /// When it last had a turn, so that all get theirs.
    pub tried: Option<Instant>,
}

impl Schedule {
    pub fn due(&self, config: &ReconcilerConfig, stream: &StreamState, owed: Owed) -> Option<Due> {
        if self.rests.as_ref().is_some_and(|(until, then)| Instant::now() < *until && *then == owed) {
            return None;
        }
        let is_older = |at: Option<Instant>, interval| at.is_none_or(|at| at.elapsed() >= interval);
        let is_overdue =
            stream.verified_seconds_ago.is_none_or(|age| age >= config.full_interval.as_secs_f64())
                && is_older(self.passed, config.full_interval);
        let depth = if owed.is_whole_table || owed.holes > 0 || owed.unverified.is_some() || self.wants_full {
            Depth::Full
        } else if !owed.resyncs.is_empty() {
            Depth::Partitions
        } else if is_overdue {
            Depth::Full
        } else {
            is_older(self.summarised, config.summary_interval).then_some(Depth::Summary)?
        };
        Some(Due { stream: stream.binding.name().to_owned(), depth, owed })
    }

    pub fn note(&mut self, config: &ReconcilerConfig, Due { depth, owed, .. }: Due, report: &StreamReport) {
        let (now, took) = (Instant::now(), Duration::from_secs_f64(report.seconds));
        (self.has_failed, self.rests, self.tried) = (report.error.is_some(), None, Some(now));
        if self.has_failed {
            self.rests = Some((now + RETRY_FAILED_AFTER.max(took), owed));
            return;
        }
        (self.summarised, self.wants_full) = (Some(now), depth != Depth::Full && report.unmended() > 0);
        if depth == Depth::Full {
            self.passed = Some(now);
            self.rests =
                (report.unmended() > 0).then(|| (now + config.summary_interval.max(took * 10), owed));
        }
    }
}
