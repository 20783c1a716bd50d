//! `archive`: nothing but `archive erase` takes away a row whose partition is gone.

use tidemark_tests::{Pipeline, Stage, assert_mentions, eventually};

use crate::support::*;

const ARCHIVED: &str = "[[stream]]\ntable = 'items'\narchive = true\n";

/// Ten rows in each of the first three months of 2020, and a default partition. Ids begin with the month.
async fn months(key: &str, more: &str) -> (Pipeline, Stage) {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(&format!(
            "CREATE TABLE items (id int NOT NULL, day date NOT NULL, v text DEFAULT '1.5' {key}) PARTITION BY RANGE (day);
             CREATE TABLE jan PARTITION OF items FOR VALUES FROM (MINVALUE) TO ('2020-02-01');
             CREATE TABLE feb PARTITION OF items FOR VALUES FROM ('2020-02-01') TO ('2020-03-01');
             CREATE TABLE mar PARTITION OF items FOR VALUES FROM ('2020-03-01') TO ('2020-04-01');
             CREATE TABLE rest PARTITION OF items DEFAULT;
             INSERT INTO items SELECT m * 100 + d, make_date(2020, m, d) FROM generate_series(1, 3) m, generate_series(1, 10) d"
        ))
        .await;
    pipeline.init(&format!("{ARCHIVED}{more}")).await;
    let run = pipeline.start(&["run"]);
    pipeline.wait().await;
    (pipeline, run)
}

async fn keyed_months(more: &str) -> (Pipeline, Stage) {
    months(", PRIMARY KEY (id, day)", more).await
}

/// The rows of each month, once the copy is whole.
async fn assert_months(pipeline: &Pipeline, counts: &str) {
    pipeline.wait().await;
    let sql = "SELECT arrayMap(m -> countEqual(groupArray(toMonth(day)), m), [1, 2, 3]) FROM {db}.items";
    assert_eq!(pipeline.clickhouse(sql).await, counts);
}

async fn rebuild(pipeline: &Pipeline) {
    pipeline.ok(&["init", "--rebuild", "items"]).await;
    until_one_generation(pipeline).await;
}

async fn until_one_generation(pipeline: &Pipeline) {
    pipeline.wait().await;
    let tables = "SELECT count() FROM system.tables WHERE database = '{db}' AND name LIKE 'items__rows%'";
    eventually("the old table is dropped", async || pipeline.clickhouse(tables).await == "1").await;
}

