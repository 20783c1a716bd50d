//! The shipped dashboards, as Grafana would ask them for one pipeline.

use serde_json::Value as Json;
use tidemark_tests::{Pipeline, eventually};

use crate::prometheus::{NAMESPACE, Prometheus};
use crate::tools::repository;

pub const FOLDER: &str = "helm/tidemark/dashboards";

pub const WHOLE: &str = "Is it whole?";
pub const FRESH: &str = "How fresh?";
pub const STUCK: &str = "Stuck on what?";

pub struct Dashboards(Vec<Json>);

pub fn list(value: &Json) -> &[Json] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl Dashboards {
    pub fn of(pipeline: &Pipeline) -> Self {
        let filled = |entry: std::io::Result<std::fs::DirEntry>| {
            let text = std::fs::read_to_string(entry.unwrap().path()).unwrap();
            let text = text.replace("$namespace", NAMESPACE).replace("$pipeline", &pipeline.name);
            let text = text.replace("$__range", "10m").replace("$__interval", "1s");
            serde_json::from_str(&text.replace("$__rate_interval", "1m")).unwrap()
        };
        Self(std::fs::read_dir(repository().join(FOLDER)).unwrap().map(filled).collect())
    }

    pub fn panels(&self) -> impl Iterator<Item = &Json> {
        self.0.iter().flat_map(|board| list(&board["panels"])).filter(|panel| panel["type"] != "row")
    }

    pub fn variables(&self) -> impl Iterator<Item = &Json> {
        self.0.iter().flat_map(|board| list(&board["templating"]["list"]))
    }

    fn panel(&self, title: &str) -> &Json {
        self.panels().find(|panel| panel["title"] == title).expect("a panel has that title")
    }

    pub fn query(&self, title: &str) -> &str {
        self.panel(title)["targets"][0]["expr"].as_str().unwrap()
    }

    /// Waits until the panel shows these words.
    pub async fn says(&self, prometheus: &Prometheus, title: &str, words: &str) {
        let mapping = &self.panel(title)["fieldConfig"]["defaults"]["mappings"][0]["options"];
        eventually(&format!("{title:?} says {words:?}"), async || {
            prometheus
                .value(self.query(title))
                .await
                .is_some_and(|value| mapping[value.to_string()]["text"] == words)
        })
        .await;
    }
}
