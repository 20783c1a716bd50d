//! Gives the outbox's space back after a backlog, and follows up on what capture could not queue.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tidemark_connect::{ErrorKind, Result};
use tidemark_control::Store;
use tidemark_rules::space::{Step, next_step};

use crate::term::Term;

const INTERVAL: Duration = Duration::from_secs(1);

/// Shares `store` with the trimming.
pub async fn run(term: &Term<'_>, store: &Store) -> Result<Infallible> {
    let (mut emptied, mut complained) = (None, false);
    loop {
        match tend(term, store, &mut emptied).await {
            Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
            Err(error) if error.kind == ErrorKind::Busy => {}
            Err(error) if !std::mem::replace(&mut complained, true) => {
                tracing::error!("the outbox's space cannot be given back: {error}")
            }
            outcome => complained = outcome.is_err(),
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn tend(term: &Term<'_>, store: &Store, emptied: &mut Option<Instant>) -> Result<()> {
    let plan = term.plan.borrow().clone();
    if plan.survey.outbox.mapping.is_some() {
        return Ok(());
    }
    // Before the writers are looked for: one that marks later changes the mark again.
    let state = store.capture_state().await?;
    let Some(found) = state.room else { return Ok(()) };
    if !state.is_followed()
        && !found.is_full
        && store.lack_of_capture().await?.is_none()
        && !store.has_unqueued_writer().await?
    {
        let transaction = store.begin().await?;
        transaction.follow_mark(&state).await?;
        transaction.commit().await?;
        term.news.notify_one();
    }

    let room = found.with_limit(term.producer.config.producer.max_outbox_bytes.as_u64());
    let mut bytes = store.outbox_bytes().await?;
    bytes.rotate_left(room.is_spare.into());
    let backlog = store.head(&plan.survey.outbox).await? - *term.lease.published.borrow();
    let since_emptied = emptied.map_or(Duration::MAX, |at| at.elapsed());
    match next_step(room, bytes, backlog.max(0) as u64, since_emptied) {
        Some(Step::Set(room)) => store.set_room(room).await,
        _ if room != found => store.set_room(room).await,
        Some(Step::Empty) => {
            *emptied = Some(Instant::now());
            store.empty_outbox_table(!room.is_spare).await
        }
        None => Ok(()),
    }
}
