//! A load's chunks that go from their range into a batch, with no outbox row to fall back on.

use tidemark_tests::{Pipeline, Stage, assert_mentions, eventually};

use crate::frontier::assert_held_below;

/// Seven eighths of the batch.
const CHUNK: i64 = 224;
const CHUNKS: i64 = 12;

/// Keys are multiples of ten. `queued` counts the outbox's rows. The lease is not renewed while a test runs.
async fn owing_a_load() -> Pipeline {
    let pipeline = Pipeline::new().await;
    let fill =
        format!("INSERT INTO items SELECT n * 10, 'old' FROM generate_series(1, {}) n", CHUNK * CHUNKS);
    pipeline.sql(&format!("CREATE TABLE items (id int PRIMARY KEY, v text); {fill}")).await;
    pipeline
        .init("[[stream]]\nname = 'items'\ntable = 'items'\n[producer]\nbatch_rows = 256\nlease = '1h'")
        .await;
    let count = "CREATE SEQUENCE queued; ALTER TABLE {schema}.outbox ADD counted bigint, ALTER counted SET DEFAULT nextval('queued')";
    pipeline.sql(count).await;
    pipeline
}

async fn number(pipeline: &Pipeline, sql: &str) -> i64 {
    pipeline.sql(sql).await.parse().unwrap()
}

async fn queued(pipeline: &Pipeline) -> i64 {
    number(pipeline, "SELECT coalesce(pg_sequence_last_value('queued'), 0)").await
}

async fn after_a_kill(pipeline: &Pipeline, failpoints: &str) -> Stage {
    pipeline.sql("UPDATE {schema}.pipeline SET lease_until = '-infinity'").await;
    pipeline.start_failing(&["produce"], failpoints)
}

async fn assert_whole(pipeline: &Pipeline) {
    let _sink = pipeline.start(&["sink"]);
    pipeline.assert_items_arrive().await;
    pipeline.topic("items").assert_ordered();
}

#[tokio::test]
async fn a_load_writes_no_outbox_row_and_its_cursor_never_passes_what_kafka_has() {
    let pipeline = owing_a_load().await;
    // The first two transactions carry no event. Only the thread that publishes stands still.
    let stuck = after_a_kill(&pipeline, "before_kafka_commit=3*off->pause").await;
    let intent = async || number(&pipeline, "SELECT intent FROM {schema}.pipeline").await;
    eventually("two more chunks have been read", async || intent().await > 3 * CHUNK).await;
    stuck.ready().await;
    assert_eq!(number(&pipeline, "SELECT scanned FROM {schema}.loads").await, CHUNK);
    // Otherwise a Kafka that lost the first chunk would go unnoticed.
    assert!(number(&pipeline, "SELECT published FROM {schema}.pipeline").await >= CHUNK);
    drop(stuck);

    for point in ["after_reservation", "after_intent", "after_kafka_commit", "after_load_chunk"] {
        after_a_kill(&pipeline, &format!("{point}=1*off->return(SIGKILL)")).await.exited().await;
    }
    let _producer = after_a_kill(&pipeline, "after_load_chunk=off").await;
    assert_whole(&pipeline).await;
    assert_eq!(queued(&pipeline).await, 0);
    // `wait` goes by this, and the last chunk, which is queued, was empty.
    let highest = pipeline.topic("items").records().iter().map(|record| record.seq()).max();
    assert!(Some(number(&pipeline, "SELECT loaded_through FROM {schema}.streams").await) >= highest);
}

#[tokio::test]
async fn a_range_that_outgrows_its_seqs_is_queued_and_a_key_that_changes_goes_out_once() {
    let pipeline = owing_a_load().await;
    pipeline.configure(
        "[[stream]]\nname = 'items'\ntable = 'items'\n[producer]\nbatch_rows = 256\nflush_interval = '2s'",
    );
    let stops = "after_intent=1*off->1*return(SIGSTOP);after_reservation=3*off->1*return(SIGSTOP)";
    let producer = pipeline.start_failing(&["produce"], stops);

    // The first chunk has been read, and this goes into the batch of the second, whose range has the key.
    producer.paused().await;
    let changed = (CHUNK + 5) * 10;
    pipeline.sql(&format!("UPDATE items SET v = 'new' WHERE id = {changed}")).await;
    producer.resume();

    let drawn = "SELECT last_value FROM {schema}.outbox_seq_seq";
    eventually("the fourth chunk has its seqs", async || number(&pipeline, drawn).await > 4 * CHUNK).await;
    producer.paused().await;
    pipeline
        .sql(&format!(
            "INSERT INTO items SELECT (3 * {CHUNK} + n) * 10 + 1, 'new' FROM generate_series(1, 20) n"
        ))
        .await;
    producer.resume();

    assert_whole(&pipeline).await;
    assert!(queued(&pipeline).await > CHUNK);
    let records = pipeline.topic("items").records();
    assert_eq!(records.iter().filter(|record| record.key == format!("[\"{changed}\"]")).count(), 1);
}

#[tokio::test]
async fn seqs_that_a_crash_gave_out_again_are_not_used_for_a_chunk() {
    let pipeline = owing_a_load().await;
    let producer = pipeline.start_failing(&["produce"], "after_reservation=1*return(SIGSTOP)");
    producer.paused().await;
    // What a crash behind a pooler leaves, if the draw had not reached the disk. No setting makes that certain.
    pipeline.sql("UPDATE {schema}.incarnation SET token = DEFAULT; SELECT setval('{schema}.outbox_seq_seq', 1, false)").await;
    pipeline.sql("INSERT INTO items SELECT 1000000 + n, 'new' FROM generate_series(1, 5) n").await;
    producer.resume();
    assert_whole(&pipeline).await;
}

#[tokio::test]
async fn a_chunk_waits_for_an_open_writer_and_reports_a_key_that_cannot_be_carried() {
    let pipeline = Pipeline::new().await;
    let fill = "INSERT INTO items SELECT date '2000-01-01' + n, 'old' FROM generate_series(1, 700) n";
    pipeline.sql(&format!("CREATE TABLE items (id date PRIMARY KEY, v text); {fill}")).await;
    pipeline.sql("INSERT INTO items VALUES ('0044-03-15 BC', 'too early')").await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'\n[producer]\nbatch_rows = 256").await;
    let writer = pipeline.session().await;
    writer.sql("BEGIN; INSERT INTO items VALUES ('2030-01-01', 'open')").await;
    let stage = pipeline.run();
    assert_held_below(&pipeline, &stage, 1).await;
    writer.sql("COMMIT").await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "120"]).await, &["parked", "0044-03-15 BC"]);
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items").await, "701");
}
