//! What capture costs one statement that updates many narrow rows, with the stages stopped.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::Options;
use crate::harness::dataset::{Dataset, TABLE};
use crate::harness::figures::{Bound, Figures, Table};

const MILLISECONDS: Table = Table { title: "Milliseconds for one UPDATE of every row", shows_spread: true };
const ARMS: [(&str, &str); 2] = [("Without capture", "plain"), ("With capture", TABLE)];
const TOOK: &str = "Took";

pub async fn run(options: &Options, figures: &mut Figures) -> Result<()> {
    let rows = options.rows / 5;
    let create = |(_, table)| {
        format!(
            "CREATE TABLE {table} (id bigint PRIMARY KEY, revision int, status text);
             INSERT INTO {table} SELECT n, 0, 'received' FROM generate_series(1, {rows}) n;"
        )
    };
    let dataset = Dataset::with_tables(vec![TABLE.to_owned()], &ARMS.map(create).concat()).await?;
    dataset.capture("").await?;
    let postgres = &dataset.pipeline.postgres;
    for (row, table) in options.in_turns(&ARMS) {
        postgres.batch_execute(&format!("VACUUM FULL {table}")).await?;
        let began = Instant::now();
        postgres.batch_execute(&format!("UPDATE {table} SET revision = revision + 1")).await?;
        figures.record(MILLISECONDS, row, TOOK, began.elapsed().as_secs_f64() * 1000.0);
    }
    let queued: i64 =
        postgres.query_one(&format!("SELECT count(*) FROM {}", dataset.pipeline.outbox()), &[]).await?.get(0);
    ensure!(queued as u64 == rows * u64::from(options.rounds), "the outbox lacks some of the changes");
    let [plain, captured] = ARMS.map(|(row, _)| figures.median(MILLISECONDS, row, TOOK));
    figures.target("A bulk UPDATE: times as long with capture", captured / plain, Bound::AtMost(2.5));
    dataset.discard().await
}
