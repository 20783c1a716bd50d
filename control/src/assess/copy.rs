//! ClickHouse's half of an observation.

use std::collections::BTreeMap;
use std::time::Duration;

use tidemark_connect::Result;
use tidemark_connect::clickhouse::{Books, ClickHouse, Hole, ParkedRecord, ParkedState, Table};
use tidemark_connect::suspension::Trouble;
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
    tables: Vec<Table>,
    books: Books,
    pub holes: Vec<Hole>,
    pub parked: Vec<ParkedRecord>,
    /// The sinks', by stream.
    pub suspensions: BTreeMap<String, Trouble>,
}

/// The lowest of the streams' served watermarks.
pub fn served(books: &Books, streams: &[&StreamSchema]) -> Option<Seq> {
    streams.iter().map(|schema| books.served(schema)).min().flatten()
}

/// Polls until that has reached `seq`, whatever is missing below it.
pub async fn until_served(clickhouse: &ClickHouse, streams: &[&StreamSchema], seq: Seq) -> Result<()> {
    let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(80));
    while served(&clickhouse.ledger().await?, streams) < Some(seq) {
        tokio::time::sleep(backoff.next_delay()).await;
    }
    Ok(())
}

impl CopyView {
    /// The watermarks first: a hole or a parked record is stored before a watermark passes it.
    pub async fn read(clickhouse: &ClickHouse, survey: &Survey) -> Result<Self> {
        let ledger = clickhouse.ledger().await?;
        let (owner, tables, suspensions) = tokio::try_join!(
            clickhouse.owner(),
            tables::current(clickhouse, survey),
            clickhouse.suspensions()
        )?;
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
        Ok(Self { ledger, owner, tables, books, holes, parked, suspensions })
    }

    fn table(&self, stream: &str) -> Option<&Table> {
        self.tables.iter().find(|table| table.stream() == stream)
    }

    pub fn damage(&self, stream: &str) -> Option<Problem> {
        match self.table(stream) {
            Some(table) => table.check_intact().err().map(|error| error.problem),
            None => Some(Problem::new(
                format!("ClickHouse lacks the table of stream {stream}"),
                "start a sink, or run `tidemark replay --from earliest`",
            )),
        }
    }

    pub fn of(&self, binding: &Binding) -> Copy {
        let table = self.table(binding.name());
        Copy {
            served: self.ledger.served(&binding.schema),
            holes: table.map_or(0, |table| self.books.open_holes(table) as u64),
            parked: table.map_or(0, |table| self.books.parked_waiting(table) as u64),
            is_damaged: self.damage(binding.name()).is_some(),
            awaits_swap: table.is_some_and(Table::awaits_swap),
            suspension: self.suspensions.get(binding.name()).map(|trouble| trouble.cause),
        }
    }
}
