//! The guard, while the copy is behind PostgreSQL.

use serde_json::json;
use tidemark_tests::{Proxy, assert_mentions};

use crate::support::{Client, NONE, ids, notes, notes_file};

const STREAM: &str = "pin_retention = '1h'\nsoft_delete = 'gone'\nexpiry = 'expires_at'";

#[tokio::test]
async fn what_postgres_no_longer_vouches_for_is_withheld_and_counted() {
    let mut pipeline = notes(STREAM, "temporary = 'draft'").await;
    pipeline
        .sql("INSERT INTO notes (owner, id, body, embedding, draft) SELECT 'ann', n, 'apple', '{1,2}', n = 9 FROM generate_series(1, 9) n")
        .await;
    let stage = pipeline.run();
    let pin = pipeline.wait().await;
    stage.stop().await;
    pipeline
        .sql(
            "DELETE FROM notes WHERE id = 1; UPDATE notes SET gone = true WHERE id = 2; \
             UPDATE notes SET expires_at = now() WHERE id = 3; UPDATE notes SET draft = true WHERE id = 4; \
             UPDATE notes SET body = 'pear' WHERE id = 5; UPDATE notes SET embedding = '{2,1}' WHERE id = 6; \
             UPDATE notes SET expires_at = 'infinity' WHERE id = 7",
        )
        .await;
    let proxy = Proxy::to(&pipeline.direct.postgres).await;
    pipeline.servers.postgres = proxy.url.clone();
    let server = pipeline.start(&["serve"]);
    let client = Client::of(&server, "notes").await;

    let now = client.ask("search", json!({"text": "apple"})).await;
    assert_eq!(ids(&now), [7, 8]);
    assert_eq!(
        now["dropped"],
        json!({"missing": 1, "deleted": 1, "expired": 1, "temporary": 1, "superseded": 2})
    );
    let then = client.ask("search", json!({"text": "apple", "at": pin})).await;
    assert_eq!(ids(&then), [5, 6, 7, 8]);
    assert_eq!(then["dropped"], json!({"missing": 1, "deleted": 1, "expired": 1, "temporary": 1}));
    assert_eq!(client.walk(json!({"limit": 2})).await.len(), 4);
    let keys = json!({"keys": [{"id": 8}, {"id": 1}, {"id": 7}]});
    assert_eq!(ids(&client.ask("get", keys.clone()).await), [8, 7]);

    proxy.set_up(false);
    assert_mentions(
        &client.refused("get", keys.clone(), 503).await,
        &["guard_unavailable", "none is admitted"],
    );
    proxy.set_up(true);
    assert_eq!(ids(&client.ask("get", keys).await), [8, 7]);
}

#[tokio::test]
async fn row_level_security_has_the_last_word() {
    let pipeline = notes("", "").await;
    pipeline
        .sql(
            "INSERT INTO notes (owner, id, title, body) VALUES ('ann', 1, '', 'apple'), ('ann', 2, 'sealed', 'apple'), \
             ('bob', 3, '', 'apple'); ALTER TABLE notes ENABLE ROW LEVEL SECURITY; \
             CREATE POLICY own ON notes USING (owner = current_setting('app.owner') AND title <> 'sealed')",
        )
        .await;
    // A role that every server has, that may read all tables, and that policies apply to.
    let settings = "guard_role = 'pg_read_all_data'\nguard_settings = { 'app.owner' = 'owner' }";
    pipeline.init(&notes_file("", settings)).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    let client = Client::of(&stage, "notes").await;
    let answer = client.ask("search", json!({"text": "apple"})).await;
    assert_eq!((ids(&answer), &answer["dropped"]), (vec![1], &json!({"missing": 1})));
    assert_eq!(client.find(json!({"text": "apple", "scope": {"owner": "bob"}})).await, [3]);
    assert_eq!(client.find(json!({"text": "apple", "scope": {"owner": "ann\0"}})).await, NONE);
}
