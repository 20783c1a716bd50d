//! No clone of the database, and no namesake, writes to or drops another installation's copy.

use tidemark_tests::{Pipeline, Server, Servers, Session, assert_mentions};

use crate::support::*;

const TRIGGERS: &str = "SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal";

/// A database made from production's, with production's file.
async fn clone_of(production: &Pipeline) -> Pipeline {
    let mut clone = Pipeline::new().await;
    let server = Session::open(&Servers::shared().postgres).await;
    server.sql(&format!("DROP DATABASE {}", clone.name)).await;
    server.sql(&format!("CREATE DATABASE {} TEMPLATE {}", clone.name, production.name)).await;
    share_file(&mut clone, production);
    clone
}

fn share_file(other: &mut Pipeline, production: &Pipeline) {
    let file = production.folder().join("tidemark.toml");
    other.environment.push(("TIDEMARK_CONFIG".into(), file.to_string_lossy().into()));
}

#[tokio::test]
async fn a_staging_clone_can_only_take_its_triggers_off() {
    let (production, run) = serving(5, "").await;
    run.stop().await;
    let staging = clone_of(&production).await;
    staging.sql("UPDATE items SET v = 'staging'").await;
    let named =
        [&*format!("{:?}", production.name), &format!("{:?}", staging.name), "--take-over", "uninstall"]
            .map(str::to_owned);
    for command in [
        "check",
        "init",
        "init --drop-data",
        "wait",
        "backfill items",
        "replay --from earliest",
        "reconcile --once --repair",
        "reclaim",
        "parked drop --all",
        "uninstall --drop-data",
    ] {
        let said = staging.refused(&command.split(' ').collect::<Vec<_>>()).await;
        assert_mentions(&said, &named.each_ref().map(String::as_str));
    }
    let stage = staging.run();
    stage.logs("the sink does not start").await;
    stage.stop().await;
    let stage = staging.start(&["produce"]);
    stage.logs("has a copy of the pipeline").await;
    stage.stop().await;
    let said = staging.ok(&["uninstall"]).await;
    assert!(said.contains("tables stay") && !said.contains("--drop-data"), "{said}");
    assert_eq!(staging.sql(TRIGGERS).await, "0");
    assert_mentions(&staging.refused(&["init"]).await, &["another PostgreSQL database"]);

    let _run = production.run();
    insert_items(&production, 6, 6).await;
    production.assert_items_arrive().await;
}

#[tokio::test]
async fn a_clone_that_takes_over_reloads_nothing_and_shuts_out_the_original() {
    let (original, run) = serving(5, "").await;
    run.stop().await;
    let (successor, stored) = (clone_of(&original).await, versions(&original).await);
    successor.ok(&["init", "--take-over"]).await;
    let run = successor.run();
    successor.wait().await;
    assert_eq!(versions(&original).await, stored);
    for command in [&["init"][..], &["status"], &["wait"], &["reclaim"], &["uninstall", "--drop-data"]] {
        assert_mentions(&original.refused(command).await, &["another PostgreSQL database"]);
    }
    run.stop().await;
    successor.ok(&["uninstall", "--drop-data"]).await;
}

#[tokio::test]
async fn a_physical_clone_hears_the_original_and_stays_out_when_that_pauses() {
    let primary = Server::start("postgres").await;
    let production = Pipeline::on(Servers { postgres: primary.address.clone(), ..Servers::shared() }).await;
    production.install_items("[producer]\nlease = '8s'").await;
    insert_items(&production, 1, 5).await;
    let run = production.run();
    production.wait().await;
    let (snapshot, mut staging) = tokio::join!(primary.standby(), Pipeline::new());
    snapshot.control("promote", &[]).await;
    staging.servers.postgres =
        format!("{}/{}", snapshot.address.rsplit_once('/').unwrap().0, production.name);
    share_file(&mut staging, &production);
    Session::open(&staging.servers.postgres).await.sql("UPDATE items SET v = 'staging'").await;
    let (stored, epoch) = (versions(&production).await, production.status().await["epoch"].clone());

    let commands = [
        "init",
        "check",
        "replay --from earliest",
        "uninstall --drop-data",
        "reclaim",
        "parked drop --all",
        "reconcile --once --repair",
    ];
    let refusals =
        commands.map(async |command| staging.refused(&command.split(' ').collect::<Vec<_>>()).await);
    for said in futures_util::future::join_all(refusals).await {
        assert_mentions(&said, &["is a physical copy", "--take-over", "uninstall"]);
    }
    let intruder = staging.start(&["produce"]);
    intruder.logs("is a physical copy").await;
    assert_eq!(production.status().await["epoch"], epoch);
    run.stop().await;
    // It no longer has to listen to know.
    assert_mentions(&staging.refused(&["wait"]).await, &["is a physical copy"]);
    assert_mentions(&staging.refused(&["init"]).await, &["is a physical copy"]);
    assert_eq!(versions(&production).await, stored);

    // A backup that is older than any failover loses needs no heartbeat to go on.
    intruder.stop().await;
    let forget = format!(
        "UPDATE tidemark_{}.pipeline SET rival = NULL, led_at = led_at - interval '6 min'",
        production.name
    );
    Session::open(&staging.servers.postgres).await.sql(&forget).await;
    assert_mentions(&staging.refused(&["uninstall", "--drop-data"]).await, &["is a physical copy"]);
    let intruder = staging.start(&["produce"]);
    intruder.logs("is a physical copy").await;

    // If it is meant to replace the original, it can, even while that runs.
    let run = production.run();
    production.wait().await;
    staging.ok(&["init", "--take-over"]).await;
    let reconciler = staging.start(&["reconcile"]);
    staging.wait().await;
    assert_eq!(production.clickhouse("SELECT DISTINCT v FROM {db}.items").await, "staging");
    run.logs("topics belong to another PostgreSQL database").await;
    drop((run, intruder, reconciler));
    staging.ok(&["uninstall", "--drop-data"]).await;
}

