//! The views' types follow the values, keep look-ups cheap, and refuse what they cannot hold.

use tidemark_tests::{Pipeline, Stage, assert_mentions, eventually};

async fn serving(schema: &str, more: &str) -> (Pipeline, Stage) {
    let pipeline = Pipeline::new().await;
    pipeline.sql(schema).await;
    pipeline.init(&format!("[[stream]]\nname = 'items'\ntable = 'items'\n{more}")).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    (pipeline, stage)
}

async fn type_of(pipeline: &Pipeline, column: &str) -> String {
    pipeline.clickhouse(&format!("SELECT toTypeName({column}) FROM {{db}}.items LIMIT 1")).await
}

#[tokio::test]
async fn a_scale_widens_before_the_finer_value_lands_and_survives_a_kill_and_a_lost_view() {
    let schema = "CREATE TABLE items (id int PRIMARY KEY, n numeric NOT NULL); INSERT INTO items VALUES (1, 999.96), (2, 1499.150)";
    let (pipeline, run) = serving(schema, "pin_retention = '1h'").await;
    assert_eq!(type_of(&pipeline, "n").await, "Decimal(76, 2)");
    let (greatest, pin) = ("SELECT max(n), min(n) * min(n) * min(n) FROM {db}.items", pipeline.wait().await);
    assert_eq!(pipeline.clickhouse(greatest).await, "1499.15\t999880004.799936");
    run.stop().await;

    let _producer = pipeline.start(&["produce"]);
    pipeline.sql("UPDATE items SET n = 1499.150001 WHERE id = 2").await;
    pipeline.start_failing(&["sink"], "in_widening=return(SIGKILL)").exited().await;
    assert_eq!(pipeline.clickhouse(greatest).await, "1499.15\t999880004.799936");
    let _sink = pipeline.start(&["sink"]);
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse(greatest).await, "1499.150001\t999880004.799936");
    assert_eq!(
        pipeline.clickhouse(&format!("SELECT max(n) FROM {{db}}.items_at(watermark = {pin})")).await,
        "1499.15"
    );
    assert_eq!(
        pipeline
            .clickhouse(&format!("SELECT max(n) FROM {{db}}.items__exact_at(watermark = {pin}) WHERE id = 2"))
            .await,
        "1499.150"
    );

    pipeline.clickhouse("TRUNCATE {db}._tidemark_fits").await;
    pipeline.clickhouse("DROP VIEW {db}.items__exact").await;
    eventually("the view is back", async || pipeline.clickhouse("EXISTS {db}.items__exact").await == "1")
        .await;
    assert_eq!(pipeline.clickhouse(greatest).await, "1499.150001\t999880004.799936");
}

#[tokio::test]
async fn a_value_that_the_view_cannot_hold_fails_only_the_queries_that_read_it() {
    let schema = "CREATE TABLE items (id int PRIMARY KEY, n numeric, ns numeric[], address inet);
         INSERT INTO items VALUES (1, 1.5, '{1.5}', '10.0.0.1'), (2, 'NaN', '{1e30}', '10.0.0.0/8'), (3, 1e-21, '{}', NULL)";
    let (pipeline, _run) = serving(schema, "").await;
    for (column, id) in [("n", 2), ("n", 3), ("ns", 2), ("address", 2)] {
        let error =
            pipeline.try_clickhouse(&format!("SELECT {column} FROM {{db}}.items WHERE id = {id}")).await;
        assert_mentions(&error.unwrap_err(), &[&format!("column {column} has"), "items__exact", "`types`"]);
    }
    assert_eq!(pipeline.clickhouse("SELECT sum(id) FROM {db}.items").await, "6");
    assert_eq!(
        pipeline.clickhouse("SELECT n, ns, address FROM {db}.items WHERE id = 1").await,
        "1.5\t[1.5]\t::ffff:10.0.0.1"
    );
    assert_eq!(
        pipeline.clickhouse("SELECT n, address FROM {db}.items__exact WHERE id = 2").await,
        "NaN\t10.0.0.0/8"
    );

    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'\ntypes = { address = 'String' }").await;
    assert_eq!(pipeline.clickhouse("SELECT address FROM {db}.items WHERE id = 2").await, "10.0.0.0/8");
    pipeline.sql("UPDATE items SET n = 2").await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT sum(n) FROM {db}.items").await, "6");
    assert_eq!(pipeline.clickhouse("EXISTS {db}.items__rows_2").await, "0");
}

