//! Deleted rows leave ClickHouse's disks, and never come back on the way.

use rdkafka::Offset;
use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, assert_mentions};

use crate::broker;
use crate::support::*;

/// Versions removed, tombstones removed and tombstones kept.
async fn reclaim(pipeline: &Pipeline, more: &[&str]) -> Json {
    let report: Json =
        serde_json::from_str(&pipeline.ok(&[&["reclaim", "--json"], more].concat()).await).unwrap();
    let stream = &report["streams"][0];
    json!([stream["versions_removed"], stream["tombstones_removed"], stream["tombstones_kept"]])
}

/// How many stored rows hold a deleted row's content, and how many are tombstones.
async fn remains(pipeline: &Pipeline) -> String {
    pipeline.clickhouse("SELECT countIf(v = 'doomed'), countIf(_deleted) FROM {db}.items__rows").await
}

#[tokio::test]
async fn reclaim_removes_content_first_and_tombstones_only_when_kafka_cannot_undo_them() {
    let (pipeline, _run) = serving(5, "").await;
    stop_merges(&pipeline).await;
    // The first rows were both captured and loaded.
    reclaim(&pipeline, &[]).await;
    for change in [
        "INSERT INTO items SELECT n, 'doomed' FROM generate_series(101, 120) n",
        "UPDATE items SET v = 'doomed' WHERE id > 110",
        "DELETE FROM items WHERE id > 100",
    ] {
        pipeline.sql(change).await;
        pipeline.wait().await;
    }
    assert_eq!(reclaim(&pipeline, &["--dry-run"]).await, json!([30, 0, 20]));
    assert_eq!(remains(&pipeline).await, "30\t20");
    assert_mentions(
        &pipeline.ok(&["reclaim"]).await,
        &["FREED", "verified", "kept while Kafka could replay"],
    );
    assert_eq!(remains(&pipeline).await, "0\t20");
    // This is what the tombstones were kept for.
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    pipeline.assert_equal("items", "id, v").await;
    assert_ne!(remains(&pipeline).await, "0\t20");
    pipeline.sql("INSERT INTO items VALUES (121, 'doomed')").await;
    pipeline.wait().await;
    pipeline.sql("DELETE FROM items WHERE id = 121").await;
    pipeline.wait().await;

    broker::expire(&pipeline.topic("items"), Offset::End).await;
    let mut reclaiming = pipeline.start_failing(&["reclaim"], "after_buried_versions=return(SIGSTOP)");
    reclaiming.paused().await;
    pipeline.assert_equal("items", "id, v").await;
    assert!(remains(&pipeline).await.starts_with("0\t"));
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items__rows FINAL WHERE _deleted").await, "21");
    // A key that comes back between the two steps must outlive them.
    pipeline.sql("INSERT INTO items VALUES (101, 'back')").await;
    pipeline.wait().await;
    reclaiming.resume();
    assert!(reclaiming.exited().await.success());
    assert_eq!(remains(&pipeline).await, "0\t0");
    assert_eq!(reclaim(&pipeline, &[]).await, json!([0, 0, 0]));
    assert_eq!(pipeline.clickhouse("SHOW TABLES FROM {db} LIKE '%reclaim%'").await, "");
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn reclaim_says_that_it_cannot_work_while_merges_are_stopped_and_frees_space_once_they_run() {
    let (pipeline, _run) = serving(2000, "[reconciler]\npatience = '1s'").await;
    pipeline.clickhouse("SYSTEM STOP MERGES {db}.items__rows").await;
    pipeline.sql("DELETE FROM items WHERE id > 10").await;
    pipeline.wait().await;
    broker::expire(&pipeline.topic("items"), Offset::End).await;
    assert_mentions(&pipeline.refused(&["reclaim"]).await, &["SYSTEM START MERGES"]);
    pipeline.assert_equal("items", "id, v").await;

    pipeline.configure(ITEMS);
    pipeline.clickhouse("SYSTEM START MERGES {db}.items__rows").await;
    let stream = &pipeline.tidemark(&["reclaim", "--json"]).await.json()["streams"][0];
    assert_eq!(stream["tombstones_removed"], 1990);
    assert!(stream["bytes_after"].as_u64() < stream["bytes_before"].as_u64(), "{stream:#}");
    pipeline.assert_equal("items", "id, v").await;
}

#[tokio::test]
async fn a_ttl_is_refused_wherever_it_is_put() {
    let (pipeline, _run) = serving(3, "").await;
    let expiry = "TTL toDateTime(_seq) + INTERVAL 100 YEAR";
    for (add, remove) in [
        (format!("MODIFY {expiry}"), "REMOVE TTL"),
        (format!("MODIFY COLUMN _deleted Bool {expiry}"), "MODIFY COLUMN _deleted REMOVE TTL"),
    ] {
        pipeline.clickhouse(&format!("ALTER TABLE {{db}}.items__rows {add}")).await;
        for command in
            [&["status", "--check"][..], &["check"], &["init"], &["reclaim"], &["reconcile", "--once"]]
        {
            assert_mentions(&pipeline.refused(command).await, &["has a TTL", "REMOVE TTL"]);
        }
        pipeline.clickhouse(&format!("ALTER TABLE {{db}}.items__rows {remove}")).await;
        pipeline.wait().await;
        assert_clean(&pipeline).await;
    }
}
