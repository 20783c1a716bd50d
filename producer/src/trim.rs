//! Deletes published rows from the outbox.

use std::convert::Infallible;
use std::time::Duration;

use tidemark_connect::postgres::Store;
use tidemark_connect::{ErrorKind, Result};
use tidemark_rules::Seq;
use tidemark_schemas::postgres::outbox::Outbox;

use crate::term::Term;

const INTERVAL: Duration = Duration::from_secs(1);
const CHUNK: Seq = 50_000;

pub async fn run(term: &Term<'_>) -> Result<Infallible> {
    let store = term.producer.connect().await?;
    let (mut trimmed, mut complained) = (store.pipeline().await?.trimmed, false);
    loop {
        tokio::time::sleep(INTERVAL).await;
        let plan = term.plan.borrow().clone();
        if !plan.survey.outbox.is_trimmed() || *term.lease.published.borrow() <= trimmed {
            continue;
        }
        match trim(&store, &plan.survey.outbox, &mut trimmed).await {
            Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
            // A growing outbox is no reason to stop publishing.
            Err(error) if !std::mem::replace(&mut complained, true) => {
                tracing::error!("the outbox cannot be trimmed: {error}")
            }
            outcome => complained = outcome.is_err(),
        }
    }
}

/// Goes no further than PostgreSQL's own copy of the watermark, which is what shows later that Kafka lost data.
async fn trim(store: &Store, outbox: &Outbox, trimmed: &mut Seq) -> Result<()> {
    let published = store.pipeline().await?.published;
    while let Some((first, _)) =
        store.first_above(outbox, *trimmed).await?.filter(|(first, _)| *first <= published)
    {
        let through = published.min(first.saturating_add(CHUNK));
        let note = format!("UPDATE {}.pipeline SET trimmed = greatest(trimmed, {through})", store.schema);
        // The note locks the lease's row, so it goes in one message with the commit.
        store.begin().await?;
        if let Err(error) = store.script(&outbox.trim(first - 1, through)).await {
            return Err(error.after_cleanup(store.rollback().await));
        }
        store.commit_with(&note).await?;
        *trimmed = through;
    }
    *trimmed = published;
    Ok(())
}
