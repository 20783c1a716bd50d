//! The benchmarks. A figure counts only once both databases have been seen to be equal.

mod analytics;
mod application;
mod backfill;
mod bulk;
mod churn;
mod idle;
mod large;
mod limit;
mod locked;
mod lone;
mod race;
mod reconcile;
mod repair;
mod search;
mod shapes;
mod small_tables;
mod snapshot;
mod steady;
mod tables;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum, value_parser};
use futures_util::future::LocalBoxFuture;

use crate::harness::figures::Figures;
use crate::output::{count, heading, line};
use crate::peers::Connect;
use race::Phase;
use shapes::Shape;

const ROWS: u64 = 1_000_000;
const ROUNDS: u32 = 3;

#[derive(Args)]
pub struct Options {
    /// Rows in the table, of 300 bytes each. The other workloads scale with it
    #[arg(long, default_value_t = ROWS, value_parser = value_parser!(u64).range(1000..=100_000_000))]
    rows: u64,
    /// How often each figure is taken
    #[arg(long, default_value_t = ROUNDS, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// Rows in the largest scope of `search` and `nearest`
    #[arg(long, default_value_t = ROWS, value_parser = value_parser!(u64).range(20_000..=1_000_000_000))]
    search_rows: u64,
    /// Of the vectors of `nearest`
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u32).range(2..=2000))]
    dimensions: u32,
    /// For `relevance`: a folder with documents.jsonl and queries.jsonl
    #[arg(long, value_name = "FOLDER", required_if_eq("workloads", "relevance"))]
    collection: Option<PathBuf>,
    /// Leave out Debezium and the Kafka engine, and the targets that are set by them
    #[arg(long)]
    no_peers: bool,
    /// Where the plots go [default: docs/plots, or .dev/plots with other rows or rounds, or no peers]
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
    /// [default: all but `search`, `nearest` and `relevance`]
    workloads: Vec<Workload>,
}

impl Options {
    fn plots(&self) -> &Path {
        let is_standard = (self.rows, self.rounds, self.no_peers) == (ROWS, ROUNDS, false);
        self.plots.as_deref().unwrap_or(Path::new(if is_standard { "docs/plots" } else { ".dev/plots" }))
    }

