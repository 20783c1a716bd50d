//! Deletes from a ClickHouse table, and verifies that it has.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_schemas::clickhouse::literal;
use tidemark_schemas::clickhouse::versions::Versions;

/// A replay can put versions back between the delete and its verification.
const ATTEMPTS: usize = 3;
const STALL_POLL: Duration = Duration::from_millis(500);
/// The versions that one delete takes, since ClickHouse holds all of their keys in memory.
const MAX_VERSIONS: u64 = 10_000_000;

pub struct Purge<'a> {
    pub clickhouse: &'a ClickHouse,
    pub dry_run: bool,
    pub patience: Duration,
}

impl Purge<'_> {
    /// A condition on ClickHouse's system tables.
    fn is_among(&self, tables: &[impl AsRef<str>]) -> String {
        let tables: Vec<_> = tables.iter().map(|table| literal(table.as_ref())).collect();
        format!(
            "database = {} AND table IN ({})",
            literal(self.clickhouse.names.database()),
            tables.join(", ")
        )
    }

    pub async fn bytes(&self, tables: &[String]) -> Result<u64> {
        let sql =
            format!("SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND {}", self.is_among(tables));
        self.clickhouse.count(&sql).await
    }

    /// A replica that lacked a key's newest version would take the one below it for the last word.
    async fn count(&self, table: &str, from: &str) -> Result<u64> {
        self.clickhouse.sync(table).await?;
        self.clickhouse.count(&format!("SELECT count() FROM {from}")).await
    }

    /// Deletes the versions that a later one covers, and returns how many there were. No newest version is ever among
    /// them, so it does not matter when ClickHouse evaluates that for each part.
    pub async fn delete_covered(&self, table: &str, versions: &Versions) -> Result<u64> {
        let quoted = self.clickhouse.table(table);
        let slices = self.count(table, &versions.covered(&quoted)).await?.div_ceil(MAX_VERSIONS);
        let mut deleted = 0;
        for slice in 0..slices {
            deleted += self.delete(table, &versions.slice(slice, slices).is_covered(&quoted)).await?;
        }
        Ok(deleted)
    }

    /// Returns how many rows met `condition`, once none does. A delete that is left queued is as safe whenever it runs.
    pub async fn delete(&self, table: &str, condition: &str) -> Result<u64> {
        let quoted = self.clickhouse.table(table);
        let doomed = format!("{quoted} WHERE {condition}");
        let found = self.count(table, &doomed).await?;
        if found == 0 || self.dry_run {
            return Ok(found);
        }
        for _ in 0..ATTEMPTS {
            tokio::select! {
                deleted = self.clickhouse.delete(&quoted, condition) => deleted?,
                Err(stalled) = self.watch_for_stall(table) => return Err(stalled),
            }
            if self.count(table, &doomed).await? == 0 {
                return Ok(found);
            }
        }
        let cause = format!("old versions keep coming back into {quoted}");
        Err(Error::new(ErrorKind::Busy, cause, "run it again once the replay has finished"))
    }

    /// ClickHouse queues a mutation without a word while merges are stopped, and would keep us waiting for good.
    async fn watch_for_stall(&self, table: &str) -> Result<Infallible> {
        let (Self { clickhouse, patience, .. }, of_table) = (self, self.is_among(&[table]));
        let merges = clickhouse.of_every_replica("system.merges").await?;
        let mutations = clickhouse.of_every_replica("system.mutations").await?;
        let running = format!("SELECT count() FROM {merges} WHERE {of_table}");
        let left =
            format!("SELECT toUInt64(sum(parts_to_do)) FROM {mutations} WHERE NOT is_done AND {of_table}");
        let (mut last, mut moved) = (0, Instant::now());
        while moved.elapsed() < *patience {
            tokio::time::sleep(STALL_POLL).await;
            let parts = clickhouse.count(&left).await?;
            if parts == 0 || parts != last || clickhouse.count(&running).await? > 0 {
                (last, moved) = (parts, Instant::now());
            }
        }
        Err(Error::refused(
            format!("ClickHouse has not worked on the delete for {patience:?}"),
            format!(
                "run SYSTEM START MERGES {}, or see system.mutations for what holds it; then run this again",
                clickhouse.table(table)
            ),
        ))
    }
}
