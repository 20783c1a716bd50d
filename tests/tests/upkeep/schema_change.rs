//! A table changes under a running pipeline.

use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

async fn columns(pipeline: &Pipeline) -> String {
    let sql = "SELECT name FROM system.columns WHERE database = '{db}' AND table = 'items' ORDER BY position";
    pipeline.clickhouse(sql).await.replace('\n', ", ")
}

#[tokio::test]
async fn compatible_changes_flow_through_and_old_events_still_decode() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, v text, old text, n int NOT NULL DEFAULT 7, \
             price numeric(6, 2) DEFAULT 1.25)",
        )
        .await;
    insert_items(&pipeline, 1, 20).await;
    pipeline.init(ITEMS).await;
    let _run = pipeline.start(&["run"]);
    pipeline.wait().await;
    let writer = Writer::start(&pipeline, "UPDATE items SET v = random() WHERE id = 20").await;
    for (change, write, expected) in [
        ("ADD colour text NOT NULL DEFAULT 'red'", "colour = 'blue'", "id, v, old, n, price, colour"),
        ("DROP old", "v = 'after'", "id, v, n, price, colour"),
        ("ALTER n DROP NOT NULL", "n = NULL", "id, v, n, price, colour"),
        (
            "ALTER n TYPE bigint, ALTER price TYPE numeric(12, 3)",
            "n = 1e15, price = 1234567.891",
            "id, v, n, price, colour",
        ),
        // The name of a dropped column comes back with another type, and must not bring its values along.
        ("ADD old int", "old = 5", "id, v, n, price, colour, old"),
        ("ADD drawn int DEFAULT random() * 1000", "drawn = -1", "id, v, n, price, colour, old, drawn"),
    ] {
        pipeline.sql(&format!("ALTER TABLE items {change}; UPDATE items SET {write} WHERE id = 1")).await;
        pipeline.wait().await;
        assert_eq!(columns(&pipeline).await, expected);
        let quiet = format!(
            "SELECT {} FROM {{}} WHERE id < 20 ORDER BY id",
            expected.replace("price", "CAST(price * 1000 AS bigint)")
        );
        let copy = pipeline.clickhouse(&quiet.replace("{}", "{db}.items")).await;
        assert_eq!(copy, pipeline.sql(&quiet.replace("{}", "items")).await, "after {change}");
    }
    writer.stop().await;
    pipeline.wait().await;

    let everything = "SELECT * FROM {db}.items ORDER BY id";
    let before = pipeline.clickhouse(everything).await;
    pipeline.clickhouse("TRUNCATE {db}.items__rows").await;
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    assert_eq!(pipeline.clickhouse(everything).await, before);
    assert_proven_equal(&pipeline).await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn renames_are_named_and_mended_by_init_and_an_excluded_column_stays_out() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text, card text DEFAULT 'top-secret')").await;
    insert_items(&pipeline, 1, 5).await;
    pipeline.init(&format!("{ITEMS}exclude = ['card']")).await;
    let _run = pipeline.run();
    pipeline.wait().await;

    pipeline.sql("ALTER TABLE items RENAME card TO pan; INSERT INTO items VALUES (6, 'six')").await;
    pipeline.assert_items_arrive().await;
    pipeline.sql("ALTER TABLE items RENAME v TO title; ALTER TABLE items RENAME id TO code").await;
    pipeline.sql("INSERT INTO items VALUES (7, 'seven'); DELETE FROM items WHERE code = 1").await;
    assert_mentions(&pipeline.problem("\"v\" was renamed").await, &["\"title\"", "run `tidemark init`"]);
    assert_mentions(&pipeline.problem("\"id\" was renamed").await, &["\"code\"", "run `tidemark init`"]);
    pipeline.wait().await;
    assert_eq!(
        pipeline.clickhouse("SELECT min(id), max(id), argMax(v, id) FROM {db}.items").await,
        "2\t7\tseven"
    );

    for mend in [&["init"][..], &["replay", "--from", "earliest"], &["init", "--rebuild", "items"]] {
        pipeline.ok(mend).await;
        pipeline.sql("UPDATE items SET title = title || '!' WHERE code = 2").await;
        pipeline.wait().await;
        assert_eq!(columns(&pipeline).await, "code, title");
        pipeline.assert_equal("items", "code, title").await;
        assert_clean(&pipeline).await;
    }
    for record in pipeline.topic("items").records() {
        assert!(!String::from_utf8_lossy(&record.value.unwrap()).contains("top-secret"));
    }
}

