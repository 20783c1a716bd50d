//! A stream that is sorted, partitioned, typed and indexed as its user asks is as whole as any other.

use serde_json::json;
use tidemark_tests::{Pipeline, Stage, assert_mentions, eventually};

use crate::support::*;

const BY_TIME: &str = "order_by = ['at']\npartition_by = 'toYYYYMM(at)'\n";
const ROW: &str = "id, CAST(extract(day FROM at) AS int), v";

/// A row for each `step`, in an order that has nothing to do with the ids.
async fn events(rows: u32, step: &str, layout: &str) -> (Pipeline, Stage) {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(&format!(
            "CREATE TABLE items (id int PRIMARY KEY, at timestamp NOT NULL, v text);
             INSERT INTO items SELECT n, timestamp '2001-01-01' + (n::bigint * 7919 % {rows}) * interval '{step}', 'v' || n
               FROM generate_series(1, {rows}) n"
        ))
        .await;
    pipeline.init(&format!("{ITEMS}{layout}")).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    (pipeline, stage)
}

#[tokio::test]
async fn a_day_and_a_key_are_each_read_without_the_rest() {
    let (pipeline, _run) = events(200_000, "1 minute", "order_by = ['at']").await;
    pipeline.clickhouse("OPTIMIZE TABLE {db}.items__rows FINAL").await;
    let day =
        pipeline.rows_read("SELECT v FROM {db}.items WHERE at >= '2001-02-10' AND at < '2001-02-11'").await;
    assert!(day <= 20_000, "{day} rows");
    let key = pipeline.rows_read("SELECT v FROM {db}.items WHERE id = 77777").await;
    assert!(key <= 4 * 8192 || !pipeline.clickhouse_version().await.is_after_24, "{key} rows");
}

#[tokio::test]
async fn a_row_that_moves_leaves_nothing_behind_and_a_deleted_one_stays_deleted() {
    // Over 100 partitions, which ClickHouse refuses in one insert unless it is told otherwise.
    let (pipeline, _run) = events(130, "1 month", &format!("{BY_TIME}pin_retention = '1s'")).await;
    pipeline.sql("UPDATE items SET at = at + interval '45 days', v = 'moved' WHERE id <= 9; DELETE FROM items WHERE id IN (3, 20)").await;
    pipeline.sql("UPDATE items SET at = at - interval '45 days' WHERE id = 1").await;
    pipeline.wait().await;
    pipeline.assert_equal("items", ROW).await;
    let records = pipeline.topic("items").records();
    let partitions = |id: u32| {
        let its = records.iter().filter(|record| record.key.ends_with(&format!(",\"{id}\"]")));
        its.map(|record| record.partition).collect::<Vec<_>>()
    };
    assert!(
        (4..=9).map(partitions).all(|its| its.len() == 3 && its.iter().all(|partition| *partition == its[0]))
    );

    unseen(&pipeline, "UPDATE items SET at = at + interval '1 day' WHERE id = 30").await;
    tamper(&pipeline, "items", "UPDATE v = 'edited' WHERE id = 31").await;
    let report = reconcile(&pipeline, &["--repair"]).await;
    assert_eq!(found(&report["streams"][0]), json!({"missing": 1, "wrongly_alive": 1, "changed": 1}));
    for command in [&["reclaim"][..], &["replay", "--from", "earliest"], &["check"]] {
        pipeline.ok(command).await;
        pipeline.assert_equal("items", ROW).await;
    }
    assert_proven_equal(&pipeline).await;
}

