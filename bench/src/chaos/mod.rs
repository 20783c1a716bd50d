//! Injures the real binary and its servers while writers and readers keep a history, and then judges it.

mod checker;
mod faults;
mod history;
mod jobs;
mod nemesis;
mod proxy;
mod readers;
mod report;
mod round;
mod servers;
mod side;
mod stages;
mod topics;
mod transfers;
mod upsets;
mod writers;

use std::fmt::Display;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use fastrand::Rng;
use tempfile::TempDir;

use crate::output::{count, during, indented, line};
use report::Report;
use round::Round;
use servers::Servers;

/// A round's history is held in memory, and its table grows.
const ROUND: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
enum Order {
    #[default]
    Strict,
    Snapshot,
}

#[derive(Args)]
pub struct Options {
    /// The producers' order
    #[arg(long, value_enum, default_value_t)]
    order: Order,
    /// Deals the same faults and writes again; their timing is the machine's [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Go on for at least this long
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(0..=100_000))]
    minutes: u64,
    /// And until at least this many faults have taken effect
    #[arg(long, default_value_t = 20)]
    faults: usize,
    /// Kafka brokers, which is also the replication factor
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=5))]
    brokers: u8,
    /// Where a failed run leaves its logs, in a folder named after its seed
    #[arg(long, default_value = ".dev/chaos")]
    logs: PathBuf,
}

/// A log that cannot be kept is no reason to end the run.
fn append(logs: &Path, name: &str, text: &[u8]) {
    let file = File::options().create(true).append(true).open(logs.join(format!("{name}.log")));
    _ = file.and_then(|mut file| file.write_all(text));
}

fn note(logs: &Path, what: impl Display) {
    let now = humantime::format_rfc3339_millis(SystemTime::now());
    append(logs, "faults", format!("{now} {what}\n").as_bytes());
}

pub async fn run(options: &Options) -> Result<()> {
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    let logs = options.logs.join(format!("seed-{seed}"));
    _ = fs::remove_dir_all(&logs);
    fs::create_dir_all(&logs).with_context(|| format!("cannot make {}", logs.display()))?;
    line(format_args!(
        "Seed {seed}: two producers in {:?} order, two sinks, {} Kafka broker(s)",
        options.order, options.brokers
    ));

    let folder = TempDir::new()?;
    let mut servers =
        during("starting the servers", Servers::start(folder.path(), options.brokers.into())).await?;
    let mut report = Report::default();
    let outcome = rounds(options, &mut servers, &logs, &mut Rng::with_seed(seed), &mut report).await;
    servers.nodes().for_each(|node| node.server.keep_log(&logs));
    report.print();

    let kept = format!("seed {seed} failed, and its logs are in {}", logs.display());
    outcome.with_context(|| kept.clone())?;
    ensure!(report.violations.is_empty(), "a promise was broken: {kept}");
    Ok(fs::remove_dir_all(&logs)?)
}

async fn rounds(
    options: &Options,
    servers: &mut Servers,
    logs: &Path,
    random: &mut Rng,
    report: &mut Report,
) -> Result<()> {
    let began = Instant::now();
    let wants_more = |report: &Report| {
        began.elapsed().as_secs() < options.minutes * 60 || report.faults() < options.faults
    };
    for number in 1.. {
        let pipeline = round::create_pipeline(servers, &format!("chaos{number}"), options.order).await?;
        let (round, ends) =
            (Round { order: options.order, servers, logs, random, report }, Instant::now() + ROUND);
        let work = round.run(&pipeline, |report| Instant::now() < ends && wants_more(report));
        during(format!("round {number}"), work).await?;
        let (faults, writes) = (count(report.faults() as u64), count(report.writes as u64));
        indented(format_args!("{:>5} s  {faults} faults, {writes} writes", began.elapsed().as_secs()));
        if !report.violations.is_empty() || !wants_more(report) {
            break;
        }
        pipeline.run("uninstall --drop-data", &[0]).await?;
    }
    Ok(())
}
