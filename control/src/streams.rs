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
        let sql = format!("DELETE FROM {}.streams WHERE name = $1 RETURNING revision", self.schema);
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
        if self.optional(&sql, &[&name, &revision, &json!(evolution.binding)]).await?.is_none() {
            return Ok(false);
        }
        for owed in &evolution.owed {
            match owed {
                Owed::Load { partition, reason } => {
                    let scope = Scope { partition: *partition, predicate: None };
                    self.add_load(name, Origin::Change(reason), scope).await?
                }
                Owed::Resync { reason, explained } => self.add_resync(name, reason, *explained).await?,
            }
        }
        Ok(true)
    }
}
