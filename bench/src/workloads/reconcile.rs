//! A full pass of the reconciler over an equal copy, beside idle stages.

use anyhow::{Result, ensure};

use super::dataset::Dataset;
use super::meter::{Measurement, Meter};
use crate::output::during;

pub const TARGET_RATE: u64 = 250_000;

pub async fn run(dataset: &Dataset) -> Result<Measurement> {
    let pipeline = &dataset.pipeline;
    let stages = pipeline.start_stages()?;
    pipeline.wait(&stages).await?;
    let meter = Meter::start(Some(&stages))?;
    let pass = during("reconciling", pipeline.run("reconcile --once --json", &[0])).await?;
    let measurement = meter.stop(dataset.rows, &stages, Some(pass.usage))?;
    let report = &pass.json()?["streams"][0];
    ensure!(
        report["source_rows"] == dataset.rows && report["copy_rows"] == dataset.rows,
        "the pass did not read all {} rows of both sides: {report}",
        dataset.rows
    );
    stages.stop().await?;
    Ok(measurement)
}
