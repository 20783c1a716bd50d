//! The service's reclaiming: one stream at a time, each once its interval has passed.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use tidemark_connect::kafka::Kafka;
use tidemark_connect::{Result, metrics};
use tidemark_control::Store;

use super::Reclaimer;
use crate::Reconciler;

const LOOK_INTERVAL: Duration = Duration::from_secs(60);
/// After a failure, which may have been a costly one.
const RETRY_INTERVAL: Duration = Duration::from_secs(600);

impl Reconciler {
    /// A failure stops no comparison. The metric shows a stream that stays overdue.
    pub(crate) async fn reclaim_when_due(&self) -> Result<Infallible> {
        let interval = self.config.reconciler.reclaim_interval;
        loop {
            let store = self.connect().await?;
            store.require_installed().await?;
            let mut pause = LOOK_INTERVAL;
            let due = self.due_for_reclaim(&store).await?;
            if !due.is_empty() {
                if let Err(error) = Box::pin(self.reclaim(&store, &due)).await {
                    tracing::error!("deleted values could not be removed: {error}");
                }
                if self.due_for_reclaim(&store).await?.iter().any(|stream| due.contains(stream)) {
                    pause = RETRY_INTERVAL;
                }
            }
            drop(store);
            tokio::time::sleep(pause.min(interval)).await;
        }
    }

    async fn due_for_reclaim(&self, store: &Store) -> Result<Vec<String>> {
        let (interval, now) =
            (self.config.reconciler.reclaim_interval.as_secs_f64(), metrics::timestamp(SystemTime::now()));
        let ages = store.seconds_since_reclaim().await?;
        metrics::RECLAIM_DUE.reset();
        for (stream, age) in &ages {
            metrics::RECLAIM_DUE.with_label_values(&[stream]).set(now - age + interval);
        }
        Ok(ages.into_iter().filter(|(_, age)| *age >= interval).map(|(stream, _)| stream).collect())
    }

    async fn reclaim(&self, store: &Store, streams: &[String]) -> Result<()> {
        let (survey, kafka) = (store.survey().await?, self.kafka.as_ref().map(Kafka::new).transpose()?);
        store.check_may_write(&survey.pipeline, &self.clickhouse, &self.config).await?;
        let mut reclaimer =
            Reclaimer::new((store, &survey), &self.clickhouse, kafka, false, self.config.reconciler.patience);
        for stream in streams {
            match reclaimer.stream(stream).await {
                Ok(Some(done)) if done.versions_removed + done.history_removed > 0 => {
                    let (versions, history) = (done.versions_removed, done.history_removed);
                    tracing::info!(stream, versions, history, "removed deleted and overwritten values")
                }
                Ok(_) => {}
                Err(error) => tracing::error!(stream, "deleted values could not be removed: {error}"),
            }
        }
        reclaimer.leftovers().await.map(drop)
    }
}