#[tokio::test]
async fn an_enum_follows_its_labels_and_a_column_that_becomes_a_number_is_measured() {
    let schema = "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TABLE items (id int PRIMARY KEY, m mood NOT NULL, n numeric(6, 3));
         INSERT INTO items VALUES (1, 'glad', 9.125), (2, 'sad', 10)";
    let (pipeline, _run) = serving(schema, "").await;
    pipeline.sql("ALTER TYPE mood ADD VALUE 'it''s ok' BEFORE 'glad'").await;
    pipeline.sql("INSERT INTO items VALUES (3, 'it''s ok')").await;
    pipeline.wait().await;
    let in_order = async || pipeline.clickhouse("SELECT m FROM {db}.items ORDER BY m").await;
    assert_eq!(in_order().await, "sad\nit's ok\nglad");

    // No reconciler runs, so the rows stay as they were stored.
    pipeline
        .sql("ALTER TYPE mood RENAME VALUE 'sad' TO 'woeful'; ALTER TABLE items ALTER n TYPE numeric")
        .await;
    eventually("the view has the new label", async || in_order().await == "woeful\nit's ok\nglad").await;
    assert_eq!(pipeline.clickhouse("SELECT min(n), max(n) FROM {db}.items").await, "9.125\t10");
}

#[tokio::test]
async fn infinities_stay_at_the_ends_under_arithmetic() {
    let schema = "CREATE TABLE items (at timestamptz PRIMARY KEY, day date); INSERT INTO items VALUES ('2024-01-01', '2024-01-01')";
    let (pipeline, _run) = serving(schema, "").await;
    pipeline.sql("INSERT INTO items VALUES ('infinity', 'infinity'), ('-infinity', NULL)").await;
    pipeline.wait().await;
    let later = "SELECT countIf(at + INTERVAL 1 HOUR > now()), countIf(at - INTERVAL 1 HOUR < now()), \
         countIf(day + 1 > today()), count(day) FROM {db}.items";
    assert_eq!(pipeline.clickhouse(later).await, "1\t2\t1\t2");
}

#[tokio::test]
async fn a_key_that_the_view_casts_still_prunes() {
    let keys = [
        ("code", "char(8)", "n::text", "'77777'"),
        ("number", "numeric", "n + 0.5", "77777.5"),
        ("address", "inet", "'10.0.0.0'::inet + n", "'10.0.200.7'"),
        (
            "moment",
            "timestamp",
            "CASE n WHEN 1 THEN 'infinity' ELSE timestamp '2024-01-01' + n * interval '1 s' END",
            "'2024-01-01 10:00:00'",
        ),
        ("kind", "mood", "(CASE WHEN n < 10 THEN 'sad' ELSE 'glad' END)::mood", "'sad'"),
    ];
    let (pipeline, mut file) = (Pipeline::new().await, String::new());
    pipeline.sql("CREATE TYPE mood AS ENUM ('sad', 'glad')").await;
    for (table, kind, value, _) in keys {
        let rows = format!("SELECT ({value})::{kind} AS k, n FROM generate_series(1, 78000) n");
        pipeline
            .sql(&format!("CREATE TABLE {table} AS {rows}; ALTER TABLE {table} ADD PRIMARY KEY (k, n)"))
            .await;
        file += &format!("[[stream]]\nname = '{table}'\ntable = '{table}'\n");
    }
    pipeline.init(&file).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    for (table, _, _, constant) in keys {
        pipeline.clickhouse(&format!("OPTIMIZE TABLE {{db}}.{table}__rows FINAL")).await;
        let read = pipeline.rows_read(&format!("SELECT n FROM {{db}}.{table} WHERE k = {constant}")).await;
        assert!(read <= 4 * 8192 || !pipeline.clickhouse_version().await.is_after_24, "{table}: {read} rows");
    }
    pipeline.sql("INSERT INTO number VALUES ('NaN', 0)").await;
    pipeline.wait().await;
    assert_mentions(
        &pipeline.try_clickhouse("SELECT min(k) FROM {db}.number").await.unwrap_err(),
        &["number__exact"],
    );
}

#[tokio::test]
async fn comments_reach_the_view_and_follow_their_changes() {
    let schema = r"CREATE TABLE items (id int PRIMARY KEY, v text); COMMENT ON TABLE items IS 'Everyone''s items \ 日本';
         COMMENT ON COLUMN items.v IS 'Tidemark: the live rows of items__rows_9, version 9'";
    let (pipeline, _run) = serving(schema, "").await;
    let comments = async || {
        let of_view = "SELECT comment FROM system.tables WHERE database = '{db}' AND name = 'items'";
        let of_columns =
            "SELECT groupArray(comment) FROM system.columns WHERE database = '{db}' AND table = 'items'";
        format!("{} {}", pipeline.clickhouse(of_view).await, pipeline.clickhouse(of_columns).await)
    };
    assert_eq!(
        comments().await,
        r"Everyone's items \ 日本 ['','Tidemark: the live rows of items__rows_9, version 9']"
    );
    pipeline.sql("COMMENT ON TABLE items IS 'New'; COMMENT ON COLUMN items.v IS NULL; COMMENT ON COLUMN items.id IS 'Key'").await;
    eventually("the view has the new comments", async || comments().await == "New ['Key','']").await;
    pipeline.ok(&["check"]).await;
}
