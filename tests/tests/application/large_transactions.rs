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

/// A trigger of the application's that runs `script` while a statement's keys are being buffered.
fn midway(script: &str) -> String {
    format!(
        "CREATE FUNCTION midway() RETURNS trigger LANGUAGE plpgsql AS $f$ BEGIN {script}; RETURN NULL; END $f$;
         CREATE TRIGGER midway AFTER INSERT OR UPDATE ON items FOR EACH ROW WHEN (NEW.id = 2000) EXECUTE FUNCTION midway()"
    )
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
             CREATE TABLE pairs (word text, other text, v int, PRIMARY KEY (word, other));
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
        (format!("{FILL}; SET CONSTRAINTS ALL IMMEDIATE; {more}"), true),
        (format!("{FILL}; SET LOCAL tidemark.samples = 'forged'; {more}"), true),
        (format!("{FILL}; SET LOCAL session_replication_role = replica; {more}"), true),
        (
            format!(
                "{FILL}; ALTER TABLE items RENAME id TO number; {more}; ALTER TABLE items RENAME number TO id"
            ),
            true,
        ),
        (format!("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; {FILL}"), false),
        (format!("{FILL}; PREPARE TRANSACTION '{}'", pipeline.name), true),
        (format!("{FILL}; RESET ALL"), true),
        (format!("{FILL}; RESET ALL; {more}"), true),
        (format!("{FILL}; SET TRANSACTION READ ONLY"), true),
        (format!("{FILL}; ALTER TABLE {{schema}}.outbox ALTER stream SET STATISTICS 10"), true),
        (format!("WITH filled AS ({FILL}) {more} ON CONFLICT (id) DO UPDATE SET v = 'met'"), true),
        (format!("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; {FILL}"), false),
        (format!("SET LOCAL session_replication_role = replica; {FILL}"), false),
        (format!("SELECT run($${FILL}$$)"), true),
        (restricted(FILL), true),
        (format!("{FILL}; {}", restricted(more)), true),
        (format!("{FILL}; ALTER TABLE items ALTER id TYPE bigint; {more}"), true),
        (
            format!("ALTER TABLE items DISABLE TRIGGER \"tidemark.{}.items.flush\"; {FILL}", pipeline.name),
            false,
        ),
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

#[tokio::test]
async fn a_table_that_became_a_partition_since_the_snapshot_loses_no_key() {
    let pipeline = Pipeline::with_items().await;
    let job = pipeline.session().await;
    job.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    pipeline
        .sql("CREATE TABLE whole (LIKE items) PARTITION BY RANGE (id); ALTER TABLE whole ATTACH PARTITION items DEFAULT")
        .await;
    job.sql(&format!("{}; COMMIT", FILL.replace("items", "whole"))).await;
    assert_eq!(queued(&pipeline, "SELECT ARRAY[id::text] FROM items").await, (true, false));
}

#[tokio::test]
async fn a_statement_that_stops_being_a_replicas_midway_loses_no_key() {
    let pipeline = Pipeline::with_items().await;
    let midway = midway("SET LOCAL session_replication_role = origin");
    pipeline
        .sql(&format!(
            "{midway}; ALTER TABLE items ENABLE ALWAYS TRIGGER midway; SET LOCAL session_replication_role = replica; {FILL}"
        ))
        .await;
    assert_eq!(queued(&pipeline, "SELECT ARRAY[id::text] FROM items").await, (true, true));
}

#[tokio::test]
async fn no_key_is_buffered_without_a_function_that_it_takes() {
    let pipeline = Pipeline::new().await;
    let sql = async |sql: &str| pipeline.sql(&sql.replace("NAME", &pipeline.name)).await;
    sql("CREATE ROLE NAME; ALTER DATABASE NAME OWNER TO NAME; SET ROLE NAME; CREATE TABLE items (id int PRIMARY KEY, v text)").await;
    pipeline.configure(&streams(&["items"]));
    sql(&format!("SET ROLE NAME; {}", pipeline.ok(&["init", "--print"]).await)).await;
    // As if the transaction were large before the right was taken.
    let forged = "SET LOCAL tidemark.samples = '++++++++';";
    for (function, before, is_buffered) in [
        ("md5(text)", "", true),
        ("set_config", "", false),
        ("set_config", forged, false),
        ("current_setting(text, boolean)", "", false),
        ("generate_series(int, int)", "", false),
        ("string_to_table(text, text)", "", false),
        ("string_to_array(text, text)", "", false),
    ] {
        sql(&format!(
            "TRUNCATE items; REVOKE EXECUTE ON FUNCTION {function} FROM PUBLIC; {before} {FILL};
             GRANT EXECUTE ON FUNCTION {function} TO PUBLIC"
        ))
        .await;
        let found = queued(&pipeline, "SELECT ARRAY[id::text] FROM items").await;
        assert_eq!(found, (true, is_buffered), "{function}");
    }
}

#[tokio::test]
async fn a_statement_within_another_has_a_buffer_of_its_own() {
    let pipeline = Pipeline::with_items().await;
    let more = "INSERT INTO items SELECT n, 'more' FROM generate_series(3001, 3400) n";
    pipeline.sql(&format!("{RUN}; {}; {FILL}", midway(&restricted(more)))).await;
    assert_eq!(queued(&pipeline, "SELECT ARRAY[id::text] FROM items").await, (true, true));
}

#[tokio::test]
async fn keys_are_queued_through_a_cascade_and_through_a_parent_table() {
    let pipeline = Pipeline::with_items().await;
    pipeline
        .sql(
            "CREATE TABLE owners AS SELECT generate_series(0, 9)::text AS v; ALTER TABLE owners ADD PRIMARY KEY (v);
             ALTER TABLE items ADD FOREIGN KEY (v) REFERENCES owners ON DELETE CASCADE",
        )
        .await;
    let all = "SELECT ARRAY[n::text] FROM generate_series(1, 3000) n";
    let fill = |table| format!("INSERT INTO {table} SELECT n, n % 10 FROM generate_series(1, 3000) n");
    for (script, is_buffered) in [
        (fill("items"), true),
        ("CREATE TABLE heir (LIKE items); ALTER TABLE items INHERIT heir; UPDATE heir SET v = '1'".to_owned(), false),
        ("ALTER TABLE items NO INHERIT heir; UPDATE items SET v = id % 10".to_owned(), true),
        ("DELETE FROM owners".to_owned(), true),
        (
            format!(
                "INSERT INTO owners SELECT generate_series(0, 9); CREATE TABLE whole (LIKE items) PARTITION BY RANGE (id);
                 ALTER TABLE whole ATTACH PARTITION items DEFAULT; {}",
                fill("whole")
            ),
            false,
        ),
    ] {
        pipeline.sql(&script).await;
        assert_eq!(queued(&pipeline, all).await, (true, is_buffered), "{script}");
    }
}

/// Past 64 of them, every snapshot on the server becomes slower.
#[tokio::test]
async fn no_subtransaction_id_is_used_up() {
    let pipeline = Pipeline::with_items().await;
    let updates = "UPDATE items SET v = 'again' WHERE id <= 500;".repeat(5);
    pipeline.sql(&format!("BEGIN; {FILL}; {updates} COMMIT")).await;
    assert_eq!(
        pipeline.sql("SELECT count(DISTINCT xmin::text), count(*) FROM {schema}.outbox").await,
        "1\t5500"
    );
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
async fn a_buffer_that_a_trigger_of_the_users_loses_is_made_up_for() {
    let pipeline = Pipeline::with_items().await;
    pipeline.sql(FILL).await;
    let _run = pipeline.start(&["run"]);
    pipeline.assert_items_arrive().await;
    for harm in ["RESET ALL", "SET LOCAL tidemark.samples = 'forged'"] {
        let update = format!("UPDATE items SET v = $${harm}$$");
        pipeline.sql(&format!("{}; {update}; DROP FUNCTION midway CASCADE", midway(harm))).await;
        pipeline.assert_items_arrive().await;
    }
    pipeline.sql("UPDATE items SET id = CASE id % 50 WHEN 0 THEN -id ELSE id END, v = 'moved'").await;
    pipeline.assert_items_arrive().await;
}
