//! Search answers from the old generation all through a rebuild, and changes over with the view.

use serde_json::json;
use tidemark_tests::eventually;

use crate::support::*;

#[tokio::test]
async fn search_keeps_its_hits_and_its_guard_until_the_swap_and_then_has_the_new_rows() {
    let pipeline = notes("", "").await;
    pipeline
        .sql("INSERT INTO notes (owner, id, body, draft) SELECT 'ann', generate_series(1, 3), 'apple', true")
        .await;
    let [_producer, sink, server] = ["produce", "sink", "serve"].map(|stage| pipeline.start(&[stage]));
    pipeline.wait().await;
    let (client, apple) = (Client::of(&server, "notes").await, json!({"text": "apple"}));
    sink.stop().await;

    let sink = pipeline.start_failing(&["sink"], "before_swap=return(SIGSTOP)");
    pipeline
        .sql(
            "ALTER TABLE notes ALTER draft TYPE int USING 7; DELETE FROM notes WHERE id = 1;
             INSERT INTO notes (owner, id, body) VALUES ('ann', 4, 'apple')",
        )
        .await;
    sink.paused().await;
    let stale = client.ask("search", apple.clone()).await;
    assert_eq!(
        (ids(&stale), &stale["whole"], &stale["dropped"]),
        (vec![2, 3], &json!(false), &json!({"missing": 1}))
    );

    sink.resume();
    let swapped = "SELECT count() FROM {db}.notes WHERE id = 4";
    eventually("the view is swapped", async || pipeline.clickhouse(swapped).await == "1").await;
    assert_eq!(client.find(apple).await, [2, 3, 4]);
}
