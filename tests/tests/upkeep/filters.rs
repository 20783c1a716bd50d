//! `columns` and `where`: what they leave out never reaches Kafka, not even as a key.

use tidemark_tests::{Pipeline, assert_mentions};

use crate::support::*;

async fn assert_has(pipeline: &Pipeline, ids: &str) {
    pipeline.wait().await;
    assert_eq!(
        pipeline.clickhouse("SELECT arrayStringConcat(arraySort(groupArray(id)), ' ') FROM {db}.items").await,
        ids
    );
    let published = all_published(pipeline, "items");
    assert!(!published.contains("OTHER") && !published.contains("SECRET"), "{published}");
}

#[tokio::test]
async fn no_path_publishes_a_row_or_a_column_that_is_left_out() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id text PRIMARY KEY, room int, v text, card text DEFAULT 'SECRET', n serial);
             INSERT INTO items (id, room) VALUES ('a', 7), ('b', 7), ('OTHER1', 8), ('OTHER2', NULL)",
        )
        .await;
    let file = |condition: &str| {
        format!("[[stream]]\ntable = 'items'\ncolumns = ['id', 'v']\nwhere = '{condition} -- ours'")
    };
    pipeline.init(&file("room = 7")).await;
    let _run = pipeline.start(&["run"]);
    assert_has(&pipeline, "a b").await;
    let application = pipeline.session().await;
    assert_eq!(
        application.sql("INSERT INTO items (id, room) VALUES ('OTHER3', 8); SELECT lastval()").await,
        "5"
    );
    application
        .sql(
            "UPDATE items SET v = 'x'; UPDATE items SET room = 8, id = 'OTHER4' WHERE id = 'a';
             UPDATE items SET room = 7, id = 'c' WHERE id = 'OTHER1'; DELETE FROM items WHERE id = 'OTHER2';
             ALTER TABLE items ADD later text DEFAULT 'SECRET'; ALTER TABLE items RENAME card TO pan;
             ALTER TABLE items RENAME v TO w; ALTER TABLE items RENAME pan TO v; UPDATE items SET w = 'w'",
        )
        .await;
    assert_has(&pipeline, "b c").await;
    application.sql("ALTER TABLE items RENAME v TO pan; ALTER TABLE items RENAME w TO v").await;
    assert_has(&pipeline, "b c").await;
    // This session has planned the test with the old type.
    application.sql("ALTER TABLE items ALTER room TYPE bigint; UPDATE items SET v = 'y'; INSERT INTO items VALUES ('d', 7)").await;
    pipeline.ok(&["backfill"]).await;
    pipeline.ok(&["backfill", "--where", "v = 'y'"]).await;
    assert_has(&pipeline, "b c d").await;
    assert_proven_equal(&pipeline).await;

    application.sql("ALTER TABLE items RENAME room TO tenant; UPDATE items SET v = 'z'; INSERT INTO items VALUES ('e', 7), ('f', 9)").await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["\"room\"", "correct `where`"]);
    pipeline.init(&file("tenant IN (7, 9)")).await;
    assert_has(&pipeline, "b c d e f").await;
    pipeline.init(&file("tenant = 9")).await;
    assert_has(&pipeline, "f").await;
    pipeline.ok(&["init", "--rebuild", "items"]).await;
    assert_has(&pipeline, "f").await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn init_can_allow_the_deletes_of_a_narrower_condition() {
    let (pipeline, _run) = serving(60, "").await;
    pipeline.configure(&format!("{ITEMS}where = 'id <= 2'"));
    pipeline.ok(&["init", "--allow-deletes"]).await;
    reconcile(&pipeline, &["--repair"]).await;
    assert_has(&pipeline, "1 2").await;
}

#[tokio::test]
async fn a_condition_that_fails_on_a_row_fails_no_write_and_publishes_no_key() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id text PRIMARY KEY, n int); INSERT INTO items VALUES ('a', 1)").await;
    pipeline.init(&format!("{ITEMS}where = '1 / n = 1'")).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    pipeline
        .sql("INSERT INTO items VALUES ('OTHER', 0); UPDATE items SET n = 0; UPDATE items SET n = 5")
        .await;
    pipeline.problem("resync").await;
    reconcile(&pipeline, &["--repair"]).await;
    assert_has(&pipeline, "").await;
}

#[tokio::test]
async fn what_could_change_with_no_write_or_export_a_key_is_refused() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, at timestamptz, v text);
             CREATE FUNCTION is_ours(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN true; END'",
        )
        .await;
    for (setting, words) in [
        ("where = 'at > now()'", "not immutable"),
        ("where = \"at > 'today'\"", "'today'"),
        ("where = 'id IN (SELECT 1)'", "subquery"),
        ("where = 'is_ours(id)'", "can be redefined"),
        ("where = 'tenant = 1'", "id, at, v"),
        ("where = 'true); DROP TABLE items; SELECT (1'", "`where` is refused"),
        ("columns = ['v']", "part of the key"),
        ("columns = ['id', 'w']", "\"w\""),
    ] {
        pipeline.configure(&format!("{ITEMS}{setting}"));
        assert_mentions(&pipeline.refused(&["init"]).await, &[words]);
    }
    assert_eq!(pipeline.sql("SELECT count(*) FROM items").await, "0");
}
