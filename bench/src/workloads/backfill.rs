//! How much a backfill holds live changes back.

use anyhow::Result;

use crate::harness::dataset::{Dataset, KeyType};
use crate::harness::figures::{Bound, Figures};
use crate::harness::meter::Meter;
use crate::harness::probe::{Probe, Sight, Writes};
use crate::output::during;

const WRITES: Writes = Writes { transactions_per_second: 100, rows_each: 1, rollback_every: None };

pub async fn run(rows: u64, figures: &mut Figures) -> Result<()> {
    let dataset = Dataset::filled(KeyType::Bigint, rows).await?;
    let (pipeline, probe) = (&dataset.pipeline, Probe::new(&dataset, WRITES, Sight::Served));
    dataset.capture("").await?;
    let stages = pipeline.start_stages()?;
    during("loading", pipeline.wait(&stages)).await?;
    dataset.settle().await?;
    let alone = during("timing live changes", probe.for_seconds(10)).await?;

    let backfill = async {
        let meter = Meter::start(&stages.usages()?)?;
        pipeline.run("backfill", &[0]).await?;
        pipeline.wait(&stages).await?;
        meter.stop(&stages.usages()?)
    };
    let (beside, measurement) = during("timing live changes in a backfill", probe.beside(backfill)).await?;
    stages.stop().await?;
    dataset.require_equal().await?;

    figures.record_work("Backfill", rows, &measurement);
    alone.record(figures, "100 a second: Tidemark");
    beside.record(figures, "100 a second: Tidemark, in a backfill");
    let held_back = beside.milliseconds(100) - alone.milliseconds(50);
    figures.target(
        "Backfill: ms by which its slowest live change exceeds the usual median",
        held_back,
        Bound::AtMost(1000.0),
    );
    dataset.discard().await
}
