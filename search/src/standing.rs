//! What the sink has recorded of a stream: before a read, how far it is served, and after it, what it lacks.

use std::time::Duration;

use serde::Deserialize;
use tidemark_connect::Error;
use tidemark_connect::clickhouse::{ClickHouse, SERVED, SETTLED};
use tidemark_rules::Seq;
use tidemark_rules::backoff::Backoff;
use tidemark_rules::pins::{self, Unpinnable};
use tidemark_schemas::clickhouse::history::Standing;
use tidemark_schemas::clickhouse::{heartbeats, literal, rows_table};
use tokio::time::Instant;

use crate::{Code, Failure, Result, Stream};

/// Reading the heartbeats costs as much as reading a small scope, and they come only every 2 s.
const VOUCHING_LASTS: Duration = Duration::from_millis(250);

fn expressions(clickhouse: &ClickHouse, stream: &Stream, watermark: Seq) -> Standing {
    clickhouse.history(stream.schema()).standing(&watermark.to_string(), |name| stream.table.uuid_set(&name))
}

/// A served watermark, and when it was seen.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub served: Seq,
    /// Microseconds by ClickHouse's clock.
    clock: i64,
}

/// The served watermark, once every seq up to `at_least` is in the copy. What a pin has is fixed, so for a read that
/// `is_pinned` it is enough that the watermark has got there.
pub async fn served(
    clickhouse: &ClickHouse,
    stream: &Stream,
    at_least: Option<Seq>,
    is_pinned: bool,
    wait: Duration,
) -> Result<Sighting> {
    #[derive(Deserialize)]
    struct Entry {
        partition: i32,
        through: Seq,
        version: u32,
        clock: i64,
    }
    let sql = format!(
        "SELECT partition, through, version, toUnixTimestamp64Micro(now64(6)) AS clock FROM {} \
         WHERE stream = {} AND table_uuid = {} AND partition IN ({SERVED}, {SETTLED}) \
         SETTINGS max_threads = 1, optimize_move_to_prewhere = 0",
        clickhouse.table("_tidemark_ledger"),
        literal(stream.name()),
        literal(&stream.table.uuid)
    );
    let deadline = Instant::now() + wait;
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(100));
    loop {
        // A row for each unmerged part. To have ClickHouse aggregate them takes longer.
        let entries = clickhouse.rows::<Entry>(&sql).await?;
        if entries.iter().any(|entry| entry.version > stream.schema().version) {
            return Err(Error::changed("the stream's columns changed during the request").into());
        }
        let highest =
            |partition| entries.iter().filter(|it| it.partition == partition).max_by_key(|it| it.through);
        let seen = highest(SERVED).map(|entry| Sighting { served: entry.through, clock: entry.clock });
        let settled = highest(SETTLED).filter(|_| !is_pinned).map(|entry| entry.through);
        *stream.last_sighting() = seen;
        let cause = match (seen, at_least) {
            (Some(seen), _) if settled.or(Some(seen.served)) >= at_least => return Ok(seen),
            (_, Some(_)) if Instant::now() < deadline => {
                tokio::time::sleep(backoff.next_delay()).await;
                continue;
            }
            (Some(Sighting { served, .. }), Some(wanted)) if served >= wanted => format!(
                "a transaction with a seq up to {wanted} is still open, or its changes are on their way"
            ),
            (Some(Sighting { served, .. }), Some(wanted)) => {
                format!("the served watermark is {served} and has not reached {wanted}")
            }
            _ => format!("nothing of stream {} is served yet", stream.name()),
        };
        return Err(Failure::new(
            Code::NotServed,
            cause,
            "try again, or see what holds it with `tidemark status`",
        ));
    }
}

/// Refuses a pin that cannot be answered whatever is found after the read.
pub fn check_before(stream: &Stream, pin: Seq, served: Seq) -> Result<()> {
    let floor = stream.table.history.as_ref().map(|_| 0);
    pins::check(pin, served, floor, false).map_err(|reason| refusal(stream, pin, reason))
}

/// Whether the heartbeats call the stream whole. [`check_after`] has the rest.
pub async fn is_vouched_for(clickhouse: &ClickHouse, stream: &Stream) -> Result<bool> {
    if stream.last_vouched_for().is_some_and(|asked| asked.elapsed() < VOUCHING_LASTS) {
        return Ok(true);
    }
    let (asked, condition) =
        (Instant::now(), heartbeats::vouch_for(&clickhouse.names, stream.name(), &stream.table.uuid));
    let is_so = clickhouse.count(&format!("SELECT toUInt64({condition})")).await? != 0;
    *stream.last_vouched_for() = is_so.then_some(asked);
    Ok(is_so)
}

