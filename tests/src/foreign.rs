//! Readers of a stream's topic that share no code with Tidemark.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::{PATIENCE, Pipeline, Registry};

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

async fn output(command: &mut Command) -> String {
    let output = command.kill_on_drop(true).output().await.expect("the program exists");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).expect("it prints UTF-8")
}

/// The folder in which `scripts/install` keeps `name`.
pub async fn install(name: &str) -> PathBuf {
    output(Command::new(in_checkout("scripts/install")).arg(name)).await.trim().into()
}

/// What `examples/consumer.py` prints for the events that the topic has now, a line each.
pub async fn read_as_documented(pipeline: &Pipeline, stream: &str) -> Vec<String> {
    let mut consumer = Command::new(install("consumer").await.join("bin/python"))
        .args(["-X", "utf8"])
        .arg(in_checkout("examples/consumer.py"))
        .args([&pipeline.direct.kafka, &pipeline.name, stream])
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .expect("Python starts");
    let mut printed = BufReader::new(consumer.stdout.take().expect("it is piped")).lines();
    let mut lines = Vec::new();
    for _ in pipeline.topic(stream).records() {
        let line = tokio::time::timeout(PATIENCE, printed.next_line()).await.expect("the consumer goes on");
        lines.push(line.expect("it prints UTF-8").expect("the consumer failed; its error is above"));
    }
    lines
}

/// What `ReadEvents.java` prints for each event of the topic.
pub async fn read_with_java(pipeline: &Pipeline, stream: &str, registry: &Registry) -> Vec<String> {
    let schemas = pipeline.topic("_schemas").records().into_iter().map(|record| record.json()["avro"].take());
    let schemas = schemas.filter(|avro| avro.is_object()).map(|avro| avro.to_string());
    let events =
        pipeline.topic(stream).records().into_iter().filter_map(|event| event.value.map(hex::encode));
    let input = pipeline.folder().join("events");
    std::fs::write(&input, schemas.chain(events).collect::<Vec<_>>().join("\n")).expect("it is writable");
    let mut java = Command::new("java");
    java.arg("-cp").arg(install("avro").await.join("*")).arg(in_checkout("tests/src/ReadEvents.java"));
    output(java.arg(input).arg(registry.url())).await.lines().map(str::to_owned).collect()
}
