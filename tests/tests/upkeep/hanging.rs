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

fn commands(message: &str) -> Vec<&str> {
    message.split('`').filter_map(|part| part.strip_prefix("kafka-transactions.sh ")).collect()
}

/// Runs the commands in a message as they are printed, and returns their topics.
async fn abort_as_told(message: &str) -> Vec<String> {
    let mut topics = Vec::new();
    for command in commands(message) {
        let words: Vec<_> = command.split(' ').collect();
        Server::kafka_tool("TransactionsCommand", &words).await;
        topics.extend(words.windows(2).filter(|pair| pair[0] == "--topic").map(|pair| pair[1].to_owned()));
    }
    topics
}

/// A stopped pipeline whose last transaction has three rows that no sink has read.
async fn with_a_last_batch(kafka: &Server) -> Pipeline {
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
    pipeline
}

/// `stage` gives the commands for `topics`, and what they take away is reported and mended.
async fn recover(pipeline: &Pipeline, stage: &str, topics: &[String]) {
    let stage = pipeline.start(&[stage]);
    let (checked, ()) = tokio::join!(pipeline.refused(&["check"]), stage.logs("kafka-transactions.sh"));
    let log = stage.log();
    let message = log.lines().find(|line| line.contains("kafka-transactions.sh")).unwrap();
    // The verdict repeats them once the stage has reported its error.
    assert_eq!(
        commands(checked.lines().find(|line| line.contains("kafka-transactions.sh")).unwrap()),
        commands(message)
    );
    assert_eq!(abort_as_told(message).await, topics);
    stage.stop().await;

    let _stages = pipeline.run();
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "120"]).await, &["hole"]);
    let _reconciler = pipeline.start(&["reconcile"]);
    let copied = "SELECT count() FROM {db}.items";
    eventually("the rows are published again", async || pipeline.clickhouse(copied).await == "3").await;
    pipeline.assert_equal("items", "id, v").await;
}

#[tokio::test]
async fn a_hanging_transaction_is_named_and_what_its_abort_takes_is_reported_and_mended() {
    let kafka = Server::start("kafka").await;
    let (everywhere, in_the_data) = tokio::join!(with_a_last_batch(&kafka), with_a_last_batch(&kafka));
    let both = ["items", "_progress"].map(|suffix| everywhere.topic(suffix).name);
    let one = [in_the_data.topic("items").name];
    kafka.control("kill", &[]).await;
    both.iter().chain(&one).for_each(|topic| lose_last_marker(&kafka, topic));
    kafka.control("start", &[]).await;
    tokio::join!(recover(&everywhere, "produce", &both), recover(&in_the_data, "sink", &one));
}
