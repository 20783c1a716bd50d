//! PostgreSQL's own benchmark, as the application.

use anyhow::Result;

use crate::output::{count, during, indented};
use crate::pipeline::Pipeline;
use crate::process::Process;

pub const ACCOUNTS_PER_SCALE: u64 = 100_000;
pub const KEYED_TABLES: [(&str, &str); 3] =
    [("pgbench_accounts", "aid"), ("pgbench_tellers", "tid"), ("pgbench_branches", "bid")];
/// With a column by which it can be cut into slices.
pub const KEYLESS_TABLE: (&str, &str) = ("pgbench_history", "aid");

fn start(pipeline: &Pipeline, arguments: &str) -> Result<Process> {
    indented(format_args!("$ pgbench {arguments}"));
    pipeline.pgbench(arguments)
}

pub async fn initialise(pipeline: &Pipeline, scale: u64) -> Result<()> {
    during("filling", start(pipeline, &format!("-i -s {scale}"))?.finish()).await?.with_code(&[0])?;
    indented(format_args!("{} accounts, tellers and branches", count(keyed_rows(pipeline).await?)));
    Ok(())
}

pub fn start_load(pipeline: &Pipeline, seconds: u64) -> Result<Process> {
    // Without -n it truncates its history, which only a reconciler can follow.
    start(pipeline, &format!("-n -c 4 -T {seconds}"))
}

async fn rows(pipeline: &Pipeline, table: &str) -> Result<u64> {
    let row = pipeline.postgres.query_one(&format!("SELECT count(*) FROM {table}"), &[]).await?;
    Ok(row.get::<_, i64>(0).try_into()?)
}

pub async fn keyed_rows(pipeline: &Pipeline) -> Result<u64> {
    let mut total = 0;
    for (table, _) in KEYED_TABLES {
        total += rows(pipeline, table).await?;
    }
    Ok(total)
}

/// Each transaction adds a row of history, and changes one row of each of the other tables.
pub async fn changes(pipeline: &Pipeline) -> Result<u64> {
    Ok(rows(pipeline, KEYLESS_TABLE.0).await? * (KEYED_TABLES.len() as u64 + 1))
}
