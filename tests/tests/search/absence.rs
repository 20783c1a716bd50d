//! Which rows are absent: soft deletes and expiry, and no others.

use serde_json::json;
use tidemark_tests::{assert_mentions, eventually};

use crate::support::{Client, ids, notes, notes_file, with_token};

const LIVE: &str = "SELECT groupArray(id) FROM (SELECT id FROM {db}.notes ORDER BY id)";

#[tokio::test]
async fn a_soft_deleted_row_is_a_tombstone_and_stays_one() {
    let pipeline = notes("", "guard = false").await;
    pipeline.sql("INSERT INTO notes (owner, id, body, gone) SELECT 'ann', n, 'apple', n = 1 FROM generate_series(1, 3) n").await;
    let stage = pipeline.run();
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse(LIVE).await, "[1,2,3]");
    pipeline.clickhouse("CREATE TABLE {db}.old ENGINE = Memory AS SELECT * FROM {db}.notes__rows").await;

    pipeline.init(&notes_file("soft_delete = 'gone'", "guard = false")).await;
    pipeline.problem("soft_delete").await;
    pipeline.tidemark(&["reconcile", "--once", "--repair"]).await;
    pipeline.sql("UPDATE notes SET gone = true WHERE id = 2").await;
    pipeline.wait().await;
    pipeline.clickhouse("OPTIMIZE TABLE {db}.notes__rows FINAL").await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.notes__rows WHERE body = 'apple'").await, "1");
    // A replay of the first versions alone.
    pipeline.clickhouse("INSERT INTO {db}.notes__rows SELECT * FROM {db}.old").await;
    pipeline.clickhouse("DROP TABLE {db}.old").await;
    assert_eq!(pipeline.clickhouse(LIVE).await, "[3]");
    assert_eq!(Client::of(&stage, "notes").await.find(json!({"text": "apple"})).await, [3]);
    pipeline.ok(&["reconcile", "--once"]).await;

    for content in [
        "(owner, id, _deleted, body) VALUES ('a', 9, true, '')",
        "(owner, id, _deleted, title) VALUES ('a', 9, true, 'x')",
    ] {
        let refusal = pipeline.try_clickhouse(&format!("INSERT INTO {{db}}.notes__rows {content}")).await;
        assert_mentions(&refusal.unwrap_err(), &["tombstone_has_no_content"]);
    }
    pipeline.sql("UPDATE notes SET gone = false WHERE id = 2").await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse(LIVE).await, "[2,3]");
}

#[tokio::test]
async fn an_expired_row_is_absent_everywhere_until_its_expiry_is_cleared() {
    let pipeline = notes("expiry = 'expires_at'\npin_retention = '1h'", "guard = false").await;
    pipeline.clickhouse("SYSTEM STOP MERGES {db}.notes__rows").await;
    let stage = pipeline.run();
    pipeline
        .sql("INSERT INTO notes (owner, id, body) SELECT 'ann', n, 'apple' FROM generate_series(1, 4) n")
        .await;
    pipeline.wait().await;
    // A row that has expired before it is published arrives as a tombstone, so allow longer until one does not.
    let mut pin = 0;
    for seconds in [3, 10, 60] {
        pipeline.sql(&format!("UPDATE notes SET expires_at = now() + '{seconds}s' WHERE id < 4")).await;
        pin = pipeline.wait().await;
        if pipeline.clickhouse("SELECT count() FROM {db}.notes__rows FINAL WHERE _deleted").await == "0" {
            break;
        }
    }
    pipeline.sql("UPDATE notes SET expires_at = NULL WHERE id = 2").await;
    eventually("the rows have expired", async || pipeline.clickhouse(LIVE).await == "[2,4]").await;
    let client = Client::of(&stage, "notes").await;
    assert_eq!(client.find(json!({"text": "apple"})).await, [2, 4]);
    let pinned = client.ask("search", json!({"text": "apple", "at": pin})).await;
    assert_eq!((ids(&pinned), &pinned["dropped"]), (vec![4], &json!({"expired": 3})));
    pipeline.ok(&["reconcile", "--once"]).await;
    pipeline.ok(&["reconcile", "--once", "--summary"]).await;

    pipeline.sql("UPDATE notes SET expires_at = 'infinity' WHERE id = 3").await;
    pipeline.wait().await;
    pipeline.clickhouse("SYSTEM START MERGES {db}.notes__rows").await;
    assert_eq!(pipeline.tidemark(&["reclaim", "--json"]).await.json()["streams"][0]["expired"], 1);
    assert_eq!(
        pipeline.clickhouse("SELECT count() FROM {db}.notes__rows WHERE id = 1 AND NOT _deleted").await,
        "0"
    );
    assert_eq!(
        pipeline.clickhouse(&format!("SELECT count() FROM {{db}}.notes_at(watermark = {pin})")).await,
        "4"
    );
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    assert_eq!(pipeline.clickhouse(LIVE).await, "[2,3,4]");
}

#[tokio::test]
async fn a_row_whose_key_has_a_far_date_is_read_from_unmerged_parts() {
    let pipeline = with_token().await;
    pipeline
        .sql(
            "CREATE TABLE prices (owner text, id int, until date, body text, PRIMARY KEY (owner, id, until))",
        )
        .await;
    let search = "[stream.search]\nscope = ['owner']\ntext = ['body']\nguard = false";
    pipeline.init(&format!("[[stream]]\nname = 'prices'\ntable = 'prices'\n{search}")).await;
    pipeline.clickhouse("SYSTEM STOP MERGES {db}.prices__rows").await;
    let stage = pipeline.run();
    // One part spans the others, so ClickHouse would cut the table for its threads at one of their keys.
    pipeline.sql("INSERT INTO prices SELECT 'ann', unnest('{1,6}'::int[]), '2020-01-01', 'apple'").await;
    pipeline.wait().await;
    for id in 2..6 {
        pipeline.sql(&format!("INSERT INTO prices VALUES ('ann', {id}, 'infinity', 'apple')")).await;
        pipeline.wait().await;
    }
    assert_eq!(pipeline.clickhouse("SELECT sum(id) FROM {db}.prices SETTINGS max_threads = 2").await, "21");
    let found = Client::of(&stage, "prices").await.find(json!({"text": "apple"})).await;
    assert_eq!(found, [1, 2, 3, 4, 5, 6]);
    pipeline.ok(&["reconcile", "--once"]).await;
}
