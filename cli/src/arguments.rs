//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use tidemark_rules::Seq;
use tidemark_schemas::patterns::Pattern;
use tidemark_search::Object;
use tidemark_sink::replay;

/// Keeps a ClickHouse copy of PostgreSQL tables through Kafka, and proves it whole.
///
/// Connections come from TIDEMARK_POSTGRES_URL, TIDEMARK_KAFKA_BROKERS and TIDEMARK_CLICKHOUSE_URL.
#[derive(Debug, Parser)]
#[command(name = "tidemark", version)]
pub struct Arguments {
    /// The configuration file
    #[arg(
        long,
        short,
        global = true,
        env = "TIDEMARK_CONFIG",
        default_value = "tidemark.toml",
        value_name = "FILE"
    )]
    pub config: PathBuf,
    /// [default: JSON for a stage that has no terminal, else text]
    #[arg(long, global = true, env = "TIDEMARK_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Print a configuration file for the database, with the decisions that are left; it changes nothing
    Discover {
        /// Such as public.* [default: every table]
        #[arg(value_name = "PATTERN", value_parser = |text: &str| Pattern::try_from(text.to_owned()))]
        patterns: Vec<Pattern>,
    },
    /// Create the outbox, triggers, topics and tables, or bring them in line with the file
    Init(Init),
    /// Test connections, rights and assumptions, and say how to fix each failure
    Check,
    /// Run the producer, the sink, the reconciler and any search server in one process
    Run {
        /// Leave the reconciler out
        #[arg(long)]
        no_reconcile: bool,
    },
    /// Run the producer: from the outbox to Kafka
    Produce,
    /// Run a sink: from Kafka to ClickHouse
    Sink,
    /// Compare the copy with PostgreSQL, as a service or once
    Reconcile(Reconcile),
    /// Run the search server, which needs TIDEMARK_SEARCH_TOKEN
    Serve,
    /// Search a stream within a scope; with --key get rows, and with no query list them
    Search(Box<Search>),
    /// Return once all that has been committed is served, and print that watermark
    Wait {
        /// [default: every stream]
        #[arg(value_name = "STREAM")]
        streams: Vec<String>,
        /// Print a watermark at which the copy equals one snapshot of PostgreSQL; needs `order = "snapshot"`
        #[arg(long)]
        consistent: bool,
        /// How long to wait
        #[arg(long, default_value = "30s", value_parser = duration)]
        timeout: Duration,
    },
    /// Show watermarks, lag, and whatever holds the pipeline up or is missing from the copy
    Status(Status),
    /// Have the producer publish rows again
    Backfill(Backfill),
    /// Stop publishing a stream's changes, and keep them for `resume`
    Pause { stream: String },
    /// Publish what a paused stream has missed, and go on
    Resume { stream: String },
    /// Store what Kafka holds again, beside any running sinks
    Replay(Replay),
    /// Remove deleted, overwritten and expired values, and old history, from ClickHouse now
    Reclaim(Reclaim),
    /// List, retry or drop the records that were set aside
    #[command(subcommand)]
    Parked(Parked),
    /// List or erase the rows that the copy keeps of dropped partitions
    #[command(subcommand)]
    Archive(Archive),
    /// Remove the triggers and the pipeline's tables from PostgreSQL
    Uninstall(Uninstall),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn is_service(&self) -> bool {
        matches!(
            self,
            Self::Run { .. }
                | Self::Produce
                | Self::Sink
                | Self::Serve
                | Self::Reconcile(Reconcile { once: false, .. })
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Database {
    Postgres,
    Clickhouse,
    /// A ClickHouse role for analysts, with its grants and settings
    Readers,
}

#[derive(Debug, Args)]
pub struct Status {
    /// Print one JSON object; with --watch, one a line
    #[arg(long)]
    pub json: bool,
    /// Show every stream and every problem, even where they do not fit a screen
    #[arg(long, conflicts_with = "watch")]
    pub all: bool,
    /// Exit with 1 unless the pipeline is clean
    #[arg(long, conflicts_with = "watch")]
    pub check: bool,
    /// Keep it current until Ctrl-C; in a pipe, print a line for each reading
    #[arg(long)]
    pub watch: bool,
    /// The pause between the readings of --watch
    #[arg(long, default_value = "2s", value_parser = duration, requires = "watch")]
    pub interval: Duration,
}

#[derive(Debug, Args)]
pub struct Init {
    /// Change nothing, and print the SQL for a DBA to run
    #[arg(long, value_name = "DATABASE", num_args = 0..=1, default_missing_value = "postgres")]
    pub print: Option<Database>,
    /// Load this stream into a new ClickHouse table, which takes the old one's place once it is verified
    #[arg(long, value_name = "STREAM")]
    pub rebuild: Vec<String>,
    /// Rebuild a stream only the first time that --rebuild names it, until a run with --once leaves it out
    #[arg(long, env = "TIDEMARK_INIT_ONCE")]
    pub once: bool,
    /// Also drop the topics and tables of streams that are no longer in the file
    #[arg(long)]
    pub drop_data: bool,
    /// Let --drop-data destroy archived rows, which exist nowhere else
    #[arg(long, requires = "drop_data")]
    pub drop_archive: bool,
    /// For a run on a schedule: do nothing unless the file is the one that is installed, and the tables have changed
    #[arg(long, conflicts_with_all = ["print", "rebuild", "drop_data", "take_over"])]
    pub scheduled: bool,
    /// Use topics and tables that were set up from another database, and replace its copy
    #[arg(long)]
    pub take_over: bool,
    /// Apply a changed `where`, `soft_delete` or `expiry` even if it removes more rows than `max_delete_share`
    #[arg(long)]
    pub allow_deletes: bool,
    /// Set up although a FOR ALL TABLES publication will send Tidemark's tables to its subscribers
    #[arg(long)]
    pub allow_publication: bool,
    /// How long to keep trying for each table's lock
    #[arg(long, default_value = "2m", value_parser = duration)]
    pub timeout: Duration,
}

#[derive(Debug, Args)]
pub struct Uninstall {
    /// Change nothing, and print the SQL for a DBA to run
    #[arg(long)]
    pub print: bool,
    /// Also drop the topics and the ClickHouse tables
    #[arg(long)]
    pub drop_data: bool,
    /// Let --drop-data destroy archived rows, which exist nowhere else
    #[arg(long, requires = "drop_data")]
    pub drop_archive: bool,
    /// How long to keep trying for each table's lock
    #[arg(long, default_value = "2m", value_parser = duration)]
    pub timeout: Duration,
}

#[derive(Debug, Args)]
pub struct Reconcile {
    /// Make one pass and exit with 0 if equal, 1 if differences were found, and 2 if it could not tell
    #[arg(long)]
    pub once: bool,
    /// [default: every stream]
    #[arg(requires = "once")]
    pub stream: Option<String>,
    /// Queue what differs, and confirm it once it is served
    #[arg(long, requires = "once")]
    pub repair: bool,
    /// Release the brake on deleting a large share of a table
    #[arg(long, requires = "repair")]
    pub allow_deletes: bool,
    /// Compare a sample of keys instead of every row
    #[arg(long, requires = "once")]
    pub summary: bool,
    /// Carry on from where an interrupted pass stopped
    #[arg(long, requires = "once", conflicts_with = "summary")]
    pub resume: bool,
    /// Print one JSON object
    #[arg(long, requires = "once")]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Backfill {
    /// [default: every stream]
    pub stream: Option<String>,
    /// Only the rows that meet this SQL condition
    #[arg(long = "where", value_name = "CONDITION")]
    pub predicate: Option<String>,
    /// Show the loads that are pending, running or have failed
    #[arg(long, conflicts_with = "predicate")]
    pub list: bool,
    /// Print one JSON array
    #[arg(long, requires = "list")]
    pub json: bool,
    /// Give up the backfill that --list shows under this ID
    #[arg(long, value_name = "ID", conflicts_with_all = ["stream", "predicate", "list"])]
    pub cancel: Option<i64>,
}

#[derive(Debug, Args)]
pub struct Replay {
    /// [default: every stream]
    pub stream: Option<String>,
    /// `earliest`, a seq, or a time such as 2026-03-01T12:00:00Z
    #[arg(long, value_parser = replay_start, value_name = "earliest|SEQ|TIME")]
    pub from: replay::From,
    /// Change nothing, and show what would be read
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Debug, Args)]
pub struct Reclaim {
    /// [default: every stream]
    pub stream: Option<String>,
    /// Change nothing, and show what would be removed
    #[arg(long)]
    pub dry_run: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Subcommand)]
