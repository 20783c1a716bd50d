//! Snapshot order: latency beside an open writer, the age of the consistent watermark, and a backlog beside strict order.

use std::time::Instant;

use anyhow::Result;

use super::Options;
use crate::harness::dataset::{Dataset, KeyType, TABLE};
use crate::harness::figures::{Bound, Figures, Table};
use crate::harness::probe::{LATENCY, P99, Probe, Sight, Writes};
use crate::output::during;

const SNAPSHOT: &str = "[producer]\norder = 'snapshot'\n";
/// Enough that no key changes twice in one measurement.
const ROWS: u64 = 50_000;
const SECONDS: u64 = 15;
const WRITES: Writes = Writes { transactions_per_second: 200, rows_each: 10, rollback_every: None };

const USUAL: &str = "Snapshot order, to the rows";
const BESIDE_WRITER: &str = "The same, beside an open writer";
const CONSISTENT: &str = "Snapshot order, to a consistent watermark";

const DRAIN: Table = Table { title: "A backlog in each order", shows_spread: true };
const RATE: &str = "Rows/s";
const ORDERS: [(&str, &str); 2] = [("Strict", ""), ("Snapshot", SNAPSHOT)];

async fn latencies(open_rows: u64, figures: &mut Figures) -> Result<()> {
    let mut dataset = Dataset::filled(KeyType::Bigint, ROWS).await?;
    dataset
        .pipeline
        .postgres
        .batch_execute(&format!("CREATE TABLE bulk (LIKE {TABLE} INCLUDING ALL)"))
        .await?;
    dataset.tables.push("bulk".to_owned());
    dataset.capture(SNAPSHOT).await?;
    let (pipeline, rows) = (&dataset.pipeline, format!("{}.{TABLE}__rows", dataset.pipeline.name));
    let stages = pipeline.start_stages()?;
    pipeline.wait(&stages).await?;
    dataset.settle().await?;

    let probe = Probe::new(&dataset, WRITES, Sight::Rows(&rows));
    probe.for_seconds(2).await?;
    during(USUAL, probe.for_seconds(SECONDS)).await?.record(figures, USUAL);
    let writer = pipeline.connect().await?;
    let write = format!(
        "BEGIN; INSERT INTO bulk SELECT n, n, 0, 0, '', now() FROM generate_series(1, {open_rows}) n"
    );
    during("the open writer's changes", writer.batch_execute(&write)).await?;
    during(BESIDE_WRITER, probe.for_seconds(SECONDS)).await?.record(figures, BESIDE_WRITER);
    writer.batch_execute("COMMIT").await?;
    let began = Instant::now();
    during("its late rows", pipeline.wait(&stages)).await?;
    figures.record(
        DRAIN,
        "Late rows, which are narrow",
        RATE,
        open_rows as f64 / began.elapsed().as_secs_f64(),
    );

    dataset.settle().await?;
    let probe = Probe::new(&dataset, WRITES, Sight::Consistent);
    during(CONSISTENT, probe.for_seconds(SECONDS)).await?.record(figures, CONSISTENT);
    pipeline.wait(&stages).await?;
    stages.stop().await?;
    dataset.require_equal().await?;
    dataset.discard().await
}

pub async fn run(options: &Options, figures: &mut Figures) -> Result<()> {
    for _ in 0..options.rounds {
        latencies(options.rows, figures).await?;
    }
    for (order, settings) in options.in_turns(&ORDERS) {
        let dataset = Dataset::filled(KeyType::Bigint, options.rows).await?;
        dataset.capture(settings).await?;
        let stages = dataset.pipeline.start_stages()?;
        during("loading", dataset.pipeline.wait(&stages)).await?;
        stages.stop().await?;
        dataset.scatter_updates().await?;
        figures.record(
            DRAIN,
            order,
            RATE,
            options.rows as f64 / dataset.catch_up().await?.took.as_secs_f64(),
        );
        dataset.discard().await?;
    }
    let [usual, beside, consistent] =
        [USUAL, BESIDE_WRITER, CONSISTENT].map(|row| figures.median(LATENCY, row, P99));
    let [strict, snapshot] = ORDERS.map(|(order, _)| figures.median(DRAIN, order, RATE));
    figures.target(
        "Snapshot order: p99 beside an open writer, times the usual",
        beside / usual,
        Bound::AtMost(1.5),
    );
    figures.target("Snapshot order: p99 to a consistent watermark, in ms", consistent, Bound::AtMost(2000.0));
    figures.target(
        "Snapshot order: a backlog, times strict order's rate",
        snapshot / strict,
        Bound::AtLeast(0.9),
    );
    Ok(())
}
