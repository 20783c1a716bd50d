//! Search finds archived rows, which the guard cannot find in PostgreSQL.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn the_guard_admits_an_archived_row_unless_it_was_deleted_erased_or_has_a_policy() {
    let pipeline = with_token().await;
    pipeline
        .sql(
            "CREATE TABLE notes (owner text, id int, body text, PRIMARY KEY (owner, id)) PARTITION BY RANGE (id);
             CREATE TABLE old PARTITION OF notes FOR VALUES FROM (0) TO (10); CREATE TABLE new PARTITION OF notes DEFAULT;
             INSERT INTO notes SELECT 'ann', id, 'apple' FROM unnest('{1, 2, 3, 11}'::int[]) id UNION ALL SELECT 'bob', 4, 'apple'",
        )
        .await;
    let file = "[[stream]]\ntable = 'notes'\narchive = true\npin_retention = '1h'\n[stream.search]\nscope = ['owner']\ntext = ['body']\n";
    pipeline.init(file).await;
    let run = pipeline.run();
    let (pin, client) = (pipeline.wait().await, Client::of(&run, "notes").await);
    pipeline.sql("DELETE FROM notes WHERE id = 1").await;
    pipeline.wait().await;
    pipeline.sql("DROP TABLE old").await;
    pipeline.wait().await;
    pipeline.ok(&["archive", "erase", "notes", "--where", "id = 2"]).await;
    assert_eq!(client.find(json!({"text": "apple"})).await, [3, 11]);
    assert_eq!(client.find(json!({"text": "apple", "at": pin})).await, [3, 11]);

    pipeline.sql("ALTER TABLE notes ADD stars int NOT NULL DEFAULT 5").await;
    pipeline.wait().await;
    assert_eq!(client.find(json!({"text": "apple", "filters": {"stars": 5}})).await, [11]);

    // PostgreSQL no longer has the text to work the words out from.
    pipeline.init(&format!("{file}{WORDS}")).await;
    let pin = pipeline.wait().await;
    for at in [None, Some(pin)] {
        assert_eq!(client.find(json!({"text": "apples", "at": at})).await, [3, 11]);
    }

    let role = format!("{}_reader", pipeline.name);
    pipeline
        .sql(&format!(
            "CREATE ROLE {role}; GRANT SELECT ON notes TO {role}; ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON notes USING (id > 3)"
        ))
        .await;
    pipeline.init(&format!("{file}guard_role = '{role}'")).await;
    pipeline.wait().await;
    assert_eq!(client.find(json!({"text": "apple"})).await, [11]);
}