pub enum Parked {
    /// Show the records that are waiting
    List {
        /// [default: every stream]
        stream: Option<String>,
        /// Print one JSON array
        #[arg(long)]
        json: bool,
    },
    /// Queue their keys again, once the cause is gone
    Retry {
        /// Records as `parked list` names them, or whole streams [default: all]
        #[arg(value_name = "ID")]
        ids: Vec<String>,
        /// Every waiting record
        #[arg(long, conflicts_with = "ids")]
        all: bool,
        /// How long to wait for the outcome
        #[arg(long, default_value = "30s", value_parser = duration)]
        timeout: Duration,
    },
    /// Accept that the copy lacks them
    Drop {
        /// Records as `parked list` names them, or whole streams
        #[arg(value_name = "ID", required_unless_present = "all")]
        ids: Vec<String>,
        /// Every waiting record
        #[arg(long, conflicts_with = "ids")]
        all: bool,
    },
}

#[derive(Debug, Subcommand)]
pub enum Archive {
    /// Show the archived ranges, and how many rows each has
    List {
        /// [default: every stream]
        stream: Option<String>,
        /// Print one JSON array
        #[arg(long)]
        json: bool,
    },
    /// Delete archived rows for good
    Erase {
        stream: String,
        /// The rows that meet this ClickHouse condition, on the columns of STREAM__exact
        #[arg(long = "where", value_name = "CONDITION")]
        condition: String,
        /// Change nothing, and count them
        #[arg(long)]
        dry_run: bool,
    },
    /// Accept that an archive lacks the changes that `status` reports
    Accept { stream: String },
}

