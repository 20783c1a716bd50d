//! Every stage survives huge rows, keys and answers under the chart's memory limits.

use std::process::Command;

use serde_json::{Value as Json, json};
use tidemark_tests::{HTTP, Pipeline, Stage, assert_mentions, eventually};

use crate::support::streams;

const VALUES: &str = include_str!("../../../helm/tidemark/values.yaml");

/// The command, with no more writable memory than the chart gives that role.
fn limited(pipeline: &Pipeline, role: &str, arguments: &[&str]) -> Command {
    let (_, section) = VALUES.split_once(&format!("\n{role}:\n")).unwrap();
    let mebibytes: u64 =
        section.split_once("limits: {memory: ").unwrap().1.split_once("Mi").unwrap().0.parse().unwrap();
    let (inner, mut command) = (pipeline.command(arguments), Command::new("bash"));
    command.args(["-c", &format!("ulimit -d {}; exec \"$@\"", mebibytes * 1024), "limited"]);
    command.arg(inner.get_program()).args(arguments).current_dir(pipeline.folder());
    command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

fn start(pipeline: &Pipeline, role: &str, command: &str) -> Stage {
    Stage::spawn(limited(pipeline, role, &[command]))
}

async fn until_parked(pipeline: &Pipeline, records: &str) {
    let waiting = "SELECT count() FROM {db}._tidemark_parked FINAL WHERE state = 0";
    eventually("the rows are parked", async || pipeline.clickhouse(waiting).await == records).await;
}

#[tokio::test]
async fn a_compressed_array_and_a_huge_key_are_parked() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, name text NOT NULL DEFAULT '', tags text[])").await;
    pipeline.sql("INSERT INTO items VALUES (1, repeat('k', 30000000), NULL)").await;
    pipeline.init(&(streams(&["items"]) + "key = ['id', 'name']")).await;
    let stages = [start(&pipeline, "producer", "produce"), start(&pipeline, "sink", "sink")];
    until_parked(&pipeline, "1").await;
    pipeline
        .sql("INSERT INTO items (id, tags) VALUES (2, ARRAY[repeat('a', 300000000)]), (3, '{small}')")
        .await;
    until_parked(&pipeline, "2").await;
    assert_eq!(pipeline.clickhouse("SELECT id FROM {db}.items").await, "3");
    assert_mentions(&pipeline.ok(&["parked", "list"]).await, &["`max_row_bytes`", "the key has more than"]);
    let pass = limited(&pipeline, "reconciler", &["reconcile", "--once", "--json"]);
    let report = tokio::process::Command::from(pass).output().await.unwrap();
    assert_eq!(serde_json::from_slice::<Json>(&report.stdout).unwrap()["streams"][0]["parked"], 2);
    for stage in stages {
        stage.stop().await;
    }
}

#[tokio::test]
async fn a_resync_of_long_keys_fits() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id text PRIMARY KEY); INSERT INTO items SELECT n || repeat('k', 8000) FROM generate_series(1, 10000) n").await;
    pipeline.init(&streams(&["items"])).await;
    let stages = [start(&pipeline, "producer", "produce"), start(&pipeline, "sink", "sink")];
    pipeline.wait().await;
    pipeline.sql("TRUNCATE items").await;
    let reconciler = start(&pipeline, "reconciler", "reconcile");
    let left = async || pipeline.clickhouse("SELECT count() FROM {db}.items").await.parse::<u32>().unwrap();
    for at_most in [5_000, 0] {
        eventually("the rows go", async || left().await <= at_most).await;
    }
    for stage in stages.into_iter().chain([reconciler]) {
        stage.stop().await;
    }
}

#[tokio::test]
async fn large_answers_are_refused_or_paged_however_many_ask() {
    let mut pipeline = Pipeline::new().await;
    pipeline.environment.push(("TIDEMARK_SEARCH_TOKEN".into(), "token".into()));
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, v text, flags boolean[]);
             INSERT INTO items SELECT n, 'apple' || repeat('z', 2000000) FROM generate_series(1, 50) n;
             INSERT INTO items VALUES (60, repeat('b', 19000000), NULL), (61, repeat(chr(1), 10000000), NULL), (62, '', array_fill(true, '{1500000}'))",
        )
        .await;
    pipeline.init(&(streams(&["items"]) + "[stream.search]\nscope = []\ntext = ['v']")).await;
    let stages = [start(&pipeline, "producer", "produce"), start(&pipeline, "sink", "sink")];
    pipeline.wait().await;
    let server = start(&pipeline, "search", "serve");
    let origin = server.logged("search_address").await;
    let ask = async |operation: &str, request: Json| {
        let url = format!("http://{origin}/v1/streams/items/{operation}");
        let response = HTTP.post(url).bearer_auth("token").json(&request).send().await.unwrap();
        (response.status().as_u16(), response.json::<Json>().await.unwrap())
    };
    let apples = json!({"text": "apple"});
    let many = futures_util::future::join_all((0..6).map(|_| ask("search", apples.clone())));
    let statuses: Vec<u16> = many.await.iter().map(|(status, _)| *status).collect();
    // On a busy machine, any request may wait too long for a server or for its turn, and is told to come back.
    assert!(statuses.iter().all(|status| [413, 503].contains(status)), "{statuses:?}");
    let insist = async |operation: &str, request: Json| {
        let mut answer = (503, Json::Null);
        eventually("the request is answered", async || {
            answer = ask(operation, request.clone()).await;
            answer.0 != 503
        })
        .await;
        answer
    };
    assert_eq!(insist("search", apples).await.0, 413);
    let (_, page) = insist("list", json!({})).await;
    assert!(page["hits"].as_array().unwrap().len() == 12 && page["cursor"].is_string());
    for (id, status) in [(60, 200), (61, 413), (62, 413)] {
        assert_eq!(insist("get", json!({"keys": [{"id": id}]})).await.0, status, "{id}");
    }
    for stage in stages.into_iter().chain([server]) {
        stage.stop().await;
    }
}
