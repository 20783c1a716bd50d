//! What a run did and what it found.

use std::collections::BTreeMap;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::checker::{Breach, Violation};
use super::faults::Fault;
use crate::output::{count, heading, indented, table};

const SHOWN_VIOLATIONS: usize = 3;

#[derive(Default)]
pub struct Report {
    /// For each fault, from the end of its burst until a later write was seen served.
    recoveries: BTreeMap<Fault, Vec<Duration>>,
    pub handovers: Vec<(Signal, Duration)>,
    pub writes: usize,
    pub events: usize,
    pub reads: usize,
    pub waits: usize,
    pub pins: usize,
    pub side_reads: usize,
    /// At consistent watermarks, in Kafka and in ClickHouse.
    pub sums: [usize; 2],
    pub violations: Vec<Violation>,
}

/// Their number, median and worst.
fn summary(name: impl ToString, mut times: Vec<Duration>) -> [String; 4] {
    times.sort();
    let seconds =
        |time: Option<&Duration>| time.map_or("-".to_owned(), |time| format!("{:.2}", time.as_secs_f64()));
    [name.to_string(), count(times.len() as u64), seconds(times.get(times.len() / 2)), seconds(times.last())]
}

impl Report {
    pub fn record(&mut self, fault: Fault, recovery: Duration) {
        self.recoveries.entry(fault).or_default().push(recovery);
    }

    pub fn faults(&self) -> usize {
        self.recoveries.values().map(Vec::len).sum()
    }

    pub fn print(&self) {
        heading("Faults, and seconds from the end of their burst until a later write was served");
        let all = summary("all", self.recoveries.values().flatten().copied().collect());
        let kinds = self.recoveries.iter().map(|(fault, times)| summary(fault, times.clone()));
        table(&["FAULT", "COUNT", "MEDIAN", "WORST"], kinds.chain([all]));

        heading("Seconds from a signal to the leader until the standby published");
        let handover = |signal: Signal| {
            summary(signal, self.handovers.iter().filter(|it| it.0 == signal).map(|it| it.1).collect())
        };
        table(&["SIGNAL", "COUNT", "MEDIAN", "WORST"], [Signal::SIGKILL, Signal::SIGTERM].map(handover));

        let [writes, events, reads, waits, pins, counts] =
            [self.writes, self.events, self.reads, self.waits, self.pins, self.side_reads]
                .map(|number| count(number as u64));
        heading(format_args!(
            "Checked {writes} writes, {events} events, {reads} live reads ({waits} after `wait`), {pins} pinned reads \
             and {counts} counts of the other stream"
        ));
        let [in_kafka, in_clickhouse] = self.sums;
        if in_kafka > 0 {
            indented(format_args!(
                "and the balances at {in_kafka} consistent watermarks in Kafka, and {in_clickhouse} times in ClickHouse"
            ));
        }
        let of = |breach| self.violations.iter().filter(move |violation| violation.0 == breach);
        table(
            &["BREACH", "COUNT"],
            Breach::ALL.map(|(breach, name)| [name.to_owned(), count(of(breach).count() as u64)]),
        );
        for (breach, detail) in Breach::ALL.iter().flat_map(|(breach, _)| of(*breach).take(SHOWN_VIOLATIONS))
        {
            indented(format_args!("{breach:?}: {detail}"));
        }
    }
}
