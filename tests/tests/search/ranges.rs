//! Range filters and listing newest first, each against PostgreSQL's own answer.

use serde_json::{Value as Json, json};
use tidemark_tests::{Pipeline, assert_mentions};

use crate::support::{Client, with_token};

async fn orders(search: &str) -> Pipeline {
    let pipeline = with_token().await;
    pipeline
        .sql(
            "CREATE TABLE orders (owner text, id int, note text, placed timestamptz, day date, total numeric(8, 2), rate numeric, \
                 weight float8, took interval, sizes int[], PRIMARY KEY (owner, id));
             INSERT INTO orders SELECT owner, n, 'order', '2026-01-01 00:00Z'::timestamptz + n * 7 % 10 * interval '1h', \
                 date '2026-01-01' + n, n * 1.25, (n - 5) * 10.001, n / 4.0, n * interval '9h', ARRAY[n, n + 20] \
             FROM generate_series(1, 20) n, unnest('{ann, bob}'::text[]) owner;
             INSERT INTO orders (owner, id, placed, day, rate) VALUES ('ann', 21, 'infinity', '1901-01-01', 'Infinity'), \
                 ('ann', 22, NULL, NULL, NULL), ('ann', 23, NULL, NULL, 1e50), ('ann', 24, NULL, NULL, NULL)",
        )
        .await;
    let file = "[[stream]]\ntable = 'orders'\npin_retention = '1h'\n[stream.search]\nscope = ['owner']\ntext = ['note']\n";
    pipeline.init(&format!("{file}{search}")).await;
    pipeline
}

fn lines(hits: &[Json]) -> String {
    assert!(hits.iter().all(|hit| hit["key"]["owner"] == "ann"), "{hits:?}");
    hits.iter().map(|hit| hit["key"]["id"].to_string()).collect::<Vec<_>>().join("\n")
}

#[tokio::test]
async fn a_range_holds_the_rows_that_it_does_in_postgres() {
    let pipeline = orders("").await;
    let stage = pipeline.run();
    pipeline.wait().await;
    let client = Client::of(&stage, "orders").await;
    for (filters, condition) in [
        (json!({"id": {"gt": 3, "lte": 7}}), "id > 3 AND id <= 7"),
        (json!({"placed": {"gte": "2026-01-01T09:00:00+02:00"}}), "placed >= '2026-01-01 07:00Z'"),
        (
            json!({"placed": {"lt": "2026-01-01T02:00:00Z"}, "day": {"lt": "2026-01-12"}}),
            "placed < '2026-01-01 02:00Z' AND day < '2026-01-12'",
        ),
        (json!({"day": {"lte": "2026-01-03"}}), "day <= '2026-01-03'"),
        (json!({"total": {"gte": 2.5, "lt": "10"}}), "total >= 2.5 AND total < 10"),
        (
            json!({"total": {"gt": 2.499, "lte": "6.2501"}, "id": {"lt": 1e30, "gte": 0.5}}),
            "total > 2.499 AND total <= 6.2501",
        ),
        (json!({"rate": {"gt": "90.009"}}), "rate > 90.009"),
        (json!({"rate": {"gte": -20.002, "lt": 9}}), "rate >= -20.002 AND rate < 9"),
        (json!({"weight": {"lt": 1}}), "weight < 1"),
        (json!({"took": {"gt": 86400, "lte": 162000}}), "took > '1 day' AND took <= '45h'"),
        (
            json!({"sizes": {"gt": 18, "lt": 22}}),
            "EXISTS (SELECT FROM unnest(sizes) size WHERE size > 18 AND size < 22)",
        ),
    ] {
        let expected = pipeline
            .sql(&format!("SELECT id FROM orders WHERE owner = 'ann' AND {condition} ORDER BY id"))
            .await;
        assert!(!expected.is_empty());
        assert_eq!(lines(&client.walk(json!({"filters": filters, "limit": 5})).await), expected, "{filters}");
    }
    for (filters, flaw) in [
        (json!({"note": {"gt": "a"}}), "numbers or times"),
        (json!({"id": {"from": 1}}), "gte"),
        (json!({"id": {}}), "gte"),
        (json!({"total": {"gt": null}}), "null"),
        (json!({"took": {"gt": "1 day"}}), "seconds"),
        (json!({"placed": {"gt": "yesterday"}}), "2026-03-01T12:00:00+01:00"),
    ] {
        assert_mentions(&client.refused("list", json!({"filters": filters}), 400).await, &[flaw]);
    }
    let command = [
        "search",
        "orders",
        "--scope",
        "owner=ann",
        "--range",
        "total>=2.5",
        "--range",
        "total < 5",
        "--newest-first",
        "day",
        "--json",
    ];
    assert_eq!(lines(crate::support::hits(&pipeline.tidemark(&command).await.json())), "3\n2");

    stage.stop().await;
    pipeline.sql("UPDATE orders SET total = 99 WHERE id = 1").await;
    let server = pipeline.start(&["serve"]);
    let cheap = Client::of(&server, "orders")
        .await
        .ask("search", json!({"text": "order", "filters": {"total": {"lt": 3}}}))
        .await;
    assert_eq!((crate::support::ids(&cheap), &cheap["dropped"]), (vec![2], &json!({"superseded": 1})));
}

#[tokio::test]
async fn a_walk_newest_first_holds_at_its_pin() {
    let pipeline = orders("guard = false").await;
    let stage = pipeline.run();
    pipeline.wait().await;
    let client = Client::of(&stage, "orders").await;
    for (order, moved) in
        [("placed", "placed - interval '5h'"), ("day", "day + id % 3 * 9"), ("total", "-total")]
    {
        let expected = pipeline
            .sql(&format!(
                "SELECT id FROM orders WHERE owner = 'ann' ORDER BY {order} DESC NULLS LAST, id DESC"
            ))
            .await;
        let page = client.ask("list", json!({"newest_first": order, "limit": 1})).await;
        pipeline.sql(&format!("UPDATE orders SET {order} = {moved} WHERE id % 2 = 0")).await;
        pipeline.wait().await;
        let rest = client.walk(json!({"newest_first": order, "limit": 2, "cursor": page["cursor"]})).await;
        assert_eq!(lines(&[crate::support::hits(&page), &rest].concat()), expected, "{order}");
        assert_mentions(
            &client.refused("list", json!({"cursor": page["cursor"]}), 400).await,
            &["another order"],
        );
    }
    pipeline.sql("UPDATE orders SET note = '' WHERE id = 7; UPDATE orders SET note = '' WHERE id = 3").await;
    pipeline.wait().await;
    let changed = client.walk(json!({"newest_first": true, "limit": 7})).await;
    assert_eq!((lines(&changed[..2]).as_str(), changed.len()), ("3\n7", 24));
    assert_mentions(&client.refused("list", json!({"newest_first": "note"}), 400).await, &["placed"]);
}
