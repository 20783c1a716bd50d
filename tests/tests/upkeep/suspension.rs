//! A stream that the producer cannot publish steps aside, and comes back with nothing lost. No reconciler runs.

use serde_json::json;
use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

const PINNED: &str = "pin_retention = '1h'\n";

async fn served(pipeline: &Pipeline) -> String {
    pipeline
        .clickhouse("SELECT watermark, verdict, reasons FROM {db}._tidemark_served WHERE stream = 'items'")
        .await
}

async fn pinned(pipeline: &Pipeline, pin: i64) -> Result<String, String> {
    pipeline.try_clickhouse(&format!("SELECT count() FROM {{db}}.items_at(watermark = {pin})")).await
}

#[tokio::test]
async fn a_locked_table_holds_no_other_and_its_blocker_is_named_everywhere() {
    let (pipeline, run) = two_streams(5, PINNED).await;
    let (before, locker) = (pipeline.wait().await, pipeline.session().await);
    let pid = locker.sql("SET application_name = migrate; SELECT pg_backend_pid()").await;
    locker.sql("BEGIN; LOCK items; DELETE FROM items WHERE id < 3; COMMIT AND CHAIN; LOCK items").await;
    let within = assert_other_flows(&pipeline).await;

    let blocker = format!("pid {pid}");
    let suspension = pipeline.suspended("items", "locked").await;
    assert_mentions(&suspension["blocker"].to_string(), &[&blocker, "migrate"]);
    let since = suspension["since"].as_str().unwrap();
    assert_mentions(
        &pipeline.ok(&["status"]).await,
        &[&format!("stream items is suspended since {since}"), &blocker],
    );
    assert_mentions(&pipeline.refused(&["wait", "items", "--timeout", "1s"]).await, &[&blocker]);
    assert_mentions(&run.log(), &["the stream is suspended", &blocker]);
    let series = format!("tidemark_suspended_since_timestamp_seconds{{blocker=\"{blocker}");
    assert!(run.metric(&series).await > 0.0);
    eventually("the view says so", async || {
        served(&pipeline).await == format!("{before}\tbehind\t['locked']")
    })
    .await;

    // The kept keys are PostgreSQL's, and not the process's.
    drop(run);
    let run = pipeline.run();
    assert_other_flows(&pipeline).await;
    assert_eq!(pipeline.suspended("items", "locked").await["since"], since);
    locker.sql("COMMIT").await;
    let after = pipeline.wait().await;
    pipeline.assert_equal("items", "id, v").await;
    pipeline.topic("items").assert_ordered();
    assert_eq!(
        [pinned(&pipeline, before).await.unwrap(), pinned(&pipeline, after).await.unwrap()],
        ["5", "3"]
    );
    assert_mentions(&pinned(&pipeline, within).await.unwrap_err(), &["held back"]);
    assert_eq!(run.metric("tidemark_suspended_since_timestamp_seconds").await, 0.0);
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn a_paused_stream_catches_up_whatever_kills_the_producer_on_its_way() {
    let (pipeline, run) = two_streams(5, "").await;
    for _ in 0..2 {
        pipeline.ok(&["pause", "items"]).await;
    }
    insert_items(&pipeline, 6, 9000).await;
    pipeline.sql("DELETE FROM items WHERE id = 1; UPDATE items SET v = 'new' WHERE id = 2").await;
    assert_other_flows(&pipeline).await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["paused", "tidemark resume items"]);
    assert_mentions(&pipeline.refused(&["reconcile", "--once", "items"]).await, &["paused"]);
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items").await, "5");
    for command in ["pause", "resume", "wait"] {
        assert_mentions(&pipeline.refused(&[command, "itmes"]).await, &["choose among: items, other"]);
    }

    run.stop().await;
    pipeline.ok(&["resume", "items"]).await;
    let _sink = pipeline.start(&["sink"]);
    for failpoint in ["after_requeue=return(SIGKILL)", "after_kafka_commit=1*off->return(SIGKILL)"] {
        pipeline.start_failing(&["produce"], failpoint).exited().await;
        pipeline.refused(&["wait", "items", "--timeout", "0s"]).await;
    }
    let _producer = pipeline.start(&["produce"]);
    pipeline.assert_items_arrive().await;
    assert_eq!(pipeline.sql("SELECT count(*) FROM {schema}.loads").await, "0");

    // With nothing to catch up on, and no later write to carry the news.
    pipeline.ok(&["pause", "items"]).await;
    let watermark = assert_other_flows(&pipeline).await;
    pipeline.ok(&["resume", "items"]).await;
    assert_eq!(pipeline.wait_for("items").await, watermark);
}

