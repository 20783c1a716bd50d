//! The ledger and the holes: what ClickHouse is known to hold, and what it is known to lack.

use std::collections::HashMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tidemark_rules::Seq;
use tidemark_rules::ledger::Span;
use tidemark_schemas::clickhouse::of_current_tables;
use tidemark_schemas::stream::StreamSchema;

use super::{ClickHouse, Table};
use crate::{ErrorKind, Result};

/// The ledger's partition number for a stream's served watermark.
pub const SERVED: i32 = -1;
/// Those under which [`ClickHouse::books`] also brings back counts, to save requests.
const OPEN_HOLES: i32 = -2;
const PARKED_WAITING: i32 = -3;
const PARKED_DROPPED: i32 = -4;
/// An entry under this one says that the table has the archived rows of the generations before it.
pub(super) const CARRIED: i32 = -5;
/// Those of a [`tidemark_rules::snapshot::Extent`]. In a table without the first two, they are the served watermark.
pub const COVERED: i32 = -6;
pub const SETTLED: i32 = -7;
pub const CONSISTENT: i32 = -8;

/// The most holes that are listed at once.
const MAX_HOLES: usize = 10_000;

/// Every event of the partition up to `through` is in the table, in a recorded hole, or parked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LedgerEntry {
    pub stream: String,
    pub table_uuid: String,
    pub partition: i32,
    pub through: Seq,
    pub generation: u32,
    pub version: u32,
}

impl LedgerEntry {
    pub fn new(table: &Table, partition: i32, through: Seq) -> Self {
        let (generation, version) = table.schema().rank();
        Self {
            stream: table.stream().to_owned(),
            table_uuid: table.uuid.clone(),
            partition,
            through,
            generation,
            version,
        }
    }
}

/// Events that Kafka no longer held when the sink came to them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hole {
    pub stream: String,
    pub table_uuid: String,
    pub partition: i32,
    pub after: Seq,
    pub through: Seq,
    pub mended_at: Seq,
}

impl Hole {
    pub fn new(table: &Table, partition: i32, Span { after, through }: Span) -> Self {
        Self {
            stream: table.stream().to_owned(),
            table_uuid: table.uuid.clone(),
            partition,
            after,
            through,
            mended_at: 0,
        }
    }

    /// Watermarks that a suspended stream has jumped over. Nothing is lost, but no pin among them is whole.
    pub fn skipped(table: &Table, span: Span) -> Self {
        Self { mended_at: span.through + 1, ..Self::new(table, SERVED, span) }
    }

    pub fn span(&self) -> Span {
        Span { after: self.after, through: self.through }
    }
}

impl std::fmt::Display for Hole {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { stream, partition, after, through, .. } = self;
        write!(
            f,
            "stream {stream} has a hole: Kafka no longer held seqs {} to {through} of partition {partition}",
            after + 1
        )
    }
}

/// The books of the tables that exist, at one moment.
#[derive(Clone, Debug, Default)]
pub struct Books {
    /// By table and partition.
    through: HashMap<String, HashMap<i32, Seq>>,
    /// By stream: the entries under [`SERVED`].
    served: HashMap<String, Vec<LedgerEntry>>,
}

impl FromIterator<LedgerEntry> for Books {
    fn from_iter<I: IntoIterator<Item = LedgerEntry>>(entries: I) -> Self {
        let mut books = Self::default();
        for entry in entries {
            books.note(&entry);
            if entry.partition == SERVED {
                books.served.entry(entry.stream.clone()).or_default().push(entry);
            }
        }
        books
    }
}

impl Books {
    pub fn through(&self, table: &Table, partition: i32) -> Option<Seq> {
        self.through.get(&table.uuid)?.get(&partition).copied()
    }

    /// The stream's served watermark as it was read, once its table has caught up with `schema`.
    pub fn served(&self, schema: &StreamSchema) -> Option<Seq> {
        Some(self.served_entry(schema)?.through)
    }

    fn served_entry(&self, schema: &StreamSchema) -> Option<&LedgerEntry> {
        let entry =
            self.served.get(&schema.stream)?.iter().find(|entry| entry.generation == schema.generation);
        entry.filter(|entry| entry.version >= schema.version)
    }

    fn beside(&self, served: &LedgerEntry, partition: i32) -> Option<Seq> {
        self.through.get(&served.table_uuid)?.get(&partition).copied()
    }

    /// What those wait for who need all that had committed when they read the outbox's head.
    pub fn covered(&self, schema: &StreamSchema) -> Option<Seq> {
        self.served_entry(schema).map(|entry| self.beside(entry, COVERED).unwrap_or(entry.through))
    }

    pub fn settled(&self, schema: &StreamSchema) -> Option<Seq> {
        self.served_entry(schema).map(|entry| self.beside(entry, SETTLED).unwrap_or(entry.through))
    }

