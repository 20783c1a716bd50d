//! Ways to damage a copy, to keep it busy, and to read the reconciler's report.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, Stage, eventually};
use tokio::task::JoinHandle;

pub const ITEMS: &str = "[[stream]]\nname = 'items'\ntable = 'items'\n";
pub const EVERY_TABLE: &str = "[[tables]]\ninclude = ['public.*']\n";
pub const ONE_PARTITION: &str = "[kafka]\npartitions = 1\n";

/// A `[[stream]]` for each table, under the table's name.
pub fn streams(tables: &[&str]) -> String {
    tables.iter().map(|table| format!("[[stream]]\nname = '{table}'\ntable = '{table}'\n")).collect()
}

pub async fn insert_items(pipeline: &Pipeline, first: u32, last: u32) {
    pipeline
        .sql(&format!("INSERT INTO items SELECT n, 'v' || n FROM generate_series({first}, {last}) n"))
        .await;
}

/// `items` with `rows` rows served, and no reconciler. `more` is appended to the file.
pub async fn serving(rows: u32, more: &str) -> (Pipeline, Stage) {
    let pipeline = Pipeline::new().await;
    pipeline.install_items(more).await;
    insert_items(&pipeline, 1, rows).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    (pipeline, stage)
}

/// Commits `sql` without its outbox rows, and without a trace in the catalog that would explain that.
pub async fn unseen(pipeline: &Pipeline, sql: &str) {
    let forget = "DELETE FROM {schema}.outbox WHERE xmin = pg_current_xact_id()::xid";
    pipeline.sql(&format!("BEGIN; {sql}; {forget}; COMMIT")).await;
}

/// Runs `ALTER TABLE … change` on a stream's rows in ClickHouse, and waits for it.
pub async fn tamper(pipeline: &Pipeline, stream: &str, change: &str) {
    pipeline
        .clickhouse(&format!("ALTER TABLE {{db}}.{stream}__rows {change} SETTINGS mutations_sync = 2"))
        .await;
}

/// Unlike `SYSTEM STOP MERGES`, this lets mutations run.
pub async fn stop_merges(pipeline: &Pipeline) {
    pipeline
        .clickhouse("ALTER TABLE {db}.items__rows MODIFY SETTING max_bytes_to_merge_at_max_space_in_pool = 1")
        .await;
}

/// The newest version of every key of `items`, with the seq that it came under.
pub async fn versions(pipeline: &Pipeline) -> String {
    pipeline.clickhouse("SELECT id, v, _seq, _deleted FROM {db}.items__rows FINAL ORDER BY id").await
}

/// The report of `reconcile --once`, whose exit code must agree with it.
pub async fn reconcile(pipeline: &Pipeline, more: &[&str]) -> Json {
    let output = pipeline.tidemark(&[&["reconcile", "--once", "--json"], more].concat()).await;
    let report = output.json();
    let outcome = ["equal", "differs", "could_not_tell"][output.code as usize];
    assert_eq!(report["outcome"], outcome, "{report:#}");
    report
}

/// The kinds of difference that a stream's report counts, with their counts.
pub fn found(stream: &Json) -> Json {
    assert!(stream["error"].is_null(), "{stream:#}");
    let kinds = stream["differences"].as_object().expect("differences are counted by kind");
    kinds
        .iter()
        .filter(|(_, count)| **count != 0)
        .map(|(kind, count)| (kind.clone(), count.clone()))
        .collect()
}

pub async fn assert_proven_equal(pipeline: &Pipeline) {
    let report = reconcile(pipeline, &[]).await;
    assert_eq!(report["outcome"], "equal", "{report:#}");
}

pub async fn assert_clean(pipeline: &Pipeline) {
    assert_eq!(pipeline.status().await["problems"], json!([]));
}

/// Runs one statement over and over.
pub struct Writer {
    stop: Arc<AtomicBool>,
    task: JoinHandle<()>,
}

impl Writer {
    pub async fn start(pipeline: &Pipeline, sql: &'static str) -> Self {
        let (session, stop) = (pipeline.session().await, Arc::new(AtomicBool::new(false)));
        session.sql(&format!("SET synchronous_commit = off; {sql}")).await;
        let stopped = stop.clone();
        let task = tokio::spawn(async move {
            while !stopped.load(Ordering::Relaxed) {
                session.sql(sql).await;
                // Paces the writes, so that other tests get their share of the machine.
                tokio::time::sleep(std::time::Duration::from_millis(3)).await;
            }
        });
        Self { stop, task }
    }

    /// Fails if any write did.
    pub async fn stop(self) {
        self.stop.store(true, Ordering::Relaxed);
        self.task.await.expect("every write succeeds");
    }
}

/// Waits until ClickHouse has just these tables and views of `items`, a line each, beside the exact views.
pub async fn until_tables_are(pipeline: &Pipeline, names: &str) {
    let listed = async || {
        pipeline.clickhouse("SELECT name FROM system.tables WHERE database = '{db}' AND match(name, '^items') AND NOT match(name, '__exact') ORDER BY name").await
    };
    eventually(&format!("the tables are {names:?}"), async || listed().await == names).await;
}

/// `items` with `rows` rows and `other` with none, served with no reconciler. `more` follows the stream `items`.
pub async fn two_streams(rows: u32, more: &str) -> (Pipeline, Stage) {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql("CREATE TABLE items (id int PRIMARY KEY, v text); CREATE TABLE other (id serial PRIMARY KEY)")
        .await;
    insert_items(&pipeline, 1, rows).await;
    pipeline.init(&(streams(&["other", "items"]) + more)).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    (pipeline, stage)
}

/// Writes to `other`, and returns the watermark at which it is whole again.
pub async fn assert_other_flows(pipeline: &Pipeline) -> i64 {
    pipeline.sql("INSERT INTO other DEFAULT VALUES").await;
    let watermark = pipeline.wait_for("other").await;
    pipeline.assert_equal("other", "id").await;
    watermark
}

/// The names of the streams, as `status` lists them.
pub async fn stream_names(pipeline: &Pipeline) -> Vec<String> {
    let status = pipeline.status().await;
    let mut names: Vec<_> = status["streams"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["name"].as_str().unwrap().to_owned())
        .collect();
    names.sort();
    names
}

/// Every byte of every key and value in a stream's topic, as text.
pub fn all_published(pipeline: &Pipeline, stream: &str) -> String {
    let records = pipeline.topic(stream).records().into_iter();
    records
        .map(|it| format!("{} {}\n", it.key, String::from_utf8_lossy(&it.value.unwrap_or_default())))
        .collect()
}
