//! Keeps a clone or a namesake from writing to, or dropping, another installation's copy.
//!
//! The state, the topics and the ClickHouse tables each record whose they are. [`tidemark_rules::ownership`] compares them.

use std::time::{Duration, Instant, SystemTime};

use serde_json::json;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::config::Config;
use tidemark_connect::kafka::{Kafka, PartitionReader, Reach};
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::ownership::{
    Beat, Claimant, Heard, Home, Listener, Owner, Relation, ServerRun, feeds, relate,
};
use tidemark_schemas::records::{HEARTBEAT_INTERVAL, Manifest};

use crate::context::Context;
use crate::migrations::check_format;
use crate::pipeline::PipelineState;
use crate::store::Store;

const LISTEN_INTERVAL: Duration = Duration::from_millis(250);
const REACH_TIMEOUT: Duration = Duration::from_secs(2);
const WAYS_ON: &str = "if it is a clone, `tidemark uninstall` takes its triggers off and leaves the copy alone; if it \
     replaces that database, as after a restore or pg_upgrade, run `tidemark init --take-over`";
const REPLACE: &str =
    "choose another `name`; to replace that copy with this database's, run `tidemark init --take-over`";

/// A restore gives the outbox a new file and every table a new oid.
const WAS_RESTORED: &str = "SELECT coalesce(bool_and(binding #>> '{source,table,cluster}' NOT IN ('', $1) AND $1 <> '' OR NOT EXISTS \
     (SELECT FROM pg_class WHERE oid::text = binding #>> '{source,table,oid}' OR relfilenode::text = binding #>> '{source,outbox_file}')), false)";

fn another(home: Option<&Home>) -> String {
    format!("another PostgreSQL database{}", home.map_or(String::new(), |home| format!(", {home}")))
}

fn clone_of(here: &Home, original: Option<&Home>) -> Error {
    let cause = format!(
        "this PostgreSQL database, {here}, has a copy of the pipeline that was set up in {}",
        another(original)
    );
    Error::refused(cause, WAYS_ON)
}

fn physical_clone(here: &Home, rival: ServerRun) -> Error {
    let started = SystemTime::UNIX_EPOCH + Duration::from_micros(rival.unsigned_abs());
    let cause = format!(
        "this PostgreSQL database, {here}, is a physical copy of the one that feeds the pipeline, whose server started at {}",
        humantime::format_rfc3339_seconds(started.min(SystemTime::now() + Duration::from_secs(86_400)))
    );
    Error::refused(cause, WAYS_ON)
}

/// `what` is the topics or the tables.
fn check(claimant: &Claimant, owner: Option<&Owner>, what: &str) -> Result<()> {
    match relate(claimant, owner) {
        Relation::Entitled => Ok(()),
        Relation::CloneOf(original) => Err(clone_of(&claimant.here, original.as_ref())),
        Relation::Stranger(Some(home)) if claimant.home.is_some() && home.is(&claimant.here) => {
            Err(Error::refused(
                format!(
                    "the pipeline's {what} belong to another PostgreSQL database, a physical copy of {home} that took over"
                ),
                "run `tidemark uninstall` here, which leaves the copy alone; only `tidemark init --take-over` takes it back",
            ))
        }
        Relation::Stranger(home) => Err(Error::refused(
            format!(
                "the pipeline's {what} belong to {}, and this one is {}",
                another(home.as_ref()),
                claimant.here
            ),
            format!("check TIDEMARK_POSTGRES_URL, or {REPLACE}"),
        )),
    }
}

/// Refuses to store topics in another installation's tables.
pub fn check_feeds(topics: Option<&Owner>, tables: Option<&Owner>) -> Result<()> {
    match topics.zip(tables) {
        Some((topics, tables)) if !feeds(topics, tables) => Err(Error::refused(
            format!(
                "the pipeline's ClickHouse tables belong to {}, and not to the one that feeds these topics",
                another(tables.home.as_ref())
            ),
            format!("check TIDEMARK_CLICKHOUSE_URL, or {REPLACE}"),
        )),
        _ => Ok(()),
    }
}

fn last_manifest(kafka: &Kafka) -> Result<Option<Manifest>> {
    if kafka.describe(&[kafka.names().progress_topic()])?.is_empty() {
        return Ok(None);
    }
    PartitionReader::new(kafka)?.last_manifest(Reach::Decided)
}

/// Where a leader's heartbeats can be heard.
#[derive(Clone, Copy)]
pub enum Ear<'a> {
    /// Only those of this installation: one that has been taken over beats until it is fenced.
    Kafka(&'a Kafka, &'a str),
    ClickHouse(&'a ClickHouse),
}

