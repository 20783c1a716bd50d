//! A release from its install to its removal.

use std::collections::BTreeSet;

use reqwest::Method;
use serde_json::{Value as Json, json};
use tidemark_tests::{HTTP, Pipeline, assert_mentions, eventually};

use crate::cluster::{Cluster, name, role, selects};
use crate::kubelet::Run;
use crate::release::Release;
use crate::tools::succeeded;

const STAGES: [&str; 4] = ["producer", "sink", "reconciler", "search"];
const TOKEN: &str = "a-token-for-search";

struct Story<'a> {
    cluster: &'a Cluster,
    release: &'a Release<'a>,
    pipeline: &'a Pipeline,
    config: String,
    values: Json,
}

#[tokio::test]
async fn a_release_is_installed_drained_upgraded_rolled_back_and_removed_without_losing_a_row() {
    let (cluster, pipeline) = tokio::join!(Cluster::start(), Pipeline::new());
    let release = Release::prepare(&cluster, "shop", "helm").await;
    for table in ["items", "later"] {
        pipeline.sql(&format!("CREATE TABLE {table} (id int PRIMARY KEY, v text)")).await;
        pipeline.sql(&format!("INSERT INTO {table} VALUES (1, 'apple'), (2, 'pear')")).await;
    }
    let servers = &pipeline.servers;
    let mut variables = json!({"TIDEMARK_CLICKHOUSE_URL": servers.clickhouse});
    release.secret("for-the-sink", variables.clone()).await;
    variables["TIDEMARK_POSTGRES_URL"] = json!(servers.postgres);
    release.secret("tidemark", variables).await;
    release.secret("search", json!({"token": TOKEN})).await;
    // As Windows saves it.
    let config = format!(
        "\u{feff}name = '{}'\r\n[[stream]]\nname = 'items'\ntable = 'items'\n[stream.search]\nscope = []\ntext = ['v']\n",
        pipeline.name
    );
    let values = json!({
        "connections": {
            "secret": "tidemark",
            "env": {"TIDEMARK_KAFKA_BROKERS": servers.kafka},
            "files": {"TIDEMARK_SEARCH_TOKEN": {"secret": "search", "key": "token"}},
        },
        // The rollback must not repeat these arguments.
        "init": {"args": ["--drop-data"], "retries": 0, "removeCaptureOnUninstall": true},
        "sink": {"connections": {"secret": "for-the-sink"}},
        "search": {"enabled": true, "replicas": 1},
        "networkPolicy": {"enabled": true},
    });
    let story = Story { cluster: &cluster, release: &release, pipeline: &pipeline, config, values };
    let telling = async {
        story.install().await;
        story.ask_the_services().await;
        story.evict_the_leader().await;
        story.upgrade_with_a_mistake().await;
        story.add_a_stream_and_roll_back().await;
        story.uninstall().await;
    };
    release.kubelet.during(telling).await;
}

