//! The demo: pgbench's tables are copied through crashes and compared, then damaged and mended.

mod chat;
mod crashes;
mod pgbench;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use crate::compare::Comparison;
use crate::faults::Victim;
use crate::output::{self, count, during, heading, indented};
use crate::pipeline::{Pipeline, Stages};
use pgbench::{ACCOUNTS_PER_SCALE, KEYED_TABLES, KEYLESS_TABLE};

#[derive(Args)]
pub struct Options {
    /// pgbench's scale: 100,000 accounts for each
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..=1000))]
    scale: u64,
    /// How long pgbench's load runs
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u64).range(10..=86_400))]
    seconds: u64,
    /// Embed the chat example with all-MiniLM-L6-v2, which needs `pip install sentence-transformers`
    #[arg(long)]
    meaning: bool,
}

pub async fn run(options: &Options) -> Result<()> {
    let pipeline = &Pipeline::create("demo").await?;

    heading("1. pgbench makes its tables");
    pgbench::initialise(pipeline, options.scale).await?;

    heading(format_args!("2. Three lines take them all, also {}, which has no key", KEYLESS_TABLE.0));
    indented("$ cat tidemark.toml");
    indented(pipeline.configure_pattern("public.*")?);
    heading("3. Tidemark sets up all three servers, and loads the rows");
    show(pipeline, "init", 0).await?;
    indented("$ tidemark produce & tidemark sink & tidemark wait");
    let began = Instant::now();
    let stages = pipeline.start_stages()?;
    during("loading the existing rows", pipeline.wait(&stages)).await?;
    let (took, loaded) = (began.elapsed(), pgbench::keyed_rows(pipeline).await?);
    indented(format_args!("{} existing rows were served after {took:.1?}", count(loaded)));

    heading("4. pgbench's standard load, while both stages are killed. No reconciler runs");
    let (stages, load) = crashes::run(pipeline, stages, options.seconds).await?;

    heading("5. The demo itself reads every row of both databases");
    compare(pipeline).await?;

    heading("6. Five rows are damaged behind Tidemark's back");
    damage_and_mend(pipeline, &stages, options.scale).await?;

    heading("9. The demo reads every row again");
    let rows = compare(pipeline).await?;
    stages.stop().await?;

    heading("10. examples/chat: scoped search and pinned reads, from an application's own outbox");
    chat::run(options.meaning).await?;

    heading(format_args!("EQUAL: all {} rows, after 2 kills and 5 repairs", count(rows)));
    indented(format_args!("first load  {} rows/s", count(output::rate(loaded, took))));
    indented(load);
    indented("The demo's build is not optimised. `./dev bench` measures a release build.");
    Ok(())
}

/// Runs a command that must exit with `code`, and shows its answer without its progress.
async fn show(pipeline: &Pipeline, arguments: &str, code: i32) -> Result<()> {
    indented(format_args!("$ tidemark {arguments}"));
    let finished = during("running", pipeline.run(arguments, &[code])).await?;
    indented(if finished.stdout.is_empty() { finished.stderr } else { finished.stdout });
    Ok(())
}

/// Returns how many rows were compared.
async fn compare(pipeline: &Pipeline) -> Result<u64> {
    let mut comparisons = Vec::new();
    for (table, key) in KEYED_TABLES.into_iter().chain([KEYLESS_TABLE]) {
        comparisons.push((table, during(table, Comparison::of(pipeline, table, key)).await?));
    }
    let rows = comparisons.iter().map(|(table, seen)| {
        [table.to_string(), count(seen.source_rows), count(seen.copy_rows), count(seen.unmatched)]
    });
    output::table(&["TABLE", "POSTGRESQL", "CLICKHOUSE", "UNMATCHED"], rows);
    comparisons.iter().map(|(table, seen)| seen.require_equal(table).map(|()| seen.source_rows)).sum()
}

async fn damage_and_mend(pipeline: &Pipeline, stages: &Stages, scale: u64) -> Result<()> {
    let (table, key) = KEYED_TABLES[0];
    let victim = Victim { table, key, value: "abalance", rows: scale * ACCOUNTS_PER_SCALE };
    for fault in during("damaging", victim.plant(pipeline)).await? {
        indented(format_args!("account {:>7} is {}", fault.key, fault.how));
    }
    let seen = during("comparing", Comparison::of(pipeline, table, key)).await?;
    ensure!(seen.unmatched > 0, "the demo's own comparison did not see the damage");

    heading("7. The reconciler finds them");
    show(pipeline, "reconcile --once", 1).await?;

    heading("8. It repairs them through the outbox, and the next pass is clean");
    show(pipeline, "reconcile --once --repair", 1).await?;
    pipeline.wait(stages).await?;
    output::line("");
    show(pipeline, "reconcile --once", 0).await
}
