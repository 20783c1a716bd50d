//! A pass does not empty a copy on its own say.

use serde_json::json;
use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

async fn copied(pipeline: &Pipeline) -> String {
    pipeline.clickhouse("SELECT count() FROM {db}.items").await
}

#[tokio::test]
async fn a_pass_that_would_delete_much_stops_until_it_is_given_the_flag() {
    let (pipeline, _run) = serving(3000, "[reconciler]\nchunk_rows = 100").await;
    unseen(&pipeline, "DELETE FROM items WHERE id <= 500").await;
    let stream = &reconcile(&pipeline, &["--repair"]).await["streams"][0];
    assert_eq!((&stream["repaired"], &stream["braked"]), (&json!(500), &json!(null)));

    unseen(&pipeline, "DELETE FROM items WHERE id BETWEEN 1001 AND 2900; UPDATE items SET v = 'new'").await;
    let printed = pipeline.refused(&["reconcile", "--once", "--repair"]).await;
    assert_eq!(copied(&pipeline).await, "2500");
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items WHERE v = 'new'").await, "600");
    assert_mentions(&printed, &["nothing deleted", "max_delete_share", "--allow-deletes items"]);
    pipeline.problem("--allow-deletes").await;
    pipeline.refused(&["reconcile", "--once", "--repair", "--summary"]).await;

    pipeline.configure(&format!("{ITEMS}[reconciler]\nsummary_interval = '500ms'"));
    let service = pipeline.start(&["reconcile"]);
    let braked = async || service.metric("tidemark_reconciler_braked").await;
    eventually("the service brakes", async || braked().await == 1.0).await;
    assert_eq!(copied(&pipeline).await, "2500");

    let stream = &reconcile(&pipeline, &["--repair", "--allow-deletes"]).await["streams"][0];
    assert_eq!((found(stream), &stream["repaired"]), (json!({"wrongly_alive": 1900}), &json!(1900)));
    pipeline.assert_items_arrive().await;
    assert_clean(&pipeline).await;
    eventually("the service sees that the brake is off", async || braked().await == 0.0).await;
}

#[tokio::test]
async fn hidden_rows_or_an_empty_replacement_table_delete_nothing() {
    let (mut pipeline, _run) = serving(100, "").await;
    pipeline.sql("ALTER TABLE items ENABLE ROW LEVEL SECURITY").await;
    pipeline.wait().await;
    // A role that may read every table, and from which a policy hides every row.
    pipeline.servers.postgres += "?options=-c%20role%3Dpg_read_all_data";
    let report = reconcile(&pipeline, &["--repair", "--allow-deletes"]).await;
    assert_eq!(report["outcome"], "could_not_tell");
    assert_mentions(&report["streams"][0]["error"].to_string(), &["row-level security"]);
    pipeline.servers = pipeline.direct.clone();

    pipeline.sql("DROP TABLE items; CREATE TABLE items (id int PRIMARY KEY, v text)").await;
    pipeline.ok(&["init"]).await;
    assert_mentions(&pipeline.refused(&["reconcile", "--once", "--repair"]).await, &["--allow-deletes"]);
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "0s"]).await, &["--allow-deletes"]);
    assert_eq!(copied(&pipeline).await, "100");
}
