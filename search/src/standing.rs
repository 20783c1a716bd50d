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

/// The served watermark, once it has reached `at_least`.
pub async fn served(
    clickhouse: &ClickHouse,
    stream: &Stream,
    at_least: Option<Seq>,
    wait: Duration,
) -> Result<Seq> {
    #[derive(Deserialize)]
    struct Row {
        served: Option<Seq>,
    }
    let sql = format!("SELECT {} AS served", expressions(clickhouse, stream, 0).served);
    let deadline = Instant::now() + wait;
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(100));
    loop {
        let served = clickhouse.rows::<Row>(&sql).await?.pop().and_then(|row| row.served);
        let cause = match (served, at_least) {
            (Some(served), _) if Some(served) >= at_least => return Ok(served),
            (_, Some(_)) if Instant::now() < deadline => {
                tokio::time::sleep(backoff.next_delay()).await;
                continue;
            }
            (Some(served), Some(wanted)) => {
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

/// Confirms a read that has been made, and says whether it was whole.
pub async fn check_after(
    clickhouse: &ClickHouse,
    stream: &Stream,
    pin: Option<Seq>,
    served: Seq,
) -> Result<bool> {
    #[derive(Deserialize)]
    struct Row {
        lowest: Option<Seq>,
        is_in_gap: u8,
        tables: usize,
    }
    // Without a pin, only the gaps that are still open matter.
    let Standing { floor, is_in_gap, .. } = expressions(clickhouse, stream, pin.unwrap_or(Seq::MAX));
    let history = stream.table.history.iter().filter(|_| pin.is_some());
    let uuids =
        history.flat_map(|history| [&history.table_uuid, &history.feed_uuid]).chain([&stream.table.uuid]);
    let uuids: Vec<_> = uuids.map(|uuid| literal(uuid)).collect();
    let sql = format!(
        "SELECT {} AS lowest, toUInt8({is_in_gap}) AS is_in_gap, \
         (SELECT count() FROM system.tables WHERE database = {} AND toString(uuid) IN ({})) AS tables",
        if pin.is_some() { &floor } else { "NULL" },
        literal(clickhouse.names.pipeline()),
        uuids.join(", ")
    );
    let row = clickhouse.rows::<Row>(&sql).await?.pop().filter(|row| row.tables == uuids.len());
    let row = row.ok_or_else(|| Error::superseded("the stream's table was replaced during the request"))?;
    if let Some(pin) = pin {
        pins::check(pin, served, row.lowest, row.is_in_gap != 0)
            .map_err(|reason| refusal(stream, pin, reason))?;
    }
    Ok(row.is_in_gap == 0)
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
