//! A backlog: every row is updated once while the stages are down, in an order unrelated to its key.

use anyhow::{Result, ensure};

use super::dataset::{Dataset, TABLE};
use super::meter::{Measurement, catch_up};
use crate::output::during;

pub const TARGET_RATE: u64 = 30_000;

pub async fn run(dataset: &Dataset) -> Result<Measurement> {
    let (postgres, rows) = (&dataset.pipeline.postgres, dataset.rows);
    // Only a nested loop updates the rows in the order of the shuffled keys.
    let update = format!(
        "BEGIN; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_material = off;
         UPDATE {TABLE} SET revision = revision + 1, updated_at = clock_timestamp()
           FROM (SELECT n FROM generate_series(1, {rows}::bigint) n ORDER BY hashint8(n) OFFSET 0) shuffled
          WHERE id = n;
         COMMIT"
    );
    during("updating every row", postgres.batch_execute(&update)).await?;
    let order = format!(
        "SELECT corr(seq, key[1]::bigint) FROM {} WHERE xmin = (SELECT xmin FROM {TABLE} LIMIT 1)",
        dataset.pipeline.outbox()
    );
    let correlation: f64 = postgres.query_one(&order, &[]).await?.try_get(0)?;
    ensure!(correlation.abs() < 0.2, "the updates are not scattered: seq and key correlate by {correlation}");
    dataset.settle().await?;
    catch_up(dataset, "draining the backlog").await
}
