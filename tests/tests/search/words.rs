//! Matching words: what is found, how it ranks, and what a score and a highlight may depend on.

use serde_json::{Value as Json, json};
use tidemark_tests::assert_mentions;

use crate::support::{Client, NONE, WORDS, hits, ids, notes, notes_file};

fn scores(answer: &Json) -> Vec<f64> {
    hits(answer).iter().map(|hit| hit["score"].as_f64().unwrap()).collect()
}

#[tokio::test]
async fn words_are_found_by_stem_phrase_and_prefix_and_never_in_a_replaced_version() {
    let pipeline = notes("pin_retention = '1h'", &format!("{WORDS}guard = false")).await;
    pipeline.clickhouse("SYSTEM STOP MERGES {db}.notes__rows").await;
    pipeline
        .sql(
            r#"INSERT INTO notes (owner, id, title, body, tags) VALUES
               ('ann', 1, '', 'The invoices are due next week', NULL), ('ann', 2, 'Invoice', 'a draft; week next', NULL),
               ('ann', 3, '', 'concatenate while running', '{red,NULL,"ripe cat"}'), ('ann', 4, 'CAFÉ', 'Straße, ann@example.com', NULL),
               ('ann', 5, '', '昨日東京タワーに行った', NULL), ('ann', 6, '', '京都と東北', NULL), ('ann', 7, '', E'🙂 <b>it''s</b> {p0:String} \\', NULL),
               ('ann', 8, '', 'zebra', NULL), ('ann', 9, '', 'zebra', NULL)"#,
        )
        .await;
    let stage = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("UPDATE notes SET body = 'horse' WHERE id = 8; DELETE FROM notes WHERE id = 9").await;
    let (pin, client) = (pipeline.wait().await, Client::of(&stage, "notes").await);
    for (text, any, expected) in [
        ("INVOICING", false, &[1, 2][..]),
        ("invoice -drafts", false, &[1]),
        ("\"next weeks\"", false, &[1]),
        ("week -\"next week\"", true, &[2]),
        ("“next we*”", false, &[1]),
        ("cat", false, &[3]),
        ("concat", false, &NONE),
        ("runni*", false, &[3]),
        ("\"red ripe\"", false, &NONE),
        ("cafe strasse example", false, &[4]),
        ("東京", false, &[5]),
        ("東京の猫", false, &NONE),
        ("東京の猫", true, &[5]),
        ("京", false, &[5, 6]),
        ("cafe horse", false, &NONE),
        ("cafe horse", true, &[4, 8]),
        ("zebra", false, &NONE),
        ("{p0:String} it's \\ \0", false, &[7]),
        ("') OR 1=1 --", false, &NONE),
    ] {
        let now = client.ask("search", json!({"text": text, "any": any})).await;
        let mut found = ids(&now);
        found.sort();
        assert_eq!(found, expected, "{text}");
        assert!(hits(&now).iter().all(|hit| hit["highlight"]["matches"][0].is_array()), "{now}");
        // The history has no index.
        assert_eq!(
            client.ask("search", json!({"text": text, "any": any, "at": pin})).await["hits"],
            now["hits"],
            "{text}"
        );
    }
    for text in ["-draft", "?!"] {
        assert_mentions(&client.refused("search", json!({"text": text}), 400).await, &["no word"]);
    }
    let longest: String = (0..63).map(|n| format!("w{n}* ")).collect();
    assert_eq!(client.find(json!({"text": format!("{longest} horse"), "any": true})).await, [8]);
    client.refused("search", json!({"text": format!("{longest} one more")}), 413).await;

    let highlight =
        async |text| client.ask("search", json!({"text": text})).await["hits"][0]["highlight"].clone();
    assert_eq!(
        highlight("cats").await,
        json!({"column": "tags", "element": 2, "start": 0, "text": "ripe cat", "matches": [[5, 8]]})
    );
    assert_eq!(highlight("it").await["matches"], json!([[5, 7]]));
    let printed =
        pipeline.ok(&["search", "notes", "--scope", "owner=ann", "--text", "what is due?", "--any"]).await;
    assert_mentions(&printed, &["invoices are due", "1 hits"]);
    let indexes = pipeline
        .clickhouse(
            "SELECT count() FROM system.data_skipping_indices WHERE database = '{db}' AND type = 'text'",
        )
        .await;
    assert_eq!(indexes, if pipeline.clickhouse_version().await.has_time { "3" } else { "0" });
    pipeline.ok(&["reconcile", "--once"]).await;
}

