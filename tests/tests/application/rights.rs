//! No change of owners or rights fails the application's statements. The verdict names it, and `init` restores it.

use tidemark_tests::{Pipeline, assert_mentions};

use crate::streams;

#[tokio::test]
async fn capture_ensures_the_rights_that_it_rests_on() {
    let pipeline = Pipeline::new().await;
    let sql = async |sql: &str| pipeline.sql(&sql.replace("NAME", &pipeline.name)).await;
    sql("CREATE ROLE NAME_owner; CREATE ROLE NAME_dba; CREATE ROLE NAME_next; ALTER DATABASE NAME OWNER TO NAME_owner;
         GRANT NAME_owner TO NAME_dba; ALTER DEFAULT PRIVILEGES FOR ROLE NAME_dba REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
         SET ROLE NAME_owner; CREATE TABLE items (id serial PRIMARY KEY, v text) PARTITION BY RANGE (id)")
    .await;
    pipeline.configure(&streams(&["items"]));
    sql(&format!("SET ROLE NAME_dba; {}", pipeline.ok(&["init", "--print"]).await)).await;
    pipeline.ok(&["init"]).await;
    let add_partition = |first: u32| {
        format!(
            "SET ROLE NAME_owner; CREATE TABLE items_{first} PARTITION OF items FOR VALUES FROM ({first}) TO ({first} + 100)"
        )
    };
    sql(&add_partition(0)).await;
    let _run = pipeline.start(&["run"]);
    let write =
        "SET ROLE NAME_owner; INSERT INTO items (v) VALUES ('a'); SELECT lastval() = max(id) FROM items";
    for (change, named) in [
        (
            "ALTER TABLE {schema}.outbox OWNER TO NAME_next; ALTER TABLE {schema}.outbox_spare OWNER TO NAME_next",
            "outbox",
        ),
        (
            "ALTER SCHEMA {schema} OWNER TO NAME_next; REVOKE ALL ON SCHEMA {schema} FROM pg_database_owner",
            "USAGE on schema",
        ),
        ("REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} FROM PUBLIC", "EXECUTE on function"),
        ("ALTER SEQUENCE {schema}.outbox_room OWNER TO NAME_next", "UPDATE on sequence"),
    ] {
        pipeline.wait().await;
        sql(change).await;
        assert_eq!(sql(write).await, "t", "{change}");
        for command in [&["wait"][..], &["check"], &["status", "--check"]] {
            assert_mentions(&pipeline.refused(command).await, &["capture needs", named, "tidemark init"]);
        }
        pipeline.ok(&["init"]).await;
        assert_eq!(sql(write).await, "t");
        pipeline.assert_items_arrive().await;
    }
    sql(&add_partition(100)).await;

    sql("ALTER TABLE items OWNER TO NAME_next; GRANT NAME_next TO NAME_owner; REVOKE NAME_owner FROM NAME_dba").await;
    assert_mentions(
        &pipeline.problem("lastval()").await,
        &["tidemark init", "GRANT SELECT ON SEQUENCE public.items_id_seq"],
    );
    pipeline.ok(&["init"]).await;
    assert_eq!(sql(write).await, "t");

    // Capture cannot even leave its mark, and a DBA puts all back before anyone has looked.
    sql("BEGIN; ALTER SEQUENCE {schema}.missed OWNER TO NAME_next; REVOKE ALL ON {schema}.missed FROM PUBLIC;
         REVOKE INSERT ON {schema}.outbox FROM NAME_dba; DELETE FROM items WHERE id = 1;
         GRANT INSERT ON {schema}.outbox TO NAME_dba; GRANT SELECT, USAGE ON {schema}.missed TO PUBLIC; COMMIT")
    .await;
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_role_that_may_only_read_cannot_turn_capture_off() {
    let pipeline = Pipeline::with_items().await;
    let room = "SELECT last_value FROM {schema}.outbox_room";
    let before = pipeline.sql(room).await;
    pipeline.sql("SET ROLE pg_read_all_data; SELECT {schema}.set_outbox_room(0)").await;
    assert_eq!(pipeline.sql(room).await, before);
}

#[tokio::test]
async fn hardening_that_capture_cannot_work_under_fails_no_write() {
    let pipeline = Pipeline::new().await;
    let sql = async |sql: &str| pipeline.sql(&sql.replace("NAME", &pipeline.name)).await;
    sql("CREATE ROLE NAME; ALTER DATABASE NAME OWNER TO NAME; SET ROLE NAME; CREATE TABLE items (id serial PRIMARY KEY, v text)").await;
    pipeline.configure(&streams(&["items"]));
    sql(&format!("SET ROLE NAME; {}", pipeline.ok(&["init", "--print"]).await)).await;
    pipeline.ok(&["init"]).await;
    let mut marks = 0;
    for (hardening, unqueued) in [
        ("REVOKE EXECUTE ON FUNCTION pg_total_relation_size FROM PUBLIC", 0),
        ("ALTER TABLE {schema}.outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", 200),
        ("REVOKE EXECUTE ON FUNCTION has_sequence_privilege(oid, text) FROM PUBLIC", 200),
    ] {
        let write = "SET ROLE NAME; INSERT INTO items (v) SELECT '' FROM generate_series(1, 200); SELECT lastval() = max(id) FROM items";
        assert_eq!(sql(&format!("{hardening}; {write}")).await, "t");
        marks += unqueued;
        assert_eq!(
            sql("SELECT coalesce(pg_sequence_last_value('{schema}.missed'), 0)").await,
            marks.to_string()
        );
    }
}
