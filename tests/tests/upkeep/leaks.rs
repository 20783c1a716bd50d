//! No value outside a key travels in an error, and no name steers a terminal.

use tidemark_tests::Pipeline;

use crate::erasure::tables_with;

/// A number, so that it can be a value of most types.
const MARKER: &str = "4111555599991111";

/// Each fails on the marker, in a way that would quote it.
const FAILING: [&str; 14] = [
    "card::int % 10000",
    "card::date",
    "card::timestamptz",
    "(card || ' days')::interval",
    "card::uuid",
    "card::inet",
    "card::boolean",
    "card::mood",
    "card::short",
    "(card || '}')::jsonb",
    "card::int[]",
    "to_date(card, 'Mon')",
    "fails(card, '23514')",
    "fails(card, '57P01')",
];

const COMMANDS: [&str; 16] = [
    "check",
    "init",
    "init --print",
    "init --print clickhouse",
    "status",
    "status --json",
    "wait --timeout 1s",
    "reconcile --once --repair --json",
    "parked list",
    "parked list --json",
    "parked retry --all",
    "search shown --scope id=1 --json",
    "backfill shown",
    "replay --from earliest",
    "reclaim",
    "uninstall --print",
];

#[tokio::test]
async fn a_marker_in_hidden_columns_and_failing_values_is_found_nowhere() {
    let mut pipeline = Pipeline::new().await;
    pipeline.environment.push(("TIDEMARK_LOG".into(), "debug".into()));
    let cases: String =
        (1..).zip(FAILING).map(|(id, value)| format!(" WHEN {id} THEN ({value})::text")).collect();
    pipeline
        .sql(&format!(
            "CREATE TYPE mood AS ENUM ('fine'); CREATE DOMAIN short AS text CHECK (length(VALUE) < 5);
             CREATE FUNCTION fails(text, text) RETURNS text LANGUAGE plpgsql STABLE AS $$ BEGIN RAISE '%', $1 USING ERRCODE = $2, COLUMN = $1; END $$;
             CREATE TABLE cards (id int PRIMARY KEY, card text); INSERT INTO cards SELECT n, '{MARKER}' FROM generate_series(0, 14) n;
             CREATE VIEW shown AS SELECT id, CASE id{cases} END AS v FROM cards;
             CREATE TABLE \"e\x1b[2J\u{9b}\" (id text PRIMARY KEY, n numeric(5, 2), a text, b numeric, c bytea, d jsonb, e text[]);
             INSERT INTO \"e\x1b[2J\u{9b}\" SELECT key, n, m, m::numeric, m::bytea, m::jsonb, ARRAY[m]
               FROM (VALUES ('fine', 1::numeric, '{MARKER}'), ('k\x1b[2J\u{9b}', 'NaN', '{MARKER}')) v (key, n, m)"
        ))
        .await;
    pipeline
        .init(
            "[[stream]]\nname = 'shown'\ntable = 'cards'\nview = 'shown'\n[stream.search]\nscope = ['id']\n\
             [[stream]]\nname = 'odd'\ntable = \"\\\"e\\u001b[2J\\u009b\\\"\"\nexclude = ['a', 'b', 'c', 'd', 'e']\n\
             [reconciler]\nsummary_interval = '500ms'",
        )
        .await;
    let run = pipeline.start(&["run", "--log-format", "text"]);
    let waiting = "SELECT count() FROM {db}._tidemark_parked FINAL WHERE state = 0";
    tidemark_tests::eventually("the rows are parked", async || pipeline.clickhouse(waiting).await == "15")
        .await;
    let mut seen = Vec::new();
    for command in COMMANDS {
        let text = pipeline.tidemark(&command.split(' ').collect::<Vec<_>>()).await.text();
        // SQL that goes into a pipe has to keep its names.
        assert!(command.ends_with("--print") || !text.contains(['\x1b', '\u{9b}']), "{command}: {text:?}");
        seen.push(text);
    }
    pipeline.ok(&["backfill", "odd", "--where", "a::int > 0"]).await;
    seen.push(pipeline.problem("has failed").await);
    seen.push(pipeline.sql("SELECT l::text FROM {schema}.loads l UNION ALL SELECT p::text FROM {schema}.pipeline p UNION ALL SELECT s::text FROM {schema}.streams s").await);
    let log = run.stop().await;
    assert!(!log.contains(['\x1b', '\u{9b}']), "{log:?}");
    seen.push(log);
    for record in
        ["shown", "odd", "_progress", "_schemas"].iter().flat_map(|topic| pipeline.topic(topic).records())
    {
        seen.push(format!(
            "{} {:?} {}",
            record.key,
            record.headers,
            String::from_utf8_lossy(&record.value.unwrap_or_default())
        ));
    }
    assert!(seen.iter().any(|text| text.contains("a value is out of range (SQLSTATE 22003)")));
    assert!(seen.iter().any(|text| text.contains("e\\u001b[2J\\u009b")));
    assert_eq!(seen.iter().find(|text| text.contains(MARKER)), None);
    assert_eq!(tables_with(&pipeline, MARKER).await, [""; 0]);
}

#[tokio::test]
async fn a_value_that_clickhouse_refuses_is_in_no_message_and_no_record() {
    let pipeline = Pipeline::with_items().await;
    pipeline.clickhouse("ALTER TABLE {db}.items__rows ADD CONSTRAINT plain CHECK id != 1 OR v IS NULL").await;
    let attach = "CREATE MATERIALIZED VIEW {db}.theirs ENGINE = Null AS SELECT toInt32(assumeNotNull(v)) AS n, \
         toIPv4(if(id = 3, assumeNotNull(v), '0.0.0.0')) AS ip FROM {db}.items__rows WHERE v IS NOT NULL";
    pipeline.clickhouse(attach).await;
    let run = pipeline.run();
    pipeline.wait().await;
    pipeline.sql(&format!("INSERT INTO items VALUES (1, '{MARKER}'), (2, 'x{MARKER}')")).await;
    pipeline.served().await;
    let listed = pipeline.ok(&["parked", "list"]).await;
    tidemark_tests::assert_mentions(
        &listed,
        &["(VIOLATED_CONSTRAINT), in constraint plain", "in view", "theirs"],
    );
    // This one is no error that is known to be a row's, so it suspends the stream.
    pipeline.sql(&format!("INSERT INTO items VALUES (3, '{MARKER}')")).await;
    let problem = pipeline.problem("CANNOT_PARSE_IPV4").await;
    let records = pipeline.clickhouse("SELECT * FROM {db}._tidemark_parked").await;
    for text in [listed, problem, run.log(), records] {
        assert!(!text.contains(MARKER) && !text.contains(&hex::encode(MARKER)), "{text}");
    }
}
