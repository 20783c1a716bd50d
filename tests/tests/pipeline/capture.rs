//! Every way of changing a table reaches the copy, and none of them is made to fail.

use futures_util::SinkExt;
use tidemark_tests::{Pipeline, assert_mentions, eventually};

#[tokio::test]
async fn every_kind_of_write_is_captured() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text)").await;
    pipeline.sql("CREATE TABLE parts (id int PRIMARY KEY, item int REFERENCES items ON DELETE CASCADE ON UPDATE CASCADE)").await;
    pipeline
        .init("[[stream]]\nname = 'items'\ntable = 'items'\n[[stream]]\nname = 'parts'\ntable = 'parts'")
        .await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    let session = pipeline.session().await;
    let mut copy = std::pin::pin!(session.0.copy_in("COPY items FROM STDIN").await.unwrap());
    copy.send(&b"1\tcopied\n2\tcopied\n3\tcopied\n"[..]).await.unwrap();
    copy.finish().await.unwrap();
    let mut steps = vec![
        "INSERT INTO parts VALUES (1, 1), (2, 2)",
        "INSERT INTO items VALUES (3, 'conflict'), (4, 'new') ON CONFLICT (id) DO UPDATE SET v = excluded.v",
        "UPDATE items SET id = 10 WHERE id = 1",
        "DELETE FROM items WHERE id = 2",
        "SET session_replication_role = replica; UPDATE items SET v = 'as a replica'; RESET session_replication_role",
    ];
    if session.sql("SHOW server_version_num").await.as_str() >= "150000" {
        steps.push(
            "MERGE INTO items USING (VALUES (3), (4), (5)) s (id) ON items.id = s.id WHEN MATCHED AND s.id = 3 THEN DELETE \
             WHEN MATCHED THEN UPDATE SET v = 'merged' WHEN NOT MATCHED THEN INSERT VALUES (s.id, 'merged')",
        );
    }
    for step in steps {
        session.sql(step).await;
        pipeline.assert_items_arrive().await;
        pipeline.assert_equal("parts", "id, item").await;
    }
    assert_eq!(pipeline.clickhouse("SELECT * FROM {db}.parts").await, "1\t10");
    assert_eq!(
        pipeline.clickhouse("SELECT v FROM {db}.items__rows FINAL WHERE _deleted AND id = 2").await,
        "\\N"
    );
}

#[tokio::test]
async fn a_partitioned_table_is_captured_through_its_parent_and_directly() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
             CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10);
             CREATE TABLE high (v text, id int NOT NULL); ALTER TABLE items ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
             INSERT INTO items VALUES (1, 'loaded'), (11, 'loaded')",
        )
        .await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'").await;
    let _stage = pipeline.run();
    for step in [
        "INSERT INTO items VALUES (2, 'parent'); INSERT INTO high VALUES ('direct', 12)",
        "UPDATE items SET id = 13 WHERE id = 2; DELETE FROM low WHERE id = 1",
        "CREATE TABLE later PARTITION OF items FOR VALUES FROM (20) TO (30); INSERT INTO later VALUES (21, 'new partition')",
        "SET session_replication_role = replica; UPDATE later SET v = 'as a replica'",
        "CREATE TABLE full_already (LIKE items); INSERT INTO full_already VALUES (31, 'attached');
         ALTER TABLE items ATTACH PARTITION full_already FOR VALUES FROM (30) TO (40)",
        "ALTER TABLE items RENAME id TO number; UPDATE high SET v = 'renamed key'; ALTER TABLE items RENAME number TO id",
    ] {
        pipeline.sql(step).await;
        pipeline.assert_items_arrive().await;
    }
}

