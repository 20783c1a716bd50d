//! One round, on a pipeline of its own: handovers, bursts of faults, the verdict, and last a promotion.

use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures_util::future::try_join_all;
use nix::sys::signal::Signal;
use tokio::time::sleep;

use super::checker::{self, Breach};
use super::faults::{Deck, Fault, Role};
use super::history::{Claim, History, Manifest};
use super::nemesis::Nemesis;
use super::readers::Readers;
use super::report::Report;
use super::servers::{Server, Servers};
use super::side::{self, Side};
use super::stages::{Stage, Stages};
use super::topics::Topics;
use super::upsets::{self, Upsets};
use super::writers::{self, Writers};
use super::{Order, jobs, transfers};
use crate::pipeline::Pipeline;

/// A pipeline that serves nothing new for this long after a burst counts as needing a manual restart.
const RECOVERY_LIMIT: Duration = Duration::from_secs(180);
/// So that more pauses outlast them, more flushes meet a fault, and a backfill has many chunks.
const IMPATIENT: &str = "lease = '2s'\nbatch_rows = 128\n[sink]\nflush_interval = '200ms'\n\
     [kafka.properties]\n'session.timeout.ms' = '2000'\n";

pub struct Round<'a> {
    pub order: Order,
    pub servers: &'a mut Servers,
    pub logs: &'a Path,
    pub random: &'a mut Rng,
    pub report: &'a mut Report,
}

/// Everything that runs beside the faults.
struct Scene<'a> {
    stages: &'a Stages,
    writers: &'a Writers,
    readers: &'a Readers<'a>,
    nemesis: Nemesis<'a>,
}

/// The leader was sent a signal at this time, in this epoch.
struct Handover {
    signal: Signal,
    epoch: i64,
    at: i64,
}

pub async fn create_pipeline(servers: &Servers, name: &str, order: Order) -> Result<Rc<Pipeline>> {
    let postgres = |port, database| format!("postgres://postgres@127.0.0.1:{port}/{database}");
    let clickhouse = |port| format!("http://127.0.0.1:{port}");
    let direct = (postgres(servers.application.port, "postgres"), clickhouse(servers.clickhouse.server.port));
    let mut pipeline = Pipeline::on(name, &direct.0, direct.1).await?;
    pipeline.environment = vec![
        ("TIDEMARK_POSTGRES_URL", postgres(servers.postgres.proxy.port, name)),
        ("TIDEMARK_KAFKA_BROKERS", servers.kafka_address()),
        ("TIDEMARK_CLICKHOUSE_URL", clickhouse(servers.clickhouse.proxy.port)),
    ];
    pipeline.postgres.batch_execute(writers::TABLES).await?;
    pipeline.postgres.batch_execute(side::TABLES).await?;
    pipeline.postgres.batch_execute(transfers::TABLES).await?;
    pipeline.postgres.batch_execute(jobs::TABLE).await?;
    pipeline.write_file(&upsets::file(&pipeline, 0, order, ""))?;
    pipeline.run("init", &[0]).await?;
    Ok(Rc::new(pipeline))
}

