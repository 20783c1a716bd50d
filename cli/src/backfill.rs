//! `backfill`, with `--list` and `--cancel`.

use serde_json::json;
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_control::loads::{Load, Origin, Step};
use tidemark_control::{Context, Store};
use tidemark_rules::loads::{Phase, Scope};
use tidemark_schemas::postgres::rows::{Bounds, RowQueries};

use crate::arguments::Backfill;
use crate::output::{self, or_dash};

pub async fn run(context: &Context, options: &Backfill) -> Result<()> {
    let (store, stream) = (context.store().await?, options.stream.as_deref());
    match options.cancel {
        Some(id) => cancel(&store, id).await,
        None if options.list => list(&store, stream, options.json).await,
        None => start(&store, stream, options.predicate.as_deref()).await,
    }
}

async fn list(store: &Store, stream: Option<&str>, as_json: bool) -> Result<()> {
    store.survey().await?.select(stream)?;
    let (mut loads, suspensions) = (store.loads().await?, store.suspensions().await?);
    loads.retain(|load| stream.is_none_or(|stream| stream == load.stream));
    let state = |load: &Load| match load.phase() {
        Phase::Failed => "failed",
        _ if suspensions.trouble(&load.stream).is_some() => "suspended",
        Phase::Pending if !load.is_listed => "pending",
        _ => "running",
    };
    if as_json {
        let object = |load: &Load| {
            json!({
                "id": load.id, "stream": load.stream, "reason": load.reason, "where": load.scope.predicate,
                "state": state(load), "rows": load.scanned, "needed": load.is_needed, "error": load.error,
            })
        };
        output::json(&loads.iter().map(object).collect::<Vec<_>>());
    } else if loads.is_empty() {
        output::line("no load is pending");
    } else {
        let row = |load: &Load| {
            let [predicate, error] = [&load.scope.predicate, &load.error]
                .map(|text| or_dash(text.as_ref().map(|it| it.replace('\n', " "))));
            let (id, rows) = (load.id.to_string(), load.scanned.to_string());
            [id, load.stream.clone(), state(load).to_owned(), rows, load.reason.clone(), predicate, error]
        };
        output::table(["ID", "STREAM", "STATE", "ROWS", "REASON", "WHERE", "ERROR"], loads.iter().map(row));
    }
    Ok(())
}

async fn cancel(store: &Store, id: i64) -> Result<()> {
    store.require_installed().await?;
    let load = store.loads().await?.into_iter().find(|load| load.id == id).ok_or_else(|| {
        Error::refused(
            format!("there is no load {id}"),
            "take an ID from `tidemark backfill --list`; it may have ended",
        )
    })?;
    let Load { stream, reason, .. } = &load;
    if load.is_needed {
        return Err(Error::refused(
            format!("without load {id} ({reason}), the copy of stream {stream} would lack rows"),
            format!("stop it for now with `tidemark pause {stream}`, or take the stream out of the file"),
        ));
    }
    store.step_load(&load, Step::Cancelled).await?;
    output::line(format_args!(
        "cancelled load {id} of stream {stream}; the rows that it has queued are still published"
    ));
    Ok(())
}

async fn start(store: &Store, stream: Option<&str>, predicate: Option<&str>) -> Result<()> {
    let survey = store.survey().await?;
    let streams = survey.select(stream)?;
    for stream in &streams {
        stream.blocked().cloned().map_or(Ok(()), Err)?;
        let binding = stream.current();
        let keys = RowQueries::new(binding).keys_to_queue(Bounds { lower: false, upper: false }, predicate);
        // Alone as well as in place, so that a stray parenthesis cannot take it outside its chunk.
        let alone = format!(
            "SELECT FROM {} r WHERE {}",
            binding.source.relation().sql_name(),
            predicate.unwrap_or("true")
        );
        let postgres = store.under(&RowQueries::new(binding).predicate_prelude());
        // Planning takes the table's lock, and without a condition there is nothing to test.
        for query in [keys, alone].into_iter().filter(|_| predicate.is_some()) {
            postgres.query(&format!("EXPLAIN {query}"), &[]).await.map_err(|error| {
                let mend =
                    format!("give --where a SQL condition on: {}", binding.source.relation().column_list());
                let mend = if error.kind == ErrorKind::Busy {
                    "run this again once the lock is free".to_owned()
                } else {
                    mend
                };
                Error::new(error.kind, format!("stream {}: {}", binding.name(), error.problem.cause), mend)
            })?;
        }
    }
    let (transaction, mut started) = (store.begin().await?, Vec::new());
    for stream in streams {
        let scope = Scope { partition: None, predicate: predicate.map(str::to_owned) };
        let name = stream.binding().name();
        started.push(format!(
            "stream {name}: load {}",
            transaction.add_load(name, Origin::Backfill, scope).await?
        ));
    }
    transaction.commit().await?;
    started.iter().for_each(output::line);
    output::line(
        "the producer publishes the rows beside live changes; `tidemark wait` returns when they are served",
    );
    Ok(())
}
