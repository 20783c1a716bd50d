//! A pinned read never changes, and a pin that cannot be answered in full is an error.

use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, Proxy, Trap, assert_mentions, eventually};

use crate::support::{Client, NONE, WORDS, hits, ids, notes, notes_file};

async fn everything_at(pipeline: &Pipeline, client: &Client, pin: i64) -> Json {
    json!([
        client.ask("get", json!({"keys": [{"id": 1}, {"id": 2}], "at": pin})).await,
        client.ask("search", json!({"text": "fruit", "vector": [1, 0], "at": pin})).await,
        client.walk(json!({"limit": 1, "at": pin})).await,
        pipeline
            .clickhouse(&format!("SELECT id, body FROM {{db}}.notes_at(watermark = {pin}) ORDER BY id"))
            .await,
        client.ask("search", json!({"text": "fruit apple pear", "any": true, "at": pin})).await,
        client.walk(json!({"newest_first": true, "filters": {"id": {"lt": 4}}, "limit": 1, "at": pin})).await,
    ])
}

#[tokio::test]
async fn a_pin_holds_through_a_crash_new_writes_replay_repair_and_merges() {
    holds("").await;
}

#[tokio::test]
async fn so_do_the_scores_and_highlights_of_words() {
    holds(WORDS).await;
}

async fn holds(search: &str) {
    let pipeline = notes("pin_retention = '1h'", &format!("{search}guard = false")).await;
    for table in ["rows", "history"] {
        pipeline.clickhouse(&format!("SYSTEM STOP MERGES {{db}}.notes__{table}")).await;
    }
    let (_sink, server) = (pipeline.start(&["sink"]), pipeline.start(&["serve"]));
    let (producer, client) = (pipeline.start(&["produce"]), Client::of(&server, "notes").await);
    pipeline
        .sql("INSERT INTO notes (owner, id, body) SELECT 'ann', n, 'fruit' FROM generate_series(2, 4) n")
        .await;
    pipeline.wait().await;
    producer.stop().await;

    pipeline
        .sql("INSERT INTO notes (owner, id, body, embedding) VALUES ('ann', 1, 'fruit apple', '{1,0}')")
        .await;
    pipeline.start_failing(&["produce"], "after_kafka_commit=return(SIGKILL)").exited().await;
    let _producer = pipeline.start(&["produce"]);
    let first = pipeline.wait().await;
    pipeline.sql("UPDATE notes SET body = 'fruit pear', embedding = NULL WHERE id = 1").await;
    let pin = pipeline.wait().await;
    let (at_first, at_pin) =
        (everything_at(&pipeline, &client, first).await, everything_at(&pipeline, &client, pin).await);
    assert_eq!(at_first[3], "1\tfruit apple\n2\tfruit\n3\tfruit\n4\tfruit");
    assert_eq!(at_pin[3], "1\tfruit pear\n2\tfruit\n3\tfruit\n4\tfruit");
    assert_eq!(hits(&at_pin[0])[0]["row"]["body"], "fruit pear");
    let page = client.ask("list", json!({"limit": 1})).await;
    assert_eq!((&page["pinned"], &page["watermark"]), (&json!(true), &json!(pin)));

    let check = async |step: &str| {
        let head = pipeline.wait().await;
        assert_eq!(everything_at(&pipeline, &client, first).await, at_first, "{step}");
        assert_eq!(everything_at(&pipeline, &client, pin).await, at_pin, "{step}");
        assert_eq!(
            client.walk(json!({"cursor": page["cursor"]})).await,
            at_pin[2].as_array().unwrap()[1..],
            "{step}"
        );
        assert_eq!(client.find(json!({"text": "apple", "at": first})).await, [1], "{step}");
        for at in [None, Some(head)] {
            assert_eq!(client.find(json!({"text": "apple", "at": at})).await, NONE, "{step}");
            assert_eq!(client.find(json!({"vector": [1, 0], "at": at})).await, NONE, "{step}");
            assert_eq!(client.find(json!({"text": "fruit", "at": at})).await, [4, 5, 1], "{step}");
        }
        let matching =
            format!("SELECT count() FROM {{db}}.notes_at(watermark = {head}) WHERE body = 'fruit apple'");
        assert_eq!(pipeline.clickhouse(&matching).await, "0", "{step}");
    };
    pipeline
        .sql("DELETE FROM notes WHERE id = 2; UPDATE notes SET body = NULL WHERE id = 3; INSERT INTO notes (owner, id, body) VALUES ('ann', 5, 'fruit')")
        .await;
    check("new writes").await;
    pipeline.ok(&["replay", "--from", "earliest"]).await;
    check("a replay").await;
    // The same seq published again with other content, as a failed Kafka transaction could leave it.
    pipeline
        .clickhouse("INSERT INTO {db}.notes__rows SELECT * REPLACE ('fruit apple' AS body, _offset + 1000 AS _offset) FROM {db}.notes__rows WHERE id = 1")
        .await;
    check("a second publication").await;
    for table in ["rows", "history"] {
        pipeline.clickhouse(&format!("SYSTEM START MERGES {{db}}.notes__{table}")).await;
        pipeline.clickhouse(&format!("OPTIMIZE TABLE {{db}}.notes__{table} FINAL")).await;
    }
    pipeline.clickhouse("ALTER TABLE {db}.notes__rows DELETE WHERE id = 4 SETTINGS mutations_sync = 2").await;
    assert_eq!(pipeline.tidemark(&["reconcile", "--once", "--repair"]).await.code, 1);
    pipeline.ok(&["reclaim"]).await;
    check("merges, a repair and a reclaim").await;

    let next = pipeline.wait().await + 1;
    assert_mentions(&client.refused("list", json!({"at": next}), 409).await, &["above the served watermark"]);
    let view = pipeline.try_clickhouse(&format!("SELECT * FROM {{db}}.notes_at(watermark = {next})")).await;
    assert_mentions(&view.unwrap_err(), &["Exception: this pin is above"]);
    assert_mentions(
        &client.refused("list", json!({"at_least": next, "wait_ms": 50}), 409).await,
        &["not_served"],
    );
    let (own_write, _) = tokio::join!(
        client.ask("search", json!({"text": "plum", "at_least": next, "wait_ms": 120_000})),
        pipeline.sql("INSERT INTO notes (owner, id, body) VALUES ('ann', 6, 'plum')")
    );
    assert_eq!(ids(&own_write), [6]);
}

