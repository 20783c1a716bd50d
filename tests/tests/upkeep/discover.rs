//! `discover` prints a file that works as it stands.

use tidemark_tests::{Pipeline, assert_mentions};

use crate::support::*;

#[tokio::test]
async fn its_file_works_and_names_each_decision() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TABLE users (id int PRIMARY KEY, name text, \"passwordHash\" text, token_count int); INSERT INTO users VALUES (1, 'ann', 'SECRET', 2);
             ALTER TABLE users ENABLE ROW LEVEL SECURITY; CREATE TABLE log (at date, line text); CREATE VIEW recent AS TABLE log;
             CREATE TABLE sessions (token text PRIMARY KEY); CREATE TABLE \"two\nlines\" (a int, b int);
             CREATE TABLE bare (); CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child () INHERITS (parent);
             CREATE SCHEMA \"Odd.One\"; CREATE TABLE \"Odd.One\".users (id int PRIMARY KEY); ANALYZE",
        )
        .await;
    let file = pipeline.ok(&["discover"]).await;
    assert_mentions(
        &file,
        &[
            "public.users.passwordHash",
            "no unique key",
            "public.log: read whole",
            "row-level security",
            "public.recent (view)",
            "inheritance children",
            "has no column to copy",
            "\"public.sessions\", # its key",
            "public.users: about 1 row",
        ],
    );
    assert_eq!(pipeline.sql("SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'tidemark%'").await, "0");
    std::fs::write(pipeline.folder().join("tidemark.toml"), &file).unwrap();
    pipeline.ok(&["check"]).await;
    pipeline.ok(&["init"]).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    assert_eq!(stream_names(&pipeline).await.len(), 5);
    assert_eq!(pipeline.clickhouse("SELECT * FROM {db}.users").await, "1\tann\t2");
    assert_eq!(pipeline.ok(&["discover"]).await, file);
    assert!(!pipeline.ok(&["discover", "public.u*"]).await.contains("public.log"));
    assert_mentions(&pipeline.refused(&["discover", "none.*"]).await, &["no table"]);
}
