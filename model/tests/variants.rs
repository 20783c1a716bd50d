//! Each safeguard is needed: without it, a named promise breaks. `--nocapture` shows how.

use tidemark_model::barrier::{self, Barrier};
use tidemark_model::copy::{self, Copying};
use tidemark_model::promises::*;
use tidemark_model::publishing::{self, Publishing};
use tidemark_model::snapshot::{self, Snapshot};
use tidemark_model::streams::{self, Streams};
use tidemark_model::{System, counterexample};

#[track_caller]
fn assert_breaks<S: System>(system: S, promise: &'static str) {
    let steps = counterexample(system, promise).unwrap_or_else(|| panic!("it still holds that {promise}"));
    println!("{promise} is broken by {steps:?}");
}

/// One test for each line: the model as it ships, the variant, and the promise that breaks.
macro_rules! variants {
    ($($test:ident: $model:ident { $($bounds:tt)* }, $variant:path => $promise:ident;)*) => {$(
        #[test]
        fn $test() {
            assert_breaks($model { variant: Some($variant), $($bounds)* }, $promise);
        }
    )*};
}

const WRITERS: Barrier = Barrier { writers: 2, draws: 3, crashes: 0, variant: None };
const PRODUCERS: Publishing = Publishing { writes: 2, faults: 1, failover: false, variant: None };
const SINK: Copying = Copying { writes: 2, ..Copying::LEAST };
const STREAMS: Streams =
    Streams { writes: 2, crashes: 0, troubles: 1, refusals: 0, load: false, variant: None };
const LATE: Snapshot = Snapshot::LEAST;

