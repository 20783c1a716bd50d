//! From a page of outbox rows to a batch of events.

use std::collections::HashSet;
use std::ops::Range;
use std::time::SystemTime;

use tidemark_connect::postgres::{Postgres, SourceRow};
use tidemark_connect::{Error, Result, unix_millis};
use tidemark_rules::Seq;
use tidemark_rules::versions::keep_last_of_each_key;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::codec::key_text;
use tokio_postgres::Row;

use crate::plan::{Plan, StreamPlan};

/// What Kafka adds to a record's key and value, with room for our headers.
const RECORD_OVERHEAD: usize = 512;

pub struct Batch {
    pub through: Seq,
    pub queued_at: i64,
    /// In the plan's order.
    pub streams: Vec<Events>,
}

/// One stream's events in seq order, with their bytes in one buffer.
#[derive(Default)]
pub struct Events {
    pub bytes: Vec<u8>,
    pub events: Vec<Event>,
    /// A row was parked only because of the topic's size limit.
    pub met_topic_limit: bool,
}

pub struct Event {
    pub seq: Seq,
    pub key: Range<usize>,
    /// Empty if not even the key could be encoded.
    pub value: Range<usize>,
    pub parked: Option<Box<str>>,
}

/// A key to hydrate, under the last seq that it has in the batch.
pub struct Change<'a> {
    seq: Seq,
    pub key: Vec<&'a str>,
    deleted: bool,
}

/// The admitted rows of a page, sorted out by stream.
pub struct Changes<'a> {
    pub by_stream: Vec<Vec<Change<'a>>>,
    /// How many of the rows are dealt with. The rest wait behind `obstacle`.
    pub rows: usize,
    pub obstacle: Option<Problem>,
    /// Streams for which the trigger could not say which key had changed.
    pub unreadable: HashSet<usize>,
    pub queued_at: i64,
}

pub fn seq_of(row: &Row) -> Seq {
    row.get(0)
}

/// Reads the columns of [`tidemark_schemas::postgres::outbox::PageQuery`].
pub fn changes<'a>(plan: &Plan, page: &'a [Row]) -> Changes<'a> {
    let queued_at = page.first().and_then(|row| row.try_get(3).ok());
    let mut changes = Changes {
        by_stream: plan.streams.iter().map(|_| Vec::new()).collect(),
        rows: 0,
        obstacle: None,
        unreadable: HashSet::new(),
        queued_at: unix_millis(queued_at.unwrap_or_else(SystemTime::now)),
    };
    for row in page {
        if let Err(obstacle) = changes.take(plan, row) {
            changes
                .by_stream
                .iter_mut()
                .for_each(|stream| _ = stream.pop_if(|change| change.seq == seq_of(row)));
            changes.obstacle = Some(obstacle);
            break;
        }
        changes.rows += 1;
    }
    for stream in &mut changes.by_stream {
        keep_last_of_each_key(stream, |change| &change.key);
    }
    changes
}

impl<'a> Changes<'a> {
    fn take(&mut self, plan: &Plan, row: &'a Row) -> Result<(), Problem> {
        let seq = seq_of(row);
        for &index in plan.streams_of(row.get(1)) {
            let stream = &plan.streams[index];
            // The first load covers these, and their keys may be an earlier generation's.
            if seq <= stream.binding().schema.since {
                continue;
            }
            stream.blocked.clone().map_or(Ok(()), Err)?;
            let parts: Vec<Option<&str>> = row.try_get(4).unwrap_or_default();
            let key: Option<Vec<&str>> = match &plan.page.key_places[index] {
                Some(places) => places.iter().map(|place| parts[*place]).collect(),
                None => parts.into_iter().collect(),
            };
            let deleted = is_delete(plan, seq, row.get(2))?;
            match key.filter(|key| key.len() == stream.binding().schema.key.len()) {
                Some(key) => self.by_stream[index].push(Change { seq, key, deleted }),
                None if plan.survey.outbox.mapping.is_none() => _ = self.unreadable.insert(index),
                None => {
                    return Err(Problem::new(
                        format!("outbox row {seq} has NULL in its key"),
                        "correct or delete that row",
                    ));
                }
            }
        }
        Ok(())
    }
}

