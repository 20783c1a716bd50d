//! A stream's view reads more than the row of its own table.

use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

const FILE: &str = "[[stream]]\nname = 'shown'\ntable = 'items'\nview = 'shown'\n";

async fn with_view(query: &str) -> Pipeline {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(&format!(
            "CREATE TABLE items (id int PRIMARY KEY, owner int);
             CREATE TABLE users (owner int, consent boolean, label text) PARTITION BY LIST (owner);
             CREATE TABLE first_users PARTITION OF users FOR VALUES IN (0, 1);
             CREATE MATERIALIZED VIEW frozen AS TABLE users;
             CREATE FUNCTION shout(text) RETURNS text LANGUAGE sql AS 'SELECT upper($1)';
             INSERT INTO items SELECT n, n % 3 FROM generate_series(1, 60) n;
             INSERT INTO users VALUES (0, true, 'a'), (1, true, 'b');
             CREATE VIEW shown AS {query}"
        ))
        .await;
    pipeline.configure(FILE);
    pipeline
}

#[tokio::test]
async fn a_change_to_anything_that_the_view_reads_is_followed_before_wait_returns() {
    let query = "SELECT i.id, shout(label) AS label FROM items i JOIN users USING (owner)";
    let pipeline = with_view(&format!("{query} WHERE consent")).await;
    pipeline.ok(&["init"]).await;
    let _run = pipeline.start(&["run"]);
    pipeline.wait().await;
    let follows = async |change: &str| {
        pipeline.sql(change).await;
        pipeline.wait().await;
        pipeline.assert_equal("shown", "id, label").await;
    };
    follows("UPDATE users SET consent = false WHERE owner = 0").await;
    follows("CREATE OR REPLACE FUNCTION shout(text) RETURNS text LANGUAGE sql AS 'SELECT $1 || $1'").await;
    follows("CREATE TABLE later_users PARTITION OF users DEFAULT").await;
    follows("SET session_replication_role = replica; INSERT INTO later_users VALUES (2, true, 'c')").await;
    let draw = "CREATE SEQUENCE own START 700; SELECT nextval('own'); UPDATE users SET label = 'd'; SELECT lastval()";
    assert_eq!(pipeline.sql(draw).await, "700\n700");

    // Each row now depends on another of the stream's own table.
    pipeline
        .sql(&format!("CREATE OR REPLACE VIEW shown AS {query} JOIN items next ON next.id = i.id + 1"))
        .await;
    assert_mentions(&pipeline.refused(&["wait"]).await, &["reads public.items", "tidemark init"]);
    pipeline.ok(&["init"]).await;
    pipeline.wait().await;
    follows("DELETE FROM items WHERE id = 30").await;

    pipeline.sql("CREATE OR REPLACE VIEW shown AS SELECT id, 'none' AS label FROM items").await;
    pipeline.ok(&["init"]).await;
    assert_eq!(
        pipeline.sql("SELECT count(DISTINCT tgrelid) FROM pg_trigger WHERE tgname LIKE 'tidemark%'").await,
        "1"
    );
}

#[tokio::test]
async fn a_row_that_displaces_another_from_the_view_is_followed() {
    let pipeline = with_view("SELECT DISTINCT ON (owner) id, owner FROM items ORDER BY owner, id DESC").await;
    pipeline.ok(&["init"]).await;
    let _run = pipeline.start(&["run"]);
    pipeline.wait().await;
    pipeline.sql("INSERT INTO items VALUES (61, 1)").await;
    pipeline.wait().await;
    pipeline.assert_equal("shown", "id, owner").await;

    pipeline.sql("CREATE VIEW plain AS SELECT owner, id FROM items; CREATE VIEW shifted AS SELECT id + 1 AS id, owner FROM plain").await;
    let triggers =
        "SELECT count(*) FROM pg_trigger WHERE tgrelid = 'items'::regclass AND tgname NOT LIKE '%.flush'";
    for (query, mixes) in [
        ("SELECT max(id) AS id, owner FROM items GROUP BY owner", true),
        ("SELECT id, (SELECT max(n) FROM generate_series(0, owner) n LIMIT 1) AS owner FROM items", false),
        ("SELECT * FROM (TABLE items) every ORDER BY id LIMIT 5", true),
        ("WITH every AS (TABLE items) TABLE every", false),
        ("WITH every AS (TABLE items) SELECT a.* FROM every a JOIN every b ON b.id = a.id + 1", true),
        ("SELECT id * 10 AS id, owner FROM items", true),
        ("SELECT owner AS id, id AS owner FROM items", true),
        ("SELECT id, (SELECT 1) AS owner FROM plain", false),
        ("TABLE shifted", true),
        ("SELECT id, (rank() OVER (ORDER BY id))::int AS owner FROM items", true),
    ] {
        pipeline.sql(&format!("CREATE OR REPLACE VIEW shown AS {query}")).await;
        pipeline.ok(&["init"]).await;
        assert_eq!(pipeline.sql(triggers).await, if mixes { "2" } else { "1" }, "{query}");
    }
}

