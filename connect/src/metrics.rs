//! Every metric, in one place. Labels are stage names, stream names and fixed words, so they are bounded. A
//! suspension's blocker is the exception, and has one series for each suspended stream.
//!
//! What must keep ageing when its process is dead is a timestamp, which Prometheus subtracts from its own clock.
//! docs/monitoring.md says how to combine the series of several processes.

use std::sync::LazyLock;
use std::time::SystemTime;

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::proto::LabelPair;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    IntGaugeVec, Opts, TextEncoder, exponential_buckets,
};

use crate::unix_millis;

/// What `/metrics` answers. The pipeline's label is added here, so that no call site has to carry it.
pub fn render(pipeline: &str) -> String {
    let mut label = LabelPair::default();
    label.set_name("pipeline".to_owned());
    label.set_value(pipeline.to_owned());
    let mut families = prometheus::gather();
    for metric in families.iter_mut().flat_map(|family| family.mut_metric()) {
        let mut labels = metric.take_label();
        labels.push(label.clone());
        metric.set_label(labels);
    }
    TextEncoder::new().encode_to_string(&families).unwrap_or_default()
}

/// The value of a gauge that holds `time`.
pub fn timestamp(time: SystemTime) -> f64 {
    unix_millis(time) as f64 / 1000.0
}

/// Drops the series of streams that no longer exist, from a metric whose only label is the stream.
pub fn keep_streams<B: MetricVecBuilder>(metric: &MetricVec<B>, exists: impl Fn(&str) -> bool) {
    let families = metric.collect();
    let labels = families.iter().flat_map(|family| family.get_metric()).flat_map(|series| series.get_label());
    for gone in labels.map(LabelPair::value).filter(|stream| !exists(stream)) {
        _ = metric.remove_label_values(&[gone]);
    }
}

fn registered<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("metric names and labels are valid");
    prometheus::register(Box::new(metric.clone())).expect("each metric is declared once");
    metric
}

fn buckets(name: &str, help: &str, first: f64, factor: f64, count: usize) -> HistogramOpts {
    HistogramOpts::new(name, help).buckets(exponential_buckets(first, factor, count).expect("buckets rise"))
}

macro_rules! metrics {
    ($($item:ident: $kind:ident $([$($label:literal),+])? = $name:literal, $help:literal;)+) => {
        $(
            #[doc = $help]
            pub static $item: LazyLock<$kind> =
                LazyLock::new(|| registered(metrics!(@new $kind, Opts::new($name, $help) $(, &[$($label),+])?)));
        )+
    };
    (@new $kind:ident, $options:expr) => { $kind::with_opts($options) };
    (@new $kind:ident, $options:expr, $labels:expr) => { $kind::new($options, $labels) };
}

