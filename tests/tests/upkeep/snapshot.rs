//! Loads, pauses, repairs and archives in snapshot order, each beside a writer that stays open.

use serde_json::json;
use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

const SNAPSHOT: &str = "[producer]\norder = 'snapshot'\nflush_interval = '30ms'\nlease = '3s'\n";

#[tokio::test]
async fn upkeep_goes_on_beside_an_open_writer_and_no_watermark_is_consistent_meanwhile() {
    let (pipeline, _run) = serving(50, SNAPSHOT).await;
    let consistent = async || pipeline.ok(&["wait", "--consistent", "--timeout", "2m"]).await;
    let writer = pipeline.session().await;
    writer.sql("BEGIN; UPDATE items SET v = 'late' WHERE id = 1").await;

    pipeline.sql("CREATE TABLE other (id int); INSERT INTO other SELECT generate_series(1, 900)").await;
    pipeline.init(&format!("{}{SNAPSHOT}", streams(&["items", "other"]))).await;
    consistent().await;
    pipeline.assert_equal("other", "id").await;

    tamper(&pipeline, "items", "DELETE WHERE id = 7").await;
    assert_eq!(
        found(&reconcile(&pipeline, &["--repair", "items"]).await["streams"][0]),
        json!({"missing": 1})
    );
    pipeline.ok(&["init", "--rebuild", "other"]).await;
    consistent().await;
    assert_proven_equal(&pipeline).await;

    pipeline.sql("TRUNCATE other").await;
    let refusal = pipeline.refused(&["wait", "items", "--consistent", "--timeout", "3s"]).await;
    assert_mentions(&refusal, &["no consistent watermark"]);
    reconcile(&pipeline, &["--repair", "other"]).await;
    consistent().await;

    pipeline.ok(&["pause", "items"]).await;
    pipeline.problem("paused").await;
    eventually("it has stepped aside", async || {
        pipeline.sql("SELECT suspension IS NOT NULL FROM {schema}.streams WHERE name = 'items'").await == "t"
    })
    .await;
    let own_seq =
        writer.sql(&format!("SELECT currval('tidemark_{}.outbox_seq_seq'); COMMIT", pipeline.name)).await;
    let settled =
        format!("SELECT groupArray(stream) FROM {{db}}._tidemark_served WHERE settled >= {own_seq}");
    eventually("only the other stream is settled", async || {
        pipeline.clickhouse(&settled).await == "['other']"
    })
    .await;
    pipeline.ok(&["resume", "items"]).await;
    let pin = consistent().await;
    pipeline.assert_equal("items", "id, v").await;
    let recorded = format!("SELECT countIf(consistent >= {pin}) FROM {{db}}._tidemark_served");
    assert_eq!(pipeline.clickhouse(&recorded).await, "2");
}

#[tokio::test]
async fn a_late_row_of_a_dropped_partition_deletes_nothing_from_the_archive() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
             CREATE TABLE old PARTITION OF items FOR VALUES FROM (0) TO (10); INSERT INTO items VALUES (1, 'kept')",
        )
        .await;
    pipeline.init(&format!("{ITEMS}archive = true\n{SNAPSHOT}")).await;
    let (producer, _sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.wait().await;
    let writer = pipeline.session().await;
    writer.sql("BEGIN; UPDATE items SET v = 'late'").await;
    pipeline.wait().await;
    producer.stop().await;
    writer.sql("COMMIT; DROP TABLE old").await;
    let _producer = pipeline.start(&["produce"]);
    pipeline.problem("archive").await;
    pipeline.ok(&["archive", "accept", "items"]).await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT * FROM {db}.items").await, "1\tkept");
}
