//! The example values, against a broker and a PostgreSQL that have TLS, and a broker that enforces ACLs.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use rdkafka::admin::{AdminClient, AdminOptions, ConfigSource, ResourceSpecifier};
use rdkafka::client::DefaultClientContext;
use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, Server, Servers, TokenServer, Topic, assert_mentions, grant};

use crate::cluster::{Cluster, items, name, role, selects, text};
use crate::credentials::{Credentials, password};
use crate::release::Release;
use crate::strimzi::{TOPICS, USERS, operate};
use crate::tools::{install, read, repository, run, succeeded};

const STRIMZI: &str = "helm/tidemark/examples/strimzi.yaml";
const HOSTED: &str = "helm/tidemark/examples/hosted-kafka.yaml";
const OAUTH: &str = "helm/tidemark/examples/oauth-kafka.yaml";
const ORDERS: &str = "CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1)";

struct Site {
    cluster: Cluster,
    credentials: Credentials,
    broker: Server,
    postgres: Server,
}

/// The examples share a test because the servers are slow to start.
#[tokio::test]
async fn the_examples_for_strimzi_and_for_a_hosted_kafka_go_live() {
    let mut users = ["init", "producer", "sink", "upkeep", "uninstall"]
        .map(|role| format!("shop-tidemark-{role}"))
        .to_vec();
    users.push("api-key".to_owned());
    let credentials = Credentials::new(Ipv4Addr::LOCALHOST, &users).await;
    let secure = |kind| Server::secure(kind, credentials.folder());
    let (cluster, broker, postgres) = tokio::join!(Cluster::start(), secure("kafka"), secure("postgres"));
    tokio::join!(
        cluster.stand_in_for("kafka.strimzi.io", "KafkaTopic"),
        cluster.stand_in_for("kafka.strimzi.io", "KafkaUser"),
        cluster.stand_in_for("monitoring.coreos.com", "ServiceMonitor"),
        cluster.stand_in_for("monitoring.coreos.com", "PrometheusRule"),
    );
    let site = Site { cluster, credentials, broker, postgres };
    tokio::join!(site.beside_strimzi(), site.with_a_hosted_kafka(), site.with_oauth());
}

/// The example's own file, under the test's name and for one broker.
fn config(example: &str, pipeline: &Pipeline) -> String {
    let example = read(example);
    let block = example.split_once("config: |\n").unwrap().1.lines();
    let lines: Vec<_> = block.take_while(|line| line.is_empty() || line.starts_with(' ')).collect();
    lines
        .join("\n")
        .replace("shop", &pipeline.name)
        .replace("factor = 3", "factor = 1")
        .replace("replicas = 2", "replicas = 1")
}

async fn identities(release: &Release<'_>, resource: &str) -> BTreeMap<String, Json> {
    let objects = release.list(resource).await;
    objects.iter().map(|object| (name(object).to_owned(), object["metadata"]["uid"].clone())).collect()
}

impl Site {
    async fn pipeline(&self) -> Pipeline {
        let (kafka, postgres) = (self.broker.address.clone(), self.postgres.address.clone());
        let pipeline = Pipeline::on(Servers { kafka, postgres, ..Servers::shared() }).await;
        pipeline.sql(ORDERS).await;
        pipeline.configure("[[stream]]\nname = 'orders'\ntable = 'orders'");
        pipeline
    }

    fn brokers(&self, listener: &str) -> Json {
        let address = format!("127.0.0.1:{}", self.broker.port(&format!("{listener}-port")));
        json!({"env": {"TIDEMARK_KAFKA_BROKERS": address}})
    }

