//! A full pass of the reconciler over an equal copy, beside idle stages.

use anyhow::{Result, ensure};

use super::Options;
use crate::harness::dataset::{Dataset, KeyType};
use crate::harness::figures::{Bound, Figures};
use crate::harness::meter::Meter;
use crate::output::during;

pub async fn by_bigint(options: &Options, figures: &mut Figures) -> Result<()> {
    run("Reconcile", KeyType::Bigint, options.rows, options.rounds, figures).await
}

pub async fn by_uuid(rows: u64, figures: &mut Figures) -> Result<()> {
    run("Reconcile, uuid key", KeyType::Uuid, rows, 1, figures).await
}

async fn run(row: &str, key: KeyType, rows: u64, rounds: u32, figures: &mut Figures) -> Result<()> {
    let dataset = Dataset::filled(key, rows).await?;
    dataset.capture("").await?;
    dataset.catch_up().await?;
    let pipeline = &dataset.pipeline;
    let stages = pipeline.start_stages()?;
    pipeline.wait(&stages).await?;
    for _ in 0..rounds {
        let meter = Meter::start(&stages.usages()?)?;
        let pass = during("reconciling", pipeline.run("reconcile --once --json", &[0])).await?;
        let measurement = meter.stop(&[stages.usages()?, vec![("Reconciler", pass.usage)]].concat())?;
        let report = &pass.json()?["streams"][0];
        ensure!(
            report["source_rows"] == rows && report["copy_rows"] == rows,
            "the pass did not read all {rows} rows of both sides: {report}"
        );
        figures.record_work(row, rows, &measurement);
    }
    figures.target(format_args!("{row}: rows a second"), figures.rate(row), Bound::AtLeast(250_000.0));
    stages.stop().await?;
    dataset.discard().await
}
