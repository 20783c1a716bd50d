//! What was deleted or overwritten leaves every ClickHouse table, with no step or at once.

use tidemark_tests::{Pipeline, assert_mentions, eventually, install, todays_binary};

use crate::support::*;

/// Every table of the pipeline's database that has `marker`, as text or in hexadecimal.
pub async fn tables_with(pipeline: &Pipeline, marker: &str) -> Vec<String> {
    let mut found = Vec::new();
    let tables = pipeline
        .clickhouse("SELECT name FROM system.tables WHERE database = '{db}' AND engine LIKE '%MergeTree'")
        .await;
    for table in tables.lines() {
        let all = pipeline.clickhouse(&format!("SELECT * FROM {{db}}.{table}")).await;
        found.extend((all.contains(marker) || all.contains(&hex::encode(marker))).then(|| table.to_owned()));
    }
    found
}

async fn never_merge(pipeline: &Pipeline, tables: &[&str]) {
    for table in tables {
        let setting = "MODIFY SETTING max_bytes_to_merge_at_max_space_in_pool = 1";
        pipeline.clickhouse(&format!("ALTER TABLE {{db}}.{table} {setting}")).await;
    }
}

async fn each_served(pipeline: &Pipeline, changes: &[&str]) {
    for change in changes {
        pipeline.sql(change).await;
        pipeline.served().await;
    }
}

#[tokio::test]
async fn reclaim_removes_all_that_it_says_it_has() {
    let pipeline = Pipeline::with_items().await;
    let both = streams(&["items", "other"]);
    pipeline
        .sql("CREATE TABLE other (id int PRIMARY KEY, v text); INSERT INTO other VALUES (1, 'SECRET')")
        .await;
    pipeline.init(&both).await;
    let run = pipeline.run();
    pipeline.wait().await;
    never_merge(&pipeline, &["items__rows", "_tidemark_parked"]).await;
    pipeline.clickhouse("ALTER TABLE {db}.items__rows ADD CONSTRAINT small CHECK id < 100 OR _deleted").await;
    each_served(
        &pipeline,
        &[
            "INSERT INTO items VALUES (1, 'SECRET'), (2, 'SECRET'), (3, 'kept'), (100, 'SECRET')",
            "UPDATE items SET v = 'anonymous' WHERE id = 1; DELETE FROM items WHERE id IN (2, 100)",
            "INSERT INTO items VALUES (2, 'another')",
        ],
    )
    .await;
    pipeline.init(ITEMS).await;
    pipeline.sql("DELETE FROM other").await;
    let said = pipeline.ok(&["reclaim", "--dry-run"]).await;
    assert_mentions(&said, &["stream other: it was removed", "--drop-data"]);
    pipeline.init(&both).await;
    pipeline.wait().await;
    assert_eq!(tables_with(&pipeline, "SECRET").await, ["items__rows", "other__rows"]);
    assert_mentions(&pipeline.ok(&["reclaim"]).await, &["verified"]);
    assert_eq!(tables_with(&pipeline, "SECRET").await, [""; 0]);
    pipeline.assert_equal("items", "id, v").await;

    run.stop().await;
    pipeline.sql("TRUNCATE items").await;
    let said = pipeline.ok(&["reclaim"]).await;
    assert!(
        !said.contains("verified") && said.contains("stream items: the copy lacks some changes"),
        "{said}"
    );
}

#[tokio::test]
async fn the_service_erases_by_itself_and_history_after_its_retention() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text, ends timestamptz)").await;
    pipeline
        .init(&format!("{ITEMS}pin_retention = '2s'\nexpiry = 'ends'\n[reconciler]\nreclaim_interval = '1s'"))
        .await;
    never_merge(&pipeline, &["items__rows"]).await;
    let _run = pipeline.run();
    each_served(&pipeline, &[
        "INSERT INTO items VALUES (1, 'SECRET'), (2, 'SECRET'); INSERT INTO items VALUES (3, 'SECRET', now() + '3 s')",
        "UPDATE items SET v = 'anonymous' WHERE id = 1; DELETE FROM items WHERE id = 2",
    ])
    .await;
    assert_eq!(tables_with(&pipeline, "SECRET").await, ["items__history", "items__rows"]);
    let reconciler = pipeline.start(&["reconcile"]);
    eventually("it is erased", async || tables_with(&pipeline, "SECRET").await.is_empty()).await;
    assert_eq!(pipeline.clickhouse("SELECT id, v FROM {db}.items").await, "1\tanonymous");
    assert!(reconciler.metric("tidemark_reclaim_due_timestamp_seconds").await > 0.0);
}

#[tokio::test]
async fn the_values_in_records_that_format_1_parked_are_erased() {
    let mut pipeline = Pipeline::new().await;
    pipeline.binary = install("released").await.join("tidemark");
    pipeline.install_items("").await;
    never_merge(&pipeline, &["_tidemark_parked"]).await;
    pipeline.clickhouse("ALTER TABLE {db}.items__rows ADD CONSTRAINT small CHECK id < 100 OR _deleted").await;
    let run = pipeline.run();
    pipeline.wait().await;
    each_served(
        &pipeline,
        &["INSERT INTO items VALUES (100, 'SECRET'), (101, 'SECRET')", "DELETE FROM items WHERE id = 100"],
    )
    .await;
    run.stop().await;
    assert_eq!(tables_with(&pipeline, "SECRET").await, ["_tidemark_parked"]);
    pipeline.binary = todays_binary();
    pipeline.ok(&["init"]).await;
    pipeline.ok(&["reclaim"]).await;
    assert_eq!(tables_with(&pipeline, "SECRET").await, [""; 0]);
    let records = "SELECT key, state, reason != '' FROM {db}._tidemark_parked ORDER BY key";
    assert_eq!(pipeline.clickhouse(records).await, "[\"100\"]\t2\t0\n[\"101\"]\t0\t1");
}

#[tokio::test]
async fn init_says_what_it_starts_to_export_and_how_long_kafka_keeps_what_it_stops() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text, card text)").await;
    let init = async |excluded: &str| {
        let topic = "[kafka.topic]\nretention.ms = 86400000\nsegment.ms = 86400000";
        pipeline.configure(&format!("{ITEMS}exclude = [{excluded}]\n{topic}"));
        pipeline.tidemark(&["init"]).await.text()
    };
    assert_mentions(&init("'card'").await, &["starts to export \"id\", \"v\"\n"]);
    assert!(!init("'card'").await.contains("export"));
    let day = "SELECT to_char(now() AT TIME ZONE 'UTC' + '2 days', 'YYYY-MM-DD')";
    let (before, said, after) = (pipeline.sql(day).await, init("'v'").await, pipeline.sql(day).await);
    assert_mentions(&said, &["starts to export \"card\"", "stops exporting \"v\""]);
    assert!(said.contains(&format!("until {before}")) || said.contains(&format!("until {after}")), "{said}");
}
