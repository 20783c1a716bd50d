//! A table with no unique key is copied as a multiset.

use tidemark_tests::{Pipeline, assert_mentions};

use crate::support::*;

const LOG: &str = "[[stream]]\ntable = 'log'\n";

#[tokio::test]
async fn duplicates_nulls_and_types_without_equality_arrive_and_are_verified() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE log (n int, line text, doc json, secret text) PARTITION BY LIST (line);
             CREATE TABLE odd (secret text, doc json, line text, n int); ALTER TABLE log ATTACH PARTITION odd FOR VALUES IN ('a', NULL);
             CREATE TABLE rest PARTITION OF log DEFAULT; CREATE INDEX ON log (n);
             INSERT INTO log SELECT nullif(i % 700, 0), (ARRAY['a', '', NULL, 'b'])[1 + i % 4], (ARRAY['{\"a\":1}', '{\"a\": 1}', 'null'])[1 + i % 3]::json, 'SECRET' || i
             FROM generate_series(1, 9000) i;
             CREATE TABLE words (word text); INSERT INTO words VALUES ('x'), ('x'), (NULL), ('');
             CREATE TABLE tags (post int NOT NULL, tag int NOT NULL, UNIQUE (tag, post)); INSERT INTO tags VALUES (1, 2)",
        )
        .await;
    pipeline
        .init(&format!(
            "{EVERY_TABLE}exclude = ['secret']\n[producer]\nbatch_rows = 1000\n[reconciler]\nchunk_rows = 700"
        ))
        .await;
    let _run = pipeline.run();
    let assert_equal = async || {
        pipeline.wait().await;
        pipeline.assert_equal("log", "n, line, doc").await;
        pipeline.assert_equal("words", "word, 1").await;
    };
    assert_equal().await;
    pipeline
        .sql(
            "SET DateStyle = German; INSERT INTO log SELECT * FROM log WHERE n IS NULL OR n = 5; UPDATE log SET line = 'a' WHERE n = 7;
             DELETE FROM log WHERE secret LIKE '%33'; DELETE FROM words WHERE ctid = (SELECT min(ctid) FROM words)",
        )
        .await;
    assert_equal().await;
    assert_eq!(pipeline.clickhouse("SELECT * FROM {db}.words WHERE word = 'x'").await, "x");
    assert_eq!(pipeline.topic("tags").records()[0].key, r#"["2","1"]"#);
    assert_proven_equal(&pipeline).await;
    assert_eq!(reconcile(&pipeline, &["--summary"]).await["outcome"], "equal");

    unseen(&pipeline, "INSERT INTO words VALUES ('x'), ('PRIVATE'); DELETE FROM words WHERE word = ''").await;
    tamper(&pipeline, "log", "UPDATE _row_count = 9 WHERE n = 9 AND line = '' AND doc = 'null'").await;
    let report = reconcile(&pipeline, &["--repair"]).await;
    assert_eq!(found(&report["streams"][0]), serde_json::json!({"changed": 1}));
    assert_eq!(
        found(&report["streams"][2]),
        serde_json::json!({"missing": 1, "stale": 1, "wrongly_alive": 1})
    );
    assert!(!report.to_string().contains("PRIVATE") && !all_published(&pipeline, "log").contains("SECRET"));
    assert_equal().await;
}

#[tokio::test]
async fn a_migration_never_fails_a_write_and_status_names_what_it_needs() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE log (n int, at timestamp, line text); INSERT INTO log VALUES (1, '2020-01-01', 'a'), (1, '2020-01-01', 'a')").await;
    pipeline.init(LOG).await;
    let _run = pipeline.start(&["run"]);
    let application = pipeline.session().await;
    for (migration, needs_init, columns) in [
        ("ALTER n TYPE bigint", false, "n, line"),
        ("ALTER at TYPE timestamptz", false, "n, line"),
        ("ADD extra int DEFAULT 7", true, "n, line, extra"),
        ("RENAME line TO text", true, "n, text, extra"),
        ("DROP extra", true, "n, text"),
        ("ADD id serial PRIMARY KEY", true, "id, n, text"),
    ] {
        pipeline.wait().await;
        let write = "INSERT INTO log (n, at) VALUES (2, now()), (2, now())";
        application
            .sql(&format!(
                "SET TimeZone = UTC; {write}; ALTER TABLE log {migration}; {write}; UPDATE log SET n = n + 1"
            ))
            .await;
        if needs_init {
            assert_mentions(&pipeline.refused(&["wait"]).await, &["no unique key", "tidemark init"]);
            pipeline.ok(&["init"]).await;
        }
        pipeline.wait().await;
        application.sql(write).await;
        pipeline.wait().await;
        pipeline.assert_equal("log", columns).await;
    }
    assert!(pipeline.topic("log").records().iter().any(|record| record.key == r#"["1"]"#));
}

#[tokio::test]
async fn one_that_is_too_large_to_scan_is_refused_by_name_until_it_has_an_index() {
    let pipeline = Pipeline::new().await;
    // Each row takes a page.
    pipeline.sql("CREATE TABLE log (n int, line char(500)) WITH (fillfactor = 10); CREATE TABLE other (id serial PRIMARY KEY)").await;
    pipeline.init(EVERY_TABLE).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("INSERT INTO log SELECT n, 'x' FROM generate_series(1, 4200) n").await;
    assert_mentions(
        &pipeline.problem("too large").await,
        &["public.log", r#"CREATE INDEX ON "public"."log" ("n")"#],
    );
    assert_other_flows(&pipeline).await;
    assert_mentions(&pipeline.refused(&["init"]).await, &["public.log", "too large"]);
    pipeline.sql("CREATE INDEX ON log (n)").await;
    pipeline.wait().await;
    pipeline.assert_equal("log", "n").await;
    assert_proven_equal(&pipeline).await;
}
