//! What the chart accepts and refuses, and that its reference is complete. None of it needs a cluster.

use std::collections::BTreeSet;

use serde_json::{Map, Value as Json, json};
use tidemark_tests::assert_mentions;

use crate::cluster::text;
use crate::tools::{Helm, read, repository, succeeded};

const ROLES: [&str; 6] = ["init", "producer", "sink", "reconciler", "search", "upkeep"];
const CONFIG: &str = "name = 'shop'\n[[stream]]\nname = 'orders'\ntable = 'orders'\n";

fn schema() -> Json {
    serde_json::from_str(&read("helm/tidemark/values.schema.json")).unwrap()
}

fn resolve<'a>(schema: &'a Json, node: &'a Json) -> &'a Json {
    node["$ref"].as_str().map_or(node, |reference| schema.pointer(&reference[1..]).unwrap())
}

#[tokio::test]
async fn the_defaults_and_every_example_pass_both_linters() {
    for version in ["helm", "helm3"] {
        let helm = Helm::new(version, "").await;
        succeeded(helm.run(&["lint", "--strict", Helm::CHART]).await);
        for example in repository().join("helm/tidemark/examples").read_dir().unwrap() {
            let values = format!("--values={}", example.unwrap().path().display());
            succeeded(
                helm.run(&["lint", "--strict", Helm::CHART, &values, "--set=image.repository=test"]).await,
            );
        }
    }
}

/// Values with a key `typo_N_` in every object that the schema describes. Labels and the like take any key, but only text.
fn with_typos(schema: &Json, node: &Json, count: &mut usize) -> Option<Json> {
    let node = resolve(schema, node);
    if node["type"] == "array" {
        return Some(json!([with_typos(schema, &node["items"], count)?]));
    }
    if node["type"] != "object" {
        return None;
    }
    *count += 1;
    let mut object = Map::from_iter([(format!("typo_{count}_"), json!([]))]);
    for (key, child) in node["properties"].as_object().into_iter().flatten() {
        object.extend(with_typos(schema, child, count).map(|value| (key.clone(), value)));
    }
    for child in node["patternProperties"].as_object().into_iter().flat_map(Map::values) {
        object.extend(with_typos(schema, child, count).map(|value| ("TIDEMARK_KAFKA_CA".to_owned(), value)));
    }
    Some(object.into())
}

#[tokio::test]
async fn an_unknown_key_is_refused_at_every_level() {
    let (helm, schema, mut count) = (Helm::new("helm", "").await, schema(), 0);
    let values = with_typos(&schema, &schema, &mut count).unwrap();
    assert!(values["sink"]["pod"]["affinity"]["nodeAffinity"].is_object());
    let refusal = helm.run(&["template", Helm::CHART, "--values", &helm.file("values.json", &values)]).await;
    assert_ne!(refusal.code, 0);
    let accepted: Vec<_> = (1..=count).filter(|n| !refusal.stderr.contains(&format!("typo_{n}_"))).collect();
    assert!(accepted.is_empty(), "typos {accepted:?} were accepted in {values}");
}

#[tokio::test]
async fn a_mistake_is_named_and_no_credential_is_taken_or_shown() {
    let helm = Helm::new("helm", "").await;
    let with_env = |variable: &str, value: &str| json!({"sink": {"connections": {"env": {variable: value}}}});
    for (mistake, named) in [
        (json!({"image": {"repository": ""}}), "image.repository is empty"),
        (json!({"config": ""}), "--set-file config="),
        (json!({"config": "tidemark.toml"}), "pass the file's text"),
        (json!({"config": "name = 'shop'"}), "[[stream]]"),
        (json!({"config": CONFIG.replace("shop", "my shop")}), "cannot name a pipeline"),
        (json!({"connections": {"secret": ""}}), "set connections.secret"),
        (json!({"search": {"enabled": true}}), "[stream.search]"),
        (json!({"strimzi": {"topics": true}}), "strimzi.cluster is empty"),
        (json!({"strimzi": {"partitions": {"orders": 8}}}), "needs strimzi.topics"),
        (json!({"strimzi": {"cluster": "a", "topics": true, "partitions": {"odrers": 8}}}), "odrers"),
        (with_env("TIDEMARK_KAFKA_OAUTH_CLIENT_SECRET", "hunter2"), "TIDEMARK_KAFKA_OAUTH_CLIENT_SECRET"),
        (json!({"sink": {"autoscaling": {"enabled": true, "maxReplicas": 1}}}), "below minReplicas"),
        (with_env("TIDEMARK_KAFKA_PASSWORD", "hunter2"), "TIDEMARK_KAFKA_PASSWORD"),
        (with_env("TIDEMARK_CLICKHOUSE_URL", "https://me:hunter2@host"), "move it to a Secret"),
        (
            json!({"config": format!("{CONFIG}[kafka.properties]\nsasl.password = 'hunter2'")}),
            "sasl.password",
        ),
    ] {
        let right =
            json!({"image": {"repository": "test"}, "config": CONFIG, "connections": {"secret": "test"}});
        let (right, wrong) = (helm.file("right.json", right), helm.file("wrong.json", &mistake));
        let refusal = helm.run(&["template", Helm::CHART, "--values", &right, "--values", &wrong]).await;
        assert!(refusal.code != 0 && !refusal.text().contains("hunter2"), "{mistake}: {}", refusal.text());
        assert_mentions(&refusal.stderr, &[named]);
    }
}

