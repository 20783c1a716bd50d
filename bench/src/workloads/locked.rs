//! How much one locked table holds the other streams back.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{interval, sleep};

use crate::harness::dataset::{Dataset, KeyType, TABLE};
use crate::harness::figures::{Bound, Figures};
use crate::harness::probe::{Probe, Sight, Writes};
use crate::output::during;

const STREAMS: u64 = 50;
const ROWS: u64 = 50_000;
const LOCKED: &str = "locked";
const LOCK: Duration = Duration::from_secs(60);
/// The timing begins before the lock, and goes on while the stream catches up.
const MARGIN: Duration = Duration::from_secs(3);
const WRITES: Writes = Writes { transactions_per_second: 100, rows_each: 1, rollback_every: None };

pub async fn run(figures: &mut Figures) -> Result<()> {
    let mut dataset = Dataset::filled(KeyType::Bigint, ROWS).await?;
    let others: Vec<_> = (2..STREAMS).map(|number| format!("{TABLE}{number}")).collect();
    for table in others.iter().map(String::as_str).chain([LOCKED]) {
        let create = format!(
            "CREATE TABLE {table} (LIKE {TABLE} INCLUDING ALL); INSERT INTO {table} TABLE {TABLE} LIMIT 100"
        );
        dataset.pipeline.postgres.batch_execute(&create).await?;
        dataset.tables.push(table.to_owned());
    }
    let (pipeline, probe) = (&dataset.pipeline, Probe::new(&dataset, WRITES, Sight::ServedBeside(LOCKED)));
    dataset.capture("").await?;
    let stages = pipeline.start_stages()?;
    during("loading", pipeline.wait(&stages)).await?;
    dataset.settle().await?;

    let change = |table: &str| format!("UPDATE {table} SET revision = revision + 1");
    let write_the_rest = async {
        let (client, mut ticks) = (pipeline.connect().await?, interval(Duration::from_millis(50)));
        for table in others.iter().cycle() {
            ticks.tick().await;
            client.batch_execute(&format!("{} WHERE id = 1", change(table))).await?;
        }
        anyhow::Ok(())
    };
    let lock = async {
        sleep(MARGIN).await;
        let client = pipeline.connect().await?;
        client
            .batch_execute(&format!(
                "BEGIN; LOCK {LOCKED}; {}; COMMIT AND CHAIN; LOCK {LOCKED}",
                change(LOCKED)
            ))
            .await?;
        sleep(LOCK).await;
        client.batch_execute("COMMIT").await?;
        sleep(MARGIN).await;
        Ok(())
    };
    let time = async {
        let usual = during("timing live changes", probe.for_seconds(LOCK.as_secs())).await?;
        anyhow::Ok((usual, during("timing them beside a locked table", probe.beside(lock)).await?.0))
    };
    let (usual, beside) = tokio::select! {
        timed = time => timed?,
        Err(error) = write_the_rest => return Err(error),
    };
    pipeline.wait(&stages).await?;
    ensure!(stages.producer.log()?.contains("is locked by"), "the lock suspended no stream");
    stages.stop().await?;
    dataset.require_equal().await?;

    usual.record(figures, "50 streams");
    beside.record(figures, "50 streams, one locked for a minute");
    let held_back = beside.milliseconds(99) - usual.milliseconds(99);
    figures.target(
        "One table locked: ms by which the others' p99 exceeds their usual",
        held_back,
        Bound::AtMost(2000.0),
    );
    dataset.discard().await
}
