//! `parked list`, `parked retry` and `parked drop`.

use std::process::ExitCode;
use std::time::Duration;

use serde_json::json;
use tidemark_connect::clickhouse::{Books, ClickHouse, ParkedRecord, ParkedState, Table};
use tidemark_connect::{Error, Result};
use tidemark_control::assess::{parked_problem, until_reached};
use tidemark_control::{Context, Store, Survey, tables};
use tidemark_rules::Seq;
use tidemark_rules::provenance::Provenance;

use crate::arguments::Parked;
use crate::output::{self, NO};

/// The most records that one command takes. Run it again for more.
const MAX_RECORDS: usize = 100_000;
const MAX_KEY_BYTES: usize = 16 << 20;
const QUEUE_CHUNK: usize = 5_000;

pub async fn run(context: &Context, command: Parked) -> Result<ExitCode> {
    let (store, clickhouse) = (context.store().await?, context.clickhouse()?);
    let survey = store.survey().await?;
    store.check_may_write(&survey.pipeline, &clickhouse, &context.config).await?;
    let tables = tables::current(clickhouse.tables().await?, &survey);
    let waiting = async |ids: &[String]| waiting(&clickhouse, &survey, &tables, ids).await;
    match command {
        Parked::List { stream, json } => list(&waiting(stream.as_slice()).await?, json),
        Parked::Drop { ids, .. } => {
            let records = waiting(&ids).await?;
            delete_older_versions(&clickhouse, &tables, &records).await?;
            clickhouse
                .set_parked(
                    &records.iter().map(|record| (record, 0)).collect::<Vec<_>>(),
                    ParkedState::Dropped,
                )
                .await?;
            output::line(format_args!(
                "dropped {}; a dropped row stays out of the copy until a change or a backfill queues it",
                output::counted(records.len() as u64, "record")
            ));
        }
        Parked::Retry { ids, timeout, .. } => {
            let records = waiting(&ids).await?;
            retry(&store, &clickhouse, &survey, &records, timeout).await?;
            let is_again = |now: &ParkedRecord| {
                records.iter().any(|then| (&then.stream, &then.key) == (&now.stream, &now.key))
            };
            let left: Vec<_> = waiting(&[]).await?.into_iter().filter(is_again).collect();
            output::line(format_args!(
                "retried {} records, and {} are still parked",
                records.len(),
                left.len()
            ));
            if let Some(record) = left.first() {
                output::error(&parked_problem(record).into());
                return Ok(ExitCode::from(NO));
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The waiting records that `ids` name, one by one or by stream. No ids means all of them.
async fn waiting(
    clickhouse: &ClickHouse,
    survey: &Survey,
    tables: &[Table],
    ids: &[String],
) -> Result<Vec<ParkedRecord>> {
    let is_named = |record: &ParkedRecord, id: &String| *id == record.stream || *id == record.id();
    let (mut records, mut page) = (Vec::new(), Vec::new());
    let key_bytes = |records: &[ParkedRecord]| records.iter().map(|record| record.key.len()).sum::<usize>();
    while records.len() < MAX_RECORDS && key_bytes(&records) < MAX_KEY_BYTES {
        page = clickhouse.parked(tables, ParkedState::Waiting, page.last()).await?;
        if page.is_empty() {
            break;
        }
        records.extend(
            page.iter().filter(|record| ids.is_empty() || ids.iter().any(|id| is_named(record, id))).cloned(),
        );
    }
    match ids
        .iter()
        .find(|id| survey.stream(id).is_err() && !records.iter().any(|record| is_named(record, id)))
    {
        Some(unknown) => Err(Error::refused(
            format!("{unknown:?} is neither a stream nor a waiting record"),
            "take an ID from `tidemark parked list`",
        )),
        None => Ok(records),
    }
}

/// The copy is about to pass for whole, so no older version may stand in for a dropped row.
async fn delete_older_versions(
    clickhouse: &ClickHouse,
    tables: &[Table],
    records: &[ParkedRecord],
) -> Result<()> {
    let ledger = clickhouse.ledger().await?;
    for table in tables {
        let own: Vec<_> = records.iter().filter(|record| record.table_uuid == table.uuid).collect();
        for chunk in own.chunks(QUEUE_CHUNK) {
            if let Some(uncovered) =
                clickhouse.uncovered_by(table, chunk, ledger.served(table.schema()).unwrap_or(0)).await?
            {
                clickhouse
                    .mutate(&format!("ALTER TABLE {} DELETE WHERE {uncovered}", table.queries.table()))
                    .await?;
            }
        }
    }
    Ok(())
}

fn list(records: &[ParkedRecord], as_json: bool) {
    if as_json {
        let with_id = |record: &ParkedRecord| {
            let mut object = json!(record);
            object["id"] = record.id().into();
            object
        };
        output::json(&records.iter().map(with_id).collect::<Vec<_>>());
    } else if records.is_empty() {
        output::line("nothing is parked");
    } else {
        let seq = |record: &ParkedRecord| output::or_dash(Some(record.seq).filter(|seq| *seq > 0));
        let row =
            |record: &ParkedRecord| [record.id(), seq(record), record.shown_key(), record.reason.clone()];
        output::table(["ID", "SEQ", "KEY", "REASON"], records.iter().map(row));
    }
}

/// A record that names no row of its stream has nothing to queue, and stays until it is dropped.
async fn retry(
    store: &Store,
    clickhouse: &ClickHouse,
    survey: &Survey,
    records: &[ParkedRecord],
    timeout: Duration,
) -> Result<()> {
    let mut retried: Vec<(&ParkedRecord, Seq)> = Vec::new();
    for binding in survey.streams.iter().map(|stream| stream.binding()) {
        let keyed = records.iter().filter(|record| record.stream == binding.name());
        let keyed: Vec<_> = keyed
            .filter_map(|record| {
                Some((record, record.key_parts().filter(|key| key.len() == binding.schema.key.len())?))
            })
            .collect();
        for chunk in keyed.chunks(QUEUE_CHUNK) {
            let keys: Vec<_> = chunk.iter().map(|(_, key)| key.clone()).collect();
            let seq = store.queue_keys(&survey.outbox, binding, Provenance::Repair, &keys).await?;
            retried.extend(chunk.iter().map(|(record, _)| (*record, seq)));
        }
    }
    let Some(&(_, last)) = retried.last() else { return Ok(()) };
    let mut streams = survey.schemas();
    streams.retain(|schema| retried.iter().any(|(record, _)| record.stream == schema.stream));
    tokio::time::timeout(timeout, until_reached(clickhouse, &streams, Books::covered, last)).await.map_err(
        |_| {
            Error::refused(
                "the keys are queued, but were not served in time",
                "see `tidemark status`, and then `tidemark parked list`",
            )
        },
    )??;
    // The sink closes most of them itself, but not one whose key cannot be carried.
    clickhouse.set_parked(&retried, ParkedState::Superseded).await
}
