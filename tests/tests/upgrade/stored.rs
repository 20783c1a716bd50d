//! Every stage is stopped for the upgrade, and all that the release stored opens whole.

use serde_json::{Value as Json, json};
use tidemark_tests::{Server, Servers, Session, assert_mentions, eventually, read_as_documented};

use crate::shop::{Binary, ORDER, STREAMS, Shop};

/// Leaves a changed schema, a pin, a parked record, a backlog in Kafka and in the outbox, and a pending load.
/// Returns the pin.
async fn fill(shop: &Shop) -> i64 {
    let (producer, sink) = (shop.start(&["produce"]), shop.start(&["sink"]));
    shop.wait().await;
    shop.sql(
        "ALTER TABLE orders ALTER total TYPE numeric(10, 3); UPDATE orders SET total = 0.125 WHERE id < 9",
    )
    .await;
    shop.served().await;
    shop.assert_clean_pass().await;
    let pin = shop.wait().await;
    shop.sql("UPDATE orders SET total = 'NaN' WHERE id = 50").await;
    shop.served().await;
    sink.stop().await;

    shop.sql("UPDATE orders SET note = 'in Kafka' WHERE id < 5; DELETE FROM orders WHERE id = 5").await;
    shop.published().await;
    shop.sql("ALTER TABLE orders ADD colour text; UPDATE orders SET colour = 'red' WHERE id = 6").await;
    shop.published().await;
    producer.stop().await;

    shop.sql("ALTER TABLE notes ADD stars int DEFAULT 3").await;
    shop.start_failing(&["produce"], "after_reservation=return(SIGKILL)").exited().await;
    shop.sql("UPDATE orders SET note = 'in the outbox' WHERE id IN (4, 7); DELETE FROM orders WHERE id = 8")
        .await;
    pin
}

async fn parked(shop: &Shop) -> Json {
    shop.tidemark(&["parked", "list", "--json"]).await.json()
}

#[tokio::test]
async fn what_the_release_stored_drains_replays_and_verifies() {
    let mut shop = Shop::released().await;
    let pin = fill(&shop).await;
    let (at_pin, was_parked, status) = (shop.orders_at(pin).await, parked(&shop).await, shop.status().await);
    let stored: i64 = shop.clickhouse("SELECT max(_seq) FROM {db}.orders__rows").await.parse().unwrap();
    let [published, head] = ["published", "head"].map(|seq| status[seq].as_i64().unwrap());
    assert!(pin < stored && stored < published && published < head, "{status:#}");
    assert_mentions(&status["streams"].to_string(), &["stars"]);
    assert_eq!((at_pin.lines().count(), was_parked.as_array().unwrap().len()), (50, 1));
    let untouched = "SELECT id, _seq FROM {db}.orders__rows FINAL WHERE id BETWEEN 10 AND 49 ORDER BY id";
    let seqs = shop.clickhouse(untouched).await;
    let write = "INSERT INTO notes (body) VALUES ('new'); SELECT lastval() = currval('notes_id_seq')";
    assert_eq!(shop.sql(write).await, "f");
    assert_mentions(&shop.views_without_a_definer().await, &["_tidemark_served", "notes", "orders_at"]);

    shop.upgrade().await;
    assert_eq!(shop.views_without_a_definer().await, "");
    assert_eq!(shop.sql(write).await, "t");
    assert_eq!((shop.orders_at(pin).await, parked(&shop).await), (at_pin.clone(), was_parked));
    let run = shop.run();
    shop.sql("UPDATE orders SET total = 50 WHERE id = 50").await;
    shop.served().await;
    shop.wait().await;
    let assert_whole = async || {
        shop.assert_equal("orders", &format!("{ORDER}, colour")).await;
        shop.assert_equal("notes", "id, body, stars").await;
        assert_eq!(
            (shop.orders_at(pin).await, shop.clickhouse(untouched).await),
            (at_pin.clone(), seqs.clone())
        );
    };
    assert_whole().await;

    shop.clickhouse("TRUNCATE {db}.orders__rows").await;
    shop.clickhouse("TRUNCATE {db}.notes__rows").await;
    shop.ok(&["replay", "--from", "earliest"]).await;
    assert_whole().await;
    shop.assert_clean_pass().await;
    shop.ok(&["check"]).await;
    let status = shop.status().await;
    assert_eq!((&status["problems"], &status["last_incident"]), (&json!([]), &Json::Null));
    run.stop().await;

    // A user's consumer reads the events of both binaries, each at its own scale.
    let printed = read_as_documented(&shop, "orders").await.join("\n");
    let totals = ["'apple 1', 'total': Decimal('1.25')", "Decimal('0.125')", "parked", "Decimal('50.000')"];
    assert_mentions(&printed, &totals);
}

