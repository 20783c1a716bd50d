//! What capture costs the application: pgbench, with the stages stopped.
//!
//! The machine's speed drifts by more than that cost. So each arm has a PostgreSQL of its own, they take short
//! turns, and each turn is compared with the plain arm's next to it.

use anyhow::{Context, Result, ensure};

use super::Options;
use crate::harness::figures::{Bound, Figures, Table};
use crate::harness::servers::{control, postgres_with_wal_level};
use crate::harness::topics::Topics;
use crate::output::during;
use crate::pipeline::{Pipeline, variable};

const PGBENCH: Table = Table { title: "pgbench", shows_spread: true };
const KEPT: &str = "% kept";
const TURNS_IN_A_ROUND: usize = 5;
const CLIENTS: &str = "--no-vacuum --protocol prepared --client 4 --jobs 2";
const TABLES: [&str; 3] = ["pgbench_accounts", "pgbench_tellers", "pgbench_branches"];

struct Arm {
    row: &'static str,
    /// Of its server and its pipeline.
    name: &'static str,
    captured: &'static [&'static str],
    wal_level: &'static str,
}

/// The first is the plain one.
const ARMS: [Arm; 4] = [
    Arm { row: "Neither", name: "plain", captured: &[], wal_level: "replica" },
    Arm { row: "Capture on accounts", name: "accounts", captured: &[TABLES[0]], wal_level: "replica" },
    Arm {
        row: "Capture on all three updated tables",
        name: "three",
        captured: &TABLES,
        wal_level: "replica",
    },
    Arm { row: "wal_level=logical", name: "logical", captured: &[], wal_level: "logical" },
];

async fn pgbench(pipeline: &Pipeline, arguments: &str) -> Result<String> {
    Ok(pipeline.pgbench(arguments)?.finish().await?.with_code(&[0])?.stdout)
}

fn figure(report: &str, label: &str) -> Result<f64> {
    let found = report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    found.with_context(|| format!("pgbench printed no `{label}`:\n{report}"))
}

impl Arm {
    async fn prepare(&self) -> Result<Pipeline> {
        let url = postgres_with_wal_level(self.name, self.wal_level).await?;
        let pipeline = Pipeline::on(self.name, &url, variable("TIDEMARK_CLICKHOUSE_URL")?).await?;
        pgbench(&pipeline, "--initialize --quiet --scale 4").await?;
        if !self.captured.is_empty() {
            pipeline.configure(self.captured)?;
            pipeline.run("init", &[0]).await?;
        }
        // The first change to a page after a checkpoint logs all of it, which would drown what capture logs.
        pipeline.postgres.batch_execute("CHECKPOINT").await?;
        pgbench(&pipeline, &format!("{CLIENTS} --transactions 6000")).await?;
        Ok(pipeline)
    }

    async fn finish(&self, pipeline: &Pipeline) -> Result<()> {
        if !self.captured.is_empty() {
            let (tables, outbox) = (self.captured.len(), pipeline.outbox());
            let sql =
                format!("SELECT count(*) = {tables} * (SELECT count(*) FROM pgbench_history) FROM {outbox}");
            let is_whole: bool = pipeline.postgres.query_one(&sql, &[]).await?.get(0);
            ensure!(is_whole, "the outbox lacks some of pgbench's changes");
        }
        Topics::of(self.name)?.delete().await?;
        control("postgres", "stop", &[self.name]).await.map(drop)
    }
}

/// Transactions a second, and WAL bytes for each.
async fn turn(pipeline: &Pipeline) -> Result<(f64, f64)> {
    let before = pipeline.wal_position().await?;
    let report = pgbench(pipeline, &format!("{CLIENTS} --time 2")).await?;
    Ok((
        figure(&report, "tps = ")?,
        (pipeline.wal_position().await? - before) / figure(&report, "actually processed: ")?,
    ))
}

pub async fn run(options: &Options, figures: &mut Figures) -> Result<()> {
    let mut pipelines = Vec::new();
    for arm in &ARMS {
        pipelines.push(during(format!("preparing: {}", arm.row), arm.prepare()).await?);
    }
    let mut sweeps = Vec::new();
    for sweep in 0..options.rounds as usize * TURNS_IN_A_ROUND {
        let mut turns = [(0.0, 0.0); ARMS.len()];
        for place in (sweep..sweep + ARMS.len()).map(|place| place % ARMS.len()) {
            turns[place] = during(ARMS[place].row, turn(&pipelines[place])).await?;
        }
        sweeps.push(turns);
    }
    for (place, (arm, pipeline)) in ARMS.iter().zip(&pipelines).enumerate() {
        arm.finish(pipeline).await?;
        for turns in &sweeps {
            let (rate, wal_bytes) = turns[place];
            figures.record(PGBENCH, arm.row, "Transactions/s", rate);
            figures.record(PGBENCH, arm.row, KEPT, 100.0 * rate / turns[0].0);
            figures.record(PGBENCH, arm.row, "WAL bytes each", wal_bytes);
        }
        if !arm.captured.is_empty() {
            let kept = figures.median(PGBENCH, arm.row, KEPT);
            figures.target(
                format_args!("pgbench, {}: {KEPT}", arm.row.to_lowercase()),
                kept,
                Bound::AtLeast(90.0),
            );
        }
    }
    Ok(())
}
