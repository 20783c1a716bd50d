//! The application's `lastval()` and `currval()` are what they would be without capture.

use tidemark_tests::{Pipeline, Session, assert_mentions};
use tokio_postgres::error::SqlState;

const STREAMS: &str =
    "[[stream]]\nname = 'orders'\ntable = 'orders'\n[[stream]]\nname = 'notes'\ntable = 'notes'";

/// `orders` draws from a sequence and `notes` from none. Role `NAME_owner` owns them and their capture, and
/// `NAME_app` may write them.
async fn shop() -> Pipeline {
    let pipeline = Pipeline::new().await;
    let sql = "CREATE ROLE NAME_owner; CREATE ROLE NAME_app; GRANT CREATE ON DATABASE NAME TO NAME_owner;
         GRANT CREATE ON SCHEMA public TO NAME_owner; SET ROLE NAME_owner;
         ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO NAME_app;
         CREATE TABLE orders (id serial PRIMARY KEY); ALTER SEQUENCE orders_id_seq RESTART 500;
         CREATE TABLE notes (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), about bigint);
         GRANT ALL ON orders, notes TO NAME_app";
    pipeline.sql(&sql.replace("NAME", &pipeline.name)).await;
    pipeline.configure(STREAMS);
    let ddl = pipeline.ok(&["init", "--print"]).await;
    session(&pipeline, "owner").await.sql(&ddl).await;
    pipeline.ok(&["init"]).await;
    pipeline
}

async fn session(pipeline: &Pipeline, role: &str) -> Session {
    let session = pipeline.session().await;
    session.sql(&format!("SET ROLE {}_{role}", pipeline.name)).await;
    session
}

async fn assert_lastval_fails(session: &Session) {
    let error = session.0.simple_query("SELECT lastval()").await.expect_err("there is no number to give");
    assert_eq!(error.code(), Some(&SqlState::INSUFFICIENT_PRIVILEGE));
    assert_mentions(&format!("{error:?}"), &["lastval_is_unknown"]);
}

#[tokio::test]
async fn each_session_keeps_its_own_last_value() {
    let pipeline = shop().await;
    let sessions =
        [session(&pipeline, "app").await, session(&pipeline, "owner").await, pipeline.session().await];
    for session in &sessions {
        session.sql("INSERT INTO orders VALUES (DEFAULT), (DEFAULT)").await;
    }
    for (session, id) in sessions.iter().zip([501, 503, 505]) {
        let writes =
            "BEGIN; INSERT INTO notes (about) VALUES (lastval()); UPDATE notes SET id = gen_random_uuid();
             COMMIT; BEGIN; DELETE FROM notes; ROLLBACK; INSERT INTO notes (about) VALUES (lastval())";
        session.sql(writes).await;
        let seen =
            format!("SELECT lastval(), currval('orders_id_seq'), count(*) FROM notes WHERE about = {id}");
        assert_eq!(session.sql(&seen).await, format!("{id}\t{id}\t2"));
    }
    let shown = "SELECT last_value FROM pg_sequences WHERE sequencename = 'lastval_restored'";
    assert_eq!(pipeline.sql(shown).await, "\\N");
    let seq = "INSERT INTO orders DEFAULT VALUES;
         SELECT lastval(), currval('{schema}.outbox_seq_seq') = max(seq) FROM {schema}.outbox";
    assert_eq!(pipeline.sql(seq).await, "506\tt");
}

#[tokio::test]
async fn the_ends_of_a_sequences_range_come_back_too() {
    let pipeline = shop().await;
    pipeline.sql("CREATE SEQUENCE wide MINVALUE -9223372036854775808; GRANT ALL ON wide TO PUBLIC").await;
    let application = session(&pipeline, "app").await;
    for end in [i64::MAX, i64::MIN] {
        let sql = format!(
            "DO $$ BEGIN PERFORM setval('wide', {end}, false); PERFORM nextval('wide'); END $$;
             INSERT INTO notes (about) VALUES (1), (2); SELECT lastval()"
        );
        assert_eq!(application.sql(&sql).await, end.to_string());
    }
}

