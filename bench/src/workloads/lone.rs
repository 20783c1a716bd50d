//! One change to a quiet pipeline, until the view shows it, beside the least that ClickHouse needs for one row.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::harness::dataset::{Dataset, KeyType, TABLE};
use crate::harness::figures::{Bound, Figures, Table};
use crate::process::beside;

const MILLISECONDS: Table = Table { title: "Milliseconds for one row", shows_spread: true };
const PIPELINE: &str = "A lone change, from its commit";
const BARE: &str = "A synced insert into ClickHouse";
const UNTIL_READ: &str = "Until it is read";
const CHANGES: u64 = 60;
/// The first are left out.
const WARM_UP: u64 = 10;
const PATIENCE: Duration = Duration::from_secs(30);

/// Reads one row again and again, until it has this revision.
async fn until_read(dataset: &Dataset, id: i64, revision: u64) -> Result<()> {
    let (pipeline, began) = (&dataset.pipeline, Instant::now());
    let sql = format!("SELECT revision FROM {}.{TABLE} WHERE id = {id}", pipeline.name);
    while pipeline.clickhouse(&sql).await?.trim() != revision.to_string() {
        ensure!(began.elapsed() < PATIENCE, "a change did not arrive within {PATIENCE:?}");
    }
    Ok(())
}

async fn time(dataset: &Dataset, figures: &mut Figures) -> Result<()> {
    let (pipeline, name) = (&dataset.pipeline, &dataset.pipeline.name);
    pipeline.served().await?;
    // Into the stream's own table, under a key that PostgreSQL does not have.
    let insert = async |revision: u64| {
        let (columns, is_last) =
            ("(id, revision, _seq, _deleted) SETTINGS async_insert = 0", revision > CHANGES);
        let sql = format!(
            "INSERT INTO {name}.{TABLE}__rows {columns} VALUES (0, {revision}, {revision}, {is_last})"
        );
        pipeline.clickhouse(&sql).await.map(drop)
    };
    // At no fixed point of any timer.
    let quiet = || tokio::time::sleep(Duration::from_millis(fastrand::u64(150..350)));
    for revision in 1..=CHANGES {
        quiet().await;
        pipeline
            .postgres
            .batch_execute(&format!("UPDATE {TABLE} SET revision = {revision} WHERE id = 1"))
            .await?;
        let committed = Instant::now();
        until_read(dataset, 1, revision).await?;
        let through_pipeline = committed.elapsed();

        quiet().await;
        let began = Instant::now();
        insert(revision).await?;
        until_read(dataset, 0, revision).await?;
        for (row, took) in
            [(PIPELINE, through_pipeline), (BARE, began.elapsed())].into_iter().filter(|_| revision > WARM_UP)
        {
            figures.record(MILLISECONDS, row, UNTIL_READ, took.as_secs_f64() * 1000.0);
        }
    }
    insert(CHANGES + 1).await
}

pub async fn run(figures: &mut Figures) -> Result<()> {
    let dataset = Dataset::filled(KeyType::Bigint, 1000).await?;
    dataset.capture("").await?;
    let stages = dataset.pipeline.start_stages()?;
    beside(&[&stages.producer, &stages.sink], time(&dataset, figures)).await?;
    stages.stop().await?;
    dataset.require_equal().await?;
    let [ours, bare] = [PIPELINE, BARE].map(|row| figures.median(MILLISECONDS, row, UNTIL_READ));
    figures.target("A lone change: times a synced insert and a read", ours / bare, Bound::AtMost(3.0));
    dataset.discard().await
}