#[tokio::test]
async fn a_clone_that_is_upgraded_first_does_not_shut_production_out() {
    let mut shop = Shop::released().await;
    let server = Session::open(&Servers::shared().postgres).await;
    let (name, production) = (shop.name.clone(), shop.servers.postgres.clone());
    for clone in ["early", "late"] {
        server.sql(&format!("CREATE DATABASE {name}_{clone} TEMPLATE {name}")).await;
        shop.servers.postgres = format!("{production}_{clone}");
        shop.switch_to(Binary::Todays);
        assert_mentions(&shop.refused(&["init"]).await, &["has a copy of the pipeline"]);
        let producer = shop.start(&["produce"]);
        producer.logs("has a copy of the pipeline").await;
        producer.stop().await;
        server.sql(&format!("DROP DATABASE {name}_{clone} WITH (FORCE)")).await;
        shop.servers.postgres = production.clone();
        shop.ok(&["init"]).await;
    }
    let _run = shop.run();
    shop.wait().await;
    shop.assert_equal("orders", ORDER).await;
}

#[tokio::test]
async fn a_restored_dump_that_is_upgraded_first_is_refused_too() {
    let (staging, mut shop) = tokio::join!(Server::start("postgres"), Shop::released());
    let dump = staging.control("tool", &["pg_dump", "--inserts", "--dbname", &shop.direct.postgres]).await;
    let statements: Vec<_> = dump.lines().filter(|line| !line.starts_with('\\')).collect();
    Session::open(&staging.address).await.sql(&statements.join("\n")).await;
    shop.switch_to(Binary::Todays);
    shop.servers.postgres = staging.address.clone();
    assert_mentions(&shop.refused(&["init"]).await, &["has a copy of the pipeline", "--take-over"]);
    shop.servers = shop.direct.clone();
    shop.ok(&["init"]).await;
}

#[tokio::test]
async fn an_upgrade_that_is_rehearsed_on_a_physical_clone_leaves_production_alone() {
    let primary = Server::start("postgres").await;
    let mut shop =
        Shop::released_on(Servers { postgres: primary.address.clone(), ..Servers::shared() }).await;
    let _run = shop.run();
    shop.wait().await;
    let snapshot = primary.standby().await;
    snapshot.control("promote", &[]).await;
    shop.sql("UPDATE orders SET note = 'later' WHERE id = 1").await;
    shop.wait().await;

    shop.switch_to(Binary::Todays);
    shop.servers.postgres = format!("{}/{}", snapshot.address.rsplit_once('/').unwrap().0, shop.name);
    for command in [&["init"][..], &["uninstall", "--drop-data"]] {
        assert_mentions(&shop.refused(command).await, &["is a physical copy"]);
    }
    let producer = shop.start(&["produce"]);
    producer.logs("is a physical copy").await;
    producer.stop().await;

    shop.servers = shop.direct.clone();
    shop.switch_to(Binary::Released);
    shop.sql("UPDATE orders SET note = 'still' WHERE id = 2").await;
    shop.wait().await;
    shop.assert_copied().await;
}

#[tokio::test]
async fn rows_that_the_release_took_for_deleted_arrive_before_the_copy_is_whole() {
    let mut shop = Shop::released().await;
    shop.sql("CREATE TABLE marked (id int PRIMARY KEY, gone int); INSERT INTO marked VALUES (1, 0), (2, 1)")
        .await;
    shop.init(&format!("[[stream]]\nname = 'marked'\ntable = 'marked'\nsoft_delete = 'gone'\n{STREAMS}"))
        .await;
    let run = shop.run();
    shop.wait().await;
    run.stop().await;
    assert_eq!(shop.clickhouse("SELECT id FROM {db}.marked").await, "");
    shop.switch_to(Binary::Todays);
    shop.ok(&["init"]).await;
    let _run = shop.run();
    shop.served().await;
    shop.refused(&["wait", "--timeout", "1s"]).await;
    let _reconciler = shop.start(&["reconcile"]);
    shop.wait().await;
    assert_eq!(shop.clickhouse("SELECT id FROM {db}.marked").await, "1");
}

