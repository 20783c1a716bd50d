//! What a cluster adds to each request, and the checks that its replicas hold one copy and not several.

use serde::Deserialize;
use tidemark_rules::replicas;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::clickhouse::cluster::{self, Cluster, READ_SETTINGS};
use tidemark_schemas::clickhouse::literal;

use super::ClickHouse;
use super::tables::Listed;
use crate::{Error, ErrorKind, Result};

/// Sent with every request, whatever it does.
pub(super) fn settings(cluster: Option<&Cluster>) -> Vec<(&'static str, &'static str)> {
    if cluster.is_none() {
        // A single server ignores it, and ClickHouse Cloud, which replicates every table, needs no more.
        return vec![READ_SETTINGS[0]];
    }
    let writing = [
        // Sequential consistency holds only for inserts that take turns.
        ("insert_quorum_parallel", "0"),
        // Below the request's own timeout, so that the server says what it was waiting for.
        ("insert_quorum_timeout", "30000"),
        // Waits for every host, and sends no rows, after which a failure could no longer change the status.
        ("distributed_ddl_output_mode", "none"),
    ];
    [READ_SETTINGS, writing].concat()
}

/// Which replicas must answer, and have every table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replicas {
    All,
    /// Those that are away, or have yet to be given the tables, are passed over.
    Serving,
}

impl ClickHouse {
    /// A system table, with the rows of every replica. Each replica has its own, and a request may reach any.
    pub async fn of_every_replica(&self, system_table: &str) -> Result<String> {
        let cluster = match self.names.cluster() {
            Some(cluster) => &cluster.name,
            None if self.abilities().await?.is_cloud => "default",
            None => return Ok(system_table.to_owned()),
        };
        Ok(format!("clusterAllReplicas({}, {system_table})", literal(cluster)))
    }

    /// Returns once every replica has all that was inserted into `table`, which is a plain name.
    pub async fn sync(&self, table: &str) -> Result<()> {
        match cluster::sync(&self.names, table) {
            Some(sql) => self.mutate(&sql).await,
            None => Ok(()),
        }
    }

    pub(super) async fn quorum(&self) -> Result<Option<u64>> {
        let Some(cluster) = self.names.cluster() else { return Ok(None) };
        let count = self.replicas.or_ask(Box::pin(self.count_replicas(cluster))).await?;
        Ok(Some(replicas::quorum(cluster.quorum.map(u64::from), count)))
    }

    /// What the user has given up by choosing a quorum, if anything.
    pub async fn quorum_warning(&self) -> Result<Option<Problem>> {
        let Some(cluster) = self.names.cluster() else { return Ok(None) };
        let count = self.count_replicas(cluster).await?;
        Ok((!replicas::holds_on_every_replica(cluster.quorum.map(u64::from), count)).then(|| {
            Problem::new(
                format!("`quorum` is below the {count} replicas, so one that is catching up can answer without served rows"),
                "remove `quorum` from [clickhouse], or keep readers away from a replica until it has caught up",
            )
        }))
    }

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
            self.of_every_replica("system.tables").await?,
            literal(self.names.database()),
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
                format!("the tables of database {} {cause}", self.names.database()),
                "put `cluster` under [clickhouse] back as it was; to change it, run `tidemark uninstall --drop-data` first",
            ));
        }
        Ok(())
    }
}