#[tokio::test]
async fn watermarks_between_a_parked_row_and_its_repair_stay_unpinnable() {
    let pipeline = notes("pin_retention = '1h'", "").await;
    pipeline.configure(&(notes_file("pin_retention = '1h'", "") + "[producer]\nmax_row_bytes = '1KiB'"));
    let stage = pipeline.run();
    pipeline.sql("INSERT INTO notes (owner, id) VALUES ('ann', 1), ('ann', 2)").await;
    let (before, client) = (pipeline.wait().await, Client::of(&stage, "notes").await);
    pipeline.sql("UPDATE notes SET body = repeat('x', 5000) WHERE id = 1").await;
    let parked = before + 1;
    let live = client.ask("list", json!({"at_least": parked, "wait_ms": 120_000})).await;
    assert_eq!((ids(&live), &live["whole"], &live["pinned"]), (vec![2], &json!(false), &json!(false)));
    assert_eq!(live["degraded"][0]["missing"], "pin");

    pipeline.sql("UPDATE notes SET body = 'small' WHERE id = 1").await;
    let repaired = client.ask("list", json!({"at_least": parked + 1, "wait_ms": 120_000})).await;
    assert_eq!(
        (ids(&repaired), &repaired["whole"], &repaired["pinned"]),
        (vec![1, 2], &json!(true), &json!(true))
    );
    assert_mentions(&client.refused("list", json!({"at": parked}), 410).await, &["lost or parked"]);
    let view =
        pipeline.try_clickhouse(&format!("SELECT count() FROM {{db}}.notes_at(watermark = {parked})")).await;
    assert_mentions(&view.unwrap_err(), &["Exception: an event up to this pin"]);
    assert_eq!(ids(&client.ask("list", json!({"at": before})).await), [1, 2]);

    // A hole over the first write, as the sink records it and the reconciler closes it.
    let hole = |mended_at: i64| {
        format!(
            "INSERT INTO {{db}}._tidemark_holes SELECT 'notes', toString(uuid), 0, 0, 1, {mended_at} \
             FROM system.tables WHERE database = '{{db}}' AND name = 'notes__rows'"
        )
    };
    pipeline.clickhouse(&hole(0)).await;
    client.refused("list", json!({"at": parked + 1}), 410).await;
    pipeline.clickhouse(&hole(parked + 1)).await;
    client.refused("list", json!({"at": before}), 410).await;
    client.ask("list", json!({"at": parked + 1})).await;
}

#[tokio::test]
async fn a_pin_over_a_hole_is_refused_until_a_replay_has_filled_it_and_is_never_short() {
    let mut pipeline = notes("pin_retention = '1h'", "guard = false").await;
    let (_producer, sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.sql("INSERT INTO notes (owner, id) SELECT 'ann', n FROM generate_series(1, 20) n").await;
    let before = pipeline.wait().await;
    sink.stop().await;
    pipeline.sql("DELETE FROM notes WHERE id > 2").await;
    pipeline.published().await;
    pipeline.skip_as_hole("notes").await;
    let _sink = pipeline.start(&["sink"]);
    pipeline.served().await;

    let proxy = Proxy::to(&pipeline.direct.clickhouse).await;
    pipeline.servers.clickhouse = proxy.url.clone();
    let server = pipeline.start(&["serve"]);
    pipeline.servers = pipeline.direct.clone();
    let client = Client::of(&server, "notes").await;
    let live = client.ask("list", json!({})).await;
    assert_eq!((hits(&live).len(), &live["whole"], &live["pinned"]), (20, &json!(false), &json!(false)));
    let over = json!({"at": live["watermark"]});
    assert_mentions(&client.refused("list", over.clone(), 410).await, &["lost or parked"]);
    assert_eq!(hits(&client.ask("list", json!({"at": before})).await).len(), 20);

    // The rows are read while the hole is open, and the books once it is closed.
    proxy.set_trap(Some(Trap::Hold("last_mended")));
    let fill = async {
        eventually("the rows have been read", async || proxy.has_passed("AS lowest")).await;
        pipeline.ok(&["replay", "--from", "earliest"]).await;
        pipeline.wait().await;
        proxy.set_trap(None);
    };
    let (raced, ()) = tokio::join!(client.send("list", over.clone()), fill);
    // On a slow machine the held request may have timed out, which is no wrong answer.
    assert!(raced.0 == 503 || ids(&raced.1) == [1, 2], "{raced:?}");
    assert_eq!(ids(&client.ask("list", over).await), [1, 2]);
}
