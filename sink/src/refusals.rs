//! Tells the rows that ClickHouse refuses from a stream that it refuses.

use std::ops::Range;

use bytes::Bytes;
use tidemark_connect::clickhouse::ParkedRecord;
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_schemas::clickhouse::layout::FITS_ITS_TYPE;
use tidemark_schemas::codec::key_text;

use crate::Sink;
use crate::inserts::send;
use crate::targets::Target;

/// If this many rows from all over an insert are each refused, the rest are not tried.
const SAMPLED_ROWS: usize = 8;
/// Each costs some inserts, for which the other streams wait.
const MAX_REFUSED_ROWS: usize = 256;

/// An insert that was refused for its data.
pub struct Refused<'a> {
    sink: &'a Sink,
    target: &'a Target,
    bytes: Bytes,
    /// Where each row starts, and where the last one ends.
    starts: Vec<usize>,
    partitions: &'a [i32],
}

fn of_whole_stream(error: Error, what: &str) -> Error {
    let mut error = error.during(what);
    let blocker = error.named.blocker.as_deref().unwrap_or("what is attached to the table");
    error.problem.mend = match blocker.ends_with(FITS_ITS_TYPE) {
        true => {
            "under `types`, give that column a type that holds its values, and run `tidemark init`".to_owned()
        }
        false => {
            format!("correct or drop {blocker}; a tombstone has `_deleted` set, and no values beside its key")
        }
    };
    error
}

impl<'a> Refused<'a> {
    pub fn new(sink: &'a Sink, target: &'a Target, chunks: &[Bytes], partitions: &'a [i32]) -> Result<Self> {
        let (bytes, mut starts) = (Bytes::from(chunks.concat()), vec![0]);
        for place in 0..partitions.len() {
            starts.push(starts[place] + target.table.layout().inserted_length(&bytes[starts[place]..])?);
        }
        Ok(Self { sink, target, bytes, starts, partitions })
    }

    /// Returns why these rows are refused, if they are.
    async fn refusal(&self, rows: Bytes) -> Result<Option<Error>> {
        match send(self.sink, self.target, &[rows]).await {
            Err(error) if error.kind == ErrorKind::BadData => Ok(Some(error)),
            outcome => outcome.map(|()| None),
        }
    }

    async fn refusal_of(&self, rows: &Range<usize>) -> Result<Option<Error>> {
        self.refusal(self.bytes.slice(self.starts[rows.start]..self.starts[rows.end])).await
    }

    async fn refuses_every_sample(&self) -> Result<bool> {
        let count = self.partitions.len();
        for place in (0..SAMPLED_ROWS).map(|sample| sample * count / SAMPLED_ROWS) {
            if count < SAMPLED_ROWS || self.refusal_of(&(place..place + 1)).await?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Inserts the rows that are accepted, which are found by halving, and a tombstone in the place of each of the others.
    /// Returns those. It fails if that would leave the table with a row that should be gone, or with hardly any.
    pub async fn sort_out(&self, error: Error) -> Result<Vec<(ParkedRecord, Bytes)>> {
        if self.refuses_every_sample().await? {
            return Err(of_whole_stream(error, "every row is refused"));
        }
        let (table, mut pending) = (&self.target.table, vec![(0..self.partitions.len(), error)]);
        let (mut parked, mut tombstones) = (Vec::new(), Vec::new());
        while let Some((Range { start, end }, error)) = pending.pop() {
            if parked.len() + pending.len() >= MAX_REFUSED_ROWS {
                return Err(of_whole_stream(
                    error,
                    &format!("more than {MAX_REFUSED_ROWS} rows of a batch are refused"),
                ));
            }
            if end - start > 1 {
                let middle = start.midpoint(end);
                for half in [start..middle, middle..end] {
                    pending.extend(self.refusal_of(&half).await?.map(|error| (half, error)));
                }
                continue;
            }
            let row = table.layout().read(&self.bytes[self.starts[start]..])?;
            let tombstone = tombstones.len();
            table.layout().put_tombstone(&mut tombstones, row.key, row.seq, row.offset);
            table.layout().put_words(&mut tombstones, tombstone)?;
            let record = ParkedRecord {
                stream: table.stream().to_owned(),
                table_uuid: table.uuid.clone(),
                partition: self.partitions[start],
                offset: row.offset,
                seq: row.seq,
                key: key_text(&table.layout().key_to_text(row.key)?),
                reason: error.problem.cause,
            };
            parked.push((record, Bytes::new()));
        }
        match self.refusal(tombstones.into()).await? {
            Some(error) => Err(of_whole_stream(error, "a tombstone is refused")),
            None => Ok(parked),
        }
    }
}
