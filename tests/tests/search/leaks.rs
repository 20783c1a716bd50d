//! Scope is a fence, with no guard to cover for it.

use serde_json::{Value as Json, json};
use tidemark_tests::assert_mentions;

use crate::support::{Client, WORDS, chat, hits};

const KINDS: [&str; 3] = ["message", "conversation", "shared-link"];
/// One user id in two tenants, and two users in one tenant.
const PRINCIPALS: [(&str, &str); 3] = [("acme", "ann"), ("__BASE__", "ann"), ("acme", "bob")];

#[tokio::test]
async fn no_operation_shows_a_row_of_another_scope() {
    no_operation_leaks("").await;
}

#[tokio::test]
async fn nor_does_one_on_words_and_indexes() {
    no_operation_leaks(&format!("{WORDS}vector_index = true\n")).await;
}

async fn no_operation_leaks(search: &str) {
    let pipeline = chat(&format!("guard = false\n{search}")).await;
    pipeline
        .sql(
            "INSERT INTO documents (tenant_id, user_id, kind, record_id, body) \
             SELECT tenant, name, kind, id, 'the same words ' || lower(replace(tenant, '_', '')) || name \
             FROM (VALUES ('acme', 'ann'), ('__BASE__', 'ann'), ('acme', 'bob')) who (tenant, name), \
                  unnest(enum_range(NULL::record_kind)) kind, unnest(ARRAY['r1', 'r2']) id; \
             INSERT INTO embeddings SELECT tenant_id, user_id, kind, record_id, 'hashed-words', \
                  embedding_input_hash, '{1,2,3}' FROM documents",
        )
        .await;
    let stage = pipeline.run();
    let (pin, client) = (pipeline.wait().await, Client::of(&stage, "documents").await);

    for (tenant, user) in PRINCIPALS {
        for (kind, at) in KINDS.into_iter().flat_map(|kind| [(kind, None), (kind, Some(pin))]) {
            let key = |(tenant, user): (&str, &str), id| json!({"tenant_id": tenant, "user_id": user, "kind": kind, "record_id": id});
            let everyones: Vec<_> =
                PRINCIPALS.iter().flat_map(|who| [key(*who, "r1"), key(*who, "r2")]).collect();
            for (operation, mut request) in [
                ("search", json!({"text": "same words"})),
                ("search", json!({"text": "\"same words\" acmeann baseann acmebob", "any": true})),
                ("search", json!({"vector": [1, 2, 3]})),
                ("search", json!({"text": "same words", "vector": [1, 2, 3]})),
                ("get", json!({"keys": everyones})),
                ("list", json!({})),
                ("list", json!({"newest_first": true})),
            ] {
                request["scope"] = json!({"tenant_id": tenant, "user_id": user});
                (request["filters"], request["at"]) = (json!({"kind": kind}), json!(at));
                let answer = client.ask(operation, request.clone()).await;
                let mut keys: Vec<Json> = hits(&answer).iter().map(|hit| hit["key"].clone()).collect();
                keys.sort_by_key(Json::to_string);
                let own = format!("the same words {}{user}", tenant.replace('_', "").to_lowercase());
                let snippet = request.get("text").map_or(Json::Null, |_| json!(own));
                assert!(hits(&answer).iter().all(|hit| hit["highlight"]["text"] == snippet), "{answer}");
                assert_eq!(keys, [key((tenant, user), "r1"), key((tenant, user), "r2")], "{request}");
                assert_eq!((&answer["guarded"], &answer["degraded"]), (&json!(false), &json!([])));
            }
        }
    }

    let list = |scope: Json| json!({"scope": scope, "limit": 2});
    for absent in [json!({"user_id": "ann"}), json!({"tenant_id": null, "user_id": "ann"})] {
        let all = client.walk(list(absent)).await;
        assert!(all.len() == 6 && all.iter().all(|hit| hit["key"]["tenant_id"] == "__BASE__"), "{all:?}");
    }
    for (scope, flaw) in [
        (json!({"tenant_id": "acme"}), "is missing"),
        (json!({"tenant_id": "", "user_id": "ann"}), "is empty"),
        (json!({"tenant_id": "__SYSTEM__", "user_id": "ann"}), "wildcard"),
        (json!({"user_id": ["ann", "bob"]}), "not of its type"),
        (json!({"tenant": "acme", "user_id": "ann"}), "not part of the scope"),
    ] {
        assert_mentions(&client.refused("list", list(scope), 400).await, &["invalid_scope", flaw]);
    }
    for user in ["%", "an_", "ann\0", "ann' OR '1'='1", "ann\\", "\\x61nn", "{p0:String}", "ANN", "ann "] {
        assert_eq!(client.walk(list(json!({"tenant_id": "acme", "user_id": user}))).await, [] as [Json; 0]);
    }

    let anns = json!({"tenant_id": "acme", "user_id": "ann"});
    let filtered = |filters: Json| json!({"scope": anns, "filters": filters});
    assert!(client.walk(filtered(json!({"user_id": "bob"}))).await.is_empty());
    assert_eq!(
        client
            .walk(filtered(json!({"user_id": ["ann", "bob"], "archived": false, "project": null})))
            .await
            .len(),
        6
    );
    assert_mentions(&client.refused("list", filtered(json!({"kind": "memo"})), 400).await, &["shared-link"]);
    assert_mentions(&client.refused("list", filtered(json!({"colour": "red"})), 400).await, &["colour"]);

    let cursor = client.ask("list", list(anns.clone())).await["cursor"].clone();
    let borrowed = json!({"scope": {"tenant_id": "acme", "user_id": "bob"}, "cursor": cursor});
    assert_mentions(&client.refused("list", borrowed, 400).await, &["another scope"]);
    assert_mentions(&client.refused("list", json!({"scope": anns, "cursor": "00"}), 400).await, &["damaged"]);
}

#[tokio::test]
async fn a_scope_of_any_key_type_is_a_fence_and_must_lie_in_the_key() {
    let pipeline = crate::support::with_token().await;
    let (ours, theirs) = ("00000000-0000-0000-0000-000000000001", "00000000-0000-0000-0000-000000000002");
    pipeline
        .sql(&format!(
            "CREATE TABLE notes (org uuid, team int, day date, id int, body text, PRIMARY KEY (org, team, day, id)); \
             INSERT INTO notes SELECT org::uuid, team, day::date, row_number() OVER (ORDER BY org, team, day), 'word' \
             FROM unnest(ARRAY['{ours}', '{theirs}']) org, generate_series(0, 1) team, \
                  unnest(ARRAY['2020-01-01', '2020-01-02']) day"
        ))
        .await;
    let file = |scope| {
        format!(
            "[[stream]]\nname = 'notes'\ntable = 'notes'\n[stream.search]\nscope = {scope}\ntext = ['body']\nwildcards = ['0']"
        )
    };
    pipeline.configure(&file("['body']"));
    assert_mentions(&pipeline.refused(&["init"]).await, &["search.scope", "not part of the key"]);
    pipeline.init(&file("['org', 'team', 'day']")).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    let client = Client::of(&stage, "notes").await;
    let request =
        |team: Json| json!({"scope": {"org": ours, "team": team, "day": "2020-01-01"}, "text": "word"});
    assert_eq!(client.find(request(json!(1))).await, [3]);
    assert_mentions(&client.refused("search", request(json!("+00")), 400).await, &["wildcard"]);

    let mut both = request(json!(1));
    both["vector"] = json!([1]);
    let answer = client.ask("search", both).await;
    assert_eq!((hits(&answer).len(), &answer["degraded"][0]["missing"]), (1, &json!("vector")));
}
