//! Starts a step over when another process has changed what it read, as a running stage does during a migration.

use tidemark_rules::backoff::Backoff;

use crate::Result;

const MAX_REPEATS: usize = 5;

/// Gives `outcome`, unless it is an error that another attempt may not meet.
pub async fn repeat_if_stale<T, F: Future<Output = Result<T>>>(
    mut outcome: Result<T>,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let mut backoff = Backoff::default();
    for _ in 0..MAX_REPEATS {
        if !outcome.as_ref().is_err_and(|error| error.kind.is_stale()) {
            break;
        }
        tokio::time::sleep(backoff.next_delay()).await;
        outcome = Box::pin(attempt()).await;
    }
    outcome
}
