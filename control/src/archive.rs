//! What an archive may lack. PostgreSQL no longer has the rows to compare it with, so only an operator can close that.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::json;
use tidemark_connect::Result;
use tidemark_rules::Seq;
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::evolve::{Evolution, Owed};

use crate::store::{Store, Transaction};

const SHOWN_KEYS: usize = 10;
const SHOWN_KEY_CHARS: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// Changes that were still queued when their partition went. A batch that is read again counts twice.
    pub changes: u64,
    /// The first of their keys.
    pub keys: BTreeSet<String>,
    /// Why any of its rows may be missing or old.
    pub doubts: BTreeSet<String>,
}

impl Loss {
    pub fn problem(&self, stream: &str) -> Problem {
        let keys = self.keys.iter().map(String::as_str).collect::<Vec<_>>().join(" ");
        let unread =
            format!("before {} changes to its rows were copied, with keys such as {keys}", self.changes);
        let causes: Vec<_> =
            (self.changes > 0).then_some(unread).into_iter().chain(self.doubts.clone()).collect();
        Problem::new(
            format!("stream {stream}: a partition was archived {}", causes.join(", and ")),
            format!(
                "if you still have the partition, attach it again, run `tidemark wait`, and detach it; either way, then run \
                 `tidemark archive accept {stream}`"
            ),
        )
    }
}

impl Store {
    /// By stream.
    pub async fn archive_losses(&self) -> Result<BTreeMap<String, Loss>> {
        let sql =
            format!("SELECT name, archive_loss FROM {}.streams WHERE archive_loss IS NOT NULL", self.schema);
        let rows = self.query(&sql, &[]).await?;
        Ok(rows
            .iter()
            .map(|row| (row.get(0), serde_json::from_str(row.get(1)).unwrap_or_default()))
            .collect())
    }

    /// Says whether there was one.
    pub async fn accept_archive_loss(&self, stream: &str) -> Result<bool> {
        let sql = format!(
            "UPDATE {}.streams SET archive_loss = NULL WHERE name = $1 AND archive_loss IS NOT NULL RETURNING true",
            self.schema
        );
        Ok(self.optional(&sql, &[&stream]).await?.is_some())
    }
}

impl Transaction<'_> {
    async fn note_loss(&self, stream: &str, add: impl FnOnce(&mut Loss)) -> Result<()> {
        let sql =
            format!("SELECT archive_loss FROM {}.streams WHERE name = $1 FOR NO KEY UPDATE", self.schema);
        let Some(row) = self.optional(&sql, &[&stream]).await? else { return Ok(()) };
        let mut loss: Loss =
            row.get::<_, Option<&str>>(0).and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
        add(&mut loss);
        tracing::error!("{}", loss.problem(stream));
        let sql = format!("UPDATE {}.streams SET archive_loss = $2 WHERE name = $1", self.schema);
        self.query(&sql, &[&stream, &json!(loss).to_string()]).await.map(drop)
    }

    pub async fn note_lost_changes(&self, stream: &str, keys: &[String]) -> Result<()> {
        self.note_loss(stream, |loss| {
            loss.changes += keys.len() as u64;
            let shown = keys.iter().take(SHOWN_KEYS.saturating_sub(loss.keys.len()));
            loss.keys.extend(shown.map(|key| key.chars().take(SHOWN_KEY_CHARS).collect::<String>()));
        })
        .await
    }

    /// For changes above `after` that never reached the copy, and whose keys are unknown. `when` completes "a partition was archived".
    pub async fn doubt_archive(&self, binding: &Binding, after: Seq, when: &str) -> Result<()> {
        if binding.schema.serving.archive.iter().any(|range| range.through > after) {
            self.note_loss(binding.name(), |loss| _ = loss.doubts.insert(when.to_owned())).await?;
        }
        Ok(())
    }

    /// A new generation passes over the changes that are not published yet, and its load cannot make up for an archive's.
    pub(crate) async fn doubt_skipped_changes(&self, binding: &Binding) -> Result<()> {
        if !binding.schema.has_archive() {
            return Ok(());
        }
        let held = self.suspensions().await?.recorded.get(binding.name()).map(|it| it.hold.after);
        let pipeline = self.pipeline().await?;
        let settled = if pipeline.has_late_rows { pipeline.trimmed } else { pipeline.published };
        let published = held.map_or(settled, |held| held.min(settled));
        self.doubt_archive(
            binding,
            published,
            "before all of its changes were copied, and then the stream was rebuilt",
        )
        .await
    }

    /// For an evolution that archives a partition. A load of another partition, or of a condition, says nothing against it.
    pub(crate) async fn doubt_pending_work(&self, Evolution { binding, owed }: &Evolution) -> Result<()> {
        let (name, members) = (binding.name(), &binding.source.table.members);
        let is_loading = self.loads_of(Some(name)).await?.iter().any(|load| {
            load.is_needed
                && load.scope.predicate.is_none()
                && load.scope.partition.is_none_or(|oid| !members.contains_key(&oid))
        });
        let differs =
            self.resyncs().await?.iter().any(|resync| resync.stream == name && resync.slice.is_none())
                || owed.iter().any(|owed| matches!(owed, Owed::Resync { .. }))
                || self.leftovers().await?.contains_key(name)
                || self.capture_state().await?.has_missed()
                || binding.loses_changes();
        for (holds, when) in [
            (is_loading || self.unverified().await?.contains(name), "while its rows were being loaded"),
            (differs, "while the copy was waiting for a resync or a repair"),
        ] {
            if holds {
                self.doubt_archive(binding, Seq::MIN, when).await?;
            }
        }
        Ok(())
    }
}
