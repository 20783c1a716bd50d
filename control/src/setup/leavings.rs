//! `--drop-data`: what Kafka and ClickHouse have of streams that the file no longer asks for.

use std::collections::BTreeSet;

use tidemark_connect::clickhouse::{ClickHouse, Table};
use tidemark_connect::kafka::{ControlRecords, Kafka};
use tidemark_connect::{Error, Result};
use tidemark_schemas::spec::StreamSpec;
use tidemark_schemas::stream::StreamSchema;

use super::{Plan, Report, Reporter};

/// Only these streams' topics are dropped, not all that shares the prefix.
pub(super) fn known<'a>(
    control: &'a ControlRecords,
    tables: &'a [Table],
) -> impl Iterator<Item = &'a StreamSchema> {
    tables.iter().map(|table| &**table.schema()).chain(control.schemas.iter().map(|record| &record.schema))
}

/// Says which archived rows would go with the streams that are not `kept`, and refuses unless that `is_allowed`.
pub(super) async fn check_archives(
    clickhouse: &ClickHouse,
    tables: &[Table],
    kept: &[StreamSpec],
    is_allowed: bool,
    report: Reporter,
) -> Result<()> {
    let streams =
        tables.iter().filter(|table| table.schema().serving.is_archiving || table.schema().has_archive());
    let mut doomed = Vec::new();
    for stream in streams.map(Table::stream).collect::<BTreeSet<_>>() {
        if kept.iter().all(|spec| spec.name != stream) {
            let generations: Vec<_> = tables.iter().filter(|table| table.stream() == stream).collect();
            let rows = clickhouse.archived_rows(&generations).await?;
            doomed.push(format!("{rows} archived rows of stream {stream}"));
        }
    }
    let what = format!("{}, and those of any partition or table that has gone since", doomed.join(", "));
    match (doomed.is_empty(), is_allowed) {
        (true, _) => {}
        (false, true) => report(Report::Note(format!("destroying {what}"))),
        (false, false) => {
            return Err(Error::refused(
                format!("--drop-data would destroy rows that only ClickHouse has: {what}"),
                "back them up (docs/archive.md), then add --drop-archive",
            ));
        }
    }
    Ok(())
}

/// Drops all that the file does not ask for and that no view reads.
pub(super) async fn drop_unwanted(
    (kafka, maker): (&Kafka, &ClickHouse),
    plan: &Plan<'_>,
    control: &ControlRecords,
    report: Reporter,
) -> Result<()> {
    let (tables, installed) = (maker.tables().await?, plan.store.streams().await?);
    for table in tables.iter().filter(|table| table.is_replaced()) {
        maker.drop_stream(table.stream(), table.viewed).await?;
    }
    let in_use = kafka.topics(installed.iter().map(|state| &state.binding.schema));
    let topics: BTreeSet<_> = known(control, &tables).map(|schema| kafka.names().topic_of(schema)).collect();
    let topics: Vec<_> = topics.into_iter().filter(|topic| !in_use.contains(topic)).collect();
    // The topics first: while one exists, a sink that is behind would make its table again.
    if !topics.is_empty() {
        kafka.delete_topics(&topics).await?;
    }
    let is_wanted = |stream: &str| {
        plan.specs.iter().any(|spec| spec.name == stream)
            || installed.iter().any(|it| it.binding.name() == stream)
    };
    let streams: BTreeSet<_> = known(control, &tables).map(|schema| schema.stream.as_str()).collect();
    for stream in streams.into_iter().filter(|stream| !is_wanted(stream)) {
        maker.drop_stream(stream, None).await?;
        report(Report::Done(format!("stream {stream}: its topic and its table are gone")));
    }
    Ok(())
}
