//! The application: transactions that commit late, roll back, use savepoints and two-phase commits.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_postgres::Client;

use super::history::{Key, Seq, Write, WriteId};
use super::{jobs, transfers};
use crate::pipeline::Pipeline;

pub const TABLES: &str = "CREATE TABLE items (id bigint PRIMARY KEY, value bigint NOT NULL); \
     CREATE TABLE journal (id bigint NOT NULL, seq bigint NOT NULL, key bigint NOT NULL, deletes boolean NOT NULL)";

const WRITERS: u64 = 4;
const HOT_KEYS: Key = 40;

#[derive(Default)]
pub struct Writers {
    pub last_begun: Cell<WriteId>,
    /// The highest seq among `acknowledged`.
    pub highest: Cell<Seq>,
    pub acknowledged: RefCell<Vec<WriteId>>,
    pub stopping: Cell<bool>,
    stopped: Cell<bool>,
}

impl Writers {
    /// Writes until [`Self::stop`], and then stays pending.
    pub async fn run(&self, pipeline: &Pipeline, seed: u64) -> Infallible {
        self.stopping.set(false);
        self.stopped.set(false);
        join_all((0..WRITERS).map(|number| self.work(pipeline, number, Rng::with_seed(seed ^ number)))).await;
        self.stopped.set(true);
        std::future::pending().await
    }

    /// Returns once no transaction is open or prepared.
    pub async fn stop(&self) {
        self.stopping.set(true);
        while !self.stopped.get() {
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn work(&self, pipeline: &Pipeline, number: u64, mut random: Rng) {
        let name = format!("{}-{number}", pipeline.name);
        let mut session = async || -> Result<()> {
            let client = pipeline.connect().await?;
            // A crash may have left this writer's transaction prepared.
            if client.query_opt("SELECT FROM pg_prepared_xacts WHERE gid = $1", &[&name]).await?.is_some() {
                client.batch_execute(&format!("COMMIT PREPARED '{name}'")).await?;
            }
            while !self.stopping.get() {
                let has_job = number == 0 && random.u8(..40) == 0;
                self.transact(&client, &pipeline.own_seq(), &name, has_job, &mut random).await?;
                sleep(Duration::from_millis(random.u64(0..120))).await;
            }
            Ok(())
        };
        while session().await.is_err() {
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn transact(
        &self,
        client: &Client,
        own_seq: &str,
        name: &str,
        has_job: bool,
        random: &mut Rng,
    ) -> Result<()> {
        let is_durable = random.u8(..10) > 0;
        let commit = if is_durable { "on" } else { "off" };
        client.batch_execute(&format!("BEGIN; SET LOCAL synchronous_commit = {commit}")).await?;
        if has_job {
            client.batch_execute(&jobs::statements(random)).await?;
        }
        // A cold key is written once or twice, so no later write can cover for its loss.
        let cold = HOT_KEYS + self.last_begun.get();
        let key = |_| match random.u8(..4) {
            0 => (random.i64(HOT_KEYS..=cold), true),
            1 => (cold + random.i64(0..4), false),
            _ => (random.i64(0..HOT_KEYS), random.u8(..3) == 0),
        };
        let mut keys: Vec<_> = (0..3).map(key).collect();
        keys.truncate(random.usize(1..=3));
        // In one order, so that writers do not deadlock.
        keys.sort();
        let mut written = Vec::new();
        for (key, deletes) in keys {
            let is_undone = random.u8(..20) == 0;
            if is_undone {
                client.batch_execute("SAVEPOINT attempt").await?;
            }
            let write = self.write(client, own_seq, key, deletes).await?;
            if is_undone {
                client.batch_execute("ROLLBACK TO attempt").await?;
            } else {
                written.extend(write);
            }
        }
        let [debit, credit] = transfers::halves(random);
        client.batch_execute(&debit).await?;
        // Other writers draw later seqs meanwhile, and commit first.
        if random.u8(..8) == 0 {
            sleep(Duration::from_millis(random.u64(0..400))).await;
        }
        client.batch_execute(&credit).await?;
        let verb = if random.u8(..10) == 0 { "ROLLBACK" } else { "COMMIT" };
        if random.u8(..12) == 0 {
            client.batch_execute(&format!("PREPARE TRANSACTION '{name}'")).await?;
            sleep(Duration::from_millis(random.u64(0..300))).await;
            client.batch_execute(&format!("{verb} PREPARED '{name}'")).await?;
        } else {
            client.batch_execute(verb).await?;
        }
        for (id, seq) in written.into_iter().filter(|_| verb == "COMMIT" && is_durable) {
            self.acknowledged.borrow_mut().push(id);
            self.highest.set(self.highest.get().max(seq));
        }
        Ok(())
    }

    /// `None` if there was no row to delete.
    async fn write(
        &self,
        client: &Client,
        own_seq: &str,
        key: Key,
        deletes: bool,
    ) -> Result<Option<(WriteId, Seq)>> {
        let id = self.last_begun.get() + 1;
        self.last_begun.set(id);
        let statement = match deletes {
            true => format!("DELETE FROM items WHERE id = {key}"),
            false => {
                format!("INSERT INTO items VALUES ({key}, {id}) ON CONFLICT (id) DO UPDATE SET value = {id}")
            }
        };
        if client.execute_typed(&statement, &[]).await? == 0 {
            return Ok(None);
        }
        let record = format!("INSERT INTO journal VALUES ({id}, {own_seq}, {key}, {deletes}) RETURNING seq");
        Ok(client.query_typed(&record, &[]).await?.first().map(|row| (id, row.get(0))))
    }
}

pub async fn journal(pipeline: &Pipeline) -> Result<Vec<Write>> {
    let rows = pipeline
        .connect()
        .await?
        .query("SELECT id, seq, key, deletes FROM journal ORDER BY seq", &[])
        .await?;
    let write = |row: &tokio_postgres::Row| Write {
        id: row.get(0),
        seq: row.get(1),
        key: row.get(2),
        deletes: row.get(3),
    };
    Ok(rows.iter().map(write).collect())
}