impl Round<'_> {
    /// `goes_on` is asked before each burst.
    pub async fn run(mut self, pipeline: &Rc<Pipeline>, goes_on: impl Fn(&Report) -> bool) -> Result<()> {
        let topics = Topics { brokers: self.servers.kafka_address(), pipeline: pipeline.name.clone() };
        let (stages, writers) = (&Stages::start(pipeline, self.logs)?, &Writers::default());
        let readers = &Readers::new(pipeline, writers, self.order);
        let side =
            &Side::new(pipeline, pipeline.run("wait --timeout 3m", &[0]).await?.stdout.trim().parse()?);
        let (late, turns) = Default::default();
        let upsets =
            &Upsets { pipeline, side, writers, readers, order: self.order, settings: IMPATIENT, late, turns };

        let nemesis = Nemesis::new(pipeline, self.servers, stages, &topics, upsets, self.logs);
        let scene = Scene { stages, writers, readers, nemesis };
        let (mut deck, mut handovers) = (Deck::new(self.random.fork()), Vec::new());
        let injure = async {
            // These two are timed, so they come alone and with the default settings.
            for signal in [Signal::SIGKILL, Signal::SIGTERM] {
                handovers.push(scene.hand_over(signal, self.report).await?);
            }
            pipeline.write_file(&upsets::file(pipeline, 0, self.order, IMPATIENT))?;
            while goes_on(self.report) {
                scene.burst(&mut deck, self.report).await?;
            }
            side.is_written.set(false);
            writers.stop().await;
            upsets.settle().await?;
            readers.wait("3m").await
        };
        let survived = tokio::select! {
            survived = injure => survived,
            never = writers.run(pipeline, self.random.u64(..)) => match never {},
            never = readers.run(self.random.fork()) => match never {},
            never = side.run(self.random.fork()) => match never {},
        };
        let has_backfills = scene.nemesis.has_backfilled.get();
        drop(scene);
        self.report.side_reads += side.reads.get();
        self.report.violations.extend(side.violations.take());
        if let Err(error) = survived {
            self.report.violations.push((Breach::ManualRestart, format!("{error:#}")));
            return Ok(());
        }

        let has_late_rows = self.order == Order::Snapshot;
        let history = gather(pipeline, writers, readers, topics.clone()).await?;
        let history = History { has_backfills, has_late_rows, ..history };
        self.judge(&history, &handovers)?;
        if has_late_rows {
            let read = move || {
                transfers::STREAMS.iter().map(|stream| topics.events(stream)).collect::<Result<Vec<_>>>()
            };
            let in_kafka = transfers::sums(&history.manifests, &tokio::task::spawn_blocking(read).await??);
            let in_clickhouse = readers.sums.take();
            ensure!(!in_kafka.is_empty() && !in_clickhouse.is_empty(), "no consistent watermark was seen");
            self.report.violations.extend(
                transfers::check(&in_kafka, "Kafka").chain(transfers::check(&in_clickhouse, "ClickHouse")),
            );
            self.report.sums[0] += in_kafka.len();
            self.report.sums[1] += in_clickhouse.len();
        }
        if self.report.violations.is_empty() {
            self.promote(pipeline, stages, writers).await?;
        } else {
            super::append(self.logs, "history", format!("{history:#?}").as_bytes());
        }
        Ok(())
    }

    fn judge(&mut self, history: &History, handovers: &[Handover]) -> Result<()> {
        let waits = history.reads.iter().filter(|read| matches!(read.claim, Claim::Wait { .. })).count();
        self.report.writes += history.journal.len();
        self.report.events += history.events.len();
        self.report.reads += history.reads.len();
        self.report.waits += waits;
        self.report.pins += history.pins.len();
        self.report.violations.extend(checker::check(history));
        for Handover { signal, epoch, at } in handovers {
            // A term opens with an empty batch, which does not count.
            let publishes =
                |[before, after]: &&[Manifest; 2]| after.epoch > *epoch && after.watermark > before.watermark;
            let first = history.manifests.array_windows().find(publishes).context("no standby published")?;
            self.report
                .handovers
                .push((*signal, Duration::from_millis((first[1].sent_at - at).max(0) as u64)));
        }
        Ok(())
    }

    /// Promotes a standby that lacks writes which have been served. That is what the reconciler is for, so it
    /// runs now, and the copy must end equal to the new primary.
    async fn promote(self, pipeline: &Rc<Pipeline>, stages: &Stages, writers: &Writers) -> Result<()> {
        let _reconciler = Stage::new("reconcile", 1, pipeline, self.logs)?;
        let folder =
            self.servers.postgres.server.folder.with_file_name(format!("postgres-{}", pipeline.name));
        let standby = Server::new("postgres", folder)?;
        let failover = async {
            standby.control("standby", Some(&self.servers.postgres.server)).await?;
            standby.control("kill", None).await?;
            let known = writers.highest.get();
            while writers.highest.get() < known + 20 {
                sleep(Duration::from_millis(50)).await;
            }
            pipeline.run("wait --timeout 3m", &[0]).await?;
            super::note(self.logs, Fault::Promotion);
            self.servers.postgres.server.control("kill", None).await?;
            standby.control("start", None).await?;
            standby.control("promote", None).await?;

            self.servers.postgres.proxy.point_at(standby.port);
            self.servers.application.point_at(standby.port);
            std::mem::replace(&mut self.servers.postgres.server, standby).keep_log(self.logs);
            let began = Instant::now();
            pipeline.run("wait --timeout 3m", &[0]).await?;
            let took = began.elapsed();
            writers.stop().await;
            pipeline.run("wait --timeout 3m", &[0]).await?;
            stages.check_running().map(|()| took)
        };
        let took = tokio::select! {
            took = failover => took.context("after the promotion")?,
            never = writers.run(pipeline, self.random.u64(..)) => match never {},
        };
        self.report.record(Fault::Promotion, took);

        let rows =
            "SELECT coalesce(string_agg(id || E'\\t' || value || E'\\n', '' ORDER BY id), '') FROM items";
        let source: String = pipeline.connect().await?.query_one(rows, &[]).await?.get(0);
        let copy = pipeline
            .clickhouse(&format!("SELECT id, value FROM {}.items ORDER BY id", pipeline.name))
            .await?;
        if source != copy {
            let first = source.lines().zip(copy.lines()).find(|(source, copy)| source != copy);
            let cause =
                format!("after the promotion the copy is not equal to the new primary, first in {first:?}");
            self.report.violations.push((Breach::Loss, cause));
        }
        Ok(())
    }
}

