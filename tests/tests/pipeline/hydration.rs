//! A row that exists never passes for deleted, and one that is gone never passes for alive.

use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::setup::as_role;

#[tokio::test]
async fn rows_hidden_by_a_policy_stop_the_producer_instead_of_looking_deleted() {
    let mut pipeline = Pipeline::new().await;
    let owner = as_role(&mut pipeline).await;
    pipeline.sql(&format!("CREATE TABLE items (id int PRIMARY KEY, v text); ALTER TABLE items OWNER TO {owner}; INSERT INTO items VALUES (1, 'a')")).await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'").await;
    let stage = pipeline.run();
    pipeline.wait().await;
    pipeline
        .sql(
            "ALTER TABLE items ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; UPDATE items SET v = 'b'",
        )
        .await;
    assert_mentions(&pipeline.problem("row-level security").await, &["BYPASSRLS"]);
    for command in ["check", "init"] {
        assert_mentions(&pipeline.refused(&[command]).await, &["row-level security"]);
    }
    assert_mentions(&pipeline.refused(&["reconcile", "--once", "--repair"]).await, &["row-level security"]);
    assert_eq!(stage.get("/readyz").await.0, 503);
    assert_eq!(pipeline.clickhouse("SELECT v FROM {db}.items").await, "a");
    pipeline.sql("ALTER TABLE items NO FORCE ROW LEVEL SECURITY").await;
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn a_table_that_is_rewritten_during_a_batch_does_not_look_empty() {
    let pipeline = Pipeline::new().await;
    // With an older snapshot, a renewal of the lease would fail the batch and so hide the fault.
    pipeline.install_items("[producer]\nlease = '10m'").await;
    pipeline
        .sql(&format!("ALTER DATABASE {} SET default_transaction_isolation = serializable", pipeline.name))
        .await;
    let stage = pipeline.start_failing(&["run", "--no-reconcile"], "before_page=1*return(SIGSTOP)");
    pipeline.wait().await;
    pipeline.sql("INSERT INTO items VALUES (1, 'a')").await;
    stage.paused().await;
    pipeline.sql("ALTER TABLE items ALTER v TYPE text USING v || 'b'").await;
    stage.resume();
    let newest = async || pipeline.clickhouse("SELECT _deleted, v FROM {db}.items__rows FINAL").await;
    eventually("the event lands", async || !newest().await.is_empty()).await;
    assert_eq!(newest().await, "false\tab");
}

#[tokio::test]
async fn a_key_that_changes_only_in_spelling_leaves_a_tombstone() {
    let pipeline = Pipeline::new().await;
    pipeline
        .sql(
            "CREATE SCHEMA apart; CREATE EXTENSION citext SCHEMA apart; CREATE TYPE mood AS ENUM ('sad', 'glad');
             CREATE TABLE items (name apart.citext, amount numeric, mood mood, code char(4), PRIMARY KEY (name, amount, mood, code));
             INSERT INTO items VALUES ('Bob', 1.0, 'sad', 'a')",
        )
        .await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'").await;
    let _stage = pipeline.run();
    for change in ["name = name", "name = 'bob'", "amount = 1.00", "mood = 'glad', code = 'b'"] {
        pipeline.sql(&format!("UPDATE items SET {change}")).await;
        pipeline.wait().await;
        pipeline.assert_equal("items", "*").await;
    }
}

#[tokio::test]
async fn a_locked_table_delays_the_producer_and_nothing_else() {
    let pipeline = Pipeline::with_items().await;
    let stage = pipeline.start_failing(&["run", "--no-reconcile"], "before_page=1*return(SIGSTOP)");
    pipeline.wait().await;
    pipeline.sql("INSERT INTO items VALUES (1, 'a')").await;
    stage.paused().await;
    let migration = pipeline.session().await;
    migration.sql("BEGIN; LOCK items").await;
    stage.resume();
    let waiting = async || {
        pipeline.sql("SELECT waitstart FROM pg_locks WHERE relation = 'items'::regclass AND NOT granted AND waitstart IS NOT NULL").await
    };
    let mut attempts = std::collections::HashSet::new();
    eventually("the producer has given up the lock and asked again", async || {
        attempts.extend(Some(waiting().await).filter(|start| !start.is_empty()));
        attempts.len() > 1
    })
    .await;
    migration.sql("COMMIT").await;
    pipeline.assert_items_arrive().await;
}