#[tokio::test]
async fn no_pass_replay_reclaim_or_rebuild_loses_a_row_and_an_erased_one_stays_gone() {
    let (pipeline, _run) = keyed_months("pin_retention = '1h'").await;
    pipeline.sql("DELETE FROM items WHERE id = 101").await;
    pipeline.wait().await;
    pipeline.sql("DROP TABLE jan; ALTER TABLE items DETACH PARTITION feb").await;
    assert_months(&pipeline, "[9,10,10]").await;
    assert_proven_equal(&pipeline).await;
    for command in [
        &["reconcile", "--once", "--repair", "--allow-deletes"][..],
        &["replay", "--from", "earliest"],
        &["reclaim"],
        &["backfill"],
    ] {
        pipeline.ok(command).await;
        assert_months(&pipeline, "[9,10,10]").await;
    }
    // Whatever queues such a key finds no row, which must not become a tombstone.
    pipeline.sql("INSERT INTO {schema}.outbox (stream, key) VALUES ('items/load', '{102,2020-01-02}'); TRUNCATE items").await;
    assert_months(&pipeline, "[9,10,0]").await;

    assert_mentions(
        &pipeline.ok(&["archive", "erase", "items", "--where", "id % 100 > 8", "--dry-run"]).await,
        &["would erase 4 "],
    );
    assert_mentions(
        &pipeline.refused(&["archive", "erase", "items", "--where", "nope = 1"]).await,
        &["items__exact"],
    );
    assert_mentions(
        &pipeline.ok(&["archive", "erase", "items", "--where", "id IN (109, 110)"]).await,
        &["erased 2 "],
    );
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    pipeline.ok(&["reclaim"]).await;
    assert_eq!(
        pipeline.clickhouse("SELECT count() FROM {db}.items__rows WHERE id = 110 AND NOT _deleted").await,
        "0"
    );
    rebuild(&pipeline).await;
    assert_months(&pipeline, "[7,10,0]").await;
    pipeline.sql("INSERT INTO items VALUES (401, '2020-04-01')").await;
    let pin = pipeline.wait().await;
    assert_eq!(
        pipeline.clickhouse(&format!("SELECT count() FROM {{db}}.items_at(watermark = {pin})")).await,
        "18"
    );
    let listed = pipeline.tidemark(&["archive", "list", "--json"]).await.json();
    assert_eq!((&listed[0]["rows"], &listed[0]["bounds"]), (&17.into(), &"day < 2020-03-01".into()));
    assert_mentions(
        &pipeline.refused(&["uninstall", "--drop-data"]).await,
        &["17 archived rows of stream items", "--drop-archive"],
    );
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn changes_that_were_queued_at_the_drop_are_no_tombstones_and_are_reported() {
    let (pipeline, run) = keyed_months("").await;
    run.stop().await;
    pipeline
        .sql(
            "UPDATE items SET v = 'lost' WHERE id IN (101, 102, 301); ALTER TABLE items DETACH PARTITION jan",
        )
        .await;
    let _run = pipeline.start(&["run"]);
    assert_mentions(
        &pipeline.refused(&["wait", "--timeout", "2m"]).await,
        &["2 changes", r#"["101","2020-01-01"]"#, "archive accept items"],
    );
    let reasons = "SELECT has(reasons, 'lost_changes') FROM {db}._tidemark_served";
    eventually("readers see it", async || pipeline.clickhouse(reasons).await == "1").await;
    pipeline.ok(&["archive", "accept", "items"]).await;
    assert_months(&pipeline, "[10,10,10]").await;
    let changed = "SELECT count() FROM {db}.items WHERE v = 'lost'";
    assert_eq!(pipeline.clickhouse(changed).await, "1");
    pipeline.sql("ALTER TABLE items ATTACH PARTITION jan FOR VALUES FROM (MINVALUE) TO ('2020-02-01')").await;
    pipeline.wait().await;
    pipeline.sql("DELETE FROM items WHERE id = 103").await;
    assert_months(&pipeline, "[9,10,10]").await;
    assert_eq!(pipeline.clickhouse(changed).await, "3");

    // Keys that were kept come back under seqs above the drop.
    pipeline.ok(&["pause", "items"]).await;
    pipeline.sql("UPDATE items SET v = 'kept' WHERE id = 201").await;
    eventually("the key is kept", async || {
        pipeline.sql("SELECT count(*) FROM {schema}.loads WHERE list = 0").await == "1"
    })
    .await;
    pipeline.sql("DROP TABLE feb").await;
    pipeline.ok(&["resume", "items"]).await;
    pipeline.problem("201").await;
    pipeline.ok(&["archive", "accept", "items"]).await;
    assert_months(&pipeline, "[9,10,10]").await;
}

#[tokio::test]
async fn a_default_partitions_rows_in_an_archived_range_are_live_until_it_goes_too() {
    let (pipeline, _run) = keyed_months("").await;
    pipeline
        .sql("DROP TABLE jan; INSERT INTO items SELECT n, '2020-01-20' FROM generate_series(150, 152) n")
        .await;
    assert_months(&pipeline, "[13,10,10]").await;
    pipeline.sql("DROP TABLE feb; DELETE FROM items WHERE id = 150").await;
    assert_months(&pipeline, "[12,10,10]").await;
    unseen(&pipeline, "DELETE FROM items WHERE id = 151").await;
    reconcile(&pipeline, &["--repair"]).await;
    assert_months(&pipeline, "[11,10,10]").await;
    pipeline.sql("DROP TABLE rest").await;
    pipeline.wait().await;
    pipeline.sql("TRUNCATE mar").await;
    assert_months(&pipeline, "[11,10,0]").await;
    rebuild(&pipeline).await;
    assert_months(&pipeline, "[11,10,0]").await;
    assert_proven_equal(&pipeline).await;
}

#[tokio::test]
async fn archived_rows_follow_migrations_and_have_null_where_they_had_no_column() {
    let (pipeline, _run) = keyed_months("").await;
    pipeline.sql("DROP TABLE jan").await;
    pipeline.wait().await;
    pipeline.sql("ALTER TABLE items ADD private bool NOT NULL DEFAULT true").await;
    pipeline.wait().await;
    let sample = "SELECT * FROM {db}.items WHERE id IN (101, 301) ORDER BY id";
    assert_eq!(pipeline.clickhouse(sample).await, "101\t2020-01-01\t1.5\t\\N\n301\t2020-03-01\t1.5\ttrue");
    pipeline.sql("ALTER TABLE items ALTER v DROP DEFAULT, ALTER v TYPE numeric(6, 2) USING v::numeric + 1; ALTER TABLE items RENAME v TO price").await;
    pipeline.init(&format!("{ARCHIVED}order_by = ['day']\npartition_by = 'toYYYYMM(day)'")).await;
    until_one_generation(&pipeline).await;
    assert_eq!(pipeline.clickhouse(sample).await, "101\t2020-01-01\t1.5\t\\N\n301\t2020-03-01\t2.5\ttrue");

    // 1.5 is no integer, so the old table stays and serves.
    pipeline.sql("ALTER TABLE items ALTER price TYPE int").await;
    assert_mentions(&pipeline.problem("archived rows cannot be carried over").await, &["price"]);
    assert_eq!(pipeline.clickhouse("SELECT price FROM {db}.items WHERE id = 101").await, "1.5");
    pipeline.sql("ALTER TABLE items ALTER price TYPE uuid USING gen_random_uuid()").await;
    let has_uuid = "SELECT count() FROM system.columns WHERE database = '{db}' AND type LIKE '%UUID%'";
    tidemark_tests::eventually("that rebuild has its table", async || {
        pipeline.clickhouse(has_uuid).await != "0"
    })
    .await;
    pipeline.problem("does not fit the new type").await;
    pipeline.sql("ALTER TABLE items ALTER price TYPE numeric(9, 3) USING 1").await;
    until_one_generation(&pipeline).await;
    assert_months(&pipeline, "[10,10,10]").await;
    pipeline
        .sql("ALTER TABLE items ADD other serial, DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (other, day)")
        .await;
    assert_mentions(
        &pipeline.refused(&["init", "--rebuild", "items"]).await,
        &["does not suit the rows in its archive"],
    );
}

#[tokio::test]
async fn an_archive_outlives_postgresqls_state_a_killed_carry_over_and_a_lost_view() {
    let (pipeline, run) = keyed_months("").await;
    pipeline.sql("DROP TABLE jan").await;
    pipeline.wait().await;
    run.stop().await;
    pipeline.ok(&["uninstall"]).await;
    pipeline.sql("DROP TABLE feb; DELETE FROM items WHERE id = 301").await;
    pipeline.ok(&["init"]).await;
    let _stages = (pipeline.start(&["produce"]), pipeline.start(&["reconcile"]));
    pipeline.start_failing(&["sink"], "in_carrying=return(SIGKILL)").exited().await;
    let sink = pipeline.start(&["sink"]);
    until_one_generation(&pipeline).await;
    assert_months(&pipeline, "[10,10,9]").await;

    // With no view there is no swap, and the old table is dropped at once.
    sink.stop().await;
    pipeline.clickhouse("DROP VIEW {db}.items").await;
    pipeline.ok(&["init", "--rebuild", "items"]).await;
    let _sink = pipeline.start(&["sink"]);
    until_one_generation(&pipeline).await;
    assert_months(&pipeline, "[10,10,9]").await;
    assert_proven_equal(&pipeline).await;
}

#[tokio::test]
async fn the_documented_backup_brings_it_back_after_clickhouse_has_lost_the_table() {
    let (pipeline, run) = months("", "").await;
    pipeline.sql("INSERT INTO items SELECT * FROM items WHERE id = 101").await;
    pipeline.wait().await;
    pipeline.sql("DROP TABLE jan").await;
    assert_months(&pipeline, "[11,10,10]").await;
    // It has no key, so this changes every digest.
    pipeline.sql("ALTER TABLE items ADD extra int").await;
    pipeline.ok(&["init"]).await;
    until_one_generation(&pipeline).await;
    let page = include_str!("../../../docs/archive.md");
    let statement = |start: &str| {
        let line = page.lines().find(|line| line.starts_with(start)).expect("the page has it");
        let file = format!("file('{}', Native)", pipeline.folder().join("backup").display());
        line.replace("shop.events__rows", "{db}.items__rows_2")
            .replace("s3('https://…/events.native', Native)", &file)
    };
    pipeline.clickhouse(&statement("INSERT INTO FUNCTION")).await;
    run.stop().await;
    pipeline.clickhouse("DROP TABLE {db}.items__rows_2 SYNC").await;
    let _run = pipeline.start(&["run"]);
    assert_months(&pipeline, "[0,10,10]").await;
    pipeline.clickhouse(&statement("INSERT INTO shop")).await;
    assert_months(&pipeline, "[11,10,10]").await;
    assert_proven_equal(&pipeline).await;
}

#[tokio::test]
async fn a_drop_during_a_load_is_reported_and_bounds_that_say_too_little_are_refused() {
    let pipeline = Pipeline::new().await;
    for (table, words) in [
        ("", "is not partitioned"),
        (
            "PARTITION BY HASH (id); CREATE TABLE p PARTITION OF items FOR VALUES WITH (MODULUS 2, REMAINDER 0)",
            "hash partition",
        ),
        (
            "PARTITION BY RANGE (v); CREATE TABLE p PARTITION OF items FOR VALUES FROM ('a') TO ('b')",
            "not a range of one number",
        ),
    ] {
        pipeline
            .sql(&format!(
                "DROP TABLE IF EXISTS items; CREATE TABLE items (id int, v text, PRIMARY KEY (id, v)) {table}"
            ))
            .await;
        pipeline.configure(ARCHIVED);
        assert_mentions(&pipeline.refused(&["init"]).await, &[words, "archive = false"]);
    }
    pipeline
        .sql(
            "DROP TABLE items; CREATE TABLE items (id int, v text, PRIMARY KEY (id, v)) PARTITION BY LIST (v);
             CREATE TABLE p PARTITION OF items FOR VALUES IN ('a'); INSERT INTO items VALUES (1, 'a')",
        )
        .await;
    pipeline.ok(&["init"]).await;
    pipeline.sql("DROP TABLE p").await;
    let _run = pipeline.run();
    pipeline.problem("while its rows were being loaded").await;
}
