//! Under live writes, one fault of each kind is planted. Exactly those must be reported and repaired.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio_postgres::Client;

use crate::faults::Victim;
use crate::harness::dataset::{Dataset, KeyType, TABLE, VALUES};
use crate::harness::figures::Figures;
use crate::harness::meter::Meter;
use crate::output::{count, during, indented, rate};

const WRITE_INTERVAL: Duration = Duration::from_millis(10);

pub async fn run(rows: u64, figures: &mut Figures) -> Result<()> {
    let dataset = Dataset::filled(KeyType::Bigint, rows).await?;
    dataset.capture("").await?;
    let pipeline = &dataset.pipeline;
    let victim = Victim { table: TABLE, key: "id", value: "revision", rows: dataset.rows };
    let stages = pipeline.start_stages()?;
    pipeline.wait(&stages).await?;

    let passes = async {
        let faults = victim.plant(pipeline).await?;
        let meter = Meter::start(&stages.usages()?)?;
        let pass = pipeline.run("reconcile --once --repair --json", &[1]).await?;
        let measurement = meter.stop(&[stages.usages()?, vec![("Reconciler", pass.usage)]].concat())?;
        let report = &pass.json()?["streams"][0];
        victim.require_exactly(&faults, report)?;
        ensure!(report["repaired"] == faults.len(), "not every fault was repaired: {report}");

        // A key that was in flight at every look is unchecked, and makes the pass exit with 2.
        let next = &pipeline.run("reconcile --once --json", &[0, 2]).await?.json()?["streams"][0];
        victim.require_exactly(&[], next)?;
        anyhow::Ok((measurement, next["unchecked"].clone()))
    };
    let writer = pipeline.connect().await?;
    let (written, began) = (Cell::new(0), Instant::now());
    let (measurement, unchecked) = tokio::select! {
        outcome = during("finding and repairing faults", passes) => outcome?,
        Err(error) = write(&dataset, &writer, &written) => Err(error)?,
    };
    let writes = count(rate(written.get(), began.elapsed()));
    ensure!(written.get() > 0, "nothing was written during the passes");

    // The writer's last statement may still be running, and must not commit after `wait` has begun.
    writer.batch_execute("SELECT").await?;
    pipeline.wait(&stages).await?;
    stages.stop().await?;
    dataset.require_equal().await?;
    figures.record_work("Repair", rows, &measurement);
    indented(format_args!(
        "exactly the 5 planted faults were reported and repaired, beside {writes} writes/s\n\
         the next pass found no difference, and left {unchecked} keys unchecked"
    ));
    dataset.discard().await
}

/// Updates, deletes and inserts until it is dropped. It keeps to odd keys, so it never mends a fault.
async fn write(dataset: &Dataset, writer: &Client, written: &Cell<u64>) -> Result<()> {
    let keys = |count| {
        format!(
            "SELECT DISTINCT floor(random() * {})::bigint * 2 + 1 FROM generate_series(1, {count})",
            dataset.rows / 2
        )
    };
    let statements = [
        format!("UPDATE {TABLE} SET revision = revision + 1 WHERE id = ANY (ARRAY({}))", keys(20)),
        format!("DELETE FROM {TABLE} WHERE id = ANY (ARRAY({}))", keys(5)),
        format!(
            "INSERT INTO {TABLE} SELECT n + {}, {VALUES} FROM ({}) g (n) ON CONFLICT DO NOTHING",
            dataset.rows / 2 * 2,
            keys(5)
        ),
    ];
    let mut ticks = tokio::time::interval(WRITE_INTERVAL);
    for statement in statements.iter().cycle() {
        ticks.tick().await;
        written.set(written.get() + writer.execute(statement, &[]).await?);
    }
    Ok(())
}
