//! Gathers the figures, holds them against their targets, and prints them.

use super::latency::Latencies;
use super::meter::Measurement;
use crate::output::{count, heading, indented, rate, table};

const TARGET_MEGABYTES: u64 = 200;

#[derive(Default)]
pub struct Results {
    measurements: Vec<(&'static str, Measurement)>,
    latencies: Vec<(&'static str, Latencies)>,
    targets: Vec<String>,
}

impl Results {
    pub fn add(&mut self, name: &'static str, measurement: Measurement, target_rate: Option<u64>) {
        indented(format_args!("{name} took {:.1?}, and the copy is equal", measurement.took));
        if let Some(target) = target_rate {
            let rate = rate(measurement.rows, measurement.took);
            self.target(
                rate >= target,
                format!("{name}: {} rows/s (at least {})", count(rate), count(target)),
            );
        }
        self.measurements.push((name, measurement));
    }

    pub fn add_latencies(&mut self, name: &'static str, latencies: Latencies) {
        self.latencies.push((name, latencies));
    }

    pub fn target(&mut self, is_met: bool, text: String) {
        self.targets.push(format!("{:<6}  {text}", if is_met { "met" } else { "MISSED" }));
    }

    fn print(&mut self) {
        if !self.measurements.is_empty() || !self.latencies.is_empty() {
            self.print_throughput();
            self.print_cpu();
            self.print_latencies();
            let stages = self.measurements.iter().flat_map(|(_, measured)| measured.stages).flatten();
            let peak = stages.map(|usage| usage.peak_megabytes()).max().unwrap_or(0);
            let memory = format!("memory: {peak} MB in the largest stage (under {TARGET_MEGABYTES})");
            self.target(peak < TARGET_MEGABYTES, memory);
        }
        heading("Targets");
        indented(self.targets.join("\n"));
    }

    fn print_throughput(&self) {
        heading("Throughput, and peak resident memory in MB");
        let rows = self.measurements.iter().map(|(name, measured)| {
            let [producer, sink, reconciler] = measured
                .stages
                .map(|usage| usage.map_or("-".to_owned(), |usage| count(usage.peak_megabytes())));
            let (seconds, rate) = (tenths(measured.took.as_secs_f64()), rate(measured.rows, measured.took));
            [name.to_string(), count(measured.rows), seconds, count(rate), producer, sink, reconciler]
        });
        table(["WORKLOAD", "ROWS", "SECONDS", "ROWS/S", "PRODUCER", "SINK", "RECONCILER"], rows);
    }

    fn print_cpu(&self) {
        heading("CPU seconds");
        let rows = self.measurements.iter().map(|(name, measured)| {
            let [producer, sink, reconciler] =
                measured.stages.map(|usage| usage.map_or("-".to_owned(), |usage| tenths(usage.cpu_seconds)));
            let [postgres, kafka, clickhouse] = measured.server_cpu_seconds.map(tenths);
            let other = tenths(measured.other_cpu_seconds);
            [name.to_string(), producer, sink, reconciler, postgres, kafka, clickhouse, other]
        });
        table(
            ["WORKLOAD", "PRODUCER", "SINK", "RECONCILER", "POSTGRESQL", "KAFKA", "CLICKHOUSE", "OTHER"],
            rows,
        );
    }

    fn print_latencies(&self) {
        if self.latencies.is_empty() {
            return;
        }
        heading("Milliseconds from commit to served");
        let rows = self.latencies.iter().map(|(name, latencies)| {
            let [median, p99, worst] =
                [50, 99, 100].map(|percent| count(latencies.percentile(percent).as_millis() as u64));
            [name.to_string(), count(latencies.changes() as u64), median, p99, worst]
        });
        table(["LIVE CHANGES", "COUNT", "MEDIAN", "P99", "WORST"], rows);
    }
}

/// A run that fails or is interrupted still shows the figures that it had checked.
impl Drop for Results {
    fn drop(&mut self) {
        if !self.measurements.is_empty() || !self.targets.is_empty() {
            self.print();
        }
    }
}

fn tenths(seconds: f64) -> String {
    format!("{seconds:.1}")
}
