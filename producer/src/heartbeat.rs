//! Tells the sinks what PostgreSQL says of each stream, and a clone's producer that this one is alive.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use tidemark_connect::{ErrorKind, Result};
use tidemark_control::assess::SourceObserver;
use tidemark_rules::verdict::Reason;
use tidemark_schemas::records::{HEARTBEAT_INTERVAL, Heartbeat};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::term::Term;

/// While a stream is not whole, so that readers soon learn when it is.
const TROUBLED_POLL: Duration = Duration::from_millis(300);

/// A heartbeat has to fit a Kafka record.
const MAX_UNCAPTURED: usize = 1000;

pub async fn run(term: &Term<'_>, heartbeats: mpsc::Sender<Heartbeat>) -> Result<Infallible> {
    let survey = term.plan.borrow().survey.clone();
    let mut observer = SourceObserver::new(term.producer.connect().await?, survey);
    let (mut said, mut due, mut has_news) = (BTreeMap::new(), Instant::now(), false);
    loop {
        match observe(term, &mut observer).await {
            Ok(heartbeat) if has_news || heartbeat.reasons != said || Instant::now() >= due => {
                (said, due) = (heartbeat.reasons.clone(), Instant::now() + HEARTBEAT_INTERVAL);
                // A publisher that has ended reports why.
                _ = heartbeats.send(heartbeat).await;
            }
            Err(error) if error.kind != ErrorKind::Busy && !error.kind.is_stale() => return Err(error),
            _ => {}
        }
        tokio::time::sleep(observer.rest(TROUBLED_POLL).min(HEARTBEAT_INTERVAL)).await;
        has_news = said.is_empty() && tokio::time::timeout_at(due, term.news.notified()).await.is_ok();
    }
}

async fn observe(term: &Term<'_>, observer: &mut SourceObserver) -> Result<Heartbeat> {
    let seen = observer.observe(None).await?;
    if seen.streams.iter().flatten().any(|finding| finding.reason == Reason::Rebuild) {
        observer.store.waive_verification().await?;
    }
    let plan = term.plan.borrow().clone();
    let mut reasons = BTreeMap::new();
    // The sinks take it for the streams and schemas of this term, which the stored ones may have left behind.
    for planned in &plan.streams {
        let schema = &planned.binding().schema;
        let mut streams = observer.survey.streams.iter().zip(&seen.streams);
        let mut found = match streams.find(|(stream, _)| stream.binding().name() == schema.stream) {
            Some((stream, said)) if stream.binding().schema == *schema => seen.of(said).reasons,
            Some(_) => BTreeSet::from([Reason::SchemaChange]),
            None => BTreeSet::from([Reason::NotFed]),
        };
        // The sinks have an earlier schema of it, for which nothing may vouch.
        found.extend(planned.unregistered.as_ref().map(|_| Reason::Stalled));
        reasons.extend((!found.is_empty()).then(|| (schema.stream.clone(), found)));
    }
    Ok(Heartbeat {
        epoch: term.lease.epoch,
        installation: plan.survey.pipeline.installation.clone(),
        server: seen.observed.server,
        observed_at: seen.observed.observed_at,
        head: seen.head,
        reasons,
        uncaptured: seen.uncaptured.into_iter().take(MAX_UNCAPTURED).map(|it| it.stream).collect(),
    })
}
