//! Changes that fire no trigger end equal with no manual step, however much they delete.

use tidemark_tests::{Pipeline, assert_mentions};

use crate::support::*;

#[tokio::test]
async fn truncate_and_rewrites_end_equal_and_stay_so_through_a_replay() {
    let (pipeline, _run) = serving(100, "").await;
    pipeline.sql("BEGIN; TRUNCATE items; INSERT INTO items VALUES (2, 'again'); COMMIT").await;
    pipeline.problem("truncated or rewritten").await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "1s"]).await, &["resync", "no reconciler"]);

    let _service = pipeline.start(&["reconcile"]);
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT * FROM {db}.items").await, "2\tagain");
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    assert_eq!(pipeline.clickhouse("SELECT * FROM {db}.items").await, "2\tagain");

    insert_items(&pipeline, 3, 50).await;
    pipeline.wait().await;
    for rewrite in ["v TYPE text USING upper(v)", "id TYPE bigint USING id + 1000"] {
        pipeline.sql(&format!("ALTER TABLE items ALTER {rewrite}")).await;
        pipeline.assert_items_arrive().await;
    }

    let trigger = format!("TRIGGER \"tidemark.{}.items\"", pipeline.name);
    pipeline.sql(&format!("ALTER TABLE items DISABLE {trigger}; UPDATE items SET v = 'unheard'")).await;
    assert_mentions(&pipeline.problem("is disabled").await, &["tidemark init"]);
    pipeline
        .sql(&format!("DELETE FROM items WHERE id = 1002; ALTER TABLE items ENABLE ALWAYS {trigger}"))
        .await;
    pipeline.assert_items_arrive().await;
    assert_clean(&pipeline).await;

    pipeline.sql("ALTER TABLE items ENABLE TRIGGER ALL").await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["session_replication_role", "tidemark init"]);
    pipeline.sql("SET session_replication_role = replica; UPDATE items SET v = 'as a replica'").await;
    pipeline.ok(&["init"]).await;
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn partitions_that_come_and_go_end_equal() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, v text) PARTITION BY RANGE (id); \
             CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (100); \
             CREATE TABLE middle PARTITION OF items FOR VALUES FROM (100) TO (200); \
             CREATE TABLE high (v text, id int PRIMARY KEY); \
             INSERT INTO high SELECT 'high', n FROM generate_series(200, 260) n",
        )
        .await;
    insert_items(&pipeline, 1, 150).await;
    pipeline.init(ITEMS).await;
    let _run = pipeline.start(&["run"]);
    pipeline.assert_items_arrive().await;
    for change in [
        "ALTER TABLE items ATTACH PARTITION high FOR VALUES FROM (200) TO (300)",
        "ALTER TABLE items DETACH PARTITION low",
        "UPDATE low SET v = 'while away'; ALTER TABLE items ATTACH PARTITION low FOR VALUES FROM (0) TO (100)",
        // Away and back between two looks at the catalog.
        "ALTER TABLE items DETACH PARTITION low; UPDATE low SET v = 'in a blink'; DELETE FROM low WHERE id < 5; \
         ALTER TABLE items ATTACH PARTITION low FOR VALUES FROM (0) TO (100)",
        "TRUNCATE middle",
        "ALTER TABLE items DETACH PARTITION high CONCURRENTLY",
        "DROP TABLE low",
    ] {
        pipeline.sql(change).await;
        pipeline.assert_items_arrive().await;
    }
    assert_clean(&pipeline).await;
}
