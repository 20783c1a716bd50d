//! The streams as they are installed.

use serde_json::json;
use tidemark_connect::Result;
use tidemark_rules::Seq;
use tidemark_rules::loads::Scope;
use tidemark_schemas::binding::Binding;
use tidemark_schemas::evolve::{Evolution, Owed};

use crate::loads::Origin;
use crate::store::{Store, Transaction, from_json};

#[derive(Clone, Debug)]
pub struct StreamState {
    pub binding: Binding,
    pub revision: i64,
    pub verified: Option<Seq>,
    pub verified_seconds_ago: Option<f64>,
}

impl Store {
    /// In any format.
    pub async fn streams(&self) -> Result<Vec<StreamState>> {
        let sql = format!(
            "SELECT binding, revision, verified, date_part('epoch', now() - verified_at) FROM {}.streams ORDER BY name",
            self.schema
        );
        let state = |row: tokio_postgres::Row| {
            Ok(StreamState {
                binding: from_json(row.get(0))?,
                revision: row.get(1),
                verified: row.get(2),
                verified_seconds_ago: row.get(3),
            })
        };
        self.query(&sql, &[]).await?.into_iter().map(state).collect()
    }

    /// Its loads and resyncs go with it. Returns its revision, if it was there.
    pub(crate) async fn forget_stream(&self, name: &str) -> Result<Option<i64>> {
        // The foreign keys do not cascade under `session_replication_role = replica`.
        let sql = format!(
            "WITH loads AS (DELETE FROM {0}.loads WHERE stream = $1), resyncs AS (DELETE FROM {0}.resyncs WHERE stream = $1) \
             DELETE FROM {0}.streams WHERE name = $1 RETURNING revision",
            self.schema
        );
        Ok(self.optional(&sql, &[&name]).await?.map(|row| row.get(0)))
    }
}

impl Transaction<'_> {
    /// Starts a stream, or a new generation of it, with its first load.
    pub async fn start_stream(&self, binding: &Binding) -> Result<()> {
        let name = binding.name();
        let revision = self.forget_stream(name).await?.unwrap_or(0) + 1;
        let insert =
            format!("INSERT INTO {}.streams (name, revision, binding) VALUES ($1, $2, $3)", self.schema);
        self.query(&insert, &[&name, &revision, &json!(binding)]).await?;
        self.add_load(name, Origin::First, Scope::default()).await
    }

    /// Stores a changed binding with the work that it owes, unless someone else has changed it first.
    pub async fn save(&self, revision: i64, evolution: &Evolution) -> Result<bool> {
        let name = evolution.binding.name();
        let sql = format!(
            "UPDATE {}.streams SET binding = $3, revision = revision + 1 WHERE name = $1 AND revision = $2 RETURNING true",
            self.schema
        );
        // DDL waits for any batch that has read the table to record its intent, and no later one passes the stamp.
        let published = format!("SELECT greatest(intent, unmet, published) FROM {}.pipeline", self.schema);
        let binding = evolution.binding_after(self.one(&published, &[]).await?.get(0));
        if self.optional(&sql, &[&name, &revision, &json!(binding)]).await?.is_none() {
            return Ok(false);
        }
        for owed in &evolution.owed {
            match owed {
                Owed::Load { partition, reason } => self.load_partition(&binding, *partition, reason).await?,
                Owed::Fill { reason, .. } => {
                    self.add_load(name, Origin::Change(reason), Scope::default()).await?
                }
                Owed::Recheck { slice, reason } => {
                    self.add_resync_of(name, reason, true, Some(slice)).await?
                }
                Owed::Resync { reason, explained } => self.add_resync(name, reason, *explained).await?,
            }
        }
        Ok(true)
    }

    /// A load reads through the table, so a partition whose bounds do not tell its rows takes a load of them all.
    async fn load_partition(&self, binding: &Binding, partition: u32, reason: &str) -> Result<()> {
        let has_slice = binding.slice(partition).is_some();
        let is_empty = "SELECT coalesce(pg_relation_size($1), 0) = 0";
        if !has_slice && self.one(is_empty, &[&partition]).await?.get(0) {
            return Ok(());
        }
        let scope = Scope { partition: has_slice.then_some(partition), predicate: None };
        self.add_load(binding.name(), Origin::Change(reason), scope).await
    }

    /// Does for a change of the file what DDL does by its lock on the table: a batch that has passed the stamp, which
    /// reads `streams`, records its intent first.
    pub(crate) async fn outlast_batches(&self) -> Result<()> {
        self.script(&format!("LOCK {}.streams", self.schema)).await
    }
}
