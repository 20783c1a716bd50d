//! A Prometheus that scrapes some stages twice a second, and evaluates the shipped rules as often.

use std::fs::File;
use std::time::SystemTime;

use serde_json::{Value as Json, json};
use tempfile::TempDir;
use tidemark_tests::{Stage, eventually};
use tokio::process::{Child, Command};

use crate::tools::{install, repository};

pub const RULES: &str = "helm/tidemark/rules/tidemark.yaml";
pub const NAMESPACE: &str = "tests";

pub struct Prometheus {
    origin: String,
    began: f64,
    http: reqwest::Client,
    _process: Child,
    _folder: TempDir,
}

pub fn now() -> f64 {
    tidemark_connect::metrics::timestamp(SystemTime::now())
}

fn number(sample: &Json) -> f64 {
    sample[1].as_str().and_then(|value| value.parse().ok()).expect("a sample is a time and a number")
}

impl Prometheus {
    /// Returns once it has scraped them all.
    pub async fn scraping(stages: &[&Stage]) -> Self {
        let mut targets = Vec::new();
        for stage in stages {
            targets.push(stage.address().await);
        }
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [repository().join(RULES)],
            "scrape_configs": [{
                "job_name": "tidemark",
                "static_configs": [{"targets": targets, "labels": {"namespace": NAMESPACE}}],
            }],
        });
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let log = folder.path().join("log");
        let process = Command::new(install("prometheus").await.join("prometheus"))
            .args(["--config.file=config.json", "--storage.tsdb.path=data", "--log.format=json"])
            .arg("--web.listen-address=127.0.0.1:0")
            .current_dir(folder.path())
            .stderr(File::create(&log).unwrap())
            .kill_on_drop(true)
            .spawn()
            .expect("Prometheus is installed");

        let mut address = None;
        eventually("Prometheus is ready", async || {
            let log = std::fs::read_to_string(&log).unwrap();
            let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Json>(line).ok());
            address = lines.find(|line| line["msg"] == "Listening on").map(|line| line["address"].clone());
            address.is_some() && log.contains("Server is ready")
        })
        .await;
        let origin = format!("http://{}", address.unwrap().as_str().unwrap());
        let prometheus =
            Self { origin, began: now(), http: reqwest::Client::new(), _process: process, _folder: folder };
        prometheus.until(&format!("sum(up) == {}", stages.len())).await;
        prometheus
    }

    pub async fn api(&self, route: &str, parameters: &[(&str, &str)]) -> Json {
        let request = self.http.get(format!("{}/api/v1/{route}", self.origin)).query(parameters);
        let answer: Json = request.send().await.expect("Prometheus listens").json().await.unwrap();
        assert_eq!(answer["status"], "success", "{parameters:?}: {answer}");
        answer["data"].clone()
    }

    /// The value of a query that has one series at most.
    pub async fn value(&self, query: &str) -> Option<f64> {
        let found = self.api("query", &[("query", query)]).await;
        match &found["result"].as_array().unwrap()[..] {
            [] => None,
            [series] => Some(number(&series["value"])),
            several => panic!("{query} gave {several:?}"),
        }
    }

    /// Waits until the query has a series, and returns its value.
    pub async fn until(&self, query: &str) -> f64 {
        let mut value = None;
        eventually(query, async || {
            value = self.value(query).await;
            value.is_some()
        })
        .await;
        value.unwrap()
    }

    /// All that a graph of the query would draw since Prometheus started.
    pub async fn history(&self, query: &str) -> Vec<f64> {
        let (start, end) = (self.began.to_string(), now().to_string());
        let found = self
            .api("query_range", &[("query", query), ("start", &start), ("end", &end), ("step", "400ms")])
            .await;
        let samples = found["result"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|series| series["values"].as_array().unwrap());
        samples.map(number).filter(|value| !value.is_nan()).collect()
    }
}
