//! The benchmarks. A figure counts only once both databases have been seen to be equal.

mod backlog;
mod dataset;
mod first_load;
mod latency;
mod meter;
mod reconcile;
mod repair;
mod results;
mod search;

use anyhow::Result;
use clap::{Args, ValueEnum, value_parser};

use crate::output::{count, heading};
use dataset::{Dataset, KeyType};
use results::Results;

#[derive(Args)]
pub struct Options {
    /// Rows in the table, of 300 bytes each
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1000..=1_000_000_000))]
    rows: u64,
    /// Rows for `search`, of 2 kB each and 400 to a user
    #[arg(long, default_value_t = 2_000_000, value_parser = value_parser!(u64).range(10_000..=1_000_000_000))]
    search_rows: u64,
    /// [default: all but `search`]
    workloads: Vec<Workload>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Workload {
    /// Load a table's existing rows
    FirstLoad,
    /// Make a full pass of the reconciler
    Reconcile,
    /// Drain an update of every row, queued in scattered order
    Backlog,
    /// Time live changes from commit to served, alone and during a backfill
    Latency,
    /// Find and mend one fault of each kind under live writes
    Repair,
    /// Make a full pass over a table with a uuid key
    ReconcileUuid,
    /// Time text and vector search, now and at a pin, beside PostgreSQL
    Search,
}

pub async fn run(options: &Options) -> Result<()> {
    let wanted = |workload| options.workloads.is_empty() || options.workloads.contains(&workload);
    let results = &mut Results::default();
    if options.workloads != [Workload::Search] {
        heading(format_args!("Measuring with {} rows of 300 bytes", count(options.rows)));
    }

    // Loading is most of the work of setting up, so these share a table.
    use Workload::*;
    if [FirstLoad, Reconcile, Backlog, Latency, Repair].into_iter().any(wanted) {
        let dataset = &Dataset::create(KeyType::Bigint, options.rows).await?;
        let loaded = first_load::run(dataset).await?;
        if wanted(FirstLoad) {
            results.add("first-load", loaded, None);
        }
        if wanted(Reconcile) {
            results.add("reconcile", reconcile::run(dataset).await?, Some(reconcile::TARGET_RATE));
        }
        if wanted(Backlog) {
            results.add("backlog", backlog::run(dataset).await?, Some(backlog::TARGET_RATE));
        }
        if wanted(Latency) {
            latency::run(dataset, results).await?;
        }
        if wanted(Repair) {
            repair::run(dataset, results).await?;
        }
    }
    if wanted(ReconcileUuid) {
        let dataset = &Dataset::create(KeyType::Uuid, options.rows).await?;
        first_load::run(dataset).await?;
        results.add("reconcile-uuid", reconcile::run(dataset).await?, Some(reconcile::TARGET_RATE));
    }
    // Only when it is named: its rows are stored four times over, which takes some 15 GB.
    if options.workloads.contains(&Search) {
        search::run(options.search_rows, results).await?;
    }
    Ok(())
}
