//! Runs that break a promise in the models, once a safeguard is taken away, here on real servers.

use rdkafka::Offset;
use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::broker;
use crate::support::*;

const PINNED: &str = "pin_retention = '1h'\n[kafka]\npartitions = 1\n";

async fn pinned(pipeline: &Pipeline, pin: i64) -> Result<String, String> {
    pipeline
        .try_clickhouse(&format!("SELECT id, v FROM {{db}}.items_at(watermark = {pin}) ORDER BY id"))
        .await
}

#[tokio::test]
async fn a_manifest_below_an_earlier_terms_intent_is_not_served() {
    let (pipeline, run) = serving(1, ONE_PARTITION).await;
    let before = pipeline.wait().await;
    run.stop().await;
    pipeline
        .sql("UPDATE items SET v = 'a'; INSERT INTO items VALUES (2, 'b'); UPDATE items SET v = 'c'")
        .await;
    let mut first = pipeline.start_failing(&["produce"], "after_intent=1*off->return(SIGKILL)");
    first.exited().await;

    // The next term ends its first batch lower. Had Kafka kept the other's events, the ledger would cover it already.
    pipeline.configure(&format!("{ITEMS}{ONE_PARTITION}[producer]\nbatch_rows = 1\nlease = '3s'"));
    let second = pipeline.start_failing(&["produce"], "after_kafka_commit=1*off->1*return(SIGSTOP)");
    second.paused().await;
    eventually("its manifest shows", async || pipeline.status().await["published"] == before + 1).await;
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    assert_eq!(pipeline.status().await["served"], before);

    second.resume();
    let _sink = pipeline.start(&["sink"]);
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_predecessors_intent_does_not_hide_that_postgres_went_back() {
    let (pipeline, run) = serving(1, ONE_PARTITION).await;
    run.stop().await;
    let _run = pipeline.run();
    insert_items(&pipeline, 2, 3).await;
    pipeline.wait().await;
    // What a standby holds that saw this term take the lease, and none of its intents.
    pipeline.sql("UPDATE {schema}.pipeline SET intent_epoch = intent_epoch - 1").await;
    insert_items(&pipeline, 4, 4).await;
    eventually("it is noticed", async || {
        pipeline.status().await["last_incident"].to_string().contains("went back")
    })
    .await;
}

#[tokio::test]
async fn a_replay_over_a_closed_hole_brings_no_deleted_row_back() {
    let (pipeline, run) = serving(1, PINNED).await;
    run.stop().await;
    let _producer = pipeline.start(&["produce"]);
    for change in ["INSERT INTO items VALUES (2, 'brief')", "DELETE FROM items WHERE id = 2"] {
        pipeline.sql(change).await;
        pipeline.published().await;
    }
    pipeline.skip_as_hole("items").await;
    let _sink = pipeline.start(&["sink"]);
    pipeline.served().await;
    assert_proven_equal(&pipeline).await;
    let pin = pipeline.wait().await;
    pipeline.configure(&format!("{ITEMS}{PINNED}[sink]\nbatch_rows = 1"));
    let brief = pipeline.topic("items").records().iter().find(|event| event.key == r#"["2"]"#).unwrap().seq();
    let replay = ["replay", "--from", &brief.to_string()];
    pipeline.start_failing(&replay, "after_insert=return(SIGKILL)").exited().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items__history WHERE v = 'brief'").await, "1");
    pipeline.assert_equal("items", "id, v").await;
    assert_eq!(pinned(&pipeline, pin).await.unwrap(), "1\tv1");
}

#[tokio::test]
async fn a_hole_closes_above_the_event_that_made_its_key_equal() {
    let (file, (pipeline, run)) = (format!("{ITEMS}{PINNED}"), serving(1, PINNED).await);
    run.stop().await;
    let _producer = pipeline.start(&["produce"]);
    pipeline.sql("UPDATE items SET v = 'lost'").await;
    pipeline.published().await;
    broker::expire(&pipeline.topic("items"), Offset::End).await;
    let sink = pipeline.start_failing(&["sink"], "after_insert=1*return(SIGSTOP)");
    pipeline.served().await;
    let in_hole = pipeline.status().await["served"].as_i64().unwrap();

    // It can only give up, since the sink stays stopped for as long as it runs.
    pipeline.configure(&format!("{file}[reconciler]\npatience = '1s'"));
    let mut pass = pipeline.start_failing(&["reconcile", "--once"], "before_walk=return(SIGSTOP)");
    pass.paused().await;
    pipeline.sql("UPDATE items SET v = 'stored, and not yet served'").await;
    sink.paused().await;
    pass.resume();
    assert_eq!(pass.exited().await.code(), Some(2));
    sink.resume();
    pipeline.configure(&file);
    assert_proven_equal(&pipeline).await;
    assert_mentions(&pinned(&pipeline, in_hole).await.unwrap_err(), &["lost or parked"]);
    assert_eq!(pinned(&pipeline, pipeline.wait().await).await.unwrap(), "1\tstored, and not yet served");
}
