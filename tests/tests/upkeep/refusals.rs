//! A stream that ClickHouse refuses steps aside in the sink, and the others go on.

use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

async fn parked(pipeline: &Pipeline) -> String {
    pipeline.clickhouse("SELECT count() FROM {db}._tidemark_parked").await
}

#[tokio::test]
async fn a_constraint_or_a_view_that_refuses_the_stream_is_named_and_nothing_is_parked_or_lost() {
    let (pipeline, run) = two_streams(5, "[sink]\nbatch_rows = 50\nflush_interval = '50ms'").await;
    let constraint = |check| format!("ALTER TABLE {{db}}.items__rows ADD CONSTRAINT never CHECK {check}");
    let unconstrained = "ALTER TABLE {db}.items__rows DROP CONSTRAINT never";
    let view = "CREATE MATERIALIZED VIEW {db}.theirs ENGINE = Null AS SELECT throwIf(_deleted) AS x FROM {db}.items__rows";
    let insert = |first| format!("INSERT INTO items SELECT generate_series({first}, {first} + 999)");
    for (obstacle, write, blocker, removal) in [
        (&*constraint("_seq = 0"), &*insert(1000), "constraint never", unconstrained),
        (view, "DELETE FROM items WHERE id = 1", "theirs", "DROP VIEW {db}.theirs"),
    ] {
        let before = pipeline.wait().await;
        pipeline.clickhouse(obstacle).await;
        pipeline.sql(write).await;
        let suspension = pipeline.suspended("items", "refused").await;
        assert_mentions(&suspension["blocker"].to_string(), &[blocker]);
        assert_other_flows(&pipeline).await;
        let served = "SELECT watermark, verdict FROM {db}._tidemark_served WHERE stream = 'items'";
        assert_eq!(pipeline.clickhouse(served).await, format!("{before}\tnot_whole"));
        assert_mentions(
            &run.get("/metrics").await.1,
            &[&format!("{blocker}\",cause=\"refused\",stage=\"sink\"")],
        );
        assert_mentions(&run.log(), &[blocker]);

        // These are read while the earlier ones still wait, and must not carry the ledger past them.
        pipeline.sql("UPDATE items SET v = random() WHERE id < 1100").await;
        pipeline.clickhouse(removal).await;
        pipeline.assert_items_arrive().await;
    }
    assert_eq!(parked(&pipeline).await, "0");
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}._tidemark_holes").await, "0");
    assert_clean(&pipeline).await;

    // It takes tombstones, so each row could be parked, at the cost of halving the batch down to it.
    run.stop().await;
    pipeline.clickhouse(&constraint("_deleted")).await;
    pipeline.configure(&streams(&["other", "items"]));
    pipeline.sql(&insert(5000)).await;
    let _run = pipeline.run();
    assert_mentions(&pipeline.suspended("items", "refused").await.to_string(), &["every row is refused"]);
    assert_eq!(parked(&pipeline).await, "0");
}

#[tokio::test]
async fn a_copy_that_was_altered_by_hand_holds_no_other_and_a_comment_is_harmless() {
    let (pipeline, run) = two_streams(5, "pin_retention = '1h'").await;
    run.stop().await;
    for table in ["items", "items_at", "items__rows", "_tidemark_served"] {
        pipeline.clickhouse(&format!("ALTER TABLE {{db}}.{table} MODIFY COMMENT 'Ours'")).await;
    }
    let _run = pipeline.run();
    pipeline.sql("UPDATE items SET v = 'commented'").await;
    pipeline.assert_items_arrive().await;
    pipeline.clickhouse("ALTER TABLE {db}.items MODIFY COMMENT 'Kept'").await;
    assert_clean(&pipeline).await;
    pipeline.ok(&["init"]).await;
    let comment = "SELECT comment FROM system.tables WHERE database = '{db}' AND name = 'items'";
    assert_eq!(pipeline.clickhouse(comment).await, "Kept");

    pipeline
        .clickhouse("ALTER TABLE {db}.items__rows MODIFY COLUMN v LowCardinality(Nullable(String))")
        .await;
    pipeline.sql("DELETE FROM items WHERE id = 1").await;
    assert_mentions(&pipeline.problem("suspended").await, &["another type", "--rebuild items"]);
    assert_other_flows(&pipeline).await;
    pipeline.ok(&["init", "--rebuild", "items"]).await;
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_migration_that_takes_clickhouse_long_holds_no_other() {
    let (pipeline, _run) = two_streams(5, "").await;
    pipeline.clickhouse("SYSTEM STOP MERGES {db}.items__rows").await;
    pipeline.sql("ALTER TABLE items DROP v, ADD n int; UPDATE items SET n = id").await;
    pipeline.suspended("items", "migrating").await;
    assert_other_flows(&pipeline).await;
    pipeline.clickhouse("SYSTEM START MERGES {db}.items__rows").await;
    pipeline.wait().await;
    pipeline.assert_equal("items", "id, n").await;
}

#[tokio::test]
async fn closed_records_are_not_read_for_a_write_to_another_key() {
    let mut pipeline = Pipeline::new().await;
    pipeline.install_items("[producer]\nmax_row_bytes = '1 KiB'").await;
    let proxy = tidemark_tests::Proxy::to(&pipeline.direct.clickhouse).await;
    pipeline.servers.clickhouse = proxy.url.clone();
    let _run = pipeline.run();
    pipeline.servers = pipeline.direct.clone();
    pipeline.wait().await;
    pipeline.sql("INSERT INTO items SELECT generate_series(1, 50), repeat('x', 2000)").await;
    pipeline.served().await;
    pipeline.ok(&["parked", "drop", "--all"]).await;
    insert_items(&pipeline, 100, 100).await;
    pipeline.wait().await;

    proxy.set_trap(Some(tidemark_tests::Trap::Hold("ROWS UNBOUNDED PRECEDING")));
    insert_items(&pipeline, 101, 101).await;
    pipeline.wait().await;
    proxy.set_trap(None);
    pipeline.sql("UPDATE items SET v = 'small' WHERE id = 7").await;
    let dropped = "SELECT count() FROM {db}._tidemark_parked FINAL WHERE state = 1";
    eventually("its own record is superseded", async || pipeline.clickhouse(dropped).await == "49").await;
}
