//! Runs DDL on the application's tables without making the application queue behind it.

use std::time::{Duration, Instant};

use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::backoff::Backoff;
use tidemark_schemas::postgres::settings::BRIEF_WAIT;

use crate::store::{Store, Transaction};

const BLOCKERS: &str = "SELECT string_agg(DISTINCT coalesce('pid ' || pid, 'a prepared transaction'), ', ') FROM pg_locks \
     WHERE relation = to_regclass($1) AND granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// Runs `work` in a transaction, again and again until it gets its locks. `table` is quoted.
pub async fn retrying<T>(
    store: &Store,
    table: &str,
    patience: Duration,
    work: impl AsyncFn(&Transaction<'_>) -> Result<T>,
) -> Result<T> {
    let began = Instant::now();
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
    let mut announced = false;
    loop {
        let attempt = async {
            let transaction = store.begin().await?;
            transaction.bare(BRIEF_WAIT).await?;
            let done = work(&transaction).await?;
            transaction.commit().await.map(|()| done)
        };
        match attempt.await {
            Err(error) if error.kind == ErrorKind::Busy => {}
            outcome => return outcome,
        }
        let blockers: Option<String> = store.one(BLOCKERS, &[&table]).await?.get(0);
        let cause = format!("{table} is locked by {}", blockers.as_deref().unwrap_or("another transaction"));
        if began.elapsed() > patience {
            return Err(Error::refused(
                cause,
                "end that transaction, or allow more time with --timeout, and run this again",
            ));
        }
        if !std::mem::replace(&mut announced, true) {
            tracing::info!("{cause}; trying again in short attempts, which let writes through");
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}
