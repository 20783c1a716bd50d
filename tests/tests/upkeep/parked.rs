//! What cannot be stored is set aside and reported, and its neighbours land.

use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, Record, assert_mentions};

use crate::broker;
use crate::support::*;

async fn parked(pipeline: &Pipeline) -> Vec<Json> {
    serde_json::from_str(&pipeline.ok(&["parked", "list", "--json"]).await).unwrap()
}

/// SQL for text that hardly compresses.
fn noise(bytes: usize) -> String {
    let piece = "encode(sha384(n::text::bytea), 'base64')";
    format!("(SELECT string_agg({piece}, '') FROM generate_series(1, {}) n)", bytes / 64)
}

async fn ids(pipeline: &Pipeline) -> String {
    pipeline.clickhouse("SELECT id FROM {db}.items ORDER BY id").await.replace('\n', " ")
}

#[tokio::test]
async fn poison_is_set_aside_with_its_bytes_and_every_good_record_lands() {
    let (pipeline, run) = serving(2, ONE_PARTITION).await;
    let topic = pipeline.topic("items");
    let mut good = topic.records().pop().unwrap();
    // With a checksum that fails, each would be passed over as damaged.
    good.headers.remove("tidemark.sum");
    let value = good.value.clone().unwrap();
    let poisons = [
        None,
        Some(vec![0, 1]),
        Some([&[0x7f], &value[1..]].concat()),
        Some(value[..value.len() - 3].to_vec()),
    ];
    let mut expected = Vec::new();
    for (id, value) in (3..).zip(poisons) {
        // From a stranger, and under the headers of a real event.
        for headers in [Default::default(), good.headers.clone()] {
            let offset =
                broker::send(&topic, &Record { value: value.clone(), headers, ..good.clone() }).await;
            let hex: String = value.iter().flatten().map(|byte| format!("{byte:02x}")).collect();
            expected.push(format!("{offset}\t{hex}\t1"));
        }
        insert_items(&pipeline, id, id).await;
    }
    expected.push(format!("{}\t\t1", broker::send_garbled_header(&topic).await));
    insert_items(&pipeline, 7, 7).await;
    pipeline.served().await;
    pipeline.assert_equal("items", "id, v").await;
    let kept = "SELECT offset, payload_hex, reason != '' FROM {db}._tidemark_parked FINAL ORDER BY offset";
    assert_eq!(pipeline.clickhouse(kept).await, expected.join("\n"));
    assert_mentions(&pipeline.refused(&["status", "--check"]).await, &["is parked", "parked list"]);
    assert_mentions(&pipeline.refused(&["wait"]).await, &["is parked"]);
    assert_eq!(run.metric("tidemark_parked_records").await, 9.0);

    let first = parked(&pipeline).await[0]["id"].as_str().unwrap().to_owned();
    pipeline.ok(&["parked", "drop", &first]).await;
    assert_eq!(parked(&pipeline).await.len(), 8);
    assert_mentions(&pipeline.refused(&["parked", "drop", &first]).await, &["neither a stream nor"]);
    assert_mentions(&pipeline.refused(&["parked", "retry"]).await, &["8 are still parked"]);
    pipeline.ok(&["parked", "drop", "--all"]).await;
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    pipeline.assert_items_arrive().await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn a_value_that_clickhouse_rejects_is_parked_before_the_offset_moves_and_can_be_retried() {
    let (pipeline, run) = serving(3, ONE_PARTITION).await;
    run.stop().await;
    pipeline
        .clickhouse("ALTER TABLE {db}.items__rows ADD CONSTRAINT polite CHECK ifNull(v, '') != 'rude'")
        .await;
    pipeline.sql("INSERT INTO items VALUES (4); UPDATE items SET v = 'rude' WHERE id = 2; INSERT INTO items VALUES (5)").await;
    let _producer = pipeline.start(&["produce"]);
    pipeline.start_failing(&["sink"], "before_offsets=return(SIGKILL)").exited().await;
    let records = parked(&pipeline).await;
    assert_eq!(records.len(), 1);
    assert_mentions(&records[0]["key"].to_string(), &["2"]);
    assert_mentions(&records[0]["reason"].to_string(), &["polite"]);
    // The older version of the row must not pass for the current one.
    assert_eq!(ids(&pipeline).await, "1 3 4 5");

    let _sink = pipeline.start(&["sink"]);
    assert_mentions(
        &pipeline.refused(&["parked", "retry", "--timeout", "2m"]).await,
        &["1 are still parked"],
    );
    pipeline.clickhouse("ALTER TABLE {db}.items__rows DROP CONSTRAINT polite").await;
    assert_mentions(&pipeline.ok(&["parked", "retry", "items"]).await, &["0 are still parked"]);
    pipeline.assert_items_arrive().await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn a_row_of_16_mib_arrives_and_one_above_the_limit_is_parked_by_key() {
    let (pipeline, _run) = serving(2, "").await;
    pipeline.sql(&format!("UPDATE items SET v = {} WHERE id = 1", noise(16 << 20))).await;
    pipeline.wait().await;
    let copied =
        pipeline.clickhouse("SELECT length(v), lower(hex(MD5(v))) FROM {db}.items WHERE id = 1").await;
    assert_eq!(copied, pipeline.sql("SELECT 16 << 20, md5(v) FROM items WHERE id = 1").await);

    pipeline
        .sql("UPDATE items SET v = repeat('x', 21 << 20) WHERE id = 2; INSERT INTO items VALUES (3)")
        .await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "2m"]).await, &["max_row_bytes"]);
    assert_eq!(ids(&pipeline).await, "1 3");
    pipeline.ok(&["parked", "drop", "items"]).await;
    let watermark = pipeline.wait().await;
    assert_eq!(found(&reconcile(&pipeline, &["--repair"]).await["streams"][0]), json!({}));
    assert_eq!(pipeline.wait().await, watermark);

    pipeline.sql("UPDATE items SET v = 'small again' WHERE id = 2").await;
    pipeline.wait().await;
    assert_eq!(ids(&pipeline).await, "1 2 3");
}

#[tokio::test]
async fn a_topics_size_limit_parks_only_the_rows_above_it() {
    let (pipeline, _run) = serving(1, ONE_PARTITION).await;
    let topic = pipeline.topic("items");
    broker::limit_message_bytes(&topic, 1 << 20).await;
    pipeline
        .sql(&format!("INSERT INTO items VALUES (2, 'small'), (3, {}), (4, 'small')", noise(4 << 20)))
        .await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "2m"]).await, &["max.message.bytes"]);
    assert_eq!(ids(&pipeline).await, "1 2 4");
    let head = pipeline.status().await["head"].clone();
    let report = reconcile(&pipeline, &["--repair"]).await;
    assert_eq!((&report["outcome"], &report["streams"][0]["parked"]), (&json!("differs"), &json!(1)));
    assert_eq!(pipeline.status().await["head"], head);

    // Far below the size of the producer's batches.
    broker::limit_message_bytes(&topic, 20_000).await;
    let row = "(SELECT string_agg(md5(n || '/' || m), '') FROM generate_series(1, 30) m)";
    pipeline.sql(&format!("INSERT INTO items SELECT n, {row} FROM generate_series(101, 1100) n")).await;
    pipeline.served().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items").await, "1003");
    assert_eq!(parked(&pipeline).await.len(), 1);

    broker::limit_message_bytes(&topic, 8 << 20).await;
    pipeline.ok(&["parked", "retry", "--all", "--timeout", "2m"]).await;
    pipeline.assert_items_arrive().await;
}
