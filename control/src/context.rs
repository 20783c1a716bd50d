//! The configuration, and connections made from it when a command needs them.

use std::path::Path;

use tidemark_connect::Result;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::config::Config;
use tidemark_connect::kafka::{Kafka, KafkaEndpoint};
use tidemark_connect::postgres::PostgresEndpoint;
use tidemark_schemas::binding::Problem;

use crate::store::Store;
use crate::survey::Survey;

pub struct Context {
    pub config: Config,
}

impl Context {
    pub fn load(path: &Path) -> Result<Self> {
        Ok(Self { config: Config::load(path)? })
    }

    /// A connection to the primary.
    pub async fn store(&self) -> Result<Store> {
        Store::connect_to_primary(&PostgresEndpoint::from_environment()?, &self.config.names()).await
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
