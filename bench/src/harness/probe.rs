//! Commits updates at a steady rate, and times each until ClickHouse is seen to have it.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tokio::time::{MissedTickBehavior, interval, interval_at};
use tokio_postgres::SimpleQueryMessage;

use super::dataset::{Dataset, TABLE};
use super::figures::{Figures, Table, number};
use crate::output::indented;

pub const LATENCY: Table = Table { title: "Milliseconds from commit to served", shows_spread: true };
pub const P99: &str = "p99";

const WRITERS: u32 = 4;
/// Each look costs ClickHouse a query, and a latency comes out too high by up to this much.
const LOOK_INTERVAL: Duration = Duration::from_millis(25);
const PATIENCE: Duration = Duration::from_secs(120);
/// A prime, so that no key comes twice before every key has come.
const STRIDE: u64 = 1_000_003;

#[derive(Clone, Copy)]
pub struct Writes {
    pub transactions_per_second: u32,
    pub rows_each: u64,
    /// Every so many transactions, one is rolled back.
    pub rollback_every: Option<u64>,
}

/// What counts as arrived.
#[derive(Clone, Copy)]
pub enum Sight<'a> {
    /// The served watermark covers the change.
    Served,
    /// So does that of every stream but this.
    ServedBeside(&'a str),
    /// So does the consistent watermark.
    Consistent,
    /// The change's rows are in this table. The peers have no watermark.
    Rows(&'a str),
}

pub struct Latencies {
    /// In rising order, and never empty.
    sorted: Vec<Duration>,
    pub changes_per_second: f64,
}

impl Latencies {
    pub fn milliseconds(&self, percent: usize) -> f64 {
        self.sorted[(self.sorted.len() * percent).div_ceil(100).max(1) - 1].as_secs_f64() * 1000.0
    }

    pub fn record(&self, figures: &mut Figures, row: &str) {
        indented(format_args!("{row}: p99 {} ms", number(self.milliseconds(99))));
        for (column, percent) in [("p50", 50), (P99, 99), ("Worst", 100)] {
            figures.record(LATENCY, row, column, self.milliseconds(percent));
        }
        figures.record(LATENCY, row, "Changes/s", self.changes_per_second);
    }
}

struct Pending {
    revision: u64,
    seq: u64,
    committed: Instant,
}

pub struct Probe<'a> {
    dataset: &'a Dataset,
    writes: Writes,
    sight: Sight<'a>,
    /// Each transaction gives its rows a revision of their own.
    revision: Cell<u64>,
    pending: RefCell<Vec<Pending>>,
}

impl<'a> Probe<'a> {
    pub fn new(dataset: &'a Dataset, writes: Writes, sight: Sight<'a>) -> Self {
        Self { dataset, writes, sight, revision: Cell::new(0), pending: RefCell::default() }
    }

    pub async fn for_seconds(&self, seconds: u64) -> Result<Latencies> {
        let idle = async {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            Ok(())
        };
        Ok(self.beside(idle).await?.0)
    }

    /// Writes for as long as `work` runs, and times every transaction.
    pub async fn beside<T>(&self, work: impl Future<Output = Result<T>>) -> Result<(Latencies, T)> {
        let (working, writing, began) = (Cell::new(true), Cell::new(true), Instant::now());
        let work = async {
            let outcome = work.await;
            working.set(false);
            outcome
        };
        let write = async {
            try_join_all((0..WRITERS).map(|writer| self.write(writer, &working))).await?;
            writing.set(false);
            Ok(began.elapsed())
        };
        let (outcome, took, mut sorted) = tokio::try_join!(work, write, self.look(&writing))?;
        ensure!(!sorted.is_empty(), "no change was committed");
        sorted.sort();
        let changes_per_second = (sorted.len() as u64 * self.writes.rows_each) as f64 / took.as_secs_f64();
        Ok((Latencies { sorted, changes_per_second }, outcome))
    }

    async fn write(&self, writer: u32, working: &Cell<bool>) -> Result<()> {
        let Writes { transactions_per_second, rows_each, rollback_every } = self.writes;
        let pipeline = &self.dataset.pipeline;
        let (client, step) = (pipeline.connect().await?, Duration::from_secs(1) / transactions_per_second);
        let own_seq = if matches!(self.sight, Sight::Rows(_)) { "0".to_owned() } else { pipeline.own_seq() };
        let mut ticks = interval_at(tokio::time::Instant::now() + step * writer, step * WRITERS);
        while working.get() {
            ticks.tick().await;
            let revision = self.revision.replace(self.revision.get() + 1) + 1;
            let key = |row: u64| ((revision * rows_each + row) * STRIDE % self.dataset.rows + 1).to_string();
            let commits = rollback_every.is_none_or(|every| !revision.is_multiple_of(every));
            let script = format!(
                "BEGIN; UPDATE {TABLE} SET revision = {revision} WHERE id IN ({}); SELECT {own_seq}; {}",
                (0..rows_each).map(key).collect::<Vec<_>>().join(", "),
                if commits { "COMMIT" } else { "ROLLBACK" }
            );
            let seq = client.simple_query(&script).await?.iter().find_map(|message| match message {
                SimpleQueryMessage::Row(row) => row.get(0)?.parse().ok(),
                _ => None,
            });
            if commits {
                let seq = seq.context("no seq came back")?;
                self.pending.borrow_mut().push(Pending { revision, seq, committed: Instant::now() });
            }
        }
        Ok(())
    }

    async fn look(&self, writing: &Cell<bool>) -> Result<Vec<Duration>> {
        let pipeline = &self.dataset.pipeline;
        let (mut latencies, mut ticks) = (Vec::new(), interval(LOOK_INTERVAL));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while writing.get() || !self.pending.borrow().is_empty() {
            ticks.tick().await;
            let Some(oldest) = self.pending.borrow().iter().map(|change| change.revision).min() else {
                continue;
            };
            let sql = match self.sight {
                Sight::Served => format!("SELECT min(watermark) FROM {}._tidemark_served", pipeline.name),
                Sight::Consistent => {
                    format!("SELECT ifNull(max(consistent), 0) FROM {}._tidemark_served", pipeline.name)
                }
                Sight::ServedBeside(stream) => format!(
                    "SELECT min(watermark) FROM {}._tidemark_served WHERE stream != '{stream}'",
                    pipeline.name
                ),
                Sight::Rows(table) => format!(
                    "SELECT revision FROM {table} WHERE revision >= {oldest} GROUP BY revision HAVING count() >= {}",
                    self.writes.rows_each
                ),
            };
            let seen: Vec<u64> =
                pipeline.clickhouse(&sql).await?.lines().map(str::parse).collect::<Result<_, _>>()?;
            let has_arrived = |change: &mut Pending| match self.sight {
                Sight::Served | Sight::ServedBeside(_) | Sight::Consistent => {
                    Some(&change.seq) <= seen.first()
                }
                Sight::Rows(_) => seen.contains(&change.revision),
            };
            let mut pending = self.pending.borrow_mut();
            latencies.extend(pending.extract_if(.., has_arrived).map(|change| change.committed.elapsed()));
            let is_moving = pending.first().is_none_or(|change| change.committed.elapsed() < PATIENCE);
            ensure!(is_moving, "a change did not arrive within {PATIENCE:?}");
        }
        Ok(latencies)
    }
}