#[tokio::test]
async fn a_function_that_the_view_reaches_through_an_operator_is_followed() {
    let pipeline = with_view("SELECT id, 'none' AS label FROM items").await;
    pipeline
        .sql(
            "CREATE OPERATOR !!! (RIGHTARG = text, FUNCTION = shout);
             CREATE OR REPLACE VIEW shown AS SELECT id, !!! concat('a', id) AS label FROM items",
        )
        .await;
    pipeline.ok(&["init"]).await;
    let _run = pipeline.start(&["run"]);
    pipeline.wait().await;
    pipeline
        .sql("CREATE OR REPLACE FUNCTION shout(text) RETURNS text LANGUAGE sql AS 'SELECT $1 || $1'")
        .await;
    pipeline.wait().await;
    pipeline.assert_equal("shown", "id, label").await;
}

#[tokio::test]
async fn wait_returns_while_a_joined_table_is_written_all_the_time() {
    let pipeline = with_view("SELECT id, label FROM items JOIN users USING (owner)").await;
    pipeline.ok(&["init"]).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    let writer = Writer::start(&pipeline, "UPDATE users SET consent = NOT consent").await;
    let recorded = async || pipeline.sql("SELECT count(*) FROM {schema}.resyncs").await;
    eventually("a resync is owed", async || recorded().await != "0").await;
    pipeline.sql("UPDATE users SET label = 'changed'").await;
    pipeline.refused(&["wait", "--timeout", "1s"]).await;
    assert_eq!(recorded().await, "1");
    let _service = pipeline.start(&["reconcile"]);
    pipeline.wait().await;
    pipeline.assert_equal("shown", "id, label").await;
    writer.stop().await;
}

#[tokio::test]
async fn a_view_of_what_no_trigger_can_watch_is_refused() {
    let pipeline = with_view("SELECT id, label FROM items JOIN frozen USING (owner)").await;
    assert_mentions(
        &pipeline.refused(&["init"]).await,
        &["materialized view public.frozen", "adopt an outbox"],
    );
    for clock in ["now()", "current_date"] {
        pipeline
            .sql(&format!("CREATE OR REPLACE VIEW shown AS SELECT id, {clock}::text AS label FROM items"))
            .await;
        assert_mentions(&pipeline.refused(&["init"]).await, &["reads the current time", "`expiry`"]);
    }
}

#[tokio::test]
async fn what_a_functions_text_calls_is_followed_and_what_it_reads_is_refused() {
    let pipeline = with_view("SELECT id, 'none' AS label FROM items").await;
    let define = async |body: &str| {
        pipeline.sql(&format!("CREATE OR REPLACE FUNCTION inner_part(int) RETURNS text {body}")).await
    };
    define("LANGUAGE sql AS 'SELECT extract(year FROM make_date($1 + 1, 1, 1))::text'").await;
    pipeline
        .sql(
            "CREATE FUNCTION outer_part(int) RETURNS text LANGUAGE plpgsql AS 'BEGIN RETURN Inner_Part($1); END';
             CREATE OR REPLACE VIEW shown AS SELECT id, outer_part(owner) AS label FROM items",
        )
        .await;
    pipeline.ok(&["init"]).await;
    let _run = pipeline.start(&["run"]);
    pipeline.wait().await;
    for body in [
        "LANGUAGE sql AS 'SELECT label FROM users WHERE owner = $1'",
        "RETURN (SELECT label FROM users WHERE owner = $1)",
        "LANGUAGE plpgsql AS 'BEGIN RETURN current_date; END'",
    ] {
        define(body).await;
        assert_mentions(
            &pipeline.refused(&["wait"]).await,
            &["calls public.inner_part(integer)", "IMMUTABLE"],
        );
    }
    define("LANGUAGE sql AS 'SELECT ($1 * 2)::text'").await;
    pipeline.wait().await;
    pipeline.assert_equal("shown", "id, label").await;
}

#[tokio::test]
async fn a_joined_write_during_a_routine_pass_does_not_trip_the_brake() {
    let pipeline = with_view("SELECT i.id, label FROM items i JOIN users USING (owner) WHERE consent").await;
    pipeline.ok(&["init"]).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    let mut pass =
        pipeline.start_failing(&["reconcile", "--once", "--repair"], "before_walk=1*return(SIGSTOP)");
    pass.paused().await;
    pipeline.sql("UPDATE users SET consent = false WHERE owner = 0").await;
    pass.resume();
    pass.exited().await;
    pipeline.wait().await;
    pipeline.assert_equal("shown", "id, label").await;
}
