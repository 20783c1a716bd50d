//! The demo, the benchmarks, the chaos run and the schema fuzzer.
//! They drive the `tidemark` binary as a user would, and link none of its code.

mod chaos;
mod compare;
mod ddl;
mod demo;
mod faults;
mod harness;
mod output;
mod peers;
mod pipeline;
mod process;
mod usage;
mod workloads;

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

/// Run this through `./dev`, which builds the product and starts fresh servers.
#[derive(Parser)]
#[command(bin_name = "./dev")]
enum Command {
    /// Replicate pgbench's tables through crashes, compare every row, then damage the copy and mend it
    Demo(demo::Options),
    /// Measure the pipeline with its default settings, beside Debezium and ClickHouse's Kafka engine
    Bench(workloads::Options),
    /// Injure the stages and their servers, and check the promises
    Chaos(chaos::Options),
    /// Deal random tables, settings, writes and migrations, and check the verdict against the copy
    Ddl(ddl::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Command::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// A signal drops the work, and with it every process that the work started.
async fn run(command: Command) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let work = async {
        match command {
            Command::Demo(options) => demo::run(&options).await,
            Command::Bench(options) => workloads::run(&options).await,
            Command::Chaos(options) => chaos::run(&options).await,
            Command::Ddl(options) => ddl::run(&options).await,
        }
    };
    tokio::select! {
        biased;
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
        _ = hangup.recv() => bail!("the terminal was closed"),
        outcome = work => outcome,
    }
}
