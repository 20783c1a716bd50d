//! Latency at a steady 2,000 changes a second, beside the chained peers.

use std::time::Instant;

use anyhow::Result;

use super::Options;
use crate::harness::dataset::{Dataset, KeyType, TABLE};
use crate::harness::figures::{Bound, Figures};
use crate::harness::plots::Plot;
use crate::harness::probe::{LATENCY, Latencies, P99, Probe, Sight, Writes};
use crate::output::{during, heading};
use crate::peers::{Connect, Connector, KafkaEngine};
use crate::process::beside;

/// Enough that no key changes twice, which would hide the first change from a look at the peers' rows.
const ROWS: u64 = 50_000;
const WARM_UP_SECONDS: u64 = 2;
const SECONDS: u64 = 10;
const WRITES: Writes = Writes { transactions_per_second: 200, rows_each: 10, rollback_every: None };
const INSERTS: &str = "Inserts/s";
const PARTS: &str = "Parts";

const ROWS_SHOW: &str = "Tidemark, until the rows show";
const SERVED: &str = "Tidemark, until served";
const ROLLBACKS: &str = "Tidemark, until served, 5% rollbacks";
const PEERS: &str = "The peers, 500 ms flush";
const EAGER_PEERS: &str = "The peers, 100 ms flush";

#[derive(Clone, Copy)]
enum Trial<'a> {
    /// With `to_rows` it is timed as the peers are, and not until the watermark vouches for the change.
    Tidemark {
        writes: Writes,
        to_rows: bool,
    },
    Peers {
        connect: &'a Connect,
        flush_ms: u32,
    },
}

impl Trial<'_> {
    async fn run(self, dataset: &Dataset) -> Result<(Latencies, [f64; 2])> {
        match self {
            Self::Tidemark { writes, to_rows } => {
                dataset.capture("").await?;
                let stage = dataset.pipeline.start("run --no-reconcile")?;
                beside(&[&stage], dataset.pipeline.served()).await?;
                let rows = format!("{}.{TABLE}__rows", dataset.pipeline.name);
                let timed =
                    time(dataset, writes, if to_rows { Sight::Rows(&rows) } else { Sight::Served }).await?;
                stage.stop().await.map(|()| timed)
            }
            Self::Peers { connect, flush_ms } => {
                let connector = Connector::create(connect, dataset).await?;
                // A second consumer would double the inserts, and one is far from busy.
                let engine = KafkaEngine::create(dataset, &connector.topic, 1, flush_ms).await?;
                tokio::try_join!(engine.start(), connector.publish(ROWS))?;
                dataset.topics.until_consumed(0).await?;
                let timed = time(dataset, WRITES, Sight::Rows(&engine.rows)).await?;
                tokio::try_join!(connector.stop(), engine.stop())?;
                connector.delete().await.map(|()| timed)
            }
        }
    }
}

/// Also returns the inserts a second, by the block numbers that the table gave out, and its parts at the end.
async fn time(dataset: &Dataset, writes: Writes, sight: Sight<'_>) -> Result<(Latencies, [f64; 2])> {
    let of_parts = async |figure: &str| {
        let name = &dataset.pipeline.name;
        let sql = format!(
            "SELECT {figure} FROM system.parts WHERE database = '{name}' AND table = '{TABLE}__rows'"
        );
        anyhow::Ok(dataset.pipeline.clickhouse(&sql).await?.trim().parse::<f64>()?)
    };
    let inserts = || of_parts("max(max_block_number)");
    let probe = Probe::new(dataset, writes, sight);
    dataset.settle().await?;
    probe.for_seconds(WARM_UP_SECONDS).await?;
    let (before, began) = (inserts().await?, Instant::now());
    let latencies = probe.for_seconds(SECONDS).await?;
    Ok((
        latencies,
        [(inserts().await? - before) / began.elapsed().as_secs_f64(), of_parts("countIf(active)").await?],
    ))
}

pub async fn run(options: &Options, connect: Option<&Connect>, figures: &mut Figures) -> Result<()> {
    heading("Timing 2,000 changes a second");
    let ours = |row, writes| Some((row, Trial::Tidemark { writes, to_rows: row == ROWS_SHOW }));
    let theirs = |row, flush_ms| connect.map(|connect| (row, Trial::Peers { connect, flush_ms }));
    let trials = [
        ours(ROWS_SHOW, WRITES),
        ours(SERVED, WRITES),
        ours(ROLLBACKS, Writes { rollback_every: Some(20), ..WRITES }),
        theirs(PEERS, 500),
        theirs(EAGER_PEERS, 100),
    ];
    let trials: Vec<_> = trials.into_iter().flatten().collect();
    for (row, trial) in options.in_turns(&trials) {
        let dataset = Dataset::filled(KeyType::Bigint, ROWS).await?;
        let (latencies, [inserts, parts]) = during(*row, trial.run(&dataset)).await?;
        dataset.require_equal().await?;
        latencies.record(figures, row);
        figures.record(LATENCY, row, INSERTS, inserts);
        figures.record(LATENCY, row, PARTS, parts);
        dataset.discard().await?;
    }

    // Some 200 are inserted in that time.
    figures.target(
        "Steady: parts left unmerged",
        figures.median(LATENCY, ROWS_SHOW, PARTS),
        Bound::AtMost(20.0),
    );
    if connect.is_some() {
        let share = figures.median(LATENCY, ROWS_SHOW, P99) / figures.median(LATENCY, EAGER_PEERS, P99);
        figures.target("Steady: p99, times that of the peers with a 100 ms flush", share, Bound::AtMost(1.0));
    }
    let rows: Vec<_> = trials.iter().map(|(row, _)| row.to_string()).collect();
    let title = "99th percentile at 2,000 changes a second, in ms";
    Plot { file: "latency", title, table: LATENCY, rows: &rows, columns: &[P99] }
        .draw(figures, options.plots())
}
