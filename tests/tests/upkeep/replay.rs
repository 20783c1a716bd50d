//! Replay changes nothing, rebuilds what was lost, and owns up to what Kafka no longer holds.

use rdkafka::Offset;
use serde_json::json;
use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::broker;
use crate::support::*;

async fn stored_rows(pipeline: &Pipeline) -> usize {
    pipeline.clickhouse("SELECT count() FROM {db}.items__rows").await.parse().unwrap()
}

#[tokio::test]
async fn kafkas_own_reset_loses_nothing_either_way() {
    let (pipeline, run) = serving(40, "").await;
    pipeline.sql("UPDATE items SET v = 'new' WHERE id < 20; DELETE FROM items WHERE id % 5 = 0").await;
    let (watermark, before) = (pipeline.wait().await, versions(&pipeline).await);
    run.stop().await;

    pipeline.reset_offsets("items", "--to-earliest").await;
    let (events, sink) = (pipeline.topic("items").records().len() as f64, pipeline.start(&["sink"]));
    eventually("all is stored again", async || sink.metric("tidemark_stored_rows_total").await == events)
        .await;
    assert_eq!((pipeline.wait().await, versions(&pipeline).await), (watermark, before));
    sink.stop().await;

    let _producer = pipeline.start(&["produce"]);
    pipeline.sql("UPDATE items SET v = 'skipped'; DELETE FROM items WHERE id = 1").await;
    pipeline.published().await;
    pipeline.reset_offsets("items", "--to-latest").await;
    let sink = pipeline.start(&["sink"]);
    pipeline.assert_items_arrive().await;
    sink.stop().await;

    pipeline.sql("UPDATE items SET v = 'in a hole'; DELETE FROM items WHERE id = 2").await;
    pipeline.published().await;
    pipeline.skip_as_hole("items").await;
    let _sink = pipeline.start(&["sink"]);
    pipeline.served().await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["has a hole"]);
    assert_mentions(&pipeline.refused(&["reclaim"]).await, &["has a hole"]);

    // Kafka still has these events, so a replay closes the hole as well as the reconciler would.
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    pipeline.assert_items_arrive().await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn events_that_expired_unread_are_a_hole_that_repair_closes() {
    let (pipeline, run) = serving(3, ONE_PARTITION).await;
    run.stop().await;
    let (topic, _producer) = (pipeline.topic("items"), pipeline.start(&["produce"]));
    pipeline.sql("DELETE FROM items WHERE id = 1").await;
    insert_items(&pipeline, 101, 119).await;
    pipeline.published().await;
    let records = topic.records();
    broker::expire(&topic, Offset::Offset(records[records.len() - 10].offset)).await;

    let _sink = pipeline.start(&["sink"]);
    pipeline.served().await;
    assert_eq!(
        pipeline.clickhouse("SELECT min(id), count() FROM {db}.items WHERE id > 100").await,
        "110\t10"
    );
    assert_mentions(&pipeline.refused(&["wait"]).await, &["has a hole", "reconcile --once --repair"]);
    assert_eq!(pipeline.clickhouse("SELECT whole FROM {db}._tidemark_served").await, "0");

    let stream = &reconcile(&pipeline, &["--repair"]).await["streams"][0];
    assert_eq!(found(stream), json!({"missing": 9, "wrongly_alive": 1}));
    pipeline.assert_items_arrive().await;
    // The hole is closed for good, though a replay meets the same break in the chain.
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn replay_starts_where_it_is_told_beside_a_running_sink() {
    let (pipeline, _run) = serving(30, "").await;
    stop_merges(&pipeline).await;
    let seq = (pipeline.wait().await + 1).to_string();
    pipeline.sql("UPDATE items SET v = 'second' WHERE id <= 8").await;
    pipeline.wait().await;
    let time = pipeline.sql("SELECT to_json(clock_timestamp()) #>> '{}'").await;
    pipeline.sql("DELETE FROM items WHERE id <= 3").await;
    pipeline.wait().await;

    let (before, rows) = (versions(&pipeline).await, stored_rows(&pipeline).await);
    let plan = pipeline.ok(&["replay", "--from", &seq, "--dry-run"]).await;
    assert_mentions(&plan, &["FIRST SEQ", &seq, "nothing was changed"]);
    assert_eq!(stored_rows(&pipeline).await, rows);
    let all = pipeline.topic("items").records().len();
    for (from, events) in [("earliest", all), (&seq, 11), (&time, 3), ("999999", 0)] {
        assert_eq!(
            pipeline.ok(&["replay", "--from", from]).await.trim(),
            format!("replayed {events} events")
        );
        assert_eq!(versions(&pipeline).await, before);
    }
    assert_mentions(&pipeline.refused(&["replay", "--from", "yesterday"]).await, &["earliest"]);
    assert_mentions(&pipeline.refused(&["replay", "nothing", "--from", "1"]).await, &["choose among: items"]);

    // Slowed down until it has progress to show.
    pipeline.configure(&format!("{ITEMS}[sink]\nbatch_rows = 20"));
    let mut slow = pipeline.start_failing(&["replay", "--from", "earliest"], "before_insert=2*sleep(1600)");
    assert!(slow.exited().await.success());
    assert_mentions(&slow.log(), &["replaying: ", "%"]);

    let writer =
        Writer::start(&pipeline, "UPDATE items SET v = random() WHERE id = (SELECT (random() * 30)::int)")
            .await;
    pipeline.ok(&["replay", "items", "--from", "earliest"]).await;
    writer.stop().await;
    pipeline.assert_items_arrive().await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn replay_rebuilds_an_emptied_or_dropped_database() {
    let (pipeline, run) = serving(40, "").await;
    pipeline.sql("UPDATE items SET v = 'new' WHERE id < 20; DELETE FROM items WHERE id % 5 = 0").await;
    let (watermark, before) = (pipeline.wait().await, versions(&pipeline).await);
    pipeline.clickhouse("TRUNCATE {db}.items__rows").await;
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    assert_eq!(versions(&pipeline).await, before);

    // A running sink needs no command at all.
    pipeline.clickhouse("DROP DATABASE {db} SYNC").await;
    assert_eq!((pipeline.wait().await, versions(&pipeline).await), (watermark, before.clone()));
    run.stop().await;
    for loss in ["TRUNCATE ALL TABLES FROM {db}", "DROP DATABASE {db} SYNC"] {
        pipeline.clickhouse(loss).await;
        pipeline.ok(&["replay", "--from", "earliest"]).await;
        assert_eq!((pipeline.wait().await, versions(&pipeline).await), (watermark, before.clone()));
    }

    let _run = pipeline.run();
    for (loss, first) in [("TRUNCATE {db}.items__rows", 100), ("DROP DATABASE {db} SYNC", 200)] {
        broker::expire(&pipeline.topic("items"), Offset::End).await;
        insert_items(&pipeline, first, first + 9).await;
        pipeline.wait().await;
        pipeline.clickhouse(loss).await;
        assert_mentions(&pipeline.ok(&["replay", "--from", "earliest"]).await, &["has a hole"]);
        assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items").await, "10");
        assert_mentions(&pipeline.refused(&["wait"]).await, &["has a hole"]);
        reconcile(&pipeline, &["--repair"]).await;
        pipeline.assert_items_arrive().await;
    }
}

#[tokio::test]
async fn an_old_event_delivered_alone_never_outranks_a_later_one() {
    let (pipeline, _run) = serving(3, ONE_PARTITION).await;
    let topic = pipeline.topic("items");
    pipeline.sql("DELETE FROM items WHERE id IN (1, 2)").await;
    pipeline.sql("BEGIN; INSERT INTO items VALUES (4, 'a'); DELETE FROM items WHERE id = 4; INSERT INTO items VALUES (4, 'b'); COMMIT").await;
    pipeline.wait().await;
    let deletion = topic.records().into_iter().rfind(|record| record.key.contains('2')).unwrap();
    let first_version = topic.records().into_iter().find(|record| record.key.contains('1')).unwrap();
    pipeline.sql("INSERT INTO items VALUES (2, 'back')").await;
    pipeline.wait().await;

    let merge = "OPTIMIZE TABLE {db}.items__rows FINAL";
    stop_merges(&pipeline).await;
    // First against the parts as they were inserted, and then against one merged part.
    for marker in [10, 11] {
        let before = versions(&pipeline).await;
        broker::send(&topic, &first_version).await;
        broker::send(&topic, &deletion).await;
        insert_items(&pipeline, marker, marker).await;
        pipeline.assert_items_arrive().await;
        assert!(versions(&pipeline).await.starts_with(&before));
        pipeline.clickhouse(merge).await;
        pipeline.assert_equal("items", "id, v").await;
    }
    assert_eq!(
        pipeline.clickhouse("SELECT id, v FROM {db}.items WHERE id < 5 ORDER BY id").await,
        "2\tback\n3\tv3\n4\tb"
    );
}

#[tokio::test]
async fn older_copies_of_the_rows_and_the_ledger_are_brought_up_to_date_from_kafka() {
    let (pipeline, _run) = serving(40, "").await;
    let tables = ["_tidemark_ledger", "items__rows"];
    for table in tables {
        pipeline.clickhouse(&format!("CREATE TABLE {{db}}.old{table} AS {{db}}.{table}")).await;
        pipeline.clickhouse(&format!("INSERT INTO {{db}}.old{table} SELECT * FROM {{db}}.{table}")).await;
    }
    pipeline.sql("UPDATE items SET v = 'new' WHERE id < 20; DELETE FROM items WHERE id % 5 = 0").await;
    pipeline.wait().await;
    for table in tables.into_iter().rev() {
        pipeline
            .clickhouse(&format!(
                "ALTER TABLE {{db}}.{table} REPLACE PARTITION tuple() FROM {{db}}.old{table}"
            ))
            .await;
        pipeline.clickhouse(&format!("DROP TABLE {{db}}.old{table}")).await;
    }
    // One partition shows the break by a later event, and the others only by the manifest.
    pipeline.sql("UPDATE items SET v = 'later' WHERE id = 1").await;
    pipeline.assert_items_arrive().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}._tidemark_holes").await, "0");
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    pipeline.assert_equal("items", "id, v").await;
}

#[tokio::test]
async fn a_migration_in_the_middle_of_a_replay_does_not_fail_it() {
    let (pipeline, _run) = serving(10, "").await;
    let mut replay =
        pipeline.start_failing(&["replay", "--from", "earliest"], "before_replay=1*return(SIGSTOP)");
    replay.paused().await;
    pipeline.sql("ALTER TABLE items ADD colour text; UPDATE items SET colour = 'red'").await;
    pipeline.wait().await;
    replay.resume();
    assert!(replay.exited().await.success(), "{}", replay.log());
    pipeline.assert_equal("items", "id, v, colour").await;
}
