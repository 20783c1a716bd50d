//! Records that were set aside, by the producer or by the sink.

use std::collections::HashMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidemark_rules::Seq;
use tidemark_schemas::clickhouse::literal;
use tidemark_schemas::clickhouse::versions::IS_STRIPPED;
use tidemark_schemas::codec::key_from_record;

use super::books::{of_tables, or_empty};
use super::{ClickHouse, Table};
use crate::Result;

pub const PARKED: &str = "_tidemark_parked";
const COLUMNS: &str = "stream, table_uuid, partition, offset, seq, key, reason";
/// How many are looked at in one request.
const PAGE: usize = 5_000;
/// A page also ends with the record whose key passes this.
const PAGE_KEY_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParkedState {
    Waiting = 0,
    /// An operator has accepted its absence.
    Dropped = 1,
    /// A later event for its key has landed.
    Superseded = 2,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParkedRecord {
    pub stream: String,
    pub table_uuid: String,
    pub partition: i32,
    pub offset: i64,
    /// Zero for a record that is not one of the producer's events.
    pub seq: Seq,
    pub key: String,
    pub reason: String,
}

impl ParkedRecord {
    /// How commands name it.
    pub fn id(&self) -> String {
        format!("{}/{}/{}", self.stream, self.partition, self.offset)
    }

    /// A poison record's key can be anything, so it is cut short and kept to one line.
    pub fn shown_key(&self) -> String {
        self.key.chars().take(200).map(|c| if c == '\n' { ' ' } else { c }).collect()
    }

    /// The key of the row that it stands for, as text.
    pub fn key_parts(&self) -> Option<Vec<String>> {
        key_from_record(self.key.as_bytes()).filter(|_| self.seq > 0)
    }

    /// The same as the table has it.
    pub fn stored_key(&self, table: &Table) -> Option<Vec<u8>> {
        table.layout().key_from_text(&self.key_parts()?).ok()
    }
}

impl ClickHouse {
    pub async fn park(&self, records: &[(ParkedRecord, Bytes)]) -> Result<()> {
        let row = |(record, payload): &(ParkedRecord, Bytes)| {
            let mut row = serde_json::json!(record);
            row["payload_hex"] = hex::encode(payload).into();
            row
        };
        self.append(PARKED, &records.iter().map(row).collect::<Vec<_>>()).await
    }

    /// One page of the records in a state up to `state`, in a fixed order, starting after `after`.
    pub async fn parked(
        &self,
        tables: &[Table],
        state: ParkedState,
        after: Option<&ParkedRecord>,
    ) -> Result<Vec<ParkedRecord>> {
        let order = "(stream, partition, offset, seq)";
        let position = after.map_or("1".to_owned(), |last| {
            format!(
                "{order} > ({}, {}, {}, {})",
                literal(&last.stream),
                last.partition,
                last.offset,
                last.seq
            )
        });
        let sql = format!(
            "SELECT {COLUMNS} FROM (SELECT *, sum(length(key)) OVER (ORDER BY {order} ROWS UNBOUNDED PRECEDING) AS bytes \
             FROM (SELECT {COLUMNS} FROM {} FINAL WHERE state <= {} AND {} AND {position} ORDER BY {order} LIMIT {PAGE})) \
             WHERE bytes <= {PAGE_KEY_BYTES} + length(key) ORDER BY {order}",
            self.table(PARKED),
            state as u8,
            of_tables(tables)
        );
        or_empty(self.rows(&sql).await)
    }

    /// Moves records on, each with the seq that mended it or 0. Their bytes and their reasons are not kept.
    pub async fn set_parked(&self, records: &[(&ParkedRecord, Seq)], state: ParkedState) -> Result<()> {
        let row = |(record, mended_at): &(&ParkedRecord, Seq)| {
            let mut row = serde_json::json!(record);
            (row["state"], row["mended_at"]) = ((state as u8).into(), (*mended_at).into());
            row["reason"] = "".into();
            row
        };
        self.append(PARKED, &records.iter().map(row).collect::<Vec<_>>()).await
    }

    /// Where a user's constraint has refused a parked row's tombstone too, nothing covers its older versions. This is a
    /// condition on those, if there are any. `served` must have been read before.
    pub async fn uncovered_by(
        &self,
        table: &Table,
        records: &[&ParkedRecord],
        served: Seq,
    ) -> Result<Option<String>> {
        let keyed: Vec<_> =
            records.iter().filter_map(|record| Some((record.stored_key(table)?, record.seq))).collect();
        let newest =
            self.newest(table, &keyed.iter().map(|(key, _)| key.clone()).collect::<Vec<_>>()).await?;
        let uncovered =
            keyed.into_iter().filter(|(key, seq)| newest.get(key).is_none_or(|row| row.seq < *seq));
        let keys: Vec<u8> = uncovered.flat_map(|(key, _)| key).collect();
        Ok((!keys.is_empty()).then(|| format!("_seq <= {served} AND {}", table.queries.key_in(&keys))))
    }

    /// The UUIDs of the tables that have a record, in any state.
    pub async fn tables_with_parked(&self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Of {
            table_uuid: String,
        }
        let found = self.rows::<Of>(&format!("SELECT DISTINCT table_uuid FROM {}", self.table(PARKED))).await;
        Ok(or_empty(found)?.into_iter().map(|of| of.table_uuid).collect())
    }

    /// Format 1 kept an event's bytes, and a closed record's reason. This covers those with a version that has neither.
    pub async fn strip_parked(&self, condition: &str) -> Result<()> {
        let (table, kept) = (
            self.table(PARKED),
            "stream, table_uuid, partition, offset, seq, key, state, mended_at, parked_at",
        );
        self.execute(&format!(
            "INSERT INTO {table} ({kept}, reason) SELECT {kept}, if(state = 0, reason, '') FROM {table} FINAL \
             WHERE {condition} AND (seq > 0 OR state > 0) AND NOT {IS_STRIPPED}"
        ))
        .await
    }

    /// The highest seq among the records of each open record's key, by the record's own seq, where that is lower.
    async fn later_records(&self, table: &Table) -> Result<HashMap<Seq, Seq>> {
        #[derive(Deserialize)]
        struct Later {
            seq: Seq,
            latest: Seq,
        }
        let sql = format!(
            "SELECT seq, latest FROM (SELECT seq, state, max(seq) OVER (PARTITION BY digest) AS latest \
             FROM (SELECT seq, state, sipHash128(key) AS digest FROM {} FINAL WHERE seq > 0 AND {})) \
             WHERE state < {} AND seq < latest",
            self.table(PARKED),
            of_tables(std::slice::from_ref(table)),
            ParkedState::Superseded as u8
        );
        Ok(self.rows::<Later>(&sql).await?.into_iter().map(|row| (row.seq, row.latest)).collect())
    }

    /// Closes the records whose key has since had a later event. That is a row of the table, or for a key that the
    /// table cannot hold, another record.
    pub async fn supersede_parked(&self, table: &Table) -> Result<()> {
        let (mut page, mut later_records) = (Vec::new(), None);
        loop {
            page = self.parked(std::slice::from_ref(table), ParkedState::Dropped, page.last()).await?;
            let events: Vec<_> = page.iter().filter(|record| record.seq > 0).collect();
            let keys: Vec<_> = events.iter().map(|record| record.stored_key(table)).collect();
            let newest = self.newest(table, &keys.iter().flatten().cloned().collect::<Vec<_>>()).await?;
            if later_records.is_none() && keys.contains(&None) {
                later_records = Some(self.later_records(table).await?);
            }
            let later = events.into_iter().zip(&keys).filter_map(|(record, key)| {
                let latest = match key {
                    Some(key) => newest.get(key)?.seq,
                    None => *later_records.as_ref()?.get(&record.seq)?,
                };
                (latest > record.seq).then_some((record, latest))
            });
            self.set_parked(&later.collect::<Vec<_>>(), ParkedState::Superseded).await?;
            if page.len() < PAGE
                && page.iter().map(|record| record.key.len()).sum::<usize>() <= PAGE_KEY_BYTES
            {
                return Ok(());
            }
        }
    }
}
