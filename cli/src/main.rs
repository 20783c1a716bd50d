//! The `tidemark` command.

mod allocator;
mod archive;
mod arguments;
mod backfill;
mod check;
mod discover;
mod http;
mod output;
mod parked;
mod pause;
mod progress;
mod reclaim;
mod reconcile;
mod replay;
mod search;
mod setup;
mod signals;
mod stages;
mod status;
mod wait;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tidemark_connect::Result;
use tidemark_control::Context;

use crate::arguments::{Arguments, Command};
use crate::stages::Stage;

fn main() -> ExitCode {
    allocator::tune();
    let arguments = Arguments::parse();
    output::start_logging(arguments.log_format, arguments.command.is_service());
    let _failpoints = fail::has_failpoints().then(fail_scenario);
    // With one thread, rows pass from a connection to their reader without waking another. Kafka's clients, and
    // the sink's decoding, have threads of their own.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.expect("the operating system gives us threads");
    let code = runtime.block_on(dispatch(arguments)).unwrap_or_else(|error| {
        output::error(&error);
        ExitCode::from(2)
    });
    // A call into Kafka that is still waiting for its timeout must not hold up the exit.
    runtime.shutdown_background();
    code
}

#[cfg(feature = "failpoints")]
fn fail_scenario() -> fail::FailScenario<'static> {
    fail::FailScenario::setup()
}

#[cfg(not(feature = "failpoints"))]
fn fail_scenario() {}

async fn dispatch(arguments: Arguments) -> Result<ExitCode> {
    if let Command::Completions { shell } = arguments.command {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Arguments::command(), "tidemark", &mut script);
        output::line(String::from_utf8_lossy(&script));
        return Ok(ExitCode::SUCCESS);
    }
    if let Command::Discover { patterns } = arguments.command {
        return Box::pin(discover::run(patterns)).await.map(|()| ExitCode::SUCCESS);
    }
    let context = &Context::load(&arguments.config)?;
    let done = |()| ExitCode::SUCCESS;
    match arguments.command {
        Command::Init(options) => Box::pin(setup::init(context, &options)).await.map(done),
        Command::Check => Box::pin(check::run(context)).await,
        Command::Uninstall(options) => Box::pin(setup::uninstall(context, &options)).await.map(done),
        Command::Run { no_reconcile } => {
            stages::run(context, &stages::configured(context, !no_reconcile)?).await
        }
        Command::Serve => stages::run(context, &[Stage::Search]).await,
        Command::Search(options) => search::run(context, &options).await.map(done),
        Command::Produce => stages::run(context, &[Stage::Producer]).await,
        Command::Sink => stages::run(context, &[Stage::Sink]).await,
        Command::Reconcile(options) if options.once => reconcile::once(context, &options).await,
        Command::Reconcile(_) => stages::run(context, &[Stage::Reconciler]).await,
        Command::Wait { streams, consistent, timeout } => {
            Box::pin(wait::run(context, &streams, consistent, timeout)).await
        }
        Command::Status(options) => Box::pin(status::run(context, &options)).await,
        Command::Backfill(options) => Box::pin(backfill::run(context, &options)).await.map(done),
        Command::Pause { stream } => Box::pin(pause::pause(context, &stream)).await.map(done),
        Command::Resume { stream } => Box::pin(pause::resume(context, &stream)).await.map(done),
        Command::Replay(options) => replay::run(context, options).await,
        Command::Reclaim(options) => Box::pin(reclaim::run(context, &options)).await.map(done),
        Command::Parked(command) => parked::run(context, command).await,
        Command::Archive(command) => Box::pin(archive::run(context, command)).await.map(done),
        Command::Completions { .. } | Command::Discover { .. } => {
            unreachable!("these need no configuration, and were handled above")
        }
    }
}
