//! First loads and backfills. [`tidemark_rules::loads`] has their life; one that has ended has no row.

use std::fmt;

use serde_json::Value as Json;
use tidemark_connect::Result;
use tidemark_connect::postgres::{KeyBound, KeyText, Param};
use tidemark_rules::Seq;
use tidemark_rules::loads::{Event, Phase, Scope, replaces};
use tidemark_schemas::binding::Binding;
use tidemark_schemas::postgres::rows::{Bounds, RowQueries};

use crate::key_lists::KeyList;
use crate::lease::Lease;
use crate::store::{Store, Transaction};

/// Rows that the producer has yet to queue.
#[derive(Clone, Debug)]
pub struct Load {
    pub id: i64,
    pub stream: String,
    pub reason: String,
    pub is_first: bool,
    /// Without it the copy is not whole. Any other was only asked for.
    pub is_needed: bool,
    /// All the keys that meet its predicate are in its list.
    pub is_listed: bool,
    pub scope: Scope,
    pub after_key: KeyBound,
    pub scanned: i64,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub enum Origin<'a> {
    First,
    /// A change to the table, in words.
    Change(&'a str),
    Backfill,
}

/// An [`Event`], with what is stored of it.
#[derive(Clone, Copy, Debug)]
pub enum Step<'a> {
    Advanced {
        to: &'a KeyBound,
        rows: usize,
    },
    /// The last of the keys that meet its predicate are in its list.
    Listed,
    Failed(&'a str),
    Finished,
    Cancelled,
}

impl Load {
    pub fn phase(&self) -> Phase {
        match (&self.error, &self.after_key) {
            (Some(_), _) => Phase::Failed,
            (None, Some(_)) => Phase::Running,
            (None, None) => Phase::Pending,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.phase() == Phase::Failed
    }

    pub fn list<'a>(&self, binding: &'a Binding) -> KeyList<'a> {
        KeyList { binding, id: self.id }
    }

    /// The condition on its rows, if it is for one partition's. `None` if that has left the table.
    pub fn partition(&self, binding: &Binding) -> Option<Option<String>> {
        match self.scope.partition {
            Some(oid) if !binding.source.table.members.contains_key(&oid) => None,
            Some(oid) => Some(binding.slice(oid).map(|slice| binding.slice_condition(&slice))),
            None => Some(None),
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, stream, reason, scanned, .. } = self;
        match &self.error {
            Some(error) => write!(f, "load {id} of stream {stream} ({reason}) has failed: {error}"),
            None => write!(f, "stream {stream} is loading ({reason}), with {scanned} rows scanned"),
        }
    }
}

impl Store {
    pub async fn loads(&self) -> Result<Vec<Load>> {
        self.loads_of(None).await
    }

    /// Those of one stream, or of all.
    pub async fn loads_of(&self, stream: Option<&str>) -> Result<Vec<Load>> {
        let sql = format!(
            "SELECT id, stream, reason, is_first, partition_oid, predicate, after_key, scanned, error, is_needed, is_listed \
             FROM {}.loads WHERE list IS NULL AND stream = coalesce($1, stream) ORDER BY id",
            self.schema
        );
        let load = |row: tokio_postgres::Row| Load {
            id: row.get(0),
            stream: row.get(1),
            reason: row.get(2),
            is_first: row.get(3),
            scope: Scope { partition: row.get(4), predicate: row.get(5) },
            after_key: row.get::<_, Option<_>>(6).map(KeyText::owned),
            scanned: row.get(7),
            error: row.get(8),
            is_needed: row.get(9),
            is_listed: row.get(10),
        };
        Ok(self.with_keys().query(&sql, &[&stream]).await?.into_iter().map(load).collect())
    }

    pub async fn step_load(&self, load: &Load, step: Step<'_>) -> Result<()> {
        let (event, to, rows, error) = match step {
            Step::Advanced { to, rows } => (Event::Advanced, to, rows as i64, None),
            Step::Listed => (Event::Advanced, &None, 0, None),
            Step::Failed(error) => (Event::Failed, &None, 0, Some(error)),
            Step::Finished => (Event::Finished, &None, 0, None),
            Step::Cancelled => (Event::Cancelled, &None, 0, None),
        };
        if load.phase().after(event).is_none_or(Phase::has_ended) {
            // One after the other, since whoever holds the load's row may be adding to its list.
            for column in ["id", "list"] {
                self.query(&format!("DELETE FROM {}.loads WHERE {column} = $1", self.schema), &[&load.id])
                    .await?;
            }
            return Ok(());
        }
        let sql = format!(
            "UPDATE {}.loads SET after_key = coalesce($2, after_key), scanned = scanned + $3, error = $4, \
             is_listed = is_listed OR $5 WHERE id = $1",
            self.schema
        );
        self.with_keys()
            .query(&sql, &[&load.id, to, &rows, &error, &matches!(step, Step::Listed)])
            .await
            .map(drop)
    }

