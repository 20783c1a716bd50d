//! A new column never shows a value that its row did not have.

use serde_json::{Value as Json, json};
use tidemark_tests::{HTTP, Pipeline, Stage, assert_mentions};

use crate::support::*;

const TOKEN: &str = "a-token-for-tests";
const UNFILLED: &str = "was added after";

async fn ask(server: &Stage, operation: &str, mut request: Json) -> Json {
    request["scope"] = json!({"id": 1});
    let url = format!("http://{}/v1/streams/items/{operation}", server.logged("search_address").await);
    HTTP.post(url).bearer_auth(TOKEN).json(&request).send().await.unwrap().json().await.unwrap()
}

#[tokio::test]
async fn a_column_is_refused_for_the_versions_that_were_copied_without_it() {
    let mut pipeline = Pipeline::new().await;
    pipeline.environment.push(("TIDEMARK_SEARCH_TOKEN".into(), TOKEN.into()));
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text, hidden int DEFAULT 7)").await;
    insert_items(&pipeline, 1, 5).await;
    let file = |exclude| {
        format!(
            "{ITEMS}exclude = [{exclude}]\npin_retention = '1h'\n[stream.search]\nscope = ['id']\ntext = ['v']\nguard = false"
        )
    };
    pipeline.init(&file("'hidden'")).await;
    let run = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("DELETE FROM items WHERE id = 5").await;
    let pin = pipeline.wait().await;
    run.stop().await;

    let views = ["items".to_owned(), format!("items_at(watermark = {pin})")];
    let read = async |column: &str, view: &str| {
        pipeline.try_clickhouse(&format!("SELECT {column} FROM {{db}}.{view} ORDER BY id")).await
    };
    let added = [
        ("hidden", ""),
        ("private", "ALTER TABLE items ADD private boolean NOT NULL DEFAULT true"),
        (
            "drawn",
            "ALTER TABLE items ADD drawn int DEFAULT 1 + random() * 9; ALTER TABLE items ALTER drawn DROP DEFAULT",
        ),
        ("twice", "ALTER TABLE items ADD twice int GENERATED ALWAYS AS (id * 2) STORED"),
        (
            "set",
            "ALTER TABLE items ADD set int; UPDATE items SET set = 3; ALTER TABLE items ALTER set SET NOT NULL",
        ),
    ];
    // With no stage running, `init` follows each change and nothing fills the column.
    for (column, change) in added {
        pipeline.sql(change).await;
        pipeline.init(&file("")).await;
        for view in &views {
            assert_mentions(&read(column, view).await.unwrap_err(), &[column, UNFILLED]);
        }
    }
    pipeline.sql("ALTER TABLE items ADD empty int").await;
    pipeline.ok(&["init"]).await;
    for view in &views {
        assert_eq!(read("v, empty", view).await.unwrap(), "v1\t\\N\nv2\t\\N\nv3\t\\N\nv4\t\\N");
    }
    let server = pipeline.start(&["serve"]);
    let public = json!({"filters": {"private": false}});
    assert_eq!(
        ask(&server, "search", json!({"text": "v1"})).await["hits"][0]["row"],
        json!({"v": "v1", "empty": null})
    );
    assert_eq!(ask(&server, "list", public.clone()).await["error"]["code"], "not_served");

    let _run = pipeline.start(&["run"]);
    let later = pipeline.wait().await;
    let numbers = "id, hidden, drawn, twice, set, CAST(private AS int)";
    pipeline.assert_equal("items", numbers).await;
    assert_eq!(read(numbers, &format!("items_at(watermark = {later})")).await, read(numbers, "items").await);
    assert_mentions(&read("private", &views[1]).await.unwrap_err(), &[UNFILLED]);
    assert_eq!(ask(&server, "list", public).await["hits"], json!([]));
    let private = json!({"text": "v1", "filters": {"private": true}});
    assert_eq!(ask(&server, "search", private.clone()).await["hits"][0]["row"]["hidden"], 7);
    let mut pinned = private;
    pinned["at"] = pin.into();
    assert_eq!(ask(&server, "search", pinned).await["error"]["code"], "unpinnable");
}

#[tokio::test]
async fn a_pass_fills_a_column_whose_load_was_lost_even_where_the_value_is_zero() {
    let (pipeline, run) = serving(3, "").await;
    run.stop().await;
    pipeline.sql("ALTER TABLE items ADD n int NOT NULL DEFAULT 0").await;
    pipeline.ok(&["init"]).await;
    pipeline.sql("DELETE FROM {schema}.loads").await;
    let _run = pipeline.run();
    assert_eq!(reconcile(&pipeline, &["--repair"]).await["streams"][0]["repaired"], 3);
    pipeline.assert_equal("items", "id, n").await;
}

#[tokio::test]
async fn generated_columns_and_constraints_that_are_not_valid_end_equal() {
    let (pipeline, _run) = serving(3, "").await;
    let _service = pipeline.start(&["reconcile"]);
    let version: u32 = pipeline.sql("SHOW server_version_num").await.parse().unwrap();
    let changes = [
        (14, "ADD stored int GENERATED ALWAYS AS (id + 1) STORED"),
        (17, "ALTER stored SET EXPRESSION AS (id + 2)"),
        (18, "ADD virtual int GENERATED ALWAYS AS (id * 2) VIRTUAL"),
        (18, "ALTER virtual SET EXPRESSION AS (id * 3)"),
        (18, "ADD late int, ADD CONSTRAINT has_late NOT NULL late NOT VALID"),
        (18, "VALIDATE CONSTRAINT has_late"),
    ];
    for (_, change) in changes.into_iter().filter(|(since, _)| version >= since * 10_000) {
        if change.starts_with("VALIDATE") {
            pipeline.sql("UPDATE items SET late = 1").await;
        }
        pipeline.sql(&format!("ALTER TABLE items {change}")).await;
        pipeline.wait().await;
        pipeline.assert_equal("items", "*").await;
    }
}