#[tokio::test]
async fn a_value_that_capture_cannot_read_becomes_an_error_and_not_another_number() {
    let pipeline = shop().await;
    pipeline.sql(&format!("CREATE SEQUENCE private; GRANT USAGE ON private TO {}_app", pipeline.name)).await;
    let two_notes = "INSERT INTO notes (about) VALUES (1), (2)";
    assert_mentions(&pipeline.ok(&["check"]).await, &["warn ", "GRANT SELECT ON SEQUENCE public.private TO"]);
    // From version 18 pg_dump needs the right that lastval() does, so it is taken from nobody.
    let is_before_18 = pipeline.sql("SHOW server_version_num").await.as_str() < "180000";
    if !is_before_18 {
        pipeline
            .sql(&format!("REVOKE ALL ON {{schema}}.lastval_is_unknown FROM {}_app", pipeline.name))
            .await;
    }
    for role in ["app", "owner"] {
        let fresh = session(&pipeline, role).await;
        fresh.sql(two_notes).await;
        if is_before_18 || role == "app" {
            assert_lastval_fails(&fresh).await;
        } else {
            assert!(fresh.sql("SELECT lastval()").await.starts_with("-6666666666666"));
        }
    }
    let application = session(&pipeline, "app").await;
    assert_eq!(application.sql("INSERT INTO orders DEFAULT VALUES; SELECT lastval()").await, "500");
    application.sql(&format!("SELECT nextval('private'); {two_notes}")).await;
    assert_lastval_fails(&application).await;
    assert_eq!(application.sql("SELECT currval('private')").await, "1");

    // A superuser's capture can read even its own mark for "unknown", and must not hand that on.
    pipeline.sql("ALTER FUNCTION {schema}.capture_notes OWNER TO CURRENT_USER").await;
    let fresh = session(&pipeline, "app").await;
    fresh.sql(two_notes).await;
    assert_lastval_fails(&fresh).await;
    assert_eq!(fresh.sql(&format!("SELECT nextval('private'); {two_notes}; SELECT lastval()")).await, "2\n2");
}

#[tokio::test]
async fn init_replaces_an_earlier_function_and_restores_the_rights() {
    let pipeline = shop().await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    pipeline
        .sql(
            "CREATE OR REPLACE FUNCTION {schema}.capture_orders() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS
             $$ BEGIN INSERT INTO {schema}.outbox (stream, key) VALUES ('orders', ARRAY[NEW.id]); RETURN NULL; END $$;
             DROP SEQUENCE {schema}.lastval_restored, {schema}.lastval_is_unknown",
        )
        .await;
    pipeline.sql(&format!("DROP TRIGGER \"tidemark.{}.orders.flush\" ON orders", pipeline.name)).await;
    let application = session(&pipeline, "app").await;
    application.sql("INSERT INTO orders DEFAULT VALUES").await;
    assert_mentions(&pipeline.refused(&["check"]).await, &["function of stream orders is out of date"]);
    // The sequences are now made by another role than the functions' owner.
    pipeline.ok(&["init"]).await;
    assert_eq!(application.sql("INSERT INTO orders DEFAULT VALUES; SELECT lastval()").await, "501");
    pipeline.wait().await;
    pipeline.assert_equal("orders", "id").await;

    pipeline.sql("REVOKE ALL ON ALL SEQUENCES IN SCHEMA {schema} FROM PUBLIC").await;
    assert_mentions(&pipeline.refused(&["check"]).await, &["capture needs", "tidemark init"]);
    pipeline.ok(&["init"]).await;
    assert_eq!(application.sql("INSERT INTO orders DEFAULT VALUES; SELECT lastval()").await, "502");
}

#[tokio::test]
async fn the_owner_can_still_dump_and_restore_the_database() {
    let (pipeline, restored) = (shop().await, Pipeline::new().await);
    let folder = tidemark_tests::install("postgres").await;
    let owner = format!("{}_owner", pipeline.name);
    let dump = tokio::process::Command::new(folder.join("pg_dump"))
        .args(["--inserts", "--role", &owner, "--dbname", &pipeline.direct.postgres])
        .output()
        .await
        .unwrap();
    assert!(dump.status.success(), "{}", String::from_utf8_lossy(&dump.stderr));
    let dump = String::from_utf8(dump.stdout).unwrap();
    let statements: Vec<_> = dump.lines().filter(|line| !line.starts_with('\\')).collect();
    restored.session().await.sql(&statements.join("\n")).await;
    let write =
        format!("SET ROLE {}_app; INSERT INTO orders DEFAULT VALUES; SELECT lastval()", pipeline.name);
    assert_eq!(restored.sql(&write).await, "500");
}
