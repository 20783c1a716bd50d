//! One run in which everything goes wrong, and then every panel has something to show.

use std::collections::BTreeSet;

use rdkafka::Offset;
use serde_json::json;
use tidemark_tests::{Pipeline, Proxy, Stage, assert_mentions, eventually};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::broker;
use crate::dashboards::{Dashboards, STUCK, WHOLE, list};
use crate::prometheus::{NAMESPACE, Prometheus, RULES};
use crate::search::{Client, notes};
use crate::tools::{install, read};
use crate::upkeep::{tamper, unseen};

const SETTINGS: &str = "[kafka]\npartitions = 1\n[producer]\nflush_interval = '30ms'\nmax_row_bytes = '1KiB'\n\
     [reconciler]\nsummary_interval = '500ms'\nfull_interval = '1s'";

async fn insert(pipeline: &Pipeline, first: u32, last: u32) {
    let rows = format!("SELECT 'ann', n, 'apple', '{{1,0}}' FROM generate_series({first}, {last}) n");
    pipeline.sql(&format!("INSERT INTO notes (owner, id, body, embedding) {rows}")).await;
}

#[tokio::test]
async fn every_panel_has_data_after_a_run_with_every_kind_of_trouble() {
    let mut pipeline = notes("pin_retention = '1h'", SETTINGS).await;
    let (clickhouse, postgres) =
        (Proxy::to(&pipeline.direct.clickhouse).await, Proxy::to(&pipeline.direct.postgres).await);
    // The sink and the reconciler are each cut off, until the test has seen what they would mend.
    clickhouse.set_up(false);
    postgres.set_up(false);
    let [producer, server] = ["produce", "serve"].map(|stage| pipeline.start(&[stage]));
    (pipeline.servers.clickhouse, pipeline.servers.postgres) = (clickhouse.url.clone(), postgres.url.clone());
    let sink = pipeline.start(&["sink"]);
    pipeline.servers.clickhouse = pipeline.direct.clickhouse.clone();
    let reconciler = pipeline.start(&["reconcile"]);
    pipeline.servers = pipeline.direct.clone();
    let (pipeline, stages) = (&pipeline, [&producer, &server, &sink, &reconciler]);
    let (prometheus, boards) = (&Prometheus::scraping(&stages).await, &Dashboards::of(pipeline));
    boards.says(prometheus, STUCK, "ClickHouse").await;
    prometheus.until(r#"tidemark_stage_failing{stage="reconciler", cause="postgresql"} == 1"#).await;

    insert(pipeline, 1, 30).await;
    prometheus.until("tidemark_published_watermark >= 30").await;
    broker::expire(&pipeline.topic("notes"), Offset::End).await;
    let open = pipeline.session().await;
    open.sql("BEGIN; INSERT INTO notes (owner, id) VALUES ('ann', 31)").await;
    insert(pipeline, 32, 40).await;
    clickhouse.set_up(true);
    boards.says(prometheus, WHOLE, "No: holes").await;
    boards.says(prometheus, STUCK, "An open transaction").await;
    open.sql("COMMIT").await;

    postgres.set_up(true);
    boards.says(prometheus, WHOLE, "Yes").await;
    boards.says(prometheus, STUCK, "Not stuck").await;
    pipeline.ok(&["pause", "notes"]).await;
    boards.says(prometheus, STUCK, "A stream is suspended").await;
    pipeline.ok(&["resume", "notes"]).await;
    boards.says(prometheus, STUCK, "Not stuck").await;
    tamper(pipeline, "notes", "UPDATE body = 'tampered' WHERE id = 40").await;
    prometheus.until(r#"ALERTS{alertname="TidemarkDriftFound", alertstate="firing"}"#).await;
    prometheus.until("increase(tidemark_repairs_total[1h]) > 0").await;

    // A pass that waited out the outage would then rest for ten times as long.
    postgres.set_up(false);
    // While ClickHouse is away from the sink, the copy still has a row that the guard withholds.
    clickhouse.set_up(false);
    pipeline.sql("DELETE FROM notes WHERE id = 1").await;
    insert(pipeline, 41, 45).await;
    let client = Client::of(&server, "notes").await;
    assert_eq!(client.ask("search", json!({"text": "apple", "limit": 50})).await["dropped"]["missing"], 1);
    for _ in 0..2 {
        // A status that is not counted from 0 needs two scrapes to have a rate.
        client.refused("search", json!({}), 400).await;
        let refused =
            server.metric(r#"tidemark_search_requests_total{operation="search",status="400"}"#).await;
        prometheus.until(&format!(r#"tidemark_search_requests_total{{status="400"}} == {refused}"#)).await;
    }
    pipeline.ok(&["backfill", "notes", "--where", "1 / (id - 20) = 1"]).await;
    prometheus.until("tidemark_consumer_lag_offsets >= 6").await;
    boards.says(prometheus, WHOLE, "No: a load failed").await;
    clickhouse.set_up(true);

    pipeline.sql("UPDATE notes SET body = repeat('x', 5000) WHERE id = 2").await;
    boards.says(prometheus, WHOLE, "No: parked rows").await;
    assert_eq!(client.ask("list", json!({})).await["degraded"][0]["missing"], "pin");
    pipeline.ok(&["backfill", "notes", "--where", "id > 40"]).await;
    unseen(pipeline, "DELETE FROM notes WHERE id > 10 AND id <= 40").await;
    postgres.set_up(true);
    boards.says(prometheus, WHOLE, "No: rows differ").await;
    prometheus.until("tidemark_reconciler_braked == 1 and on () tidemark_consumer_lag_offsets == 0").await;

    postgres.set_up(false);
    pipeline.sql("SELECT setval('{schema}.outbox_seq_seq', 1)").await;
    prometheus.until(r#"ALERTS{alertname="TidemarkHistoryLost", alertstate="firing"}"#).await;
    prometheus.until("tidemark_resyncs_owed > 0").await;

    assert_every_panel_draws(prometheus, boards).await;
    assert_variables_find(prometheus, boards, pipeline).await;
    // Its series is there only while a stream is suspended.
    pipeline.ok(&["pause", "notes"]).await;
    assert_rules_and_docs_fit(prometheus).await;
    for stage in stages {
        assert_well_named(stage).await;
    }
}

async fn assert_every_panel_draws(prometheus: &Prometheus, boards: &Dashboards) {
    let mut seen = BTreeSet::new();
    for panel in boards.panels().filter(|panel| seen.insert(panel["targets"].to_string())) {
        eventually(&format!("every query of {} has data, and not all of it 0", panel["title"]), async || {
            let mut lines = Vec::new();
            for target in list(&panel["targets"]) {
                lines.push(prometheus.history(target["expr"].as_str().unwrap()).await);
            }
            lines.iter().all(|line| !line.is_empty()) && lines.concat().iter().any(|value| *value > 0.0)
        })
        .await;
    }
    assert!(!seen.is_empty());
}

async fn assert_variables_find(prometheus: &Prometheus, boards: &Dashboards, pipeline: &Pipeline) {
    let mut found = BTreeSet::new();
    for variable in boards.variables().filter(|variable| variable["type"] == "query") {
        let query = variable["query"].as_str().unwrap().strip_prefix("query_result").unwrap();
        let answer = prometheus.api("query", &[("query", query)]).await;
        found.insert(
            answer["result"][0]["metric"][variable["name"].as_str().unwrap()].as_str().unwrap().to_owned(),
        );
    }
    assert_eq!(found, BTreeSet::from([NAMESPACE.to_owned(), pipeline.name.clone()]));
}

/// The rules' own tests make up their series, and so would not notice a metric being renamed.
async fn assert_rules_and_docs_fit(prometheus: &Prometheus) {
    let (rules, docs) = (read(RULES), read("docs/monitoring.md"));
    let words = rules.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
    for name in words.filter(|word| word.contains("tidemark_")).collect::<BTreeSet<_>>() {
        prometheus.until(&format!(r#"count({name}{{namespace="{NAMESPACE}", pipeline!=""}})"#)).await;
    }
    for rule in list(&prometheus.api("rules", &[]).await["groups"][0]["rules"]) {
        assert_eq!(rule["health"], "ok", "{rule}");
    }
    let exported = prometheus.api("metadata", &[]).await;
    for name in exported.as_object().unwrap().keys().filter_map(|name| name.strip_prefix("tidemark_")) {
        assert!(["`", "{"].iter().any(|end| docs.contains(&format!("`{name}{end}"))), "the docs lack {name}");
    }
}

async fn assert_well_named(stage: &Stage) {
    let (_, scrape) = stage.get("/metrics").await;
    assert_mentions(&scrape, &["tidemark_stage_ready{"]);
    let mut promtool = Command::new(install("prometheus").await.join("promtool"));
    let mut promtool =
        promtool.args(["check", "metrics"]).stdin(std::process::Stdio::piped()).spawn().unwrap();
    promtool.stdin.take().unwrap().write_all(scrape.as_bytes()).await.unwrap();
    assert!(promtool.wait().await.unwrap().success());
}
