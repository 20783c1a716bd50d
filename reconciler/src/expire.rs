//! Turns expired rows into tombstones, so that `reclaim` can remove them.
//!
//! They go through the outbox like any repair. So an expiry that has just been cleared wins, no older version is
//! uncovered, and pins stay as they were.

use tidemark_connect::Result;
use tidemark_connect::clickhouse::{ClickHouse, Table};
use tidemark_control::{Store, Survey};
use tidemark_rules::Seq;

/// How many keys are queued at once, so that a live change never finds many ahead of it.
const CHUNK: usize = 5_000;

/// Returns how many rows have expired, and the last seq that was queued for them.
pub async fn queue_expired(
    store: &Store,
    survey: &Survey,
    clickhouse: &ClickHouse,
    table: &Table,
    dry_run: bool,
) -> Result<(u64, Option<Seq>)> {
    let (mut expired, mut queued, mut after) = (0, None, None::<Vec<u8>>);
    let binding = survey.stream(table.stream())?.binding();
    while let Some(sql) = table.queries.expired_keys(&table.queries.key_between(after.as_deref(), None)?) {
        let mut keys = Vec::new();
        let page = format!("{sql} ORDER BY {} LIMIT {CHUNK}", table.queries.key());
        clickhouse.stored_keys(table, &page, |key| keys.push(key.to_vec())).await?;
        if keys.is_empty() {
            break;
        }
        expired += keys.len() as u64;
        if !dry_run {
            let texts: Vec<_> =
                keys.iter().map(|key| table.layout().key_to_text(key)).collect::<Result<_, _>>()?;
            queued = Some(store.queue_keys(&survey.outbox, binding, &texts).await?);
        }
        after = keys.pop();
    }
    Ok((expired, queued))
}