    async fn beside_strimzi(&self) {
        let (release, pipeline) =
            tokio::join!(Release::prepare(&self.cluster, "kafka", "helm3"), self.pipeline());
        let Servers { postgres, clickhouse, .. } = &pipeline.servers;
        release
            .secret(
                "tidemark",
                json!({"TIDEMARK_POSTGRES_URL": postgres, "TIDEMARK_CLICKHOUSE_URL": clickhouse}),
            )
            .await;
        release.secret("events-cluster-ca-cert", json!({"ca.crt": self.credentials.read("ca.crt")})).await;
        let mut values = json!({
            "connections": self.brokers("SASL_SSL"),
            "producer": {"replicas": 1},
            "sink": {"replicas": 1},
            "reconciler": {"enabled": false},
            "prometheusRule": {"runbookBaseUrl": "https://docs.example.com/", "alertLabels": {"team": "data"}},
        });
        // No resource may have this stream's name.
        let config = config(STRIMZI, &pipeline) + "\n[[stream]]\nname = 'Old_Orders'\ntable = 'orders'";
        let story = async {
            succeeded(release.apply("install", &[STRIMZI], &config, &values).await);
            pipeline.wait().await;
            succeeded(release.kubelet.running("upkeep")[0].exec(&["check"]).await);
            pipeline.assert_equal("orders", "id").await;
            assert_monitored(&release, &pipeline).await;
            let users = identities(&release, USERS).await;
            assert_eq!(users.len(), 3, "the user that may create topics is gone: {users:?}");

            // With Kafka's own tools, as docs/sizing.md allows where the file sets no number.
            pipeline.topic("orders").grow(5).await;
            let templates = identities(&release, "apps:replicasets").await;
            succeeded(release.apply("upgrade", &[STRIMZI], &config, &values).await);
            assert_eq!(
                identities(&release, USERS).await,
                users,
                "a user that is made again gets a new password"
            );
            assert_eq!(
                identities(&release, "apps:replicasets").await,
                templates,
                "the same values roll nothing"
            );
            self.assert_topics_are_as_declared(&release, 4).await;

            let topics = identities(&release, TOPICS).await;
            succeeded(release.helm("uninstall", &["--wait", "--cascade=foreground"]).await);
            pipeline.sql("INSERT INTO orders VALUES (2)").await;
            values["connections"] = self.brokers("MUTUAL");
            values["strimzi"] = json!({"authentication": "tls"});
            values["init"] = json!({"removeCaptureOnUninstall": true});
            succeeded(release.apply("install", &[STRIMZI], &config, &values).await);
            assert_eq!(identities(&release, TOPICS).await, topics, "deleting a KafkaTopic deletes its topic");
            pipeline.wait().await;
            pipeline.assert_equal("orders", "id").await;
            succeeded(release.helm("uninstall", &["--wait", "--cascade=foreground"]).await);
            let (_, log) = release.kubelet.runs().pop().unwrap().exit.unwrap();
            assert!(log.contains("removed the triggers") && !log.contains("--take-over"), "{log}");
            assert!(release.kubelet.runs().iter().all(|run| run.had_egress));
        };
        tokio::select! {
            () = release.kubelet.during(story) => {}
            never = operate(&release, &self.broker.address, &self.credentials) => match never {},
        }
        pipeline.remove().await;
    }

    /// Strimzi would alter a topic that `init` made if its resource said anything else. It adds partitions, as
    /// this does, and turns a resource unready that asks for fewer than there are.
    async fn assert_topics_are_as_declared(&self, release: &Release<'_>, count: usize) {
        let resources = release.list(TOPICS).await;
        assert_eq!(resources.len(), count);
        for spec in resources.iter().map(|resource| &resource["spec"]) {
            let topic =
                Topic { brokers: self.broker.address.clone(), name: text(&spec["topicName"]).to_owned() };
            let admin: AdminClient<DefaultClientContext> = topic.client().create().unwrap();
            let described =
                admin.describe_configs(&[ResourceSpecifier::Topic(&topic.name)], &AdminOptions::new()).await;
            let entries = described.unwrap().remove(0).unwrap().entries.into_iter();
            let set = entries.filter(|entry| entry.source == ConfigSource::DynamicTopic);
            let settings: Json = set.map(|entry| (entry.name, entry.value)).collect();
            assert_eq!(spec["config"], settings);
            let wanted = spec["partitions"].as_i64().map_or(topic.partitions(), |wanted| wanted as i32);
            assert!(wanted >= topic.partitions(), "Strimzi cannot take partitions away: {spec}");
            if wanted > topic.partitions() {
                topic.grow(wanted).await;
            }
        }
    }

