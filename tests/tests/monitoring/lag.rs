//! Lag stays level on a pipeline that is idle, and rises on one that is dead, by the rules and the dashboards alike.

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tidemark_tests::{PATIENCE, Pipeline, eventually};

use crate::dashboards::{Dashboards, FRESH, STUCK, WHOLE};
use crate::prometheus::{Prometheus, now};
use crate::upkeep::insert_items;

struct Lag<'a> {
    prometheus: &'a Prometheus,
    queries: [&'a str; 2],
}

impl Lag<'_> {
    /// The moment that the copy is said to be current as of moves on, although nothing is written.
    async fn stays_level(&self) {
        let began = now();
        for query in self.queries {
            // A recorded lag is as of its own evaluation.
            let then = if query.contains('(') { "time()".to_owned() } else { format!("timestamp({query})") };
            self.prometheus.until(&format!("{then} - ({query}) > {began}")).await;
        }
    }

    /// It has come to cover all the time since `stopped`, and then goes on.
    async fn rises_from(&self, stopped: f64) {
        let [recorded, shown] = self.queries;
        let lag =
            self.prometheus.until(&format!("({shown}) >= time() - {stopped} and ({shown}) > 1.5")).await;
        for query in [recorded, shown] {
            self.prometheus.until(&format!("({query}) > {lag} + 1")).await;
        }
    }
}

#[tokio::test]
async fn lag_ignores_idleness_and_spare_processes_and_rises_whichever_stage_is_dead() {
    let pipeline = Pipeline::with_items().await;
    let leader = pipeline.start(&["produce"]);
    leader.logs("leading").await;
    let [producer, sink, spare_sink, reconciler] =
        ["produce", "sink", "sink", "reconcile"].map(|stage| pipeline.start(&[stage]));
    insert_items(&pipeline, 1, 5).await;
    let prometheus = &Prometheus::scraping(&[&leader, &producer, &sink, &spare_sink, &reconciler]).await;
    let boards = Dashboards::of(&pipeline);
    let lag = Lag { prometheus, queries: ["pipeline:tidemark_lag_seconds:max", boards.query(FRESH)] };
    boards.says(prometheus, WHOLE, "Yes").await;
    boards.says(prometheus, STUCK, "Not stuck").await;
    lag.stays_level().await;

    // Prometheus remembers these two, and must not go by them.
    tokio::join!(leader.stop(), spare_sink.stop());
    prometheus.until("sum(up) == 3").await;
    lag.stays_level().await;
    boards.says(prometheus, STUCK, "Not stuck").await;

    producer.pause().await;
    lag.rises_from(now()).await;
    boards.says(prometheus, STUCK, "No producer").await;
    producer.resume();
    lag.stays_level().await;

    sink.pause().await;
    lag.rises_from(now()).await;
    boards.says(prometheus, STUCK, "No sink").await;
    sink.resume();
    lag.stays_level().await;

    // A transaction that hangs hides all later manifests from a sink that is alive and has nothing to do.
    let progress = pipeline.topic("_progress");
    let mut config = progress.client();
    config
        .set("transactional.id", format!("{}.stranger", pipeline.name))
        .set("transaction.timeout.ms", "600000");
    let stranger: BaseProducer = config.create().unwrap();
    stranger.init_transactions(PATIENCE).and_then(|()| stranger.begin_transaction()).unwrap();
    stranger.send(BaseRecord::to(&progress.name).key("other").payload("")).unwrap();
    stranger.flush(PATIENCE).unwrap();
    prometheus
        .until(r#"pipeline_stage:tidemark_lag_seconds:min{stage="sink"} > 3 and on () sum(up) == 3"#)
        .await;
    stranger.abort_transaction(PATIENCE).unwrap();
    lag.stays_level().await;

    drop((producer, sink, reconciler));
    lag.rises_from(now()).await;
    boards.says(prometheus, STUCK, "Nothing is running").await;
    boards.says(prometheus, WHOLE, "Unknown").await;
    let unproven = boards.query("Last proven equal");
    prometheus.until(&format!("({unproven}) > {}", prometheus.until(unproven).await)).await;
    prometheus
        .until(r#"count(ALERTS{alertname=~"Tidemark(Absent|ProducerDown|SinkDown|ReconcilerDown)"}) == 4"#)
        .await;
}

#[tokio::test]
async fn status_dates_its_lag_from_the_oldest_of_many_unserved_batches() {
    let pipeline = Pipeline::with_items().await;
    let producer = pipeline.start(&["produce"]);
    let session = pipeline.session().await;
    let mut seq = 0;
    let mut publish = async |batches| {
        for _ in 0..batches {
            seq += 1;
            session.sql(&format!("INSERT INTO items VALUES ({seq})")).await;
            let published = async || producer.metric("tidemark_published_watermark").await >= f64::from(seq);
            eventually("it is published", published).await;
        }
    };
    publish(40).await;
    let sink = pipeline.start(&["sink"]);
    pipeline.wait().await;
    sink.stop().await;

    let before = now();
    publish(1).await;
    let after = now();
    publish(40).await;
    let asked = now();
    let lag = pipeline.status().await["lag_seconds"].as_f64().unwrap();
    assert!((asked - after..=now() - before + 0.001).contains(&lag), "{lag}");
}