impl Ear<'_> {
    pub async fn last_beat(self) -> Result<Option<Beat>> {
        match self {
            Self::Kafka(kafka, installation) => {
                let last = kafka.blocking(last_manifest).await?.and_then(|last| last.heartbeat);
                Ok(last.filter(|last| last.installation == installation).map(|last| last.beat()))
            }
            Self::ClickHouse(clickhouse) => clickhouse.last_beat().await,
        }
    }
}

impl Context {
    /// Why the copy is not that of the configured PostgreSQL, for what also works without one. With `listens`, it takes
    /// the time to tell an unmarked physical clone.
    pub async fn foreign_copy(&self, listens: bool) -> Option<Error> {
        let store = tokio::time::timeout(REACH_TIMEOUT, self.store()).await.ok()?.ok()?;
        let (state, clickhouse) = (store.installed().await.ok()??, self.clickhouse().ok()?);
        let check = async {
            store.check_is_original(&state).await?;
            store.check_owns_tables(&state, clickhouse.owner().await?.as_ref()).await?;
            if listens {
                store.check_no_rival(Ear::ClickHouse(&clickhouse), &self.config).await
            } else {
                Ok(())
            }
        };
        check.await.err().filter(|error| error.kind == ErrorKind::Refused && error.server.is_none())
    }
}

impl Store {
    async fn here(&self) -> Result<Home> {
        let sql = "SELECT oid, datname::text, coalesce(to_regclass($1)::oid, 0) FROM pg_database WHERE datname = current_database()";
        let row = self.one(sql, &[&format!("{}.pipeline", self.schema)]).await?;
        Ok(Home {
            system: self.system_identifier().await?,
            oid: row.get(0),
            name: row.get(1),
            table: row.get(2),
        })
    }

    /// This run of the server, and its clock.
    pub async fn now(&self) -> Result<Beat> {
        let sql = "SELECT (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8, \
             (extract(epoch FROM clock_timestamp()) * 1000)::int8";
        let row = self.one(sql, &[]).await?;
        Ok(Beat { server: row.get(0), observed_at: row.get(1) })
    }

    pub(crate) async fn claimant(&self, state: Option<&PipelineState>) -> Result<Claimant> {
        let here = self.here().await?;
        let looks_copied = match state {
            Some(PipelineState { home: None, .. }) => {
                let (sql, system) =
                    (format!("{WAS_RESTORED} FROM {}.streams", self.schema), here.system.clone());
                // Oids are drawn in turn, so a table that is older than its database came with a template.
                here.table < here.oid || self.one(&sql, &[&system.unwrap_or_default()]).await?.get(0)
            }
            _ => false,
        };
        let (installation, home) =
            state.map(|state| (state.installation.clone(), state.home.clone())).unzip();
        Ok(Claimant { here, installation, home: home.flatten(), looks_copied })
    }

    /// Refuses a database that its own state shows to be a clone.
    pub(crate) async fn check_is_original(&self, state: &PipelineState) -> Result<()> {
        let here = self.here().await?;
        match (&state.home, state.rival) {
            (Some(home), _) if !home.is(&here) => Err(clone_of(&here, Some(home))),
            (_, Some(rival)) => Err(physical_clone(&here, rival)),
            _ => Ok(()),
        }
    }

    /// Refuses a database that has no pipeline, one in another format, and a clone.
    pub async fn require_installed(&self) -> Result<PipelineState> {
        let state = self.installed().await?.ok_or_else(|| self.not_set_up())?;
        check_format(&state)?;
        self.check_places(&state)?;
        self.check_is_original(&state).await.map(|()| state)
    }

    pub async fn check_owns_topics(
        &self,
        state: Option<&PipelineState>,
        owner: Option<&Owner>,
    ) -> Result<()> {
        check(&self.claimant(state).await?, owner, "topics")
    }

    pub(crate) async fn check_owns_tables(&self, state: &PipelineState, owner: Option<&Owner>) -> Result<()> {
        check(&self.claimant(Some(state)).await?, owner, "ClickHouse tables")
    }

    /// For whatever changes ClickHouse's tables on PostgreSQL's word.
    pub async fn check_may_write(
        &self,
        state: &PipelineState,
        clickhouse: &ClickHouse,
        config: &Config,
    ) -> Result<()> {
        self.check_owns_tables(state, clickhouse.owner().await?.as_ref()).await?;
        self.check_no_rival(Ear::ClickHouse(clickhouse), config).await
    }

