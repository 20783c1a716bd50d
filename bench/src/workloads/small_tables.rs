//! What `status` and a pass cost for each stream, on tables too small to count.

use std::time::Instant;

use anyhow::Result;

use super::Options;
use crate::harness::dataset::{COLUMNS, Dataset, TABLE, VALUES};
use crate::harness::figures::{Bound, Figures, Table};
use crate::output::during;

const MILLISECONDS: Table = Table { title: "Milliseconds for tables of ten rows", shows_spread: true };
const COMMANDS: [&str; 2] = ["status --check", "reconcile --once"];
const ROWS: [(&str, usize); 2] = [("One table", 1), ("100 tables", 100)];

pub async fn run(options: &Options, figures: &mut Figures) -> Result<()> {
    for (row, count) in ROWS {
        let tables: Vec<_> = (0..count).map(|number| format!("{TABLE}{number}")).collect();
        let create = |table| {
            format!(
                "CREATE TABLE {table} (id bigint PRIMARY KEY, {COLUMNS});
                 INSERT INTO {table} SELECT n, {VALUES} FROM generate_series(1, 10::bigint) n;"
            )
        };
        let script: String = tables.iter().map(create).collect();
        let dataset = Dataset::with_tables(tables, &script).await?;
        let pipeline = &dataset.pipeline;
        pipeline.configure_pattern("public.*")?;
        during("init", pipeline.run("init", &[0])).await?;
        let stages = pipeline.start_stages()?;
        during("loading", pipeline.wait(&stages)).await?;
        dataset.require_equal().await?;
        dataset.settle().await?;
        for command in options.in_turns(&COMMANDS) {
            let began = Instant::now();
            pipeline.run(command, &[0]).await?;
            figures.record(MILLISECONDS, row, command, began.elapsed().as_secs_f64() * 1000.0);
        }
        stages.stop().await?;
        dataset.discard().await?;
    }
    for command in COMMANDS {
        let [one, many] = ROWS.map(|(row, _)| figures.median(MILLISECONDS, row, command));
        figures.target(
            format_args!("`{command}` on 100 tables: times one table's"),
            many / one,
            Bound::AtMost(10.0),
        );
    }
    Ok(())
}