#[tokio::test]
async fn a_row_whose_tombstone_the_release_parked_goes_with_reclaim_or_with_its_record() {
    let mut shop = Shop::released().await;
    let run = shop.run();
    shop.wait().await;
    shop.clickhouse("ALTER TABLE {db}.orders__rows ADD CONSTRAINT kept CHECK NOT _deleted").await;
    shop.sql("DELETE FROM orders WHERE id IN (1, 2)").await;
    shop.served().await;
    run.stop().await;
    shop.upgrade().await;
    let record = parked(&shop).await[0]["id"].as_str().unwrap().to_owned();
    for (left, command) in [("2", &["parked", "drop", &record][..]), ("1", &["reclaim"])] {
        assert_eq!(shop.clickhouse("SELECT count() FROM {db}.orders WHERE id < 3").await, left);
        shop.ok(command).await;
    }
    shop.assert_equal("orders", ORDER).await;
}

#[tokio::test]
async fn a_sink_reads_the_releases_manifests_and_a_suspension_from_one_topic() {
    let mut shop = Shop::released().await;
    let run = shop.run();
    let pin = shop.wait().await;
    run.stop().await;
    let producer = shop.start(&["produce"]);
    shop.sql("UPDATE orders SET note = 'by the release' WHERE id = 1").await;
    shop.published().await;
    producer.stop().await;

    shop.upgrade().await;
    shop.ok(&["pause", "orders"]).await;
    let _producer = shop.start(&["produce"]);
    shop.sql("UPDATE orders SET note = 'kept' WHERE id = 2; INSERT INTO notes (body) VALUES ('flows')").await;
    shop.published().await;
    let _sink = shop.start(&["sink"]);
    let within = shop.wait_for("notes").await;
    let changed = "SELECT note FROM {db}.orders WHERE note IN ('by the release', 'kept')";
    eventually("the release's event is stored", async || shop.clickhouse(changed).await == "by the release")
        .await;
    let manifests: Vec<_> = shop.topic("_progress").records().iter().map(|record| record.json()).collect();
    let (first, last) = (&manifests[0], &manifests[manifests.len() - 1]);
    assert_eq!((&first["format"], &last["format"]), (&json!(1), &json!(2)));
    assert_eq!(last["streams"]["orders"]["held"], pin + 1);

    shop.ok(&["resume", "orders"]).await;
    shop.wait().await;
    shop.assert_copied().await;
    shop.topic("orders").assert_ordered();
    assert_eq!(shop.orders_at(pin + 1).await.lines().count(), 50);
    let skipped =
        shop.try_clickhouse(&format!("SELECT id FROM {{db}}.orders_at(watermark = {within})")).await;
    assert_mentions(&skipped.unwrap_err(), &["held back"]);
}

#[tokio::test]
async fn the_releases_views_get_types_for_querying_without_a_reload() {
    let mut shop = Shop::released().await;
    shop.sql(
        "CREATE TYPE mood AS ENUM ('sad', 'glad'); ALTER TABLE orders ADD rate numeric, ADD mood mood, ADD code char(3), ADD due date;
         UPDATE orders SET rate = CASE id WHEN 1 THEN 1499.155 ELSE 999.96 END, code = 'DE', due = 'infinity',
           mood = CASE id WHEN 1 THEN mood 'glad' ELSE 'sad' END",
    )
    .await;
    let run = shop.run();
    let pin = shop.wait().await;
    run.stop().await;
    let ask = |view: &str| {
        format!(
            "SELECT max(rate), max(mood), countIf(code = 'DE'), countIf(due + 1 > today()) FROM {{db}}.{view}"
        )
    };
    let as_text = shop.clickhouse(&ask("orders")).await;
    assert_eq!(as_text, "999.96\tsad\t0\t0");
    shop.upgrade().await;
    for view in ["orders".to_owned(), format!("orders_at(watermark = {pin})")] {
        assert_eq!(shop.clickhouse(&ask(&view)).await, "1499.155\tglad\t50\t50");
    }
    assert_eq!(shop.clickhouse(&ask("orders__exact")).await, as_text);
    let _run = shop.run();
    shop.wait().await;
    shop.assert_clean_pass().await;
}
