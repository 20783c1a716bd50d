//! `status --watch`, in a pipe and in a terminal.

use std::process::Stdio;

use serde_json::{Value as Json, json};
use tidemark_tests::{PATIENCE, Pipeline, Proxy, assert_mentions};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

use crate::upkeep::{Writer, insert_items};

const WATCH: [&str; 4] = ["status", "--watch", "--interval", "200ms"];
/// Runs its arguments in a terminal of their own, whose keyboard and screen are its standard input and output.
const TERMINAL: &str = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";

struct Watcher {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Watcher {
    fn spawn(command: std::process::Command) -> Self {
        let mut command = Command::from(command);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    fn in_terminal(pipeline: &Pipeline) -> Self {
        let inner = pipeline.command(&WATCH);
        let mut command = std::process::Command::new("python3");
        command.args(["-c", TERMINAL]).arg(inner.get_program()).args(WATCH).current_dir(pipeline.folder());
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?)))).env("TERM", "xterm");
        Self::spawn(command)
    }

    /// Reads on until a line is `wanted`, and returns that line.
    async fn finds(&mut self, what: &str, wanted: impl Fn(&str) -> bool) -> String {
        let mut line = String::new();
        let reading = async {
            while line.is_empty() || !wanted(&line) {
                line.clear();
                assert!(self.output.read_line(&mut line).await.unwrap() > 0, "it ended before {what}");
            }
        };
        let outcome = tokio::time::timeout(PATIENCE, reading).await;
        outcome.unwrap_or_else(|_| panic!("gave up waiting for {what}"));
        line
    }

    async fn shows(&mut self, part: &str) -> String {
        self.finds(part, |line| line.contains(part)).await
    }
}

#[tokio::test]
async fn a_watch_follows_the_pipeline_outlives_its_servers_and_leaves_as_it_came() {
    let mut pipeline = Pipeline::new().await;
    pipeline.configure(crate::upkeep::ITEMS);
    assert_mentions(&pipeline.refused(&WATCH).await, &["tidemark init"]);
    pipeline.install_items("[producer]\nmax_row_bytes = '1KiB'").await;
    let _run = pipeline.run();
    insert_items(&pipeline, 1, 3).await;
    let (postgres, clickhouse) =
        (Proxy::to(&pipeline.direct.postgres).await, Proxy::to(&pipeline.direct.clickhouse).await);
    (pipeline.servers.postgres, pipeline.servers.clickhouse) = (postgres.url.clone(), clickhouse.url.clone());

    let mut pipe = Watcher::spawn(pipeline.command(&WATCH));
    let line = pipe
        .shows("whole: yes | lag: none | seqs/s: queued 0.0, published 0.0, served 0.0 | stuck on: nothing")
        .await;
    assert!(!line.contains('\x1b'));
    let writer = Writer::start(&pipeline, "UPDATE items SET v = random() WHERE id = 1").await;
    pipe.finds("three rates", |line| !line.contains(" 0.0") && line.contains("stuck on: nothing")).await;
    writer.stop().await;

    clickhouse.set_up(false);
    assert_mentions(&pipe.shows("whole: unknown | lag: unknown").await, &["stuck on: ClickHouse"]);
    clickhouse.set_up(true);
    let open = pipeline.session().await;
    open.sql("BEGIN; SET application_name = 'slow job'; INSERT INTO items VALUES (4, repeat('x', 5000))")
        .await;
    insert_items(&pipeline, 5, 5).await;
    assert_mentions(&pipe.shows("slow job").await, &["stuck on: seq"]);
    open.sql("COMMIT").await;
    pipe.finds("a parked row", |line| {
        line.contains("whole: no: parked records") && line.contains("stuck on: nothing")
    })
    .await;
    drop(pipe.output);
    assert!(pipe.process.wait().await.unwrap().success());

    let mut screen = Watcher::in_terminal(&pipeline);
    let mut objects = Watcher::spawn(pipeline.command(&[&WATCH[..], &["--json"]].concat()));
    screen.shows("\x1b[?1049h").await;
    screen.shows("no: parked records").await;
    let object: Json = serde_json::from_str(&objects.shows("time").await).unwrap();
    assert_eq!((&object["whole"], &object["lacks"]), (&json!(false), &json!(["parked records"])));
    postgres.set_up(false);
    screen.shows("As it was").await;
    objects.finds("an error", |line| line.starts_with(r#"{"error":"#) && line.contains("PostgreSQL")).await;
    postgres.set_up(true);
    pipeline.sql("DELETE FROM items WHERE id = 4").await;
    screen.shows("whole       yes").await;

    screen.process.stdin.as_mut().unwrap().write_all(b"\x03").await.unwrap();
    screen.shows("\x1b[?25h\x1b[?1049l").await;
    assert!(screen.process.wait().await.unwrap().success());
}
