//! Erases archived rows on purpose. Their tombstones go through the outbox, so a replay or a rebuild cannot undo that.

use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::batching::KeyBudget;
use tidemark_rules::provenance::Provenance;

use crate::Reconciler;
use crate::round::Round;
use crate::subject::{Key, Subject};

/// How many keys are queued at once, so that a live change never finds many ahead of it.
const CHUNK: usize = 5_000;

impl Reconciler {
    /// Returns how many archived rows met `condition`, which is ClickHouse's SQL, once none does.
    pub async fn erase(&self, stream: &str, condition: &str, dry_run: bool) -> Result<u64> {
        self.connect().await?.survey().await?.stream(stream)?;
        let round = Round::open(self, Some(stream)).await?;
        let subject = round.subject(stream).await?;
        if subject.table.awaits_swap() {
            return Err(Error::refused(
                format!("stream {stream} is being rebuilt"),
                "run this again after `tidemark wait`",
            ));
        }
        let found = subject.count_archived(condition).await.map_err(|mut error| {
            if error.kind != ErrorKind::Unavailable {
                error.problem.mend =
                    format!("give --where a ClickHouse condition on the columns of {stream}__exact");
            }
            error
        })?;
        let mut after = None;
        while !dry_run && let Some(last) = subject.erase_after(after.as_ref(), condition).await? {
            after = Some(last);
        }
        subject.check_unchanged().await?;
        match if dry_run { 0 } else { subject.count_archived(condition).await? } {
            0 => Ok(found),
            left => Err(Error::refused(format!("{left} of those rows are still there"), "run this again")),
        }
    }
}

impl Subject<'_> {
    async fn count_archived(&self, condition: &str) -> Result<u64> {
        self.clickhouse
            .count(&format!("SELECT count() FROM ({})", self.table.queries.archived_keys("1", condition)))
            .await
    }

    /// Returns the last key that it took.
    async fn erase_after(&self, after: Option<&Key>, condition: &str) -> Result<Option<Key>> {
        let queries = &self.table.queries;
        let sql = queries.archived_keys(&queries.key_between(after.map(Vec::as_slice), None)?, condition);
        let (mut keys, mut budget) = (Vec::new(), KeyBudget::default());
        let each = |key: &[u8]| keys.extend(budget.admits(key).then(|| key.to_vec()));
        self.clickhouse.stored_keys(&self.table, &format!("{sql} LIMIT {CHUNK}"), each).await?;
        self.served(self.queue(Provenance::Removal, &self.texts(&keys)?).await?).await?;
        Ok(keys.pop())
    }
}