    /// A producer of format 1 has no heartbeats, so until the upgrade a physical clone is known only by having missed
    /// what its original published.
    async fn check_remembers(&self, kafka: &Kafka) -> Result<()> {
        if self.installed().await?.is_none_or(|state| state.home.is_some() || state.intent.epoch == 0) {
            return Ok(());
        }
        // In this order, since an intent comes before its manifest.
        let (last, state) = (kafka.blocking(last_manifest).await?, self.pipeline().await?);
        let Some(last) = last.filter(|last| last.watermark > 0 && last.mark() > state.intent) else {
            return Ok(());
        };
        let cause = format!(
            "this PostgreSQL database, {}, is a physical copy of the one that feeds the pipeline, or has gone back in time: \
             it does not remember publishing seq {}",
            self.here().await?,
            last.watermark
        );
        Err(Error::refused(cause, WAYS_ON))
    }

    /// Returns at once if the last heartbeat is this server's, and otherwise listens for a lease.
    async fn rival(&self, ear: Ear<'_>, config: &Config) -> Result<Option<ServerRun>> {
        if let Ear::Kafka(kafka, _) = ear {
            self.check_remembers(kafka).await?;
        }
        let lease = config.producer.lease.max(HEARTBEAT_INTERVAL * 5 / 2);
        let led_at = self.installed().await?.and_then(|state| state.led_at);
        let (mut listener, began) = (Listener::new(self.now().await?, led_at, lease), Instant::now());
        loop {
            let last = ear.last_beat().await?;
            match listener.hear(began.elapsed(), last) {
                Heard::Nobody => return Ok(None),
                Heard::Rival(server) => return Ok(Some(server)),
                Heard::Undecided => tokio::time::sleep(LISTEN_INTERVAL).await,
            }
        }
    }

    pub(crate) async fn check_no_rival(&self, ear: Ear<'_>, config: &Config) -> Result<()> {
        match self.rival(ear, config).await? {
            Some(rival) => Err(physical_clone(&self.here().await?, rival)),
            None => Ok(()),
        }
    }

    /// For a producer, before it fences. A clone is marked as one, or it would take over at the original's next pause.
    pub async fn yield_to_rival(&self, ear: Ear<'_>, config: &Config) -> Result<()> {
        let Some(rival) = self.rival(ear, config).await? else { return Ok(()) };
        self.query(&format!("UPDATE {}.pipeline SET rival = $1", self.schema), &[&rival]).await?;
        Err(physical_clone(&self.here().await?, rival))
    }

    /// Records this database as the pipeline's home. With `is_successor` it also gets an id that its original does not have.
    pub async fn settle(&self, is_successor: bool) -> Result<Owner> {
        let sql = format!(
            "UPDATE {}.pipeline SET home = $1, rival = NULL, led_at = CASE WHEN $2 THEN now() ELSE led_at END, \
             installation = CASE WHEN $2 THEN gen_random_uuid() ELSE installation END RETURNING installation::text",
            self.schema
        );
        let here = self.here().await?;
        let installation = self.one(&sql, &[&json!(here), &is_successor]).await?.get(0);
        Ok(Owner { installation, home: Some(here) })
    }

    /// Whether `init` may write, and `--drop-data` drop, the topics and the tables.
    pub(crate) async fn check_may_set_up(
        &self,
        config: &Config,
        (kafka, of_topics): (&Kafka, Option<&Owner>),
        (clickhouse, has_tables): (&ClickHouse, bool),
    ) -> Result<()> {
        let (state, of_tables) = (self.installed().await?, clickhouse.owner().await?);
        // A clone that was given servers of its own takes nothing from anyone.
        if let Some(state) = state.as_ref().filter(|_| has_tables || of_topics.is_some()) {
            self.check_is_original(state).await?;
        }
        let claimant = self.claimant(state.as_ref()).await?;
        check(&claimant, of_topics, "topics")?;
        // Tables follow the topics that feed them, and empty bookkeeping is nobody's.
        let is_fed_by_topics =
            of_topics.zip(of_tables.as_ref()).is_some_and(|(topics, tables)| feeds(topics, tables));
        if has_tables && !is_fed_by_topics {
            check(&claimant, of_tables.as_ref(), "ClickHouse tables")?;
            let has_streams = state.is_some() && !self.streams().await?.is_empty();
            if of_tables.is_none() && of_topics.is_none() && !has_streams {
                let name = self.names.pipeline();
                let cause = format!(
                    "ClickHouse has the tables of a pipeline {name:?} that neither this PostgreSQL database nor this Kafka knows"
                );
                return Err(Error::refused(cause, REPLACE));
            }
        }
        let listen = |ear| self.check_no_rival(ear, config);
        let installation = claimant.installation.as_deref().unwrap_or_default();
        tokio::try_join!(listen(Ear::Kafka(kafka, installation)), listen(Ear::ClickHouse(clickhouse)))
            .map(drop)
    }
}