/// Confirms a read that began after `seen`, and says whether it had no gap and no rebuild waiting.
pub async fn check_after(
    clickhouse: &ClickHouse,
    stream: &Stream,
    pin: Option<Seq>,
    seen: Sighting,
) -> Result<bool> {
    #[derive(Deserialize)]
    struct Listed {
        name: String,
        uuid: String,
        total_rows: Option<u64>,
        lowest: Option<Seq>,
    }
    let sql = format!(
        "SELECT name, uuid, total_rows, {} AS lowest FROM system.tables WHERE database = {} \
         AND (startsWith(name, {}) OR name IN ('_tidemark_holes', '_tidemark_parked'))",
        if pin.is_some() { expressions(clickhouse, stream, 0).floor } else { "NULL".to_owned() },
        literal(clickhouse.names.database()),
        literal(&format!("{}__", stream.name())),
    );
    let tables = clickhouse.rows::<Listed>(&sql).await?;
    let history = stream.table.history.iter().filter(|_| pin.is_some());
    let mut uuids =
        history.flat_map(|history| [&history.table_uuid, &history.feed_uuid]).chain([&stream.table.uuid]);
    if !uuids.all(|uuid| tables.iter().any(|table| table.uuid == *uuid)) {
        return Err(Error::changed("the stream's table was replaced during the request").into());
    }
    let (generations, ours) = (format!("{}__rows", stream.name()), rows_table(stream.schema()));
    let is_rebuilt = tables.iter().any(|table| table.name.starts_with(&generations) && table.name != ours);
    let is_outdated = is_rebuilt && has_successor(clickhouse, stream).await?;
    // Most pipelines have never had a gap, which saves a query. A replica's own counts may lag.
    let is_empty = |name| tables.iter().any(|table| table.name == name && table.total_rows == Some(0));
    let has_none = is_empty("_tidemark_holes")
        && is_empty("_tidemark_parked")
        && stream.table.engine.starts_with("ReplacingMergeTree");
    let is_in_gap = !has_none && is_in_gap(clickhouse, stream, pin.unwrap_or(seen.served), seen).await?;
    if let Some(pin) = pin {
        pins::check(pin, seen.served, tables[0].lowest, is_in_gap)
            .map_err(|reason| refusal(stream, pin, reason))?;
    }
    Ok(!is_in_gap && !is_outdated)
}

/// Whether a later generation is being filled. Fails once that has the view, so that search and SQL change over together.
async fn has_successor(clickhouse: &ClickHouse, stream: &Stream) -> Result<bool> {
    let tables = clickhouse.tables().await?;
    if tables.iter().any(|table| table.uuid == stream.table.uuid && table.is_replaced()) {
        return Err(Error::changed("the stream's table was replaced during the request").into());
    }
    Ok(tables.iter().any(|table| table.stream() == stream.name() && table.awaits_swap()))
}

async fn is_in_gap(clickhouse: &ClickHouse, stream: &Stream, watermark: Seq, seen: Sighting) -> Result<bool> {
    #[derive(Deserialize)]
    struct Row {
        is_in_gap: u8,
        last_mended: i64,
    }
    let Standing { is_in_gap, last_mended, .. } = expressions(clickhouse, stream, watermark);
    let sql = format!("SELECT toUInt8({is_in_gap}) AS is_in_gap, {last_mended} AS last_mended");
    // A replay fills a hole without moving the watermark, and the read may have come just too early for it.
    match clickhouse.rows::<Row>(&sql).await?.pop().filter(|row| row.last_mended < seen.clock) {
        Some(row) => Ok(row.is_in_gap != 0),
        None => {
            *stream.last_sighting() = None;
            Err(Error::changed("a hole was closed during the request").into())
        }
    }
}

fn refusal(stream: &Stream, pin: Seq, reason: Unpinnable) -> Failure {
    let again = "take a new pin from the watermark of an unpinned answer";
    let (code, cause, mend) = match reason {
        Unpinnable::NoHistory if stream.schema().serving.pin_retention.is_none() => (
            Code::Unpinnable,
            format!("stream {} keeps no history", stream.name()),
            "set `pin_retention`, and run `tidemark init`",
        ),
        Unpinnable::NoHistory => (
            Code::Unpinnable,
            format!("the history of stream {} is lost or not yet seeded", stream.name()),
            "run `tidemark init`",
        ),
        Unpinnable::Unserved { served } => (
            Code::NotServed,
            format!("pin {pin} is above the served watermark, {served}"),
            "wait for it by also giving it as `at_least`",
        ),
        Unpinnable::Pruned { floor } => (
            Code::Unpinnable,
            format!("pin {pin} is below the retained history, which starts at {floor}"),
            again,
        ),
        Unpinnable::InGap => (
            Code::Unpinnable,
            format!("an event up to pin {pin} was held back, lost or parked"),
            "resolve what `tidemark status` shows, and take a new pin",
        ),
    };
    Failure::new(code, cause, mend)
}
