//! `init` and `uninstall`.

use std::sync::LazyLock;

use tidemark_connect::Result;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_control::Context;
use tidemark_control::setup::{self, Plan, Report, Request, exposure};
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::readers;
use tidemark_schemas::postgres::settings::begin_printed;

use crate::arguments::{Database, Init, Uninstall};
use crate::output;
use crate::progress::Progress;

/// So few are done before a bar could be read.
const FEW_STREAMS: usize = 10;

static PROGRESS: LazyLock<Progress> = LazyLock::new(Progress::default);

fn print(report: Report) {
    match report {
        Report::Done(what) => output::line(what),
        Report::Progress(what, done, total) if total > FEW_STREAMS => {
            PROGRESS.show_only(what, done as u64, total as u64)
        }
        Report::Progress(..) => {}
        Report::Note(what) => output::note(what),
        Report::Warning(problem) => {
            output::line(format_args!("warning: {}\n  hint: {}", problem.cause, problem.mend))
        }
    }
}

/// Standard output is the SQL's alone.
fn beside_sql(report: Report) {
    match report {
        Report::Warning(problem) => {
            output::note(format_args!("warning: {}\n  hint: {}", problem.cause, problem.mend))
        }
        other => print(other),
    }
}

fn print_transactions(blocks: &[String]) {
    blocks.iter().for_each(|block| output::script(format_args!("\n{}{block}COMMIT;", begin_printed())));
}

pub async fn init(context: &Context, options: &Init) -> Result<()> {
    if options.scheduled
        && let Some(why) = context.why_init_can_wait().await?
    {
        output::line(format_args!("nothing to do: {why}"));
        return Ok(());
    }
    let outcome = apply(context, options).await;
    PROGRESS.keep_only(&[]);
    outcome
}

async fn apply(context: &Context, options: &Init) -> Result<()> {
    let &Init { once, drop_data, drop_archive, take_over, allow_deletes, allow_publication, timeout, .. } =
        options;
    let request = Request {
        rebuild: options.rebuild.clone(),
        once,
        drop_data,
        drop_archive,
        take_over,
        allow_deletes,
        allow_publication,
        timeout,
    };
    let Some(database) = options.print else {
        setup::init(context, &request, print).await?;
        output::line("ready: `tidemark run` starts the pipeline, and one that is running follows by itself");
        return Ok(());
    };
    if database == Database::Readers {
        let has_correlation = context.clickhouse()?.abilities().await?.has_correlation;
        output::line(
            "-- Run this in ClickHouse as an administrator, and again after adding a stream. Then grant the role to each reader.",
        );
        let specs = match context.config.tables.is_empty() {
            true => context.config.streams.clone(),
            false => context.store().await?.expand(&context.config, &[]).await?.specs,
        };
        let statements = readers::statements(&context.config.names(), &specs, has_correlation);
        statements.iter().for_each(|statement| output::script(format_args!("{statement};")));
        return Ok(());
    }
    let store = context.store().await?;
    let plan = Plan::new(context, &store, &request, &[], beside_sql).await?;
    plan.refused.iter().for_each(|error| beside_sql(Report::Warning(error.problem.clone())));
    if database == Database::Clickhouse {
        let dialect = match ClickHouse::if_configured(&store.names)? {
            Some(clickhouse) => clickhouse.abilities().await?.dialect(),
            None => Dialect::NEWEST,
        };
        output::line("-- `tidemark init` and the sink run this in ClickHouse, as far as it is needed.");
        plan.clickhouse_sql(dialect)
            .iter()
            .for_each(|statement| output::script(format_args!("\n{statement};")));
        return Ok(());
    }
    let blocks = plan.postgres_sql().await?;
    if blocks.is_empty() {
        output::line("-- PostgreSQL already has all that the file asks for.");
        return Ok(());
    }
    if let Some((problem, _)) = exposure::publication(&store).await? {
        beside_sql(Report::Warning(problem));
    }
    output::line(
        "-- Run this in PostgreSQL as the tables' owner. Then run `tidemark init`, which needs no right to change them.",
    );
    output::line("-- If a lock times out, print it again and run what is left.");
    print_transactions(&blocks);
    Ok(())
}

pub async fn uninstall(context: &Context, options: &Uninstall) -> Result<()> {
    if !options.print {
        let &Uninstall { drop_data, drop_archive, timeout, .. } = options;
        return setup::uninstall(
            context,
            &Request { drop_data, drop_archive, timeout, ..Request::default() },
            print,
        )
        .await;
    }
    print_transactions(&setup::uninstall_sql(&context.store().await?).await?);
    Ok(())
}
