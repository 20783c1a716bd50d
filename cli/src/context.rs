//! The configuration, and connections made from it when a command needs them.

use std::path::Path;

use tidemark_connect::Result;
use tidemark_connect::clickhouse::{ClickHouse, Table};
use tidemark_connect::config::Config;
use tidemark_connect::kafka::{Kafka, KafkaEndpoint};
use tidemark_connect::postgres::{PostgresEndpoint, Store, Survey};
use tidemark_schemas::binding::Problem;

pub struct Context {
    pub config: Config,
}

impl Context {
    pub fn load(path: &Path) -> Result<Self> {
        Ok(Self { config: Config::load(path)? })
    }

    /// A connection to the primary.
    pub async fn store(&self) -> Result<Store> {
        let store = Store::connect(&PostgresEndpoint::from_environment()?, &self.config.names()).await?;
        store.check_server().await?;
        Ok(store)
    }

    pub fn kafka(&self) -> Result<Kafka> {
        Kafka::new(&KafkaEndpoint::from_environment(&self.config)?)
    }

    pub fn clickhouse(&self) -> Result<ClickHouse> {
        ClickHouse::from_environment(&self.config.names())
    }

    /// The stages follow what `init` stored, so an edit to the file does nothing until it is run.
    pub fn unapplied_edit(&self, survey: &Survey) -> Option<Problem> {
        let stored = || survey.streams.iter().map(|stream| &stream.binding().spec);
        let edited = self.config.streams.iter().find(|spec| !stored().any(|stored| stored == *spec));
        let removed = || stored().find(|stored| !self.config.streams.contains(stored));
        let what = match edited.or_else(removed) {
            Some(spec) => format!("stream {}", spec.name),
            None if self.config.outbox != survey.pipeline.outbox => "[outbox]".to_owned(),
            None => return None,
        };
        Some(Problem::new(
            format!("the file differs from what is installed for {what}"),
            "run `tidemark init`",
        ))
    }
}

/// The tables that the surveyed streams are stored in today.
pub async fn current_tables(clickhouse: &ClickHouse, survey: &Survey) -> Result<Vec<Table>> {
    let is_current = |table: &Table| {
        let schemas = survey.streams.iter().map(|stream| &stream.binding().schema);
        schemas.into_iter().any(|schema| {
            (schema.stream.as_str(), schema.generation) == (table.stream(), table.schema().generation)
        })
    };
    Ok(clickhouse.tables().await?.into_iter().filter(is_current).collect())
}
