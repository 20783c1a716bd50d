//! The schema fuzzer: deals tables, settings, writes and migrations against running stages, and judges the verdict.

mod application;
mod bystander;
mod failure;
mod file;
mod grammar;
mod mends;
mod operator;
mod oracle;
mod rights;
mod shrink;
mod step;
mod trial;
mod verdict;

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use fastrand::Rng;
use futures_util::{StreamExt, stream};

use crate::output::{count, heading, indented, line};
use grammar::Dealer;
use rights::Grants;
use step::Step;
use trial::{Played, Rig};

/// Statements against one pipeline. More would pay for its setup better, and take longer to shrink.
const ROUND: usize = 150;

#[derive(Args)]
pub struct Options {
    /// Deals the same statements again [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Deal at least this many
    #[arg(long, default_value_t = 1000)]
    statements: usize,
    /// Play only these rounds of the seed
    #[arg(long, num_args = 1.., value_name = "N", requires = "seed", conflicts_with = "statements")]
    round: Vec<usize>,
    /// The `tidemark` to test [default: a debug build of the checkout]
    #[arg(long, env = "TIDEMARK_BIN", hide_env = true)]
    binary: PathBuf,
    /// The page that lists that binary's PostgreSQL grants
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/security.md"))]
    grants: PathBuf,
    /// Go on with the other rounds after a failure
    #[arg(long)]
    keep_going: bool,
    /// Leave a failing script as it was dealt
    #[arg(long)]
    no_shrink: bool,
    /// Leave out what would put this text in a statement, to look past a known failure
    #[arg(long, value_name = "TEXT")]
    avoid: Vec<String>,
    /// Play these scripts, and deal nothing
    #[arg(long, num_args = 1.., value_name = "FILE", conflicts_with_all = ["seed", "statements"])]
    replay: Vec<PathBuf>,
    /// Pipelines at a time
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u8).range(1..=12))]
    pipelines: u8,
    /// How long a pipeline may take to become whole
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    patience: Duration,
    /// Where a failure leaves its script and the stages' logs
    #[arg(long, default_value = ".dev/ddl")]
    logs: PathBuf,
}

enum Round {
    Dealt { seed: u64, statements: usize },
    Written(Vec<Step>),
}

pub async fn run(options: &Options) -> Result<()> {
    let grants = fs::read_to_string(&options.grants).map_err(Into::into).and_then(|page| Grants::read(&page));
    let grants = grants.with_context(|| format!("cannot read {}", options.grants.display()))?;
    let rig = Rig { binary: options.binary.clone(), grants, patience: options.patience };
    let rounds = if options.replay.is_empty() { dealt_rounds(options) } else { written_rounds(options)? };

    let (began, failures) = (Instant::now(), Cell::new(0));
    // Rounds under way are played out, so that they clean up after themselves.
    let mut outcomes = stream::iter(rounds)
        .take_while(|_| std::future::ready(options.keep_going || failures.get() == 0))
        .map(async |(name, round)| {
            let played = play(&rig, round, &options.avoid).await.with_context(|| name.clone())?;
            indented(format_args!(
                "{:>4} s  {name}: {} statements, {} comparisons{}",
                began.elapsed().as_secs(),
                played.statements,
                played.comparisons,
                played.failure.as_ref().map_or(String::new(), |it| format!(", FAILED: {}", it.fault))
            ));
            if played.failure.is_some() {
                let is_wanted = failures.replace(failures.get() + 1) == 0 || options.keep_going;
                report(options, &rig, &name, &played, is_wanted && !options.no_shrink).await?;
            }
            anyhow::Ok(played)
        })
        .buffer_unordered(options.pipelines.into());
    let (mut statements, mut refused, mut comparisons) = (0, 0, 0);
    while let Some(played) = outcomes.next().await.transpose()? {
        statements += played.statements as u64;
        refused += played.refused.len() as u64;
        comparisons += played.comparisons as u64;
    }
    line(format_args!(
        "{} statements in {} s. PostgreSQL refused {} in both databases, and the copy was equal at {} checks.",
        count(statements),
        began.elapsed().as_secs(),
        count(refused),
        count(comparisons)
    ));
    ensure!(failures.get() == 0, "{} failed: see {}", failures.get(), options.logs.display());
    ensure!(comparisons > 0, "no copy was compared");
    Ok(())
}

