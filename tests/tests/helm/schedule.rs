//! A release with patterns, whose CronJob captures a table that is made later.

use serde_json::json;
use tidemark_tests::{Pipeline, eventually};

use crate::cluster::{Cluster, items, name, text};
use crate::release::Release;
use crate::strimzi::{TOPICS, USERS};

#[tokio::test]
async fn the_scheduled_init_captures_a_later_table_and_strimzi_follows_the_files_names() {
    let (cluster, pipeline) = tokio::join!(Cluster::start(), Pipeline::new());
    let release = Release::prepare(&cluster, "shop", "helm").await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text)").await;
    let servers = &pipeline.servers;
    let variables = json!({
        "TIDEMARK_POSTGRES_URL": servers.postgres, "TIDEMARK_KAFKA_BROKERS": servers.kafka, "TIDEMARK_CLICKHOUSE_URL": servers.clickhouse,
    });
    release.secret("tidemark", variables).await;
    let tables = "[[tables]]\ninclude = ['public.*']\n";
    pipeline.configure(tables);
    let config = format!("name = '{}'\n{tables}", pipeline.name);
    let mut values = json!({
        "connections": {"secret": "tidemark"}, "init": {"schedule": "0 0 29 2 *"}, "networkPolicy": {"enabled": true},
        "producer": {"replicas": 1}, "sink": {"replicas": 1}, "reconciler": {"enabled": false},
    });
    let story = async {
        let installed = release.apply("install", &[], &config, &values).await;
        assert_eq!(installed.code, 0, "{}", installed.text());
        pipeline.sql("CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)").await;
        let scheduled = release.get("batch:cronjobs/shop-tidemark-tables").await;
        let job = json!({"metadata": {"name": "due"}, "spec": scheduled["spec"]["jobTemplate"]["spec"]});
        cluster.create(&release.path("batch:jobs"), job).await;
        eventually("the job succeeds", async || {
            release.get("batch:jobs/due").await["status"]["succeeded"] == 1
        })
        .await;
        pipeline.wait().await;
        pipeline.assert_equal("later", "id").await;
        // The hook's own policy is gone by now.
        release.get("networking.k8s.io:networkpolicies/shop-tidemark-tables").await;
    };
    release.kubelet.during(story).await;

    for kind in ["KafkaTopic", "KafkaUser"] {
        cluster.stand_in_for("kafka.strimzi.io", kind).await;
    }
    values["strimzi"] = json!({"cluster": "events", "topics": true, "users": true});
    let config = format!(
        "{config}[[stream]]\ntable = 'public.items'\ntopic = 'sales.v1'\n[kafka]\ntopic_template = 'prod.{{stream}}.v2'"
    );
    let [config, values] =
        [("tidemark.toml", config), ("values.json", values.to_string())].map(|(file, text)| {
            let path = pipeline.folder().join(format!("helm-{file}"));
            std::fs::write(&path, text).unwrap();
            path.display().to_string()
        });
    let config = format!("--set-file=config={config}");
    let arguments = [
        crate::tools::Helm::CHART,
        "--no-hooks",
        "--set=image.repository=test",
        &config,
        "--values",
        &values,
    ];
    let upgraded = release.helm("upgrade", &arguments).await;
    assert_eq!(upgraded.code, 0, "{}", upgraded.text());
    let mut topics: Vec<_> =
        release.list(TOPICS).await.iter().map(|it| text(&it["spec"]["topicName"]).to_owned()).collect();
    topics.sort();
    assert_eq!(topics, ["prod._progress.v2", "prod._schemas.v2", "sales.v1"]);
    let users = release.list(USERS).await;
    let user =
        users.iter().find(|user| name(user) == "shop-tidemark-tables").expect("the CronJob has a user");
    let acls = items(&user["spec"]["authorization"]["acls"])
        .iter()
        .map(|acl| &acl["resource"])
        .filter(|it| it["type"] == "topic");
    let acls: Vec<_> = acls.map(|it| format!("{} {}", text(&it["patternType"]), text(&it["name"]))).collect();
    assert_eq!(acls, ["prefix prod.", "literal sales.v1", "prefix prod._", "literal prod._schemas.v2"]);
}
