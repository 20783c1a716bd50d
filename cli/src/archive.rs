//! `archive`.

use serde_json::json;
use tidemark_connect::Result;
use tidemark_control::Context;
use tidemark_reconciler::Reconciler;

use crate::arguments::Archive;
use crate::output::{self, counted};

pub async fn run(context: &Context, command: Archive) -> Result<()> {
    match command {
        Archive::List { stream, json } => list(context, stream.as_deref(), json).await?,
        Archive::Erase { stream, condition, dry_run } => {
            let rows =
                Box::pin(Reconciler::new(&context.config)?.erase(&stream, &condition, dry_run)).await?;
            let rows = counted(rows, "archived row");
            output::line(match dry_run {
                true => format!("would erase {rows}; nothing was changed"),
                false => format!(
                    "erased {rows}; their values leave the disk with the next reclaim, or now with `tidemark reclaim {stream}`"
                ),
            });
        }
        Archive::Accept { stream } => {
            let store = context.store().await?;
            store.survey().await?.stream(&stream)?;
            output::line(match store.accept_archive_loss(&stream).await? {
                true => format!("stream {stream}: its archive counts as whole, as it is"),
                false => format!("stream {stream}: nothing is known to be missing from its archive"),
            });
        }
    }
    Ok(())
}

/// It goes by ClickHouse alone, which also has the archives of streams that were removed.
async fn list(context: &Context, stream: Option<&str>, as_json: bool) -> Result<()> {
    let (clickhouse, mut ranges) = (context.clickhouse()?, Vec::new());
    let mut tables = clickhouse.tables().await?;
    if let Some(unknown) = stream.filter(|stream| tables.iter().all(|table| table.stream() != *stream)) {
        return Err(tidemark_control::no_such_stream(
            unknown,
            tables.iter().map(|table| table.stream()).collect(),
        ));
    }
    tables.retain(|it| {
        !it.awaits_swap() && !it.is_replaced() && stream.is_none_or(|stream| stream == it.stream())
    });
    for table in &tables {
        for range in &table.schema().serving.archive {
            let rows = clickhouse.count(&table.queries.count_archived([range])).await?;
            ranges.push((table.stream(), rows, range.through, range.bounds.to_string()));
        }
    }
    if as_json {
        let object = |(stream, rows, through, bounds)| json!({"stream": stream, "rows": rows, "through": through, "bounds": bounds});
        output::json(&ranges.into_iter().map(object).collect::<Vec<_>>());
    } else if ranges.is_empty() {
        output::line("nothing is archived");
    } else {
        let row = |(stream, rows, through, bounds): (&str, u64, i64, String)| {
            [stream.to_owned(), rows.to_string(), through.to_string(), bounds]
        };
        output::table(["STREAM", "ROWS", "THROUGH SEQ", "BOUNDS"], ranges.into_iter().map(row));
    }
    Ok(())
}
