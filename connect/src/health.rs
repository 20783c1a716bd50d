//! Whether each stage in this process is doing its work, for `/readyz`, and the loop that keeps it trying.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tidemark_rules::backoff::Backoff;
use tokio_util::sync::CancellationToken;

use crate::{Error, ErrorKind, Server, metrics};

/// How often an unchanged failure is logged again.
const REPEAT_AFTER: Duration = Duration::from_secs(30);

/// The `cause` label of an error that is no server's.
const OTHER_CAUSE: &str = "other";

fn causes() -> impl Iterator<Item = &'static str> {
    Server::ALL.into_iter().map(Server::label).chain([OTHER_CAUSE])
}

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
        handle.export(false, None);
        causes().for_each(|cause| _ = metrics::RETRIES.with_label_values(&[stage, cause]));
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
        change(stages.entry(self.stage).or_default())
    }

    fn export(&self, is_ready: bool, failing: Option<&str>) {
        metrics::READY.with_label_values(&[self.stage]).set(is_ready.into());
        for cause in causes() {
            metrics::FAILING.with_label_values(&[self.stage, cause]).set((failing == Some(cause)).into());
        }
    }

    pub fn ready(&self) {
        self.update(|state| {
            if std::mem::take(state).trouble.is_some() {
                self.export(true, None);
                tracing::info!(stage = self.stage, "ready");
            }
        });
    }

    /// Reports a failure, and says how long to wait before the next attempt.
    pub fn failed(&self, error: &Error) -> Duration {
        let cause = error.server.map_or(OTHER_CAUSE, Server::label);
        metrics::RETRIES.with_label_values(&[self.stage, cause]).inc();
        self.update(|state| {
            self.export(false, Some(cause));
            let (stage, text) = (self.stage, error.to_string());
            if state.trouble.as_ref() != Some(&text)
                || state.logged.is_none_or(|at| at.elapsed() > REPEAT_AFTER)
            {
                state.logged = Some(Instant::now());
                let server = error.server.map(Server::label);
                let [stream, column] = [&error.named.stream, &error.named.column].map(Option::as_deref);
                let code = error.code.as_deref();
                if error.kind.is_stale() && error.cleanup.is_none() {
                    tracing::info!(stage, stream, "{}", error.problem.cause)
                } else if error.kind.is_stale()
                    || matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Busy)
                {
                    tracing::warn!(stage, server, code, stream, column, "{text}")
                } else {
                    tracing::error!(stage, server, code, stream, column, "{text}")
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
