//! A large transaction queues its keys through a buffer. It queues the same keys, and the application cannot tell.

use tidemark_tests::Pipeline;

use crate::streams;

const FILL: &str = "INSERT INTO items SELECT n, 'filled' FROM generate_series(1, 3000) n";

const RUN: &str = "CREATE FUNCTION run(script text) RETURNS int LANGUAGE plpgsql SET search_path = public
    AS $$ BEGIN EXECUTE script; RETURN 1; END $$";

/// Runs `script` in a security-restricted operation, whose changes to settings PostgreSQL undoes.
fn restricted(script: &str) -> String {
    format!("CREATE MATERIALIZED VIEW ran AS SELECT public.run($${script}$$); DROP MATERIALIZED VIEW ran")
}

/// Empties the outbox, and says whether it had exactly the keys that `wanted` selects, and whether they came in groups.
async fn queued(pipeline: &Pipeline, wanted: &str) -> (bool, bool) {
    let found = pipeline
        .sql(&format!(
            "SELECT NOT EXISTS (({wanted} EXCEPT ALL SELECT key FROM {{schema}}.outbox)
                UNION ALL (SELECT key FROM {{schema}}.outbox EXCEPT ALL ({wanted})));
             SELECT max(rows) > 50 FROM (SELECT count(*) FROM {{schema}}.outbox GROUP BY xmin::text, cmin::text) inserts (rows);
             DELETE FROM {{schema}}.outbox"
        ))
        .await;
    (found.starts_with('t'), found.ends_with('t'))
}

#[tokio::test]
async fn each_key_is_queued_once_however_it_is_spelt() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            r#"CREATE TABLE words (word text PRIMARY KEY, v int);
             CREATE TABLE pairs (word text, other text, v int, PRIMARY KEY (word, other)) PARTITION BY HASH (word);
             CREATE TABLE pairs_0 PARTITION OF pairs FOR VALUES WITH (MODULUS 2, REMAINDER 0);
             CREATE TABLE pairs_1 PARTITION OF pairs FOR VALUES WITH (MODULUS 2, REMAINDER 1);
             CREATE VIEW odd AS SELECT word FROM unnest(ARRAY['', ' ', 'NULL', '{"a",\}', 'é', chr(31), chr(31) || 'k!',
                chr(31) || 'p', repeat('long', 500)]) word"#,
        )
        .await;
    pipeline.init(&streams(&["words", "pairs"])).await;
    let spelt = "(SELECT n::text AS word FROM generate_series(1, 3000) n
        UNION ALL SELECT concat(word, nullif(n, 0)) FROM odd, generate_series(0, 20) n WHERE word <> '' OR n = 0) spelt";
    for (table, values, key) in [("words", "word", "word"), ("pairs", "word, ''", "word, other")] {
        pipeline
            .sql(&format!(
                "INSERT INTO {table} SELECT {values} FROM {spelt}; CREATE TABLE old_{table} AS TABLE {table}"
            ))
            .await;
        let all = format!("SELECT ARRAY[{key}] FROM old_{table}");
        assert_eq!(queued(&pipeline, &all).await, (true, true), "{table}");
        pipeline.sql(&format!("UPDATE {table} SET v = 1")).await;
        assert_eq!(queued(&pipeline, &all).await, (true, true), "{table}");
        pipeline.sql(&format!("DELETE FROM {table}")).await;
        assert_eq!(queued(&pipeline, &all).await, (true, true), "{table}");
    }
}

#[tokio::test]
async fn a_key_has_changed_even_if_its_collation_finds_it_equal() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
             CREATE TABLE words (word text COLLATE any_case PRIMARY KEY, v int);
             CREATE TABLE pairs (word text COLLATE any_case, v int, PRIMARY KEY (word, v))",
        )
        .await;
    pipeline.init(&streams(&["words", "pairs"])).await;
    for (table, rest) in [("words", ""), ("pairs", ", '1'")] {
        let keys = |word| format!("SELECT ARRAY['{word}' || n{rest}] FROM generate_series(1, 3000) n");
        pipeline
            .sql(&format!("INSERT INTO {table} SELECT 'Bob' || n, 1 FROM generate_series(1, 3000) n"))
            .await;
        assert_eq!(queued(&pipeline, &keys("Bob")).await, (true, true), "{table}");
        pipeline.sql(&format!("UPDATE {table} SET word = lower(word)")).await;
        let both = format!("({} UNION ALL {})", keys("Bob"), keys("bob"));
        assert_eq!(queued(&pipeline, &both).await, (true, false), "{table}");
    }
}

