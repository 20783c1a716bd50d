//! A `soft_delete` or an `expiry` that could be misread hides no live row.

use tidemark_tests::{Pipeline, assert_mentions};

const ITEMS: &str = "[[stream]]\nname = 'items'\ntable = 'items'\n";

async fn ids(pipeline: &Pipeline, stream: &str) -> String {
    pipeline.clickhouse(&format!("SELECT id FROM {{db}}.{stream} ORDER BY id")).await.replace('\n', " ")
}

#[tokio::test]
async fn a_marker_that_could_be_read_two_ways_waits_for_the_file_to_say_which() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TYPE state AS ENUM ('active', 'banned', 'gone');
             CREATE TABLE items (id int PRIMARY KEY, flag char(2), state state, amount numeric, at timestamptz);
             INSERT INTO items VALUES (1, 'N', 'banned', 0.0, 'epoch'), (2, 'Y', 'gone', 1, now()), (3, NULL, NULL, NULL, NULL)",
        )
        .await;
    for (marker, expected) in [
        ("'flag'", "which of its values"),
        ("'state'", "which of its values"),
        ("'state'\ndeleted_values = ['goen']", "no label \"goen\""),
    ] {
        pipeline.configure(&format!("{ITEMS}soft_delete = {marker}"));
        assert_mentions(&pipeline.refused(&["init"]).await, &[expected, "`deleted_values`", "`live_values`"]);
    }
    let file = |sentinels: &str| {
        let markers = [
            ("flag", "live_values = ['N']"),
            ("state", "deleted_values = ['gone']"),
            ("amount", ""),
            ("at", sentinels),
        ];
        markers
            .map(|(name, how)| {
                format!("[[stream]]\nname = '{name}'\ntable = 'items'\nsoft_delete = '{name}'\n{how}\n")
            })
            .concat()
    };
    pipeline.init(&file("")).await;
    let _stage = pipeline.run();
    assert_mentions(&pipeline.problem("is parked").await, &["[\"1\"]", "`live_values`"]);
    pipeline.init(&file("live_values = ['1970-01-01']")).await;
    pipeline.tidemark(&["reconcile", "--once", "--repair"]).await;
    pipeline.wait().await;
    for stream in ["flag", "state", "amount", "at"] {
        assert_eq!(ids(&pipeline, stream).await, "1 3", "by {stream}");
    }

    // As format 1 stored such a stream.
    pipeline
        .sql("UPDATE {schema}.streams SET binding = binding #- '{spec,live_values}' WHERE name = 'flag'")
        .await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["stream flag", "`live_values = []`"]);
}

#[tokio::test]
async fn an_expiry_without_a_zone_needs_one_and_a_changed_rule_meets_the_brake() {
    let pipeline = Pipeline::new().await;
    pipeline.sql(&format!("ALTER DATABASE {} SET TimeZone = 'America/Phoenix'", pipeline.name)).await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, until timestamp, created timestamptz DEFAULT now(), active bool DEFAULT true);
             INSERT INTO items SELECT n, now() + interval '1 hour' FROM generate_series(1, 30) n;
             INSERT INTO items VALUES (31, now() - interval '1 hour')",
        )
        .await;
    pipeline.configure(&format!("{ITEMS}expiry = 'until'"));
    assert_mentions(&pipeline.refused(&["init"]).await, &["expiry_zone = \"America/Phoenix\""]);
    let zoned = format!("{ITEMS}expiry = 'until'\nexpiry_zone = 'America/Phoenix'\n");
    pipeline.configure(&zoned.replace("Phoenix", "phoenix"));
    assert_mentions(&pipeline.refused(&["init"]).await, &["not the name"]);
    pipeline.init(&zoned).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    let live = async || pipeline.clickhouse("SELECT count() FROM {db}.items").await;
    assert_eq!(live().await, "30");
    pipeline.ok(&["reconcile", "--once"]).await;

    stage.stop().await;
    // The new column's load would make the tombstones.
    pipeline.sql("ALTER TABLE items ADD shown bool DEFAULT true").await;
    pipeline.configure(&format!("{zoned}soft_delete = 'shown'"));
    assert_mentions(&pipeline.refused(&["init"]).await, &["30 of the 30", "init --allow-deletes"]);
    pipeline.configure(&zoned);
    let _stage = pipeline.run();
    pipeline.wait().await;
    pipeline.init(&format!("{zoned}soft_delete = 'active'")).await;
    assert_mentions(&pipeline.refused(&["reconcile", "--once", "--repair"]).await, &["--allow-deletes"]);
    pipeline.init(&zoned).await;
    pipeline.configure(&format!("{ITEMS}expiry = 'created'"));
    assert_mentions(&pipeline.refused(&["init"]).await, &["30 of the 30", "init --allow-deletes"]);
    assert_eq!(live().await, "30");
    pipeline.ok(&["init", "--allow-deletes"]).await;
    assert_eq!(live().await, "0");
}
