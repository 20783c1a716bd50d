//! The reconciler finds what differs, and nothing else.

use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

fn one_of_each_kind() -> Json {
    json!({"missing": 1, "stale": 1, "changed": 1, "extra": 1, "wrongly_alive": 1})
}

/// A collation that is not known to sort by bytes. Not every build of PostgreSQL has ICU.
const WORDS: &str = "DO $$ BEGIN CREATE COLLATION words (provider = icu, locale = 'en');
     EXCEPTION WHEN feature_not_supported THEN CREATE COLLATION words (locale = 'C.UTF-8'); END $$";

#[tokio::test]
async fn one_fault_of_each_kind_is_found_and_repaired_under_live_writes() {
    let (pipeline, _run) = serving(4000, "[reconciler]\nchunk_rows = 700").await;
    let writer = Writer::start(
        &pipeline,
        "UPDATE items SET v = random() WHERE id = (SELECT 100 + (random() * 3900)::int); \
         DELETE FROM items WHERE id = (SELECT 100 + (random() * 3900)::int); \
         INSERT INTO items VALUES (100 + (random() * 4900)::int, 'new') ON CONFLICT DO NOTHING",
    )
    .await;
    tamper(&pipeline, "items", "DELETE WHERE id = 11").await;
    unseen(&pipeline, "UPDATE items SET v = 'moved on' WHERE id = 22; DELETE FROM items WHERE id = 55").await;
    tamper(&pipeline, "items", "UPDATE v = 'tampered' WHERE id = 33").await;
    pipeline.clickhouse("INSERT INTO {db}.items__rows (id, v, _seq) VALUES (-44, 'stray', 1)").await;

    let before = pipeline.wait().await;
    let report = reconcile(&pipeline, &[]).await;
    let stream = &report["streams"][0];
    assert_eq!((found(stream), &stream["repaired"]), (one_of_each_kind(), &json!(0)));
    for (kind, id) in [("missing", 11), ("stale", 22), ("changed", 33), ("extra", -44), ("wrongly_alive", 55)]
    {
        assert_eq!(stream["samples"][kind], json!([{"id": id.to_string()}]));
    }
    assert!(report["watermark"].as_i64() >= Some(before));
    pipeline.problem("left 5 rows that differ").await;
    let table = pipeline.refused(&["reconcile", "--once"]).await;
    assert_mentions(
        &table,
        &["WRONGLY ALIVE", r#"items stale: {"id":"22"}"#, "5 rows differed; add --repair"],
    );
    assert!(!table.contains("tampered"));

    let stream = &reconcile(&pipeline, &["--repair"]).await["streams"][0];
    assert_eq!((found(stream), &stream["repaired"]), (one_of_each_kind(), &json!(5)));
    assert_eq!(found(&reconcile(&pipeline, &[]).await["streams"][0]), json!({}));
    writer.stop().await;
    pipeline.assert_items_arrive().await;
    assert_proven_equal(&pipeline).await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn long_keys_behind_short_ones_are_published_and_compared_in_bounded_memory() {
    const LIMIT_MEGABYTES: u64 = 150;
    let pipeline = Pipeline::new().await;
    pipeline.sql(WORDS).await;
    // One sorts as ClickHouse does, and the other is sorted by it.
    let tables = [("bytes", "C", 4000), ("words", "words", 400)];
    for (table, collation, _) in tables {
        pipeline.sql(&format!("CREATE TABLE {table} (k text COLLATE \"{collation}\" PRIMARY KEY)")).await;
    }
    pipeline.init(&streams(&tables.map(|(table, ..)| table))).await;
    let (producer, _sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.wait().await;
    for (table, _, long) in tables {
        let key = "CASE WHEN n > 2400 THEN 'z' || n || repeat('x', 20000) ELSE 'a' || n END";
        pipeline
            .sql(&format!("INSERT INTO {table} SELECT {key} FROM generate_series(1, 2400 + {long}) n"))
            .await;
    }
    pipeline.wait().await;
    let service = pipeline.start(&["reconcile"]);
    let clean_passes = || service.log().matches("a full pass found no difference").count();
    eventually("both are found equal", async || clean_passes() == tables.len()).await;
    let peaks = [producer.peak_megabytes(), service.peak_megabytes()];
    assert!(peaks.iter().all(|peak| *peak < LIMIT_MEGABYTES), "{peaks:?}");
    let report = reconcile(&pipeline, &[]).await;
    for (place, (.., long)) in tables.into_iter().enumerate() {
        let (stream, rows) = (&report["streams"][place], &json!(2400 + long));
        assert_eq!((found(stream), &stream["source_rows"], &stream["copy_rows"]), (json!({}), rows, rows));
    }
}

#[tokio::test]
async fn every_kind_of_key_is_walked_whole_in_small_chunks() {
    let pipeline = Pipeline::new().await;
    pipeline.sql(WORDS).await;
    let word = "(ARRAY['a', 'B', 'é', '_', 'Z', ' z', '''', '\"'])[n % 8 + 1] || n";
    // Each table's key columns, and their values for row `n`.
    let tables = [
        ("integers", "k bigint, PRIMARY KEY (k)", "(n - 30) * 100000000000000000".to_owned()),
        ("composite", "k int, j text COLLATE \"C\", PRIMARY KEY (k, j)", format!("n % 3, {word}")),
        ("reordered", "k int, j date, PRIMARY KEY (j, k)", "n % 5, date '1969-12-25' + n / 5".to_owned()),
        ("uuids", "k uuid, PRIMARY KEY (k)", "md5(n::text)::uuid".to_owned()),
        ("words", "k text COLLATE \"words\", PRIMARY KEY (k)", word.to_owned()),
        ("floats", "k float8, j uuid, PRIMARY KEY (k, j)", "(n % 9 - 4) * 1.5, md5(n::text)::uuid".to_owned()),
        (
            "mixed",
            "j bytea, k int, b bool, d numeric(30, 2), t timestamptz, PRIMARY KEY (t, d, b, j, k)",
            "(ARRAY['', '\\x00', '\\x0000', '\\x0001', '\\x01']::bytea[])[n % 5 + 1], -n, n % 2 = 0, (n % 3 - 1) * 1e20, \
             timestamptz 'epoch' + (n - 30) * interval '1 day'"
                .to_owned(),
        ),
    ];
    for (table, key, values) in &tables {
        pipeline
            .sql(&format!(
                "CREATE TABLE {table} (n int NOT NULL, v text, {key}); \
                 INSERT INTO {table} SELECT n, 'v', {values} FROM generate_series(1, 60) n"
            ))
            .await;
    }
    let names = tables.each_ref().map(|(table, ..)| *table);
    pipeline.init(&format!("{}{ONE_PARTITION}[reconciler]\nchunk_rows = 13", streams(&names))).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    for stream in reconcile(&pipeline, &[]).await["streams"].as_array().unwrap() {
        assert_eq!(
            (found(stream), &stream["source_rows"], &stream["copy_rows"]),
            (json!({}), &json!(60), &json!(60))
        );
        // Ranges that did not line up would make suspects of equal rows.
        assert_eq!(stream["rechecked"], 0, "{stream:#}");
    }
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}._tidemark_digests").await, "0");

    for table in names {
        tamper(&pipeline, table, "DELETE WHERE n IN (1, 31)").await;
        tamper(&pipeline, table, "UPDATE v = NULL WHERE n IN (14, 15)").await;
        let sql =
            format!("UPDATE {table} SET v = '' WHERE n = 13; DELETE FROM {table} WHERE n IN (6, 7, 60)");
        unseen(&pipeline, &sql).await;
    }
    let report = reconcile(&pipeline, &["--repair"]).await;
    assert_eq!(report["streams"].as_array().unwrap().len(), names.len());
    for stream in report["streams"].as_array().unwrap() {
        let planted = json!({"missing": 2, "changed": 2, "stale": 1, "wrongly_alive": 3});
        assert_eq!((found(stream), &stream["repaired"]), (planted, &json!(8)), "{stream:#}");
    }
    for table in names {
        pipeline.assert_equal(table, "n, v, k").await;
    }
}

#[tokio::test]
async fn a_key_that_is_always_in_flight_is_unchecked_and_never_a_difference() {
    let (pipeline, _run) = serving(50, "").await;
    let writer = Writer::start(&pipeline, "UPDATE items SET v = random() WHERE id = 7").await;
    // A writer that loses the processor for a moment lets its key be seen equal, and rightly so.
    eventually("a pass leaves the key unchecked", async || {
        let report = reconcile(&pipeline, &["--repair"]).await;
        let stream = &report["streams"][0];
        assert_eq!(found(stream), json!({}));
        report["outcome"] == "could_not_tell" && stream["samples"] == json!({"unchecked": [{"id": "7"}]})
    })
    .await;
    writer.stop().await;
    assert_proven_equal(&pipeline).await;
}

#[tokio::test]
async fn a_summary_samples_both_sides_and_an_interrupted_pass_resumes() {
    let slow = "[reconciler]\nsample_keys = 200\nrows_per_second = 100";
    let (pipeline, _run) = serving(5000, slow).await;
    pipeline.sql("ANALYZE items").await;
    let summary = reconcile(&pipeline, &["--summary"]).await;
    let stream = &summary["streams"][0];
    assert_eq!((&summary["outcome"], &stream["source_rows"]), (&json!("equal"), &json!(5000)));
    assert!((1..=800).contains(&stream["compared"].as_u64().unwrap()), "{stream:#}");

    tamper(&pipeline, "items", "DELETE WHERE id = 2").await;
    let mut interrupted =
        pipeline.start_failing(&["reconcile", "--once"], "after_checkpoint=return(SIGKILL)");
    assert_eq!(interrupted.exited().await.code(), None);
    pipeline.configure(&format!("{ITEMS}[reconciler]\nsample_keys = 200"));
    tamper(&pipeline, "items", "DELETE WHERE id IN (3, 4999)").await;
    // Key 2 is remembered, and key 3 lies behind the checkpoint.
    let stream = &reconcile(&pipeline, &["--resume"]).await["streams"][0];
    assert_eq!(stream["samples"], json!({"missing": [{"id": "2"}, {"id": "4999"}]}));
    assert_eq!(stream["source_rows"], 5000);
    assert_eq!(found(&reconcile(&pipeline, &["--resume"]).await["streams"][0]), json!({"missing": 3}));

    tamper(&pipeline, "items", "DELETE WHERE id % 3 = 0").await;
    unseen(&pipeline, "DELETE FROM items WHERE id % 3 = 1").await;
    let kinds = found(&reconcile(&pipeline, &["--summary"]).await["streams"][0]);
    assert_eq!(kinds.as_object().unwrap().keys().collect::<Vec<_>>(), ["missing", "wrongly_alive"]);
}

#[tokio::test]
async fn the_service_mends_a_lost_part_unasked_and_says_so_in_its_metrics() {
    let (pipeline, _run) =
        serving(30, &format!("{ONE_PARTITION}[reconciler]\nsummary_interval = '500ms'")).await;
    stop_merges(&pipeline).await;
    pipeline
        .sql("UPDATE items SET v = 'new' WHERE id = 1; DELETE FROM items WHERE id = 2; INSERT INTO items VALUES (31)")
        .await;
    let watermark = pipeline.wait().await as f64;
    let service = pipeline.start(&["reconcile"]);
    let verified = async || service.metric("tidemark_verified_watermark").await;
    eventually("a first pass is clean", async || verified().await == watermark).await;
    service.ready().await;
    assert!(service.metric("tidemark_clean_pass_timestamp_seconds{stream=\"items\"}").await > 0.0);

    let parts = "SELECT DISTINCT _part FROM {db}.items__rows WHERE _deleted OR v = 'new' OR id = 31";
    for part in pipeline.clickhouse(parts).await.lines() {
        pipeline.clickhouse(&format!("ALTER TABLE {{db}}.items__rows DROP PART '{part}'")).await;
    }
    eventually("three rows are repaired", async || service.metric("tidemark_repairs_total").await == 3.0)
        .await;
    pipeline.assert_items_arrive().await;
    for kind in ["missing", "stale", "wrongly_alive"] {
        assert_eq!(
            service.metric(&format!("tidemark_differences_total{{kind=\"{kind}\"")).await,
            1.0,
            "{kind}"
        );
    }
    assert_mentions(&pipeline.clickhouse("SHOW CREATE {db}.items__rows").await, &["fsync_after_insert = 1"]);
    service.stop().await;
}

#[tokio::test]
async fn a_row_with_a_forged_seq_cannot_outrank_its_repair() {
    let (pipeline, _run) = serving(5, "").await;
    pipeline
        .clickhouse(
            "INSERT INTO {db}.items__rows (id, v, _seq, _deleted) VALUES (1, 'forged', 1000000000000, false), \
             (2, NULL, 9223372036854775807, true), (3, 'forged', 18446744073709551615, false), \
             (9, 'forged', 9223372036854775808, false)",
        )
        .await;
    let stream = &reconcile(&pipeline, &["--repair"]).await["streams"][0];
    assert_eq!(
        (found(stream), &stream["repaired"]),
        (json!({"changed": 2, "missing": 1, "extra": 1}), &json!(4))
    );
    pipeline.sql("UPDATE items SET v = 'later'; INSERT INTO items VALUES (9, 'real')").await;
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_repair_that_races_an_update_loses_to_it() {
    let (pipeline, run) = serving(3, "").await;
    tamper(&pipeline, "items", "UPDATE v = 'tampered' WHERE id = 1").await;
    // Lets the pass find the row, and then holds its repair at the outbox while the row is updated.
    let application = pipeline.session().await;
    application.sql(&format!("BEGIN; LOCK tidemark_{}.outbox IN SHARE MODE", pipeline.name)).await;
    let racing = async {
        let waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() \
                       AND wait_event_type = 'Lock' AND query LIKE '%INSERT INTO%outbox%'";
        eventually("the repair is about to be queued", async || pipeline.sql(waiting).await == "1").await;
        application.sql("UPDATE items SET v = 'newer' WHERE id = 1; COMMIT").await;
    };
    let (report, ()) = tokio::join!(reconcile(&pipeline, &["--repair"]), racing);
    assert_eq!(report["streams"][0]["repaired"], 1, "{report:#}");
    assert_eq!(pipeline.clickhouse("SELECT v FROM {db}.items WHERE id = 1").await, "newer");

    run.stop().await;
    pipeline.configure(&format!("{ITEMS}[reconciler]\npatience = '1s'"));
    insert_items(&pipeline, 4, 4).await;
    let report = reconcile(&pipeline, &[]).await;
    assert_eq!(report["outcome"], "could_not_tell");
    assert_mentions(&report["streams"][0]["error"].to_string(), &["stood still", "start the producer"]);
}
