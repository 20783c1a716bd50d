//! A byte that changes in the broker's log is never served.

use std::os::unix::fs::FileExt;

use tidemark_tests::{Pipeline, Server, Servers, Topic, assert_mentions, eventually};

/// Overwrites the last `text` in the log of a topic's first partition with `with`, which is as long.
fn damage(kafka: &Server, topic: &Topic, text: &[u8], with: &[u8]) {
    let log = kafka.folder().join(format!("data/{}-0/{:020}.log", topic.name, 0));
    let place = std::fs::read(&log).unwrap().windows(text.len()).rposition(|bytes| bytes == text);
    let file = std::fs::OpenOptions::new().write(true).open(log).unwrap();
    file.write_all_at(with, place.expect("the log has that text") as u64).unwrap();
}

#[tokio::test]
async fn a_damaged_event_is_a_hole_and_a_damaged_manifest_or_schema_is_not_believed() {
    let kafka = Server::start("kafka").await;
    let pipeline = Pipeline::on(Servers { kafka: kafka.address.clone(), ..Servers::shared() }).await;
    pipeline.install_items("[kafka]\npartitions = 1").await;
    let (items, producer) = (pipeline.topic("items"), pipeline.start(&["produce"]));
    eventually("the load is over", async || pipeline.sql("TABLE {schema}.loads").await.is_empty()).await;
    pipeline.sql("INSERT INTO items SELECT n, 'pay ' || n * 1000 FROM generate_series(1, 6) n").await;
    eventually("they are published", async || items.records().len() == 6).await;
    damage(&kafka, &items, b"pay 1000", b"pay 9000");
    damage(&kafka, &items, b"tidemark.seq\x023", b"tidemark.seq\x029");
    damage(&kafka, &items, b"tidemark.prev\x023", b"tidemark.prew\x023");
    let sink = pipeline.start(&["sink"]);
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "2m"]).await, &["has a hole"]);
    let stored = async || pipeline.clickhouse("SELECT sum(id) FROM {db}.items").await;
    eventually("only the others are stored", async || stored().await == "13").await;
    pipeline.tidemark(&["reconcile", "--once", "--repair"]).await;
    pipeline.assert_items_arrive().await;

    pipeline.clickhouse("ALTER TABLE {db}.items__rows DELETE WHERE id = 1 SETTINGS mutations_sync = 2").await;
    pipeline.tidemark(&["replay", "--from", "earliest"]).await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["has a hole"]);
    pipeline.tidemark(&["reconcile", "--once", "--repair"]).await;
    pipeline.assert_items_arrive().await;

    let watermark = pipeline.wait().await;
    producer.stop().await;
    sink.stop().await;
    let said = |watermark: String| format!("\"watermark\":{watermark}").into_bytes();
    let inflated = "9".repeat(watermark.to_string().len());
    damage(&kafka, &pipeline.topic("_progress"), &said(watermark.to_string()), &said(inflated));
    damage(&kafka, &pipeline.topic("_schemas"), b"\"name\":\"v\"", b"\"name\":\"w\"");
    let sink = pipeline.start(&["sink"]);
    sink.logs("restart the producer").await;
    let producer = pipeline.start(&["produce"]);
    pipeline.sql("UPDATE items SET v = 'paid' WHERE id = 1").await;
    assert_eq!(pipeline.wait().await, watermark + 1);
    pipeline.assert_equal("items", "id, v").await;
    drop((producer, sink));
    pipeline.remove().await;
}
