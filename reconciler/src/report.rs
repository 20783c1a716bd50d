//! What a pass found. It names keys and never other values.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::Seq;
use tidemark_rules::comparison::Difference;

/// How many keys are shown for each kind of difference.
const SAMPLES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Depth {
    /// Estimated row counts, and keys sampled from both sides.
    Summary,
    /// The copy's keys within the bounds of the partitions that are owed a resync.
    Partitions,
    Full,
}

/// In the order in which they outrank each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Equal,
    CouldNotTell,
    Differs,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StreamReport {
    pub stream: String,
    pub depth: Depth,
    /// The served watermark when the pass began.
    pub watermark: Option<Seq>,
    /// In a summary, both are estimates.
    pub source_rows: u64,
    pub copy_rows: u64,
    pub compared: u64,
    /// Keys that seemed to differ and were read again. Most were being written.
    pub rechecked: u64,
    pub differences: BTreeMap<Difference, u64>,
    /// Keys, by kind of difference and under `unchecked`.
    pub samples: BTreeMap<String, Vec<Json>>,
    /// Queued again, served, and then seen to be equal.
    pub repaired: u64,
    /// Keys that were being written every time that they were looked at.
    pub unchecked: u64,
    /// Rows that are absent because they are parked and waiting.
    pub parked: u64,
    /// Rows that are absent because an operator dropped their parked records. They are no difference.
    pub dropped: u64,
    /// Why the brake held the deletions back.
    pub braked: Option<String>,
    /// Why the pass did not finish.
    pub error: Option<String>,
    #[serde(skip)]
    pub(crate) failure: Option<Error>,
    pub seconds: f64,
}

impl StreamReport {
    pub(crate) fn new(stream: &str, depth: Depth) -> Self {
        Self {
            stream: stream.to_owned(),
            depth,
            watermark: None,
            source_rows: 0,
            copy_rows: 0,
            compared: 0,
            rechecked: 0,
            differences: Difference::ALL.into_iter().map(|kind| (kind, 0)).collect(),
            samples: BTreeMap::new(),
            repaired: 0,
            unchecked: 0,
            parked: 0,
            dropped: 0,
            braked: None,
            error: None,
            failure: None,
            seconds: 0.0,
        }
    }

    pub(crate) fn end(&mut self, outcome: Result<()>, took: Duration) {
        self.failure = outcome.err();
        self.error = self.failure.as_ref().map(ToString::to_string);
        self.seconds = took.as_secs_f64();
    }

    /// It failed only because a table changed or was locked.
    pub(crate) fn is_worth_repeating(&self) -> bool {
        self.failure.as_ref().is_some_and(|error| error.kind.is_stale() || error.kind == ErrorKind::Busy)
    }

    /// A pass that is repeated no longer finds what its first attempt repaired, and must not call the copy equal all along.
    pub(crate) fn after(mut self, attempt: Option<Self>) -> Self {
        if let Some(attempt) = attempt.filter(|attempt| attempt.repaired > 0 && self.found() == 0) {
            self.repaired = if self.error.is_none() { attempt.found() } else { attempt.repaired };
            self.differences = attempt.differences;
            self.samples.extend(attempt.samples);
        }
        self
    }

    pub(crate) fn sample(&mut self, kind: &str, key: impl FnOnce() -> Json) {
        let samples = self.samples.entry(kind.to_owned()).or_default();
        if samples.len() < SAMPLES {
            samples.push(key());
        }
    }

    pub fn found(&self) -> u64 {
        self.differences.values().sum()
    }

    pub(crate) fn deletions(&self) -> u64 {
        self.differences.iter().filter(|(kind, _)| kind.repair_deletes()).map(|(_, count)| count).sum()
    }

    pub fn unmended(&self) -> u64 {
        self.found().saturating_sub(self.repaired)
    }

    pub fn outcome(&self) -> Outcome {
        if self.found() + self.parked > 0 {
            Outcome::Differs
        } else if self.unchecked > 0 || self.error.is_some() {
            Outcome::CouldNotTell
        } else {
            Outcome::Equal
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub outcome: Outcome,
    /// The lowest of the streams' watermarks.
    pub watermark: Option<Seq>,
    pub streams: Vec<StreamReport>,
}

impl Report {
    pub(crate) fn new(streams: Vec<StreamReport>) -> Self {
        Self {
            outcome: streams.iter().map(StreamReport::outcome).max().unwrap_or(Outcome::CouldNotTell),
            watermark: streams.iter().map(|stream| stream.watermark).min().flatten(),
            streams,
        }
    }
}