/// Argo CD up to 3.3.2 compares the whole annotation with `post-delete`.
#[tokio::test]
async fn all_that_the_uninstall_job_needs_is_a_post_delete_hook_and_no_other() {
    let helm = Helm::new("helm", "").await;
    let values = ["--values=helm/tidemark/examples/strimzi.yaml", "--set=image.repository=test"];
    let arguments =
        [&["template", Helm::CHART, "--set=init.removeCaptureOnUninstall=true"][..], &values].concat();
    let rendered = succeeded(helm.run(&arguments).await);
    let mut kinds = Vec::new();
    for resource in rendered.split("\n---\n").filter(|resource| resource.contains("post-delete")) {
        assert_mentions(resource, &["helm.sh/hook: post-delete\n"]);
        kinds.extend(resource.lines().find_map(|line| line.strip_prefix("kind: ")));
    }
    kinds.sort();
    assert_eq!(kinds, ["Job", "KafkaUser", "NetworkPolicy"]);
}

/// The values that need a row. Kubernetes' own types, and what each role shares, get one row each.
fn settings(schema: &Json, node: &Json, path: &str, found: &mut BTreeSet<String>) {
    let is_opened = matches!(path, "connections" | "pod") || node["$ref"].is_null();
    match resolve(schema, node)["properties"].as_object().filter(|_| is_opened && !path.starts_with("pod.")) {
        Some(children) if path != "connections.env" => {
            for (key, child) in children {
                let is_shared =
                    ROLES.contains(&path) && matches!(&**key, "connections" | "pod" | "resources");
                let path = format!("{}.{key}", if is_shared { "ROLE" } else { path });
                settings(schema, child, path.trim_start_matches('.'), found);
            }
        }
        _ => _ = found.insert(path.to_owned()),
    }
}

#[tokio::test]
async fn the_reference_lists_every_value_with_its_default() {
    let (schema, docs, mut expected) = (schema(), read("docs/kubernetes.md"), BTreeSet::new());
    settings(&schema, &schema, "", &mut expected);
    let table = docs.split("\n## ").find(|section| section.starts_with("Values")).unwrap();
    let rows: Vec<Vec<_>> = table
        .lines()
        .filter(|line| line.starts_with("| `"))
        .map(|row| row.split('|').skip(1).collect())
        .collect();
    let listed = rows.iter().flat_map(|row| row[0].split('`').skip(1).step_by(2)).map(str::to_owned);
    assert_eq!(listed.collect::<BTreeSet<_>>(), expected);

    // A chart that only prints its values reads values.yaml as Helm does.
    let helm = Helm::new("helm", "").await;
    let chart = helm.file("chart/Chart.yaml", "{apiVersion: v2, name: values, version: 0.0.0}");
    helm.file("chart/values.yaml", read("helm/tidemark/values.yaml"));
    helm.file("chart/templates/values.yaml", "{{ toJson .Values }}");
    let printed = succeeded(helm.run(&["template", chart.trim_end_matches("Chart.yaml")]).await);
    let defaults: Json = serde_json::from_str(&printed[printed.find('{').unwrap()..]).unwrap();
    for row in rows {
        let path = row[0].split('`').nth(1).unwrap();
        let default = match defaults.pointer(&format!("/{}", path.replace('.', "/"))) {
            Some(Json::String(text)) if !text.is_empty() => text.clone(),
            Some(value @ (Json::Bool(_) | Json::Number(_))) if *value != 0 => value.to_string(),
            _ => continue,
        };
        assert_eq!(row[1].trim(), format!("`{default}`"), "{path}");
    }
    for role in ROLES {
        let [cpu, memory, limit] = ["/requests/cpu", "/requests/memory", "/limits/memory"]
            .map(|amount| text(defaults[role]["resources"].pointer(amount).unwrap()));
        assert_mentions(&docs, &[&format!("| `{role}` | {cpu} | {memory} | {limit} |")]);
    }
}

#[tokio::test]
async fn the_network_policy_lets_each_stage_reach_the_servers_that_it_uses() {
    let helm = Helm::new("helm", "").await;
    let ports = [("postgres", 5432), ("kafka", 9092), ("clickhouse", 8123)];
    let egress: Map<_, _> = ports
        .iter()
        .map(|(server, port)| ((*server).to_owned(), json!([{"ports": [{"port": port}]}])))
        .collect();
    let values = json!({
        "image": {"repository": "test"}, "config": CONFIG, "connections": {"secret": "test"},
        "networkPolicy": {"enabled": true, "egress": egress},
    });
    let rendered =
        succeeded(helm.run(&["template", Helm::CHART, "--values", &helm.file("values.json", &values)]).await);
    let reached = |stage: &str| {
        let is_its =
            |it: &&str| it.contains("kind: NetworkPolicy") && it.contains(&format!("component: {stage}\n"));
        let policy = rendered.split("\n---\n").find(is_its).unwrap();
        ports.map(|(_, port)| policy.contains(&format!("port: {port}")))
    };
    // The reconciler reads Kafka to close a hole.
    assert_eq!(["producer", "sink", "reconciler"].map(reached), [[true; 3], [false, true, true], [true; 3]]);
}
