//! Everything that says whether the copy is whole says the same.

use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, Stage, assert_mentions, eventually};

use crate::support::*;

const SEARCHED: &str = "[stream.search]\nscope = ['id']\ntext = ['v']\nguard = false\n";

async fn in_clickhouse(pipeline: &Pipeline, stream: &str) -> String {
    let sql =
        format!("SELECT whole, verdict, reasons FROM {{db}}._tidemark_served WHERE stream = '{stream}'");
    pipeline.clickhouse(&sql).await
}

/// Waits until ClickHouse has `verdict` with `reason`, and then asks all the others once.
async fn assert_all_say(pipeline: &Pipeline, sink: &Stage, verdict: &str, reason: &str) {
    let is_whole = verdict == "whole";
    eventually(&format!("the view says {verdict} for {reason}"), async || {
        let said = in_clickhouse(pipeline, "items").await;
        said.starts_with(&format!("{}\t{verdict}\t", u8::from(is_whole))) && said.contains(reason)
    })
    .await;
    let status = pipeline.status().await;
    assert_eq!([&status["verdict"], &status["streams"][0]["verdict"]], [verdict; 2], "{status:#}");
    assert_eq!(status["whole"], is_whole);
    assert_mentions(&status["streams"][0]["reasons"].to_string(), &[reason]);
    assert_eq!(pipeline.tidemark(&["wait", "--timeout", "0s"]).await.code, i32::from(!is_whole));
    let line = match verdict {
        "whole" => "ok    the copy is whole",
        "behind" => "warn  the copy is behind",
        _ => "FAIL  the copy is whole",
    };
    assert_mentions(&pipeline.tidemark(&["check"]).await.stdout, &[line]);
    assert_eq!(
        sink.metric(&format!("tidemark_verdict{{stream=\"items\",verdict=\"{verdict}\"}}")).await,
        1.0
    );
    assert_eq!(
        pipeline.tidemark(&["search", "items", "--scope", "id=1", "--json"]).await.json()["whole"],
        is_whole
    );
}

#[tokio::test]
async fn a_disabled_trigger_a_resync_and_the_brake_read_the_same_everywhere() {
    let (pipeline, run) = serving(100, SEARCHED).await;
    assert_eq!(in_clickhouse(&pipeline, "items").await, "1\twhole\t[]");
    assert_all_say(&pipeline, &run, "whole", "").await;

    pipeline.sql("ALTER TABLE items DISABLE TRIGGER USER; DELETE FROM items WHERE id > 10").await;
    assert_all_say(&pipeline, &run, "not_whole", "uncaptured").await;
    pipeline.ok(&["init"]).await;
    assert_all_say(&pipeline, &run, "behind", "resync").await;
    pipeline.refused(&["reconcile", "--once", "--repair"]).await;
    assert_all_say(&pipeline, &run, "not_whole", "braked").await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["is not whole", "--allow-deletes items"]);

    reconcile(&pipeline, &["--repair", "--allow-deletes"]).await;
    pipeline.assert_items_arrive().await;
    assert_eq!(in_clickhouse(&pipeline, "items").await, "1\twhole\t[]");
}

#[tokio::test]
async fn a_first_load_is_not_whole_however_fresh_its_watermark() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text)").await;
    insert_items(&pipeline, 1, 100_000).await;
    pipeline.init(&format!("{ITEMS}{SEARCHED}[producer]\nload_rows_per_second = 100")).await;
    assert_all_say(&pipeline, &pipeline.run(), "behind", "load").await;
}

