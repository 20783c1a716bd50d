//! Turns expired rows into tombstones, so that their values can be removed.
//!
//! They go through the outbox like any repair. So an expiry that has just been cleared wins, no older version is
//! uncovered, and pins stay as they were.

use tidemark_connect::Result;
use tidemark_connect::clickhouse::Table;
use tidemark_rules::batching::KeyBudget;
use tidemark_rules::provenance::Provenance;
use tidemark_schemas::binding::Binding;

use super::Reclaimer;
use crate::patience::Patience;

/// How many keys are queued at once, so that a live change never finds many ahead of it.
const CHUNK: usize = 5_000;

impl Reclaimer<'_> {
    /// Returns how many rows had expired, once their tombstones are served.
    pub(super) async fn expire(&self, binding: &Binding, table: &Table) -> Result<u64> {
        let (mut expired, mut after) = (0, None::<Vec<u8>>);
        while let Some(sql) = table.queries.expired_keys(&table.queries.key_between(after.as_deref(), None)?)
        {
            let (mut keys, mut budget) = (Vec::new(), KeyBudget::default());
            let page = format!("{sql} ORDER BY {} LIMIT {CHUNK}", table.queries.key());
            let each = |key: &[u8]| keys.extend(budget.admits(key).then(|| key.to_vec()));
            self.clickhouse.stored_keys(table, &page, each).await?;
            if keys.is_empty() {
                break;
            }
            expired += keys.len() as u64;
            if !self.purge.dry_run {
                let texts: Vec<_> =
                    keys.iter().map(|key| table.layout().key_to_text(key)).collect::<Result<_, _>>()?;
                let seq =
                    self.store.queue_keys(&self.survey.outbox, binding, Provenance::Removal, &texts).await?;
                let served =
                    Patience::new(self.purge.patience).served(self.clickhouse, table.schema(), seq).await;
                served.map_err(|error| error.during("the tombstones for expired rows are queued"))?;
            }
            after = keys.pop();
        }
        Ok(expired)
    }
}