    /// Goes through `items` once for each round. Each round starts one further on, so that none is always first.
    fn in_turns<'a, T>(&self, items: &'a [T]) -> impl Iterator<Item = &'a T> + use<'a, T> {
        (0..self.rounds as usize).flat_map(|round| items.iter().cycle().skip(round).take(items.len()))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Workload {
    /// Load a table's existing rows, beside the peers
    FirstLoad,
    /// Drain an update of every row, queued in scattered order, beside the peers and the limit
    Backlog,
    /// Time 2,000 changes a second from commit to served, beside the peers
    Steady,
    /// Time one change to a quiet pipeline until the view shows it
    Lone,
    /// Load ten times the rows, once
    Large,
    /// Drain rows with vectors of 1,024 dimensions
    Vectors,
    /// Drain a backlog of which 5% was rolled back
    Rollbacks,
    /// Drain a backlog of changes to 1,000 keys
    HotKeys,
    /// Drain a backlog that is spread over 50 streams, and the same in one
    Streams,
    /// Take 30 and 300 small tables from `init` to a clean pass, once
    Tables,
    /// Time `status` and a pass over one table of ten rows, and over 100
    SmallTables,
    /// Update a fifth of the rows in one statement, with capture and without
    Bulk,
    /// Run pgbench with capture, with wal_level=logical, and with neither
    Application,
    /// Watch the outbox through twenty times as many changes as rows, once
    Churn,
    /// Watch a pipeline that has nothing to do, once
    Idle,
    /// Make full passes over an integer, a uuid and a collated key
    Reconcile,
    /// Make full passes over a uuid key, with the usual rows and ten times as many
    ReconcileLarge,
    /// Time live changes from commit to served, alone and during a backfill, once
    Latency,
    /// Time 49 streams, as usual and while another table is locked for a minute, once
    Locked,
    /// Time snapshot order: beside an open writer, to a consistent watermark, and on a backlog beside strict order
    Snapshot,
    /// Find and mend one fault of each kind under live writes, once
    Repair,
    /// Time ten analytical queries over ten times the rows: on the view, on a plain MergeTree and on PostgreSQL
    Analytics,
    /// Time ranked text search, now and at a pin, beside PostgreSQL's GIN index
    Search,
    /// Time vector search and measure its recall, beside pgvector's index
    Nearest,
    /// Score the ranking on a judged collection, beside SQLite's FTS5 and PostgreSQL's ts_rank
    Relevance,
}

pub async fn run(options: &Options) -> Result<()> {
    use Workload::*;
    let wanted = |workload| match options.workloads[..] {
        [] => !matches!(workload, Search | Nearest | Relevance),
        _ => options.workloads.contains(&workload),
    };
    let figures = &mut Figures::default();
    if options.rows != ROWS {
        line(format_args!(
            "The targets are meant for {} rows. With few, starting up is most of the time.",
            count(ROWS)
        ));
    }

    let phases = [(FirstLoad, Phase::FirstLoad), (Backlog, Phase::Backlog)];
    let phases: Vec<_> =
        phases.into_iter().filter(|(name, _)| wanted(*name)).map(|(_, phase)| phase).collect();
    let has_peers = !options.no_peers && (!phases.is_empty() || wanted(Steady));
    let connect = if has_peers { Some(Connect::start().await?) } else { None };
    if !phases.is_empty() {
        race::run(options, &phases, connect.as_ref(), figures).await?;
    }
    if wanted(Steady) {
        steady::run(options, connect.as_ref(), figures).await?;
    }
    if let Some(connect) = connect {
        connect.stop().await?;
    }

    let shapes = [
        (Vectors, Shape::Vectors),
        (Rollbacks, Shape::Rollbacks),
        (HotKeys, Shape::HotKeys),
        (Streams, Shape::Streams(1)),
        (Streams, Shape::Streams(shapes::STREAMS)),
    ];
    let shapes: Vec<_> =
        shapes.into_iter().filter(|(name, _)| wanted(*name)).map(|(_, shape)| shape).collect();
    if !shapes.is_empty() {
        shapes::run(options, &shapes, figures).await?;
    }
    for workload in Workload::value_variants().iter().filter(|workload| wanted(**workload)) {
        let measured: LocalBoxFuture<_> = match workload {
            Large => Box::pin(large::run(options.rows, figures)),
            Application => Box::pin(application::run(options, figures)),
            Churn => Box::pin(churn::run(options.rows, figures)),
            Tables => Box::pin(tables::run(figures)),
            Idle => Box::pin(idle::run(figures)),
            Lone => Box::pin(lone::run(figures)),
            SmallTables => Box::pin(small_tables::run(options, figures)),
            Bulk => Box::pin(bulk::run(options, figures)),
            Reconcile => Box::pin(reconcile::by_each_key(options, figures)),
            ReconcileLarge => Box::pin(reconcile::large(options, figures)),
            Latency => Box::pin(backfill::run(options.rows, figures)),
            Locked => Box::pin(locked::run(figures)),
            Snapshot => Box::pin(snapshot::run(options, figures)),
            Repair => Box::pin(repair::run(options.rows, figures)),
            Analytics => Box::pin(analytics::run(options, figures)),
            Search => Box::pin(search::text::run(options.search_rows, figures)),
            Nearest => Box::pin(search::vectors::run(options.search_rows, options.dimensions, figures)),
            Relevance => Box::pin(search::relevance::run(
                options.collection.as_deref().context("give --collection")?,
                figures,
            )),
            FirstLoad | Backlog | Steady | Vectors | Rollbacks | HotKeys | Streams => continue,
        };
        heading(workload.to_possible_value().and_then(|value| value.get_help().cloned()).unwrap_or_default());
        measured.await?;
    }
    Ok(())
}
