//! Dumps and logical replication of a database that has capture, by the recipes in docs/application.md.

use tidemark_tests::{Pipeline, Server, Servers, assert_mentions, eventually};

const PAGE: &str = include_str!("../../../docs/application.md");
const TRIGGERS: &str = "SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal";

/// The page's shell block that has `part`.
fn recipe(part: &str) -> &'static str {
    PAGE.split("```")
        .filter_map(|block| block.strip_prefix("sh\n"))
        .find(|block| block.contains(part))
        .unwrap()
}

async fn shell(source: &Pipeline, target: &Pipeline, script: &str) {
    let [from, to] = [source, target].map(|pipeline| &pipeline.direct.postgres);
    crate::guides::shell(source, &format!("SOURCE='{from}' TARGET='{to}'\n{script}")).await;
}

#[tokio::test]
async fn a_dump_restores_without_capture() {
    let source = Pipeline::with_items().await;
    source.sql("INSERT INTO items VALUES (1, 'dumped')").await;
    let whole =
        format!("pg_dump \"$SOURCE\" | psql -v ON_ERROR_STOP=1 \"$TARGET\"\n{}", recipe("DROP SCHEMA"));
    for script in [recipe("pg_restore --list"), &whole] {
        let target = Pipeline::new().await;
        shell(&source, &target, script).await;
        assert_eq!(
            target
                .sql(&format!("INSERT INTO items VALUES (2, 'new'); SELECT count(*) FROM items; {TRIGGERS}"))
                .await,
            "2\n0"
        );
    }
}

#[tokio::test]
async fn the_databases_owner_can_dump_it_whoever_ran_init() {
    let source = Pipeline::new().await;
    let owner = format!("{}_owner", source.name);
    source.sql(&format!("CREATE ROLE {owner}; ALTER DATABASE {} OWNER TO {owner}", source.name)).await;
    source.install_items("").await;
    source.sql(&format!("ALTER TABLE items OWNER TO {owner}")).await;
    shell(&source, &source, "pg_dump --role shop_owner \"$SOURCE\"").await;
}

#[tokio::test]
async fn a_blue_green_upgrade_replicates_the_outbox_and_takes_over() {
    let server = Server::start("postgres").await;
    let servers = Servers { postgres: server.address.clone(), ..Servers::shared() };
    let (mut blue, green) = (Pipeline::on(servers.clone()).await, Pipeline::on(servers).await);
    blue.sql("ALTER SYSTEM SET wal_level = logical").await;
    server.control("stop", &[]).await;
    server.control("start", &[]).await;
    blue.sql("CREATE PUBLICATION everything FOR ALL TABLES").await;
    blue.sql("SELECT FROM pg_create_logical_replication_slot('debezium', 'pgoutput')").await;
    blue.sql("CREATE TABLE items (id int PRIMARY KEY, v text); INSERT INTO items VALUES (1, 'loaded')").await;
    blue.configure(&crate::streams(&["items"]));
    assert_mentions(&blue.ok(&["check"]).await, &["warn ", "FOR ALL TABLES"]);
    assert_mentions(&blue.refused(&["init"]).await, &["FOR ALL TABLES", "--allow-publication"]);
    blue.ok(&["init", "--allow-publication"]).await;
    let run = blue.run();
    blue.wait().await;
    run.stop().await;

    shell(&blue, &green, "pg_dump \"$SOURCE\" | psql -v ON_ERROR_STOP=1 \"$TARGET\"").await;
    // A subscription that made its own slot on the same server would wait for itself.
    blue.sql("SELECT FROM pg_create_logical_replication_slot('green', 'pgoutput')").await;
    let subscribe = "PUBLICATION everything WITH (copy_data = false, create_slot = false)";
    green.sql(&format!("CREATE SUBSCRIPTION green CONNECTION '{}' {subscribe}", blue.direct.postgres)).await;
    let run = blue.run();
    blue.sql("INSERT INTO items VALUES (2, 'blue'), (3, 'blue'); DELETE FROM items WHERE id = 1").await;
    blue.assert_items_arrive().await;
    run.stop().await;
    blue.sql("INSERT INTO items VALUES (4, 'queued')").await;
    eventually("green has caught up", async || green.sql("SELECT sum(id) FROM items").await == "9").await;
    green.sql("DROP SUBSCRIPTION green").await;
    // Green's sequence is behind the outbox's rows.
    green.sql("INSERT INTO items SELECT n, 'green' FROM generate_series(10, 29) n").await;

    (blue.servers.postgres, blue.direct.postgres) =
        (green.direct.postgres.clone(), green.direct.postgres.clone());
    blue.ok(&["init", "--take-over"]).await;
    blue.sql("UPDATE items SET v = 'taken over' WHERE id < 20").await;
    let run = blue.start(&["run"]);
    blue.assert_items_arrive().await;
    run.stop().await;
    blue.ok(&["uninstall", "--drop-data"]).await;
}
