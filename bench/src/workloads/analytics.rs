//! What an analyst's queries cost on the view, beside the same rows in a plain MergeTree, which is the limit.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::time::interval;
use tokio_postgres::SimpleQueryMessage;

use super::Options;
use crate::harness::dataset::Dataset;
use crate::harness::figures::{Bound, Figures, Table};
use crate::output::during;
use crate::pipeline::Pipeline;

const MILLISECONDS: Table = Table { title: "Milliseconds for an analytical query", shows_spread: false };
const VIEW: &str = "View";
const PLAIN: &str = "MergeTree";
const UPDATED: &str = "View, under updates";
/// 2,000 changes a second, all over the table.
const UPDATES: (u64, Duration) = (200, Duration::from_millis(100));
const UPDATES_BEFORE: Duration = Duration::from_secs(10);

/// Each has one answer, in whole numbers and text, so that the three can be compared. `orders` is replaced by the table.
const QUERIES: [(&str, &str); 10] = [
    ("Count", "SELECT count(*) FROM orders"),
    (
        "Revenue by status",
        "SELECT status, CAST(sum(amount) * 100 AS bigint) FROM orders GROUP BY 1 ORDER BY 1",
    ),
    ("Top countries", "SELECT country, count(*) FROM orders GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 5"),
    (
        "Revenue by month",
        "SELECT extract(month FROM placed_at), CAST(sum(amount) * 100 AS bigint) FROM orders GROUP BY 1 ORDER BY 1",
    ),
    (
        "One day",
        "SELECT count(*), sum(quantity) FROM orders WHERE placed_at >= '2025-03-10' AND placed_at < '2025-03-11'",
    ),
    (
        "Top customers",
        "SELECT customer, CAST(sum(amount) * 100 AS bigint) FROM orders GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 10",
    ),
    ("Distinct customers", "SELECT channel, count(DISTINCT customer) FROM orders GROUP BY 1 ORDER BY 1"),
    (
        "One customer",
        "SELECT id, quantity FROM orders WHERE customer = 77 ORDER BY placed_at DESC, id LIMIT 20",
    ),
    ("Discounts", "SELECT channel, CAST(sum(discount) * 1000 AS bigint) FROM orders GROUP BY 1 ORDER BY 1"),
    (
        "Large web orders",
        "SELECT quantity, count(*) FROM orders WHERE channel = 'web' AND amount > 900 GROUP BY 1 ORDER BY 1",
    ),
];

fn orders(rows: u64) -> String {
    format!(
        "CREATE TYPE status AS ENUM ('placed', 'paid', 'shipped', 'returned');
         CREATE TABLE orders (id bigint NOT NULL, customer bigint NOT NULL, status status NOT NULL, country char(2) NOT NULL,
             channel text NOT NULL, quantity int NOT NULL, amount numeric(12, 2) NOT NULL, discount numeric, placed_at timestamp NOT NULL);
         INSERT INTO orders SELECT n, h % ({rows} / 50), (enum_range(NULL::status))[h % 7 % 4 + 1], (ARRAY['DE', 'FR', 'US', 'JP', 'BR'])[h % 11 % 5 + 1],
                (ARRAY['web', 'app', 'store'])[h % 3 + 1], h % 13 + 1, h % 99991 * 0.01, CASE WHEN h % 4 = 0 THEN h % 9973 * 0.001 END,
                timestamp '2025-01-01' + n * (interval '365 days' / {rows})
           FROM (SELECT n, abs(hashint8(n)::bigint) FROM (SELECT generate_series(1, {rows}::bigint)) g (n)) g (n, h);
         ALTER TABLE orders ADD PRIMARY KEY (id)"
    )
}

async fn on_clickhouse(pipeline: &Pipeline, table: &str, sql: &str) -> Result<String> {
    // It would answer a repeated filter from memory.
    let from = format!("FROM {}.{table}", pipeline.name);
    pipeline
        .clickhouse(&format!("{} SETTINGS use_query_condition_cache = 0", sql.replace("FROM orders", &from)))
        .await
}

