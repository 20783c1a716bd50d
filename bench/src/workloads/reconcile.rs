//! Full passes of the reconciler over an equal copy, beside idle stages.

use anyhow::{Result, ensure};

use super::Options;
use crate::harness::dataset::{Dataset, KeyType};
use crate::harness::figures::{Bound, Figures, MEMORY};
use crate::harness::meter::Meter;
use crate::output::during;

const INTEGER: &str = "Reconcile, integer key";
const UUID: &str = "Reconcile, uuid key";
const COLLATED: &str = "Reconcile, collated key";
const LARGE: &str = "Reconcile, uuid key, ten times the rows";

pub async fn by_each_key(options: &Options, figures: &mut Figures) -> Result<()> {
    for (row, key) in [(INTEGER, KeyType::Bigint), (UUID, KeyType::Uuid), (COLLATED, KeyType::Collated)] {
        run(row, key, options.rows, options.rounds, figures).await?;
    }
    for row in [UUID, COLLATED] {
        let share = figures.rate(row) / figures.rate(INTEGER);
        figures.target(format_args!("{row}: share of an integer key's rate"), share, Bound::AtLeast(0.6));
    }
    Ok(())
}

pub async fn large(options: &Options, figures: &mut Figures) -> Result<()> {
    for (row, rows) in [(UUID, options.rows), (LARGE, options.rows * 10)] {
        run(row, KeyType::Uuid, rows, options.rounds, figures).await?;
    }
    let (slowing, peak) =
        (figures.rate(UUID) / figures.rate(LARGE), figures.median(MEMORY, LARGE, "Reconciler"));
    figures.target(format_args!("{LARGE}: time for each row, times the usual"), slowing, Bound::AtMost(1.2));
    figures.target(format_args!("{LARGE}: MB"), peak, Bound::AtMost(100.0));
    Ok(())
}

/// The pass is its own proof that the copy is equal. `repair` shows that it finds what is not.
async fn run(row: &str, key: KeyType, rows: u64, rounds: u32, figures: &mut Figures) -> Result<()> {
    let dataset = Dataset::filled(key, rows).await?;
    dataset.capture("").await?;
    let pipeline = &dataset.pipeline;
    let stages = pipeline.start_stages()?;
    during("loading", pipeline.wait(&stages)).await?;
    for _ in 0..rounds {
        dataset.settle().await?;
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
    stages.stop().await?;
    dataset.discard().await
}
