//! The configuration, and connections made from it when a command needs them.

use std::path::Path;

use tidemark_connect::Result;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::config::Config;
use tidemark_connect::kafka::{Kafka, KafkaEndpoint};
use tidemark_connect::postgres::PostgresEndpoint;
use tidemark_schemas::binding::Problem;

use crate::matching::is_as_asked;
use crate::store::Store;
use crate::survey::{Survey, Surveyed};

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

    /// For `init --scheduled`. A job that still has the last file must not undo an edit that is being rolled out.
    pub async fn why_init_can_wait(&self) -> Result<Option<&'static str>> {
        let store = self.store().await?;
        let survey = store.survey().await?;
        let named = survey.streams.iter().map(Surveyed::binding).filter(|binding| !binding.spec.is_implied());
        let is_installed = self.config.tables == survey.pipeline.patterns
            && named.clone().count() == self.config.streams.len()
            && named.clone().all(|binding| is_as_asked(&self.config, binding));
        if !is_installed {
            return Ok(Some(
                "the file is not the one that is installed, which takes `tidemark init` without --scheduled",
            ));
        }
        let is_settled =
            |stream: &Surveyed| stream.blocked().is_none() && stream.current().warnings().is_empty();
        let is_settled = survey.streams.iter().all(is_settled)
            && self.unapplied_edit(&survey).is_none()
            && store.uncaptured(&self.config.tables, &survey).await?.is_empty();
        Ok(is_settled.then_some("every table is captured as it is"))
    }

    /// The stages follow what `init` stored, so an edit to the file does nothing until it is run.
    pub fn unapplied_edit(&self, survey: &Survey) -> Option<Problem> {
        let stored = || survey.streams.iter().map(|stream| stream.current());
        let added = self
            .config
            .streams
            .iter()
            .map(|spec| &*spec.name)
            .find(|name| stored().all(|it| it.name() != *name));
        let what = match added.or_else(|| Some(stored().find(|it| !is_as_asked(&self.config, it))?.name())) {
            _ if self.config.tables != survey.pipeline.patterns => "[[tables]]".to_owned(),
            Some(name) => format!("stream {name}"),
            None if self.config.outbox != survey.pipeline.outbox => "[outbox]".to_owned(),
            None => return None,
        };
        Some(Problem::new(
            format!("the file differs from what is installed for {what}"),
            "run `tidemark init`",
        ))
    }
}
