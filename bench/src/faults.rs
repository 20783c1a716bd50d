//! Plants one fault of each kind that the reconciler knows, and checks its report against them.

use anyhow::{Result, ensure};
use serde_json::{Value as Json, json};

use crate::pipeline::Pipeline;

/// A table whose integer key runs from 1 to `rows`. Only even keys are damaged.
pub struct Victim<'a> {
    pub table: &'a str,
    pub key: &'a str,
    /// An integer column.
    pub value: &'a str,
    pub rows: u64,
}

pub struct Fault {
    /// As the reconciler's JSON names it.
    pub kind: &'static str,
    pub key: u64,
    pub how: &'static str,
}

impl Victim<'_> {
    pub async fn plant(&self, pipeline: &Pipeline) -> Result<[Fault; 5]> {
        let Self { table, key, value, rows } = *self;
        let [missing, stale, changed, alive, extra] = [1, 2, 3, 4, 6].map(|fifths| rows * fifths / 10 * 2);
        let stored = format!("{}.{table}__rows", pipeline.name);
        for sql in [
            format!("ALTER TABLE {stored} DELETE WHERE {key} = {missing}"),
            format!("ALTER TABLE {stored} UPDATE {value} = {value} + 1 WHERE {key} = {changed}"),
            format!("INSERT INTO {stored} ({key}) VALUES ({extra})"),
        ] {
            pipeline.clickhouse(&sql).await?;
        }
        // Disabling the trigger would be noticed in the catalog, and `wait` would then owe a resync. Taking
        // the outbox row back in the same transaction leaves no more trace than a rollback does.
        let unqueue = format!("DELETE FROM {} WHERE seq = {}", pipeline.outbox(), pipeline.own_seq());
        for sql in [
            format!("UPDATE {table} SET {value} = {value} + 1 WHERE {key} = {stale}"),
            format!("DELETE FROM {table} WHERE {key} = {alive}"),
        ] {
            pipeline.postgres.batch_execute(&format!("BEGIN; {sql}; {unqueue}; COMMIT")).await?;
        }
        Ok([
            ("missing", missing, "deleted from ClickHouse"),
            ("stale", stale, "updated in PostgreSQL, with no outbox row"),
            ("changed", changed, "updated in ClickHouse"),
            ("extra", extra, "inserted into ClickHouse"),
            ("wrongly_alive", alive, "deleted from PostgreSQL, with no outbox row"),
        ]
        .map(|(kind, key, how)| Fault { kind, key, how }))
    }

    /// Requires that a stream's report names these faults, by kind and key, and nothing else.
    pub fn require_exactly(&self, faults: &[Fault], report: &Json) -> Result<()> {
        let counts = report["differences"].as_object().map(|counts| counts.values());
        let found = counts.and_then(|counts| counts.map(Json::as_u64).sum::<Option<u64>>());
        let is_named =
            |fault: &Fault| report["samples"][fault.kind] == json!([{ self.key: fault.key.to_string() }]);
        ensure!(
            found == Some(faults.len() as u64) && faults.iter().all(is_named) && report["error"].is_null(),
            "expected {} differences, each with its planted key, but the reconciler reported {report}",
            faults.len()
        );
        Ok(())
    }
}
