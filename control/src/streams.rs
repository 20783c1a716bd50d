//! The streams as they are installed.

use std::collections::HashMap;

use serde_json::json;
use tidemark_connect::Result;
use tidemark_connect::postgres::Param;
use tidemark_rules::Seq;
use tidemark_rules::loads::Scope;
use tidemark_schemas::binding::Binding;
use tidemark_schemas::evolve::{Evolution, Owed};
use tidemark_schemas::postgres::outbox::Outbox;
use tokio_postgres::Row;

use crate::loads::Origin;
use crate::store::{Store, Transaction, from_json};

#[derive(Clone, Debug)]
pub struct StreamState {
    pub binding: Binding,
    pub revision: i64,
    pub verified: Option<Seq>,
    pub verified_seconds_ago: Option<f64>,
}

/// Saves a process that asks often from reading every binding each time.
#[derive(Default)]
pub struct StreamCache(Vec<StreamState>, Vec<String>);

/// Tells a stream's row from all that it was before.
const VERSION: &str = "concat(name, ' ', xmin, ' ', revision)";

impl StreamCache {
    /// [`Store::streams`].
    pub async fn read(&mut self, store: &Store) -> Result<&[StreamState]> {
        let Self(states, versions) = std::mem::take(self);
        let rows = store.stream_rows(None, &versions).await?;
        let mut known: HashMap<_, _> = versions.into_iter().zip(states).collect();
        for row in rows {
            let version: String = row.get(4);
            self.0.push(state_of(&row, known.remove(&version).map(|state| state.binding))?);
            self.1.push(version);
        }
        Ok(&self.0)
    }
}

fn state_of(row: &Row, known: Option<Binding>) -> Result<StreamState> {
    Ok(StreamState {
        binding: known.map_or_else(|| from_json(row.get(0)), Ok)?,
        revision: row.get(1),
        verified: row.get(2),
        verified_seconds_ago: row.get(3),
    })
}

impl Store {
    async fn stream_rows(&self, only: Option<&str>, known: &Vec<String>) -> Result<Vec<Row>> {
        let sql = format!(
            "SELECT CASE WHEN {VERSION} <> ALL ($2) THEN binding END, revision, verified, \
             date_part('epoch', now() - verified_at), {VERSION} FROM {}.streams WHERE name = coalesce($1, name) ORDER BY name",
            self.schema
        );
        self.query(&sql, &[&only, known]).await
    }

    /// In any format.
    pub async fn streams(&self) -> Result<Vec<StreamState>> {
        self.streams_named(None).await
    }

    /// The one of that name, or all.
    pub async fn streams_named(&self, only: Option<&str>) -> Result<Vec<StreamState>> {
        self.stream_rows(only, &Vec::new()).await?.iter().map(|row| state_of(row, None)).collect()
    }

    /// Its loads and resyncs go with it.
    pub(crate) async fn forget_stream(&self, name: &str) -> Result<()> {
        // The foreign keys do not cascade under `session_replication_role = replica`.
        self.forget_work(name).await?;
        self.query(&format!("DELETE FROM {}.streams WHERE name = $1", self.schema), &[&name]).await.map(drop)
    }

    async fn forget_work(&self, name: &str) -> Result<()> {
        let sql = format!(
            "WITH loads AS (DELETE FROM {0}.loads WHERE stream = $1) DELETE FROM {0}.resyncs WHERE stream = $1",
            self.schema
        );
        self.query(&sql, &[&name]).await.map(drop)
    }
}

