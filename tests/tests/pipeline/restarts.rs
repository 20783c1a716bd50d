//! Servers that restart, crash or freeze under a running pipeline.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tidemark_tests::{Pipeline, Server, Servers, assert_mentions, eventually};

use crate::frontier::assert_held_below;

async fn on(postgres: &Server) -> Pipeline {
    let pipeline = Pipeline::on(Servers { postgres: postgres.address.clone(), ..Servers::shared() }).await;
    pipeline.install_items("").await;
    pipeline
}

#[tokio::test]
async fn a_prepared_transaction_is_waited_for_across_a_restart_that_a_pooler_hides() {
    let postgres = Server::start("postgres").await;
    let mut pipeline = on(&postgres).await;
    let pooler = postgres.pooler().await;
    pipeline.servers.postgres = format!("{}/{}", pooler.address.rsplit_once('/').unwrap().0, pipeline.name);
    pipeline.configure("[[stream]]\nname = 'items'\ntable = 'items'\n[producer]\nlease = '10s'");
    let stage = pipeline.run();
    for (id, ending) in [(1, "COMMIT"), (3, "ROLLBACK")] {
        let seq = pipeline.wait().await + 1;
        pipeline
            .sql(&format!("BEGIN; INSERT INTO items VALUES ({id}, 'prepared'); PREPARE TRANSACTION 'held'"))
            .await;
        pipeline.sql(&format!("INSERT INTO items VALUES ({}, 'later')", id + 1)).await;
        assert_held_below(&pipeline, &stage, seq).await;

        // Frozen between transactions, the producer keeps its connections and its barrier through the restart.
        let is_between =
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'tidemark' AND state <> 'idle'";
        eventually("the producer is frozen between transactions", async || {
            stage.resume();
            stage.pause().await;
            pipeline.sql(is_between).await == "0"
        })
        .await;
        postgres.control("stop", &[]).await;
        postgres.control("start", &[]).await;
        let polls = "SELECT coalesce(sum(xact_rollback), 0) FROM pg_stat_database";
        let before: i64 = pipeline.sql(polls).await.parse().unwrap();
        stage.resume();
        eventually("the producer has polled again and again", async || {
            assert_eq!(pipeline.sql("SELECT intent FROM {schema}.pipeline").await, (seq - 1).to_string());
            pipeline.sql(polls).await.parse::<i64>().unwrap() > before + 5
        })
        .await;
        assert_mentions(&pipeline.problem("held open").await, &["prepared transaction \"held\""]);
        pipeline.sql(&format!("{ending} PREPARED 'held'")).await;
        pipeline.assert_items_arrive().await;
    }
    assert_eq!(pipeline.clickhouse("SELECT id FROM {db}.items ORDER BY id").await, "1\n2\n4");

    // With nothing left to publish it starts a new term, because that restart could have been a failover.
    let has_new_term = "SELECT intent_epoch > 1 FROM {schema}.pipeline";
    eventually("a new term has begun", async || pipeline.sql(has_new_term).await == "t").await;
}

#[tokio::test]
async fn a_crash_cannot_take_back_a_published_asynchronous_commit_and_a_standby_is_refused() {
    let postgres = Server::start("postgres").await;
    let mut pipeline = on(&postgres).await;
    for setting in ["synchronous_commit = off", "wal_writer_delay = '10s'", "bgwriter_delay = '10s'"] {
        pipeline.sql(&format!("ALTER SYSTEM SET {setting}")).await;
    }
    pipeline.sql("SELECT pg_reload_conf()").await;
    pipeline.sql("CHECKPOINT").await;
    let stage = pipeline.run();
    pipeline.wait().await;
    pipeline.sql("INSERT INTO items SELECT n, 'before' FROM generate_series(1, 5) n").await;
    pipeline.wait().await;
    postgres.control("kill", &[]).await;
    postgres.control("start", &[]).await;
    assert_eq!(pipeline.sql("SELECT count(*) FROM items").await, "5");
    pipeline.sql("INSERT INTO items VALUES (6, 'after')").await;
    pipeline.assert_items_arrive().await;
    assert_eq!(pipeline.status().await["last_incident"], serde_json::Value::Null);
    drop(stage);

    let standby = postgres.standby().await;
    pipeline.servers.postgres = format!("{}/{}", standby.address.rsplit_once('/').unwrap().0, pipeline.name);
    for command in ["init", "check"] {
        assert_mentions(&pipeline.refused(&[command]).await, &["standby", "primary"]);
    }
    let producer = pipeline.start(&["produce"]);
    producer.logs("is a standby").await;
    assert_eq!(producer.get("/readyz").await.0, 503);
}

#[tokio::test]
async fn a_commit_whose_outcome_kafka_never_told_is_settled_by_a_new_producer() {
    let kafka = Server::start("kafka").await;
    let pipeline = Pipeline::on(Servers { kafka: kafka.address.clone(), ..Servers::shared() }).await;
    pipeline.install_items("").await;
    let sink = pipeline.start(&["sink"]);
    // The schemas and the opening manifest are the first two transactions.
    let producer = pipeline.start_failing(&["produce"], "before_kafka_commit=2*off->1*return(SIGSTOP)");
    pipeline.wait().await;
    pipeline.sql("INSERT INTO items VALUES (1, 'first')").await;
    producer.paused().await;

    // The request to commit lies unread in the frozen broker's socket until after the producer has given up.
    let broker =
        Pid::from_raw(std::fs::read_to_string(kafka.folder().join("pid")).unwrap().trim().parse().unwrap());
    kill(broker, Signal::SIGSTOP).unwrap();
    producer.resume();
    pipeline.sql("UPDATE items SET v = 'second'; INSERT INTO items VALUES (2, 'next batch')").await;
    eventually("the producer gives up", async || producer.metric("tidemark_retries_total").await > 0.0).await;
    kill(broker, Signal::SIGCONT).unwrap();

    pipeline.assert_items_arrive().await;
    pipeline.topic("items").assert_ordered();
    let epochs: Vec<_> = pipeline
        .topic("_progress")
        .records()
        .iter()
        .map(|manifest| manifest.json()["epoch"].clone())
        .collect();
    assert_ne!(epochs.first(), epochs.last());
    sink.stop().await;
}
