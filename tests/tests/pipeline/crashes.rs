//! Stages that die or freeze at the worst moment.

use std::os::unix::process::ExitStatusExt;

use tidemark_tests::{Pipeline, Proxy, assert_mentions, eventually};

const CHANGE: &str = "INSERT INTO items SELECT n, md5(random()::text) FROM generate_series(1, 20) n ON CONFLICT (id) DO UPDATE SET v = excluded.v; \
     DELETE FROM items WHERE id = (SELECT id FROM items WHERE id <= 20 ORDER BY random() LIMIT 1); \
     INSERT INTO items SELECT max(id) + 100, 'written once, so no later seq can stand in for it' FROM items";

#[tokio::test]
async fn a_producer_killed_on_either_side_of_each_commit_loses_and_repeats_nothing() {
    let pipeline = Pipeline::with_items().await;
    let _sink = pipeline.start(&["sink"]);
    let producer = pipeline.start(&["produce"]);
    pipeline.wait().await;
    producer.stop().await;
    for point in ["before_intent", "after_intent", "before_kafka_commit", "after_kafka_commit"] {
        pipeline.sql(CHANGE).await;
        // The first time round is the term's opening manifest, which carries no event.
        let mut doomed = pipeline.start_failing(&["produce"], &format!("{point}=1*off->return(SIGKILL)"));
        assert_eq!(doomed.exited().await.signal(), Some(9), "{point}");
        // Newer content, which a second publication of the same seqs would carry.
        pipeline.sql(CHANGE).await;
        let producer = pipeline.start(&["produce"]);
        pipeline.assert_items_arrive().await;
        producer.stop().await;
    }
    pipeline.topic("items").assert_ordered();
}

#[tokio::test]
async fn a_sink_killed_on_either_side_of_each_commit_loses_nothing() {
    let pipeline = Pipeline::new().await;
    pipeline.install_items("[kafka.properties]\nsession.timeout.ms = 2000").await;
    let _producer = pipeline.start(&["produce"]);
    for point in
        ["before_insert", "after_insert", "before_ledger", "after_ledger", "before_offsets", "after_offsets"]
    {
        pipeline.sql(CHANGE).await;
        let mut doomed = pipeline.start_failing(&["sink"], &format!("{point}=return(SIGKILL)"));
        assert_eq!(doomed.exited().await.signal(), Some(9), "{point}");
        let sink = pipeline.start(&["sink"]);
        pipeline.assert_items_arrive().await;
        sink.stop().await;
    }
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}._tidemark_holes").await, "0");
}

#[tokio::test]
async fn a_paused_producer_that_wakes_after_a_takeover_publishes_nothing() {
    let pipeline = Pipeline::with_items().await;
    let _sink = pipeline.start(&["sink"]);
    let mut leader = pipeline.start(&["produce"]);
    pipeline.wait().await;
    for point in ["before_intent", "after_intent", "before_kafka_commit"] {
        leader.stop().await;
        pipeline.sql(CHANGE).await;
        let sleeper = pipeline.start_failing(&["produce"], &format!("{point}=1*off->1*return(SIGSTOP)"));
        sleeper.paused().await;
        leader = pipeline.start(&["produce"]);
        pipeline.sql(CHANGE).await;
        pipeline.assert_items_arrive().await;

        // The leader's heartbeats repeat its manifest.
        let published = || {
            let manifests = pipeline.topic("_progress").records();
            let mut marks: Vec<_> =
                manifests.iter().map(|it| ["epoch", "watermark"].map(|of| it.json()[of].clone())).collect();
            marks.dedup();
            (pipeline.topic("items").records().len(), marks)
        };
        let state = async || pipeline.sql("SELECT epoch, intent_epoch, intent FROM {schema}.pipeline").await;
        let before = (published(), state().await);
        sleeper.resume();
        sleeper.logs("standing by").await;
        assert_eq!((published(), state().await), before, "{point}");
        sleeper.stop().await;
    }
    pipeline.topic("items").assert_ordered();
}

#[tokio::test]
async fn a_fencing_conflict_is_what_is_reported_when_the_clean_up_fails_too() {
    let mut pipeline = Pipeline::with_items().await;
    let proxy = Proxy::to(&pipeline.direct.postgres).await;
    pipeline.servers.postgres = proxy.url.clone();
    let pauses = "before_kafka_commit=1*return(SIGSTOP);before_release=1*return(SIGSTOP)";
    let sleeper = pipeline.start_failing(&["produce"], pauses);
    sleeper.paused().await;
    pipeline.servers = pipeline.direct.clone();
    let successor = pipeline.start(&["produce"]);
    successor.logs("leading").await;

    sleeper.resume();
    sleeper.paused().await;
    proxy.set_up(false);
    sleeper.resume();
    sleeper.logs("cleaning up also failed").await;
    let log = sleeper.log();
    let (conflict, cleanup) =
        log.lines().find_map(|line| line.split_once("cleaning up also failed")).unwrap();
    // Kafka's fence and PostgreSQL's epoch both tell of the successor, and either may be first.
    assert!(conflict.contains("has fenced this one") || conflict.contains("no longer leads"), "{log}");
    assert_mentions(cleanup, &["PostgreSQL"]);
}

#[tokio::test]
async fn sigterm_drains_and_hands_the_lease_to_a_standby() {
    let pipeline = Pipeline::new().await;
    // Neither the lease nor the sink's interval runs out within a test's patience.
    pipeline.install_items("[producer]\nlease = '10m'\n[sink]\nflush_interval = '10m'").await;
    let (leader, sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.sql("INSERT INTO items VALUES (1, 'flushed at once')").await;
    pipeline.assert_items_arrive().await;
    let standby = pipeline.start(&["produce"]);
    standby.ready().await;
    assert_eq!(
        (leader.metric("tidemark_producer_leader").await, standby.metric("tidemark_producer_leader").await),
        (1.0, 0.0)
    );

    leader.stop().await;
    pipeline.sql("INSERT INTO items VALUES (2, 'held in the sink')").await;
    eventually("the sink holds the row", async || sink.metric("tidemark_sink_buffered_records").await == 1.0)
        .await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}.items").await, "1");
    sink.stop().await;
    pipeline.assert_items_arrive().await;
    let (topic, committed) =
        (pipeline.topic("items"), pipeline.topic("items").committed(&format!("{}.sink", pipeline.name)));
    assert!(topic.records().iter().all(|record| record.offset < committed[&record.partition]));
}
