//! What a cluster adds to each request, and the checks that its replicas hold one copy and not several.

use serde::Deserialize;
use tidemark_schemas::clickhouse::cluster::{self, Cluster, READ_SETTINGS};
use tidemark_schemas::clickhouse::literal;

use super::ClickHouse;
use super::tables::Listed;
use crate::{Error, ErrorKind, Result};

/// Sent with every request, whatever it does.
pub(super) fn settings(cluster: Option<&Cluster>) -> Vec<(&'static str, String)> {
    let owned = |(name, value): &(&'static str, &str)| (*name, (*value).to_owned());
    let Some(cluster) = cluster else {
        // A single server ignores it, and ClickHouse Cloud, which replicates every table, needs no more.
        return vec![owned(&READ_SETTINGS[0])];
    };
    let quorum = cluster.quorum.map_or("auto".to_owned(), |replicas| replicas.to_string());
    let writing = [
        ("insert_quorum", &*quorum),
        // Sequential consistency holds only for inserts that take turns.
        ("insert_quorum_parallel", "0"),
        // Below the request's own timeout, so that the server says what it was waiting for.
        ("insert_quorum_timeout", "30000"),
        ("alter_sync", "2"),
        // Waits for every host, and sends no rows, after which a failure could no longer change the status.
        ("distributed_ddl_output_mode", "none"),
    ];
    READ_SETTINGS.iter().chain(&writing).map(owned).collect()
}

/// Which replicas must answer, and have every table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replicas {
    All,
    /// Those that are away, or have yet to be given the tables, are passed over.
    Serving,
}

impl ClickHouse {
    /// Refuses a cluster that cannot hold the copy, or whose replicas do not share its tables.
    ///
    /// `CREATE … IF NOT EXISTS` would give a replica that lacks a table one of its own, with a new UUID and a new
    /// path in Keeper. Rows written there would never reach the others, whose ledger could still vouch for them.
    pub(super) async fn check_replicas(&self, wanted: Replicas) -> Result<()> {
        #[derive(Deserialize)]
        struct Split {
            name: String,
        }
        let Some(cluster) = self.names.cluster() else { return Ok(()) };
        let replicas = self.count_replicas(cluster).await?;
        let sql = format!(
            "SELECT name FROM {} WHERE database = {} AND engine != 'View' AND match(name, '__|^_tidemark_') \
             GROUP BY name HAVING uniqExact(uuid) > 1 OR count() < {} ORDER BY name LIMIT 1 \
             SETTINGS skip_unavailable_shards = {}",
            cluster::of_every_replica(&self.names, "system.tables"),
            literal(self.names.pipeline()),
            if wanted == Replicas::All { replicas } else { 0 },
            u8::from(wanted == Replicas::Serving),
        );
        match self.rows::<Split>(&sql).await?.pop() {
            None => Ok(()),
            // It is also so for a moment while another process makes the table.
            Some(Split { name }) => Err(Error::new(
                ErrorKind::Unavailable,
                format!(
                    "the replicas of cluster {} do not all share table {}",
                    cluster.name,
                    self.table(&name)
                ),
                "give each replica the table under the same UUID, as docs/clusters.md shows",
            )),
        }
    }

    async fn count_replicas(&self, Cluster { name, quorum }: &Cluster) -> Result<u64> {
        #[derive(Deserialize)]
        struct Shard {
            replicas: u64,
        }
        let sql = format!(
            "SELECT count() AS replicas FROM system.clusters WHERE cluster = {} GROUP BY shard_num",
            literal(name)
        );
        let (cause, mend) = match self.rows::<Shard>(&sql).await?[..] {
            [Shard { replicas }] if u64::from(quorum.unwrap_or(0)) <= replicas => return Ok(replicas),
            [Shard { replicas }] => {
                (format!("cluster {name} has only {replicas} replicas"), "lower `quorum` under [clickhouse]")
            }
            [] => (
                format!("ClickHouse has no cluster {name}"),
                "set `cluster` under [clickhouse] to one in system.clusters",
            ),
            _ => (
                format!("cluster {name} has several shards"),
                "define one of a single shard, and name that under [clickhouse]",
            ),
        };
        Err(Error::refused(cause, mend))
    }

    /// Refuses tables that were made under another `cluster` setting, which would be written without a quorum,
    /// or to one replica alone.
    pub(super) fn check_replication(&self, listed: &[Listed]) -> Result<()> {
        let (other, cause) = match self.names.cluster() {
            Some(_) => ("Replacing", "are not replicated, and the file names a cluster"),
            None => ("Replicated", "are replicated, and the file names no cluster"),
        };
        if listed.iter().any(|table| table.name == "_tidemark_ledger" && table.engine_full.starts_with(other))
        {
            return Err(Error::refused(
                format!("the tables of database {} {cause}", self.names.pipeline()),
                "put `cluster` under [clickhouse] back as it was; to change it, run `tidemark uninstall --drop-data` first",
            ));
        }
        Ok(())
    }

    /// What must hold before anything is written.
    pub async fn check_cluster(&self, wanted: Replicas) -> Result<()> {
        self.check_replication(&self.list().await?)?;
        self.check_replicas(wanted).await
    }
}
