//! Finishes rebuilds: gives the views to a new generation once it is whole, and then drops the earlier ones.
//!
//! It goes by what ClickHouse has, so any sink takes up a swap that another began.

use std::convert::Infallible;
use std::time::Duration;

use tidemark_connect::Result;
use tidemark_connect::clickhouse::Table;

use crate::Sink;
use crate::suspensions::Suspensions;
use crate::targets::Targets;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// For queries that have read the old view's definition, and have yet to open its table.
const DROP_GRACE: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub async fn run(sink: &Sink, targets: &Targets, suspensions: &Suspensions) -> Infallible {
    let finish = async |table: &Table| {
        let mut is_ready = false;
        while let Err(error) = finish(sink, table, suspensions, &mut is_ready).await {
            tracing::warn!(stream = table.stream(), "its rebuild cannot be finished: {error}");
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    };
    let rebuilt = targets.streams.iter().filter(|target| target.has_predecessor);
    futures_util::future::join_all(rebuilt.map(|target| finish(&target.table)).collect::<Vec<_>>()).await;
    std::future::pending().await
}

async fn finish(sink: &Sink, ours: &Table, suspensions: &Suspensions, is_ready: &mut bool) -> Result<()> {
    let clickhouse = &sink.clickhouse;
    // Once: a swap that has failed is itself a reason against the stream.
    while ours.awaits_swap() && !*is_ready {
        tokio::time::sleep(LOOK_INTERVAL).await;
        *is_ready = clickhouse.is_ready_to_serve(ours).await?;
    }
    let maker = clickhouse.maker().await?;
    // A later schema means that this session is about to end.
    let Some(table) = &maker.still_latest(ours).await? else { return Ok(()) };
    if table.awaits_swap() {
        let swapped = maker.swap(table).await;
        suspensions.note_swap(table.stream(), &swapped);
        swapped?;
        tracing::info!(
            stream = table.stream(),
            generation = table.schema().generation,
            "the new generation serves"
        );
    }
    suspensions.note_swap(table.stream(), &Ok(()));
    tokio::time::sleep(DROP_GRACE).await;
    maker.drop_stream(table.stream(), Some(table.schema().generation)).await
}
