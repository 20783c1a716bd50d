//! What ships keeps every promise, within bounds that are small enough for every test run.

use tidemark_model::barrier::Barrier;
use tidemark_model::copy::Copying;
use tidemark_model::publishing::Publishing;
use tidemark_model::snapshot::Snapshot;
use tidemark_model::streams::Streams;
use tidemark_model::{System, explore};

const SINK: Copying = Copying { writes: 2, ..Copying::LEAST };

#[track_caller]
fn assert_holds(system: impl System) {
    let exploration = explore(system, 1);
    assert!(exploration.failures.is_empty(), "{}", exploration.failures.join("\n"));
    println!("{} states", exploration.states);
}

#[test]
fn the_barrier_skips_nothing() {
    assert_holds(Barrier { writers: 2, draws: 3, crashes: 1, variant: None });
}

#[test]
fn two_producers_publish_each_seq_once() {
    assert_holds(Publishing { writes: 2, faults: 2, failover: false, variant: None });
}

#[test]
fn a_failover_is_noticed() {
    assert_holds(Publishing { writes: 2, faults: 0, failover: true, variant: None });
}

#[test]
fn two_sinks_serve_only_what_is_stored() {
    assert_holds(Copying { keys: 2, partitions: 2, sinks: 2, faults: 1, pins: true, ..SINK });
}

#[test]
fn a_torn_transaction_flips_no_pin() {
    assert_holds(Copying { tears: 1, pins: true, ..SINK });
}

#[test]
fn reclaim_brings_nothing_back() {
    assert_holds(Copying { faults: 1, reclaim: true, ..SINK });
    assert_holds(Copying { reclaim: true, pins: true, ..SINK });
}

#[test]
fn a_hole_is_reported_and_mended() {
    assert_holds(Copying { losses: 1, faults: 1, ..SINK });
    assert_holds(Copying { losses: 1, pins: true, ..SINK });
}

#[test]
fn a_suspended_stream_holds_no_other_and_loses_nothing() {
    let streams = Streams { writes: 2, crashes: 1, troubles: 1, ..Streams::default() };
    assert_holds(Streams { refusals: 1, ..streams });
    assert_holds(Streams { writes: 1, load: true, ..streams });
}

#[test]
fn snapshot_order_passes_open_writers_and_loses_none_of_their_rows() {
    let one = Snapshot { writers: 1, writes: 1, ..Snapshot::LEAST };
    assert_holds(Snapshot::LEAST);
    assert_holds(Snapshot { crashes: 2, switches: true, ..one });
    // A holder is passed over only from the third batch on.
    assert_holds(Snapshot { writes: 2, polls: 3, restarts: 1, ..one });
    assert_holds(Snapshot { load: true, ..one });
    assert_holds(Snapshot { crashes: 1, tears: true, pauses: 1, ..one });
}