    async fn grant_the_api_key(&self, pipeline: &Pipeline) {
        let rights = [
            ("topic", "Create Read Write DescribeConfigs"),
            ("group", "Read"),
            ("transactional-id", "Write"),
        ];
        let prefix = format!("{}.*", pipeline.name);
        let acls = rights.iter().flat_map(|(kind, operations)| {
            operations.split(' ').map(|operation| ["api-key", kind, &prefix, operation].map(str::to_owned))
        });
        grant(&self.broker.address, &acls.collect::<Vec<_>>()).await;
    }

    async fn most_sinks(&self) -> Json {
        let scalers = "/apis/autoscaling/v2/namespaces/shop/horizontalpodautoscalers";
        self.cluster.list(scalers).await[0]["spec"]["maxReplicas"].clone()
    }

    async fn with_oauth(&self) {
        let (release, pipeline) =
            tokio::join!(Release::prepare(&self.cluster, "oauth", "helm"), self.pipeline());
        self.grant_the_api_key(&pipeline).await;
        let (tokens, authority) =
            (TokenServer::start(self.credentials.folder()), self.credentials.read("ca.crt"));
        let variables = json!({
            "TIDEMARK_POSTGRES_URL": pipeline.servers.postgres,
            "TIDEMARK_CLICKHOUSE_URL": pipeline.servers.clickhouse,
            "TIDEMARK_KAFKA_CA": authority,
        });
        release.secret("tidemark", variables).await;
        release.secret("kafka-client", json!({"secret": password("api-key"), "ca.crt": authority})).await;
        let mut connections = self.brokers("SASL_SSL");
        connections["env"]["TIDEMARK_KAFKA_OAUTH_URL"] = json!(tokens.url);
        connections["env"]["TIDEMARK_KAFKA_OAUTH_CLIENT_ID"] = json!("api-key");
        connections["files"] =
            json!({"TIDEMARK_KAFKA_OAUTH_CA": {"secret": "kafka-client", "key": "ca.crt"}});
        let values = json!({
            "connections": connections,
            "producer": {"replicas": 1},
            "sink": {"replicas": 1},
            "reconciler": {"enabled": false},
        });
        let story = async {
            succeeded(release.apply("install", &[OAUTH], &config(OAUTH, &pipeline), &values).await);
            pipeline.wait().await;
            pipeline.assert_equal("orders", "id").await;
        };
        release.kubelet.during(story).await;
        pipeline.remove().await;
    }

