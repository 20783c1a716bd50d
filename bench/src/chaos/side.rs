//! The stream that is locked, paused, refused and rebuilt. Rows with a positive id are only ever added, so counting them
//! shows a false watermark, a short pin, or a view that has emptied.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use tokio::time::sleep;
use tokio_postgres::Client;

use super::checker::{Breach, Violation};
use super::history::Seq;
use super::readers::then_rest;
use crate::pipeline::Pipeline;

const FIRST_ROWS: usize = 300;
pub const TABLES: &str = "CREATE TABLE side (id bigserial PRIMARY KEY, value bigint NOT NULL); \
     INSERT INTO side (value) SELECT generate_series(1, 300); \
     CREATE TABLE late AS SELECT * FROM side; ALTER TABLE late ADD PRIMARY KEY (id); \
     CREATE TABLE moved (LIKE side INCLUDING ALL); INSERT INTO moved SELECT * FROM side WHERE id <= 40";

pub struct Side<'a> {
    pipeline: &'a Pipeline,
    /// The seqs of the added rows that are known to have committed.
    added: RefCell<Vec<Seq>>,
    /// Watermarks that any stream was seen to serve after the first load, also while this one was suspended. A seq within
    /// a batch is no pin: a key that the batch has twice is published under the later one. Each comes with its settled seq.
    pins: RefCell<Vec<(Seq, Seq)>>,
    most_rows: Cell<usize>,
    pub is_written: Cell<bool>,
    pub reads: Cell<usize>,
    pub violations: RefCell<Vec<Violation>>,
}

impl<'a> Side<'a> {
    pub fn new(pipeline: &'a Pipeline, loaded_at: Seq) -> Self {
        let (added, most_rows, reads, violations) = Default::default();
        Self {
            pipeline,
            added,
            pins: vec![(loaded_at, 0)].into(),
            most_rows,
            is_written: Cell::new(true),
            reads,
            violations,
        }
    }

    /// A request that fails because a server is away records nothing.
    pub async fn run(&self, mut random: Rng) -> Infallible {
        let mut for_reads = random.fork();
        let mut session = async || -> Result<()> {
            let client = self.pipeline.connect().await?;
            while self.is_written.get() {
                self.write(&client, &mut random).await?;
                sleep(Duration::from_millis(random.u64(0..300))).await;
            }
            Ok(())
        };
        let writing = async {
            while session().await.is_err() {
                sleep(Duration::from_millis(100)).await;
            }
            std::future::pending().await
        };
        let reading = async {
            loop {
                then_rest(self.look(&mut for_reads)).await;
            }
        };
        tokio::select! { never = writing => never, never = reading => never }
    }

    pub async fn write(&self, client: &Client, random: &mut Rng) -> Result<()> {
        let (id, value) = (random.i64(-20..0), random.u16(..));
        let change = match random.bool() {
            true => format!("DELETE FROM side WHERE id = {id}"),
            false => format!(
                "INSERT INTO side VALUES ({id}, {value}) ON CONFLICT (id) DO UPDATE SET value = {value}"
            ),
        };
        // The same for the stream that is sorted by `value`, with many more moves than other writes.
        let moves = format!(
            "{}; UPDATE moved SET value = value + {value} WHERE id % 8 = {}",
            change.replace("side", "moved"),
            value % 8
        );
        // By itself: a writer that has drawn a seq and then waits for a lock holds every stream.
        client.batch_execute(&moves).await?;
        client.batch_execute(&format!("{change}; INSERT INTO side (value) VALUES ({value})")).await?;
        let seq = client.query_typed(&format!("SELECT {}", self.pipeline.own_seq()), &[]).await?[0].get(0);
        self.added.borrow_mut().push(seq);
        Ok(())
    }

    async fn number(&self, what: &str, from: &str) -> Result<usize> {
        let sql = format!("SELECT {what} FROM {}.{from}", self.pipeline.name);
        self.pipeline.clickhouse(&sql).await?.trim().parse().context("nothing is served")
    }

    fn require(&self, breach: Breach, rows: usize, due: usize, when: String) {
        self.reads.set(self.reads.get() + 1);
        if rows < due {
            self.violations
                .borrow_mut()
                .push((breach, format!("side has {rows} rows {when}, and not {due}")));
        }
    }

    async fn look(&self, random: &mut Rng) -> Result<()> {
        let due =
            |watermark| FIRST_ROWS + self.added.borrow().iter().filter(|seq| **seq <= watermark).count();
        let served = self.number("settled", "_tidemark_served WHERE stream = 'side'").await? as Seq;
        let rows = self.number("count()", "side WHERE id > 0").await?;
        self.require(Breach::FalseWatermark, rows, due(served), format!("at watermark {served}"));
        self.require(Breach::Regression, rows, self.most_rows.replace(rows), "in a later read".to_owned());
        let latest = format!(
            "SELECT watermark, settled FROM {}._tidemark_served ORDER BY 1 DESC LIMIT 1",
            self.pipeline.name
        );
        let latest = self.pipeline.clickhouse(&latest).await?;
        let (watermark, settled) = latest.trim().split_once('\t').context("nothing is served")?;
        let latest = (watermark.parse()?, settled.parse()?);
        self.pins.borrow_mut().push(latest);
        let (pin, settled) = random
            .choice(self.pins.borrow().iter().rev().take(40).copied().collect::<Vec<_>>())
            .unwrap_or(latest);
        let rows = self.number("count()", &format!("side_at(watermark = {pin}) WHERE id > 0")).await?;
        self.require(Breach::FlippedPin, rows, due(settled), format!("at pin {pin}"));
        Ok(())
    }
}
