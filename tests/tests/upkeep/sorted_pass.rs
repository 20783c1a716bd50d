//! A pass over a key that the two databases sort differently, which goes through `_tidemark_digests`.

use serde_json::json;
use tidemark_tests::{Pipeline, Stage};

use crate::support::*;

const DIGESTS: &str = "SELECT count() FROM {db}._tidemark_digests";

async fn uuids(settings: &str) -> (Pipeline, [Stage; 2]) {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE things (k uuid PRIMARY KEY, n int NOT NULL, v text);
             INSERT INTO things SELECT md5(n::text)::uuid, n, 'v' FROM generate_series(1, 3000) n",
        )
        .await;
    pipeline.init(&file(settings)).await;
    let stages = [pipeline.start(&["produce"]), pipeline.start(&["sink"])];
    pipeline.wait().await;
    (pipeline, stages)
}

fn file(settings: &str) -> String {
    format!("{}[reconciler]\n{settings}", streams(&["things"]))
}

/// Kills a slow pass at its first checkpoint, when it has sorted a few hundred rows, the first among them.
async fn interrupt(pipeline: &Pipeline) {
    pipeline.configure(&file("rows_per_second = 100"));
    let mut pass = pipeline.start_failing(&["reconcile", "--once"], "after_checkpoint=return(SIGKILL)");
    assert_eq!(pass.exited().await.code(), None);
    assert_ne!(pipeline.clickhouse(DIGESTS).await, "0");
    pipeline.configure(&file("chunk_rows = 500"));
}

#[tokio::test]
async fn each_fault_is_found_while_rows_move_among_the_pages() {
    let (pipeline, _stages) = uuids("chunk_rows = 200").await;
    let writer = Writer::start(
        &pipeline,
        "UPDATE things SET v = repeat('x', (random() * 300)::int) WHERE n = (SELECT 100 + (random() * 2900)::int); \
         DELETE FROM things WHERE n = (SELECT 100 + (random() * 2900)::int); \
         INSERT INTO things VALUES (gen_random_uuid(), 100 + (random() * 2900)::int)",
    )
    .await;
    tamper(&pipeline, "things", "DELETE WHERE n = 11").await;
    tamper(&pipeline, "things", "UPDATE v = 'tampered' WHERE n = 33").await;
    unseen(&pipeline, "UPDATE things SET v = 'moved on' WHERE n = 22; DELETE FROM things WHERE n = 55").await;
    pipeline.clickhouse("INSERT INTO {db}.things__rows (k, _seq) VALUES (generateUUIDv4(), 1)").await;
    let stream = &reconcile(&pipeline, &["--repair"]).await["streams"][0];
    let planted = json!({"missing": 1, "stale": 1, "changed": 1, "extra": 1, "wrongly_alive": 1});
    assert_eq!((found(stream), &stream["repaired"]), (planted, &json!(5)));
    writer.stop().await;
    pipeline.wait().await;
    pipeline.assert_equal("things", "k, n, v").await;
}

#[tokio::test]
async fn an_interrupted_pass_resumes_unless_its_digests_are_gone_or_its_table_was_rewritten() {
    let (pipeline, _stages) = uuids("").await;
    tamper(&pipeline, "things", "DELETE WHERE n = 1").await;
    let resumed = async || {
        let stream = &reconcile(&pipeline, &["--resume"]).await["streams"][0];
        assert_eq!(pipeline.clickhouse(DIGESTS).await, "0");
        (found(stream), stream["source_rows"].clone())
    };
    let one_missing = (json!({"missing": 1}), json!(3000));

    interrupt(&pipeline).await;
    // The pass has this row's digest already.
    unseen(&pipeline, "DELETE FROM things WHERE n = 2").await;
    assert_eq!(resumed().await, one_missing);
    pipeline.sql("INSERT INTO things VALUES (md5('2')::uuid, 2, 'v')").await;

    interrupt(&pipeline).await;
    pipeline.clickhouse("TRUNCATE {db}._tidemark_digests").await;
    assert_eq!(resumed().await, one_missing);

    interrupt(&pipeline).await;
    pipeline.sql("CLUSTER things USING things_pkey").await;
    assert_eq!(resumed().await, one_missing);
}

#[tokio::test]
async fn a_pass_that_loses_its_digests_starts_again() {
    let (pipeline, _stages) = uuids("").await;
    tamper(&pipeline, "things", "DELETE WHERE n = 1").await;
    let mut pass = pipeline.start_failing(&["reconcile", "--once"], "after_digests=1*return(SIGSTOP)");
    pass.paused().await;
    // As many as are lost are there twice, as after a resumed pass.
    pipeline
        .clickhouse(
            "INSERT INTO {db}._tidemark_digests (pass, number, key, digest) SELECT pass, 100000 + n, key, digest FROM (SELECT * FROM {db}._tidemark_digests \
             ORDER BY number DESC LIMIT 1) AS last, (SELECT number AS n FROM {db}._tidemark_digests) AS each",
        )
        .await;
    pipeline
        .clickhouse(
            "ALTER TABLE {db}._tidemark_digests DELETE WHERE number < 100000 SETTINGS mutations_sync = 2",
        )
        .await;
    pass.resume();
    assert_eq!(pass.exited().await.code(), Some(1), "the missing row went unseen");
}

#[tokio::test]
async fn a_pass_that_starts_again_still_reports_what_it_had_repaired() {
    let (pipeline, _stages) = uuids("").await;
    tamper(&pipeline, "things", "DELETE WHERE n = 1").await;
    let mut pass =
        pipeline.start_failing(&["reconcile", "--once", "--repair"], "before_conclusion=1*return(SIGSTOP)");
    pass.paused().await;
    pipeline.sql("ALTER TABLE things ADD later int").await;
    pipeline.wait().await;
    pass.resume();
    assert_eq!(pass.exited().await.code(), Some(1), "the repaired row went unreported");
}

#[tokio::test]
async fn extra_rows_are_removed_under_nan_and_under_keys_that_postgres_cannot_spell() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE odd (f float8, c char(5), n int NOT NULL, PRIMARY KEY (f, c));
             INSERT INTO odd SELECT CASE WHEN n > 50 THEN 'NaN' ELSE n::float8 END, n, n FROM generate_series(1, 90) n",
        )
        .await;
    pipeline.init(&format!("{}[reconciler]\nchunk_rows = 5", streams(&["odd"]))).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    let stream = &reconcile(&pipeline, &[]).await["streams"][0];
    assert_eq!((&stream["copy_rows"], &stream["rechecked"]), (&json!(90), &json!(0)), "{stream:#}");

    pipeline
        .clickhouse(
            "INSERT INTO {db}.odd__rows (f, c, _seq) VALUES (nan, '0    ', 1), (nan, '99   ', 1), (7, '7', 1), \
             (8, unhex('ff00'), 1)",
        )
        .await;
    let stream = &reconcile(&pipeline, &["--repair"]).await["streams"][0];
    assert_eq!((found(stream), &stream["repaired"]), (json!({"extra": 4}), &json!(4)));
    pipeline.assert_equal("odd", "n").await;
}
