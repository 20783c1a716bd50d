//! The history behind pins: turned on late, altered, lost, pruned and turned off.

use serde_json::json;
use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::{Client, notes, notes_file};

async fn write(pipeline: &Pipeline, body: &str) -> i64 {
    let upsert = "ON CONFLICT (owner, id) DO UPDATE SET body = excluded.body";
    pipeline.sql(&format!("INSERT INTO notes (owner, id, body) VALUES ('ann', 1, '{body}') {upsert}")).await;
    pipeline.wait().await
}

async fn read(pipeline: &Pipeline, columns: &str, pin: i64) -> Result<String, String> {
    pipeline
        .try_clickhouse(&format!("SELECT {columns} FROM {{db}}.notes_at(watermark = {pin}) ORDER BY id"))
        .await
}

#[tokio::test]
async fn a_history_answers_only_from_where_it_was_seeded_and_follows_the_columns() {
    let pipeline = notes("", "").await;
    let stage = pipeline.run();
    let client = Client::of(&stage, "notes").await;
    let (first, second) = (write(&pipeline, "one").await, write(&pipeline, "two").await);
    assert_mentions(&client.refused("list", json!({"at": second}), 410).await, &["pin_retention"]);

    pipeline.init(&notes_file("pin_retention = '1h'", "")).await;
    let third = write(&pipeline, "three").await;
    assert_eq!(read(&pipeline, "body", second).await.unwrap(), "two");
    assert_mentions(&read(&pipeline, "body", first).await.unwrap_err(), &["Exception: this pin is below"]);

    pipeline.sql("ALTER TABLE notes ADD stars int, DROP draft, ALTER title DROP NOT NULL; UPDATE notes SET stars = 5").await;
    let fourth = pipeline.wait().await;
    assert_eq!(read(&pipeline, "body, stars", third).await.unwrap(), "three\t\\N");
    assert_eq!(read(&pipeline, "body, stars", fourth).await.unwrap(), "three\t5");
    assert_eq!(client.ask("list", json!({"at": fourth})).await["hits"][0]["row"]["stars"], 5);

    let mut last = fourth;
    for lost in ["feed", "history"] {
        pipeline.clickhouse(&format!("DROP TABLE {{db}}.notes__{lost} SYNC")).await;
        let head = write(&pipeline, lost).await;
        assert_ne!(client.send("list", json!({"at": last - 1})).await.0, 200, "{lost}");
        pipeline.ok(&["init"]).await;
        last = write(&pipeline, "later").await;
        assert_eq!(read(&pipeline, "body", head).await.unwrap(), lost);
        assert_mentions(
            &read(&pipeline, "body", third).await.unwrap_err(),
            &["Exception: this pin is below"],
        );
    }

    pipeline.init(&notes_file("", "")).await;
    write(&pipeline, "unpinned").await;
    let tables =
        "SELECT name FROM system.tables WHERE database = '{db}' AND name LIKE 'notes%' ORDER BY name";
    assert_eq!(pipeline.clickhouse(tables).await, "notes\nnotes__exact\nnotes__rows");
}

#[tokio::test]
async fn pruning_keeps_the_pins_from_the_floor_on_and_fails_a_read_that_it_overtakes() {
    let pipeline = notes("pin_retention = '1s'", "").await;
    let _stage = pipeline.run();
    pipeline
        .sql("INSERT INTO notes (owner, id, body) VALUES ('ann', 2, 'still'), ('ann', 3, 'secret')")
        .await;
    let old = write(&pipeline, "old").await;
    pipeline.sql("DELETE FROM notes WHERE id = 3").await;
    let new = write(&pipeline, "new").await;

    let server = pipeline.start_failing(&["serve"], "before_read=1*return(SIGSTOP)");
    let client = Client::of(&server, "notes").await;
    let prune = async {
        server.paused().await;
        eventually("the floor has risen", async || {
            pipeline.tidemark(&["reclaim", "--json"]).await.json()["streams"][0]["pin_floor"] == new
        })
        .await;
        server.resume();
    };
    let (overtaken, ()) = tokio::join!(client.refused("list", json!({"at": old}), 410), prune);
    assert_mentions(&overtaken, &["below the retained history"]);
    assert_eq!(read(&pipeline, "body", new).await.unwrap(), "new\nstill");
    let stored = "SELECT body FROM {db}.notes__history WHERE NOT _deleted ORDER BY id";
    assert_eq!(pipeline.clickhouse(stored).await, "new\nstill");

    pipeline.ok(&["replay", "--from", "earliest"]).await;
    assert_eq!(read(&pipeline, "body", new).await.unwrap(), "new\nstill");
    assert!(read(&pipeline, "body", old).await.is_err());
}