#[tokio::test]
async fn a_change_of_layout_is_a_rebuild_and_a_rename_is_none() {
    let (pipeline, _run) = events(50, "1 day", "").await;
    let indexed = "indexes = { v = 'bloom_filter(0.01)' }\ncodecs = { v = 'ZSTD(3)', id = 'Delta, LZ4' }";
    for (generation, layout, mentions) in [
        (2, BY_TIME.to_owned(), &["PARTITION BY", "toYYYYMM(at)", "ORDER BY (at, id)"][..]),
        (
            3,
            format!("{BY_TIME}{indexed}"),
            &["CODEC(ZSTD(3))", "CODEC(Delta(8), LZ4)", "TYPE bloom_filter(0.01)"],
        ),
    ] {
        pipeline.init(&format!("{ITEMS}{layout}")).await;
        pipeline.sql("UPDATE items SET at = at + interval '1 day', v = v || '+' WHERE id < 9").await;
        assert_eq!(pipeline.clickhouse("SELECT count() > 40 FROM {db}.items").await, "1");
        pipeline.wait().await;
        pipeline.assert_equal("items", ROW).await;
        assert_mentions(
            &pipeline.clickhouse(&format!("SHOW CREATE {{db}}.items__rows_{generation}")).await,
            mentions,
        );
    }
    // An index must not uncover a version that was replaced.
    pipeline.clickhouse("SYSTEM STOP MERGES {db}.items__rows_3").await;
    pipeline.sql("UPDATE items SET v = 'new' WHERE id = 30").await;
    pipeline.wait().await;
    let replaced = "SELECT count() FROM {db}.items WHERE v = 'v30' SETTINGS use_skip_indexes_if_final = 1";
    let exact_mode = if pipeline.clickhouse_version().await.is_after_24 {
        ", use_skip_indexes_if_final_exact_mode = 0"
    } else {
        ""
    };
    assert_eq!(pipeline.clickhouse(&format!("{replaced}{exact_mode}")).await, "0");

    pipeline.clickhouse("SYSTEM START MERGES {db}.items__rows_3").await;
    pipeline.sql("ALTER TABLE items DROP v; ALTER TABLE items RENAME at TO moment").await;
    pipeline.sql("UPDATE items SET moment = moment + interval '1 day'").await;
    pipeline.wait().await;
    let renamed = format!(
        "{ITEMS}order_by = ['moment']\npartition_by = 'toYYYYMM(at)'\ncodecs = {{ id = 'Delta, LZ4' }}"
    );
    pipeline.init(&renamed).await;
    pipeline.wait().await;
    pipeline.assert_equal("items", "id, CAST(extract(day FROM moment) AS int)").await;
    until_tables_are(&pipeline, "items\nitems__rows_3").await;

    pipeline.sql("ALTER TABLE items ALTER moment DROP NOT NULL").await;
    assert_mentions(&pipeline.problem("allows NULL").await, &["take it out of `order_by`"]);
    pipeline.init(ITEMS).await;
    until_tables_are(&pipeline, "items\nitems__rows_4").await;
}

