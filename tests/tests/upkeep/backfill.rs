//! Rows are queued again, and streams come and go, while the pipeline runs.

use serde_json::json;
use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

#[tokio::test]
async fn backfill_queues_the_rows_that_it_is_asked_for_and_lets_live_changes_pass() {
    let (pipeline, run) = serving(2000, "").await;
    unseen(&pipeline, "UPDATE items SET v = 'it''s new'").await;
    let mended = "SELECT count(), max(id) FROM {db}.items WHERE v = 'it''s new'";
    pipeline.ok(&["backfill", "items", "--where", "id <= 10 OR id = 1500 AND v LIKE 'it''s%'"]).await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse(mended).await, "11\t1500");
    for mistake in ["nothing = 1", "true) OR (true", "true; DELETE FROM items"] {
        assert_mentions(&pipeline.refused(&["backfill", "--where", mistake]).await, &["--where", "id, v"]);
    }
    pipeline.ok(&["backfill", "--where", "1 / (id - 20) = 1"]).await;
    pipeline.problem("has failed").await;
    assert_mentions(
        &pipeline.refused(&["wait", "--timeout", "0"]).await,
        &["division by zero", "backfill --cancel"],
    );
    pipeline.ok(&["backfill", "--where", "id = 20"]).await;
    pipeline.wait().await;
    assert_clean(&pipeline).await;

    // So slow that the backfill outlasts the test's patience.
    run.stop().await;
    pipeline.configure(&format!("{ITEMS}[producer]\nload_rows_per_second = 4"));
    let run = pipeline.run();
    pipeline.ok(&["backfill"]).await;
    eventually("the backfill is under way", async || run.metric("tidemark_loaded_rows_total").await > 0.0)
        .await;
    pipeline.sql("INSERT INTO items VALUES (5000, 'live')").await;
    let live = "SELECT v FROM {db}.items WHERE id = 5000";
    eventually("the live change is served", async || pipeline.clickhouse(live).await == "live").await;
    pipeline.problem("is loading (backfill)").await;

    run.stop().await;
    pipeline.configure(ITEMS);
    let _run = pipeline.run();
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_backfill_is_published_whole_while_no_sink_runs() {
    // Far more chunks than may be under way at once.
    let (pipeline, run) = serving(2000, "[producer]\nbatch_rows = 128").await;
    run.stop().await;
    unseen(&pipeline, "UPDATE items SET v = 'new'").await;
    let _producer = pipeline.start(&["produce"]);
    pipeline.ok(&["backfill"]).await;
    let loads = "SELECT count(*) FROM {schema}.loads";
    eventually("the backfill has ended", async || pipeline.sql(loads).await == "0").await;
    let _sink = pipeline.start(&["sink"]);
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_stream_is_added_and_removed_by_editing_the_file() {
    let (pipeline, _run) = serving(10, "").await;
    let writer =
        Writer::start(&pipeline, "UPDATE items SET v = random() WHERE id = (SELECT (random() * 10)::int)")
            .await;
    pipeline
        .sql("CREATE TABLE notes (id int PRIMARY KEY, v text); INSERT INTO notes VALUES (1, 'a'), (2, 'b')")
        .await;
    let both = streams(&["items", "notes"]);
    pipeline.configure(&both);
    assert_mentions(&pipeline.problem("stream notes").await, &["tidemark init"]);
    pipeline.init(&both).await;
    pipeline.sql("INSERT INTO notes VALUES (3, 'c')").await;
    pipeline.wait().await;
    pipeline.assert_equal("notes", "id, v").await;

    pipeline.init(ITEMS).await;
    pipeline.sql("DELETE FROM notes WHERE id = 1").await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.notes").await, "3");
    assert_eq!(pipeline.sql("SELECT count(*) FROM pg_trigger WHERE tgrelid = 'notes'::regclass").await, "0");

    // What changed while it was away must not survive its return.
    pipeline.init(&both).await;
    pipeline.wait().await;
    pipeline.assert_equal("notes", "id, v").await;

    pipeline.configure(ITEMS);
    pipeline.ok(&["init", "--drop-data"]).await;
    writer.stop().await;
    pipeline.assert_items_arrive().await;
    assert_eq!(pipeline.clickhouse("SHOW TABLES FROM {db} LIKE 'notes%'").await, "");
    assert_eq!(pipeline.topic("notes").partitions(), 0);
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn times_agree_to_the_microsecond_by_stream_backfill_and_repair() {
    let mut pipeline = Pipeline::new().await;
    pipeline.environment.push(("TZ".into(), "Asia/Tokyo".into()));
    pipeline.sql(&format!("ALTER DATABASE {} SET timezone = 'America/New_York'", pipeline.name)).await;
    pipeline.sql("CREATE TABLE moments (at timestamptz PRIMARY KEY, local timestamp)").await;
    pipeline.init(&format!("{}[reconciler]\nchunk_rows = 1", streams(&["moments"]))).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    let moments = [
        ("-infinity", i64::MIN),
        ("0001-01-01 00:00:00+00", -62_135_596_800_000_000),
        ("1960-01-01 00:00:00.000001+00", -315_619_199_999_999),
        ("2025-11-02 01:30:00-04", 1_762_061_400_000_000),
        ("2025-11-02 01:30:00-05", 1_762_065_000_000_000),
        ("9999-12-31 23:59:59.999999+00", 253_402_300_799_999_999),
        ("infinity", i64::MAX),
    ];
    for (text, _) in moments {
        pipeline
            .sql(&format!("INSERT INTO moments VALUES ('{text}', timestamptz '{text}' AT TIME ZONE 'UTC')"))
            .await;
    }
    let expected = moments.map(|(_, micros)| format!("{micros}\t{micros}")).join("\n");
    let assert_exact = async || {
        pipeline.wait().await;
        let copied =
            "SELECT reinterpretAsInt64(at), reinterpretAsInt64(local) FROM {db}.moments__exact ORDER BY at";
        assert_eq!(pipeline.clickhouse(copied).await, expected);
        assert_proven_equal(&pipeline).await;
        pipeline.clickhouse("TRUNCATE {db}.moments__rows").await;
    };
    assert_exact().await;
    pipeline.ok(&["backfill"]).await;
    assert_exact().await;
    assert_eq!(reconcile(&pipeline, &["--repair"]).await["streams"][0]["repaired"], moments.len());
    assert_exact().await;

    // A year that ClickHouse cannot hold is parked, in a value or in the key, and is not queued over and over.
    pipeline.sql("INSERT INTO moments VALUES ('2000-01-01', '10000-01-01'), ('0044-03-15 BC', NULL)").await;
    reconcile(&pipeline, &["--repair"]).await;
    let head = pipeline.status().await["head"].clone();
    let stream = &reconcile(&pipeline, &["--repair"]).await["streams"][0];
    assert_eq!((found(stream), &stream["parked"]), (json!({}), &json!(2)));
    assert_eq!(pipeline.status().await["head"], head);
    assert_mentions(&pipeline.ok(&["parked", "list"]).await, &["a year outside 0001 to 9999"]);
}

async fn loads(pipeline: &Pipeline) -> serde_json::Value {
    pipeline.tidemark(&["backfill", "--list", "--json"]).await.json()
}

#[tokio::test]
async fn a_condition_uses_an_index_and_does_not_walk_the_table() {
    let (pipeline, run) = serving(20_000, "").await;
    pipeline.sql("CREATE INDEX ON items (v); ANALYZE items").await;
    // A backend reports what it has read when it ends, at the latest.
    let rows_read = async |run: tidemark_tests::Stage| {
        run.stop().await;
        let others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()";
        eventually("its backends have ended", async || pipeline.sql(others).await == "0").await;
        let read = "SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = 'items')
             FROM pg_stat_user_tables WHERE relname = 'items'";
        pipeline.sql(read).await.parse::<i64>().unwrap()
    };
    let (before, run) = (rows_read(run).await, pipeline.run());
    unseen(&pipeline, "UPDATE items SET v = 'new' WHERE id IN (7, 19000)").await;
    pipeline.ok(&["backfill", "--where", "v = 'new'"]).await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT sum(id) FROM {db}.items WHERE v = 'new'").await, "19007");
    let read = rows_read(run).await - before;
    assert!((1..1000).contains(&read), "{read} rows were read");
}

#[tokio::test]
async fn a_slow_or_failing_condition_holds_nothing_else_and_can_be_cancelled() {
    let (pipeline, run) = two_streams(9000, "").await;
    let epoch = pipeline.status().await["epoch"].clone();
    let cancel =
        async || pipeline.ok(&["backfill", "--cancel", &loads(&pipeline).await[0]["id"].to_string()]).await;
    pipeline.ok(&["backfill", "items", "--where", "id = 1 OR pg_sleep(600) IS NULL"]).await;
    let sleeping =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    eventually("the condition runs", async || pipeline.sql(sleeping).await == "1").await;
    pipeline.ok(&["backfill", "other"]).await;
    assert_other_flows(&pipeline).await;
    assert_mentions(&pipeline.ok(&["backfill", "--list"]).await, &["items", "pg_sleep(600)"]);
    cancel().await;
    eventually("its statement has ended", async || pipeline.sql(sleeping).await == "0").await;

    // This ends the statement as its timeout would. The walk that follows gets as far as the last chunk.
    unseen(&pipeline, "UPDATE items SET v = 'new'").await;
    pipeline
        .ok(&[
            "backfill",
            "items",
            "--where",
            "id < 9000 OR pg_cancel_backend(pg_backend_pid()) AND pg_sleep(60) IS NULL",
        ])
        .await;
    assert_mentions(&pipeline.problem("has failed").await, &["canceling statement", "backfill --cancel"]);
    let load = &loads(&pipeline).await[0];
    assert_eq!((&load["state"], &load["rows"]), (&json!("failed"), &json!(8000)));
    cancel().await;
    assert_mentions(
        &pipeline.refused(&["backfill", "--cancel", &load["id"].to_string()]).await,
        &["there is no load"],
    );
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items WHERE v = 'new'").await, "8000");
    assert_eq!(pipeline.status().await["epoch"], epoch);

    // A backfill that has taken the place of a load which the copy needs.
    run.stop().await;
    pipeline.sql("ALTER TABLE items ADD n int DEFAULT 1").await;
    pipeline.ok(&["init"]).await;
    pipeline.ok(&["backfill", "items"]).await;
    let [load] = &loads(&pipeline).await.as_array().unwrap().clone()[..] else {
        panic!("one load is pending")
    };
    assert_mentions(
        &pipeline.refused(&["backfill", "--cancel", &load["id"].to_string()]).await,
        &["would lack rows"],
    );
}