async fn gather(
    pipeline: &Pipeline,
    writers: &Writers,
    readers: &Readers<'_>,
    topics: Topics,
) -> Result<History> {
    // A last look at pins from all over the round, with everything merged.
    pipeline.clickhouse(&format!("OPTIMIZE TABLE {}.items__history FINAL", pipeline.name)).await?;
    let pins: Vec<_> = readers.pins.borrow().iter().map(|read| read.pin).collect();
    for pin in pins.iter().step_by(pins.len() / 20 + 1).chain([&readers.served.get()]) {
        readers.read_pin(*pin).await?;
    }
    let read = move || anyhow::Ok((topics.events("items")?, topics.manifests()?));
    let (events, manifests) = tokio::task::spawn_blocking(read).await??;
    Ok(History {
        journal: writers::journal(pipeline).await?,
        acknowledged: writers.acknowledged.take(),
        events,
        manifests,
        reads: std::mem::take(&mut *readers.reads.lock().await),
        pins: readers.pins.take(),
        ..History::default()
    })
}

impl Scene<'_> {
    /// Returns once a write that committed after the call has been seen served.
    async fn recover(&self) -> Result<Duration> {
        let (began, before) = (Instant::now(), self.writers.highest.get());
        while self.readers.settled.get() <= before {
            self.stages.check_running()?;
            ensure!(
                began.elapsed() < RECOVERY_LIMIT,
                "nothing above seq {before} was served for {RECOVERY_LIMIT:?}"
            );
            sleep(Duration::from_millis(50)).await;
        }
        Ok(began.elapsed())
    }

    async fn burst(&self, deck: &mut Deck, report: &mut Report) -> Result<()> {
        let blows = deck.burst();
        let faults: Vec<_> = blows.iter().map(|blow| blow.fault).collect();
        let landed = try_join_all(blows.into_iter().map(|blow| self.nemesis.inflict(blow))).await?;
        let took = self.recover().await.with_context(|| format!("after {faults:?}"))?;
        faults
            .into_iter()
            .zip(landed)
            .filter(|(_, landed)| *landed)
            .for_each(|(fault, _)| report.record(fault, took));
        Ok(())
    }

    /// The old leader stays away until the standby's work has been served.
    async fn hand_over(&self, signal: Signal, report: &mut Report) -> Result<Handover> {
        self.recover().await?;
        let epoch = self.nemesis.find_leader().await?;
        let mut leader = self.nemesis.stage(Role::Leader, &mut Rng::new()).await;
        let (began, at) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?.as_millis().try_into()?);
        leader.end(signal).await?;
        while self.nemesis.find_leader().await? == epoch && began.elapsed() < RECOVERY_LIMIT {
            sleep(Duration::from_millis(200)).await;
        }
        self.recover().await?;
        let fault = if signal == Signal::SIGKILL { Fault::KillStage } else { Fault::EndStage };
        report.record(fault(Role::Leader), began.elapsed());
        leader.start()?;
        Ok(Handover { signal, epoch, at })
    }
}