metrics! {
    READY: IntGaugeVec["stage"] = "tidemark_stage_ready", "1 while the stage is doing its work or standing by.";
    FAILING: IntGaugeVec["stage", "cause"] = "tidemark_stage_failing", "1 while the stage's last attempt has failed, by the server that it failed at.";
    RETRIES: IntCounterVec["stage", "cause"] = "tidemark_retries_total", "Failures after which a stage tried again.";
    CAUGHT_UP: GaugeVec["stage"] = "tidemark_caught_up_timestamp_seconds", "The stage has passed on all that had reached it by this time.";
    SUSPENDED: GaugeVec["stream", "stage", "cause", "blocker"] = "tidemark_suspended_since_timestamp_seconds", "When the stream stepped aside. There is a series only while it is suspended.";
    BUILD: IntGaugeVec["version"] = "tidemark_build_info", "Always 1. Its label is the release.";

    LEADER: IntGauge = "tidemark_producer_leader", "1 in the producer that holds the lease.";
    OUTBOX_HEAD: IntGauge = "tidemark_outbox_head", "The highest seq in the outbox.";
    OUTBOX_BYTES: IntGauge = "tidemark_outbox_bytes", "The outbox's size on disk, with its indexes.";
    OUTBOX_LIMIT: IntGauge = "tidemark_outbox_limit_bytes", "The size past which capture stops queuing changes, or 0 if there is none.";
    PUBLISHED: IntGauge = "tidemark_published_watermark", "Every seq up to this is in Kafka or can never commit.";
    PUBLISHED_EVENTS: IntCounterVec["stream"] = "tidemark_published_events_total", "Events committed to Kafka.";
    PUBLISHED_BYTES: IntCounterVec["stream"] = "tidemark_published_bytes_total", "Bytes of events committed to Kafka.";
    GAP_AGE: Gauge = "tidemark_gap_age_seconds", "How long an open transaction has held the watermark, or 0.";
    GAP_BLOCKER: IntGauge = "tidemark_gap_blocker_pid", "The backend that holds a gap open: -1 if prepared, 0 if none.";
    LOADED_ROWS: IntCounterVec["stream"] = "tidemark_loaded_rows_total", "Rows passed on by first loads and backfills.";
    LOADS: IntGaugeVec["stream", "state"] = "tidemark_loads", "First loads and backfills that are running or have failed.";
    RESYNCS: IntGaugeVec["stream"] = "tidemark_resyncs_owed", "Changes that fired no trigger, and that the reconciler has yet to follow.";
    LAST_INCIDENT: Gauge = "tidemark_last_incident_timestamp_seconds", "When this process last found that history was lost, or 0.";
    INCIDENTS: IntCounter = "tidemark_incidents_total", "Times that PostgreSQL or Kafka was found to have lost history.";

    SERVED: IntGaugeVec["stream"] = "tidemark_served_watermark", "How far the stream is in ClickHouse, holes and parked records aside.";
    VERDICT: IntGaugeVec["stream", "verdict"] = "tidemark_verdict", "1 for the stream's verdict: whole, behind or not_whole.";
    AS_OF: GaugeVec["stream"] = "tidemark_as_of_timestamp_seconds", "The copy has every change that had committed by this time.";
    CONSUMER_LAG: IntGaugeVec["stream"] = "tidemark_consumer_lag_offsets", "Offsets of the stream's topic that the whole group has yet to store.";
    BUFFERED: IntGauge = "tidemark_sink_buffered_records", "Records that the sink has read into the batch that it is filling.";
    STORED_ROWS: IntCounterVec["stream"] = "tidemark_stored_rows_total", "Rows inserted into ClickHouse.";
    STORED_BYTES: IntCounterVec["stream"] = "tidemark_stored_bytes_total", "Bytes inserted into ClickHouse.";
    HOLES: IntGaugeVec["stream"] = "tidemark_holes", "Ranges of events that Kafka no longer held, not yet repaired.";
    PARKED: IntGaugeVec["stream"] = "tidemark_parked_records", "Records that are set aside and waiting.";

    DIFFERENCES: IntCounterVec["stream", "kind"] = "tidemark_differences_total", "Rows found to differ.";
    REPAIRS: IntCounterVec["stream"] = "tidemark_repairs_total", "Rows repaired and then seen to be equal.";
    UNCHECKED: IntGaugeVec["stream"] = "tidemark_unchecked_keys", "Keys that were in flight throughout the last full pass.";
    BRAKED: IntGaugeVec["stream"] = "tidemark_reconciler_braked", "1 while a pass has stopped rather than delete so much.";
    VERIFIED: IntGaugeVec["stream"] = "tidemark_verified_watermark", "The served watermark when the last clean full pass began.";
    UNMENDED: IntGaugeVec["stream"] = "tidemark_drift_unmended", "1 while the last full pass has left rows that differ.";
    CLEAN_PASS: GaugeVec["stream"] = "tidemark_clean_pass_timestamp_seconds", "When a full pass last left no difference, or 0 if none has.";
    RECLAIM_DUE: GaugeVec["stream"] = "tidemark_reclaim_due_timestamp_seconds", "When the stream's deleted and overwritten values are next due to be removed.";
    PASS_INTERVAL: Gauge = "tidemark_full_pass_interval_seconds", "The configured time between full passes.";

    SEARCH_REQUESTS: IntCounterVec["operation", "status"] = "tidemark_search_requests_total", "Requests to the search server.";
    SEARCH_DROPPED: IntCounterVec["stream", "reason"] = "tidemark_search_dropped_total", "Candidates that were withheld.";
    SEARCH_DEGRADED: IntCounterVec["stream", "missing"] = "tidemark_search_degraded_total", "Answers that lacked an arm or a pin.";
}

pub static BATCH_ROWS: LazyLock<HistogramVec> = LazyLock::new(|| {
    registered(HistogramVec::new(
        buckets("tidemark_batch_rows", "Rows in a batch.", 1.0, 4.0, 10),
        &["stage"],
    ))
});

pub static COMMIT_TO_SERVED: LazyLock<Histogram> = LazyLock::new(|| {
    let help = "The time from the oldest change of a batch being queued to the batch being served.";
    registered(Histogram::with_opts(buckets("tidemark_commit_to_served_seconds", help, 0.03125, 2.0, 16)))
});

pub static SEARCH_DURATION: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "The time taken by requests that were answered with 200.";
    let options = buckets("tidemark_search_duration_seconds", help, 0.004, 2.0, 13);
    registered(HistogramVec::new(options, &["operation"]))
});