#[tokio::test]
async fn a_score_is_bm25_of_the_scopes_live_rows_and_holds_at_a_pin() {
    let search = format!("{WORDS}weights = {{ title = 3 }}\ntemporary = 'draft'\nguard = false");
    let pipeline = notes("pin_retention = '1h'", &search).await;
    pipeline
        .sql(
            "INSERT INTO notes (owner, id, title, body, draft) VALUES ('ann', 1, 'pear', 'apple apple plum', NULL), \
             ('ann', 2, 'apple', 'plum', NULL), ('ann', 3, 'fig', 'plum plum', NULL), ('ann', 4, 'apple', 'apple', true)",
        )
        .await;
    let stage = pipeline.run();
    let (pin, client) = (pipeline.wait().await, Client::of(&stage, "notes").await);
    let ask = async |at: Option<i64>| client.ask("search", json!({"text": "apple", "at": at})).await;
    let first = ask(None).await;
    // Two of three rows have it. Titles have one word, and bodies two on average.
    let bm25 = |count: f64| (1.0 + 1.5 / 2.5_f64).ln() * count * 2.2 / (count + 1.2);
    assert_eq!(ids(&first), [2, 1]);
    for (score, expected) in
        scores(&first).into_iter().zip([bm25(3.0), bm25(2.0 / (0.25 + 0.75 * 3.0 / 2.0))])
    {
        assert!((score - expected).abs() < 1e-9, "{score} and {expected}");
    }

    pipeline
        .sql(
            "INSERT INTO notes (owner, id, body) SELECT 'bob', n, repeat('apple ', n) FROM generate_series(1, 50) n; \
             INSERT INTO notes (owner, id, body) VALUES ('ann', 5, 'an apple that will go')",
        )
        .await;
    pipeline.wait().await;
    assert_ne!(scores(&ask(None).await)[0], scores(&first)[0]);
    assert_eq!(ask(Some(pin)).await["hits"], first["hits"]);
    pipeline.sql("DELETE FROM notes WHERE owner = 'ann' AND id = 5").await;
    let later = pipeline.wait().await;
    for at in [None, Some(later)] {
        assert_eq!(ask(at).await["hits"], first["hits"], "neither another scope nor a deleted row counts");
    }
}

#[tokio::test]
async fn a_score_tells_nothing_of_rows_that_a_policy_hides() {
    let pipeline = notes("", &format!("{WORDS}guard_role = 'pg_read_all_data'")).await;
    pipeline
        .sql("INSERT INTO notes (owner, id, body) VALUES ('ann', 1, 'apple'), ('ann', 2, 'pear'), ('ann', 3, 'sealed apple')")
        .await;
    let run = pipeline.run();
    pipeline.wait().await;
    run.stop().await;
    let server = pipeline.start(&["serve"]);
    let client = Client::of(&server, "notes").await;
    let score = async |text| scores(&client.ask("search", json!({"text": text})).await)[0];
    assert!(score("apple").await < score("pear").await);
    // With no producer to tell of it.
    pipeline
        .sql("ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY open ON notes USING (id < 3)")
        .await;
    let answer = client.ask("search", json!({"text": "apple sealed", "any": true})).await;
    assert!(!answer.to_string().contains("sealed"), "{answer}");
    assert_eq!(scores(&answer), [score("pear").await]);
    let both = |text| json!({"text": text, "any": true, "vector": [1, 0]});
    assert_eq!(client.ask("search", both("apple sealed")).await, client.ask("search", both("apple")).await);
    assert_eq!(answer, client.ask("search", json!({"text": "apple"})).await);
}

#[tokio::test]
async fn words_follow_a_new_setting_a_migration_and_a_refused_row() {
    let pipeline = notes("pin_retention = '1h'", "").await;
    pipeline.sql("INSERT INTO notes (owner, id, body) VALUES ('ann', 1, 'Häuser')").await;
    let stage = pipeline.run();
    pipeline.wait().await;
    let client = Client::of(&stage, "notes").await;
    assert_eq!(client.find(json!({"text": "äus nothing", "any": true})).await, [1]);
    for (search, flaw) in
        [("language = 'german'", "match = "), ("match = 'words'\nlanguage = 'elvish'", "german")]
    {
        pipeline.configure(&notes_file("", search));
        assert_mentions(&pipeline.refused(&["init"]).await, &["search.language", flaw]);
    }
    for (language, found) in [("", &NONE[..]), ("language = 'German'", &[1])] {
        pipeline.init(&notes_file("pin_retention = '1h'", &format!("match = 'words'\n{language}"))).await;
        pipeline.wait().await;
        assert_eq!(client.find(json!({"text": "haus"})).await, found);
        assert_eq!(client.find(json!({"text": "HAUS*"})).await, [1]);
    }

    pipeline.sql("ALTER TABLE notes ADD stars int; UPDATE notes SET body = 'Bäume'").await;
    let pin = pipeline.wait().await;
    assert_eq!(client.find(json!({"text": "baum", "at": pin})).await, [1]);
    pipeline
        .clickhouse("ALTER TABLE {db}.notes__rows_3 ADD CONSTRAINT small CHECK ifNull(stars, 0) < 9")
        .await;
    pipeline.sql("INSERT INTO notes (owner, id, body, stars) VALUES ('ann', 2, 'Baum', 1), ('ann', 3, 'Baum', 9), ('ann', 4, 'Baum', 1)").await;
    pipeline.served().await;
    assert_eq!(client.find(json!({"text": "baum"})).await, [1, 2, 4]);
}
