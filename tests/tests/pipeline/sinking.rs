//! The sink, through rebalances and a ClickHouse that is away, overloaded or has lost its tables.

use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::client::DefaultClientContext;
use rdkafka::{Offset, TopicPartitionList};
use tidemark_tests::{Pipeline, Proxy, assert_mentions, eventually};

fn set_all(value: &str) -> String {
    format!(
        "INSERT INTO items SELECT n, '{value}' FROM generate_series(1, 40) n ON CONFLICT (id) DO UPDATE SET v = excluded.v"
    )
}

#[tokio::test]
async fn two_sinks_share_the_work_and_one_that_wakes_late_does_no_harm() {
    let pipeline = Pipeline::new().await;
    pipeline.install_items("[kafka.properties]\nsession.timeout.ms = 3000").await;
    let (topic, group) = (pipeline.topic("items"), format!("{}.sink", pipeline.name));
    let _producer = pipeline.start(&["produce"]);
    let a = pipeline.start_failing(&["sink"], "before_insert=1*return(SIGSTOP)");
    pipeline.sql(&set_all("old")).await;
    a.paused().await;
    assert!(topic.committed(&group).is_empty(), "offsets were committed for rows that are not stored");

    let b = pipeline.start(&["sink"]);
    pipeline.sql(&format!("{}; DELETE FROM items WHERE id <= 10", set_all("new"))).await;
    pipeline.assert_items_arrive().await;
    a.resume();
    eventually("the late batch is stored", async || a.metric("tidemark_stored_rows_total").await > 0.0).await;
    pipeline.assert_equal("items", "id, v").await;

    let stored =
        async || [a.metric("tidemark_stored_rows_total").await, b.metric("tidemark_stored_rows_total").await];
    eventually("both sinks store a share of one change", async || {
        let before = stored().await;
        pipeline.sql(&set_all("shared")).await;
        pipeline.assert_items_arrive().await;
        stored().await.iter().zip(before).all(|(now, before)| *now > before)
    })
    .await;
    b.stop().await;
    pipeline.sql(&set_all("last")).await;
    pipeline.assert_items_arrive().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}._tidemark_holes").await, "0");
}