variants! {
    no_barrier: Barrier { ..WRITERS }, barrier::Variant::NoBarrier => NOTHING_SKIPPED;
    the_xmax_barrier: Barrier { ..WRITERS }, barrier::Variant::XmaxBarrier => NOTHING_SKIPPED;
    the_fresh_xid_barrier: Barrier { ..WRITERS }, barrier::Variant::FreshXidBarrier => NOTHING_SKIPPED;
    no_intent_write: Barrier { crashes: 1, ..WRITERS }, barrier::Variant::NoIntentWrite => NOTHING_SKIPPED;
    a_barrier_that_outlives_a_restart:
        Barrier { draws: 4, crashes: 1, ..WRITERS }, barrier::Variant::BarrierOutlivesRestart => NOTHING_SKIPPED;

    an_unchecked_fence: Publishing { ..PRODUCERS }, publishing::Variant::UncheckedFence => DEPOSED_MOVES_NOTHING;
    an_unchecked_fence_after_a_failover:
        Publishing { writes: 3, faults: 0, failover: true }, publishing::Variant::UncheckedFence => NOTHING_SKIPPED;
    postgres_as_the_authority:
        Publishing { ..PRODUCERS }, publishing::Variant::PostgresIsTheAuthority => ONE_CONTENT;
    the_manifest_before_the_fence:
        Publishing { ..PRODUCERS }, publishing::Variant::ManifestBeforeFence => WATERMARKS_RISE;
    a_kafka_producer_that_outlives_a_timeout:
        Publishing { faults: 2, ..PRODUCERS }, publishing::Variant::ProducerOutlivesTimeout => AT_MOST_ONCE;

    offsets_before_the_insert: Copying { faults: 1, ..SINK }, copy::Variant::OffsetsBeforeInsert => NOTHING_SKIPPED;
    the_ledger_before_the_insert: Copying { ..SINK }, copy::Variant::LedgerBeforeInsert => SERVED_IS_COVERED;
    ranking_by_insert_time: Copying { faults: 1, ..SINK }, copy::Variant::RankByInsertTime => HIGHEST_SEQ_WINS;
    ranking_history_by_insert_time:
        Copying { tears: 1, faults: 1, pins: true, ..SINK }, copy::Variant::RankByInsertTime => PIN_IS_STABLE;
    a_ledger_by_insert_time: Copying { ..SINK }, copy::Variant::LedgerByInsertTime => WATERMARKS_RISE;
    a_ttl_on_tombstones: Copying { ..SINK }, copy::Variant::TombstoneTtl => NOTHING_COMES_BACK;
    reclaim_in_one_step: Copying { reclaim: true, ..SINK }, copy::Variant::ReclaimInOneStep => NOTHING_COMES_BACK;
    reclaim_that_ignores_kafka:
        Copying { reclaim: true, faults: 1, ..SINK }, copy::Variant::ReclaimIgnoresKafka => NOTHING_COMES_BACK;
    a_sink_that_outsleeps_retention:
        Copying { reclaim: true, faults: 1, ..SINK }, copy::Variant::SinkOutsleepsRetention => NOTHING_COMES_BACK;
    serving_below_an_unmet_intent:
        Copying { tears: 1, pins: true, ..SINK }, copy::Variant::ServesBelowUnmetIntent => PIN_IS_STABLE;
    gaps_checked_only_after_the_read:
        Copying { writes: 1, losses: 1, faults: 1, pins: true, ..SINK },
        copy::Variant::GapsCheckedOnlyAfterRead => PIN_IS_WHOLE;
    a_hole_closed_at_once:
        Copying { losses: 1, pins: true, ..SINK }, copy::Variant::HoleClosedAtOnce => PIN_IS_WHOLE;
    a_hole_closed_over_events_that_kafka_holds:
        Copying { losses: 1, faults: 1, ..SINK }, copy::Variant::HoleClosedOverHeldEvents => SERVED_IS_COVERED;

    no_suspension: Streams { ..STREAMS }, streams::Variant::NoSuspension => CONVERGES;
    waiting_while_holding: Streams { ..STREAMS }, streams::Variant::WaitsWhileHolding => NO_DEADLOCK;
    no_watermark_for_each_stream: Streams { ..STREAMS }, streams::Variant::NoStreamWatermark => SERVED_IS_COVERED;
    a_stream_left_out_of_the_manifest: Streams { ..STREAMS }, streams::Variant::LeftOutOfManifest => SERVED_IS_COVERED;
    pins_within_a_suspension: Streams { ..STREAMS }, streams::Variant::SkippedPinsAreAnswered => PIN_IS_WHOLE;
    a_hold_that_ends_when_its_keys_are_queued:
        Streams { ..STREAMS }, streams::Variant::ReleasedWhenQueued => SERVED_IS_COVERED;
    a_hold_that_is_not_lowered: Streams { crashes: 1, ..STREAMS }, streams::Variant::HoldIsNotLowered => SERVED_IS_COVERED;
    storing_past_a_refusal: Streams { refusals: 1, ..STREAMS }, streams::Variant::StoresPastRefusal => PIN_IS_WHOLE;
    a_cursor_that_moves_before_kafka_commits:
        Streams { crashes: 1, load: true, ..STREAMS }, streams::Variant::CursorBeforeKafka => SERVED_IS_COVERED;

    strict_order_beside_an_open_writer: Snapshot { ..LATE }, snapshot::Variant::HeldByGap => NOBODY_IS_HELD;
    no_search_for_late_rows: Snapshot { ..LATE }, snapshot::Variant::NoSearch => NOTHING_SKIPPED;
    a_search_only_beside_new_seqs: Snapshot { ..LATE }, snapshot::Variant::OnlyNewSeqsWake => NOBODY_IS_HELD;
    trimming_a_range: Snapshot { ..LATE }, snapshot::Variant::TrimsByRange => NOTHING_SKIPPED;
    a_trimmed_mark_at_the_watermark: Snapshot { ..LATE }, snapshot::Variant::MarkAtWatermark => NO_FALSE_ALARM;
    a_holder_that_is_taken_for_uncommitted: Snapshot { writers: 1, polls: 3, ..LATE }, snapshot::Variant::HolderIsHidden => CONSISTENT_IS_A_SNAPSHOT;
    holders_before_the_last_draw: Snapshot { ..LATE }, snapshot::Variant::HoldersBeforeDraw => NOTHING_SKIPPED;
    a_marker_after_the_snapshot: Snapshot { ..LATE }, snapshot::Variant::MarkerAfterSnapshot => WAITING_IS_ENOUGH;
    waiting_for_the_served_watermark: Snapshot { ..LATE }, snapshot::Variant::ServedIsEnough => WAITING_IS_ENOUGH;
    a_consistent_watermark_in_a_backlog:
        Snapshot { writes: 3, ..LATE }, snapshot::Variant::ConsistentInBacklog => CONSISTENT_IS_A_SNAPSHOT;
    a_consistent_watermark_during_a_load:
        Snapshot { load: true, ..LATE }, snapshot::Variant::ConsistentDuringLoad => CONSISTENT_IS_A_SNAPSHOT;
    believing_a_late_rows_op: Snapshot { ..LATE }, snapshot::Variant::TrustsOp => NOTHING_SKIPPED;
    resuming_below_an_unmet_intent:
        Snapshot { polls: 1, crashes: 1, tears: true, ..LATE }, snapshot::Variant::ResumesBelowUnmet => NOTHING_SKIPPED;
    a_hold_that_ends_by_the_watermark:
        Snapshot { writers: 1, polls: 0, crashes: 1, pauses: 1, page: 1, ..LATE }, snapshot::Variant::HoldEndsByWatermark => NOTHING_SKIPPED;
    late_rows_that_outlive_a_restart: Snapshot { writers: 1, polls: 3, restarts: 1, ..LATE }, snapshot::Variant::OutlivesRestart => CONSISTENT_IS_A_SNAPSHOT;
    strict_order_that_takes_over_at_once:
        Snapshot { crashes: 1, switches: true, ..LATE }, snapshot::Variant::ForgetsOnSwitch => NOTHING_SKIPPED;
}
