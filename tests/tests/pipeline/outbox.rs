//! The outbox stays small, and a page of it stays cheap.

use tidemark_tests::{Pipeline, eventually};

/// The rows belong to no stream, so only the outbox is read.
fn queue(rows: u64) -> String {
    format!(
        "INSERT INTO {{schema}}.outbox (stream, key) SELECT 'other', '{{}}' FROM generate_series(1, {rows})"
    )
}

async fn statistic(pipeline: &Pipeline, expression: &str) -> u64 {
    let sql =
        format!("SELECT {expression} FROM pg_stat_user_tables WHERE relid = '{{schema}}.outbox'::regclass");
    pipeline.sql(&sql).await.parse().unwrap()
}

async fn until_trimmed(pipeline: &Pipeline, through: u64) {
    let is_trimmed = format!("SELECT trimmed = {through} FROM {{schema}}.pipeline");
    eventually("the outbox is trimmed", async || pipeline.sql(&is_trimmed).await == "t").await;
}

#[tokio::test]
async fn a_backlog_is_read_once_under_the_statistics_of_an_emptier_outbox() {
    const ROWS: u64 = 10_000;
    let pipeline = Pipeline::new().await;
    pipeline.install_items("[producer]\nbatch_rows = 400").await;
    for sql in [
        "ALTER TABLE {schema}.outbox SET (autovacuum_enabled = false)",
        &queue(ROWS),
        "DELETE FROM {schema}.outbox WHERE seq % 20 <> 0",
        "VACUUM {schema}.outbox",
        &queue(ROWS),
    ] {
        pipeline.sql(sql).await;
    }
    let producer = pipeline.start(&["produce"]);
    until_trimmed(&pipeline, 2 * ROWS).await;
    producer.stop().await;
    // A backend reports its counts as it ends.
    let backends = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'tidemark' AND datname = current_database()";
    eventually("its backends have ended", async || pipeline.sql(backends).await == "0").await;
    let read = statistic(&pipeline, "seq_tup_read + idx_tup_fetch").await;
    assert!((ROWS..10 * ROWS).contains(&read), "{read} rows were read");
}

#[tokio::test]
async fn the_producer_vacuums_what_it_has_trimmed() {
    let pipeline = Pipeline::with_items().await;
    pipeline.sql(&queue(100_000)).await;
    let _producer = pipeline.start(&["produce"]);
    eventually("the outbox is vacuumed", async || statistic(&pipeline, "vacuum_count").await > 0).await;
}

#[tokio::test]
async fn a_poll_does_not_walk_through_what_was_trimmed() {
    // Too few for a vacuum, and some 240 pages of the index.
    const ROWS: u64 = 90_000;
    let pipeline = Pipeline::with_items().await;
    for sql in [
        "ALTER TABLE {schema}.outbox SET (autovacuum_enabled = false)",
        &queue(ROWS),
        "ANALYZE {schema}.outbox",
    ] {
        pipeline.sql(sql).await;
    }
    let _producer = pipeline.start(&["produce"]);
    until_trimmed(&pipeline, ROWS).await;
    let mut readings = Vec::new();
    for _ in 0..2 {
        let scans = statistic(&pipeline, "idx_scan").await;
        eventually("it has polled", async || statistic(&pipeline, "idx_scan").await > scans + 40).await;
        let pages =
            statistic(&pipeline, "pg_stat_get_blocks_fetched('{schema}.outbox_pkey'::regclass)").await;
        readings.push((statistic(&pipeline, "idx_scan").await, pages));
    }
    let pages_each = (readings[1].1 - readings[0].1) / (readings[1].0 - readings[0].0);
    assert!(pages_each < 40, "a scan read {pages_each} pages");
}
