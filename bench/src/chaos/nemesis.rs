//! Inflicts a fault, and then takes its cause away. What follows is the product's to mend.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use nix::sys::signal::Signal;
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{sleep, timeout};

use super::faults::{Blow, Fault, Role, Service};
use super::proxy::Link;
use super::servers::{Node, Servers};
use super::stages::{Stage, Stages};
use super::topics::Topics;
use super::upsets::Upsets;
use crate::pipeline::Pipeline;

/// How long a fault waits for a write whose reply it can lose, or for a command of its own.
const PATIENCE: Duration = Duration::from_secs(4);
/// Kafka's numbers for `Produce`, `OffsetCommit`, `InitProducerId` and `EndTxn`.
const KAFKA_WRITES: [u8; 4] = [0, 8, 22, 26];

pub struct Nemesis<'a> {
    pipeline: &'a Pipeline,
    servers: &'a Servers,
    stages: &'a Stages,
    topics: &'a Topics,
    upsets: &'a Upsets<'a>,
    logs: &'a Path,
    /// For each node, a lock for its processes and one for its proxy.
    locks: Vec<[Mutex<()>; 2]>,
    leader: RefCell<String>,
    /// One was asked for, whether or not the command said that it was taken.
    pub has_backfilled: Cell<bool>,
}

