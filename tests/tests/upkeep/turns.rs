//! What the reconciler does first, and how long it waits.

use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

#[tokio::test]
async fn a_resync_does_not_wait_for_a_routine_pass_or_for_a_locked_table() {
    // So slow that the pass over `items` outlasts the test's patience.
    let (pipeline, _run) = two_streams(5000, "[reconciler]\nrows_per_second = 10").await;
    let _reconciler = pipeline.start(&["reconcile"]);
    let checkpoint = "SELECT passes ->> 'service' IS NOT NULL FROM {schema}.streams WHERE name = 'items'";
    eventually("the routine pass is under way", async || pipeline.sql(checkpoint).await == "t").await;
    assert_other_flows(&pipeline).await;
    pipeline.sql("TRUNCATE other").await;
    assert_other_flows(&pipeline).await;

    let locker = pipeline.session().await;
    locker.sql("TRUNCATE items; COMMIT; BEGIN; LOCK items; COMMIT AND CHAIN; LOCK items").await;
    pipeline.sql("TRUNCATE other").await;
    assert_other_flows(&pipeline).await;
}

#[tokio::test]
async fn a_stuck_sink_costs_all_streams_one_timeout_and_is_not_waited_for_in_silence() {
    let (pipeline, tables) = (Pipeline::new().await, ["a", "b", "c", "d"]);
    pipeline.sql(&tables.map(|table| format!("CREATE TABLE {table} (id int PRIMARY KEY);")).concat()).await;
    pipeline.init(&(streams(&tables) + "[reconciler]\npatience = '2s'")).await;
    let _producer = pipeline.start(&["produce"]);
    let output = pipeline.tidemark(&["reconcile", "--once"]).await;
    assert_eq!((output.code, output.stdout.matches("has stood still").count()), (2, 4), "{output:?}");
    assert_mentions(&output.stderr, &["waiting for the served watermark"]);
    // It is logged once or twice in each timeout that is waited out.
    assert!(output.stderr.matches("waiting for").count() < tables.len(), "{}", output.stderr);
}
