//! What capture costs the application: pgbench, with the stages stopped.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Options;
use crate::harness::dataset::Dataset;
use crate::harness::figures::{Bound, Figures, Table, number};
use crate::harness::servers::set_wal_level;
use crate::output::{during, indented};
use crate::process::succeed;

const PGBENCH: Table = Table { title: "pgbench", shows_spread: true };
const RATE: &str = "Transactions/s";
const PLAIN: &str = "Neither";
const ONE: &str = "Capture on accounts";
const ALL: &str = "Capture on all three updated tables";
const TABLES: [&str; 3] = ["pgbench_accounts", "pgbench_tellers", "pgbench_branches"];

/// Each has a name, how many of the tables it captures, and a `wal_level`.
const ARMS: [(&str, usize, &str); 4] =
    [(PLAIN, 0, "replica"), (ONE, 1, "replica"), (ALL, 3, "replica"), ("wal_level=logical", 0, "logical")];

async fn pgbench(dataset: &Dataset, arguments: &str) -> Result<String> {
    let mut command = Command::new("pgbench");
    command.args(arguments.split(' ')).arg(&dataset.pipeline.postgres_url);
    Ok(succeed("pgbench", &mut command).await?.stdout)
}

fn figure(report: &str, label: &str) -> Result<f64> {
    let found = report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    found.with_context(|| format!("pgbench printed no `{label}`:\n{report}"))
}

/// Transactions a second, and WAL bytes for each.
async fn measure(dataset: &Dataset, captured: usize) -> Result<(f64, f64)> {
    let pipeline = &dataset.pipeline;
    pgbench(dataset, "-i -q -s 4").await?;
    if captured > 0 {
        pipeline.configure(&TABLES[..captured])?;
        pipeline.run("init", &[0]).await?;
    }
    dataset.settle().await?;
    // The first change to a page after a checkpoint logs all of it, which would drown what capture logs.
    pgbench(dataset, "-n -M prepared -c 4 -j 2 -t 6000").await?;
    let wal = async || {
        let row =
            pipeline.postgres.query_one("SELECT (pg_current_wal_insert_lsn() - '0/0')::float8", &[]).await?;
        anyhow::Ok(row.get::<_, f64>(0))
    };
    let before = wal().await?;
    let report = pgbench(dataset, "-n -M prepared -c 4 -j 2 -T 8").await?;
    let bytes_each = (wal().await? - before) / figure(&report, "actually processed: ")?;
    if captured > 0 {
        let sql = format!(
            "SELECT count(*) = {captured} * (SELECT count(*) FROM pgbench_history) FROM {}",
            pipeline.outbox()
        );
        ensure!(
            pipeline.postgres.query_one(&sql, &[]).await?.get::<_, bool>(0),
            "the outbox lacks some of pgbench's changes"
        );
    }
    Ok((figure(&report, "tps = ")?, bytes_each))
}

pub async fn run(options: &Options, figures: &mut Figures) -> Result<()> {
    for (row, captured, wal_level) in options.in_turns(&ARMS) {
        set_wal_level(wal_level).await?;
        let dataset = Dataset::with_tables(TABLES.map(str::to_owned).into(), "").await?;
        let (rate, bytes_each) = during(*row, measure(&dataset, *captured)).await?;
        indented(format_args!("{row}: {} transactions/s", number(rate)));
        figures.record(PGBENCH, row, RATE, rate);
        figures.record(PGBENCH, row, "WAL bytes each", bytes_each);
        dataset.discard().await?;
    }
    for (row, captured, _) in ARMS {
        let kept = 100.0 * figures.median(PGBENCH, row, RATE) / figures.median(PGBENCH, PLAIN, RATE);
        figures.record(PGBENCH, row, "% kept", kept);
        if captured > 0 {
            figures.target(
                format_args!("pgbench, {}: % kept", row.to_lowercase()),
                kept,
                Bound::AtLeast(90.0),
            );
        }
    }
    set_wal_level("replica").await
}
