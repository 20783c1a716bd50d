//! Both framings, as a foreign client reads them. The registry is a stand-in that follows its REST docs.

use std::sync::{Arc, Mutex};

use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value;
use apache_avro::{GenericSingleObjectReader, Schema};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use serde_json::{Value as Json, json};
use tidemark_tests::{assert_mentions, eventually};

use crate::support::*;

/// Far from zero, so that an id in the wrong byte order cannot pass.
const FIRST_ID: usize = 70_000;

#[derive(Default)]
struct Registered {
    /// What to answer instead of registering.
    fault: Option<(StatusCode, &'static str)>,
    faults_served: usize,
    /// Subjects and their schemas, by id.
    schemas: Vec<(String, String)>,
}

type Registry = Arc<Mutex<Registered>>;

async fn register(
    State(registry): State<Registry>,
    Path(subject): Path<String>,
    body: String,
) -> (StatusCode, String) {
    let mut registry = registry.lock().unwrap();
    if let Some((status, body)) = registry.fault {
        registry.faults_served += 1;
        return (status, body.to_owned());
    }
    let entry =
        (subject, serde_json::from_str::<Json>(&body).unwrap()["schema"].as_str().unwrap().to_owned());
    let place = registry.schemas.iter().position(|known| *known == entry).unwrap_or(registry.schemas.len());
    if place == registry.schemas.len() {
        registry.schemas.push(entry);
    }
    (StatusCode::OK, json!({"id": FIRST_ID + place}).to_string())
}

async fn start_registry() -> (Registry, String) {
    let registry = Registry::default();
    let routes = axum::Router::new()
        .route("/subjects", get(async || "[]"))
        .route("/subjects/{subject}/versions", post(register))
        .with_state(registry.clone());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, routes).await });
    (registry, url)
}

fn as_json(event: Value) -> Json {
    event.try_into().unwrap()
}

#[tokio::test]
async fn a_foreign_client_reads_both_framings_and_a_sick_registry_only_delays() {
    let (mut pipeline, run) = serving(1, ONE_PARTITION).await;
    let (topic, watermark) = (pipeline.topic("items"), pipeline.wait().await);
    run.stop().await;
    let announced =
        pipeline.topic("_schemas").records().into_iter().find(|record| record.key.starts_with("schema/"));
    let schema = Schema::parse_str(&announced.unwrap().json()["avro"].to_string()).unwrap();
    let reader = GenericSingleObjectReader::builder().schema(schema).build().unwrap();
    let event = reader.read_value(&mut &topic.records().pop().unwrap().value.unwrap()[..]).unwrap();
    assert_eq!(as_json(event), json!({"id": 1, "v": "v1", "_seq": watermark, "_deleted": false}));

    let (registry, url) = start_registry().await;
    pipeline.environment.push(("TIDEMARK_SCHEMA_REGISTRY_URL".into(), url));
    pipeline.sql("INSERT INTO items VALUES (2, 'two')").await;
    let faults = [
        (StatusCode::SERVICE_UNAVAILABLE, "", "503"),
        (StatusCode::OK, "<html>Sign in</html>", "not JSON"),
        (StatusCode::CONFLICT, r#"{"error_code": 409, "message": "incompatible"}"#, "compatibility level"),
    ];
    registry.lock().unwrap().fault = Some((faults[0].0, faults[0].1));
    let run = pipeline.run();
    for (status, body, reported) in faults {
        *registry.lock().unwrap() = Registered { fault: Some((status, body)), ..Registered::default() };
        eventually("the producer has asked", async || registry.lock().unwrap().faults_served > 0).await;
        assert_mentions(&pipeline.problem(reported).await, &["schema registry"]);
        let status = pipeline.status().await;
        assert_eq!((&status["published"], &status["parked"]), (&json!(watermark), &json!([])));
        assert_eq!(run.get("/readyz").await.0, 503);
    }
    registry.lock().unwrap().fault = None;
    pipeline.assert_items_arrive().await;
    pipeline.ok(&["check"]).await;
    pipeline.sql("ALTER TABLE items ADD n int; DELETE FROM items WHERE id = 1").await;
    pipeline.assert_items_arrive().await;

    let decode = |value: &[u8]| {
        assert_eq!(value[0], 0);
        let id = u32::from_be_bytes(value[1..5].try_into().unwrap()) as usize;
        let (subject, schema) = registry.lock().unwrap().schemas[id - FIRST_ID].clone();
        assert_eq!(subject, format!("{}-value", topic.name));
        let schema = Schema::parse_str(&schema).unwrap();
        as_json(GenericDatumReader::builder(&schema).build().unwrap().read_value(&mut &value[5..]).unwrap())
    };
    let records = topic.records().into_iter().filter(|record| record.seq() > watermark);
    assert_eq!(
        records.map(|record| decode(&record.value.unwrap())).collect::<Vec<_>>(),
        [
            json!({"id": 2, "v": "two", "_seq": watermark + 1, "_deleted": false}),
            json!({"id": 1, "v": null, "n": null, "_seq": watermark + 2, "_deleted": true}),
        ]
    );

    // The sink's side reads both framings from a cold start, with the registry down.
    run.stop().await;
    registry.lock().unwrap().fault = Some((StatusCode::SERVICE_UNAVAILABLE, ""));
    pipeline.clickhouse("DROP DATABASE {db} SYNC").await;
    let _sink = pipeline.start(&["sink"]);
    pipeline.assert_items_arrive().await;
}
