//! A broker that reports a transaction as committed, and never writes its markers.

use std::fs;

use tidemark_tests::{Pipeline, Server, Servers, assert_mentions, eventually};

use crate::support::*;

/// A marker is a batch of its own, always of this size.
const MARKER_BYTES: usize = 78;
/// Where a batch says that it is a marker.
const CONTROL_FLAG: (usize, u8) = (22, 0x20);

/// The broker must be dead. It rebuilds what it knows of producers from the log.
fn lose_last_marker(kafka: &Server, topic: &str) {
    for file in fs::read_dir(kafka.folder().join(format!("data/{topic}-0"))).unwrap() {
        let path = file.unwrap().path();
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("snapshot") => fs::remove_file(path).unwrap(),
            Some("log") => {
                let bytes = fs::read(&path).unwrap();
                let (rest, marker) = bytes.split_at(bytes.len() - MARKER_BYTES);
                assert_ne!(marker[CONTROL_FLAG.0] & CONTROL_FLAG.1, 0);
                fs::write(path, rest).unwrap();
            }
            _ => {}
        }
    }
}

/// The runbook's two commands.
async fn abort_hanging(kafka: &Server, topic: &str) {
    let tool = async |command: &str| {
        let line = format!("--bootstrap-server {} {command} --topic {topic} --partition 0", kafka.address);
        Server::kafka_tool("TransactionsCommand", &line.split(' ').collect::<Vec<_>>()).await
    };
    let found = tool("find-hanging --max-transaction-timeout 0").await;
    let mut cells = found
        .lines()
        .next()
        .unwrap()
        .split_whitespace()
        .zip(found.lines().nth(1).unwrap().split_whitespace());
    let (_, offset) = cells.find(|(heading, _)| *heading == "StartOffset").unwrap();
    tool(&format!("abort --start-offset {offset}")).await;
}

#[tokio::test]
async fn a_hanging_transaction_is_named_and_what_its_abort_takes_is_reported_and_mended() {
    let kafka = Server::start("kafka").await;
    let pipeline = Pipeline::on(Servers { kafka: kafka.address.clone(), ..Servers::shared() }).await;
    pipeline.install_items(ONE_PARTITION).await;
    let (producer, sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.wait().await;
    sink.stop().await;
    insert_items(&pipeline, 1, 3).await;
    let outbox = "SELECT count(*) FROM {schema}.outbox";
    eventually("the outbox is trimmed", async || pipeline.sql(outbox).await == "0").await;
    producer.stop().await;
    let is_marked = async || {
        let last = pipeline.topic("_progress").records().pop().unwrap();
        pipeline.topic("items").records().len() == 3 && last.json()["watermark"] == 3
    };
    eventually("both markers are written", is_marked).await;

    let topics = ["items", "_progress"].map(|suffix| format!("{}.{suffix}", pipeline.name));
    kafka.control("kill", &[]).await;
    topics.iter().for_each(|topic| lose_last_marker(&kafka, topic));
    kafka.control("start", &[]).await;
    let stage = pipeline.run();
    stage.logs("abort it as docs/runbook.md says").await;

    for topic in &topics {
        abort_hanging(&kafka, topic).await;
    }
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "120"]).await, &["hole"]);
    let _reconciler = pipeline.start(&["reconcile"]);
    let copied = "SELECT count() FROM {db}.items";
    eventually("the rows are published again", async || pipeline.clickhouse(copied).await == "3").await;
    pipeline.assert_equal("items", "id, v").await;
}
