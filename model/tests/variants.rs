//! Each safeguard is needed: without it, a named promise breaks. `--nocapture` shows how.

use tidemark_model::barrier::{self, Barrier};
use tidemark_model::copy::{self, Copying};
use tidemark_model::promises::*;
use tidemark_model::publishing::{self, Publishing};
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
}
