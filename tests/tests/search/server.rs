//! The search server: its token, its limits, its readiness and its description.

use serde_json::{Value as Json, json};
use tidemark_tests::{Proxy, Trap, assert_mentions, eventually};

use crate::support::{Client, TOKEN, ids, notes};

#[tokio::test]
async fn the_server_wants_its_token_refuses_excess_and_says_what_it_lacks() {
    let mut pipeline = notes("", "").await;
    pipeline.sql("INSERT INTO notes (owner, id, body, embedding) VALUES ('ann', 1, 'apple', '{1,0}')").await;
    let with_token = std::mem::take(&mut pipeline.environment);
    assert_mentions(&pipeline.refused(&["serve"]).await, &["TIDEMARK_SEARCH_TOKEN"]);
    let stage = pipeline.run();
    pipeline.wait().await;
    assert_mentions(&stage.stop().await, &["search server is left out"]);

    let proxy = Proxy::to(&pipeline.direct.clickhouse).await;
    (pipeline.environment, pipeline.servers.clickhouse) = (with_token, proxy.url.clone());
    let server = pipeline.start(&["serve"]);
    let client = Client::of(&server, "notes").await;
    for request in [
        client.post("list"),
        client.post("list").bearer_auth(&TOKEN[1..]),
        client.post("list").bearer_auth(&TOKEN[..3]),
    ] {
        assert_eq!(request.json(&json!({"scope": {"owner": "ann"}})).send().await.unwrap().status(), 401);
    }
    let words: String = (0..33).map(|n| format!("w{n} ")).collect();
    for (operation, request, status) in [
        ("search", json!({"text": "x".repeat(5000)}), 413),
        ("search", json!({"text": words}), 413),
        ("search", json!({"vector": vec![1; 5000]}), 413),
        ("get", json!({"keys": vec![json!({"id": 1}); 201]}), 413),
        ("list", json!({"cursor": "0".repeat(257 << 10)}), 413),
        ("search", json!({}), 400),
        ("search", json!({"text": "apple", "filter": {}}), 400),
        ("list", json!({"text": "apple"}), 400),
        ("get", json!({"keys": [{"id": "one"}]}), 400),
        ("drop", json!({}), 404),
    ] {
        client.refused(operation, request, status).await;
    }
    let widest =
        json!({"text": words[3..], "vector": vec![-1.234_567_8e-20; 4096], "scope": {"owner": "nobody"}});
    assert_eq!(client.ask("search", widest).await["degraded"], json!([]));

    let both = json!({"text": "apple", "vector": [1, 0]});
    let answer = client.ask("search", both.clone()).await;
    let described: Json =
        reqwest::get(format!("{}/openapi.json", client.origin)).await.unwrap().json().await.unwrap();
    let fields = |object: &Json| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    for (name, given) in [("Answer", &answer), ("Hit", &answer["hits"][0])] {
        assert_eq!(fields(&described["components"]["schemas"][name]["properties"]), fields(given));
    }

    for (lost, kept, function) in
        [("vector", "text", "cosineDistance"), ("text", "vector", "countSubstrings")]
    {
        proxy.set_trap(Some(Trap::Cut(function)));
        let degraded = client.ask("search", both.clone()).await;
        assert_eq!((ids(&degraded), &degraded["hits"][0]["ranks"]), (vec![1], &json!({kept: 1})));
        assert_eq!(degraded["degraded"][0]["missing"], lost);
        assert_mentions(degraded["degraded"][0]["reason"].as_str().unwrap(), &["ClickHouse"]);
        client.refused("search", json!({lost: both[lost]}), 503).await;
    }
    proxy.set_trap(None);

    server.ready().await;
    proxy.set_up(false);
    eventually("it is not ready", async || server.get("/readyz").await.0 == 503).await;
    assert_mentions(&client.refused("search", both.clone(), 503).await, &["ClickHouse"]);
    proxy.set_up(true);
    server.ready().await;
    assert_eq!(ids(&client.ask("search", both).await), [1]);
    assert!(!server.stop().await.contains(TOKEN));
}
