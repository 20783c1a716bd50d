//! Why a stream has stepped aside, as either stage reports it.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tidemark_rules::suspension::Cause;
use tidemark_schemas::binding::Problem;

use crate::{metrics, unix_millis};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trouble {
    pub cause: Cause,
    pub problem: Problem,
    /// The session, constraint or view that is in the way.
    pub blocker: Option<String>,
    /// In milliseconds since 1970.
    pub since: i64,
}

impl Trouble {
    pub fn new(cause: Cause, problem: Problem) -> Self {
        Self { cause, problem, blocker: None, since: unix_millis(SystemTime::now()) }
    }

    pub fn began(&self) -> String {
        let since = Duration::from_millis(self.since.clamp(0, 1 << 46) as u64);
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since).to_string()
    }

    /// With the stream's name and the time.
    pub fn in_words(&self, stream: &str) -> Problem {
        let Problem { cause, mend, .. } = &self.problem;
        Problem::new(format!("stream {stream} is suspended since {}: {cause}", self.began()), mend)
    }

    fn labels<'a>(&'a self, stream: &'a str, stage: &'a str) -> [&'a str; 4] {
        [stream, stage, self.cause.name(), self.blocker.as_deref().unwrap_or_default()]
    }
}

/// Keeps one stage's series and its log in step with its suspended streams. The series go when it is dropped.
pub struct Announcer {
    stage: &'static str,
    announced: BTreeMap<String, Trouble>,
}

impl Announcer {
    pub fn new(stage: &'static str) -> Self {
        Self { stage, announced: BTreeMap::new() }
    }

    pub fn announce(&mut self, troubles: BTreeMap<String, Trouble>) {
        if troubles == self.announced {
            return;
        }
        let (stage, before) = (self.stage, self.withdraw());
        for stream in before.keys().filter(|stream| !troubles.contains_key(*stream)) {
            tracing::info!(stage, stream, "the stream resumes");
        }
        for (stream, trouble) in &troubles {
            metrics::SUSPENDED
                .with_label_values(&trouble.labels(stream, stage))
                .set(trouble.since as f64 / 1000.0);
            if before.get(stream).is_none_or(|before| before.problem != trouble.problem) {
                tracing::warn!(
                    stage,
                    stream,
                    cause = trouble.cause.name(),
                    "the stream is suspended: {}",
                    trouble.problem
                );
            }
        }
        self.announced = troubles;
    }

    fn withdraw(&mut self) -> BTreeMap<String, Trouble> {
        for (stream, trouble) in &self.announced {
            _ = metrics::SUSPENDED.remove_label_values(&trouble.labels(stream, self.stage));
        }
        std::mem::take(&mut self.announced)
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        self.withdraw();
    }
}
