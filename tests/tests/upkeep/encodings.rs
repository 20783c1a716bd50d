//! Text that UTF-8 cannot express costs its own row, and nothing else.

use serde_json::json;
use tidemark_tests::{Pipeline, Servers, Session, assert_mentions};

use crate::support::*;

async fn in_encoding(encoding: &str, table: &str, more: &str) -> Pipeline {
    let pipeline = Pipeline::new().await;
    let (server, name) = (Session::open(&Servers::shared().postgres).await, &pipeline.name);
    server.sql(&format!("DROP DATABASE {name}")).await;
    server.sql(&format!("CREATE DATABASE {name} TEMPLATE template0 LOCALE 'C' ENCODING '{encoding}'")).await;
    pipeline.sql(&format!("CREATE TABLE other (id serial PRIMARY KEY); {table}")).await;
    pipeline.init(&(streams(&["other", "items"]) + more)).await;
    pipeline
}

async fn assert_parked(pipeline: &Pipeline, rows: usize) {
    assert_other_flows(pipeline).await;
    let stream = &reconcile(pipeline, &["--repair", "items"]).await["streams"][0];
    assert_eq!((found(stream), &stream["parked"]), (json!({}), &json!(rows)));
}

#[tokio::test]
async fn bytes_that_are_not_utf8_are_parked_in_a_key_and_in_a_value() {
    // So many that some end a chunk of the load and of the pass.
    let table = r"CREATE TABLE items (id text PRIMARY KEY, v text);
         INSERT INTO items SELECT n || CASE WHEN n % 4 > 0 THEN E'\xe9' ELSE '' END, 'v' FROM generate_series(1, 200) n";
    let pipeline =
        in_encoding("SQL_ASCII", table, "[producer]\nbatch_rows = 64\n[reconciler]\nchunk_rows = 30").await;
    let _run = pipeline.run();
    assert_parked(&pipeline, 150).await;
    assert_mentions(&pipeline.ok(&["parked", "list"]).await, &["not UTF-8"]);
    pipeline.ok(&["pause", "items"]).await;
    pipeline.sql(r"DELETE FROM items WHERE id LIKE E'%\xe9'; INSERT INTO items VALUES ('value', E'caf\xe9'), (E'caf\xe9', 'key')").await;
    pipeline.ok(&["resume", "items"]).await;
    assert_parked(&pipeline, 2).await;
    pipeline
        .sql(r"UPDATE items SET id = 'café' WHERE v = 'key'; UPDATE items SET v = 'café' WHERE id = 'value'")
        .await;
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_character_that_the_server_cannot_convert_stops_no_pass_and_no_other_stream() {
    let table =
        "CREATE TABLE items (id text COLLATE \"C\" PRIMARY KEY, v text); INSERT INTO items VALUES ('a', 'v')";
    let pipeline = in_encoding("WIN1252", table, "").await;
    let _run = pipeline.run();
    pipeline.wait().await;
    pipeline.sql(r"INSERT INTO items VALUES ('b', E'\x81')").await;
    assert_parked(&pipeline, 1).await;
    pipeline.sql(r"INSERT INTO items VALUES ('c', 'v'), (E'\x81', 'v'), ('d', 'v')").await;
    assert_other_flows(&pipeline).await;
    pipeline.problem("could not read a key").await;
    pipeline.sql(r"DELETE FROM items WHERE E'\x81' IN (id, v)").await;
    assert_proven_equal(&pipeline).await;
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_row_that_fails_in_its_view_stops_no_pass() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE other (id serial PRIMARY KEY); CREATE TABLE items (id int PRIMARY KEY, v int);
             CREATE VIEW shares AS SELECT id, 100 / v AS share FROM items; INSERT INTO items SELECT n, n - 7 FROM generate_series(1, 30) n",
        )
        .await;
    pipeline.init(&(streams(&["other", "items"]) + "view = 'shares'")).await;
    let _run = pipeline.run();
    assert_parked(&pipeline, 1).await;
}