    async fn with_a_hosted_kafka(&self) {
        let (release, pipeline) =
            tokio::join!(Release::prepare(&self.cluster, "shop", "helm"), self.pipeline());
        self.grant_the_api_key(&pipeline).await;
        let authority = self.credentials.read("ca.crt");
        for role in ["init", "producer", "sink", "reconciler", "upkeep"] {
            let mut data = json!({"TIDEMARK_CLICKHOUSE_URL": pipeline.servers.clickhouse});
            if role != "sink" {
                data["TIDEMARK_POSTGRES_URL"] = json!(pipeline.servers.postgres);
            }
            data["TIDEMARK_KAFKA_USER"] = json!("api-key");
            data["TIDEMARK_KAFKA_PASSWORD"] = json!(password("api-key"));
            data["TIDEMARK_KAFKA_CA"] = json!(authority);
            release.secret(&format!("tidemark-{role}"), data).await;
        }
        let bundle = json!({"metadata": {"name": "postgres-ca"}, "data": {"ca.crt": authority}});
        self.cluster.create(&release.path("configmaps"), bundle).await;
        let mut values = json!({
            "connections": self.brokers("SASL_SSL"),
            "pod": {"labels": {"team": "data"}, "nodeSelector": {"pool": "any"}},
            "sink": {
                "pod": {"labels": {"tier": "copy"}, "nodeSelector": {"disk": "ssd"}},
                "autoscaling": {"externalMetrics": [{"name": "lag", "averageValue": "100k"}]},
            },
            "init": {"pod": {"securityContext": {"runAsUser": 1000000}}},
            "strimzi": {"cluster": "events", "topics": true},
        });
        values["init"]["args"] = json!(["--rebuild", "orders"]);
        let story = async {
            succeeded(release.apply("install", &[HOSTED], &config(HOSTED, &pipeline), &values).await);
            succeeded(release.helm("test", &[]).await);
            pipeline.assert_equal("orders", "id").await;
            // This example has other sizes than the defaults.
            self.assert_topics_are_as_declared(&release, 3).await;
            assert_eq!(self.most_sinks().await, 6, "one for each partition");

            values["strimzi"]["partitions"] = json!({"orders": 8});
            let tables =
                "SELECT uuid FROM system.tables WHERE database = '{db}' AND name LIKE 'orders%rows%'";
            let before = pipeline.clickhouse(tables).await;
            succeeded(release.apply("upgrade", &[HOSTED], &config(HOSTED, &pipeline), &values).await);
            self.assert_topics_are_as_declared(&release, 3).await;
            assert_eq!((pipeline.topic("orders").partitions(), self.most_sinks().await), (8, json!(8)));
            assert_eq!(pipeline.clickhouse(tables).await, before, "the standing --rebuild is not repeated");
        };
        release.kubelet.during(story).await;

        for pod in release.kubelet.runs().iter().map(|run| &run.pod) {
            let (labels, nodes) = match role(pod) {
                "sink" => (json!({"team": "data", "tier": "copy"}), json!({"disk": "ssd"})),
                _ => (json!({"team": "data", "tier": null}), json!({"pool": "any"})),
            };
            assert!(selects(&labels, pod) && pod["spec"]["nodeSelector"] == nodes, "{pod}");
        }
        pipeline.remove().await;
    }
}

async fn assert_monitored(release: &Release<'_>, pipeline: &Pipeline) {
    let monitor = &release.get("monitoring.coreos.com:servicemonitors/shop-tidemark").await["spec"];
    let services = release.list("services").await;
    let scraped = services.iter().filter(|service| {
        selects(&monitor["selector"]["matchLabels"], service)
            && service["spec"]["ports"][0]["name"] == monitor["endpoints"][0]["port"]
    });
    assert_eq!(scraped.map(role).collect::<Vec<_>>(), ["producer", "sink"]);

    let rules = &release.get("monitoring.coreos.com:prometheusrules/shop-tidemark").await["spec"];
    let file = pipeline.folder().join("rules.json");
    std::fs::write(&file, rules.to_string()).unwrap();
    let mut promtool = tokio::process::Command::new(install("prometheus").await.join("promtool"));
    succeeded(run(promtool.args(["check", "rules"]).arg(file)).await);
    let rules = items(&rules["groups"][0]["rules"]);
    assert!(rules.iter().any(|rule| rule["alert"].is_string()));
    for rule in rules {
        assert_mentions(
            text(&rule["expr"]),
            &[&format!(r#"namespace="kafka", pipeline="{}""#, pipeline.name)],
        );
        if rule["alert"].is_string() {
            assert_mentions(
                text(&rule["annotations"]["runbook_url"]),
                &["https://docs.example.com/docs/runbook.md#"],
            );
            assert!(rule["labels"]["team"] == "data" && rule["labels"]["severity"].is_string());
        }
    }

    let loaded = release.list("configmaps?labelSelector=grafana_dashboard%3D1").await;
    for file in repository().join("helm/tidemark/dashboards").read_dir().unwrap().map(Result::unwrap) {
        let key = format!("tidemark-{}", file.file_name().display());
        let content = std::fs::read_to_string(file.path()).unwrap();
        assert!(loaded.iter().any(|map| map["data"][&key] == content), "{key}");
    }
}
