//! `backfill` and `replay`.

use std::process::ExitCode;

use tidemark_connect::health::StageHealth;
use tidemark_connect::{Error, Result};
use tidemark_control::Context;
use tidemark_control::assess::hole_problem;
use tidemark_control::loads::Origin;
use tidemark_rules::loads::Scope;
use tidemark_schemas::postgres::rows::{Bounds, RowQueries};
use tidemark_sink::{Sink, replay};
use tokio_util::sync::CancellationToken;

use crate::arguments::Replay;
use crate::output::{self, or_dash};
use crate::progress::Progress;

pub async fn backfill(context: &Context, stream: Option<&str>, predicate: Option<&str>) -> Result<()> {
    let store = context.store().await?;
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
        let postgres = store.under(&survey.outbox.queue_prelude(binding, true));
        for query in [keys, alone] {
            postgres.query(&format!("EXPLAIN {query}"), &[]).await.map_err(|error| {
                let mend =
                    format!("give --where a SQL condition on: {}", binding.source.relation().column_list());
                Error::new(error.kind, format!("stream {}: {}", binding.name(), error.problem.cause), mend)
            })?;
        }
    }
    let transaction = store.begin().await?;
    for stream in streams {
        let scope = Scope { partition: None, predicate: predicate.map(str::to_owned) };
        transaction.add_load(stream.binding().name(), Origin::Backfill, scope).await?;
    }
    transaction.commit().await?;
    output::line(
        "the producer publishes the rows beside live changes; `tidemark wait` returns when they are served",
    );
    Ok(())
}

pub async fn replay(context: &Context, Replay { stream, from, dry_run }: Replay) -> Result<ExitCode> {
    if let Some(unknown) =
        stream.as_ref().filter(|name| !context.config.streams.iter().any(|spec| spec.name == **name))
    {
        let known: Vec<_> = context.config.streams.iter().map(|spec| spec.name.as_str()).collect();
        return Err(Error::refused(
            format!("there is no stream {unknown:?}"),
            format!("choose among: {}", known.join(", ")),
        ));
    }
    // Cancelled from the start, so that the sink's code reports a failure instead of waiting it out.
    let impatient = CancellationToken::new();
    impatient.cancel();
    let sink = Sink::new(&context.config, StageHealth::unwatched("replay"), impatient)?;
    if dry_run {
        let stretches = replay::plan(&sink, from, stream).await?;
        let row = |stretch: &replay::Stretch| {
            let offsets = format!("{}..{}", stretch.offsets.start, stretch.offsets.end);
            let expired = Some(stretch.expired_through).filter(|seq| *seq > 0);
            [
                stretch.stream.clone(),
                stretch.partition.to_string(),
                offsets,
                or_dash(stretch.first_seq),
                or_dash(expired),
            ]
        };
        output::table(
            ["STREAM", "PARTITION", "OFFSETS", "FIRST SEQ", "EXPIRED THROUGH"],
            stretches.iter().map(row),
        );
        let offsets: i64 = stretches.iter().map(|stretch| stretch.offsets.end - stretch.offsets.start).sum();
        output::line(format_args!("would replay up to {offsets} events; nothing was changed"));
        return Ok(ExitCode::SUCCESS);
    }
    context.foreign_copy(true).await.map_or(Ok(()), Err)?;
    let progress = Progress::default();
    let events =
        replay::run(&sink, from, stream, move |done, total| progress.show("replaying", done, total)).await?;
    output::line(format_args!("replayed {events} events"));
    let clickhouse = context.clickhouse()?;
    for hole in clickhouse.open_holes(&clickhouse.tables().await?).await? {
        output::line(format_args!("! {}", hole_problem(&hole)));
    }
    Ok(ExitCode::SUCCESS)
}