#[tokio::test]
async fn inserts_that_clickhouse_refuses_are_named_with_its_own_error() {
    let pipeline = Pipeline::with_items().await;
    let limit = "ALTER TABLE {db}.items__rows MODIFY SETTING max_parts_in_total";
    pipeline.clickhouse(&format!("{limit} = 0")).await;
    insert_items(&pipeline, 1, 3).await;
    let _run = pipeline.run();
    assert_mentions(&pipeline.problem("Too many parts").await, &["stream items is suspended"]);
    let status = pipeline.status().await;
    assert_eq!((&status["whole"], &status["verdict"]), (&json!(false), &json!("not_whole")));
    assert_mentions(&status["stuck_on"].to_string(), &["Too many parts"]);
    for command in [&["wait", "--timeout", "1s"][..], &["check"]] {
        assert_mentions(&pipeline.refused(command).await, &["Too many parts"]);
    }
    assert!(!in_clickhouse(&pipeline, "items").await.starts_with('1'));
    pipeline.clickhouse(&format!("{limit} = 1000")).await;
    pipeline.assert_items_arrive().await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn the_view_is_as_of_the_last_moment_whose_changes_it_has() {
    let (pipeline, _run) = serving(3, "").await;
    let now = "SELECT (extract(epoch FROM clock_timestamp()) * 1000)::int8";
    let as_of = async || -> i64 {
        pipeline
            .clickhouse("SELECT toUnixTimestamp64Milli(as_of) FROM {db}._tidemark_served")
            .await
            .parse()
            .unwrap()
    };
    let idle: i64 = pipeline.sql(now).await.parse().unwrap();
    eventually("it moves with no change to carry", async || as_of().await > idle).await;

    let writer = pipeline.session().await;
    writer.sql("BEGIN; INSERT INTO items VALUES (4, 'open')").await;
    let withheld: i64 =
        pipeline.sql(&format!("INSERT INTO items VALUES (5, 'v'); COMMIT; {now}")).await.parse().unwrap();
    let observed_at = || {
        let manifests = pipeline.topic("_progress").records();
        manifests.last().and_then(|last| last.json()["heartbeat"]["observed_at"].as_i64()).unwrap_or(0)
    };
    eventually("later heartbeats are out", async || observed_at() > withheld + 2000).await;
    assert!(as_of().await <= withheld);
    assert_eq!(pipeline.status().await["verdict"], "behind");
    writer.sql("COMMIT").await;
    eventually("it moves again", async || as_of().await > withheld).await;
    pipeline.assert_equal("items", "id, v").await;
}

#[tokio::test]
async fn a_copy_that_is_no_longer_fed_says_so() {
    let (pipeline, run) = serving(3, "").await;
    pipeline.init("[[stream]]\nname = 'renamed'\ntable = 'items'").await;
    assert_eq!(in_clickhouse(&pipeline, "items").await, "0\tnot_whole\t['not_fed']");
    pipeline.wait().await;
    assert_eq!(in_clickhouse(&pipeline, "renamed").await, "1\twhole\t[]");
    assert_mentions(&in_clickhouse(&pipeline, "items").await, &["0\tnot_whole\t['not_fed'"]);
    run.stop().await;
    pipeline.ok(&["uninstall"]).await;
    assert_mentions(&in_clickhouse(&pipeline, "renamed").await, &["0\tnot_whole\t['not_fed'"]);
}

#[tokio::test]
async fn capture_that_a_renamed_pipeline_left_behind_is_named() {
    let old = Pipeline::with_items().await;
    let mut new = Pipeline::new().await;
    new.servers.postgres = old.servers.postgres.clone();
    new.init(ITEMS).await;
    let _run = new.run();
    new.wait().await;
    assert_mentions(&new.problem(&old.name).await, &["also captures public.items", "tidemark uninstall"]);
    assert_mentions(&new.ok(&["check"]).await, &["also captures public.items"]);
    let producer = old.start(&["produce"]);
    eventually("a neighbour that runs is no problem", async || {
        new.status().await["clean"] == Json::Bool(true)
    })
    .await;
    producer.stop().await;
    old.ok(&["uninstall"]).await;
    assert_clean(&new).await;
    new.ok(&["uninstall", "--drop-data"]).await;
}

#[tokio::test]
async fn a_resync_that_the_reconciler_is_refused_names_the_refusal() {
    let (mut pipeline, _run) = serving(3, "").await;
    let role = format!("{}_reconcile", pipeline.name);
    pipeline
        .sql(&format!(
            "CREATE ROLE {role}; GRANT USAGE ON SCHEMA {{schema}} TO {role}; GRANT ALL ON ALL TABLES IN SCHEMA {{schema}} TO {role};
             GRANT USAGE ON {{schema}}.outbox_seq_seq TO {role}; TRUNCATE items"
        ))
        .await;
    pipeline.servers.postgres += &format!("?options=-c%20role%3D{role}");
    let _reconciler = pipeline.start(&["reconcile"]);
    pipeline.servers = pipeline.direct.clone();
    assert_mentions(&pipeline.problem("the reconciler fails").await, &["permission denied for table items"]);
    assert_eq!(pipeline.status().await["verdict"], "not_whole");
    assert_mentions(
        &pipeline.refused(&["wait", "--timeout", "0s"]).await,
        &["permission denied for table items"],
    );
    pipeline.sql(&format!("GRANT SELECT ON items TO {role}")).await;
    pipeline.assert_items_arrive().await;
}
