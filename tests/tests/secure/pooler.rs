//! Two producers behind PgBouncer in transaction mode, with a pool of two, TLS and SCRAM.

use tidemark_tests::eventually;

use crate::certificates::Certificates;
use crate::postgres::secure_pipeline;
use crate::support::*;

/// Holds a producer as it records its intent, with a batch in hand, for as long as the test has lock 1.
const GATE: &str = "CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN \
     WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.02); END LOOP; RETURN NULL; END $$; \
     CREATE TRIGGER gate BEFORE UPDATE OF intent ON {schema}.pipeline EXECUTE FUNCTION gate()";
const AT_THE_GATE: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";

#[tokio::test]
async fn a_leader_that_was_paused_behind_a_pooler_moves_nothing_and_no_statement_fails() {
    let certificates = Certificates::new();
    let (postgres, mut pipeline) = secure_pipeline(&certificates).await;
    let pooler = postgres.pooler().await;
    let port = pooler.port("port");
    pipeline.servers.postgres = format!("postgres://127.0.0.1:{port}/{}", pipeline.name);
    pipeline.environment =
        variables("POSTGRES", "USER=everything PASSWORD=wrong CA_FILE=ca.crt", &certificates);
    assert_check_names(&pipeline, &["authentication failed", "TIDEMARK_POSTGRES_PASSWORD"]).await;
    pipeline.environment = variables("POSTGRES", "USER=everything CA_FILE=ca.crt", &certificates);
    // The lease must not run out before the pause, however busy the machine is.
    pipeline
        .init(
            "[[stream]]\nname = 'items'\ntable = 'items'\n[producer]\nflush_interval = '30ms'\nlease = '10s'",
        )
        .await;
    pipeline.sql(GATE).await;

    let (old, _sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.sql("INSERT INTO items SELECT n, 'first' FROM generate_series(1, 100) n").await;
    pipeline.assert_items_arrive().await;
    let gate = pipeline.session().await;
    gate.sql("SELECT pg_advisory_lock(1); UPDATE items SET v = 'stale'").await;
    eventually("the leader has read the stale rows", async || pipeline.sql(AT_THE_GATE).await == "1").await;
    let new = pipeline.start(&["produce"]);
    new.ready().await;
    old.pause().await;
    gate.sql("UPDATE items SET v = 'fresh'").await;
    gate.sql("SELECT pg_advisory_unlock(1)").await;
    pipeline.assert_items_arrive().await;

    let (events, manifests) = (pipeline.topic("items"), pipeline.topic("_progress"));
    let published = events.records().len();
    let resumed_at = old.log().len();
    old.resume();
    eventually("the old leader stands by", async || old.log()[resumed_at..].contains("standing by")).await;
    assert_eq!(events.records().len(), published);
    pipeline.sql("INSERT INTO items VALUES (101, 'last')").await;
    pipeline.assert_items_arrive().await;
    events.assert_ordered();
    let watermarks: Vec<_> =
        manifests.records().iter().map(|record| record.json()["watermark"].as_i64().unwrap()).collect();
    assert!(watermarks.is_sorted(), "{watermarks:?}");
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items__rows WHERE v = 'stale'").await, "0");
    pipeline.ok(&["reconcile", "--once"]).await;

    // The paused leader may have been trimming. Yielding to its locks is by design, and has nothing to do with pooling.
    let log = std::fs::read_to_string(postgres.folder().join("log")).unwrap();
    let failed: Vec<_> =
        log.lines().filter(|line| line.contains("ERROR") && !line.contains("lock timeout")).collect();
    assert_eq!(failed, [""; 0]);
    let connections =
        pipeline.sql("SELECT count(*) FROM pg_stat_activity WHERE usename = 'everything'").await;
    assert!(["1", "2"].contains(&connections.as_str()), "{connections}");
    assert_no_secret(&(old.stop().await + &new.stop().await));
}
