//! Topics and a ClickHouse database under a company's own names, and what events say of themselves.

use tidemark_tests::{Pipeline, assert_mentions, read_as_documented};

use crate::support::*;

#[tokio::test]
async fn topics_and_the_database_go_where_the_file_says_and_nowhere_else() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text); CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other VALUES (1)").await;
    insert_items(&pipeline, 1, 20).await;
    let file = |topic: &str, database: &str| {
        format!(
            "{EVERY_TABLE}[[stream]]\ntable = 'items'\ntopic = '{{name}}.{topic}'\npin_retention = '1h'\n\
             [kafka]\ntopic_template = '{{pipeline}}.prod.{{stream}}.v1'\n[clickhouse]\ndatabase = '{{name}}_{database}'"
        )
    };
    pipeline.init(&file("sales", "cdc")).await;
    let _run = pipeline.start(&["run"]);
    let pin = pipeline.wait().await;
    let count =
        async |view: &str| pipeline.clickhouse(&format!("SELECT count() FROM {{db}}_cdc.{view}")).await;
    assert_eq!([count(&format!("items_at(watermark = {pin})")).await, count("other").await], ["20", "1"]);
    assert_eq!(["sales", "prod.other.v1"].map(|topic| pipeline.topic(topic).records().len()), [20, 1]);
    assert!(!pipeline.topic("prod._progress.v1").records().is_empty());
    assert_eq!(pipeline.clickhouse("EXISTS DATABASE {db}").await, "0");
    for command in
        [&["check"][..], &["replay", "other", "--from", "earliest"], &["reclaim"], &["reconcile", "--once"]]
    {
        pipeline.ok(command).await;
    }

    pipeline.configure(&file("sales", "moved"));
    assert_mentions(&pipeline.refused(&["init"]).await, &["`clickhouse.database`", "_cdc"]);
    pipeline.start(&["sink"]).logs("this sink's file says otherwise").await;
    pipeline.configure(&file("prod.other.v1", "cdc"));
    assert_mentions(&pipeline.refused(&["init"]).await, &["would both get topic"]);
    pipeline.init(&file("sales.v2", "cdc")).await;
    insert_items(&pipeline, 21, 21).await;
    pipeline.wait().await;
    assert_eq!(
        (count("items").await, pipeline.status().await["last_incident"].is_null()),
        ("21".to_owned(), true)
    );
    pipeline.configure(&format!(
        "[[stream]]\ntable = 'other'\nname = 'twin'\ntopic = '{{name}}.sales'\n{}",
        file("sales.v2", "cdc")
    ));
    assert_mentions(&pipeline.refused(&["init"]).await, &["records that are not this stream's"]);
    pipeline.ok(&["uninstall", "--drop-data"]).await;
    assert_eq!(
        ["sales", "sales.v2", "prod._schemas.v1"].map(|topic| pipeline.topic(topic).partitions()),
        [0; 3]
    );
}

#[tokio::test]
async fn an_event_says_when_it_was_queued_and_where_it_comes_from() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql("CREATE TABLE items (id int PRIMARY KEY, v text); INSERT INTO items VALUES (1, 'loaded')")
        .await;
    pipeline.init(&format!("{ITEMS}{ONE_PARTITION}")).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("BEGIN; UPDATE items SET v = 'changed'; UPDATE {schema}.outbox SET queued_at = '2020-02-03 04:05:06Z'; COMMIT").await;
    pipeline.wait().await;
    unseen(&pipeline, "UPDATE items SET v = 'repaired'").await;
    reconcile(&pipeline, &["--repair"]).await;
    let [load, change, repair] = &read_as_documented(&pipeline, "items").await[..] else {
        panic!("there are three events")
    };
    assert_mentions(load, &["'loaded'", "'_origin': 'load'", "'_queued_at': datetime"]);
    assert_mentions(
        change,
        &["'changed'", "'_origin': 'change'", "'_queued_at': datetime.datetime(2020, 2, 3, 4, 5, 6"],
    );
    assert_mentions(repair, &["'repaired'", "'_origin': 'repair'"]);
}