#[tokio::test]
async fn past_the_cap_on_kept_keys_a_stream_is_rebuilt_instead() {
    let (pipeline, _run) = two_streams(5, "[producer]\nmax_kept_bytes = '1 KiB'").await;
    pipeline.ok(&["pause", "items"]).await;
    insert_items(&pipeline, 6, 2000).await;
    pipeline.sql("DELETE FROM items WHERE id = 1").await;
    assert_other_flows(&pipeline).await;
    assert_eq!(pipeline.sql("SELECT count(*) FROM {schema}.loads").await, "0");
    pipeline.ok(&["resume", "items"]).await;
    pipeline.assert_items_arrive().await;
    until_tables_are(&pipeline, "items\nitems__rows_2").await;
}

#[tokio::test]
async fn a_table_that_is_gone_or_cannot_be_read_holds_no_other() {
    let (pipeline, run) = two_streams(5, "").await;
    pipeline.sql("UPDATE items SET v = 'queued'; ALTER TABLE items RENAME TO away").await;
    assert_other_flows(&pipeline).await;
    assert_mentions(&pipeline.suspended("items", "blocked").await.to_string(), &["dropped or renamed"]);
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items WHERE v != 'queued'").await, "5");
    assert_eq!(run.get("/readyz").await.0, 200);
    pipeline.sql("ALTER TABLE away RENAME TO items").await;
    pipeline.assert_items_arrive().await;

    run.stop().await;
    let (role, mut pipeline) = (format!("{}_reader", pipeline.name), pipeline);
    pipeline.sql(&format!("CREATE ROLE {role} IN ROLE pg_read_all_data, pg_write_all_data")).await;
    pipeline.servers.postgres += &format!("?options=-c%20role%3D{role}");
    let run = pipeline.run();
    pipeline.servers = pipeline.direct.clone();
    pipeline.sql("ALTER TABLE items ENABLE ROW LEVEL SECURITY; DELETE FROM items WHERE id = 1").await;
    assert_other_flows(&pipeline).await;
    assert_mentions(&pipeline.suspended("items", "unreadable").await.to_string(), &["row-level security"]);
    assert_eq!(pipeline.status().await["streams"][0]["reasons"], json!(["stalled", "lag"]));
    pipeline.sql("ALTER TABLE items DISABLE ROW LEVEL SECURITY").await;
    pipeline.assert_items_arrive().await;
    run.stop().await;
    pipeline.sql(&format!("DROP ROLE {role}")).await;
}

#[tokio::test]
async fn a_deposed_leader_keeps_no_key_and_records_no_suspension() {
    let (pipeline, run) = two_streams(5, "").await;
    pipeline.ok(&["pause", "items"]).await;
    run.stop().await;
    pipeline.sql("DELETE FROM items WHERE id = 1").await;
    let deposed = pipeline.start_failing(&["produce"], "before_intent=1*off->1*return(SIGSTOP)");
    deposed.paused().await;
    pipeline.sql("UPDATE {schema}.pipeline SET epoch = epoch + 1, lease_until = 'infinity'").await;
    deposed.resume();
    deposed.logs("no longer leads").await;
    assert_eq!(pipeline.sql("SELECT count(*) FROM {schema}.loads").await, "0");
}

#[tokio::test]
async fn a_paused_stream_keeps_its_view_through_a_migration_and_follows_it_afterwards() {
    let (pipeline, _run) = two_streams(3, "").await;
    pipeline.ok(&["pause", "items"]).await;
    pipeline.sql("ALTER TABLE items DROP v, ADD flag int NOT NULL DEFAULT 7, ADD n int; UPDATE items SET n = 1 WHERE id = 1").await;
    assert_other_flows(&pipeline).await;
    assert_eq!(pipeline.clickhouse("SELECT * FROM {db}.items WHERE id = 1").await, "1\tv1");
    pipeline.ok(&["resume", "items"]).await;
    pipeline.wait().await;
    pipeline.assert_equal("items", "id, flag, n").await;
}

#[tokio::test]
async fn a_lock_is_named_when_it_holds_a_resync_and_holds_no_command_for_another_stream() {
    let (pipeline, _run) = two_streams(3, "").await;
    pipeline.sql("TRUNCATE items").await;
    assert_other_flows(&pipeline).await;
    let migration = pipeline.session().await;
    let pid = migration.sql("BEGIN; LOCK items; SELECT pg_backend_pid()").await;
    let blocker = format!("locked by pid {pid}");
    assert_mentions(&pipeline.refused(&["wait", "items", "--timeout", "0s"]).await, &[&blocker]);
    assert_mentions(&pipeline.ok(&["check"]).await, &[&blocker]);
    pipeline.ok(&["init", "--rebuild", "other", "--timeout", "0s"]).await;
}