impl Transaction<'_> {
    /// Starts a stream, or a new generation of it, with its first load. A pause stays.
    pub async fn start_stream(&self, binding: &Binding) -> Result<()> {
        let (name, schema, mut started) = (binding.name(), &self.schema, binding.clone());
        started.schema.start_archive();
        self.doubt_skipped_changes(&started).await?;
        let params: [&dyn Param; 3] = [&name, &json!(started), &(binding.schema.generation > 1)];
        // The stages may update a stream, and not insert one.
        let restart = format!(
            "UPDATE {schema}.streams SET revision = revision + 1, binding = $2, is_unverified = $3, suspension = NULL, \
             passes = DEFAULT, finding = NULL, finding_mend = NULL, is_braked = false, verified = NULL, verified_at = NULL \
             WHERE name = $1 RETURNING true"
        );
        if self.optional(&restart, &params).await?.is_none() {
            let insert =
                format!("INSERT INTO {schema}.streams (name, binding, is_unverified) VALUES ($1, $2, $3)");
            self.query(&insert, &params).await?;
        }
        self.forget_work(name).await?;
        self.add_load(name, Origin::First, Scope::default()).await.map(drop)
    }

    /// Stores a changed binding with the work that it owes, unless someone else has changed it first.
    pub async fn save(&self, revision: i64, evolution: &Evolution, outbox: &Outbox) -> Result<bool> {
        let name = evolution.binding.name();
        let sql = format!(
            "UPDATE {}.streams SET binding = $3, revision = revision + 1 WHERE name = $1 AND revision = $2 RETURNING true",
            self.schema
        );
        // DDL waits for any batch that has read the table to record its intent, and no later one passes the stamp.
        let published = format!("SELECT greatest(intent, unmet, published) FROM {}.pipeline", self.schema);
        let published = self.one(&published, &[]).await?.get(0);
        let mut binding = evolution.binding_after(published);
        let (has_archived, mut covered) = (binding.schema.has_unsealed_archive(), Vec::new());
        if has_archived {
            // A partition goes only once its writers have committed.
            covered = binding.schema.seal_archive(self.head(outbox).await?.max(published));
        }
        if self.optional(&sql, &[&name, &revision, &json!(binding)]).await?.is_none() {
            return Ok(false);
        }
        if has_archived {
            self.doubt_pending_work(evolution).await?;
        }
        for predicate in covered.iter().filter_map(|bounds| binding.condition_within(bounds)) {
            let scope = Scope { partition: None, predicate: Some(predicate) };
            self.add_load(
                name,
                Origin::Change("another partition may have rows in an archived range"),
                scope,
            )
            .await?;
        }
        for owed in &evolution.owed {
            match owed {
                Owed::Load { partition, reason } => self.load_partition(&binding, *partition, reason).await?,
                Owed::Fill { reason, .. } => {
                    _ = self.add_load(name, Origin::Change(reason), Scope::default()).await?
                }
                Owed::Recheck { slice, reason } => {
                    self.add_resync_of(name, reason, true, Some(slice)).await?
                }
                Owed::Resync { reason, explained } => self.add_resync(name, reason, *explained).await?,
                Owed::Rebuild { reason } => {
                    tracing::warn!(stream = name, reason, "the stream is rebuilt");
                    binding.schema.since = self.head(outbox).await?.max(published).max(binding.schema.since);
                    self.start_stream(&binding).await?
                }
            }
        }
        Ok(true)
    }

    /// A load reads through the table, so a partition whose bounds do not tell its rows takes a load of them all.
    async fn load_partition(&self, binding: &Binding, partition: u32, reason: &str) -> Result<()> {
        let has_slice = binding.slice(partition).is_some();
        // Measuring it would wait for a lock.
        let is_empty = "SELECT CASE WHEN EXISTS (SELECT FROM pg_locks WHERE relation = $1 AND mode = 'AccessExclusiveLock') \
             THEN false ELSE coalesce(pg_relation_size($1), 0) = 0 END";
        if !has_slice && self.one(is_empty, &[&partition]).await?.get(0) {
            return Ok(());
        }
        let scope = Scope { partition: has_slice.then_some(partition), predicate: None };
        self.add_load(binding.name(), Origin::Change(reason), scope).await.map(drop)
    }

    /// Does for a change of the file what DDL does by its lock on the table: a batch that has passed the stamp, which
    /// reads `streams`, records its intent first.
    pub(crate) async fn outlast_batches(&self) -> Result<()> {
        self.script(&format!("LOCK {}.streams", self.schema)).await
    }
}
