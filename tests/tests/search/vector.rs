//! The vector arm, and its fusion with the text arm.

use serde_json::json;
use tidemark_tests::assert_mentions;

use crate::support::{Client, NOTES, hits, ids, notes, notes_file, with_token};

#[tokio::test]
async fn the_nearest_live_vectors_of_the_scope_are_found_behind_any_number_of_others() {
    let pipeline = notes("pin_retention = '1h'", "space = 'toy'\nguard = false").await;
    pipeline.clickhouse("SYSTEM STOP MERGES {db}.notes__rows").await;
    pipeline.clickhouse("SYSTEM STOP MERGES {db}.notes__history").await;
    pipeline
        .sql(
            "INSERT INTO notes (owner, id, embedding) SELECT owner, n, '{1,0}' \
             FROM generate_series(100, 199) n, unnest(ARRAY['ann', 'bob']) owner; \
             INSERT INTO notes (owner, id, body, embedding) SELECT 'ann', n, 'n' || n || '.', ARRAY[1, 11 - n] \
             FROM generate_series(1, 10) n; \
             INSERT INTO notes (owner, id, embedding) VALUES ('ann', 20, '{0,0}'), ('ann', 21, '{NaN,1}'), \
             ('ann', 22, '{1,NULL}'), ('ann', 23, '{1,0,0}'), ('ann', 24, NULL)",
        )
        .await;
    let stage = pipeline.run();
    pipeline.wait().await;
    pipeline
        .sql(
            "DELETE FROM notes WHERE owner = 'ann' AND id >= 160; \
             UPDATE notes SET embedding = CASE WHEN id < 130 THEN '{-1,0}'::real[] END WHERE owner = 'ann' AND id >= 100",
        )
        .await;
    let (pin, client) = (pipeline.wait().await, Client::of(&stage, "notes").await);
    for at in [None, Some(pin)] {
        let answer =
            client.ask("search", json!({"vector": [3e38, 0], "space": "toy", "limit": 10, "at": at})).await;
        assert_eq!(ids(&answer), [10, 9, 8, 7, 6, 5, 4, 3, 2, 1]);
        assert!((hits(&answer)[0]["score"].as_f64().unwrap() - 0.5f64.sqrt()).abs() < 1e-6);
    }
    assert_eq!(client.find(json!({"vector": [1, 0], "limit": 200})).await.len(), 40);

    let fused = client.ask("search", json!({"vector": [1, 0], "text": "n8.", "limit": 3})).await;
    assert_eq!(ids(&fused), [8, 10, 9]);
    assert_eq!(hits(&fused)[0]["ranks"], json!({"text": 1, "vector": 3}));

    for (request, flaw) in [
        (json!({"vector": [1, 0, 0, 0], "text": "n8."}), "4 dimensions"),
        (json!({"vector": [1, 0], "space": "other"}), "embedding space"),
        (json!({"vector": [0, 0]}), "all zeros"),
    ] {
        assert_mentions(&client.refused("search", request, 400).await, &[flaw]);
    }
    pipeline
        .sql("INSERT INTO notes (owner, id, embedding) VALUES ('cy', 1, '{1e20,0}'), ('cy', 2, '{3e38,3e38}'), ('cy', 3, '{-1e-40,0}')")
        .await;
    pipeline.wait().await;
    let extremes = client.ask("search", json!({"vector": [1, 0], "scope": {"owner": "cy"}})).await;
    assert_eq!(ids(&extremes), [1, 2, 3]);
    for (hit, cosine) in hits(&extremes).iter().zip([1.0, 0.5f64.sqrt(), -1.0]) {
        assert!((hit["score"].as_f64().unwrap() - cosine).abs() < 1e-6, "{hit}");
    }
    let not_a_number = ["search", "notes", "--scope", "owner=ann", "--vector", "[NaN,1]"];
    assert_mentions(&pipeline.refused(&not_a_number).await, &["NaN"]);
}

