//! What many tables cost, from a file of three lines to a verified copy.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::compare::Comparison;
use crate::harness::figures::{Bound, Figures, MEMORY, Table};
use crate::output::during;
use crate::pipeline::Pipeline;

const SECONDS: Table = Table { title: "Seconds for many tables", shows_spread: false };
const COUNTS: [usize; 2] = [30, 300];
const ROWS: usize = 1000;
const ALL: &str = "All";
const PROCESSES: [&str; 4] = ["init", "Producer", "Sink", "Reconciler"];

/// Every tenth has no key, and every third of the others a `uuid`.
fn definition(number: usize) -> String {
    let key = match number {
        _ if number.is_multiple_of(10) => "",
        _ if number.is_multiple_of(3) => "uid uuid PRIMARY KEY DEFAULT gen_random_uuid(),",
        _ => "PRIMARY KEY (id),",
    };
    format!(
        "CREATE TABLE t{number} (id bigint NOT NULL, {key} owner_id bigint, title varchar(200), body text, state text NOT NULL,
            amount numeric(12, 2), position int, created_at timestamptz NOT NULL DEFAULT now(), updated_at timestamptz);
         INSERT INTO t{number} (id, owner_id, title, body, state, amount, position)
         SELECT n, n % 50, 'title ' || n, md5(n::text), 'open', n / 7.0, n FROM generate_series(1, {ROWS}) n"
    )
}

async fn measure(count: usize, row: &str, figures: &mut Figures) -> Result<()> {
    let pipeline = Pipeline::create(&format!("tables{count}")).await?;
    for number in 0..count {
        pipeline.postgres.batch_execute(&definition(number)).await?;
    }
    pipeline.configure_pattern("public.*")?;
    let (began, mut last) = (Instant::now(), Instant::now());
    let mut lap = |step| (step, std::mem::replace(&mut last, Instant::now()).elapsed());

    let init = during("init", pipeline.run("init", &[0])).await?.usage;
    let mut laps = vec![lap("init")];
    let stages = pipeline.start_stages()?;
    during("loading", pipeline.wait(&stages)).await?;
    laps.push(lap("Load"));
    let pass = during("comparing", pipeline.run("reconcile --once", &[0])).await?.usage;
    laps.extend([lap("Pass"), (ALL, began.elapsed())]);
    let status = pipeline.run("status --check", &[0]).await?.stdout;
    laps.push(lap("status"));
    ensure!(status.lines().count() < 24, "`status` does not fit a screen:\n{status}");
    let usages = [vec![("init", init)], stages.usages()?, vec![("Reconciler", pass)]].concat();
    stages.stop().await?;

    for table in (0..count).map(|number| format!("t{number}")) {
        Comparison::of(&pipeline, &table, "id").await?.require_equal(&table)?;
    }
    laps.into_iter().for_each(|(step, took)| figures.record(SECONDS, row, step, took.as_secs_f64()));
    usages
        .into_iter()
        .for_each(|(process, usage)| figures.record(MEMORY, row, process, usage.peak_bytes as f64 / 1e6));
    pipeline.run("uninstall --drop-data", &[0]).await?;
    pipeline.discard().await
}

pub async fn run(figures: &mut Figures) -> Result<()> {
    let [few, many] = COUNTS.map(|count| format!("{count} tables"));
    for (count, row) in COUNTS.into_iter().zip([&few, &many]) {
        measure(count, row, figures).await?;
    }
    let growth = |table, column| figures.median(table, &many, column) / figures.median(table, &few, column);
    let highest = |of: &dyn Fn(&'static str) -> f64| PROCESSES.into_iter().map(of).fold(0.0, f64::max);
    let (time, memory) = (growth(SECONDS, ALL), highest(&|process| growth(MEMORY, process)));
    let peak = highest(&|process| figures.median(MEMORY, &many, process));
    let linear = (COUNTS[1] / COUNTS[0]) as f64;
    figures.target(
        "Ten times the tables: times as long from `init` to verified",
        time,
        Bound::AtMost(linear),
    );
    figures.target(
        "Ten times the tables: times the memory, in the worst stage",
        memory,
        Bound::AtMost(linear),
    );
    figures.target(format_args!("{many}: MB in the largest stage"), peak, Bound::AtMost(200.0));
    Ok(())
}