#[tokio::test]
async fn whatever_else_the_transaction_does_no_key_is_lost() {
    let pipeline = Pipeline::with_items().await;
    pipeline.sql(RUN).await;
    let more = "INSERT INTO items SELECT n, 'more' FROM generate_series(3001, 3400) n";
    let undone = "INSERT INTO items SELECT -n, 'undone' FROM generate_series(1, 3000) n";
    for (script, is_buffered) in [
        (format!("{FILL}; SAVEPOINT s; {undone}; ROLLBACK TO s; {more}"), true),
        (format!("SAVEPOINT s; {undone}; ROLLBACK TO s; {FILL}"), true),
        (format!("{FILL}; SAVEPOINT s; SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK TO s; {more}"), true),
        (format!("{FILL}; SET CONSTRAINTS ALL IMMEDIATE; {more}"), true),
        (format!("{FILL}; SET LOCAL tidemark.samples = 'forged'; {more}"), true),
        (format!("{FILL}; SET LOCAL session_replication_role = replica; {more}"), true),
        (
            format!(
                "{FILL}; ALTER TABLE items RENAME id TO number; {more}; ALTER TABLE items RENAME number TO id"
            ),
            true,
        ),
        (format!("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; {FILL}"), true),
        (format!("{FILL}; PREPARE TRANSACTION '{}'", pipeline.name), true),
        (format!("SET CONSTRAINTS ALL IMMEDIATE; {FILL}"), false),
        (format!("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; {FILL}"), false),
        (format!("SET LOCAL session_replication_role = replica; {FILL}"), false),
        (format!("SELECT run($${FILL}$$)"), true),
        (restricted(FILL), false),
        (format!("{FILL}; {}", restricted(more)), true),
        (format!("{FILL}; ALTER TABLE items ALTER id TYPE bigint; {more}"), true),
        (format!("ALTER TABLE {{schema}}.outbox DISABLE TRIGGER flush; {FILL}"), false),
    ] {
        pipeline.sql(&format!("BEGIN; {script}; COMMIT")).await;
        if script.contains("PREPARE") {
            pipeline.sql(&format!("COMMIT PREPARED '{}'", pipeline.name)).await;
        }
        assert_eq!(
            queued(&pipeline, "SELECT ARRAY[id::text] FROM items").await,
            (true, is_buffered),
            "{script}"
        );
        pipeline.sql("TRUNCATE items").await;
    }
}

/// The header of a row that a transaction both makes and ends has a counter, which passes the buffered command's id.
#[tokio::test]
async fn a_restricted_delete_is_not_taken_for_the_command_that_is_buffered() {
    let pipeline = Pipeline::with_items().await;
    pipeline.sql(RUN).await;
    let earlier = "DELETE FROM items;".repeat(30);
    let deletes: String = (1..=60).map(|id| format!("DELETE FROM items WHERE id = {id};")).collect();
    pipeline.sql(&format!("BEGIN; {earlier} {FILL}; {}; COMMIT", restricted(&deletes))).await;
    let twice = "SELECT ARRAY[id::text] FROM (SELECT generate_series(1, 3000) AS id UNION ALL SELECT generate_series(1, 60)) keys";
    assert_eq!(queued(&pipeline, twice).await, (true, true));
}

#[tokio::test]
async fn a_plain_role_sees_its_own_lastval_and_a_currval_above_all_its_seqs() {
    let pipeline = Pipeline::with_items().await;
    let sql = async |sql: &str| pipeline.sql(&sql.replace("NAME", &pipeline.name)).await;
    sql("CREATE ROLE NAME; CREATE SEQUENCE ids; GRANT ALL ON items, ids TO NAME;
         GRANT USAGE ON SCHEMA {schema} TO NAME; GRANT SELECT ON {schema}.outbox_seq_seq TO NAME")
    .await;
    let seen = sql("SET ROLE NAME; BEGIN; INSERT INTO items SELECT nextval('ids') FROM generate_series(1, 3000);
         SELECT currval('{schema}.outbox_seq_seq'); SELECT count(*) FROM pg_settings WHERE name ~ '^tidemark'; COMMIT;
         SELECT lastval(); SELECT last_value FROM pg_sequences WHERE sequencename = 'key_buffer_secret'")
    .await;
    let head = sql("SELECT max(seq) FROM {schema}.outbox").await;
    assert_eq!(seen, format!("{head}\n0\n3000\n\\N"));
    assert_eq!(queued(&pipeline, "SELECT ARRAY[id::text] FROM items").await, (true, true));
}

#[tokio::test]
async fn a_buffer_that_cannot_be_inserted_fails_no_commit_and_is_made_up_for() {
    let pipeline = Pipeline::with_items().await;
    pipeline.sql(&format!("{RUN}; {FILL}")).await;
    let _run = pipeline.start(&["run"]);
    pipeline.assert_items_arrive().await;
    for harm in
        ["RESET ALL", "SET TRANSACTION READ ONLY", "RESET ALL; UPDATE items SET v = v WHERE id < 2500"]
    {
        pipeline.sql(&format!("BEGIN; UPDATE items SET v = '{harm}'; {harm}; COMMIT")).await;
        pipeline.assert_items_arrive().await;
    }
    let fired = restricted("SET CONSTRAINTS ALL IMMEDIATE");
    let more = "INSERT INTO items SELECT n, 'more' FROM generate_series(3001, 3400) n";
    pipeline.sql(&format!("BEGIN; UPDATE items SET v = 'restricted'; {fired}; {more}; COMMIT")).await;
    pipeline.assert_items_arrive().await;
    pipeline.sql("UPDATE items SET id = CASE id % 50 WHEN 0 THEN -id ELSE id END, v = 'moved'").await;
    pipeline.assert_items_arrive().await;
}
