//! An outbox that the application writes.

use tidemark_tests::{Pipeline, assert_mentions, eventually};

const FILE: &str = "
[[stream]]
name = 'documents'
table = 'documents'
key = ['tenant', 'id']
outbox_key = ['tenant', 'record']

[outbox]
table = 'app.events'
seq = 'position'
op = 'op'
";

#[tokio::test]
async fn an_applications_outbox_is_followed_through_a_view_and_left_as_it_is() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE heads (tenant text, id int, title text, PRIMARY KEY (tenant, id)); CREATE TABLE bodies (id int, body text);
             CREATE VIEW documents AS SELECT tenant, id, title, body FROM heads LEFT JOIN bodies USING (id);
             CREATE SCHEMA app; CREATE TABLE app.events (position bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
                 tenant text NOT NULL, record int NOT NULL, version int NOT NULL, op text NOT NULL);
             INSERT INTO heads VALUES ('t', 1, 'old'); INSERT INTO app.events VALUES (DEFAULT, 't', 1, 1, 'from long ago')",
        )
        .await;
    pipeline.configure(FILE);
    assert_mentions(&pipeline.refused(&["init"]).await, &["\"version\"", "[outbox.fill]"]);
    pipeline.init(&format!("{FILE}[outbox.fill]\nversion = -1")).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    assert_eq!(
        pipeline.sql("SELECT tenant, record, version, op FROM app.events WHERE position = 2").await,
        "t\t1\t-1\tupsert"
    );

    let event = |id: i32, op: &str| format!("INSERT INTO app.events VALUES (DEFAULT, 't', {id}, 1, '{op}');");
    for step in [
        format!("INSERT INTO heads VALUES ('t', 2, 'new'); {}", event(2, "upsert")),
        format!("INSERT INTO bodies VALUES (2, 'joined'); {}", event(2, "upsert")),
        format!("DELETE FROM heads WHERE id = 1; {}", event(1, "tombstone")),
    ] {
        pipeline.sql(&step).await;
        pipeline.wait().await;
        pipeline.assert_equal("documents", "tenant, id, title, body").await;
    }

    pipeline.sql(&format!("UPDATE heads SET title = 'behind the unknown op'; {}", event(2, "purge"))).await;
    assert_mentions(&pipeline.problem("unknown op").await, &["\"purge\"", "delete_ops"]);
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "0s"]).await, &["unknown op"]);
    stage.logs("unknown op").await;
    assert_eq!(pipeline.clickhouse("SELECT title FROM {db}.documents").await, "new");
    pipeline.init(&format!("{FILE}delete_ops = ['purge']\n[outbox.fill]\nversion = -1")).await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.documents").await, "0");

    stage.stop().await;
    pipeline.ok(&["uninstall"]).await;
    assert_eq!(
        pipeline
            .sql("SELECT count(*), (SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal) FROM app.events")
            .await,
        "6\t0"
    );
}

#[tokio::test]
async fn one_outbox_serves_several_streams_and_is_trimmed_when_asked() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE items (id int PRIMARY KEY, v text); CREATE TABLE users (id uuid PRIMARY KEY);
             CREATE TABLE outbox (seq bigserial PRIMARY KEY, kind text NOT NULL, id text NOT NULL, at timestamptz NOT NULL)",
        )
        .await;
    pipeline
        .init(
            "[[stream]]\nname = 'items'\ntable = 'items'\noutbox_value = 'Item'\n[[stream]]\nname = 'users'\ntable = 'users'\n\
             [outbox]\ntable = 'outbox'\nstream = 'kind'\ntime = 'at'\ntrim = true",
        )
        .await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    pipeline
        .sql(
            "INSERT INTO items VALUES (7, 'a'); INSERT INTO users VALUES (gen_random_uuid());
             INSERT INTO outbox (kind, id, at) VALUES ('Item', '7', now()), ('Unrelated', 'x', now());
             INSERT INTO outbox (kind, id, at) SELECT 'users', upper(id::text), now() FROM users",
        )
        .await;
    pipeline.assert_items_arrive().await;
    pipeline.assert_equal("users", "id").await;
    eventually("the outbox is trimmed", async || pipeline.sql("SELECT count(*) FROM outbox").await == "0")
        .await;

    pipeline.sql("UPDATE items SET v = 'b'; INSERT INTO outbox (kind, id, at) VALUES ('Item', 'seven', now()), ('Item', '7', now())").await;
    assert_mentions(
        &pipeline.refused(&["wait", "--timeout", "2m"]).await,
        &["[\"seven\"]", "is parked", "invalid syntax"],
    );
    pipeline.assert_equal("items", "id, v").await;
}
