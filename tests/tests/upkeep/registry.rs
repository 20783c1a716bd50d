//! Schema changes against a real registry with compatibility checks on, and a registry that fails.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, Registry, Stage, assert_mentions};

use crate::support::*;

/// With no reconciler, so that nothing covers for an event that was read wrongly.
async fn registered(registry: &Registry, columns: &str) -> (Pipeline, Stage) {
    let mut pipeline = Pipeline::new().await;
    registry.attach(&mut pipeline);
    pipeline.sql(&format!("CREATE TABLE items (id int PRIMARY KEY, v text, {columns})")).await;
    insert_items(&pipeline, 1, 3).await;
    pipeline.init(ITEMS).await;
    let run = pipeline.run();
    pipeline.wait().await;
    (pipeline, run)
}

/// Updates rows after a change, and compares the copy once a pass has found nothing to repair.
async fn assert_follows(pipeline: &Pipeline, write: &str) {
    pipeline.sql(&format!("UPDATE items SET {write}")).await;
    pipeline.served().await;
    assert_eq!(found(&reconcile(pipeline, &["--repair"]).await["streams"][0]), json!({}), "after {write}");
    pipeline.wait().await;
}

async fn assert_replays(pipeline: &Pipeline) {
    let everything = "SELECT * FROM {db}.items ORDER BY id";
    let before = pipeline.clickhouse(everything).await;
    pipeline.clickhouse("DROP DATABASE {db} SYNC").await;
    let _sink = pipeline.start(&["sink"]);
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse(everything).await, before);
}