async fn on_postgres(pipeline: &Pipeline, sql: &str) -> Result<String> {
    let line = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).filter_map(|place| row.get(place)).collect::<Vec<_>>().join("\t") + "\n")
        }
        _ => None,
    };
    Ok(pipeline.postgres.simple_query(sql).await?.iter().filter_map(line).collect())
}

async fn timed(
    figures: &mut Figures,
    row: &str,
    column: &'static str,
    query: impl Future<Output = Result<String>>,
) -> Result<String> {
    let began = Instant::now();
    let answer = query.await?;
    figures.record(MILLISECONDS, row, column, began.elapsed().as_secs_f64() * 1000.0);
    Ok(answer)
}

/// Of the queries' ratios to the plain table.
fn median_ratio(figures: &Figures, column: &str) -> f64 {
    let mut ratios = QUERIES.map(|(name, _)| {
        figures.median(MILLISECONDS, name, column) / figures.median(MILLISECONDS, name, PLAIN)
    });
    ratios.sort_by(f64::total_cmp);
    ratios[QUERIES.len() / 2 - 1].midpoint(ratios[QUERIES.len() / 2])
}

pub async fn run(options: &Options, figures: &mut Figures) -> Result<()> {
    let rows = 10 * options.rows;
    let dataset = Dataset::with_tables(vec!["orders".to_owned()], &orders(rows)).await?;
    let (pipeline, name) = (&dataset.pipeline, &dataset.pipeline.name);
    dataset.capture("").await?;
    let stages = pipeline.start_stages()?;
    during("loading", pipeline.wait(&stages)).await?;
    for sql in [
        format!("OPTIMIZE TABLE {name}.orders__rows FINAL"),
        format!("CREATE TABLE {name}.plain ENGINE = MergeTree ORDER BY id AS SELECT * FROM {name}.orders"),
        format!("OPTIMIZE TABLE {name}.plain FINAL"),
    ] {
        during("merging", pipeline.clickhouse(&sql)).await?;
    }
    dataset.settle().await?;
    for (query, sql) in options.in_turns(&QUERIES) {
        let view = timed(figures, query, VIEW, on_clickhouse(pipeline, "orders", sql)).await?;
        let plain = timed(figures, query, PLAIN, on_clickhouse(pipeline, "plain", sql)).await?;
        let source = timed(figures, query, "PostgreSQL", on_postgres(pipeline, sql)).await?;
        ensure!(
            view == source && plain == source,
            "{sql} gives {view:?} on the view, {plain:?} on the plain table, and {source:?}"
        );
    }

    let update = async {
        let (client, mut ticks) = (pipeline.connect().await?, interval(UPDATES.1));
        let ids = format!("ARRAY(SELECT (random() * {rows})::bigint FROM generate_series(1, {}))", UPDATES.0);
        loop {
            ticks.tick().await;
            client
                .batch_execute(&format!(
                    "UPDATE orders SET quantity = quantity % 13 + 1 WHERE id = ANY ({ids})"
                ))
                .await?;
        }
    };
    let ask = async {
        tokio::time::sleep(UPDATES_BEFORE).await;
        for (query, sql) in options.in_turns(&QUERIES) {
            timed(figures, query, UPDATED, on_clickhouse(pipeline, "orders", sql)).await?;
        }
        anyhow::Ok(())
    };
    tokio::select! { asked = during("asking under updates", ask) => asked?, failure = update => return failure }
    pipeline.wait(&stages).await?;
    for (_, sql) in QUERIES.iter().filter(|(_, sql)| sql.contains("quantity")) {
        ensure!(
            on_clickhouse(pipeline, "orders", sql).await? == on_postgres(pipeline, sql).await?,
            "{sql} differs after the updates"
        );
    }
    stages.stop().await?;

    let ratios = [VIEW, UPDATED, "PostgreSQL"].map(|column| (column, median_ratio(figures, column)));
    ratios.iter().for_each(|(column, ratio)| {
        figures.record(MILLISECONDS, "Median ratio to MergeTree", column, *ratio)
    });
    figures.target(
        "Analytical queries: the view's time over a plain MergeTree's, at the median",
        ratios[0].1,
        Bound::AtMost(1.5),
    );
    dataset.discard().await
}
