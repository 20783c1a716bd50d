//! Measures the time that some work takes, and what each process spends on it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::dataset::Dataset;
use crate::output::during;
use crate::pipeline::{Stages, variable};
use crate::usage::{self, Usage};

const SERVERS: [&str; 3] = ["postgres", "kafka", "clickhouse"];

pub struct Measurement {
    pub rows: u64,
    pub took: Duration,
    /// The producer, the sink and the reconciler, where they ran.
    pub stages: [Option<Usage>; 3],
    /// PostgreSQL, Kafka and ClickHouse.
    pub server_cpu_seconds: [f64; 3],
    /// The benchmark itself, `tidemark wait`, the kernel's threads, and whatever else the machine ran.
    pub other_cpu_seconds: f64,
}

struct Reading {
    servers: [f64; 3],
    machine: f64,
    /// The producer and the sink.
    stages: [Option<Usage>; 2],
}

impl Reading {
    fn take(stages: Option<&Stages>) -> Result<Self> {
        let folder = variable("TIDEMARK_DEV_SERVERS")?;
        let mut servers = [0.0; 3];
        for (seconds, server) in servers.iter_mut().zip(SERVERS) {
            let file = Path::new(&folder).join(server).join("pid");
            let pid = std::fs::read_to_string(&file).with_context(|| file.display().to_string())?;
            *seconds = usage::family_cpu_seconds(pid.trim().parse()?);
        }
        let stages = match stages {
            Some(stages) => [Some(stages.producer.usage()?), Some(stages.sink.usage()?)],
            None => [None, None],
        };
        Ok(Self { servers, machine: usage::machine_cpu_seconds(), stages })
    }
}

pub struct Meter {
    before: Reading,
    began: Instant,
}

impl Meter {
    /// `running` are the stages that were started earlier, and whose CPU time so far does not count.
    pub fn start(running: Option<&Stages>) -> Result<Self> {
        Ok(Self { before: Reading::take(running)?, began: Instant::now() })
    }

    pub fn stop(self, rows: u64, stages: &Stages, reconciler: Option<Usage>) -> Result<Measurement> {
        let (took, before, after) = (self.began.elapsed(), self.before, Reading::take(Some(stages))?);
        let [producer, sink] = [0, 1].map(|stage| {
            let earlier = before.stages[stage].unwrap_or_default().cpu_seconds;
            after.stages[stage].map(|usage| Usage { cpu_seconds: usage.cpu_seconds - earlier, ..usage })
        });
        let stages = [producer, sink, reconciler];
        let server_cpu_seconds = [0, 1, 2].map(|server| after.servers[server] - before.servers[server]);
        let known: f64 =
            stages.iter().flatten().map(|usage| usage.cpu_seconds).chain(server_cpu_seconds).sum();
        let other_cpu_seconds = (after.machine - before.machine - known).max(0.0);
        Ok(Measurement { rows, took, stages, server_cpu_seconds, other_cpu_seconds })
    }
}

/// Times new stages from their start until `wait` returns, and then requires that the copy is equal.
pub async fn catch_up(dataset: &Dataset, what: &str) -> Result<Measurement> {
    let meter = Meter::start(None)?;
    let stages = dataset.pipeline.start_stages()?;
    during(what, dataset.pipeline.wait(&stages)).await?;
    let measurement = meter.stop(dataset.rows, &stages, None)?;
    stages.stop().await?;
    dataset.require_equal().await?;
    Ok(measurement)
}
