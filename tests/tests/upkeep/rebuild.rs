//! The old view serves every row until the new generation is loaded and verified.

use std::cell::Cell;

use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::support::*;

const ROWS: u32 = 3000;

async fn type_of_v(pipeline: &Pipeline) -> String {
    pipeline.clickhouse("SELECT toTypeName(v) FROM {db}.items LIMIT 1").await
}

/// Counts the view's rows all through `work`, and requires that no query fails or finds fewer than `rows`.
async fn never_fewer(pipeline: &Pipeline, rows: u32, work: impl Future<Output = ()>) {
    let is_done = Cell::new(false);
    let count = async {
        while !is_done.get() {
            let seen: u32 = pipeline.clickhouse("SELECT count() FROM {db}.items").await.parse().unwrap();
            assert!(seen >= rows, "the view has {seen} of {rows} rows");
            // Paces the reads, so that other tests get their share of the machine.
            tokio::time::sleep(std::time::Duration::from_millis(40)).await;
        }
    };
    tokio::join!(count, async {
        work.await;
        is_done.set(true);
    });
}

#[tokio::test]
async fn a_change_of_type_rebuilds_its_stream_unasked_and_no_reader_sees_fewer_rows() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(&format!(
            "CREATE TABLE other (id serial PRIMARY KEY);
             CREATE TABLE items (id varchar PRIMARY KEY DEFAULT gen_random_uuid(), v numeric(10, 2), tag text);
             INSERT INTO items (v) SELECT generate_series(1, {ROWS})"
        ))
        .await;
    pipeline.init(&(streams(&["other", "items"]) + "[producer]\nload_rows_per_second = 2000")).await;
    let _run = pipeline.start(&["run"]);
    pipeline.wait().await;
    pipeline.sql("ALTER TABLE items RENAME tag TO label").await;
    never_fewer(&pipeline, ROWS, async {
        for change in [
            "ALTER v TYPE numeric(10, 4)",
            "ALTER id DROP DEFAULT, ALTER id TYPE uuid USING id::uuid, ALTER label TYPE text[] USING ARRAY[label]",
        ] {
            pipeline.sql(&format!("ALTER TABLE items {change}; INSERT INTO items VALUES (gen_random_uuid(), 0.0625)")).await;
            assert_other_flows(&pipeline).await;
            pipeline.wait().await;
            assert!(pipeline.status().await["streams"][0]["verified"].is_i64());
            pipeline.assert_equal("items", "id, CAST(v * 10000 AS bigint)").await;
        }
        until_tables_are(&pipeline, "items\nitems__rows_3").await;
    })
    .await;
    // Only `init` takes on a new name.
    assert_eq!(pipeline.clickhouse("SELECT DISTINCT length(tag) FROM {db}.items WHERE v > 1").await, "1");
}

#[tokio::test]
async fn the_swap_survives_a_kill_at_each_step_and_is_safe_to_ask_for_twice() {
    let (pipeline, run) = serving(ROWS, "pin_retention = '1h'").await;
    let (before, rebuild) = (pipeline.wait().await, ["init", "--rebuild", "items"]);
    run.stop().await;
    never_fewer(&pipeline, ROWS, async {
        pipeline.sql("ALTER TABLE items ALTER v TYPE int USING id; INSERT INTO items VALUES (0, 0)").await;
        pipeline.start_failing(&rebuild, "after_init_step=4*off->return(SIGKILL)").exited().await;
        pipeline.ok(&rebuild).await;
        assert_mentions(&pipeline.tidemark(&rebuild).await.text(), &["already being rebuilt"]);
        assert_mentions(&pipeline.refused(&["reclaim"]).await, &["being rebuilt"]);
        pipeline.start_failing(&["produce"], "after_load_chunk=return(SIGKILL)").exited().await;

        let _producer = pipeline.start(&["produce"]);
        for step in ["before_swap", "before_view"] {
            pipeline.start_failing(&["sink"], &format!("{step}=return(SIGKILL)")).exited().await;
            assert_eq!(type_of_v(&pipeline).await, "Nullable(String)");
            let served =
                pipeline.clickhouse("SELECT watermark, verdict, reasons FROM {db}._tidemark_served").await;
            assert_eq!(served, format!("{before}\tbehind\t['rebuild']"));
            assert_mentions(&pipeline.refused(&["wait", "--timeout", "0s"]).await, &["being rebuilt"]);
        }
        pipeline.start_failing(&["sink"], "after_swap=return(SIGKILL)").exited().await;
        assert_eq!(type_of_v(&pipeline).await, "Nullable(Int32)");
        let _sink = pipeline.start(&["sink"]);
        until_tables_are(&pipeline, "items\nitems__feed_3\nitems__history_3\nitems__rows_3\nitems_at").await;
        pipeline.assert_items_arrive().await;
    })
    .await;
    let at = async |pin| {
        pipeline.try_clickhouse(&format!("SELECT count() FROM {{db}}.items_at(watermark = {pin})")).await
    };
    let after = pipeline.wait().await;
    assert_eq!(at(after).await, Ok((ROWS + 1).to_string()));
    assert_mentions(&at(before.midpoint(after)).await.unwrap_err(), &["below the history"]);
}

#[tokio::test]
async fn a_generation_that_differs_or_has_parked_a_row_does_not_get_the_view() {
    let (pipeline, _run) = serving(20, "[producer]\nmax_row_bytes = '1 KiB'").await;
    // A reconciler that has been heard from, and has yet to make its pass.
    pipeline.sql("UPDATE {schema}.pipeline SET reconciler_until = 'infinity'").await;
    pipeline.sql("ALTER TABLE items ALTER v TYPE bytea USING v::bytea; INSERT INTO items VALUES (0, repeat('x', 2000)::bytea)").await;
    let loaded = "SELECT count() FROM {db}.items__rows_2 FINAL";
    eventually("it is loaded", async || pipeline.try_clickhouse(loaded).await.as_deref() == Ok("21")).await;
    pipeline
        .clickhouse("ALTER TABLE {db}.items__rows_2 DELETE WHERE id = 5 SETTINGS mutations_sync = 2")
        .await;
    let old_serves = async |mention| {
        assert_mentions(&pipeline.refused(&["wait", "--timeout", "4s"]).await, &[mention]);
        assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items").await, "20");
    };
    pipeline.ok(&["parked", "drop", "--all"]).await;
    old_serves("being rebuilt").await;
    pipeline.sql("UPDATE items SET v = v WHERE id = 0").await;
    assert_eq!(reconcile(&pipeline, &["--repair"]).await["streams"][0]["repaired"], 1);
    old_serves("is parked").await;
    pipeline.sql("UPDATE items SET v = 'small' WHERE id = 0").await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items").await, "21");
}

#[tokio::test]
async fn a_column_that_was_still_being_filled_does_not_fail_the_old_view() {
    let (pipeline, run) = serving(ROWS, "").await;
    run.stop().await;
    pipeline.configure(&format!("{ITEMS}[producer]\nload_rows_per_second = 10"));
    let _run = pipeline.run();
    pipeline.sql("ALTER TABLE items ADD flag int NOT NULL DEFAULT 7").await;
    let last =
        async || pipeline.try_clickhouse(&format!("SELECT * FROM {{db}}.items WHERE id = {ROWS}")).await;
    eventually("the view has the column", async || last().await.is_err()).await;
    pipeline.sql("ALTER TABLE items ALTER v TYPE int USING id").await;
    eventually("the view answers", async || last().await == Ok(format!("{ROWS}\tv{ROWS}"))).await;
}
