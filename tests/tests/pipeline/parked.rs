//! A parked row never passes for a deleted one, and its record closes once the row is corrected or gone.

use tidemark_tests::{Pipeline, assert_mentions, eventually, install, read_as_documented, todays_binary};

async fn until_parked(pipeline: &Pipeline, records: usize) {
    let waiting = "SELECT count() FROM {db}._tidemark_parked FINAL WHERE state = 0";
    eventually("the rows are parked", async || pipeline.clickhouse(waiting).await == records.to_string())
        .await;
}

#[tokio::test]
async fn a_consumer_that_ignores_headers_sees_a_parked_row_as_live() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, price numeric(10,2), parts int);
             CREATE VIEW shares AS SELECT id, price, 10 / parts AS share FROM items",
        )
        .await;
    pipeline
        .init("[[stream]]\nname = 'items'\ntable = 'items'\nview = 'shares'\n[kafka]\npartitions = 1")
        .await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("INSERT INTO items VALUES (1, 1, 1), (2, 1, 1)").await;
    pipeline.wait().await;
    pipeline
        .sql("UPDATE items SET price = 'NaN' WHERE id = 1; UPDATE items SET parts = 0 WHERE id = 2")
        .await;
    until_parked(&pipeline, 2).await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items").await, "0");
    let [live, _, nan, failed] = &read_as_documented(&pipeline, "items").await[..] else {
        panic!("not four events")
    };
    assert_mentions(live, &["'_parked': None"]);
    assert_mentions(nan, &["'id': 1", "'_deleted': False", "'_parked': 'column price: NaN"]);
    assert_mentions(failed, &["'id': 2", "'_deleted': False", "division by zero"]);
}

#[tokio::test]
async fn events_of_format_1_are_stored_and_its_parked_ones_close() {
    let mut pipeline = Pipeline::new().await;
    pipeline.binary = install("released").await.join("tidemark");
    pipeline
        .sql(
            "CREATE TABLE items (id money PRIMARY KEY, price numeric(10,2));
             INSERT INTO items VALUES ('1234.5', 1), ('2', 'NaN')",
        )
        .await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'").await;
    let producer = pipeline.start(&["produce"]);
    eventually("both are published", async || pipeline.topic("items").records().len() == 2).await;
    producer.stop().await;
    assert_mentions(
        &read_as_documented(&pipeline, "items").await.concat(),
        &["'_deleted': False, '_parked'"],
    );

    pipeline.binary = todays_binary();
    pipeline.ok(&["init"]).await;
    let _stage = pipeline.run();
    until_parked(&pipeline, 1).await;
    assert_eq!(pipeline.clickhouse("SELECT id FROM {db}.items__exact").await, "$1,234.50");
    pipeline.sql("UPDATE items SET price = 2 WHERE price = 'NaN'").await;
    pipeline.wait().await;
    pipeline.assert_exact("items", "id").await;
    assert_eq!(pipeline.topic("items").records().len(), 3);
}

#[tokio::test]
async fn the_record_of_any_key_closes_once_its_row_is_corrected_or_gone() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql("CREATE TABLE items (day date, name text, price numeric(10,2), PRIMARY KEY (day, name))")
        .await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'").await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    let unfit = "INSERT INTO items VALUES ('20244-03-01', 'typo', 1), ('0044-03-15 BC', 'deleted', 1),
                 ('2024-03-01', repeat('x', 70000), 'NaN')";
    pipeline.sql(unfit).await;
    until_parked(&pipeline, 3).await;
    // No row is stored with this one.
    pipeline.sql("DELETE FROM items WHERE name = 'deleted'").await;
    until_parked(&pipeline, 2).await;
    pipeline.sql("UPDATE items SET day = '2024-03-01', price = 1").await;
    pipeline.wait().await;
    pipeline.assert_equal("items", "day, length(name)").await;
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    pipeline.wait().await;

    pipeline.sql(&format!("DELETE FROM items; {unfit}")).await;
    until_parked(&pipeline, 3).await;
    pipeline.sql("TRUNCATE items").await;
    pipeline.tidemark(&["reconcile", "--once", "--repair"]).await;
    pipeline.wait().await;
}
