//! The outbox is watched, capped and given back, and writes never notice.

use tidemark_tests::{Pipeline, assert_mentions, eventually};

const MIB: u64 = 1 << 20;

async fn outbox_bytes(pipeline: &Pipeline) -> u64 {
    let sql =
        "SELECT pg_total_relation_size('{schema}.outbox') + pg_total_relation_size('{schema}.outbox_spare')";
    pipeline.sql(sql).await.parse().unwrap()
}

async fn limited(limit: &str) -> Pipeline {
    let pipeline = Pipeline::new().await;
    pipeline.install_items(&format!("[producer]\nmax_outbox_bytes = '{limit}'")).await;
    pipeline.sql("INSERT INTO items SELECT n, 'first' FROM generate_series(1, 1000) n").await;
    let run = pipeline.run();
    pipeline.wait().await;
    run.stop().await;
    pipeline
}

fn churn(times: u32) -> String {
    (0..times).map(|time| format!("UPDATE items SET v = '{time}';")).collect()
}

#[tokio::test]
async fn past_the_limit_writes_succeed_and_the_copy_mends_itself() {
    let pipeline = limited("1 MiB").await;
    pipeline.sql(&churn(30)).await;
    assert!((MIB..MIB + MIB / 8).contains(&outbox_bytes(&pipeline).await));
    // More than the brake would let go.
    let unqueued = "CREATE SEQUENCE ids START 7000; DELETE FROM items WHERE id > 500; \
         INSERT INTO items VALUES (nextval('ids'), 'new'); SELECT lastval()";
    assert_eq!(pipeline.sql(unqueued).await, "7000");
    let late = pipeline.session().await;
    late.sql("BEGIN; UPDATE items SET v = 'late' WHERE id = 1").await;
    let status = pipeline.status().await;
    assert_eq!((&status["verdict"], &status["outbox"]["limit"]), (&"not_whole".into(), &MIB.into()));
    assert_mentions(&pipeline.ok(&["status"]).await, &["outbox      1.", "of 1.0 MiB", "`max_outbox_bytes`"]);

    let run = pipeline.start(&["run"]);
    eventually("the space is given back", async || outbox_bytes(&pipeline).await < MIB / 4).await;
    // A resync that ran now would miss what this transaction has not committed.
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "4s"]).await, &["could not queue"]);
    assert_eq!(pipeline.clickhouse("SELECT reasons FROM {db}._tidemark_served").await, "['unqueued']");
    late.sql("COMMIT").await;
    pipeline.assert_items_arrive().await;
    assert_eq!(run.metric("tidemark_outbox_limit_bytes").await, MIB as f64);
    assert!(run.metric("tidemark_outbox_bytes").await > 0.0);
}

#[tokio::test]
async fn a_backlogs_space_comes_back_under_writers_that_never_wait_and_owes_no_resync() {
    let pipeline = limited("16 MiB").await;
    pipeline.sql(&churn(60)).await;
    assert!(outbox_bytes(&pipeline).await > 5 * MIB);
    // No vacuum could remove a row while this lasts.
    let analyst = pipeline.session().await;
    analyst.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM items").await;
    let _run = pipeline.run();
    // One of the two is always open, so the outbox as a whole is never free.
    let (mut writers, mut turn) = ([pipeline.session().await, pipeline.session().await], 0);
    eventually("the space is given back", async || {
        turn += 1;
        writers.swap(0, 1);
        let write = format!(
            "BEGIN; SET LOCAL lock_timeout = '1ms'; UPDATE items SET v = 'turn {turn}' WHERE id = {}",
            turn % 2 + 1
        );
        writers[0].sql(&write).await;
        writers[1].sql("COMMIT").await;
        pipeline.sql("SELECT last_value % 2 FROM {schema}.outbox_room").await == "0"
            && outbox_bytes(&pipeline).await < MIB
    })
    .await;
    writers[0].sql("COMMIT").await;
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn an_outbox_that_is_truncated_or_dropped_fails_no_write_and_is_not_called_whole() {
    let pipeline = limited("1 GiB").await;
    for (id, harm) in [
        (1, "TRUNCATE {schema}.outbox"),
        (2, "DROP TABLE {schema}.outbox_spare"),
        (3, "DROP TABLE {schema}.outbox CASCADE"),
    ] {
        pipeline
            .sql(&format!(
                "DELETE FROM items WHERE id = {id}; {harm}; DELETE FROM items WHERE id = 10 + {id}"
            ))
            .await;
        pipeline.refused(&["wait", "--timeout", "0s"]).await;
        pipeline.ok(&["init"]).await;
        let run = pipeline.start(&["run"]);
        pipeline.assert_items_arrive().await;
        run.stop().await;
    }
}
