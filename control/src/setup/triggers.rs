//! Takes triggers off the application's tables, each in a transaction of its own, so that no lock is held while
//! another is waited for.

use std::time::Duration;

use tidemark_connect::Result;
use tidemark_schemas::postgres::ddl::{capture_function, drop_capture, drop_triggers};

use super::locks::retrying;
use crate::store::{Store, Transaction};

/// For each table. The stream's own comes last.
const TRIGGERS: &str = "SELECT array_agg(t.tgname::text), format('%I.%I', n.nspname, c.relname) FROM pg_trigger t \
     JOIN pg_class c ON c.oid = t.tgrelid JOIN pg_namespace n ON n.oid = c.relnamespace \
     WHERE t.tgfoid = to_regproc($1) AND t.tgparentid = 0 \
     AND CASE t.tgnargs WHEN 0 THEN t.tgrelid <> $2 ELSE t.tgrelid <> ALL ($3) END GROUP BY 2 ORDER BY min(t.tgnargs) DESC, 2";

/// A transaction's statements, and the quoted name of the table that they wait for.
pub struct Removal {
    pub table: String,
    pub sql: String,
}

impl Removal {
    pub async fn run(&self, store: &Store, patience: Duration) -> Result<()> {
        let remove = async |transaction: &Transaction<'_>| transaction.script(&self.sql).await;
        retrying(store, &self.table, patience, remove).await
    }
}

/// For a stream's triggers, but for its own on `table`, and those on `joined`.
pub async fn all_but(store: &Store, stream: &str, table: u32, joined: Vec<u32>) -> Result<Vec<Removal>> {
    let rows = store.query(TRIGGERS, &[&capture_function(&store.names, stream), &table, &joined]).await?;
    Ok(rows
        .iter()
        .map(|row| Removal { table: row.get(1), sql: drop_triggers(&row.get::<_, Vec<_>>(0), row.get(1)) })
        .collect())
}

/// For all of a stream's capture. There is at least one, and the last drops its function.
pub async fn all(store: &Store, stream: &str) -> Result<Vec<Removal>> {
    let mut removals = all_but(store, stream, 0, Vec::new()).await?;
    let mut last =
        removals.pop().unwrap_or(Removal { table: format!("{}.streams", store.schema), sql: String::new() });
    last.sql += &drop_capture(&store.names, stream);
    removals.push(last);
    Ok(removals)
}
