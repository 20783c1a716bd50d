//! Snapshot order: an open writer holds nobody, its rows arrive, and consistent watermarks are snapshots.

use serde_json::json;
use tidemark_tests::{Pipeline, Session, assert_mentions, eventually};

const SNAPSHOT: &str = "[producer]\norder = 'snapshot'\nflush_interval = '30ms'\nlease = '3s'\n";
const ITEMS: &str = "[[stream]]\nname = 'items'\ntable = 'items'\n";

async fn in_snapshot_order(more: &str) -> Pipeline {
    let pipeline = Pipeline::new().await;
    pipeline.install_items(&format!("{SNAPSHOT}{more}")).await;
    pipeline
}

fn insert(first: u32, last: u32) -> String {
    format!("INSERT INTO items SELECT n, 'v' FROM generate_series({first}, {last}) n")
}

async fn open_writer(pipeline: &Pipeline, sql: &str) -> Session {
    let writer = pipeline.session().await;
    writer.sql(&format!("BEGIN; {sql}")).await;
    writer
}

#[tokio::test]
async fn an_open_writer_holds_nobody_and_its_rows_arrive_once_with_no_further_write() {
    let pipeline = in_snapshot_order("batch_rows = 40").await;
    let _run = pipeline.run();
    pipeline.wait().await;
    let writer = open_writer(&pipeline, &insert(1, 100)).await;
    let prepared = format!("PREPARED '{}'", pipeline.name);
    pipeline.sql(&format!("BEGIN; {}; PREPARE TRANSACTION '{}'", insert(101, 101), pipeline.name)).await;
    pipeline.sql(&insert(201, 210)).await;
    pipeline.assert_items_arrive().await;
    let status = pipeline.status().await;
    assert_eq!((&status["problems"], &status["verdict"]), (&json!([]), &json!("whole")), "{status:#}");
    let served = "SELECT whole, settled + 100 < watermark, consistent = watermark FROM {db}._tidemark_served";
    eventually("the view says so", async || pipeline.clickhouse(served).await == "1\t1\t1").await;
    eventually("published rows are trimmed", async || {
        pipeline.sql("SELECT count(*) FROM {schema}.outbox").await == "0"
    })
    .await;

    writer.sql(&format!("{}; COMMIT", insert(102, 103))).await;
    pipeline.assert_items_arrive().await;
    pipeline.sql(&format!("COMMIT {prepared}")).await;
    pipeline.assert_items_arrive().await;
    assert_eq!(pipeline.topic("items").records().len(), 113);
    pipeline.topic("items").assert_ordered();
    let settled = "SELECT settled = watermark FROM {db}._tidemark_served";
    eventually("all is settled", async || pipeline.clickhouse(settled).await == "1").await;
    assert_eq!(pipeline.status().await["last_incident"], json!(null));
}

#[tokio::test]
async fn wait_does_not_return_over_a_late_row() {
    let pipeline = in_snapshot_order("").await;
    let (producer, _sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    let writer = open_writer(&pipeline, &insert(1, 1)).await;
    pipeline.sql(&insert(2, 2)).await;
    pipeline.wait().await;
    producer.stop().await;
    let published = pipeline.status().await["published"].clone();
    eventually("the head is served", async || pipeline.status().await["served"] == published).await;
    writer.sql("COMMIT").await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "1s"]).await, &["no producer"]);
    assert_eq!(pipeline.status().await["verdict"], "behind");
    let _producer = pipeline.start(&["produce"]);
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn the_order_changes_either_way_with_a_backlog_and_an_open_writer() {
    let pipeline = Pipeline::with_items().await;
    let (mut producer, _sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.wait().await;
    assert_mentions(&pipeline.refused(&["wait", "--consistent"]).await, &["order = \"snapshot\""]);
    let writer = open_writer(&pipeline, &insert(1, 5)).await;
    pipeline.sql(&insert(101, 900)).await;
    assert_mentions(&pipeline.problem("held open").await, &["order = \"snapshot\""]);

    pipeline.configure(&format!("{ITEMS}{SNAPSHOT}"));
    producer.stop().await;
    producer = pipeline.start(&["produce"]);
    pipeline.assert_items_arrive().await;

    producer.stop().await;
    pipeline.sql(&insert(1001, 1900)).await;
    pipeline.configure(ITEMS);
    producer = pipeline.start(&["produce"]);
    eventually("strict order leads", async || pipeline.status().await["order"] == "strict").await;
    let is_empty = "SELECT count(*) FROM {schema}.outbox";
    eventually("the backlog is out", async || pipeline.sql(is_empty).await == "0").await;
    pipeline.sql(&format!("BEGIN; {}; ROLLBACK", insert(2000, 2000))).await;
    pipeline.problem("held open").await;
    writer.sql(&format!("{}; COMMIT", insert(6, 7))).await;
    pipeline.assert_items_arrive().await;
    producer.logs("strict order holds").await;
    let has_left = "SELECT has_late_rows FROM {schema}.pipeline";
    eventually("nothing can be late", async || pipeline.sql(has_left).await == "f").await;

    writer.sql(&format!("BEGIN; {}", insert(8, 8))).await;
    pipeline.sql(&insert(9, 9)).await;
    pipeline.problem("held open").await;
    writer.sql("COMMIT").await;
    pipeline.assert_items_arrive().await;
    pipeline.topic("items").assert_ordered();
}

#[tokio::test]
async fn a_late_row_survives_a_crash_at_each_step_and_is_looked_up_whatever_its_op_says() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql("CREATE TABLE items (id int PRIMARY KEY, v text); CREATE TABLE outbox (seq bigserial PRIMARY KEY, id int NOT NULL, op text)")
        .await;
    let file = format!("{ITEMS}{SNAPSHOT}[outbox]\ntable = 'outbox'\nop = 'op'\n");
    pipeline.configure(&file);
    assert_mentions(&pipeline.refused(&["init"]).await, &["trim = true"]);
    pipeline.init(&format!("{file}trim = true")).await;
    let _sink = pipeline.start(&["sink"]);
    for (id, step) in (1..).zip(["after_intent", "before_kafka_commit", "after_kafka_commit"]) {
        let queue = |op: &str| format!("INSERT INTO outbox VALUES (DEFAULT, {id}, '{op}')");
        let producer = pipeline.start(&["produce"]);
        pipeline.sql(&format!("{}; {}", insert(id, id), queue("upsert"))).await;
        let writer =
            open_writer(&pipeline, &format!("DELETE FROM items WHERE id = {id}; {}", queue("tombstone")))
                .await;
        pipeline.assert_items_arrive().await;
        producer.stop().await;
        writer.sql("COMMIT").await;
        pipeline.sql(&format!("INSERT INTO items VALUES ({id}, 'again'); {}", queue("upsert"))).await;
        // The first is the empty batch that opens a term.
        pipeline.start_failing(&["produce"], &format!("{step}=1*off->return(SIGKILL)")).exited().await;
    }
    let _producer = pipeline.start(&["produce"]);
    pipeline.assert_items_arrive().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items").await, "3");
}

