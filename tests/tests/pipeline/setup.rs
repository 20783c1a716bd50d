//! `init`, `check` and `uninstall`, and the first load.

use tidemark_tests::{Pipeline, Session, assert_mentions, eventually};

const ITEMS: &str = "[[stream]]\nname = 'items'\ntable = 'items'";

pub async fn new_role(pipeline: &Pipeline, suffix: &str) -> (String, String) {
    let role = format!("{}_{suffix}", pipeline.name);
    pipeline.sql(&format!("CREATE ROLE {role} LOGIN PASSWORD 'test'")).await;
    let mut url = reqwest::Url::parse(&pipeline.direct.postgres).unwrap();
    url.set_username(&role).and(url.set_password(Some("test"))).unwrap();
    (role, url.into())
}

/// Has the binary connect as a new role that owns the database and is no superuser.
pub async fn as_role(pipeline: &mut Pipeline) -> String {
    let (role, url) = new_role(pipeline, "owner").await;
    pipeline.sql(&format!("ALTER DATABASE {} OWNER TO {role}", pipeline.name)).await;
    pipeline.servers.postgres = url;
    role
}

#[tokio::test]
async fn a_plain_owner_installs_and_uninstalls_and_the_application_needs_no_grant() {
    let mut pipeline = Pipeline::new().await;
    let owner = as_role(&mut pipeline).await;
    let (application, url) = new_role(&pipeline, "application").await;
    pipeline.sql(&format!("CREATE TABLE items (id int PRIMARY KEY, v text); ALTER TABLE items OWNER TO {owner}; GRANT INSERT ON items TO {application}")).await;
    pipeline.configure(ITEMS);
    assert_mentions(&pipeline.ok(&["check"]).await, &["has not been run yet"]);
    pipeline.ok(&["init"]).await;
    let stage = pipeline.run();
    let application = Session::open(&url).await;
    application.sql("INSERT INTO items VALUES (1, 'a')").await;
    pipeline.assert_items_arrive().await;
    assert_mentions(&pipeline.ok(&["init"]).await, &["up to date"]);
    assert_mentions(&pipeline.ok(&["check"]).await, &["all is in order\n"]);
    pipeline.ok(&["status", "--check"]).await;
    stage.stop().await;

    pipeline.configure(&format!("{ITEMS}\nexclude = ['misspelt']"));
    assert_mentions(
        &pipeline.refused(&["check"]).await,
        &["FAIL  the edited file can be installed", "misspelt"],
    );
    pipeline.configure(ITEMS);

    assert_mentions(&pipeline.ok(&["uninstall"]).await, &["--drop-data removes them"]);
    application.sql("INSERT INTO items VALUES (2, 'unseen')").await;
    assert_eq!(
        pipeline
            .sql("SELECT count(*), to_regnamespace('{schema}') FROM pg_trigger WHERE NOT tgisinternal")
            .await,
        "0\t\\N"
    );
    assert_eq!(
        (
            pipeline.clickhouse("SELECT v FROM {db}.items").await.as_str(),
            pipeline.topic("items").partitions()
        ),
        ("a", 4)
    );

    // Installed again over what was kept, it makes good what happened in between.
    pipeline.sql("DELETE FROM items WHERE id = 1").await;
    pipeline.ok(&["init"]).await;
    let stage = pipeline.run();
    pipeline.assert_items_arrive().await;
    stage.stop().await;
    pipeline.ok(&["uninstall", "--drop-data"]).await;
    assert_eq!(pipeline.clickhouse("EXISTS DATABASE {db}").await, "0");
    eventually("the topic is gone", async || pipeline.topic("items").partitions() == 0).await;
}