fn field_names(schema: &Json) -> Vec<&str> {
    schema["fields"].as_array().unwrap().iter().map(|field| field["name"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn migrations_pass_the_checks_under_one_name_and_a_refusal_only_delays() {
    let registry = Registry::start().await;
    let columns =
        "old text, n smallint NOT NULL DEFAULT 7, price numeric(6, 2) DEFAULT 1.25, at timestamp, r real";
    let (pipeline, run) = registered(&registry, columns).await;
    let versions = async || registry.versions(&pipeline, "items").await;
    let mut expected = 1;
    for (level, change, write) in [
        ("FULL_TRANSITIVE", "ADD colour text", "colour = 'blue'"),
        ("FULL_TRANSITIVE", "DROP old, ALTER n DROP NOT NULL", "n = NULL WHERE id = 1"),
        (
            "FULL_TRANSITIVE",
            "ALTER n TYPE int, ALTER price TYPE numeric(12, 4), ALTER at TYPE timestamptz",
            "n = 100000, price = 0.0001, at = now() WHERE id = 1",
        ),
        ("BACKWARD", "ALTER n TYPE bigint, ALTER r TYPE float8, ALTER price TYPE text", "n = 1e15, r = 0.1"),
    ] {
        registry.set_level(level).await;
        pipeline.sql(&format!("ALTER TABLE items {change}")).await;
        assert_follows(&pipeline, write).await;
        expected += 1;
        assert_eq!(versions().await.len(), expected, "after {change}");
    }

    registry.set_level("FULL").await;
    pipeline.sql("ALTER TABLE items RENAME colour TO color").await;
    pipeline.ok(&["init"]).await;
    assert_follows(&pipeline, "color = 'green'").await;
    pipeline.ok(&["init", "--rebuild", "items"]).await;
    pipeline.assert_items_arrive().await;
    let [.., renamed, rebuilt] = &versions().await[..] else { panic!("versions are missing") };
    assert_eq!(
        field_names(renamed),
        [
            "id",
            "v",
            "n",
            "price",
            "at",
            "r",
            "colour",
            "_seq",
            "_deleted",
            "_parked",
            "_queued_at",
            "_origin"
        ]
    );
    assert_eq!((&renamed["fields"][6]["doc"], field_names(rebuilt)[6]), (&json!("color"), "color"));

    // A serving setting reaches the sink, and the registry never hears of it.
    pipeline.init(&format!("{ITEMS}pin_retention = '1h'")).await;
    pipeline.sql("UPDATE items SET v = 'pinned'").await;
    let pinned = format!("SELECT count() FROM {{db}}.items_at(watermark = {})", pipeline.wait().await);
    assert_eq!((&*pipeline.clickhouse(&pinned).await, versions().await.len()), ("3", expected + 2));

    registry.set_level("BACKWARD").await;
    pipeline.sql("CREATE TABLE other (id int PRIMARY KEY)").await;
    pipeline.init(&format!("{ITEMS}pin_retention = '1h'\n{}", streams(&["other"]))).await;
    pipeline.wait().await;
    pipeline.sql("ALTER TABLE items ALTER n TYPE numeric(30, 2); UPDATE items SET n = 0.5").await;
    let (subject, suspension) =
        (format!("{}.items-value", pipeline.name), pipeline.suspended("items", "unregistered").await);
    assert_mentions(
        &suspension["problem"].to_string(),
        &["schema registry", "409", &subject, "level to NONE"],
    );
    pipeline.sql("INSERT INTO other VALUES (1)").await;
    let watermark = pipeline.wait_for("other").await;
    let held =
        format!("SELECT whole, watermark < {watermark} FROM {{db}}._tidemark_served WHERE stream = 'items'");
    assert_eq!(pipeline.clickhouse(&held).await, "0\t1");
    registry.set_level("NONE").await;
    assert_follows(&pipeline, "n = 1.5").await;
    registry.set_level("BACKWARD").await;
    pipeline.sql("ALTER TABLE items ADD later int").await;
    assert_follows(&pipeline, "later = 1").await;
    pipeline.ok(&["check"]).await;
    pipeline.topic("items").assert_ordered();

    let full_name = |schema: &Json| format!("{}.{}", schema["namespace"], schema["name"]).replace('"', "");
    let names: BTreeSet<_> = versions().await.iter().map(full_name).collect();
    assert_eq!(names, [format!("tidemark.{}.items_event", pipeline.name)].into());

    run.stop().await;
    drop(registry);
    assert_replays(&pipeline).await;
}

#[tokio::test]
async fn a_registry_that_lost_its_data_cannot_give_an_id_a_second_meaning() {
    let registry = Registry::start().await;
    let (pipeline, run) = registered(&registry, "price numeric(6, 2) DEFAULT 1.25").await;
    let ids = || -> BTreeSet<_> {
        pipeline
            .topic("items")
            .records()
            .iter()
            .map(|event| event.value.as_ref().unwrap()[..5].to_vec())
            .collect()
    };
    registry.0.control("kill", &[]).await;
    pipeline.sql("ALTER TABLE items ALTER price TYPE numeric(12, 4)").await;
    assert_mentions(&pipeline.problem("check that it is running").await, &["schema registry"]);
    registry.0.control("start", &[]).await;
    assert_follows(&pipeline, "price = 0.0001 WHERE id = 1").await;
    assert_mentions(&run.stop().await, &["asking for another id"]);

    let run = pipeline.run();
    assert_follows(&pipeline, "v = 'a later term' WHERE id = 2").await;
    assert_eq!(ids(), [vec![0, 0, 0, 0, 1], vec![0, 0, 0, 0, 2]].into());
    run.stop().await;
    assert_replays(&pipeline).await;
}

#[tokio::test]
async fn a_proxy_that_answers_in_the_registrys_place_is_reported() {
    let mut pipeline = Pipeline::with_items().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    let routes = axum::Router::new()
        .nest("/busy", axum::Router::new().fallback(async || StatusCode::SERVICE_UNAVAILABLE))
        .fallback(async || "<html>Sign in</html>");
    tokio::spawn(axum::serve(listener, routes).into_future());
    for (path, reported) in [("busy", "503"), ("portal", "not JSON")] {
        pipeline.environment = vec![("TIDEMARK_SCHEMA_REGISTRY_URL".into(), format!("{origin}/{path}"))];
        let producer = pipeline.start(&["produce"]);
        assert_mentions(&pipeline.problem(reported).await, &["schema registry"]);
        producer.stop().await;
    }
}