    /// Moves a load past a chunk that Kafka has up to `through`, with no outbox row. `false` means that the load,
    /// its stream or the leader has changed.
    pub async fn pass_chunk(
        &self,
        lease: &Lease,
        (load, revision): (&Load, i64),
        (from, to): &(KeyBound, KeyBound),
        rows: usize,
        through: Seq,
    ) -> Result<bool> {
        // Nothing could publish the chunk again, so if Kafka loses it, `published` has to show that.
        let sql = format!(
            "WITH led AS (UPDATE {0}.pipeline SET published = greatest(published, $1) WHERE {1} RETURNING true), \
             noted AS (UPDATE {0}.streams SET loaded_through = greatest(loaded_through, $1) FROM led \
             WHERE name = $2 AND revision = $3 RETURNING true) \
             UPDATE {0}.loads SET after_key = $6, scanned = scanned + $7, error = NULL FROM noted \
             WHERE id = $4 AND after_key IS NOT DISTINCT FROM $5 RETURNING true",
            self.schema,
            lease.is_ours()
        );
        let params: [&dyn Param; 7] = [&through, &load.stream, &revision, &load.id, from, to, &(rows as i64)];
        Ok(self.with_keys().optional(&sql, &params).await?.is_some())
    }

    /// The highest seq that any load has drawn.
    pub(crate) async fn loaded_through(&self) -> Result<Seq> {
        let sql = format!("SELECT coalesce(max(loaded_through), 0) FROM {}.streams", self.schema);
        Ok(self.one(&sql, &[]).await?.get(0))
    }

    /// The planner's guess at a stream's rows, which costs no scan.
    pub async fn estimate_rows(&self, binding: &Binding, partition: Option<&str>) -> Result<u64> {
        let queries = RowQueries::new(binding).within(partition);
        // In a transaction, a table that is locked is not tried again.
        let transaction = self.begin().await?;
        let plan: Json =
            transaction.under(&queries.needs().prelude()).one(&queries.explain_count(), &[]).await?.get(0);
        Ok(plan[0]["Plan"]["Plan Rows"].as_f64().unwrap_or(0.0) as u64)
    }
}

impl Transaction<'_> {
    /// Returns its id.
    pub async fn add_load(&self, stream: &str, origin: Origin<'_>, scope: Scope) -> Result<i64> {
        let (reason, is_first, is_backfill) = match origin {
            Origin::First => ("first load", true, false),
            Origin::Change(reason) => (reason, false, false),
            Origin::Backfill => ("backfill", false, true),
        };
        let mut is_needed = !is_backfill;
        for old in &self.loads_of(Some(stream)).await? {
            if replaces(&scope, is_backfill, &old.scope, old.phase(), old.is_first) {
                is_needed |= old.is_needed;
                self.step_load(old, Step::Cancelled).await?;
            }
        }
        if !is_first {
            tracing::info!(stream, reason, "rows will be queued again");
        }
        let sql = format!(
            "INSERT INTO {}.loads (stream, reason, is_first, partition_oid, predicate, is_needed) \
             VALUES ($1, $2, $3, $4, $5, $6) RETURNING id",
            self.schema
        );
        let params: [&dyn Param; 6] =
            [&stream, &reason, &is_first, &scope.partition, &scope.predicate.as_deref(), &is_needed];
        Ok(self.one(&sql, &params).await?.get(0))
    }

    /// Locks the load and returns its cursor, or `None` if the load or its stream has changed.
    pub async fn claim_load(&self, load: &Load, revision: i64) -> Result<Option<KeyBound>> {
        let sql = format!(
            "SELECT l.after_key FROM {0}.loads l JOIN {0}.streams s ON s.name = l.stream \
             WHERE l.id = $1 AND s.revision = $2 FOR UPDATE OF l",
            self.schema
        );
        let row = self.with_keys().optional(&sql, &[&load.id, &revision]).await?;
        Ok(row.map(|row| row.get::<_, Option<_>>(0).map(KeyText::owned)))
    }

    /// Adds to the load's list those keys of a range that meet its predicate. PostgreSQL chooses how to find them.
    pub async fn list_matches(
        &self,
        load: &Load,
        binding: &Binding,
        (lower, upper): (&KeyBound, &KeyBound),
    ) -> Result<()> {
        let (queries, bounds) =
            (RowQueries::new(binding), Bounds { lower: lower.is_some(), upper: upper.is_some() });
        let keys = queries.keys_to_queue(bounds, load.scope.predicate.as_deref());
        let postgres = self.under(&queries.predicate_prelude());
        self.list_keys(&postgres, load.list(binding), &keys, &[lower, upper]).await.map(drop)
    }

    /// Records a chunk whose keys this transaction has queued, up to `seq`.
    pub async fn queued_chunk(&self, load: &Load, seq: Seq, step: Step<'_>) -> Result<()> {
        let sql = format!(
            "UPDATE {}.streams SET loaded_through = greatest(loaded_through, $2) WHERE name = $1",
            self.schema
        );
        self.query(&sql, &[&load.stream, &seq]).await?;
        self.step_load(load, step).await
    }
}
