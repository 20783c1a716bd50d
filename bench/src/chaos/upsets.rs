//! Inflicts the faults of one stream. Those that suspend it last until the untouched stream has been seen to go on.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::checker::Breach;
use super::faults::Upset;
use super::readers::Readers;
use super::side::Side;
use super::writers::Writers;
use super::{Order, transfers};
use crate::pipeline::Pipeline;

/// Far longer than any burst of other faults.
const HOLD_LIMIT: Duration = Duration::from_secs(150);
/// A command that takes longer is killed half-way, which is a fault too.
const COMMAND_PATIENCE: Duration = Duration::from_secs(10);
const PINNED: &str = "pin_retention = '24h'\n";

/// The file, whose third stream has this number. With it, the fourth changes its layout. `settings` go on from `[producer]`.
pub fn file(pipeline: &Pipeline, late: u32, order: Order, settings: &str) -> String {
    let stream = |name: &str, table| format!("[[stream]]\nname = '{name}'\ntable = '{table}'\n");
    let moved = format!(
        "{}order_by = ['value']\npartition_by = 'value % {}'\n",
        stream("moved", "moved"),
        2 + late / 2 % 2
    );
    let (items, side, late) =
        (stream("items", "items"), stream("side", "side"), stream(&format!("late{late}"), "late"));
    let accounts = transfers::STREAMS.map(|table| stream(table, table) + PINNED).concat();
    let jobs = stream("jobs", "jobs");
    let order = format!("[producer]\norder = '{order:?}'\n").to_lowercase();
    format!(
        "name = '{}'\n{items}{PINNED}{side}{PINNED}{late}{moved}{accounts}{jobs}{order}{settings}",
        pipeline.name
    )
}

pub struct Upsets<'a> {
    pub pipeline: &'a Pipeline,
    pub side: &'a Side<'a>,
    pub writers: &'a Writers,
    pub readers: &'a Readers<'a>,
    pub order: Order,
    /// They end the file.
    pub settings: &'a str,
    pub late: Cell<u32>,
    /// For the table's lock, the pause, the constraint and `init`.
    pub turns: [Mutex<()>; 4],
}

/// For taking a fault back, whichever server is away just now.
async fn persistently<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < HOLD_LIMIT => sleep(Duration::from_millis(300)).await,
            outcome => return outcome,
        }
    }
}

impl Upsets<'_> {
    /// Returns once a write to the untouched stream that committed after the call is served, and `lasts` has passed.
    async fn outlast(&self, upset: Upset, lasts: Duration) {
        sleep(lasts).await;
        let (began, before) = (Instant::now(), self.writers.highest.get());
        while self.readers.settled.get() <= before {
            if began.elapsed() > HOLD_LIMIT {
                let what =
                    format!("nothing above seq {before} was served for {HOLD_LIMIT:?}, during {upset:?}");
                return self.side.violations.borrow_mut().push((Breach::Held, what));
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    async fn command(&self, arguments: &str) -> bool {
        matches!(timeout(COMMAND_PATIENCE, self.pipeline.run(arguments, &[0])).await, Ok(Ok(_)))
    }

    /// Says whether it took effect.
    pub async fn inflict(&self, upset: Upset, lasts: Duration, random: &mut Rng) -> Result<bool> {
        let (pipeline, name) = (self.pipeline, &self.pipeline.name);
        let turn = match upset {
            Upset::Lock | Upset::Retype => 0,
            Upset::Pause => 1,
            Upset::Refusal => 2,
            Upset::Rebuild | Upset::FirstLoad => 3,
        };
        let _turn = self.turns[turn].lock().await;
        match upset {
            Upset::Lock => {
                let Ok(client) = pipeline.connect().await else { return Ok(false) };
                // The change is queued, and the table is locked before a batch can read it.
                let lock = "BEGIN; LOCK side; UPDATE side SET value = value + 1 WHERE id = 1; COMMIT AND CHAIN; LOCK side";
                if client.batch_execute(lock).await.is_err() {
                    return Ok(false);
                }
                self.outlast(upset, lasts).await;
                Ok(client.batch_execute("COMMIT").await.is_ok())
            }
            Upset::Pause => {
                let is_paused = self.command("pause side").await;
                self.outlast(upset, lasts).await;
                persistently(async || pipeline.run("resume side", &[0]).await).await.map(|_| is_paused)
            }
            Upset::Refusal => {
                let newest = format!(
                    "SELECT name FROM system.tables WHERE database = '{name}' AND name LIKE 'side__rows%' \
                     ORDER BY length(name) DESC, name DESC LIMIT 1"
                );
                let Ok(table) = pipeline.clickhouse(&newest).await else { return Ok(false) };
                let alter = format!("ALTER TABLE {name}.{}", table.trim());
                let added =
                    pipeline.clickhouse(&format!("{alter} ADD CONSTRAINT never CHECK _seq = 0")).await;
                self.outlast(upset, lasts).await;
                let exists = format!("EXISTS {name}.{}", table.trim());
                let drop = async || match pipeline.clickhouse(&exists).await?.trim() {
                    "1" => pipeline.clickhouse(&format!("{alter} DROP CONSTRAINT IF EXISTS never")).await,
                    _ => Ok(String::new()),
                };
                persistently(drop).await.map(|_| added.is_ok())
            }
            Upset::Retype => {
                // A retype that is undone before the producer has seen it is a rewrite, which only the reconciler follows.
                let retype = &format!(
                    "DO $$ DECLARE is_float boolean := (SELECT pg_typeof(value) = 'float8'::regtype FROM side LIMIT 1); BEGIN \
                     ASSERT is_float = (SELECT binding::text LIKE '%\"float8\"%' FROM tidemark_{name}.streams WHERE name = 'side'); \
                     IF is_float THEN ALTER TABLE side ALTER value TYPE bigint; ELSE ALTER TABLE side ALTER value TYPE float8; END IF; END $$"
                );
                let Ok(client) = pipeline.connect().await else { return Ok(false) };
                Ok(client.batch_execute(retype).await.is_ok()
                    && self.side.write(&client, random).await.is_ok())
            }
            Upset::Rebuild => Ok(self.command("init --rebuild side").await),
            Upset::FirstLoad => {
                self.late.set(self.late.get() + 1);
                pipeline.write_file(&file(pipeline, self.late.get(), self.order, self.settings))?;
                Ok(self.command("init").await)
            }
        }
    }

    /// With the faults and the writes over, requires that the other streams become equal to their tables.
    pub async fn settle(&self) -> Result<()> {
        let pipeline = self.pipeline;
        persistently(async || pipeline.run("init", &[0]).await).await?;
        pipeline.run("wait --timeout 3m", &[0]).await?;
        for (table, stream) in [
            ("side", "side"),
            ("moved", "moved"),
            ("debits", "debits"),
            ("credits", "credits"),
            ("jobs", "jobs"),
            ("late", &format!("late{}", self.late.get())),
        ] {
            let rows = format!(
                "SELECT coalesce(string_agg(id || E'\\t' || value || E'\\n', '' ORDER BY id), '') FROM {table}"
            );
            let source: String = pipeline.connect().await?.query_one(&rows, &[]).await?.get(0);
            let copy = format!("SELECT id, value FROM {}.{stream} ORDER BY id", pipeline.name);
            if source != pipeline.clickhouse(&copy).await? {
                self.side
                    .violations
                    .borrow_mut()
                    .push((Breach::Loss, format!("{stream} is not equal to its table")));
            }
        }
        Ok(())
    }
}
