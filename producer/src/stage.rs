//! What a producer works with, in every term.

use tidemark_connect::Result;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::config::Config;
use tidemark_connect::health::StageHealth;
use tidemark_connect::kafka::{Kafka, KafkaEndpoint};
use tidemark_connect::postgres::PostgresEndpoint;
use tidemark_control::Store;
use tokio_util::sync::CancellationToken;

use crate::registry::Registry;

pub struct Producer {
    pub(crate) config: Config,
    pub(crate) postgres: PostgresEndpoint,
    pub(crate) kafka: Kafka,
    pub(crate) registry: Option<Registry>,
    /// Only read, to pace backfills by what is served.
    pub(crate) clickhouse: Option<ClickHouse>,
    pub(crate) health: StageHealth,
    pub(crate) shutdown: CancellationToken,
}

impl Producer {
    pub fn new(config: &Config, health: StageHealth, shutdown: CancellationToken) -> Result<Self> {
        Ok(Self {
            postgres: PostgresEndpoint::from_environment()?,
            kafka: Kafka::new(&KafkaEndpoint::from_environment(config)?)?,
            registry: Registry::from_environment()?,
            clickhouse: ClickHouse::if_configured(&config.names())?,
            config: config.clone(),
            health,
            shutdown,
        })
    }

    pub(crate) async fn connect(&self) -> Result<Store> {
        Store::connect(&self.postgres, self.kafka.names()).await
    }
}
