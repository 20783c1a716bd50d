//! Ways in which a copy could be left wrong while `wait` returned.

use tidemark_tests::{Pipeline, Server, Servers, assert_mentions};

use crate::support::*;

#[tokio::test]
async fn an_unlogged_table_that_a_crash_empties_is_emptied_in_the_copy() {
    let postgres = Server::start("postgres").await;
    let pipeline = Pipeline::on(Servers { postgres: postgres.address.clone(), ..Servers::shared() }).await;
    pipeline.sql("CREATE UNLOGGED TABLE items (id int PRIMARY KEY, v text)").await;
    pipeline.init(ITEMS).await;
    let stage = pipeline.run();
    insert_items(&pipeline, 1, 50).await;
    pipeline.assert_items_arrive().await;
    stage.stop().await;

    postgres.control("kill", &[]).await;
    postgres.control("start", &[]).await;
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "0s"]).await, &["unlogged"]);
    let _stage = pipeline.start(&["run"]);
    insert_items(&pipeline, 51, 51).await;
    pipeline.assert_items_arrive().await;
    assert_clean(&pipeline).await;
    pipeline.remove().await;
}

#[tokio::test]
async fn a_failed_first_load_is_not_replaced_by_a_backfill_of_some_rows() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text)").await;
    insert_items(&pipeline, 1, 30).await;
    pipeline.init(ITEMS).await;
    pipeline.sql("UPDATE {schema}.loads SET error = 'permission denied'").await;
    pipeline.ok(&["backfill", "items", "--where", "id = 20"]).await;
    let _stage = pipeline.run();
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_partition_that_is_renamed_before_its_load_still_arrives() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE items (id int PRIMARY KEY, v text) PARTITION BY RANGE (id)").await;
    pipeline.init(ITEMS).await;
    let stage = pipeline.run();
    pipeline.wait().await;
    stage.stop().await;
    pipeline
        .sql(
            "CREATE TABLE staged (LIKE items); INSERT INTO staged VALUES (1, 'a');
             ALTER TABLE items ATTACH PARTITION staged FOR VALUES FROM (0) TO (10)",
        )
        .await;
    pipeline.ok(&["init"]).await;
    pipeline.sql("ALTER TABLE staged RENAME TO items_0").await;
    let _stage = pipeline.run();
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_type_change_that_rewrites_nothing_and_prints_differently_is_followed() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TYPE vector AS (x int, y int); CREATE TABLE items (id int PRIMARY KEY, v cidr, at vector)").await;
    pipeline.sql("INSERT INTO items VALUES (1, '192.0.2.1/32', (1, 2))").await;
    pipeline.init(ITEMS).await;
    let _stage = pipeline.start(&["run"]);
    pipeline.wait().await;
    pipeline.sql("ALTER TABLE items ALTER v TYPE inet").await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT v, at FROM {db}.items__exact").await, "192.0.2.1\t(1,2)");
}

#[tokio::test]
async fn a_column_that_takes_the_name_of_a_dropped_one_has_that_name_in_the_view() {
    let (pipeline, _run) = serving(3, "").await;
    for step in ["ADD v_new int; UPDATE items SET v_new = id", "DROP v", "RENAME v_new TO v"] {
        pipeline.sql(&format!("ALTER TABLE items {step}")).await;
        pipeline.wait().await;
    }
    pipeline.assert_equal("items", "id, v").await;
    assert_clean(&pipeline).await;
}

#[tokio::test]
async fn a_number_marks_a_soft_delete_unless_it_is_zero_and_any_row_can_be_a_tombstone() {
    let pipeline = Pipeline::new().await;
    let required = ["date", "time", "timestamptz", "numeric(70,2)", "float4", "uuid", "bool", "bytea"];
    let defaults = ["now()", "now()", "now()", "1", "1", "gen_random_uuid()", "true", "'a'"];
    let columns: String = (0..)
        .zip(required)
        .zip(defaults)
        .map(|((n, kind), value)| format!(", c{n} {kind} NOT NULL DEFAULT {value}"))
        .collect();
    pipeline
        .sql(&format!("CREATE TABLE items (id int PRIMARY KEY, deleted smallint DEFAULT 0{columns})"))
        .await;
    pipeline.sql("INSERT INTO items VALUES (1, 0), (2, NULL), (3, 1), (4, 0)").await;
    pipeline.init(&format!("{ITEMS}soft_delete = 'deleted'")).await;
    // The constraint as the first release made it, which no tombstone of this table passes.
    let constraint = "CONSTRAINT tombstone_has_no_content";
    pipeline.clickhouse(&format!("ALTER TABLE {{db}}.items__rows DROP {constraint}")).await;
    let check = "CHECK NOT _deleted OR c0 = defaultValueOfArgumentType(c0)";
    pipeline.clickhouse(&format!("ALTER TABLE {{db}}.items__rows ADD {constraint} {check}")).await;
    let comment = "SELECT comment FROM system.tables WHERE database = '{db}' AND name = 'items__rows'";
    let released = pipeline.clickhouse(comment).await.replace(r#""tidemark":2"#, r#""tidemark":1"#);
    pipeline.clickhouse(&format!("ALTER TABLE {{db}}.items__rows MODIFY COMMENT '{released}'")).await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("DELETE FROM items WHERE id = 4").await;
    pipeline.wait().await;
    assert_eq!(pipeline.clickhouse("SELECT id FROM {db}.items ORDER BY id").await, "1\n2");
    assert_proven_equal(&pipeline).await;
    let forged = "INSERT INTO {db}.items__rows (id, _deleted, c0) VALUES (9, true, '2020-01-01')";
    assert_mentions(&pipeline.try_clickhouse(forged).await.unwrap_err(), &["tombstone_has_no_content"]);
}