#[tokio::test]
async fn a_pgvector_column_ranks_as_pgvector_does_and_is_guarded() {
    let pipeline = with_token().await;
    pipeline.sql(&format!("CREATE EXTENSION vector; {}", NOTES.replace("real[]", "vector(3)"))).await;
    pipeline
        .sql(
            "INSERT INTO notes (owner, id, embedding) SELECT 'ann', n, ARRAY[sin(n), cos(n * 3), 0.5] \
             FROM generate_series(1, 30) n; INSERT INTO notes (owner, id) VALUES ('ann', 31)",
        )
        .await;
    pipeline.configure(&notes_file("", "dimensions = 2"));
    assert_mentions(&pipeline.refused(&["init"]).await, &["search.dimensions", "vector(3)"]);
    pipeline.init(&notes_file("pin_retention = '1h'", "")).await;
    let (stage, server) = (pipeline.run(), pipeline.start(&["serve"]));
    let (pin, client) = (pipeline.wait().await, Client::of(&server, "notes").await);
    let nearest = pipeline.sql("SELECT id FROM notes WHERE id <= 30 ORDER BY embedding <=> '[1,2,3]'").await;
    let nearest: Vec<i64> = nearest.lines().map(|id| id.parse().unwrap()).collect();
    for at in [None, Some(pin)] {
        assert_eq!(client.find(json!({"vector": [1, 2, 3], "at": at})).await, nearest);
    }
    assert_mentions(&client.refused("search", json!({"vector": [1, 2]}), 400).await, &["2 dimensions"]);

    stage.stop().await;
    pipeline.sql(&format!("UPDATE notes SET embedding = '[0,0,-1]' WHERE id = {}", nearest[0])).await;
    let guarded = client.ask("search", json!({"vector": [1, 2, 3]})).await;
    assert_eq!((&ids(&guarded)[..], &guarded["dropped"]), (&nearest[1..], &json!({"superseded": 1})));
}

#[tokio::test]
async fn an_index_only_proposes_keys_and_its_answer_says_that_it_is_approximate() {
    let pipeline = notes("pin_retention = '1h'", "dimensions = 3\nvector_index = true\nguard = false").await;
    let stage = pipeline.run();
    pipeline.wait().await;
    pipeline
        .sql(
            "INSERT INTO notes (owner, id, embedding) SELECT 'ann', n, ARRAY[-n / 20000.0, cos(n), sin(n)] FROM generate_series(100, 20099) n; \
             INSERT INTO notes (owner, id, embedding) SELECT 'ann', n, ARRAY[1e30, n * 1e29, 0] FROM generate_series(1, 6) n; \
             INSERT INTO notes (owner, id, embedding) VALUES ('bob', 7, '{1,0,0}'), ('ann', 8, '{0,0,0}'), ('ann', 9, '{NaN,1,1}'), \
             ('ann', 10, '{1,NULL,0}'), ('ann', 11, '{1}'), ('ann', 12, NULL)",
        )
        .await;
    pipeline.wait().await;
    pipeline
        .sql("DELETE FROM notes WHERE id = 1; UPDATE notes SET embedding = '{-1,0,0}' WHERE id = 2")
        .await;
    let (pin, client) = (pipeline.wait().await, Client::of(&stage, "notes").await);
    // The builds of older versions that the tests use lack it.
    let has_index = pipeline.clickhouse_version().await.has_all_years;
    for (mut request, expected, is_approximate) in [
        (json!({}), &[3, 4, 5][..], has_index),
        (json!({"exact": true}), &[3, 4, 5], false),
        (json!({"at": pin}), &[3, 4, 5], false),
        (json!({"scope": {"owner": "bob"}}), &[7], false),
        (json!({"filters": {"id": {"gte": 5000, "lt": 5003}}}), &[5000, 5001, 5002], false),
    ] {
        (request["vector"], request["limit"]) = (json!([1, 0, 0]), json!(3));
        let answer = client.ask("search", request.clone()).await;
        assert_eq!(
            (&ids(&answer)[..], &answer["approximate"]),
            (expected, &json!(is_approximate)),
            "{request}"
        );
    }
}
