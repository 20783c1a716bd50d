//! `init` and `uninstall`.

use tidemark_connect::Result;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_control::Context;
use tidemark_control::setup::{self, Plan, Report, Request, exposure};
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::readers;
use tidemark_schemas::postgres::settings::begin_printed;

use crate::arguments::{Database, Init, Uninstall};
use crate::output;

fn print(report: Report) {
    match report {
        Report::Done(what) => output::line(what),
        Report::Note(what) => output::note(what),
        Report::Warning(problem) => {
            output::line(format_args!("warning: {}\n  mend: {}", problem.cause, problem.mend))
        }
    }
}

fn print_transactions(blocks: &[String]) {
    blocks.iter().for_each(|block| output::script(format_args!("\n{}{block}COMMIT;", begin_printed())));
}

pub async fn init(context: &Context, options: &Init) -> Result<()> {
    let &Init { once, drop_data, take_over, allow_deletes, allow_publication, timeout, .. } = options;
    let request = Request {
        rebuild: options.rebuild.clone(),
        once,
        drop_data,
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
        let statements =
            readers::statements(&context.config.names(), &context.config.streams, has_correlation);
        statements.iter().for_each(|statement| output::script(format_args!("{statement};")));
        return Ok(());
    }
    let store = context.store().await?;
    let plan = Plan::new(context, &store, &request, &[], print).await?;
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
        output::note(format_args!("warning: {}\n  mend: {}", problem.cause, problem.mend));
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
        return setup::uninstall(context, options.drop_data, options.timeout, print).await;
    }
    print_transactions(&setup::uninstall_sql(&context.store().await?).await?);
    Ok(())
}
