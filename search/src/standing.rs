//! What the books say of a stream: before a read, how far it is served, and after it, what it lacks.

use std::time::Duration;

use serde::Deserialize;
use tidemark_connect::Error;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_rules::Seq;
use tidemark_rules::backoff::Backoff;
use tidemark_rules::pins::{self, Unpinnable};
use tidemark_schemas::clickhouse::history::Standing;
use tidemark_schemas::clickhouse::literal;
use tokio::time::Instant;

use crate::{Code, Failure, Result, Stream};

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

/// The served watermark, once it has reached `at_least`.
pub async fn served(
    clickhouse: &ClickHouse,
    stream: &Stream,
    at_least: Option<Seq>,
    wait: Duration,
) -> Result<Sighting> {
    #[derive(Deserialize)]
    struct Row {
        served: Option<Seq>,
        clock: i64,
    }
    let served = expressions(clickhouse, stream, 0).served;
    let sql = format!("SELECT {served} AS served, toUnixTimestamp64Micro(now64(6)) AS clock");
    let deadline = Instant::now() + wait;
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(100));
    loop {
        let row = clickhouse.rows::<Row>(&sql).await?.pop();
        let seen = row.and_then(|row| Some(Sighting { served: row.served?, clock: row.clock }));
        *stream.last_sighting() = seen;
        let cause = match (seen, at_least) {
            (Some(seen), _) if Some(seen.served) >= at_least => return Ok(seen),
            (_, Some(_)) if Instant::now() < deadline => {
                tokio::time::sleep(backoff.next_delay()).await;
                continue;
            }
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

/// Refuses a pin that cannot be answered whatever the books go on to say.
pub fn check_before(stream: &Stream, pin: Seq, served: Seq) -> Result<()> {
    let floor = stream.table.history.as_ref().map(|_| 0);
    pins::check(pin, served, floor, false).map_err(|reason| refusal(stream, pin, reason))
}

/// Whether an event up to `watermark` is missing from a read that began after `seen`. It can be asked beside the
/// read, since a gap is recorded before the served watermark passes it.
pub async fn is_in_gap(
    clickhouse: &ClickHouse,
    stream: &Stream,
    watermark: Seq,
    seen: Sighting,
) -> Result<bool> {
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
            Err(Error::superseded("a hole was closed during the request").into())
        }
    }
}

/// Confirms that a read which has been made was of the very tables that the books speak of, and gives the floor.
pub async fn floor_after(clickhouse: &ClickHouse, stream: &Stream, is_pinned: bool) -> Result<Option<Seq>> {
    #[derive(Deserialize)]
    struct Row {
        lowest: Option<Seq>,
        tables: usize,
    }
    let history = stream.table.history.iter().filter(|_| is_pinned);
    let uuids =
        history.flat_map(|history| [&history.table_uuid, &history.feed_uuid]).chain([&stream.table.uuid]);
    let uuids: Vec<_> = uuids.map(|uuid| literal(uuid)).collect();
    let sql = format!(
        "SELECT {} AS lowest, count() AS tables FROM system.tables WHERE database = {} AND toString(uuid) IN ({})",
        if is_pinned { expressions(clickhouse, stream, 0).floor } else { "NULL".to_owned() },
        literal(clickhouse.names.pipeline()),
        uuids.join(", ")
    );
    let row = clickhouse.rows::<Row>(&sql).await?.pop().filter(|row| row.tables == uuids.len());
    Ok(row.ok_or_else(|| Error::superseded("the stream's table was replaced during the request"))?.lowest)
}

pub fn check_after(
    stream: &Stream,
    pin: Seq,
    served: Seq,
    floor: Option<Seq>,
    is_in_gap: bool,
) -> Result<()> {
    pins::check(pin, served, floor, is_in_gap).map_err(|reason| refusal(stream, pin, reason))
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
            format!("an event up to pin {pin} was lost or parked"),
            "mend what `tidemark status` shows, and take a new pin",
        ),
    };
    Failure::new(code, cause, mend)
}
