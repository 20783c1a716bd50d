//! Runs pgbench's load, kills each stage once, and shows the watermarks meanwhile.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::pgbench;
use crate::output::{self, count, during, indented};
use crate::pipeline::{Pipeline, Stages};
use crate::process::Process;

/// How many lines of progress the load is shown in.
const TICKS: u32 = 15;
const KILL_PRODUCER_AT: u32 = 3;
const KILL_SINK_AT: u32 = 8;

pub struct Load {
    changes: u64,
    /// From the start of the load until its last change was served.
    took: Duration,
    /// From its end until then.
    tail: Duration,
    lag_seconds: Vec<f64>,
}

pub async fn run(pipeline: &Pipeline, mut stages: Stages, seconds: u64) -> Result<(Stages, Load)> {
    let (load, began) = (pgbench::start_load(pipeline, seconds)?, Instant::now());
    indented(" TIME      QUEUED    IN KAFKA  IN CLICKHOUSE      LAG");
    let mut lag_seconds = Vec::new();
    for tick in 1..TICKS {
        tokio::time::sleep_until((began + Duration::from_secs(seconds) * tick / TICKS).into()).await;
        lag_seconds.push(show_progress(pipeline, began).await?);
        match tick {
            KILL_PRODUCER_AT => stages.producer = crash(pipeline, stages.producer, "produce", &load)?,
            KILL_SINK_AT => stages.sink = crash(pipeline, stages.sink, "sink", &load)?,
            _ => {}
        }
    }
    load.finish().await?.with_code(&[0])?;
    let ended = Instant::now();
    during("waiting for the last change", pipeline.wait(&stages)).await?;
    let (took, tail) = (began.elapsed(), ended.elapsed());
    show_progress(pipeline, began).await?;
    Ok((stages, Load { changes: pgbench::changes(pipeline).await?, took, tail, lag_seconds }))
}

fn crash(pipeline: &Pipeline, stage: Process, command: &str, load: &Process) -> Result<Process> {
    ensure!(!load.has_ended(), "pgbench ended before `tidemark {command}` could be killed");
    indented(format_args!("$ kill -9 {}; tidemark {command} &", stage.id()));
    // A stage that has died by itself must not pass for one that was killed.
    stage.usage()?;
    drop(stage);
    pipeline.start(command)
}

/// Returns the lag in seconds.
async fn show_progress(pipeline: &Pipeline, began: Instant) -> Result<f64> {
    let at = began.elapsed().as_secs();
    let status = pipeline.run("status --json", &[0]).await?.json()?;
    let [head, published, served] =
        ["head", "published", "served"].map(|name| status[name].as_u64().map_or("-".to_owned(), count));
    let lag = status["lag_seconds"].as_f64().with_context(|| format!("status gives no lag: {status}"))?;
    indented(format_args!("{at:>3} s  {head:>10}  {published:>10}  {served:>13}  {lag:>5.1} s"));
    Ok(lag)
}

impl fmt::Display for Load {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rate, changes) = (count(output::rate(self.changes, self.took)), count(self.changes));
        writeln!(out, "under load  {rate} rows/s, which is all {changes} changes that pgbench made")?;
        write!(
            out,
            "lag         {:.1} s before the kills, {:.1} s at worst, {:.1} s for the last change",
            self.lag_seconds[KILL_PRODUCER_AT as usize - 1],
            self.lag_seconds.iter().copied().fold(0.0, f64::max),
            self.tail.as_secs_f64()
        )
    }
}
