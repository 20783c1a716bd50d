//! Publishes the outbox to Kafka in commit-safe order.
//!
//! A producer stands by until it gets the lease, and then leads for one *term*. Any failure ends the term:
//! the next one makes a new Kafka producer, fences the old one, and reads the last manifest again, so no
//! uncertain outcome is ever built upon.

mod announce;
mod aside;
mod batch;
mod changes;
mod filtered;
mod heartbeat;
mod lead;
mod loader;
mod pacer;
mod plan;
mod publisher;
mod reader;
mod recovery;
mod registry;
mod scan;
mod space;
mod stage;
mod term;
mod trim;

use tidemark_connect::{ErrorKind, Result, metrics};
use tidemark_control::Store;
use tidemark_control::lease::Lease;

pub use crate::registry::Registry;
pub use crate::stage::Producer;

impl Producer {
    async fn stand_by(&self) -> Result<Lease> {
        let standing_by = async {
            // A rolling update ends the leader once a new standby is ready, so that must prove more than PostgreSQL.
            self.kafka.blocking(|kafka| kafka.describe(&kafka.control_topics())).await?;
            tracing::info!("standing by: another producer has the lease");
            self.health.ready();
            Ok(())
        };
        let store = Store::connect_to_primary(&self.postgres, self.kafka.names()).await?;
        Lease::acquire(store, self.config.producer.lease, standing_by).await
    }

    /// Runs until shutdown. It gives up only on a pipeline that it has never found to be set up.
    pub async fn run(mut self) -> Result<()> {
        tracing::info!(
            postgres = self.postgres.shown(),
            kafka = self.kafka.endpoint.shown(),
            "the producer is starting"
        );
        // A counter's first rise shows in a rate only if it was scraped at 0.
        metrics::LEADER.set(0);
        metrics::INCIDENTS.inc_by(0);
        metrics::LAST_INCIDENT.set(0.0);
        self.config.streams.iter().for_each(|stream| lead::export_counters(&stream.name));
        let (mut has_led, mut last_term) = (false, None);
        while let Some(lease) = self.shutdown.run_until_cancelled(self.stand_by()).await {
            let outcome = match lease {
                Ok(lease) => {
                    has_led = true;
                    lead::lead(&self, lease, &mut last_term).await
                }
                Err(error) if error.kind == ErrorKind::NotInitialised && !has_led => return Err(error),
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                self.health.back_off(&error, &self.shutdown).await;
                if error.kind == ErrorKind::Unavailable && !self.shutdown.is_cancelled() {
                    self.kafka.reconnect().await?;
                }
            }
        }
        Ok(())
    }
}
