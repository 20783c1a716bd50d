//! A first load and then a backlog, by Tidemark and by its peers in turns, each on a table of its own.

use anyhow::Result;

use super::{Options, limit};
use crate::harness::dataset::{Dataset, KeyType};
use crate::harness::figures::Bound::{AtLeast, AtMost};
use crate::harness::figures::{CPU, Figures, RATE, THROUGHPUT};
use crate::harness::meter::{Measurement, Meter};
use crate::harness::plots::Plot;
use crate::output::{count, during, heading};
use crate::peers::{Connect, Connector, KafkaEngine};
use crate::process::beside;

const WHOLE: &str = "Tidemark, end to end";
const CHAIN: &str = "the peers chained";
const PRODUCER: &str = "Tidemark's producer";
const DEBEZIUM: &str = "Debezium";
const SINK: &str = "Tidemark's sink";
const ENGINE: &str = "the Kafka engine";

/// Longer than the sink's, which gives the engine larger blocks. It waits this long for its last one.
const ENGINE_FLUSH_MS: u32 = 1000;
const ENGINE_CONSUMERS: u32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    FirstLoad,
    Backlog,
}

impl Phase {
    fn row(self, contender: &str) -> String {
        format!("{}: {contender}", if self == Self::FirstLoad { "First load" } else { "Backlog" })
    }
}

/// `apart` runs the two halves one after the other, each with the machine to itself.
#[derive(Clone, Copy)]
enum Trial<'a> {
    Tidemark { apart: bool },
    Peers { apart: bool, connect: &'a Connect },
}

type Timed = Vec<(&'static str, Measurement)>;

impl Trial<'_> {
    async fn run(self, rows: u64, phases: &[Phase], mut figures: Option<&mut Figures>) -> Result<()> {
        let dataset = Dataset::filled(KeyType::Bigint, rows).await?;
        let peers = match self {
            Self::Tidemark { .. } => dataset.capture("").await.map(|()| None)?,
            Self::Peers { connect, .. } => {
                let connector = Connector::create(connect, &dataset).await?;
                let engine =
                    KafkaEngine::create(&dataset, &connector.topic, ENGINE_CONSUMERS, ENGINE_FLUSH_MS)
                        .await?;
                Some(Peers { dataset: &dataset, connect, connector, engine })
            }
        };
        let (Self::Tidemark { apart } | Self::Peers { apart, .. }) = self;
        let backlog = phases.contains(&Phase::Backlog).then_some(Phase::Backlog);
        for phase in [Phase::FirstLoad].into_iter().chain(backlog) {
            if phase == Phase::Backlog {
                dataset.scatter_updates().await?;
            }
            dataset.settle().await?;
            let timed = match &peers {
                Some(peers) => during(phase.row("the peers"), peers.time(apart)).await?,
                None => during(phase.row("Tidemark"), time_tidemark(&dataset, apart)).await?,
            };
            dataset.require_equal().await?;
            let Some(figures) = figures.as_deref_mut().filter(|_| phases.contains(&phase)) else { continue };
            timed.iter().for_each(|(name, measured)| figures.record_work(&phase.row(name), rows, measured));
            if phase == Phase::Backlog && peers.is_none() && apart {
                limit::measure(&dataset, figures).await?;
            }
        }
        if let Some(peers) = peers {
            peers.connector.delete().await?;
        }
        dataset.discard().await
    }
}

/// Times a command from its start until `done`. Its CPU time goes under the name `process`.
async fn time_command(
    dataset: &Dataset,
    command: &str,
    process: &'static str,
    done: impl Future<Output = Result<()>>,
) -> Result<Measurement> {
    let meter = Meter::start(&Vec::new())?;
    let stage = dataset.pipeline.start(command)?;
    beside(&[&stage], done).await?;
    let measured = meter.stop(&vec![(process, stage.usage()?)])?;
    stage.stop().await.map(|()| measured)
}

