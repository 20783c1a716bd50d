//! Keys that wait in PostgreSQL to be queued: those of a suspended stream, and those that a backfill's condition has found.
//!
//! They never leave the server on their way. Whoever adds to a list or takes from it must hold the row of its stream or its load.

use tidemark_connect::Result;
use tidemark_connect::postgres::{KeyText, Param, Postgres, transpose};
use tidemark_rules::Seq;
use tidemark_rules::provenance::Provenance;
use tidemark_schemas::binding::Binding;
use tidemark_schemas::postgres::literal;
use tidemark_schemas::postgres::outbox::Outbox;
use tidemark_schemas::postgres::rows::RowQueries;

use crate::store::{Store, Transaction};

/// About how many keys are queued at once, so that a live change never finds many ahead of it.
const PART_KEYS: usize = 4_000;
/// What a part costs beside its keys.
const PART_BYTES: usize = 128;

#[derive(Clone, Copy)]
pub struct KeyList<'a> {
    pub binding: &'a Binding,
    /// The load's id, or 0.
    pub(crate) id: i64,
}

/// A part of a list that has gone to the outbox.
pub struct Requeued {
    pub keys: i64,
    pub last_seq: Seq,
    pub has_more: bool,
}

impl<'a> KeyList<'a> {
    /// The stream's changes that were passed over.
    pub fn kept(binding: &'a Binding) -> Self {
        Self { binding, id: 0 }
    }

    fn parts(&self, schema: &str) -> String {
        format!(
            "{schema}.loads WHERE list OPERATOR(pg_catalog.=) {} AND stream OPERATOR(pg_catalog.=) {}",
            self.id,
            literal(self.binding.name())
        )
    }

    fn columns(&self, column: impl Fn(usize) -> String) -> String {
        (0..self.binding.schema.key.len()).map(column).collect::<Vec<_>>().join(", ")
    }

    /// A query for the keys of `parts`, as [`Outbox::queue`] takes them.
    fn keys_of(&self, parts: &str) -> String {
        format!(
            "SELECT q.* FROM (SELECT keys FROM {parts}) part, ROWS FROM ({}) AS q ({})",
            self.columns(|place| format!("pg_catalog.unnest(part.keys[:][{0}:{0}])", place + 1)),
            self.columns(|place| format!("k{place}"))
        )
    }
}

impl Store {
    pub async fn first_keys(&self, list: KeyList<'_>, limit: usize) -> Result<Vec<Vec<String>>> {
        let keys = list.keys_of(&format!("{} ORDER BY id LIMIT {limit}", list.parts(&self.schema)));
        let sql =
            format!("SELECT ARRAY[{}] FROM ({keys}) keys LIMIT {limit}", list.columns(|it| format!("k{it}")));
        Ok(self.with_keys().query(&sql, &[]).await?.iter().map(|row| KeyText::owned(row.get(0))).collect())
    }

    pub async fn forget_keys(&self, list: KeyList<'_>) -> Result<()> {
        self.query(&format!("DELETE FROM {}", list.parts(&self.schema)), &[]).await.map(drop)
    }
}

impl Transaction<'_> {
    /// Adds what the query `keys` selects, and returns the bytes that this takes. `postgres` is this transaction, under
    /// the query's prelude.
    pub(crate) async fn list_keys(
        &self,
        postgres: &Postgres,
        list: KeyList<'_>,
        keys: &str,
        params: &[&dyn Param],
    ) -> Result<u64> {
        let sql = format!(
            "WITH parts AS (INSERT INTO {}.loads (stream, reason, list, scanned, keys) \
             SELECT {}, '', {}, pg_catalog.count(*), pg_catalog.array_agg(key) FROM (SELECT ARRAY[{}] AS key, \
             pg_catalog.row_number() OVER () OPERATOR(pg_catalog./) {PART_KEYS} AS part FROM ({keys}) keys) numbered \
             GROUP BY part RETURNING pg_catalog.pg_column_size(keys) OPERATOR(pg_catalog.+) {PART_BYTES} AS bytes) \
             SELECT coalesce(pg_catalog.sum(bytes), 0)::bigint FROM parts",
            self.schema,
            literal(list.binding.name()),
            list.id,
            list.columns(|place| format!("k{place}"))
        );
        Ok(postgres.one(&sql, params).await?.get::<_, i64>(0) as u64)
    }

    /// Returns the bytes that they take.
    pub async fn keep_keys(&self, list: KeyList<'_>, keys: &[Vec<&str>]) -> Result<u64> {
        let columns = transpose(keys.iter().map(|key| key.iter().copied()), list.binding.schema.key.len());
        let params: Vec<&dyn Param> = columns.iter().map(|column| column as &dyn Param).collect();
        self.list_keys(&self.with_keys(), list, &RowQueries::new(list.binding).given_keys(), &params).await
    }

    /// Moves the first parts to the head of the outbox. `None` if there are none.
    pub async fn requeue(&self, list: KeyList<'_>, outbox: &Outbox) -> Result<Option<Requeued>> {
        let parts = list.parts(&self.schema);
        let sql = format!(
            "SELECT max(id) FILTER (WHERE before < {PART_KEYS}), max(id) FROM (SELECT id, sum(scanned) OVER (ORDER BY id) - scanned \
             AS before FROM (SELECT id, scanned FROM {parts} ORDER BY id LIMIT {PART_KEYS} + 1) first) counted"
        );
        let row = self.one(&sql, &[]).await?;
        let (Some(through), last) = (row.get::<_, Option<i64>>(0), row.get::<_, Option<i64>>(1)) else {
            return Ok(None);
        };
        let taken = format!("{parts} AND id OPERATOR(pg_catalog.<=) {through}");
        let provenance = if list.id == 0 { Provenance::Requeued } else { Provenance::Load };
        let queue = outbox.queue(list.binding, provenance, &list.keys_of(&taken))?;
        let queued = self.under(&outbox.brief_queue_prelude(list.binding)).one(&queue, &[]).await?;
        self.query(&format!("DELETE FROM {taken}"), &[]).await?;
        Ok(Some(Requeued { keys: queued.get(0), last_seq: queued.get(1), has_more: last > Some(through) }))
    }
}
