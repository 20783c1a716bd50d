//! With no `flush_interval`, an idle producer waits in PostgreSQL for the next draw from the outbox's sequence.

use tidemark_tests::{Pipeline, eventually};

const WAITING: &str = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";

#[tokio::test]
async fn the_wait_for_a_draw_holds_no_gap_and_outlives_its_connection() {
    let pipeline = Pipeline::new().await;
    pipeline.install_items("[producer]\nlease = '3s'\n[sink]\n").await;
    let _run = pipeline.run();
    pipeline.wait().await;
    let locks = format!(
        "SELECT string_agg(mode, ', ') FROM pg_locks WHERE relation = 'tidemark_{}.outbox_seq_seq'::regclass \
         AND pid IN (SELECT pid {WAITING})",
        pipeline.name
    );
    eventually("it waits under a reader's lock alone", async || {
        pipeline.sql(&locks).await == "AccessShareLock"
    })
    .await;

    // The draw is seen long before the commit, of which the sequence shows nothing.
    let writer = pipeline.session().await;
    writer.sql("BEGIN; INSERT INTO items VALUES (1, 'rolled back'); ROLLBACK").await;
    writer.sql("BEGIN; INSERT INTO items VALUES (2, 'late'); SELECT pg_sleep(0.3); COMMIT").await;
    pipeline.assert_items_arrive().await;

    let end = format!("SELECT count(pg_terminate_backend(pid)) {WAITING}");
    eventually("its connection is ended", async || pipeline.sql(&end).await == "1").await;
    pipeline.sql("INSERT INTO items VALUES (3, 'after')").await;
    pipeline.assert_items_arrive().await;
    eventually("it waits again", async || pipeline.sql(&locks).await == "AccessShareLock").await;
}
