//! `examples/chat`, driven as its application would.

use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, assert_mentions};

use crate::support::{Client, chat, hits};

async fn change(pipeline: &Pipeline, sql: &str, op: &str) {
    let queue = "INSERT INTO outbox (tenant_id, user_id, kind, record_id, projection_version, op)";
    let row =
        format!("SELECT tenant_id, user_id, kind, record_id, projection_version, '{op}' FROM documents");
    pipeline.sql(&format!("{sql}; {queue} {row}")).await;
}

#[tokio::test]
async fn a_vector_of_other_text_or_another_space_is_never_served() {
    let pipeline = chat("").await;
    let stage = pipeline.run();
    let client = Client::of(&stage, "documents").await;
    let ask = async |mut request: Json| {
        request["scope"] = json!({"user_id": "ann"});
        client.ask("search", request).await
    };
    let near = async || hits(&ask(json!({"vector": [1, 0, 0], "space": "hashed-words"})).await).len();
    let embed = |space: &str| {
        format!(
            "DELETE FROM embeddings; INSERT INTO embeddings SELECT tenant_id, user_id, kind, record_id, '{space}', \
             embedding_input_hash, '{{1,0,0}}' FROM documents"
        )
    };
    let insert = "INSERT INTO documents (tenant_id, user_id, kind, record_id, body) VALUES ('__BASE__', 'ann', 'message', 'm1', 'apple')";
    change(&pipeline, &format!("{insert}; {}", embed("hashed-words")), "upsert").await;
    pipeline.wait().await;
    assert_eq!(near().await, 1);

    // The outbox has yet to hear of it, so only the guard knows.
    pipeline.sql("UPDATE documents SET body = 'pear', projection_version = 2").await;
    assert_eq!(ask(json!({"vector": [1, 0, 0]})).await["dropped"], json!({"superseded": 1}));
    for (sql, expected) in [("SELECT".to_owned(), 0), (embed("another"), 0), (embed("hashed-words"), 1)] {
        change(&pipeline, &sql, "upsert").await;
        pipeline.wait().await;
        assert_eq!((near().await, hits(&ask(json!({"text": "pear"})).await).len()), (expected, 1), "{sql}");
    }
    let short = json!({"scope": {"user_id": "ann"}, "vector": [1, 0]});
    assert_mentions(&client.refused("search", short, 400).await, &["2 dimensions", "have 3"]);

    change(&pipeline, "UPDATE documents SET deleted_at = now(), projection_version = 3", "tombstone").await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.documents").await, "0");
    pipeline.ok(&["reconcile", "--once"]).await;
}
