//! ClickHouse's half of an observation.

use std::time::Duration;

use tidemark_connect::Result;
use tidemark_connect::clickhouse::{Books, ClickHouse, Hole, ParkedRecord, ParkedState, Table};
use tidemark_rules::Seq;
use tidemark_rules::backoff::Backoff;
use tidemark_rules::ownership::Owner;
use tidemark_rules::verdict::Copy;
use tidemark_schemas::binding::{Binding, Problem};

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
}

/// The pipeline's served watermark, which is the lowest of its streams'.
pub fn served(books: &Books, survey: &Survey) -> Option<Seq> {
    survey.streams.iter().map(|stream| books.served(&stream.binding().schema)).min().flatten()
}

/// Polls until the served watermark has reached `seq`, whatever is missing below it.
pub async fn until_served(clickhouse: &ClickHouse, survey: &Survey, seq: Seq) -> Result<()> {
    let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(80));
    while served(&clickhouse.ledger().await?, survey) < Some(seq) {
        tokio::time::sleep(backoff.next_delay()).await;
    }
    Ok(())
}

impl CopyView {
    /// The watermarks first: a hole or a parked record is stored before a watermark passes it.
    pub async fn read(clickhouse: &ClickHouse, survey: &Survey) -> Result<Self> {
        let ledger = clickhouse.ledger().await?;
        let (owner, tables) = tokio::try_join!(clickhouse.owner(), tables::current(clickhouse, survey))?;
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
        Ok(Self { ledger, owner, tables, books, holes, parked })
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
        }
    }
}