fn has(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

/// Picks one kind of write, by how its request looks on the wire.
fn some_write(service: Service, random: &mut Rng) -> fn(&[u8]) -> bool {
    fn is_call<const PLACE: usize>(bytes: &[u8]) -> bool {
        bytes.get(4..6) == Some(&[0, KAFKA_WRITES[PLACE]]) && has(bytes, b"tidemark")
    }
    let kinds: &[fn(&[u8]) -> bool] = match service {
        Service::PostgreSQL => &[|bytes| has(bytes, b"SET intent_epoch"), |bytes| has(bytes, b"UPDATE ")],
        Service::Kafka => &[is_call::<0>, is_call::<1>, |bytes| is_call::<2>(bytes) || is_call::<3>(bytes)],
        Service::ClickHouse => &[
            |bytes| has(bytes, b"INSERT") && has(bytes, b"items__rows"),
            |bytes| has(bytes, b"INSERT") && has(bytes, b"_ledger"),
        ],
    };
    kinds[random.usize(..kinds.len())]
}

impl<'a> Nemesis<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        servers: &'a Servers,
        stages: &'a Stages,
        topics: &'a Topics,
        upsets: &'a Upsets<'a>,
        logs: &'a Path,
    ) -> Self {
        let locks = servers.nodes().map(|_| Default::default()).collect();
        Self {
            pipeline,
            servers,
            stages,
            topics,
            upsets,
            logs,
            locks,
            leader: RefCell::default(),
            has_backfilled: Cell::new(false),
        }
    }

    /// Notes who has the lease, and returns its epoch.
    pub async fn find_leader(&self) -> Result<i64> {
        let sql = format!("SELECT coalesce(leader, ''), epoch FROM tidemark_{}.pipeline", self.pipeline.name);
        let row = self.pipeline.connect().await?.query_one(&sql, &[]).await?;
        self.leader.replace(row.get(0));
        Ok(row.get(1))
    }

    pub async fn stage(&self, role: Role, random: &mut Rng) -> MutexGuard<'a, Stage> {
        if role == Role::Sink {
            return self.stages.sinks[random.usize(..2)].lock().await;
        }
        // While PostgreSQL is away, the last leader that was seen will do.
        _ = timeout(Duration::from_millis(200), self.find_leader()).await;
        let leader = self.leader.borrow().clone();
        self.stages.producer(&leader, role == Role::Leader).await
    }

    async fn node(&self, service: Service, lock: usize, random: &mut Rng) -> (&Node, MutexGuard<'_, ()>) {
        let place = match service {
            Service::PostgreSQL => 0,
            Service::ClickHouse => 1,
            Service::Kafka => random.usize(2..self.locks.len()),
        };
        (self.servers.nodes().nth(place).expect("each lock has a node"), self.locks[place][lock].lock().await)
    }

    /// Says whether the fault took effect: another may have kept it from doing so.
    pub async fn inflict(&self, Blow { fault, after, lasts, mut random }: Blow) -> Result<bool> {
        sleep(after).await;
        super::note(self.logs, format_args!("{fault}, for {lasts:?}"));
        let (random, name) = (&mut random, &self.pipeline.name);
        match fault {
            Fault::KillStage(role) | Fault::EndStage(role) => {
                let mut stage = self.stage(role, random).await;
                stage
                    .end(if fault == Fault::EndStage(role) { Signal::SIGTERM } else { Signal::SIGKILL })
                    .await?;
                sleep(lasts).await;
                stage.start()?;
            }
            Fault::PauseStage(role) => {
                let stage = self.stage(role, random).await;
                stage.process()?.signal(Signal::SIGSTOP)?;
                sleep(lasts).await;
                stage.process()?.signal(Signal::SIGCONT)?;
            }
            Fault::KillServer(service) => {
                let (Node { server, .. }, _lock) = self.node(service, 0, random).await;
                server.control("kill", None).await?;
                server.keep_log(self.logs);
                server.control("start", None).await?;
            }
            Fault::PauseServer(service) => {
                let (Node { server, .. }, _lock) = self.node(service, 0, random).await;
                server.signal(Signal::SIGSTOP)?;
                sleep(lasts).await;
                server.signal(Signal::SIGCONT)?;
            }
            Fault::Cut(service) | Fault::Delay(service) => {
                let (Node { proxy, .. }, _lock) = self.node(service, 1, random).await;
                let delay = Link::Delayed(Duration::from_millis(random.u64(20..700)));
                proxy.set(if fault == Fault::Cut(service) { Link::Cut } else { delay });
                sleep(lasts).await;
                proxy.set(Link::Sound);
            }
            Fault::LoseReply(service) => {
                let (Node { proxy, .. }, _lock) = self.node(service, 1, random).await;
                proxy.set(Link::LosesReplyTo(some_write(service, random)));
                let lost = timeout(PATIENCE, proxy.lost_reply()).await;
                proxy.set(Link::Sound);
                return Ok(lost.is_ok());
            }
            Fault::ResetOffsets => {
                let mut first = self.stages.sinks[0].lock().await;
                let mut second = self.stages.sinks[1].lock().await;
                tokio::try_join!(first.end(Signal::SIGKILL), second.end(Signal::SIGKILL))?;
                let (topics, mut random) = (self.topics.clone(), random.fork());
                tokio::task::spawn_blocking(move || topics.rewind(&mut random)).await??;
                first.start().and(second.start())?;
            }
            Fault::Backfill => {
                self.has_backfilled.set(true);
                return Ok(self.command("backfill").await);
            }
            Fault::Replay => return Ok(self.command("replay --from earliest").await),
            Fault::Reclaim => return Ok(self.command("reclaim").await),
            Fault::Merge => {
                let table = ["items__rows", "items__history", "_tidemark_ledger"][random.usize(..3)];
                return Ok(self
                    .pipeline
                    .clickhouse(&format!("OPTIMIZE TABLE {name}.{table} FINAL"))
                    .await
                    .is_ok());
            }
            Fault::Side(upset) => return self.upsets.inflict(upset, lasts, random).await,
            Fault::Promotion => unreachable!("it ends a round, and is not dealt"),
        }
        Ok(true)
    }

    /// One that takes too long is killed half-way, which is a fault too.
    async fn command(&self, arguments: &str) -> bool {
        matches!(timeout(PATIENCE, self.pipeline.run(arguments, &[0])).await, Ok(Ok(_)))
    }
}