#[tokio::test]
async fn a_dba_can_run_the_printed_sql_for_a_role_that_only_reads() {
    let mut pipeline = Pipeline::new().await;
    let (reader, url) = new_role(&pipeline, "reader").await;
    pipeline.servers.postgres = url;
    pipeline.sql(&format!("CREATE TABLE items (id int PRIMARY KEY, v text, card text); GRANT SELECT (id, v) ON items TO {reader}; INSERT INTO items VALUES (1, 'a')")).await;
    pipeline.configure(&format!("{ITEMS}\nexclude = ['card']"));
    let sql = pipeline.ok(&["init", "--print"]).await;
    assert_mentions(&pipeline.ok(&["init", "--print", "clickhouse"]).await, &["ReplacingMergeTree"]);
    assert_eq!(
        (
            pipeline.sql("SELECT to_regnamespace('{schema}')").await.as_str(),
            pipeline.topic("items").partitions()
        ),
        ("\\N", 0)
    );
    assert_mentions(&pipeline.refused(&["init"]).await, &["permission denied", "init --print"]);

    pipeline.session().await.sql(&sql).await;
    pipeline.sql("INSERT INTO items VALUES (2, 'between the two')").await;
    pipeline.ok(&["init"]).await;
    let _stage = pipeline.run();
    pipeline.sql("INSERT INTO items VALUES (3, 'c')").await;
    pipeline.assert_items_arrive().await;
    for command in [&["check"][..], &["reconcile", "--once"], &["reconcile", "--once", "--summary"]] {
        pipeline.ok(command).await;
    }
}

#[tokio::test]
async fn init_lets_writes_through_while_it_waits_for_a_lock() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text)").await;
    pipeline.configure(ITEMS);
    let long = pipeline.session().await;
    let pid = long.sql("BEGIN; INSERT INTO items VALUES (1, 'open'); SELECT pg_backend_pid()").await;
    assert_mentions(
        &pipeline.refused(&["init", "--timeout", "0s"]).await,
        &[&format!("locked by pid {pid}")],
    );

    let mut init = pipeline.start(&["init"]);
    let queued = "SELECT count(*) FROM pg_locks WHERE relation = 'items'::regclass AND NOT granted";
    eventually("init is asking for the lock", async || pipeline.sql(queued).await == "1").await;
    // Had it kept its place in the queue, this would wait for the open transaction.
    pipeline.sql("SET statement_timeout = '30s'; INSERT INTO items VALUES (2, 'meanwhile')").await;
    long.sql("COMMIT").await;
    assert!(init.exited().await.success());
    let _stage = pipeline.run();
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_first_load_runs_beside_writes_shows_progress_and_resumes_after_a_kill() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text); INSERT INTO items SELECT n, 'old' FROM generate_series(1, 3000) n; ANALYZE items").await;
    pipeline.init(&format!("{ITEMS}\n[producer]\nlease = '3s'\nload_rows_per_second = 1000")).await;
    pipeline.start_failing(&["produce"], "after_load_chunk=2*off->return(SIGKILL)").exited().await;
    let done: usize = pipeline.sql("SELECT scanned FROM {schema}.loads").await.parse().unwrap();
    assert!(0 < done && done < 3000);
    let refusal = pipeline.refused(&["wait", "--timeout", "0s"]).await;
    assert_mentions(&refusal, &[&format!("with {done} rows scanned")]);
    pipeline.start(&["wait"]).logs("items (first load): ").await;

    pipeline.sql("UPDATE items SET v = 'new' WHERE id IN (1, 2999); DELETE FROM items WHERE id = 2; INSERT INTO items VALUES (0, 'behind the cursor')").await;
    let stage = pipeline.run();
    pipeline.assert_items_arrive().await;
    assert_eq!(stage.metric("tidemark_loaded_rows_total").await as usize, 3000 - done);
    assert_mentions(&stage.log(), &["items (first load): "]);
}

#[tokio::test]
async fn a_second_database_cannot_write_into_a_pipelines_topics_unasked() {
    let (pipeline, mut other) = (Pipeline::with_items().await, Pipeline::new().await);
    other.sql("CREATE TABLE items (id int PRIMARY KEY, v text)").await;
    other
        .environment
        .push(("TIDEMARK_CONFIG".into(), pipeline.folder().join("tidemark.toml").to_string_lossy().into()));
    for command in [&["init"][..], &["check"], &["uninstall", "--drop-data"]] {
        assert_mentions(&other.refused(command).await, &["another PostgreSQL database", "--take-over"]);
    }
    let stage = pipeline.run();
    pipeline.sql("INSERT INTO items VALUES (1, 'first database')").await;
    pipeline.assert_items_arrive().await;
    stage.stop().await;

    other.ok(&["init", "--take-over"]).await;
    other.sql("INSERT INTO items VALUES (2, 'second database')").await;
    let _stage = other.run();
    other.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT v FROM {db}.items").await, "second database");
    other.ok(&["uninstall", "--drop-data"]).await;
}
