//! Backlogs of other shapes than scattered updates. Each is written into tables that start empty.

use anyhow::Result;

use super::Options;
use crate::harness::dataset::{COLUMNS, Dataset, TABLE, VALUES};
use crate::harness::figures::{Bound, Figures};
use crate::output::{during, heading};

pub const STREAMS: u64 = 50;
const HOT_KEYS: u64 = 1000;
const DIMENSIONS: u64 = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Vectors,
    Rollbacks,
    HotKeys,
    Streams(u64),
}

/// What a shape writes: `transactions` times, `statements` with the transaction's number in `t`, from 0.
struct Backlog {
    declarations: String,
    statements: String,
    transactions: u64,
    /// Those that commit.
    changes: u64,
}

fn numbered(rows_each: u64) -> String {
    format!("generate_series(t * {rows_each}::bigint + 1, (t + 1) * {rows_each}::bigint) n")
}

impl Shape {
    fn row(self) -> &'static str {
        match self {
            Self::Vectors => "Vectors of 1,024",
            Self::Rollbacks => "5% rollbacks",
            Self::HotKeys => "1,000 hot keys",
            Self::Streams(1) => "One stream",
            Self::Streams(_) => "50 streams",
        }
    }

    async fn dataset(self) -> Result<Dataset> {
        let tables: Vec<_> = match self {
            Self::Streams(streams) => (0..streams).map(|stream| format!("{TABLE}{stream}")).collect(),
            _ => vec![TABLE.to_owned()],
        };
        let (extension, vector) = match self {
            Self::Vectors => {
                ("CREATE EXTENSION vector;", format!(", embedding vector({DIMENSIONS}) NOT NULL"))
            }
            _ => ("", String::new()),
        };
        let create = |table| format!("CREATE TABLE {table} (id bigint PRIMARY KEY, {COLUMNS}{vector});");
        let script = format!("{extension}{}", tables.iter().map(create).collect::<String>());
        Dataset::with_tables(tables, &script).await
    }

    fn backlog(self, rows: u64) -> Backlog {
        let plain = |rows_each: u64, changes: u64, statements| {
            let transactions = changes.div_ceil(rows_each);
            Backlog {
                declarations: String::new(),
                statements,
                transactions,
                changes: transactions * rows_each,
            }
        };
        let insert = |more, rows_each| {
            format!("INSERT INTO {TABLE} SELECT n, {VALUES}{more} FROM {}", numbered(rows_each))
        };
        match self {
            // Each is a window on one long random vector, whose numbers both servers print alike.
            Self::Vectors => Backlog {
                declarations: "pool real[] := ARRAY(SELECT (1 + floor(random() * 9998)) / 10000 FROM generate_series(1, 102000));".to_owned(),
                ..plain(10, rows / 20, insert(format!(", pool[n * 7919 % 100000 + 1 : n * 7919 % 100000 + {DIMENSIONS}]"), 10))
            },
            Self::Rollbacks => {
                let all = plain(10, rows / 2, insert(String::new(), 10) + "; IF t % 20 = 19 THEN ROLLBACK; END IF");
                Backlog { changes: all.changes - all.transactions / 20 * 10, ..all }
            }
            Self::HotKeys => plain(
                HOT_KEYS,
                rows / 2,
                format!(
                    "IF t = 0 THEN {}; ELSE UPDATE {TABLE} SET revision = t; END IF",
                    insert(String::new(), HOT_KEYS)
                ),
            ),
            Self::Streams(streams) => {
                let (rows_each, number) = (20, format!("t / {streams}"));
                let statement = format!(
                    "EXECUTE format('INSERT INTO {TABLE}%s ', t % {streams}) || $insert$SELECT n, {VALUES} FROM \
                     (SELECT $1 AS t) turn, {}$insert$ USING {number}",
                    numbered(rows_each)
                );
                plain(rows_each, (rows / 2).max(STREAMS * rows_each), statement)
            }
        }
    }
}

pub async fn run(options: &Options, shapes: &[Shape], figures: &mut Figures) -> Result<()> {
    heading("Draining backlogs of other shapes");
    for shape in options.in_turns(shapes) {
        let dataset = shape.dataset().await?;
        dataset.capture("").await?;
        // The loads of the empty tables are done first, or they would send the backlog's rows again.
        let stages = dataset.pipeline.start_stages()?;
        dataset.pipeline.wait(&stages).await?;
        stages.stop().await?;

        let Backlog { declarations, statements, transactions, changes } = shape.backlog(options.rows);
        let write = format!(
            "DO $$ DECLARE {declarations} BEGIN FOR t IN 0..{transactions} - 1 LOOP
                 SET LOCAL synchronous_commit = off; {statements}; COMMIT;
             END LOOP; END $$"
        );
        during("writing the backlog", dataset.pipeline.postgres.batch_execute(&write)).await?;
        figures.record_work(shape.row(), changes, &dataset.catch_up().await?);
        dataset.discard().await?;
    }
    for shape in shapes {
        let most = if *shape == Shape::Vectors { 200.0 } else { 100.0 };
        let largest = figures.largest_stage(&[shape.row()]);
        figures.target(
            format_args!("{}: MB in the largest stage", shape.row()),
            largest,
            Bound::AtMost(most),
        );
    }
    if shapes.contains(&Shape::Streams(STREAMS)) {
        let [one, many] = [1, STREAMS].map(|streams| figures.rate(Shape::Streams(streams).row()));
        figures.target("50 streams: share of one stream's rate", many / one, Bound::AtLeast(0.75));
    }
    Ok(())
}