impl Story<'_> {
    fn stages(&self) -> Vec<Run> {
        STAGES.iter().flat_map(|stage| self.release.kubelet.running(stage)).collect()
    }

    /// The stages' pods that are not on their way out.
    async fn pods(&self) -> BTreeSet<String> {
        let pods = self.release.list("pods").await;
        let staying = pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        staying.filter(|pod| STAGES.contains(&role(pod))).map(|pod| name(pod).to_owned()).collect()
    }

    async fn a_change_arrives(&self) {
        self.pipeline.sql("INSERT INTO items SELECT max(id) + 1, 'plum' FROM items").await;
        self.pipeline.configure("[[stream]]\nname = 'items'\ntable = 'items'");
        self.pipeline.assert_items_arrive().await;
    }

    async fn install(&self) {
        succeeded(self.release.apply("install", &[], &self.config, &self.values).await);
        succeeded(self.release.helm("test", &[]).await);
        self.pipeline.assert_equal("items", "id, v").await;
        let runs = self.release.kubelet.runs();
        assert_eq!(runs[0].container()["args"][0], "init");
        let tests = runs.iter().filter(|run| name(&run.pod).contains("-test-"));
        assert_eq!(tests.map(|run| &run.container()["args"][0]).collect::<Vec<_>>(), ["check", "wait"]);
        assert_eq!(self.pods().await.len(), 6);
        for run in self.stages() {
            let has = |part| run.environment.keys().any(|variable| variable.contains(part));
            let stage = role(&run.pod);
            assert_eq!(has("POSTGRES"), stage != "sink", "{stage}");
            assert_eq!(has("KAFKA"), stage != "search", "{stage}");
            assert_eq!(has("TOKEN"), stage == "search", "{stage}");
        }
        let status = self.release.kubelet.running("upkeep")[0].exec(&["status"]).await;
        assert_mentions(&succeeded(status), &["items"]);
    }

    async fn ask_the_services(&self) {
        let runs = self.release.kubelet.runs();
        let mut answered = 0;
        for service in self.release.list("services").await {
            let port = &service["spec"]["ports"][0]["targetPort"];
            for run in runs.iter().filter(|run| selects(&service["spec"]["selector"], &run.pod)) {
                let (request, expected) = if name(&service) == "shop-tidemark-search" {
                    let request = HTTP.post(run.url(port, "/v1/streams/items/search")).bearer_auth(TOKEN);
                    (request.json(&json!({"text": "pea"})), "pear")
                } else {
                    (HTTP.get(run.url(port, "/metrics")), "tidemark_stage_ready")
                };
                assert_mentions(&request.send().await.unwrap().text().await.unwrap(), &[expected]);
                answered += 1;
            }
        }
        assert_eq!(answered, 7, "the metrics of six pods, and one search");
    }

    async fn evict(&self, run: &Run) -> u16 {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(&run.pod)}});
        let path = self.release.path(&format!("pods/{}/eviction", name(&run.pod)));
        self.cluster.send(Method::POST, &path, &eviction).await.0
    }

    /// As when a node is drained and no other has room.
    async fn evict_the_leader(&self) {
        let kubelet = &self.release.kubelet;
        let holder = self.pipeline.sql("SELECT leader FROM {schema}.pipeline").await;
        let (leaders, standbys): (Vec<_>, Vec<_>) = kubelet
            .running("producer")
            .into_iter()
            .partition(|run| holder.ends_with(&format!(" {}", run.pid)));
        kubelet.is_cordoned.set(true);
        eventually("the budget lets the leader go", async || self.evict(&leaders[0]).await == 201).await;
        eventually("the leader has left", async || kubelet.running("producer").len() == 1).await;
        assert_eq!(self.evict(&standbys[0]).await, 429, "the budget keeps the last producer");
        self.a_change_arrives().await;
        kubelet.is_cordoned.set(false);
        eventually("there is a new standby", async || kubelet.running("producer").len() == 2).await;
    }

    async fn upgrade_with_a_mistake(&self) {
        let before = self.pods().await;
        let mistaken = format!("{}[sink]\nbatch_rose = 5\n", self.config);
        assert_ne!(self.release.apply("upgrade", &[], &mistaken, &self.values).await.code, 0);
        let (_, log) = self.release.kubelet.runs().pop().unwrap().exit.unwrap();
        assert_mentions(&log, &["batch_rose"]);
        assert_eq!(self.release.list("batch:jobs").await.len(), 1, "the Job stays, for its log");
        assert_eq!(self.pods().await, before);
        assert_eq!(self.release.get("configmaps/shop-tidemark").await["data"]["tidemark.toml"], self.config);
    }

    async fn add_a_stream_and_roll_back(&self) {
        let before = self.pods().await;
        let config = format!("{}[[stream]]\nname = 'later'\ntable = 'later'\n", self.config);
        succeeded(self.release.apply("upgrade", &[], &config, &self.values).await);
        eventually("every pod is a new one", async || self.pods().await.is_disjoint(&before)).await;
        self.a_change_arrives().await;
        self.pipeline.assert_equal("later", "id, v").await;

        // Only the hook is of interest: a second roll would show nothing new.
        self.release.kubelet.is_cordoned.set(true);
        succeeded(self.release.helm("rollback", &["1"]).await);
        assert_eq!(self.pipeline.sql("SELECT name FROM {schema}.streams").await, "items");
        self.pipeline.assert_equal("later", "id, v").await;
    }

    async fn uninstall(&self) {
        succeeded(self.release.helm("uninstall", &["--wait", "--cascade=foreground"]).await);
        eventually("every stage has stopped", async || self.stages().is_empty()).await;
        for run in self.release.kubelet.runs() {
            assert!(run.had_egress, "{} started before its NetworkPolicy", name(&run.pod));
            if STAGES.contains(&role(&run.pod)) {
                let (status, log) = run.exit.unwrap();
                assert!(status.success() && log.contains("draining"), "{status}:\n{log}");
            }
        }
        for resource in ["apps:deployments", "batch:jobs", "networking.k8s.io:networkpolicies", "configmaps"]
        {
            eventually(&format!("no {resource} are left"), async || {
                self.release.list(resource).await.is_empty()
            })
            .await;
        }
        assert_eq!(self.pipeline.sql("SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal").await, "0");
        self.pipeline.assert_equal("items", "id, v").await;
        self.pipeline.assert_equal("later", "id, v").await;
        assert!(!self.pipeline.topic("items").records().is_empty());
    }
}
