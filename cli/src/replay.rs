//! `replay`.

use std::process::ExitCode;

use tidemark_connect::health::StageHealth;
use tidemark_connect::{Result, repeat_if_stale};
use tidemark_control::Context;
use tidemark_control::assess::hole_problem;
use tidemark_sink::{Sink, replay};
use tokio_util::sync::CancellationToken;

use crate::arguments::Replay;
use crate::output::{self, or_dash};
use crate::progress::Progress;

pub async fn run(context: &Context, Replay { stream, from, dry_run }: Replay) -> Result<ExitCode> {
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
    let attempt = || {
        let progress = Progress::default();
        replay::run(&sink, from, stream.clone(), move |done, total| progress.show("replaying", done, total))
    };
    let events = repeat_if_stale(attempt().await, attempt).await?;
    output::line(format_args!("replayed {events} events"));
    let clickhouse = context.clickhouse()?;
    for hole in clickhouse.open_holes(&clickhouse.tables().await?).await? {
        output::line(format_args!("! {}", hole_problem(&hole)));
    }
    Ok(ExitCode::SUCCESS)
}
