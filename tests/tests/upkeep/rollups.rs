//! The manual's rollup stays right, and `check` names those that cannot.

use tidemark_tests::{Pipeline, assert_mentions};

use crate::support::*;

#[tokio::test]
async fn the_documented_rollup_stays_right_and_check_names_both_wrong_kinds() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE orders (id int PRIMARY KEY, placed_at timestamp NOT NULL, amount numeric NOT NULL, v text);
             INSERT INTO orders SELECT n, timestamp '2026-01-01' + n * interval '5 hours', n * 1.5 FROM generate_series(1, 20) n",
        )
        .await;
    pipeline.init(&streams(&["orders"])).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    let section = include_str!("../../../docs/queries.md").split("\n## Rollups").nth(1).unwrap();
    let recipe = section.split("```sql\n").nth(1).unwrap().split(";\n```").next().unwrap();
    pipeline.clickhouse(&recipe.replace("shop.", "{db}.").replace("reports.", "{db}.")).await;
    for change in [
        "UPDATE orders SET amount = amount + 0.125 WHERE id < 9; DELETE FROM orders WHERE id > 17",
        "ALTER TABLE orders ALTER v TYPE int USING 1; UPDATE orders SET placed_at = placed_at + interval '1 day' WHERE id = 1",
    ] {
        pipeline.sql(change).await;
        pipeline.ok(&["replay", "--from", "earliest"]).await;
        pipeline.wait().await;
        for verb in ["WAIT", "REFRESH", "WAIT"] {
            pipeline.clickhouse(&format!("SYSTEM {verb} VIEW {{db}}.daily_orders")).await;
        }
        let source =
            "SELECT placed_at::date, count(*), trim_scale(sum(amount)) FROM orders GROUP BY 1 ORDER BY 1";
        assert_eq!(
            pipeline.clickhouse("SELECT * FROM {db}.daily_orders ORDER BY 1").await,
            pipeline.sql(source).await
        );
    }
    assert!(!pipeline.ok(&["check"]).await.contains("materialized view"));

    for (name, source) in [("never", "orders"), ("twice", "orders__rows_2")] {
        let view = format!(
            "CREATE MATERIALIZED VIEW {{db}}.{name} ENGINE = Memory AS SELECT count() AS n FROM {{db}}.{source}"
        );
        pipeline.clickhouse(&view).await;
    }
    assert_mentions(
        &pipeline.ok(&["check"]).await,
        &[".never reads", "never updates", ".twice reads", "counts rows twice", "refreshable"],
    );
}
