//! Reading one's own write in snapshot order, where the watermark may have passed it.

use serde_json::json;
use tidemark_tests::assert_mentions;

use crate::support::*;

#[tokio::test]
async fn at_least_does_not_return_over_a_late_row() {
    let pipeline = with_token().await;
    pipeline.sql("CREATE TABLE notes (owner text, id int, body text, PRIMARY KEY (owner, id))").await;
    pipeline
        .init("[[stream]]\ntable = 'notes'\n[stream.search]\nscope = ['owner']\ntext = ['body']\n[producer]\norder = 'snapshot'")
        .await;
    let run = pipeline.run();
    pipeline.wait().await;
    let (writer, client) = (pipeline.session().await, Client::of(&run, "notes").await);
    let write = format!(
        "BEGIN; INSERT INTO notes VALUES ('ann', 1, 'plum'); SELECT currval('tidemark_{}.outbox_seq_seq')",
        pipeline.name
    );
    let seq: i64 = writer.sql(&write).await.parse().unwrap();
    assert!(pipeline.wait().await > seq);
    assert_mentions(
        &client.refused("list", json!({"at_least": seq, "wait_ms": 50}), 409).await,
        &["still open"],
    );
    writer.sql("COMMIT").await;
    assert_eq!(client.find(json!({"text": "plum", "at_least": seq, "wait_ms": 120_000})).await, [1]);
}
