//! `./dev model [NAME]`: explores the models at their full bounds, or those whose name has NAME in it.

use std::process::ExitCode;
use std::time::Instant;

use tidemark_model::barrier::Barrier;
use tidemark_model::copy::Copying;
use tidemark_model::publishing::Publishing;
use tidemark_model::snapshot::Snapshot;
use tidemark_model::streams::Streams;
use tidemark_model::{System, explore};

#[derive(Default)]
struct Table {
    only: String,
    states: usize,
    has_failed: bool,
}

impl Table {
    fn explore(&mut self, name: &str, system: impl System) {
        if !name.contains(&self.only) {
            return;
        }
        let (bounds, began) = (system.bounds(), Instant::now());
        let bounds =
            bounds.iter().filter(|(_, bound)| *bound > 0).map(|(name, bound)| format!("{name} {bound}"));
        let exploration = explore(system, std::thread::available_parallelism().map_or(1, usize::from));
        row(name, exploration.states, began.elapsed().as_secs(), &bounds.collect::<Vec<_>>().join(", "));
        exploration.failures.iter().for_each(|failure| println!("  {failure}"));
        self.states += exploration.states;
        self.has_failed |= !exploration.failures.is_empty();
    }
}

fn row(name: &str, states: impl ToString, seconds: impl ToString, bounds: &str) {
    println!("{name:<18}{:>10}{:>9}  {bounds}", states.to_string(), seconds.to_string());
}

fn main() -> ExitCode {
    let began = Instant::now();
    let mut table = Table { only: std::env::args().nth(1).unwrap_or_default(), ..Table::default() };
    row("MODEL", "STATES", "SECONDS", "BOUNDS");
    let sink = Copying { writes: 2, ..Copying::LEAST };
    table.explore("barrier", Barrier { writers: 3, draws: 4, crashes: 0, variant: None });
    table.explore("barrier-crash", Barrier { writers: 2, draws: 4, crashes: 1, variant: None });
    table.explore("failover", Publishing { writes: 2, faults: 1, failover: true, variant: None });
    table.explore("producers", Publishing { writes: 3, faults: 2, failover: false, variant: None });
    table.explore("sinks", Copying { keys: 2, partitions: 2, sinks: 2, faults: 2, pins: true, ..sink });
    table.explore("torn", Copying { writes: 3, tears: 1, pins: true, ..sink });
    table.explore("torn-reclaim", Copying { faults: 1, tears: 1, reclaim: true, ..sink });
    table.explore("reclaim-replay", Copying { faults: 1, reclaim: true, pins: true, ..sink });
    table.explore("repair", Copying { faults: 1, losses: 1, pins: true, ..sink });
    table.explore("repair-reclaim", Copying { losses: 1, reclaim: true, ..sink });
    let streams = Streams { writes: 3, crashes: 1, troubles: 1, ..Streams::default() };
    table.explore("suspension", Streams { troubles: 2, ..streams });
    table.explore("suspension-load", Streams { writes: 1, refusals: 1, load: true, ..streams });
    let late = Snapshot::LEAST;
    table.explore("snapshot-writes", Snapshot { writes: 3, ..late });
    table.explore("snapshot-switch", Snapshot { crashes: 1, switches: true, ..late });
    table.explore("snapshot-torn", Snapshot { crashes: 1, tears: true, ..late });
    table.explore("snapshot-restart", Snapshot { restarts: 1, ..late });
    table.explore("snapshot-load", Snapshot { load: true, ..late });
    table.explore("snapshot-pause", Snapshot { pauses: 1, ..late });
    if table.states == 0 {
        eprintln!("no model has {:?} in its name", table.only);
        return ExitCode::from(2);
    }
    row(
        "all",
        table.states,
        began.elapsed().as_secs(),
        if table.has_failed { "FAILED" } else { "no violation" },
    );
    ExitCode::from(u8::from(table.has_failed))
}
