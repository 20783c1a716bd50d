//! Enums, domains, composites and ranges change under the tables that use them.

use tidemark_tests::{Pipeline, eventually};

use crate::support::*;

#[tokio::test]
async fn a_change_to_how_values_read_is_followed_at_any_depth() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE TYPE mood AS ENUM ('new', 'paid'); CREATE DOMAIN moods AS mood[];
             CREATE TYPE span AS RANGE (subtype = mood); CREATE TYPE core AS (m moods); CREATE TYPE shell AS (c core);
             CREATE TABLE plain (id int PRIMARY KEY, v mood); INSERT INTO plain VALUES (1, 'new');
             CREATE TABLE ranged (id int PRIMARY KEY, v span_multirange); INSERT INTO ranged VALUES (1, '{[new,paid)}');
             CREATE TABLE nested (id int PRIMARY KEY, v shell); INSERT INTO nested VALUES (1, ROW(ROW('{new}')));
             CREATE TABLE keyed (id int, v mood, PRIMARY KEY (v, id));
             INSERT INTO keyed SELECT n, 'new' FROM generate_series(1, 30) n;
             CREATE TABLE priced (id int PRIMARY KEY, v numeric(6, 2)); INSERT INTO priced VALUES (1, 1.5)",
        )
        .await;
    let tables = ["plain", "ranged", "nested", "keyed", "priced"];
    pipeline.init(&streams(&tables)).await;
    let _run = pipeline.start(&["run"]);
    pipeline.wait().await;
    for change in [
        "ALTER TABLE priced ALTER v TYPE numeric;
         ALTER TYPE mood RENAME VALUE 'new' TO 'old'; ALTER TYPE mood ADD VALUE 'new' BEFORE 'paid'",
        "ALTER TYPE core ADD ATTRIBUTE n int",
        "ALTER TYPE mood RENAME VALUE 'old' TO 'spare'; ALTER TYPE mood RENAME VALUE 'new' TO 'old';
         ALTER TYPE mood RENAME VALUE 'spare' TO 'new'",
    ] {
        pipeline.sql(change).await;
        pipeline.wait().await;
        for table in tables {
            pipeline.assert_exact(table, "id, v").await;
        }
    }
}

#[tokio::test]
async fn a_row_that_commits_after_its_keys_label_was_renamed_arrives() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TYPE mood AS ENUM ('new'); CREATE TABLE items (id mood PRIMARY KEY)").await;
    pipeline.init(&format!("{ITEMS}[reconciler]\npatience = '2s'")).await;
    let _run = pipeline.run();
    pipeline.wait().await;
    let writer = pipeline.session().await;
    writer.sql("BEGIN; INSERT INTO items VALUES ('new')").await;
    pipeline.sql("ALTER TYPE mood RENAME VALUE 'new' TO 'old'").await;
    // Before that, a pass may give up on the stages, which are replacing the view.
    let pass = async || pipeline.refused(&["reconcile", "--once", "--repair"]).await;
    eventually("a pass waits for the writer", async || pass().await.contains("an open transaction")).await;
    writer.sql("COMMIT").await;
    let _service = pipeline.start(&["reconcile"]);
    pipeline.wait().await;
    pipeline.assert_exact("items", "id").await;
}

#[tokio::test]
async fn a_key_whose_old_text_would_not_parse_is_rebuilt() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql("CREATE TYPE mood AS ENUM ('new', 'paid'); CREATE TABLE items (id mood[] PRIMARY KEY)")
        .await;
    pipeline.init(ITEMS).await;
    pipeline.sql("ALTER TYPE mood RENAME VALUE 'new' TO 'old'").await;
    pipeline.problem("stream items is being rebuilt").await;
}

#[tokio::test]
async fn a_type_that_is_renamed_or_moved_owes_nothing() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE SCHEMA elsewhere; CREATE TYPE mood AS ENUM ('new', 'paid'); CREATE DOMAIN code AS int;
             CREATE TYPE span AS RANGE (subtype = int); CREATE TYPE vector AS RANGE (subtype = int);
             CREATE TABLE items (id code, m mood, s span, v vector, PRIMARY KEY (id, m, s));
             INSERT INTO items VALUES (1, 'new', '[1,2)', '[3,4)')",
        )
        .await;
    pipeline.init(ITEMS).await;
    // With no reconciler, `wait` would not return over a resync.
    let _run = pipeline.run();
    pipeline.wait().await;
    for change in [
        "ALTER TYPE mood RENAME TO state; ALTER TYPE span RENAME TO stretch; ALTER TYPE vector RENAME TO arrow",
        "ALTER DOMAIN code RENAME TO number; ALTER TYPE state ADD VALUE 'lost' BEFORE 'new'",
        "ALTER TYPE state SET SCHEMA elsewhere; ALTER TYPE arrow SET SCHEMA elsewhere",
        "ALTER SCHEMA elsewhere RENAME TO far",
    ] {
        pipeline.sql(change).await;
        pipeline.wait().await;
    }
    pipeline.sql("UPDATE items SET m = 'paid'").await;
    pipeline.wait().await;
    pipeline.assert_exact("items", "id, m, s, v").await;
}