fn dealt_rounds(options: &Options) -> Vec<(String, Round)> {
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    line(format_args!("Seed {seed}"));
    let mut seeds = Rng::with_seed(seed);
    let total = options.round.iter().max().map_or(options.statements, |last| last * ROUND);
    let round = |dealt: usize| {
        let (number, statements) = (dealt / ROUND + 1, ROUND.min(total - dealt));
        let round = (format!("seed-{seed}-round-{number}"), Round::Dealt { seed: seeds.u64(..), statements });
        (options.round.is_empty() || options.round.contains(&number)).then_some(round)
    };
    (0..total).step_by(ROUND).filter_map(round).collect()
}

fn written_rounds(options: &Options) -> Result<Vec<(String, Round)>> {
    let round = |path: &PathBuf| {
        let steps = fs::read_to_string(path).map_err(Into::into).and_then(|text| step::parse_script(&text));
        let steps = steps.with_context(|| format!("cannot read {}", path.display()))?;
        Ok((format!("{}-replayed", path.file_stem().unwrap_or_default().display()), Round::Written(steps)))
    };
    options.replay.iter().map(round).collect()
}

async fn play(rig: &Rig, round: Round, avoided: &[String]) -> Result<Played> {
    let (mut dealer, statements) = match round {
        Round::Written(steps) => return rig.replay(&steps).await,
        Round::Dealt { seed, statements } => (Dealer::new(seed), statements),
    };
    rig.play(async |trial| {
        while trial.statements() < statements {
            let steps = dealer.deal_without(avoided).context("--avoid leaves nothing to deal")?;
            for step in steps {
                if !trial.apply(&step).await? {
                    dealer.take_back();
                    break;
                }
            }
        }
        Ok(())
    })
    .await
}

/// Keeps the script at once, and again each time that a shorter one fails in the same way.
async fn report(options: &Options, rig: &Rig, name: &str, played: &Played, shrinks: bool) -> Result<()> {
    let path = options.logs.join(format!("{name}.txt"));
    let keep = |played: &Played| {
        let failure = played.failure.iter().map(ToString::to_string).collect::<String>();
        let comments: String = failure.lines().map(|line| format!("# {line}\n")).collect();
        let text = step::script(&played.steps) + &comments;
        fs::create_dir_all(&options.logs)?;
        fs::write(path.with_extension("log"), format!("{}{}\n", played.logs, played.refused.join("\n")))?;
        fs::write(&path, &text)?;
        anyhow::Ok(if shrinks { text } else { comments })
    };
    let mut shown = keep(played)?;
    if shrinks {
        let fault = |played: &Played| played.failure.as_ref().map(|failure| failure.fault);
        let replay = async |steps: Vec<Step>| {
            let again = rig.replay(&steps).await?;
            if fault(&again) != fault(played) {
                return Ok(None);
            }
            shown = keep(&again)?;
            Ok(Some(without_last_check(again.steps)))
        };
        shrink::shrink(without_last_check(played.steps.clone()), &groups(&played.steps), replay).await?;
    }
    heading(path.display());
    indented(shown);
    Ok(())
}

/// Every script ends with one anyway.
fn without_last_check(mut steps: Vec<Step>) -> Vec<Step> {
    steps.pop_if(|step| *step == Step::Check);
    steps
}

/// All that concerns one table, whose objects bear its stream's name; then the settings, and the checks.
fn groups(steps: &[Step]) -> Vec<impl Fn(&Step) -> bool> {
    let tables = steps.iter().filter_map(|step| match step {
        Step::Stream(stream) => Some(vec![stream.name.as_str()]),
        _ => None,
    });
    let others = [vec!["> SET ", "> ALTER ROLE ", "> ALTER DATABASE ", "reconnect"], vec!["check"]];
    let group = |words: Vec<&str>| {
        let words: Vec<String> = words.into_iter().map(str::to_owned).collect();
        move |step: &Step| words.iter().any(|word| step.to_string().contains(word))
    };
    tables.chain(others).map(group).collect()
}
