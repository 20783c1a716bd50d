//! What differs between ClickHouse's versions. `./dev matrix` runs these on each.

use serde_json::Value as Json;
use tidemark_tests::{Pipeline, assert_mentions};

const ITEMS: &str = "[[stream]]\nname = 'items'\ntable = 'items'\n";

#[tokio::test]
async fn a_time_of_day_is_exact_in_a_key_a_pin_a_search_and_a_new_column() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (owner int, opens time, v text, PRIMARY KEY (owner, opens));
             INSERT INTO items VALUES (1, '00:00:00.000001', 'apple'), (1, '24:00', 'apple')",
        )
        .await;
    let search = "pin_retention = '1h'\n[stream.search]\nscope = ['owner']\ntext = ['v']";
    pipeline.init(&format!("{ITEMS}{search}")).await;
    let _stage = pipeline.run();
    let pin = pipeline.wait().await;
    pipeline
        .sql("ALTER TABLE items ADD breaks time[]; UPDATE items SET breaks = '{12:30}' WHERE opens < '01:00'")
        .await;
    pipeline.wait().await;

    let (first, last, noon) = match pipeline.clickhouse_version().await.has_time {
        true => ("00:00:00.000001", "24:00:00.000000", "12:30:00.000000"),
        false => ("1970-01-01 00:00:00.000001", "1970-01-02 00:00:00.000000", "1970-01-01 12:30:00.000000"),
    };
    assert_eq!(
        pipeline.clickhouse("SELECT opens, toString(breaks[1]) FROM {db}.items ORDER BY opens").await,
        format!("{first}\t{noon}\n{last}\t\\N")
    );
    let pinned = format!("SELECT opens FROM {{db}}.items_at(watermark = {pin}) ORDER BY opens");
    assert_eq!(pipeline.clickhouse(&pinned).await, format!("{first}\n{last}"));
    let search = "search items --scope owner=1 --text apple --filter opens=24:00:00 --json";
    let found: Json =
        serde_json::from_str(&pipeline.ok(&search.split(' ').collect::<Vec<_>>()).await).unwrap();
    let hits: Vec<_> = found["hits"].as_array().unwrap().iter().map(|hit| &hit["key"]["opens"]).collect();
    assert_eq!(hits, ["24:00:00.000000"]);
    pipeline.ok(&["reconcile", "--once"]).await;
    pipeline.ok(&["check"]).await;
}

#[tokio::test]
async fn a_table_that_an_older_server_made_keeps_its_type_for_times() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, opens time)").await;
    pipeline.init(ITEMS).await;
    pipeline.clickhouse("ALTER TABLE {db}.items__rows DROP COLUMN opens").await;
    pipeline
        .clickhouse("ALTER TABLE {db}.items__rows ADD COLUMN opens Nullable(DateTime64(6, 'UTC')) AFTER id")
        .await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("ALTER TABLE items ADD closes time; INSERT INTO items VALUES (1, '09:00', '17:00')").await;
    pipeline.wait().await;
    assert_eq!(
        pipeline.clickhouse("SELECT opens, closes FROM {db}.items").await,
        "1970-01-01 09:00:00.000000\t1970-01-01 17:00:00.000000"
    );
    pipeline.ok(&["reconcile", "--once"]).await;
}

