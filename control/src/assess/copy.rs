//! ClickHouse's half of an observation.

use std::collections::BTreeMap;
use std::time::Duration;

use tidemark_connect::clickhouse::{Books, ClickHouse, Hole, ParkedRecord, ParkedState, SERVED, Table};
use tidemark_connect::suspension::Trouble;
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::Seq;
use tidemark_rules::backoff::Backoff;
use tidemark_rules::ownership::Owner;
use tidemark_rules::verdict::Copy;
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::stream::StreamSchema;

use crate::survey::Survey;
use crate::tables;

/// How many holes and parked records are listed. The streams' counts are complete.
const MAX_LISTED: usize = 20;

pub(super) struct CopyView {
    pub ledger: Books,
    pub owner: Option<Owner>,
    /// Of every generation.
    all: Vec<Table>,
    books: Books,
    pub holes: Vec<Hole>,
    pub parked: Vec<ParkedRecord>,
    /// The sinks', by stream.
    pub suspensions: BTreeMap<String, Trouble>,
}

/// One of the seqs that the ledger has for a stream.
pub type Measure = fn(&Books, &StreamSchema) -> Option<Seq>;

pub(super) fn lowest(books: &Books, streams: &[&StreamSchema], measure: Measure) -> Option<Seq> {
    streams.iter().map(|schema| measure(books, schema)).min().flatten()
}

/// Polls until each stream has reached `seq`, whatever is missing below it.
pub async fn until_reached(
    clickhouse: &ClickHouse,
    streams: &[&StreamSchema],
    measure: Measure,
    seq: Seq,
) -> Result<()> {
    let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(80));
    while lowest(&clickhouse.ledger().await?, streams, measure) < Some(seq) {
        tokio::time::sleep(backoff.next_delay()).await;
    }
    Ok(())
}

impl CopyView {
    /// The watermarks first: a hole or a parked record is stored before a watermark passes it.
    pub async fn read(clickhouse: &ClickHouse, survey: &Survey) -> Result<Self> {
        let ledger = clickhouse.ledger().await?;
        let (owner, all, suspensions) =
            tokio::try_join!(clickhouse.owner(), clickhouse.tables(), clickhouse.suspensions())?;
        let tables = tables::current(all.clone(), survey);
        let (mut books, mut holes, mut parked) = (Books::default(), Vec::new(), Vec::new());
        if !tables.is_empty() {
            books = clickhouse.books().await?;
        }
        if tables.iter().any(|table| books.open_holes(table) > 0) {
            holes = clickhouse.open_holes(&tables).await?;
        }
        if tables.iter().any(|table| books.parked_waiting(table) > 0) {
            parked = clickhouse.parked(&tables, ParkedState::Waiting, None).await?;
        }
        holes.truncate(MAX_LISTED);
        parked.truncate(MAX_LISTED);
        Ok(Self { ledger, owner, all, books, holes, parked, suspensions })
    }

    fn table(&self, schema: &StreamSchema) -> Option<&Table> {
        self.all
            .iter()
            .find(|table| (table.stream(), table.schema().generation) == (&schema.stream, schema.generation))
    }

    /// The table of an earlier generation that the stream's view reads.
    fn predecessor(&self, schema: &StreamSchema) -> Option<&Table> {
        let serves = |table: &&Table| {
            table.viewed == Some(table.schema().generation) && table.viewed < Some(schema.generation)
        };
        self.all.iter().filter(|table| table.stream() == schema.stream).find(serves)
    }

    /// The served watermark of what the stream's view reads.
    pub fn viewed(&self, schema: &StreamSchema) -> Option<Seq> {
        match self.predecessor(schema) {
            Some(table) => self.ledger.through(table, SERVED),
            None => self.ledger.served(schema),
        }
    }

    pub fn damage(&self, schema: &StreamSchema) -> Option<Problem> {
        match self.table(schema) {
            Some(table) => {
                // In a migration, the view and the columns are ahead of the table's comment.
                let is_damage = |error: &Error| {
                    error.kind != ErrorKind::Missing || table.schema().rank() >= schema.rank()
                };
                table.check_intact().err().filter(is_damage).map(|error| error.problem)
            }
            None if self.predecessor(schema).is_some() => None,
            None => Some(Problem::new(
                format!("ClickHouse lacks the table of stream {}", schema.stream),
                "start a sink, or run `tidemark replay --from earliest`",
            )),
        }
    }

    pub fn of(&self, binding: &Binding) -> Copy {
        let table = self.table(&binding.schema);
        Copy {
            served: self.ledger.served(&binding.schema),
            covered: self.ledger.covered(&binding.schema),
            holes: table.map_or(0, |table| self.books.open_holes(table) as u64),
            parked: table.map_or(0, |table| self.books.parked_waiting(table) as u64),
            is_damaged: self.damage(&binding.schema).is_some(),
            awaits_swap: self.predecessor(&binding.schema).is_some(),
            suspension: self.suspensions.get(binding.name()).map(|trouble| trouble.cause),
        }
    }
}