#[tokio::test]
async fn too_many_parts_make_the_sink_back_off_in_its_group_and_park_nothing() {
    let pipeline = Pipeline::new().await;
    pipeline.install_items("[sink]\nbatch_rows = 5\nflush_interval = '50ms'\n[kafka]\npartitions = 12").await;
    pipeline.clickhouse("SYSTEM STOP MERGES {db}.items__rows").await;
    pipeline.clickhouse("ALTER TABLE {db}.items__rows MODIFY SETTING parts_to_throw_insert = 3, parts_to_delay_insert = 3").await;
    let (_producer, sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.sql(&set_all("a")).await;
    sink.logs("Too many parts").await;
    let retries = sink.metric("tidemark_retries_total").await;
    eventually("it has tried several times more", async || {
        sink.metric("tidemark_retries_total").await > retries + 1.0
    })
    .await;
    pipeline.suspended("items", "refused").await;
    let members = pipeline.topic("items").client().create::<rdkafka::consumer::BaseConsumer>().unwrap();
    let groups = rdkafka::consumer::Consumer::fetch_group_list(
        &members,
        Some(&format!("{}.sink", pipeline.name)),
        tidemark_tests::PATIENCE,
    )
    .unwrap();
    assert_eq!(groups.groups()[0].members().len(), 1);
    pipeline.refused(&["wait", "--timeout", "0s"]).await;

    pipeline
        .clickhouse("ALTER TABLE {db}.items__rows RESET SETTING parts_to_throw_insert, parts_to_delay_insert")
        .await;
    pipeline.clickhouse("SYSTEM START MERGES {db}.items__rows").await;
    pipeline.assert_items_arrive().await;
    sink.ready().await;
    assert_eq!(pipeline.clickhouse("SELECT count() FROM {db}._tidemark_parked").await, "0");
}

#[tokio::test]
async fn a_huge_transaction_passes_through_an_outage_and_restarts_in_bounded_memory() {
    const LIMIT_MEGABYTES: u64 = 100;
    let mut pipeline = Pipeline::new().await;
    pipeline.install_items("[producer]\nbatch_bytes = '4 MiB'\n[sink]\nbatch_bytes = '8 MiB'").await;
    let clickhouse = Proxy::to(&pipeline.direct.clickhouse).await;
    pipeline.servers.clickhouse = clickhouse.url.clone();
    let (producer, sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.wait().await;
    clickhouse.set_up(false);
    // Ten times the limit. Small rows come first, so that the large ones meet a page sized for those.
    pipeline.sql("INSERT INTO items SELECT n, repeat(md5(n::text), CASE WHEN n > 3000 THEN 3300 ELSE 1 END) FROM generate_series(1, 13000) n").await;
    for seq in (1000..=13000).step_by(1000) {
        eventually("more is published", async || {
            producer.metric("tidemark_published_watermark").await >= f64::from(seq)
        })
        .await;
    }
    sink.logs("ClickHouse at").await;
    assert_mentions(&pipeline.problem("ClickHouse").await, &["TIDEMARK_CLICKHOUSE_URL"]);
    assert!(
        producer.peak_megabytes().max(sink.peak_megabytes()) < LIMIT_MEGABYTES,
        "{} {}",
        producer.peak_megabytes(),
        sink.peak_megabytes()
    );

    producer.stop().await;
    sink.stop().await;
    let (_producer, sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    sink.logs("ClickHouse at").await;
    clickhouse.set_up(true);
    for seq in (1000..=13000).step_by(1000) {
        eventually("more is stored", async || {
            sink.metric("tidemark_stored_rows_total").await >= f64::from(seq)
        })
        .await;
    }
    pipeline.wait().await;
    assert!(sink.peak_megabytes() < LIMIT_MEGABYTES, "{}", sink.peak_megabytes());
    assert_eq!(
        pipeline.clickhouse("SELECT count(), sum(length(v)) FROM {db}.items").await,
        format!("13000\t{}", 32 * (3000 + 10000 * 3300))
    );
}

#[tokio::test]
async fn a_view_or_a_column_that_was_dropped_by_hand_is_reported_and_put_back() {
    let pipeline = Pipeline::with_items().await;
    let _producer = pipeline.start(&["produce"]);
    let sink = pipeline.start(&["sink"]);
    pipeline.sql(&set_all("a")).await;
    pipeline.wait().await;
    pipeline.clickhouse("DROP VIEW {db}.items").await;
    pipeline.assert_items_arrive().await;
    sink.stop().await;

    pipeline.clickhouse("ALTER TABLE {db}.items__rows DROP COLUMN v").await;
    assert_mentions(&pipeline.problem("has lost column").await, &["\"v\"", "tidemark init"]);
    pipeline.refused(&["wait", "--timeout", "0s"]).await;
    let _sink = pipeline.start(&["sink"]);
    pipeline.sql(&set_all("b")).await;
    pipeline.assert_items_arrive().await;

    pipeline
        .clickhouse("ALTER TABLE {db}.items__rows MODIFY COLUMN v LowCardinality(Nullable(String))")
        .await;
    assert_mentions(&pipeline.problem("another type").await, &["--rebuild items"]);
    pipeline.ok(&["init", "--rebuild", "items"]).await;
    pipeline.assert_items_arrive().await;
}

#[tokio::test]
async fn the_ledger_never_outlives_its_table_and_lost_events_are_reported() {
    let pipeline = Pipeline::new().await;
    pipeline.install_items("[kafka]\npartitions = 1").await;
    let (_producer, sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.sql(&set_all("a")).await;
    pipeline.assert_items_arrive().await;
    assert_mentions(&pipeline.clickhouse("SHOW CREATE {db}.items__rows").await, &["fsync_after_insert = 1"]);
    sink.stop().await;

    pipeline.clickhouse("DROP TABLE {db}.items__rows SYNC").await;
    pipeline.ok(&["init"]).await;
    pipeline.refused(&["wait", "--timeout", "0s"]).await;
    pipeline
        .clickhouse("ALTER TABLE {db}.items__rows MODIFY SETTING non_replicated_deduplication_window = 100")
        .await;
    let sink = pipeline.start(&["sink"]);
    pipeline.assert_items_arrive().await;
    sink.stop().await;

    // The second replay sends the very same block as the first, which deduplication would drop.
    for _ in 0..2 {
        pipeline
            .clickhouse("ALTER TABLE {db}.items__rows DELETE WHERE id > 1 SETTINGS mutations_sync = 2")
            .await;
        pipeline.ok(&["replay", "--from", "earliest"]).await;
        pipeline.assert_equal("items", "id, v").await;
    }

    // No event follows these, so only the manifest can show that they are gone.
    let topic = pipeline.topic("items");
    let published = topic.records().len();
    pipeline.sql("DELETE FROM items WHERE id <= 3").await;
    eventually("they are published", async || topic.records().len() == published + 3).await;
    let mut everything = TopicPartitionList::new();
    everything.add_partition_offset(&topic.name, 0, Offset::End).unwrap();
    topic
        .client()
        .create::<AdminClient<DefaultClientContext>>()
        .unwrap()
        .delete_records(&everything, &AdminOptions::new())
        .await
        .unwrap();
    let sink = pipeline.start(&["sink"]);
    assert_mentions(&pipeline.refused(&["wait", "--timeout", "2m"]).await, &["has a hole", "reconcile"]);
    assert_eq!(pipeline.clickhouse("SELECT whole FROM {db}._tidemark_served").await, "0");
    eventually("the metric shows it", async || sink.metric("tidemark_holes").await == 1.0).await;
}

#[tokio::test]
async fn a_sink_that_starts_just_before_the_first_producer_does_not_warn() {
    let pipeline = Pipeline::with_items().await;
    let sink = pipeline.start(&["sink"]);
    sink.logs("the sink is starting").await;
    let _producer = pipeline.start(&["produce"]);
    pipeline.wait().await;
    let log = sink.stop().await;
    assert!(!log.contains("nothing has been published"), "{log}");
}

#[tokio::test]
async fn what_was_published_is_served_although_the_producer_died_with_a_backlog() {
    let pipeline = Pipeline::new().await;
    pipeline.sql("CREATE TABLE other (id int PRIMARY KEY, v text)").await;
    pipeline.install_items("[[stream]]\nname = 'other'\ntable = 'other'\n[producer]\nbatch_rows = 20").await;
    let (producer, _sink) = (pipeline.start(&["produce"]), pipeline.start(&["sink"]));
    pipeline.wait().await;
    producer.stop().await;
    let both = |id| format!("INSERT INTO items VALUES ({id}); INSERT INTO other VALUES ({id});");
    pipeline.sql(&(0..500).map(both).collect::<String>()).await;
    let last_manifest = || pipeline.topic("_progress").records().pop().unwrap().json();

    pipeline.start_failing(&["produce"], "after_kafka_commit=20*off->return(SIGKILL)").exited().await;
    let manifest = last_manifest();
    assert_eq!(manifest["backlog"], true);
    let served = "SELECT min(watermark) FROM {db}._tidemark_served";
    eventually("it is served", async || {
        pipeline.clickhouse(served).await.parse().ok() == manifest["watermark"].as_i64()
    })
    .await;

    let _producer = pipeline.start(&["produce"]);
    pipeline.sql(&both(500)).await;
    pipeline.assert_items_arrive().await;
    pipeline.assert_equal("other", "id, v").await;
    assert!(last_manifest()["backlog"].is_null());
}
