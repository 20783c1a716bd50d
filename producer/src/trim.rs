//! Deletes published rows from the outbox, and frees their space.

use std::convert::Infallible;
use std::time::Duration;

use tidemark_connect::{ErrorKind, Result};
use tidemark_control::Store;
use tidemark_rules::Seq;
use tidemark_rules::snapshot::Spent;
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
        match trim(term, store, &plan.survey.outbox, &mut trimmed, &mut dead_rows).await {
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

/// At the end of a term. The next would take the published rows above the settled seq for late, and send them again.
pub async fn finish(term: &Term<'_>, store: &Store) {
    let plan = term.plan.borrow().clone();
    let last_trim = async {
        term.lease.renew().await?;
        trim(term, store, &plan.survey.outbox, &mut store.pipeline().await?.trimmed, &mut 0).await
    };
    if term.untrimmed().is_some_and(|untrimmed| !untrimmed.rows().is_empty()) {
        _ = tokio::time::timeout(INTERVAL, last_trim).await;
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
async fn trim(
    term: &Term<'_>,
    store: &Store,
    outbox: &Outbox,
    trimmed: &mut Seq,
    dead_rows: &mut u64,
) -> Result<()> {
    let published = store.pipeline().await?.published;
    let all = Spent { through: published, settled: published, rows: Vec::new() };
    let Some(Spent { through, settled, rows }) = term.untrimmed().map_or(Some(all), |it| it.due(published))
    else {
        return Ok(());
    };
    while *trimmed < settled
        && let Some((first, _)) =
            store.first_above(outbox, *trimmed).await?.filter(|(first, _)| *first <= settled)
    {
        let through = settled.min(first.saturating_add(CHUNK));
        store.begin().await?.trim(outbox, first - 1, through).await?;
        *dead_rows += (through - first + 1) as u64;
        *trimmed = through;
    }
    *trimmed = settled.max(*trimmed);
    let mut seqs = rows.iter().flat_map(|span| span.after + 1..=span.through).peekable();
    while seqs.peek().is_some() {
        let chunk: Vec<_> = seqs.by_ref().take(CHUNK as usize).collect();
        store.script(&outbox.trim_rows(&chunk)).await?;
        *dead_rows += chunk.len() as u64;
    }
    term.untrimmed().iter_mut().for_each(|untrimmed| untrimmed.forget(through));
    Ok(())
}
