//! Search goes by the view's types, and by the table's own key whatever its layout.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_filter_agrees_with_the_view_and_still_takes_the_exact_form() {
    let pipeline = with_token().await;
    pipeline
        .sql(&format!(
            "{NOTES}; ALTER TABLE notes ADD n numeric, ADD ns numeric[], ADD code char(3), ADD price money, ADD span interval, ADD address inet;
             INSERT INTO notes (owner, id, n, ns, code, price, span, address) VALUES
               ('ann', 1, 1.10, '{{2.50}}', 'DE', 1234.5, '1 day', '2001:db8::1'), ('ann', 2, 110, '{{25}}', 'DEU', 12345, '25 hours', '10.0.0.1'),
               ('ann', 3, NULL, NULL, NULL, NULL, NULL, NULL)"
        ))
        .await;
    pipeline.init(&notes_file("", "")).await;
    let run = pipeline.run();
    pipeline.wait().await;
    let client = Client::of(&run, "notes").await;
    for (column, values) in [
        ("n", json!([1.1, "1.100", "1.10"])),
        ("ns", json!([2.5])),
        ("code", json!(["DE", "DE "])),
        ("price", json!([1234.5, "$1,234.50"])),
        ("span", json!([86400, "1 day"])),
        ("address", json!(["2001:DB8:0::1"])),
    ] {
        for value in values.as_array().unwrap() {
            assert_eq!(
                ids(&client.ask("list", json!({"filters": {column: value}})).await),
                [1],
                "{column} = {value}"
            );
        }
    }
    assert_eq!(ids(&client.ask("list", json!({"filters": {"n": 11}})).await), NONE);
}

#[tokio::test]
async fn a_row_that_its_order_moves_keeps_its_key_and_its_place_at_a_pin() {
    let pipeline = with_token().await;
    pipeline.sql(&format!("{NOTES}; ALTER TABLE notes ADD rank int NOT NULL")).await;
    pipeline.sql("INSERT INTO notes (owner, id, body, rank) SELECT 'ann', n, 'apple', -n FROM generate_series(1, 3) n").await;
    let layout =
        "order_by = ['owner', 'rank']\npin_retention = '1h'\ntypes = { body = 'LowCardinality(String)' }";
    pipeline.init(&notes_file(layout, "")).await;
    let run = pipeline.run();
    let (pin, client) = (pipeline.wait().await, Client::of(&run, "notes").await);
    pipeline.sql("UPDATE notes SET rank = -9 WHERE id = 1").await;
    pipeline.wait().await;
    assert_eq!(ids(&client.ask("list", json!({})).await), [1, 3, 2]);
    assert_eq!(client.find(json!({"text": "apple", "at": pin})).await, [3, 2, 1]);
    let got = client.ask("get", json!({"keys": [{"id": 2}, {"id": 1}]})).await;
    assert_eq!(
        (ids(&got), &hits(&got)[1]["key"], &hits(&got)[1]["row"]["rank"]),
        (vec![2, 1], &json!({"owner": "ann", "id": 1}), &json!(-9))
    );
}