#[tokio::test]
async fn a_table_that_is_rewritten_after_the_snapshot_is_not_taken_for_empty() {
    let pipeline = in_snapshot_order("").await;
    let (producer, _sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.wait().await;
    producer.stop().await;
    pipeline.sql(&insert(1, 3)).await;
    let producer = pipeline.start_failing(&["produce"], "after_snapshot=1*return(SIGSTOP)");
    producer.paused().await;
    pipeline.sql("ALTER TABLE items ALTER v TYPE text USING v || ''").await;
    producer.resume();
    eventually("the rows are published", async || pipeline.topic("items").records().len() >= 3).await;
    let count = "SELECT countIf(NOT _deleted), countIf(_deleted) FROM {db}.items__rows";
    eventually("they are stored", async || pipeline.clickhouse(count).await != "0\t0").await;
    assert!(pipeline.clickhouse(count).await.ends_with("\t0"), "a row became a tombstone");
}

#[tokio::test]
async fn the_manuals_join_never_sees_half_a_transaction() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE orders AS SELECT generate_series(1, 200) id, 0 total; ALTER TABLE orders ADD PRIMARY KEY (id);
             CREATE TABLE payments AS SELECT id order_id, 0 amount FROM orders; ALTER TABLE payments ADD PRIMARY KEY (order_id)",
        )
        .await;
    pipeline
        .init(&format!(
            "[[tables]]\ninclude = ['public.*']\npin_retention = '1h'\n{SNAPSHOT}batch_rows = 150"
        ))
        .await;
    let manual = include_str!("../../../docs/snapshots.md");
    let recipe = manual
        .split("```sql")
        .nth(1)
        .and_then(|rest| rest.split("```").next())
        .unwrap()
        .replace("shop.", "{db}.");
    let _run = pipeline.run();
    let consistent =
        async || pipeline.ok(&["wait", "--consistent", "--timeout", "2m"]).await.trim().to_owned();
    consistent().await;

    let write = async |rows: &str| {
        let writer = pipeline.session().await;
        for _ in 0..6 {
            writer.sql(&format!("BEGIN; UPDATE orders SET total = total + 1 WHERE {rows}")).await;
            // The watermark passes the first half, and some batches end within the second.
            consistent().await;
            writer.sql(&format!("UPDATE payments SET amount = amount + 1 WHERE order_{rows}; COMMIT")).await;
        }
    };
    let read = async {
        loop {
            assert_eq!(pipeline.clickhouse(&recipe).await, "200\t0");
        }
    };
    tokio::select! { _ = async { tokio::join!(write("id <= 190"), write("id > 190")) } => {}, () = read => {} }

    let last = consistent().await;
    let at = |pin: &str| {
        format!(
            "SELECT sum(total), sum(total - amount) FROM {{db}}.orders_at(watermark = {pin}) AS o \
             JOIN {{db}}.payments_at(watermark = {pin}) AS p ON p.order_id = o.id"
        )
    };
    assert_eq!(pipeline.clickhouse(&at(&last)).await, "1200\t0");
    let manifests: Vec<_> =
        pipeline.topic("_progress").records().iter().map(|record| record.json()).collect();
    let mut has_split_one = false;
    for pair in manifests.windows(2).filter(|pair| pair[0]["streams"] != pair[1]["streams"]) {
        let is_even = pipeline.clickhouse(&at(&pair[1]["watermark"].to_string())).await.ends_with("\t0");
        assert!(is_even || pair[1]["extent"]["consistent"] != pair[1]["watermark"], "{:#}", pair[1]);
        has_split_one |= !is_even;
    }
    assert!(has_split_one, "no batch ended within a transaction");
}
