//! Deletes published rows from the outbox, and frees their space.

use std::convert::Infallible;
use std::time::Duration;

use tidemark_connect::{ErrorKind, Result};
use tidemark_control::Store;
use tidemark_rules::Seq;
use tidemark_schemas::postgres::outbox::Outbox;

use crate::term::Term;

const INTERVAL: Duration = Duration::from_secs(1);
const CHUNK: Seq = 50_000;
/// Autovacuum comes by once a minute, in which a busy outbox would grow by millions of dead rows.
const VACUUM_AFTER: u64 = 100_000;

pub async fn run(term: &Term<'_>, store: &Store) -> Result<Infallible> {
    let (mut trimmed, mut complained) = (store.pipeline().await?.trimmed, false);
    let (mut dead_rows, mut published) = (0, term.lease.published.subscribe());
    loop {
        // The file keeps the size of the most that it ever held, so a busy outbox does not wait for the clock.
        let chunk_end = published.borrow().saturating_add(CHUNK);
        _ = tokio::time::timeout(INTERVAL, published.wait_for(|published| *published >= chunk_end)).await;
        let plan = term.plan.borrow().clone();
        if !plan.survey.outbox.is_trimmed() || *published.borrow() <= trimmed {
            continue;
        }
        match trim(store, &plan.survey.outbox, &mut trimmed, &mut dead_rows).await {
            Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
            Err(error) if error.kind == ErrorKind::Busy => {}
            // A growing outbox is no reason to stop publishing.
            Err(error) if !std::mem::replace(&mut complained, true) => {
                tracing::error!("the outbox cannot be trimmed: {error}")
            }
            outcome => complained = outcome.is_err(),
        }
        let outbox = &plan.survey.outbox;
        if outbox.mapping.is_none()
            && dead_rows >= VACUUM_AFTER
            && let Err(error) = vacuum(term, store, outbox, trimmed, &mut dead_rows).await
        {
            // Autovacuum is still there.
            tracing::warn!("the outbox was not vacuumed: {error}");
            dead_rows = 0;
        }
    }
}

async fn vacuum(
    term: &Term<'_>,
    store: &Store,
    outbox: &Outbox,
    trimmed: Seq,
    dead_rows: &mut u64,
) -> Result<()> {
    // A vacuum reads the whole index, so under a backlog it waits until half of that is dead.
    if *dead_rows as Seq >= store.head(outbox).await? - trimmed {
        // On a connection that can be given up if it takes too long.
        term.producer.connect().await?.bare(&outbox.vacuum()).await?;
        *dead_rows = 0;
    }
    Ok(())
}

/// Goes no further than PostgreSQL's own copy of the watermark, which is what shows later that Kafka lost data.
async fn trim(store: &Store, outbox: &Outbox, trimmed: &mut Seq, dead_rows: &mut u64) -> Result<()> {
    let published = store.pipeline().await?.published;
    while let Some((first, _)) =
        store.first_above(outbox, *trimmed).await?.filter(|(first, _)| *first <= published)
    {
        let through = published.min(first.saturating_add(CHUNK));
        store.begin().await?.trim(outbox, first - 1, through).await?;
        *dead_rows += (through - first + 1) as u64;
        *trimmed = through;
    }
    *trimmed = published;
    Ok(())
}