#[tokio::test]
async fn a_date_is_never_shown_as_another_unless_its_column_is_clamped() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, v text, born date, ends timestamptz, days date[]);
             INSERT INTO items VALUES (1, 'in range', '1900-01-01', '2299-12-31 23:59:59.999999+00', '{NULL,2299-12-31}'),
                (2, 'early', '1850-05-05', NULL, NULL), (3, 'late', NULL, '9999-12-31 00:00+00', NULL),
                (4, 'listed', NULL, NULL, '{2020-01-01,NULL,2300-01-01}')",
        )
        .await;
    pipeline.configure(ITEMS);
    let checked = pipeline.ok(&["check"]).await;
    pipeline.ok(&["init"]).await;
    let _stage = pipeline.run();
    let shown = async || pipeline.clickhouse("SELECT id, born, ends, days FROM {db}.items ORDER BY id").await;
    let in_range = "1\t1900-01-01\t2299-12-31 23:59:59.999999\t[NULL,'2299-12-31']";
    let is_narrow = !pipeline.clickhouse_version().await.has_all_years;
    if is_narrow {
        assert_mentions(
            &checked,
            &["warn ", "1900 to 2299", "items.born, items.ends, items.days", "clamp_dates"],
        );
        assert_mentions(&pipeline.refused(&["wait", "--timeout", "2m"]).await, &["is parked"]);
        assert_mentions(
            &pipeline.ok(&["parked", "list"]).await,
            &["clamp_dates = [\"born\"]", "clamp_dates = [\"ends\"]", "clamp_dates = [\"days\"]"],
        );
        assert_eq!(shown().await, in_range);
    } else {
        assert!(!checked.contains("clamp_dates"), "{checked}");
        pipeline.wait().await;
        assert_mentions(&shown().await, &[in_range, "1850-05-05", "9999-12-31", "2300-01-01"]);
    }

    pipeline.configure(&format!("{ITEMS}clamp_dates = ['v']"));
    assert_mentions(&pipeline.refused(&["init"]).await, &["`clamp_dates`", "not a date", "born, ends, days"]);
    pipeline.init(&format!("{ITEMS}clamp_dates = ['born', 'ends', 'days']")).await;
    if is_narrow {
        pipeline.ok(&["parked", "retry", "--all"]).await;
    }
    pipeline.wait().await;
    let clamped = "2\t1900-01-01\t\\N\t[]\n3\t\\N\t2299-12-31 23:59:59.999999\t[]\n4\t\\N\t\\N\t['2020-01-01',NULL,'2299-12-31']";
    assert_eq!(shown().await, format!("{in_range}\n{clamped}"));
    assert!(!pipeline.ok(&["check"]).await.contains("clamp_dates"));
    pipeline.ok(&["reconcile", "--once"]).await;

    // Such rows are now stored and not accepted, as an earlier release would have left them.
    pipeline.init(ITEMS).await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "0s"]).await, &["resync", "`clamp_dates`"]);
    let pass = pipeline.tidemark(&["reconcile", "--once", "--repair"]).await;
    assert_eq!(shown().await == in_range, is_narrow, "{}", pass.text());
}

#[tokio::test]
async fn a_failed_init_leaves_no_capture_that_was_not_there_before() {
    let pipeline = Pipeline::with_items().await;
    pipeline.sql("CREATE TABLE first (id int PRIMARY KEY); CREATE TABLE second (id int PRIMARY KEY)").await;
    let more = "[[stream]]\nname = 'first'\ntable = 'first'\n[[stream]]\nname = 'second'\ntable = 'second'";
    pipeline.configure(&format!("{ITEMS}{more}"));
    let captured = "SELECT string_agg(DISTINCT tgrelid::regclass::text, ' ') FROM pg_trigger WHERE tgname LIKE 'tidemark%'";

    // ClickHouse fails last of all, and a lock in the middle.
    pipeline.clickhouse("CREATE TABLE {db}.second__rows (other Int8) ENGINE = Memory").await;
    assert_mentions(&pipeline.refused(&["init"]).await, &["ClickHouse at", "stream first: taken back"]);
    assert_eq!(pipeline.sql(captured).await, "items");
    assert_eq!(pipeline.clickhouse("EXISTS {db}.first__rows").await, "0");
    pipeline.clickhouse("DROP TABLE {db}.second__rows").await;
    let writer = pipeline.session().await;
    writer.sql("BEGIN; INSERT INTO second VALUES (1)").await;
    assert_mentions(&pipeline.refused(&["init", "--timeout", "0s"]).await, &["is locked by"]);
    assert_eq!(pipeline.sql(captured).await, "items");

    writer.sql("COMMIT").await;
    pipeline.ok(&["init"]).await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT id FROM {db}.second__rows").await, "1");
}

#[tokio::test]
async fn a_database_of_another_engine_is_refused_before_anything_is_installed() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY)").await;
    pipeline.clickhouse("CREATE DATABASE {db} ENGINE = Memory").await;
    pipeline.configure(ITEMS);
    for command in ["check", "init"] {
        assert_mentions(&pipeline.refused(&[command]).await, &["has the Memory engine", "needs Atomic"]);
    }
    assert_eq!(pipeline.sql("SELECT to_regnamespace('{schema}')").await, "\\N");
    assert_eq!(pipeline.topic("items").partitions(), 0);
}
