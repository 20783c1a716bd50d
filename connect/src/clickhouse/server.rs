//! Asks the server what it can do, and refuses one that cannot hold the copy.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, try_join_all};
use serde::Deserialize;
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::literal;
use tokio::sync::Mutex;

use super::{ClickHouse, Replicas};
use crate::{Error, Result};

const OLDEST: [u32; 2] = [24, 8];
/// How long an answer is remembered. A server can be upgraded, or gain a replica, under a running stage.
const MEMORY: Duration = Duration::from_secs(10);
/// Requests at once, each on a connection of its own, by which a load balancer gives away its servers.
const KNOCKS: usize = 8;

/// `Time64` and the indexes count only where they are on by default: before that they were experiments.
const ABILITIES: &str = "SELECT version() AS version, \
     toBool((SELECT count() FROM system.data_type_families WHERE name = 'Time64') > 0 \
     AND countIf(name = 'enable_time_time64_type' AND (value = '0' OR `default` = '0')) = 0) AS has_time, \
     toBool(toYear(addDays(toDate32('1900-01-01'), -1)) = 1899 \
     AND toYear(fromUnixTimestamp64Micro(toInt64(253402300799999999), 'UTC')) = 9999) AS has_all_years, \
     toBool(countIf(name = 'use_skip_indexes_if_final_exact_mode')) AS skips_exactly, \
     toBool(countIf(name = 'enable_full_text_index' AND value = '1' AND `default` = '1')) AS has_text_index, \
     toBool(countIf(name = 'enable_vector_similarity_index' AND value = '1' AND `default` = '1')) AS has_vector_index, \
     toBool(countIf(name = 'allow_experimental_correlated_subqueries')) AS has_correlation, \
     toBool(countIf(name = 'cloud_mode' AND value = '1')) AS is_cloud FROM system.settings";

#[derive(Clone, Debug, Deserialize)]
pub struct Abilities {
    pub version: String,
    has_time: bool,
    has_all_years: bool,
    skips_exactly: bool,
    has_text_index: bool,
    has_vector_index: bool,
    /// Correlated subqueries.
    pub has_correlation: bool,
    /// ClickHouse Cloud, which replicates every table by itself.
    pub(super) is_cloud: bool,
}

impl Abilities {
    /// That of a new table.
    pub fn dialect(&self) -> Dialect {
        Dialect {
            has_time: self.has_time,
            has_all_years: self.has_all_years,
            skips_exactly: self.skips_exactly,
            has_text_index: self.has_text_index,
            has_vector_index: self.has_vector_index,
        }
    }
}

/// A recent answer, shared by a client's clones.
#[derive(Clone)]
pub(super) struct Remembered<T>(Arc<Mutex<Option<(Instant, T)>>>);

impl<T: Clone> Remembered<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub async fn or_ask(&self, ask: BoxFuture<'_, Result<T>>) -> Result<T> {
        if let Some((_, answer)) = self.0.lock().await.as_ref().filter(|(at, _)| at.elapsed() < MEMORY) {
            return Ok(answer.clone());
        }
        let answer = ask.await?;
        *self.0.lock().await = Some((Instant::now(), answer.clone()));
        Ok(answer)
    }
}

impl ClickHouse {
    /// Refuses a server that is too old.
    pub async fn abilities(&self) -> Result<Abilities> {
        self.abilities.or_ask(Box::pin(self.ask_abilities())).await
    }

    async fn ask_abilities(&self) -> Result<Abilities> {
        #[derive(Deserialize)]
        struct Version {
            version: String,
        }
        // By itself, since an old server might not understand the other question.
        let Version { version } = self.one("SELECT version() AS version").await?;
        let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
        if numbers[..] < OLDEST[..] {
            return Err(Error::refused(
                format!("ClickHouse at {} is version {version}", self.shown()),
                format!("upgrade it to {}.{} or later", OLDEST[0], OLDEST[1]),
            ));
        }
        self.one(ABILITIES).await
    }

    /// What must hold before anything is written.
    pub async fn check_server(&self, wanted: Replicas) -> Result<()> {
        if !self.abilities().await?.is_cloud {
            self.check_database_engine().await?;
            if self.names.cluster().is_none() {
                self.check_is_one_server().await?;
            }
        }
        self.check_profile().await?;
        self.check_replication(&self.list().await?)?;
        self.check_replicas(wanted).await
    }

    /// The books are tied to tables' UUIDs. A Replicated database would give each replica a table of the same UUID,
    /// with rows of its own.
    async fn check_database_engine(&self) -> Result<()> {
        #[derive(Deserialize)]
        struct Database {
            engine: String,
        }
        let name = self.names.database();
        let sql = format!("SELECT engine FROM system.databases WHERE name = {}", literal(name));
        match self.rows::<Database>(&sql).await?.pop() {
            Some(Database { engine }) if engine != "Atomic" => Err(Error::refused(
                format!("ClickHouse's database {name} has the {engine} engine, and Tidemark needs Atomic"),
                "drop it, or give the pipeline another name; for replicas, set `cluster` under [clickhouse]",
            )),
            _ => Ok(()),
        }
    }

    async fn check_is_one_server(&self) -> Result<()> {
        #[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
        struct Identity {
            host: String,
            uuid: String,
        }
        let knock = |_| self.one::<Identity>("SELECT hostName() AS host, serverUUID() AS uuid");
        let servers: BTreeSet<_> = try_join_all((0..KNOCKS).map(knock)).await?.into_iter().collect();
        if servers.len() == 1 {
            return Ok(());
        }
        let hosts: Vec<_> = servers.into_iter().map(|server| server.host).collect();
        Err(Error::refused(
            format!(
                "ClickHouse at {} is several servers ({}), over which rows would scatter",
                self.shown(),
                hosts.join(", ")
            ),
            "set `cluster` under [clickhouse], or point TIDEMARK_CLICKHOUSE_URL at one server",
        ))
    }
}