async fn time_tidemark(dataset: &Dataset, apart: bool) -> Result<Timed> {
    if !apart {
        // The peers check nothing, and the reconciler would begin a full pass before the clock stops.
        return Ok(vec![(
            WHOLE,
            time_command(dataset, "run --no-reconcile", "Both", dataset.until_served()).await?,
        )]);
    }
    let producer = time_command(dataset, "produce", "Producer", dataset.until_published()).await?;
    dataset.settle().await?;
    Ok(vec![
        (PRODUCER, producer),
        (SINK, time_command(dataset, "sink", "Sink", dataset.until_stored()).await?),
    ])
}

struct Peers<'a> {
    dataset: &'a Dataset,
    connect: &'a Connect,
    connector: Connector<'a>,
    engine: KafkaEngine<'a>,
}

impl Peers<'_> {
    async fn time(&self, apart: bool) -> Result<Timed> {
        let Self { dataset, connect, connector, engine } = self;
        dataset.topics.until_group_is_empty().await?;
        let meter = Meter::start(&connect.usages())?;
        let timed = if apart {
            connector.publish(dataset.rows).await?;
            let debezium = meter.stop(&connect.usages())?;
            connector.stop().await?;
            dataset.settle().await?;
            let meter = Meter::start(&Vec::new())?;
            engine.start().await?;
            dataset.topics.until_consumed(0).await?;
            vec![(DEBEZIUM, debezium), (ENGINE, meter.stop(&Vec::new())?)]
        } else {
            tokio::try_join!(engine.start(), connector.publish(dataset.rows))?;
            dataset.topics.until_consumed(0).await?;
            let chain = meter.stop(&connect.usages())?;
            connector.stop().await?;
            vec![(CHAIN, chain)]
        };
        engine.stop().await?;
        Ok(timed)
    }
}

pub async fn run(
    options: &Options,
    phases: &[Phase],
    connect: Option<&Connect>,
    figures: &mut Figures,
) -> Result<()> {
    let pair =
        |apart| [Some(Trial::Tidemark { apart }), connect.map(|connect| Trial::Peers { apart, connect })];
    heading("Warming the servers");
    for trial in pair(false).into_iter().flatten() {
        trial.run(options.rows / 2, &[Phase::Backlog], None).await?;
    }
    heading(format_args!("Racing over {} rows of 300 bytes", count(options.rows)));
    let trials: Vec<_> = [pair(false), pair(true)].into_iter().flatten().flatten().collect();
    for trial in options.in_turns(&trials) {
        trial.run(options.rows, phases, Some(figures)).await?;
    }

    let mut rows = Vec::new();
    for phase in phases {
        judge(*phase, connect.is_some(), figures);
        rows.extend([WHOLE, CHAIN, PRODUCER, DEBEZIUM, SINK, ENGINE].map(|contender| phase.row(contender)));
    }
    rows.push(limit::ROW.to_owned());
    rows.retain(|row| figures.spread(THROUGHPUT, row, RATE).is_some());
    let processes = ["Producer", "Sink", "Both", "Connect", "PostgreSQL", "Kafka", "ClickHouse", "Other"];
    [
        Plot { file: "throughput", title: "Rows a second", table: THROUGHPUT, rows: &rows, columns: &[RATE] },
        Plot { file: "cpu", title: CPU.title, table: CPU, rows: &rows, columns: &processes },
    ]
    .iter()
    .try_for_each(|plot| plot.draw(figures, options.plots()))
}

fn judge(phase: Phase, has_peers: bool, figures: &mut Figures) {
    if has_peers {
        let ratio = figures.rate(&phase.row(WHOLE)) / figures.rate(&phase.row(CHAIN));
        let times = if phase == Phase::Backlog { 3.5 } else { 3.0 };
        figures.target(format_args!("{}, times {CHAIN}", phase.row(WHOLE)), ratio, AtLeast(times));
    }
    let largest = figures.largest_stage(&[phase.row(PRODUCER), phase.row(SINK)]);
    figures.target(phase.row("MB in the largest stage"), largest, AtMost(100.0));
}
