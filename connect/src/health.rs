//! Whether each stage in this process is doing its work, for `/readyz`, and the loop that keeps it trying.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tidemark_rules::backoff::Backoff;
use tokio_util::sync::CancellationToken;

use crate::{Error, ErrorKind, metrics};

/// How often an unchanged failure is logged again.
const REPEAT_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub struct Health(Arc<Mutex<BTreeMap<&'static str, State>>>);

#[derive(Debug, Default)]
struct State {
    trouble: Option<String>,
    logged: Option<Instant>,
    backoff: Backoff,
}

/// One stage's view of [`Health`].
#[derive(Clone, Debug)]
pub struct StageHealth {
    health: Health,
    stage: &'static str,
}

impl Health {
    pub fn stage(&self, stage: &'static str) -> StageHealth {
        let handle = StageHealth { health: self.clone(), stage };
        handle.update(|state| state.trouble = Some("starting".to_owned()));
        metrics::RETRIES.with_label_values(&[stage]);
        handle
    }

    /// Why each stage that is not ready is not.
    pub fn troubles(&self) -> Vec<String> {
        let stages = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        stages
            .iter()
            .filter_map(|(stage, state)| Some(format!("{stage}: {}", state.trouble.as_ref()?)))
            .collect()
    }
}

impl StageHealth {
    /// For a command that borrows a stage's code.
    pub fn unwatched(stage: &'static str) -> Self {
        Self { health: Health::default(), stage }
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut stages = self.health.0.lock().unwrap_or_else(PoisonError::into_inner);
        let state = stages.entry(self.stage).or_default();
        let result = change(state);
        metrics::READY.with_label_values(&[self.stage]).set(state.trouble.is_none().into());
        result
    }

    pub fn ready(&self) {
        self.update(|state| {
            if std::mem::take(state).trouble.is_some() {
                tracing::info!(stage = self.stage, "ready");
            }
        });
    }

    /// Reports a failure, and says how long to wait before the next attempt.
    pub fn failed(&self, error: &Error) -> Duration {
        metrics::RETRIES.with_label_values(&[self.stage]).inc();
        self.update(|state| {
            let (stage, text) = (self.stage, error.to_string());
            if state.trouble.as_ref() != Some(&text)
                || state.logged.is_none_or(|at| at.elapsed() > REPEAT_AFTER)
            {
                state.logged = Some(Instant::now());
                match error.kind {
                    ErrorKind::Superseded if error.cleanup.is_none() => {
                        tracing::info!(stage, "{}", error.problem.cause)
                    }
                    ErrorKind::Superseded | ErrorKind::Unavailable | ErrorKind::Busy => {
                        tracing::warn!(stage, "{text}")
                    }
                    _ => tracing::error!(stage, "{text}"),
                }
            }
            state.trouble = Some(text);
            state.backoff.next_delay()
        })
    }

    /// Reports a failure and waits. A stage never exits over one, so that mending the cause is enough.
    pub async fn back_off(&self, error: &Error, shutdown: &CancellationToken) {
        pause(self.failed(error), shutdown).await;
    }
}

/// Sleeps, unless shutdown comes first.
pub async fn pause(duration: Duration, shutdown: &CancellationToken) {
    shutdown.run_until_cancelled(tokio::time::sleep(duration)).await;
}