#[tokio::test]
async fn a_change_that_cannot_be_followed_spares_the_application_and_is_mended_by_a_rebuild() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text, n bigint DEFAULT 1, code serial)").await;
    insert_items(&pipeline, 1, 20).await;
    pipeline.init(ITEMS).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    let everything = "SELECT * FROM {db}.items ORDER BY code";
    for (change, named, after) in [
        ("DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (code)", "[\"code\"]", "id, v, n, code"),
        (
            "ALTER code DROP DEFAULT, ALTER code TYPE numeric(9), ALTER code SET DEFAULT random() * 1e9",
            "column \"code\"",
            "id, v, n, code",
        ),
        (
            "DROP code, ADD code uuid PRIMARY KEY DEFAULT gen_random_uuid()",
            "key column \"code\"",
            "id, v, n, code",
        ),
    ] {
        let before = pipeline.clickhouse(everything).await;
        pipeline.sql(&format!("ALTER TABLE items {change}")).await;
        pipeline
            .sql(
                "INSERT INTO items (id) SELECT max(id) + 1 FROM items; UPDATE items SET n = n + 1; \
                 DELETE FROM items WHERE id = (SELECT min(id) FROM items)",
            )
            .await;
        assert_mentions(&pipeline.problem(named).await, &["tidemark init --rebuild items"]);
        for command in [&["wait"][..], &["reconcile", "--once", "--repair"]] {
            assert_mentions(&pipeline.refused(command).await, &[named]);
        }
        assert_eq!(pipeline.clickhouse(everything).await, before);

        // A retyped key needs only a new trigger, which any `init` makes.
        if change.contains("PRIMARY KEY") {
            assert_mentions(&pipeline.refused(&["init"]).await, &[named]);
            pipeline.ok(&["init", "--rebuild", "items"]).await;
        } else {
            pipeline.ok(&["init"]).await;
        }
        pipeline.wait().await;
        pipeline.assert_equal("items", after).await;
    }
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    assert_proven_equal(&pipeline).await;
    assert_clean(&pipeline).await;
    until_tables_are(&pipeline, "items\nitems__rows_4").await;
}

#[tokio::test]
async fn streams_that_each_need_a_rebuild_are_given_one_command() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)").await;
    pipeline.init(&streams(&["a", "b"])).await;
    pipeline.sql("ALTER TABLE a DROP id, ADD code int PRIMARY KEY; ALTER TABLE b DROP id, ADD code int PRIMARY KEY").await;
    for command in [&["wait"][..], &["init"], &["init", "--rebuild", "a"]] {
        assert_mentions(&pipeline.refused(command).await, &["`tidemark init --rebuild a --rebuild b`"]);
    }
    pipeline.ok(&["init", "--rebuild", "a", "--rebuild", "b"]).await;
}

#[tokio::test]
async fn a_sink_that_starts_in_the_middle_of_a_migration_leaves_the_new_views() {
    let (pipeline, run) = serving(10, "").await;
    run.stop().await;
    pipeline.sql("ALTER TABLE items ADD colour text").await;
    let mut init = pipeline.start_failing(&["init"], "after_views=1*return(SIGSTOP)");
    init.paused().await;
    // With no producer, Kafka has only the old schema.
    let sink = pipeline.start(&["sink"]);
    let has_looked = async || ["later schema", "\"ready\""].iter().any(|part| sink.log().contains(part));
    eventually("the sink has looked at the table", has_looked).await;
    assert_eq!(columns(&pipeline).await, "id, v, colour");
    init.resume();
    assert!(init.exited().await.success(), "{}", init.log());
    let _producer = pipeline.start(&["produce"]);
    pipeline.sql("UPDATE items SET colour = 'red'").await;
    pipeline.wait().await;
    pipeline.assert_equal("items", "id, v, colour").await;
}

#[tokio::test]
async fn init_makes_a_view_again_that_another_process_replaced_under_it() {
    let pipeline = Pipeline::with_items().await;
    let old_view = pipeline.clickhouse("SHOW CREATE VIEW {db}.items").await;
    pipeline.sql("ALTER TABLE items ADD colour text").await;
    let mut init = pipeline.start_failing(&["init"], "after_views=1*return(SIGSTOP)");
    init.paused().await;
    pipeline.clickhouse(&old_view.replacen("CREATE VIEW", "CREATE OR REPLACE VIEW", 1)).await;
    init.resume();
    assert!(init.exited().await.success(), "{}", init.log());
    assert_eq!(columns(&pipeline).await, "id, v, colour");
}
