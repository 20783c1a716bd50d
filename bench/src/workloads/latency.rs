//! The time from a change's commit until the served watermark is seen to cover it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::dataset::{Dataset, TABLE};
use super::meter::Meter;
use super::results::Results;
use crate::output::during;

const WRITE_INTERVAL: Duration = Duration::from_millis(10);
/// Each look costs ClickHouse a query, and a latency comes out too high by up to this much.
const LOOK_INTERVAL: Duration = Duration::from_millis(40);
const TIME_ALONE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(120);
const TARGET_HOLD_BACK: Duration = Duration::from_secs(1);

/// In rising order, and never empty.
pub struct Latencies(Vec<Duration>);

impl Latencies {
    pub fn changes(&self) -> usize {
        self.0.len()
    }

    pub fn percentile(&self, percent: usize) -> Duration {
        self.0[(self.0.len() * percent).div_ceil(100).max(1) - 1]
    }
}

pub async fn run(dataset: &Dataset, results: &mut Results) -> Result<()> {
    let pipeline = &dataset.pipeline;
    let stages = pipeline.start_stages()?;
    // Once a change has come through, both stages have finished starting.
    probe(dataset, async { Ok(()) }).await?;

    let idle = async {
        sleep(TIME_ALONE).await;
        Ok(())
    };
    let (alone, ()) = during("timing live changes", probe(dataset, idle)).await?;

    let backfill = async {
        let meter = Meter::start(Some(&stages))?;
        pipeline.run("backfill", &[0]).await?;
        pipeline.wait(&stages).await?;
        meter.stop(dataset.rows, &stages, None)
    };
    let (beside, measurement) = during("timing live changes in a backfill", probe(dataset, backfill)).await?;
    stages.stop().await?;
    dataset.require_equal().await?;

    results.add("backfill", measurement, None);
    let held_back = beside.percentile(100).saturating_sub(alone.percentile(50));
    results.target(
        held_back <= TARGET_HOLD_BACK,
        format!(
            "backfill: its slowest live change took {} ms more than the median alone (at most {} ms)",
            held_back.as_millis(),
            TARGET_HOLD_BACK.as_millis()
        ),
    );
    results.add_latencies("alone", alone);
    results.add_latencies("during a backfill", beside);
    Ok(())
}

/// Commits single updates for as long as `work` runs, and times every one of them.
async fn probe<T>(dataset: &Dataset, work: impl Future<Output = Result<T>>) -> Result<(Latencies, T)> {
    let pipeline = &dataset.pipeline;
    let unserved = RefCell::new(VecDeque::<(i64, Instant)>::new());
    let (working, writing) = (Cell::new(true), Cell::new(true));
    let work = async {
        let outcome = work.await;
        working.set(false);
        outcome
    };
    let write = async {
        let update = format!(
            "UPDATE {TABLE} SET revision = revision + 1 WHERE id = (SELECT 1 + floor(random() * {})::bigint)",
            dataset.rows
        );
        let own_seq = format!("SELECT {}", pipeline.own_seq());
        let mut ticks = interval(WRITE_INTERVAL);
        while writing.get() {
            ticks.tick().await;
            pipeline.postgres.batch_execute(&update).await?;
            let committed = Instant::now();
            let seq = pipeline.postgres.query_one(&own_seq, &[]).await?.get(0);
            unserved.borrow_mut().push_back((seq, committed));
            writing.set(working.get());
        }
        Ok(())
    };
    let look = async {
        let sql = format!("SELECT min(watermark) FROM {}._tidemark_served", pipeline.name);
        let (mut latencies, mut ticks) = (Vec::new(), interval(LOOK_INTERVAL));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while writing.get() || !unserved.borrow().is_empty() {
            ticks.tick().await;
            let served: i64 = pipeline.clickhouse(&sql).await?.trim().parse()?;
            let mut unserved = unserved.borrow_mut();
            while let Some((_, committed)) = unserved.pop_front_if(|(seq, _)| *seq <= served) {
                latencies.push(committed.elapsed());
            }
            let is_moving = unserved.front().is_none_or(|(_, committed)| committed.elapsed() < PATIENCE);
            ensure!(is_moving, "a change was not served within {PATIENCE:?}");
        }
        latencies.sort();
        Ok(Latencies(latencies))
    };
    let (outcome, (), latencies) = tokio::try_join!(work, write, look)?;
    Ok((latencies, outcome))
}
