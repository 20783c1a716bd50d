//! Reads the copy all through a round: live, at pins old and new, and after `tidemark wait`.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::history::{Claim, Key, PinRead, Read, Seq, WriteId, digest};
use super::writers::Writers;
use super::{Order, transfers};
use crate::pipeline::Pipeline;

/// On a busy machine, readers that did not ease off would take the time that the faults need.
pub async fn then_rest(look: impl Future<Output = Result<()>>) {
    let began = Instant::now();
    _ = look.await;
    sleep((began.elapsed() * 5).clamp(Duration::from_millis(300), Duration::from_secs(1))).await;
}

pub struct Readers<'a> {
    pipeline: &'a Pipeline,
    writers: &'a Writers,
    /// Locked during a read, so that their order here is their order in time.
    pub reads: Mutex<Vec<Read>>,
    pub pins: RefCell<Vec<PinRead>>,
    /// The highest watermark that a read has followed.
    pub served: Cell<Seq>,
    /// The same of the settled seqs.
    pub settled: Cell<Seq>,
    /// Consistent watermarks, and the sum of the balances at each.
    pub sums: RefCell<Vec<(Seq, i64)>>,
    order: Order,
}

impl<'a> Readers<'a> {
    pub fn new(pipeline: &'a Pipeline, writers: &'a Writers, order: Order) -> Self {
        let (reads, pins, served, settled, sums) = Default::default();
        Self { pipeline, writers, reads, pins, served, settled, sums, order }
    }

    /// A request that fails because a server is away records nothing.
    pub async fn run(&self, mut random: Rng) -> Infallible {
        let watching = async {
            loop {
                then_rest(self.look(&mut random)).await;
            }
        };
        let waiting = async {
            loop {
                _ = self.wait("20s").await;
                sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! { never = watching => never, never = waiting => never }
    }

    async fn rows(&self, view: &str) -> Result<Vec<(Key, WriteId)>> {
        let text =
            self.pipeline.clickhouse(&format!("SELECT id, value FROM {}.{view}", self.pipeline.name)).await?;
        let row = |line: &str| {
            let (key, value) = line.split_once('\t').context("a row has two columns")?;
            Ok((key.parse()?, value.parse()?))
        };
        text.lines().map(row).collect()
    }

    async fn read(
        &self,
        reads: &mut Vec<Read>,
        (watermark, settled): (Seq, Seq),
        claim: Claim,
    ) -> Result<()> {
        let rows = self.rows("items").await?;
        reads.push(Read { watermark, settled, claim, rows, last_begun: self.writers.last_begun.get() });
        self.served.set(self.served.get().max(watermark));
        self.settled.set(self.settled.get().max(settled));
        Ok(())
    }

    async fn look(&self, random: &mut Rng) -> Result<()> {
        let mut reads = self.reads.lock().await;
        let served = format!(
            "SELECT watermark, settled, has(reasons, 'hole') FROM {}._tidemark_served WHERE stream = 'items'",
            self.pipeline.name
        );
        let served = self.pipeline.clickhouse(&served).await?;
        let [watermark, settled, has_hole] = served.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("nothing is served")
        };
        self.read(
            &mut reads,
            (watermark.parse()?, settled.parse()?),
            Claim::View { has_hole: has_hole == "1" },
        )
        .await?;
        drop(reads);
        let earlier = random.choice(self.pins.borrow().iter().map(|read| read.pin));
        match (random.u8(..4), earlier) {
            (0, _) => self.read_pin(watermark.parse()?).await,
            (1, Some(pin)) => self.read_pin(pin).await,
            _ if self.order == Order::Snapshot => self.read_sum().await,
            _ => Ok(()),
        }
    }

    async fn read_sum(&self) -> Result<()> {
        let answer = self.pipeline.clickhouse(&transfers::sum_query(&self.pipeline.name)).await?;
        let (watermark, sum) = answer.trim().split_once('\t').context("a sum has two columns")?;
        self.sums.borrow_mut().push((watermark.parse()?, sum.parse()?));
        Ok(())
    }

    pub async fn read_pin(&self, pin: Seq) -> Result<()> {
        let answer = match self.rows(&format!("items_at(watermark = {pin})")).await {
            Ok(rows) => Ok(digest(&rows.into_iter().collect())),
            Err(refusal) if refusal.to_string().contains("this pin") => Err(refusal.to_string()),
            Err(error) => return Err(error),
        };
        self.pins.borrow_mut().push(PinRead { pin, answer });
        Ok(())
    }

    pub async fn wait(&self, timeout: &str) -> Result<()> {
        let claim = Claim::Wait {
            writes: self.writers.acknowledged.borrow().len(),
            acknowledged: self.writers.highest.get(),
        };
        let watermark = self.pipeline.run(&format!("wait items --timeout {timeout}"), &[0]).await?.stdout;
        let watermark = watermark.trim().parse()?;
        let settled = if self.order == Order::Strict { watermark } else { 0 };
        self.read(&mut *self.reads.lock().await, (watermark, settled), claim).await
    }
}