#[tokio::test]
async fn a_change_that_fires_no_trigger_is_noticed_and_wait_does_not_return_over_it() {
    let pipeline = Pipeline::new().await;
    let changes = [
        ("truncated", "TRUNCATE truncated_0", "truncated or rewritten"),
        ("reshaped", "ALTER TYPE pair ADD ATTRIBUTE c int", "fields of the type"),
        ("detached", "ALTER TABLE detached DETACH PARTITION detached_0", "detached or dropped"),
        ("rewritten", "ALTER TABLE rewritten ALTER v TYPE text USING upper(v)", "truncated or rewritten"),
        (
            "muted",
            "ALTER TABLE muted DISABLE TRIGGER USER; DELETE FROM muted; ALTER TABLE muted ENABLE TRIGGER USER",
            "was altered",
        ),
    ];
    pipeline.sql("CREATE TYPE pair AS (a int, b int)").await;
    let mut file = String::new();
    for (table, ..) in changes {
        let create = "CREATE TABLE T (id int PRIMARY KEY, v text) PARTITION BY LIST (id); CREATE TABLE T_0 PARTITION OF T DEFAULT";
        pipeline
            .sql(&format!(
                "{}; INSERT INTO {table} VALUES (1, 'a')",
                create.replace(" T ", &format!(" {table} ")).replace("T_0", &format!("{table}_0"))
            ))
            .await;
        file += &format!("[[stream]]\nname = '{table}'\ntable = '{table}'\n");
    }
    pipeline.sql("ALTER TABLE reshaped ADD p pair").await;
    pipeline.init(&file).await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    for (table, change, reason) in changes {
        pipeline.sql(change).await;
        // At once, before the producer can have seen it.
        pipeline.refused(&["wait", "--timeout", "0s"]).await;
        assert_mentions(&pipeline.problem(&format!("{table} needs a resync")).await, &["reconcile"]);
        let recorded = format!("SELECT reason FROM {{schema}}.resyncs WHERE stream = '{table}'");
        eventually("the producer has recorded why", async || pipeline.sql(&recorded).await.contains(reason))
            .await;
    }
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "1s"]).await, &["muted", "tidemark init"]);
    pipeline.ok(&["init"]).await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "1s"]).await, &["needs a resync"]);
}

#[tokio::test]
async fn changes_to_a_key_column_never_fail_the_applications_writes() {
    let pipeline = Pipeline::with_items().await;
    let _stage = pipeline.run();
    // One session throughout, so that the trigger's cached plans are put to the test too.
    let application = pipeline.session().await;
    application.sql("INSERT INTO items VALUES (1, 'a'); ALTER TABLE items RENAME id TO number").await;
    application.sql("INSERT INTO items VALUES (2, 'b'); UPDATE items SET number = 3 WHERE number = 1").await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT id, v FROM {db}.items ORDER BY id").await, "2\tb\n3\ta");
    assert_mentions(&pipeline.problem("renamed").await, &["\"id\"", "\"number\"", "tidemark init"]);
    pipeline.ok(&["init"]).await;
    application.sql("INSERT INTO items VALUES (4, 'c')").await;
    pipeline.wait().await;
    pipeline.assert_equal("items", "number, v").await;

    application
        .sql("ALTER TABLE items ALTER number TYPE bigint; INSERT INTO items VALUES (5000000000, 'wide')")
        .await;
    application
        .sql("ALTER TABLE items DROP number; INSERT INTO items VALUES ('keyless'); DELETE FROM items")
        .await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["\"number\"", "is gone", "--rebuild items"]);
}

#[tokio::test]
async fn a_writers_settings_cannot_change_a_key() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (day date, at timestamptz, span interval, bytes bytea, ratio float8, v text, PRIMARY KEY (day, at, span, bytes, ratio))").await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'").await;
    pipeline.sql(&format!("ALTER DATABASE {} SET DateStyle = 'German'", pipeline.name)).await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    pipeline
        .sql(
            "CREATE SCHEMA own; CREATE FUNCTION own.concat(date) RETURNS text LANGUAGE sql AS 'SELECT ''shadowed''';
             SET search_path = own, public, pg_catalog; SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Kolkata';
             SET IntervalStyle = sql_standard; SET bytea_output = escape; SET extra_float_digits = -10;
             INSERT INTO items VALUES ('2024-02-03', '2024-02-03 10:00+00', make_interval(days => -1, hours => -2), '\\x00ff', 0.1234567891234, 'a')",
        )
        .await;
    pipeline.wait().await;
    let copied =
        pipeline.clickhouse("SELECT day, at, span, hex(bytes), ratio, v FROM {db}.items__exact").await;
    assert_eq!(copied, "2024-02-03\t2024-02-03 10:00:00.000000\t-1 days -02:00:00\t00FF\t0.1234567891234\ta");
}

#[tokio::test]
async fn an_excluded_column_reaches_no_server_and_no_report() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, card text, v text); INSERT INTO items VALUES (1, 'SECRET', 'loaded')").await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'\nexclude = ['card']").await;
    let stage = pipeline.run();
    pipeline.sql("INSERT INTO items VALUES (2, 'SECRET', 'streamed')").await;
    pipeline.assert_items_arrive().await;
    let records = ["items", "_schemas", "_progress"].map(|topic| pipeline.topic(topic).records()).concat();
    let mut seen: String =
        records.iter().map(|record| String::from_utf8_lossy(record.value.as_ref().unwrap())).collect();
    seen += &pipeline.clickhouse("SELECT * FROM {db}.items__rows FORMAT JSONEachRow").await;
    seen += &(pipeline.ok(&["status", "--json"]).await + &stage.stop().await);
    assert!(seen.contains("streamed") && !seen.contains("SECRET") && !seen.contains("\"card\""), "{seen}");
}