#[tokio::test]
async fn a_type_of_the_users_is_shown_and_a_value_that_it_cannot_hold_exactly_is_parked() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            r#"CREATE TABLE items (id int PRIMARY KEY, country char(3) NOT NULL, ratio numeric, price numeric NOT NULL, small int,
                 ratios numeric[], document jsonb);
               INSERT INTO items VALUES (1, 'DE', 1 / 3.0, 1.50, 200, '{0.5,NULL}', '{"b": null, "a": {"n": 7}}'), (2, 'FR', 'NaN', 2, NULL, NULL, NULL)"#,
        )
        .await;
    let has_json = pipeline.clickhouse_version().await.is_after_24;
    let types = format!(
        "[stream.types]\ncountry = 'LowCardinality(String)'\nratio = 'Float64'\nprice = 'Decimal(9, 2)'\nsmall = 'Nullable(UInt8)'\n\
         ratios = 'Array(Float64)'\n{}",
        if has_json { "document = 'JSON'" } else { "" }
    );
    pipeline.init(&format!("{ITEMS}pin_retention = '1h'\n{types}")).await;
    let _run = pipeline.run();
    let pin = pipeline.wait().await;
    for view in ["items".to_owned(), format!("items_at(watermark = {pin})")] {
        let read = format!(
            "SELECT ratio, price, small, ratios, toTypeName(ratio), toTypeName(price), toTypeName(small) FROM {{db}}.{view} WHERE country = 'DE'"
        );
        let types = "Nullable(Float64)\tDecimal(9, 2)\tNullable(UInt8)";
        assert_eq!(
            pipeline.clickhouse(&read).await,
            format!("0.3333333333333333\t1.5\t200\t[0.5,NULL]\t{types}")
        );
    }
    assert_eq!(
        pipeline.clickhouse("SELECT toTypeName(country) FROM {db}.items__rows LIMIT 1").await,
        "LowCardinality(String)"
    );
    if has_json {
        assert_eq!(pipeline.clickhouse("SELECT document.a.n FROM {db}.items ORDER BY id").await, "7\n\\N");
        assert_eq!(
            pipeline.clickhouse("SELECT document FROM {db}.items__exact WHERE id = 1").await,
            r#"{"a": {"n": 7}, "b": null}"#
        );
    }
    assert_proven_equal(&pipeline).await;

    pipeline.sql("UPDATE items SET price = 1.505 WHERE id = 1; INSERT INTO items VALUES (3, 'IT', 1, 1, 256), (4, 'ES', 1, 1, 255)").await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "2m"]).await, &["is parked"]);
    assert_mentions(&pipeline.ok(&["parked", "list"]).await, &["price_fits_its_type", "small_fits_its_type"]);
    assert_eq!(pipeline.clickhouse("SELECT id FROM {db}.items ORDER BY id").await, "2\n4");
    pipeline.sql("ALTER TABLE items DROP small; UPDATE items SET price = 1.51").await;
    eventually("the parked rows are back", async || {
        pipeline.try_clickhouse("SELECT sum(price) FROM {db}.items").await.as_deref() == Ok("6.04")
    })
    .await;
    assert_proven_equal(&pipeline).await;
}

#[tokio::test]
async fn a_bad_layout_is_refused_by_its_key_before_any_capture() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, at date NOT NULL, v text, f real NOT NULL);
             CREATE VIEW shifted AS SELECT id, at + 1 AS at FROM items; CREATE TABLE own (seq bigserial PRIMARY KEY, id int)",
        )
        .await;
    for (layout, mentions) in [
        ("order_by = ['v']", &["`order_by`", "allows NULL"][..]),
        ("order_by = ['when']", &["`order_by`", "choose among"]),
        ("order_by = ['f']", &["`order_by`", "type real"]),
        ("order_by = ['at', 'at']", &["`order_by`", "twice"]),
        ("order_by = ['at']\nview = 'shifted'", &["`order_by`", "does not pass on"]),
        ("order_by = ['at']\n[outbox]\ntable = 'own'", &["`order_by`", "adopted outbox"]),
        ("partition_by = 'toYYYYMM(at)'", &["`partition_by`", "of `order_by`: id"]),
        ("partition_by = 'id + _deleted'", &["`partition_by` names _deleted"]),
        ("partition_by = 'toYYYYMM(now())'", &["`partition_by`"]),
        ("partition_by = 'id) TTL (at'", &["`partition_by`", "parentheses"]),
        ("types = { v = 'Strin' }", &["`types.v`", "Strin"]),
        ("types = { id = 'LowCardinality(String)' }", &["`types.id`", "not text"]),
        ("types = { w = 'String' }", &["`types`", "does not carry"]),
        ("codecs = { v = 'ZTSD' }", &["`codecs.v`", "ZTSD"]),
        ("codecs = { v = 'LZ4' }\nindexes = { v = 'blossom' }", &["`indexes.v`", "blossom"]),
    ] {
        pipeline.configure(&format!("{ITEMS}{layout}"));
        assert_mentions(&pipeline.refused(&["init"]).await, mentions);
    }
    assert_eq!(pipeline.sql("SELECT to_regnamespace('{schema}')").await, "\\N");
    assert_eq!(pipeline.clickhouse("SHOW TABLES FROM {db} LIKE '%trial%'").await, "");
}