#[tokio::test]
async fn a_role_that_may_not_read_the_system_identifier_works_and_still_tells_a_clone() {
    let mut production = Pipeline::new().await;
    let role = production.name.clone();
    production
        .sql(&format!(
            "CREATE ROLE {role}; ALTER DATABASE {role} OWNER TO {role}; REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC;
             CREATE TABLE items (id int PRIMARY KEY, v text); ALTER TABLE items OWNER TO {role}"
        ))
        .await;
    let as_role = format!("?options=-c%20role%3D{role}");
    production.servers.postgres += &as_role;
    production.init(ITEMS).await;
    let run = production.run();
    insert_items(&production, 1, 3).await;
    production.assert_items_arrive().await;
    // A superuser sees it, and finds nothing changed.
    production.servers = production.direct.clone();
    production.ok(&["status", "--check"]).await;
    run.stop().await;
    let mut staging = clone_of(&production).await;
    staging.servers.postgres += &as_role;
    assert_mentions(&staging.refused(&["init"]).await, &["has a copy of the pipeline"]);
    drop((staging, production));
    Session::open(&Servers::shared().postgres).await.sql(&format!("DROP ROLE {role}")).await;
}

#[tokio::test]
async fn a_renamed_database_needs_no_step() {
    let mut pipeline = Pipeline::with_items().await;
    let (name, server) = (pipeline.name.clone(), Session::open(&Servers::shared().postgres).await);
    server.sql(&format!("ALTER DATABASE {name} RENAME TO {name}_renamed")).await;
    pipeline.servers.postgres += "_renamed";
    pipeline.ok(&["check"]).await;
    server.sql(&format!("ALTER DATABASE {name}_renamed RENAME TO {name}")).await;
}

#[tokio::test]
async fn a_namesake_with_a_kafka_of_its_own_leaves_the_tables_alone() {
    let (kafka, production) = tokio::join!(Server::start("kafka"), Pipeline::with_items());
    let mut namesake = Pipeline::new().await;
    namesake.servers.kafka = kafka.address.clone();
    namesake.sql("CREATE TABLE items (id int PRIMARY KEY, v text)").await;
    share_file(&mut namesake, &production);
    for command in [&["check"][..], &["init"], &["uninstall", "--drop-data"]] {
        assert_mentions(
            &namesake.refused(command).await,
            &["ClickHouse tables belong to", &production.name, "`name`"],
        );
    }

    // It is set up with a ClickHouse of its own, and its sink is then given production's.
    let clickhouse = Server::start("clickhouse").await;
    namesake.servers.clickhouse = clickhouse.address.clone();
    namesake.ok(&["init"]).await;
    namesake.sql("INSERT INTO items VALUES (1, 'namesake')").await;
    namesake.servers.clickhouse = production.servers.clickhouse.clone();
    let _producer = namesake.start(&["produce"]);
    namesake.start(&["sink"]).logs("ClickHouse tables belong to").await;
    for command in [&["replay", "--from", "earliest"][..], &["reclaim"], &["reconcile", "--once", "--repair"]]
    {
        assert_mentions(&namesake.refused(command).await, &["ClickHouse tables belong to"]);
    }
    assert_eq!(versions(&production).await, "");
    production.ok(&["check"]).await;
}

#[tokio::test]
async fn a_database_made_from_a_dump_of_the_schema_can_be_set_up_and_uninstalled() {
    for command in ["init", "uninstall"] {
        let pipeline = Pipeline::with_items().await;
        pipeline.ok(&["uninstall", "--drop-data"]).await;
        // What `pg_dump --schema-only` gives: the tables and the trigger, and no row.
        pipeline.session().await.sql(&pipeline.ok(&["init", "--print"]).await).await;
        pipeline.sql("DELETE FROM {schema}.pipeline; INSERT INTO items VALUES (1, 'a')").await;
        assert_mentions(&pipeline.refused(&["status"]).await, &["is not set up", "tidemark init"]);
        pipeline.ok(&[command]).await;
        if command == "init" {
            let _run = pipeline.run();
            pipeline.assert_items_arrive().await;
        } else {
            assert_eq!(pipeline.sql(TRIGGERS).await, "0");
        }
    }
}