fn is_delete(plan: &Plan, seq: Seq, op: Option<&str>) -> Result<bool, Problem> {
    let Some(mapping) = plan.survey.outbox.mapping.as_ref().filter(|mapping| mapping.op.is_some()) else {
        return Ok(false);
    };
    let is_among = |known: &[String]| op.is_some_and(|op| known.iter().any(|known| known == op));
    if is_among(&mapping.upsert_ops) || is_among(&mapping.delete_ops) {
        return Ok(is_among(&mapping.delete_ops));
    }
    Err(Problem::new(
        format!(
            "outbox row {seq} has the unknown op {:?}",
            op.unwrap_or("NULL").chars().take(80).collect::<String>()
        ),
        "correct that row, or list the op under `upsert_ops` or `delete_ops` and run `tidemark init`",
    ))
}

impl Events {
    /// Reads each key's current row. `is_too_much` is asked after each, with the bytes so far.
    pub async fn hydrate(
        &mut self,
        postgres: &Postgres,
        stream: &StreamPlan,
        changes: &[Change<'_>],
        mut is_too_much: impl FnMut(usize) -> bool,
    ) -> Result<()> {
        let width = stream.binding().schema.key.len();
        let columns: Vec<Vec<&str>> =
            (0..width).map(|place| changes.iter().map(|change| change.key[place]).collect()).collect();
        let deleted: Vec<usize> = (0..changes.len()).filter(|place| changes[*place].deleted).collect();
        self.events.reserve(changes.len());
        let each = |row: SourceRow<'_>| {
            self.push(stream, &changes[row.place()], &row);
            if is_too_much(self.bytes.len()) {
                Err(Error::superseded("the batch is too large"))
            } else {
                Ok(())
            }
        };
        stream.rows.by_keys(postgres, &columns, &deleted, each).await?;
        assert!(
            self.events.is_sorted_by_key(|event| event.seq),
            "a lateral join keeps the order of its keys"
        );
        Ok(())
    }

    fn push(&mut self, stream: &StreamPlan, change: &Change<'_>, row: &SourceRow<'_>) {
        let repeated = self.events.pop_if(|event| event.seq == change.seq);
        let start = repeated.as_ref().map_or(self.bytes.len(), |event| event.key.start);
        self.bytes.truncate(start);
        if let Err(error) = row.put_record_key(&mut self.bytes) {
            self.bytes.truncate(start);
            // A key that cannot be carried was never in the copy, so its absence needs no event.
            if row.exists() {
                self.park_key(change, error.to_string());
            }
            return;
        }
        let key = start..self.bytes.len();
        self.bytes.extend_from_slice(&stream.frame);
        let body = self.bytes.len();
        let mut parked = match repeated {
            Some(_) => Some("the view has several rows for this key".to_owned()),
            None => row.put_event(change.seq, &mut self.bytes).err(),
        };
        let size = self.bytes.len() - start + RECORD_OVERHEAD;
        if parked.is_none() && size > stream.topic_max_bytes {
            self.met_topic_limit = true;
            parked = Some(format!(
                "the record has {size} bytes, and the topic's max.message.bytes is {}",
                stream.topic_max_bytes
            ));
        }
        if parked.is_some() {
            // A tombstone takes its place, so that the older version does not pass for the current one.
            self.bytes.truncate(body);
            row.put_tombstone(change.seq, &mut self.bytes).expect("the key was encoded a moment ago");
        }
        let value = key.end..self.bytes.len();
        self.events.push(Event { seq: change.seq, key, value, parked: parked.map(Into::into) });
    }

    /// Parks a change of which nothing is known but the queued text of its key.
    pub fn park_key(&mut self, change: &Change<'_>, reason: String) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(key_text(&change.key).as_bytes());
        let end = self.bytes.len();
        self.events.push(Event {
            seq: change.seq,
            key: start..end,
            value: end..end,
            parked: Some(reason.into()),
        });
    }
}
