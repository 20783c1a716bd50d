//! A row that exists never passes for deleted, and one that is gone never passes for alive.

use tidemark_tests::{Pipeline, assert_mentions, eventually};

use crate::setup::as_role;

#[tokio::test]
async fn rows_hidden_by_a_policy_suspend_the_stream_instead_of_looking_deleted() {
    let mut pipeline = Pipeline::new().await;
    let owner = as_role(&mut pipeline).await;
    pipeline.sql(&format!("CREATE TABLE items (id int PRIMARY KEY, v text); ALTER TABLE items OWNER TO {owner}; INSERT INTO items VALUES (1, 'a')")).await;
    pipeline.init("[[stream]]\nname = 'items'\ntable = 'items'").await;
    let _stage = pipeline.run();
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
    pipeline.suspended("items", "unreadable").await;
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
        pipeline.assert_exact("items", "*").await;
    }
}

#[tokio::test]
async fn many_keys_that_are_looked_up_together_each_get_their_own_row_or_a_tombstone() {
    let pipeline = Pipeline::new().await;
    let caseless =
        "CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)";
    pipeline.sql(caseless).await;
    // Each has a type, the key of row `n`, and another for a row that moves.
    let tables = [
        ("small", "smallint", "n - 100", "id + 1000"),
        ("uuids", "uuid", "md5(n::text)::uuid", "md5(id::text)::uuid"),
        ("escaped", "varchar(40)", r#"n / 2 || (ARRAY['"', '\"'])[n % 2 + 1]"#, "id || 'x'"),
        ("spelt", "text COLLATE caseless", "'Bob' || n", "lower(id)"),
    ];
    let mut streams = String::new();
    for (table, key_type, ..) in tables {
        pipeline.sql(&format!("CREATE TABLE {table} (id {key_type} PRIMARY KEY, n int NOT NULL)")).await;
        streams += &format!("[[stream]]\nname = '{table}'\ntable = '{table}'\n");
    }
    pipeline.init(&streams).await;
    let _stage = pipeline.run();
    pipeline.wait().await;
    for (table, _, key, moved) in tables {
        pipeline.sql(&format!("INSERT INTO {table} SELECT {key}, n FROM generate_series(1, 200) n")).await;
        pipeline.wait().await;
        let changes = format!(
            "DELETE FROM {table} WHERE n % 5 = 0; UPDATE {table} SET id = {moved} WHERE n % 3 = 0; UPDATE {table} SET n = -n"
        );
        pipeline.sql(&changes).await;
    }
    pipeline.wait().await;
    for (table, ..) in tables {
        pipeline
            .assert_equal(table, if table == "escaped" { "length(id), ascii(id), n" } else { "id, n" })
            .await;
        pipeline.topic(table).assert_ordered();
    }
}