    pub fn consistent(&self, schema: &StreamSchema) -> Option<Seq> {
        self.beside(self.served_entry(schema)?, CONSISTENT)
    }

    /// How far the stream has come under any schema. After a migration, this is where the new one takes over.
    pub fn reached(&self, stream: &str) -> Option<Seq> {
        let covered = |entry: &LedgerEntry| self.beside(entry, COVERED).unwrap_or(entry.through);
        self.served.get(stream)?.iter().map(covered).max()
    }

    pub fn open_holes(&self, table: &Table) -> i64 {
        self.through(table, OPEN_HOLES).unwrap_or(0)
    }

    pub fn parked_waiting(&self, table: &Table) -> i64 {
        self.through(table, PARKED_WAITING).unwrap_or(0)
    }

    /// The records that a later event could supersede.
    pub fn parked(&self, table: &Table) -> i64 {
        self.parked_waiting(table) + self.through(table, PARKED_DROPPED).unwrap_or(0)
    }

    /// Takes in an entry that is about to be written.
    pub fn note(&mut self, new: &LedgerEntry) {
        let through = self
            .through
            .entry(new.table_uuid.clone())
            .or_default()
            .entry(new.partition)
            .or_insert(new.through);
        *through = new.through.max(*through);
    }
}

/// A database that has been dropped holds nothing, which is an answer and not a failure.
pub(super) fn or_empty<T>(rows: Result<Vec<T>>) -> Result<Vec<T>> {
    match rows {
        Err(error) if error.kind == ErrorKind::Missing => Ok(Vec::new()),
        rows => rows,
    }
}

impl ClickHouse {
    /// Reads the ledger alone, which is all that watermarks need.
    pub async fn ledger(&self) -> Result<Books> {
        Ok(or_empty(self.rows(&self.ledger_query()).await)?.into_iter().collect())
    }

    /// The same for one stream.
    pub async fn ledger_of(&self, stream: &str) -> Result<Books> {
        let sql =
            format!("{} AND stream = {}", self.ledger_query(), tidemark_schemas::clickhouse::literal(stream));
        Ok(or_empty(self.rows(&sql).await)?.into_iter().collect())
    }

    fn ledger_query(&self) -> String {
        format!(
            "SELECT stream, table_uuid, partition, through, generation, version FROM {} FINAL WHERE {}",
            self.table("_tidemark_ledger"),
            of_current_tables(&self.names)
        )
    }

    /// Reads the ledger, with the counts of holes and parked records.
    pub async fn books(&self) -> Result<Books> {
        let count = |table: &str, mark: &str, condition: &str| {
            format!(
                "SELECT stream, table_uuid, toInt32({mark}) AS mark, toInt64(count()), toUInt32(0), toUInt32(0) \
                 FROM {} FINAL WHERE {condition} GROUP BY stream, table_uuid, mark",
                self.table(table)
            )
        };
        let holes = count("_tidemark_holes", &OPEN_HOLES.to_string(), "mended_at = 0");
        let parked = count(
            "_tidemark_parked",
            &format!("if(state = 0, {PARKED_WAITING}, {PARKED_DROPPED})"),
            "state < 2",
        );
        let sql = format!("{} UNION ALL {holes} UNION ALL {parked}", self.ledger_query());
        Ok(self.rows(&sql).await?.into_iter().collect())
    }

    pub async fn write_ledger(&self, entries: &[LedgerEntry]) -> Result<()> {
        self.append("_tidemark_ledger", entries).await
    }

    pub async fn open_holes(&self, tables: &[Table]) -> Result<Vec<Hole>> {
        let sql = format!(
            "SELECT stream, table_uuid, partition, after, through, mended_at FROM {} FINAL \
             WHERE mended_at = 0 AND {} ORDER BY stream, partition, after LIMIT {MAX_HOLES}",
            self.table("_tidemark_holes"),
            of_tables(tables)
        );
        or_empty(self.rows(&sql).await)
    }

    /// Also counts those of tables that are gone.
    pub async fn has_open_holes(&self) -> Result<bool> {
        let sql = format!(
            "SELECT mended_at FROM {} FINAL WHERE mended_at = 0 LIMIT 1",
            self.table("_tidemark_holes")
        );
        Ok(!or_empty(self.rows::<IgnoredAny>(&sql).await)?.is_empty())
    }

    pub async fn write_holes(&self, holes: &[Hole]) -> Result<()> {
        self.append("_tidemark_holes", holes).await
    }
}

pub(super) fn of_tables(tables: &[Table]) -> String {
    let uuids: Vec<String> =
        tables.iter().map(|table| tidemark_schemas::clickhouse::literal(&table.uuid)).collect();
    format!("has([{}], table_uuid)", uuids.join(", "))
}
