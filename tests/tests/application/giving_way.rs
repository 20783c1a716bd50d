//! Tidemark holds none of the application's tables while it waits for another, or once it is frozen.

use tidemark_tests::{Pipeline, Session, eventually};

use crate::streams;

const OURS: &str =
    "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tidemark'";

/// Keeps a reader of the view inside its statement until the test lets it go. Advisory locks are tried and not waited
/// for, so that no timeout ends it.
const GATE: &str = "CREATE FUNCTION gate() RETURNS int LANGUAGE plpgsql STABLE AS $$ BEGIN
     WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.01); END LOOP; RETURN 0; END $$";

async fn until_one_is(pipeline: &Pipeline, event: &str) {
    let sql = format!("SELECT count(*) > 0 {OURS} AND wait_event = '{event}'");
    eventually(&format!("a backend is in {event}"), async || pipeline.sql(&sql).await == "t").await;
}

/// Locks `held`. It looks for a deadlock early, so it is the victim of any that lasts.
async fn migrate(pipeline: &Pipeline, held: &str) -> Session {
    let migration = pipeline.session().await;
    migration.sql(&format!("SET deadlock_timeout = '50ms'; BEGIN; LOCK {held}")).await;
    migration
}

/// Fails if one of our backends is seen to have waited for a lock for a while, with `table` held.
async fn assert_never_waits_while_holding(pipeline: &Pipeline, table: &str) {
    let watcher = pipeline.session().await;
    let waits = format!(
        "SELECT count(*) FROM pg_locks w JOIN pg_locks h USING (pid) WHERE pid IN (SELECT pid {OURS}) AND NOT w.granted \
         AND w.waitstart < statement_timestamp() - interval '100 ms' AND h.granted AND h.relation = '{table}'::regclass"
    );
    let rollbacks = async || {
        let sql = "SELECT xact_rollback FROM pg_stat_database WHERE datname = current_database()";
        watcher.sql(sql).await.parse::<u64>().unwrap()
    };
    let before = rollbacks().await;
    eventually("it has tried several times", async || {
        // Often enough to meet a wait of 150 ms.
        for _ in 0..50 {
            assert_eq!(
                watcher.sql(&format!("DO $$ BEGIN PERFORM pg_sleep(0.01); END $$; {waits}")).await,
                "0"
            );
        }
        rollbacks().await > before + 3
    })
    .await;
}

#[tokio::test]
async fn a_batch_is_never_the_other_half_of_a_deadlock() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql("CREATE TABLE a (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE a_all PARTITION OF a DEFAULT; CREATE TABLE b (id int PRIMARY KEY)")
        .await;
    pipeline.init(&streams(&["a", "b"])).await;
    let run = pipeline.run();
    pipeline.wait().await;
    for (id, held) in [(1, "b"), (2, "ONLY a_all")] {
        run.pause().await;
        pipeline.sql(&format!("INSERT INTO a VALUES ({id}); INSERT INTO b VALUES ({id})")).await;
        let migration = migrate(&pipeline, held).await;
        run.resume();
        assert_never_waits_while_holding(&pipeline, "a").await;
        migration.sql(&format!("ALTER TABLE a ADD added_{id} int; COMMIT")).await;
        pipeline.wait().await;
    }
    pipeline.assert_equal("a", "id").await;
    pipeline.assert_equal("b", "id").await;
}

#[tokio::test]
async fn init_and_uninstall_hold_one_table_at_a_time() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); CREATE VIEW ab AS SELECT a.id FROM a JOIN b USING (id)")
        .await;
    pipeline.configure("[[stream]]\nname = 'a'\ntable = 'a'\nview = 'ab'");
    for command in ["init", "uninstall"] {
        let writer = migrate(&pipeline, "b IN ROW EXCLUSIVE MODE").await;
        let meanwhile = async {
            assert_never_waits_while_holding(&pipeline, "a").await;
            writer.sql("LOCK a IN ROW EXCLUSIVE MODE; COMMIT").await;
        };
        let arguments = [command];
        tokio::join!(pipeline.ok(&arguments), meanwhile);
    }
}

#[tokio::test]
async fn a_reader_that_is_frozen_while_it_is_sent_rows_loses_its_lock() {
    let frozen_in = async |command: &[&str]| {
        let pipeline = Pipeline::new().await;
        pipeline
            .sql(&format!(
                "{GATE}; CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items SELECT generate_series(1, 4);
                 CREATE VIEW wide AS SELECT id, repeat('x', 5000000 + gate()) AS v FROM items"
            ))
            .await;
        pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'\nview = 'wide'").await;
        let run = (command != ["produce"]).then(|| pipeline.run());
        if run.is_some() {
            pipeline.wait().await;
        }
        let application = pipeline.session().await;
        application.sql("SELECT pg_advisory_lock(1)").await;
        let reader = pipeline.start(command);
        until_one_is(&pipeline, "PgSleep").await;
        reader.pause().await;
        application.sql("SELECT pg_advisory_unlock(1)").await;
        until_one_is(&pipeline, "ClientWrite").await;
        application
            .sql("SET lock_timeout = '100s'; ALTER TABLE items ADD added int; INSERT INTO items VALUES (5)")
            .await;
    };
    tokio::join!(frozen_in(&["produce"]), frozen_in(&["reconcile", "--once"]));
}
