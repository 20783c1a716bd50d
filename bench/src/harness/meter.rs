//! Measures the time that some work takes, and what each process spends on it.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::servers;
use crate::usage::{self, Usages};

pub const SERVERS: [(&str, &str); 3] =
    [("PostgreSQL", "postgres"), ("Kafka", "kafka"), ("ClickHouse", "clickhouse")];

pub struct Measurement {
    pub took: Duration,
    /// Of the processes under test, of the servers, and of all else that the machine ran, as `Other`.
    pub cpu_seconds: Vec<(&'static str, f64)>,
    pub peak_bytes: Vec<(&'static str, u64)>,
}

impl Measurement {
    pub fn cpu_seconds_of(&self, process: &str) -> f64 {
        seconds_of(&self.cpu_seconds, process)
    }
}

fn seconds_of(readings: &[(&str, f64)], process: &str) -> f64 {
    readings.iter().find(|(name, _)| *name == process).map_or(0.0, |(_, seconds)| *seconds)
}

fn read(processes: &Usages) -> Result<Vec<(&'static str, f64)>> {
    let mut readings: Vec<_> = processes.iter().map(|(name, usage)| (*name, usage.cpu_seconds)).collect();
    for (name, kind) in SERVERS {
        readings.push((name, usage::family_cpu_seconds(servers::pid(kind)?)));
    }
    let known: f64 = readings.iter().map(|(_, seconds)| seconds).sum();
    readings.push(("Other", usage::machine_cpu_seconds() - known));
    Ok(readings)
}

pub struct Meter {
    before: Vec<(&'static str, f64)>,
    began: Instant,
}

impl Meter {
    /// `running` were started earlier, and their CPU time so far does not count.
    pub fn start(running: &Usages) -> Result<Self> {
        Ok(Self { before: read(running)?, began: Instant::now() })
    }

    pub fn stop(self, processes: &Usages) -> Result<Measurement> {
        let took = self.began.elapsed();
        let spent = |(name, seconds): (_, f64)| (name, (seconds - seconds_of(&self.before, name)).max(0.0));
        Ok(Measurement {
            took,
            cpu_seconds: read(processes)?.into_iter().map(spent).collect(),
            peak_bytes: processes.iter().map(|(name, usage)| (*name, usage.peak_bytes)).collect(),
        })
    }
}