#[derive(Debug, Args)]
pub struct Search {
    pub stream: String,
    /// Whose rows: one for each scope column that has no default
    #[arg(long, value_name = "COLUMN=VALUE", value_parser = assignment, num_args = 1..)]
    pub scope: Vec<(String, String)>,
    /// Words, and phrases in double quotes. Where the stream matches words, also -excluded and prefix*
    #[arg(long, value_name = "QUERY", allow_hyphen_values = true)]
    pub text: Option<String>,
    /// Rank the rows that have any of the words, and not only those that have all
    #[arg(long, requires = "text")]
    pub any: bool,
    /// Numbers with commas between them, in brackets or not
    #[arg(long, value_name = "NUMBERS", allow_hyphen_values = true)]
    pub vector: Option<String>,
    /// The embedding space of the vector, which must be the stream's
    #[arg(long, requires = "vector")]
    pub space: Option<String>,
    /// Compare every vector of the scope, even if the stream has a vector index
    #[arg(long, requires = "vector")]
    pub exact: bool,
    /// Only rows with this value; repeat a column to allow several
    #[arg(long, value_name = "COLUMN=VALUE", value_parser = assignment)]
    pub filter: Vec<(String, String)>,
    /// Only rows within this bound, by <, <=, > or >=, as in 'total>=10'; repeat it for the other end
    #[arg(long, value_name = "COLUMN>=VALUE", value_parser = bound)]
    pub range: Vec<(String, &'static str, String)>,
    /// List the highest values of this column first, or without one, the rows that changed last
    #[arg(long, value_name = "COLUMN", conflicts_with_all = ["text", "vector", "key"])]
    pub newest_first: Option<Option<String>>,
    /// Get the row with this key, a JSON object as a hit has it
    #[arg(long, value_name = "JSON", value_parser = object, conflicts_with_all = ["text", "vector", "cursor"])]
    pub key: Vec<Object>,
    /// Continue a listing
    #[arg(long, conflicts_with_all = ["text", "vector"])]
    pub cursor: Option<String>,
    /// Hits for the text and for the vector, or rows for a page, up to 200 [default: 50]
    #[arg(long)]
    pub limit: Option<usize>,
    /// Read at this pin
    #[arg(long, value_name = "WATERMARK")]
    pub at: Option<Seq>,
    /// First wait until this watermark is served
    #[arg(long, value_name = "WATERMARK")]
    pub at_least: Option<Seq>,
    /// How long to wait for --at-least
    #[arg(long, default_value = "30s", value_parser = duration)]
    pub timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("write it as COLUMN=VALUE")
}

/// The column, the bound's name in a request, and its value.
fn bound(text: &str) -> Result<(String, &'static str, String), &'static str> {
    let split = |(operator, name)| {
        let (column, value) = text.split_once::<&str>(operator)?;
        Some((
            Some(column.trim()).filter(|column| !column.ends_with('='))?.to_owned(),
            name,
            value.trim().to_owned(),
        ))
    };
    [(">=", "gte"), ("<=", "lte"), (">", "gt"), ("<", "lt")]
        .into_iter()
        .find_map(split)
        .ok_or("write it like 'total>=10', in quotes")
}

fn object(text: &str) -> Result<Object, &'static str> {
    serde_json::from_str(text).map_err(|_| r#"write it like {"id": 7}"#)
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, String> {
    let parsed = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    parsed
        .map(|duration| duration.min(Duration::from_secs(1 << 32)))
        .map_err(|error| format!("{error}; write it like 30s or 5m"))
}

fn replay_start(text: &str) -> Result<replay::From, String> {
    if text == "earliest" {
        Ok(replay::From::Earliest)
    } else if let Ok(seq @ 0..) = text.parse() {
        Ok(replay::From::Seq(seq))
    } else {
        let time =
            text.parse::<jiff::Timestamp>().map(|time| replay::From::UnixMillis(time.as_millisecond()));
        time.map_err(|_| {
            "give `earliest`, a seq, or a time with its zone, such as 2026-03-01T12:00:00Z".to_owned()
        })
    }
}
