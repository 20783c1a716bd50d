//! From a page of outbox rows to the keys that each stream has to read.

use std::collections::BTreeMap;
use std::time::SystemTime;

use tidemark_connect::postgres::{KeyText, Param, Postgres};
use tidemark_connect::{Result, unix_millis};
use tidemark_rules::Seq;
use tidemark_rules::snapshot::LateRows;
use tidemark_rules::versions::keep_last_of_each_key;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::codec::{Stamp, put_key_text};
use tokio_postgres::Row;

use crate::plan::Plan;

/// A page is sized by the last, whose keys may have been far shorter. It ends with the row that passes this.
const MAX_KEY_BYTES: usize = 4 << 20;

/// Outbox rows, sorted out by stream as they arrive, while PostgreSQL is still sending the rest.
pub struct Page {
    pub seqs: Vec<Seq>,
    /// The rows' seqs in the outbox. A late row goes out under another.
    pub queued_as: Vec<Seq>,
    /// The outbox had no further row if there are fewer than this.
    pub limit: usize,
    key_bytes: usize,
    queued_at: Option<SystemTime>,
    by_stream: Vec<Queued>,
    /// The place of the first row that cannot be published. Only the seqs of later ones are kept.
    obstacle: Option<(usize, Problem)>,
    /// The rows for which the trigger could not say which key had changed, by place, and their streams.
    unreadable: Vec<(usize, usize)>,
    /// What the copy covers before this page.
    covered: Seq,
    /// An op is believed only where the rows come in the order of their changes.
    trusts_ops: bool,
}

/// One stream's keys, end to end, so that all of them fit the processor's cache.
#[derive(Default)]
struct Queued {
    entries: Vec<Entry>,
    record_keys: Vec<u8>,
    parts: String,
    /// Where each key starts in `parts`, and then where each of its columns ends.
    bounds: Vec<usize>,
}

struct Entry {
    stamp: Stamp,
    queued_as: Seq,
    deleted: bool,
    record_key_end: usize,
}

/// A key to hydrate, under the last seq that it has in the batch.
pub struct Change<'a> {
    pub stamp: Stamp,
    pub queued_as: Seq,
    pub deleted: bool,
    /// As a Kafka record would have it, if the row spells it as it was queued.
    pub record_key: &'a [u8],
    parts: &'a str,
    bounds: &'a [usize],
}

impl<'a> Change<'a> {
    pub fn key_part(&self, column: usize) -> &'a str {
        &self.parts[self.bounds[column]..self.bounds[column + 1]]
    }

    pub fn key(&self) -> Vec<&'a str> {
        (0..self.bounds.len() - 1).map(|column| self.key_part(column)).collect()
    }
}

/// The admitted rows of a page.
pub struct Changes<'a> {
    pub by_stream: Vec<Vec<Change<'a>>>,
    /// How many of the rows are dealt with. The rest wait behind [`Page::obstacle`].
    pub rows: usize,
    /// Streams for which the trigger could not say which key had changed, each with the first such seq.
    pub unreadable: BTreeMap<usize, Seq>,
    pub queued_at: i64,
}

impl Queued {
    fn push(&mut self, stamp: Stamp, queued_as: Seq, key: &[&str], deleted: bool) {
        put_key_text(&mut self.record_keys, key);
        self.entries.push(Entry { stamp, queued_as, deleted, record_key_end: self.record_keys.len() });
        self.bounds.push(self.parts.len());
        for part in key {
            self.parts.push_str(part);
            self.bounds.push(self.parts.len());
        }
    }

    fn changes(&self, through: Seq) -> Vec<Change<'_>> {
        let Some(width) = self.bounds.len().checked_div(self.entries.len()) else { return Vec::new() };
        let admitted = &self.entries[..self.entries.partition_point(|entry| entry.stamp.seq <= through)];
        let mut start = 0;
        let change = |(&Entry { stamp, queued_as, deleted, record_key_end }, bounds)| {
            let record_key = &self.record_keys[std::mem::replace(&mut start, record_key_end)..record_key_end];
            Change { stamp, queued_as, deleted, record_key, parts: &self.parts, bounds }
        };
        let mut changes = admitted.iter().zip(self.bounds.chunks(width)).map(change).collect();
        keep_last_of_each_key(&mut changes, |change| &change.record_key);
        changes
    }
}

impl Page {
    /// At most `limit` rows above `watermark`, with the renumbered ones of `late`. Unless it is `with_keys`, each row's key counts as unreadable.
    pub async fn read(
        postgres: &Postgres,
        plan: &Plan,
        (watermark, late): (Seq, Option<&LateRows>),
        limit: usize,
        with_keys: bool,
    ) -> Result<Self> {
        let mut page = Self {
            seqs: Vec::new(),
            queued_as: Vec::new(),
            covered: late.map_or(watermark, |late| late.extent().covered),
            trusts_ops: late.is_none(),
            limit,
            key_bytes: 0,
            queued_at: None,
            by_stream: plan.streams.iter().map(|_| Queued::default()).collect(),
            obstacle: None,
            unreadable: Vec::new(),
        };
        let renumbered = late.map(LateRows::renumbered).unwrap_or_default();
        let (own, new): (Vec<_>, Vec<_>) = renumbered.iter().map(|row| (row.queued_as, row.seq)).unzip();
        let params: [&dyn Param; 4] = [&watermark, &(limit as i64), &own, &new];
        let has_late = !renumbered.is_empty();
        let each = |row: Row| {
            let (place, seq) = (page.seqs.len(), row.get(0));
            if page.key_bytes > MAX_KEY_BYTES {
                page.limit = place;
                return Ok(());
            }
            page.seqs.push(seq);
            page.queued_as.push(if has_late { row.get(5) } else { seq });
            if place == 0 {
                page.queued_at = row.try_get(3).ok();
            }
            if page.obstacle.is_none() {
                page.obstacle = page.take(plan, place, &row).err().map(|problem| (place, problem));
            }
            Ok(())
        };
        postgres
            .under(&plan.page.prelude)
            .for_each(&plan.page.sql(with_keys, has_late), &params[..if has_late { 4 } else { 2 }], each)
            .await?;
        Ok(page)
    }

    /// Why the row after [`Self::publishable`] is not.
    pub fn obstacle(&self) -> Option<&Problem> {
        self.obstacle.as_ref().map(|(_, problem)| problem)
    }

    pub fn publishable(&self) -> &[Seq] {
        &self.seqs[..self.obstacle.as_ref().map_or(self.seqs.len(), |(place, _)| *place)]
    }

    /// What the first `admitted` rows ask for.
    pub fn changes(&self, admitted: usize) -> Changes<'_> {
        let rows = admitted.min(self.publishable().len());
        let through = self.seqs[..rows].last().copied().unwrap_or(Seq::MIN);
        let unreadable = self.unreadable.iter().filter(|(place, _)| *place < rows);
        Changes {
            by_stream: self.by_stream.iter().map(|queued| queued.changes(through)).collect(),
            rows,
            unreadable: unreadable.rev().map(|(place, stream)| (*stream, self.queued_as[*place])).collect(),
            queued_at: unix_millis(self.queued_at.filter(|_| admitted > 0).unwrap_or_else(SystemTime::now)),
        }
    }

    /// Reads the columns of [`tidemark_schemas::postgres::outbox::PageQuery`].
    fn take(&mut self, plan: &Plan, place: usize, row: &Row) -> Result<(), Problem> {
        let (seq, queued_as) = (self.seqs[place], self.queued_as[place]);
        let (streams, provenance) = plan.streams_of(row.get(1));
        let stamp = Stamp { seq, provenance, queued_at: row.try_get(3).ok().and_then(unix_micros) };
        for &index in streams {
            let stream = &plan.streams[index];
            // The first load covers these, and their keys may be an earlier generation's. It begins once `since` is
            // covered, and a row that turns up after that has committed since.
            let since = stream.binding().schema.since;
            if queued_as <= since && self.covered < since {
                continue;
            }
            let texts: Vec<Option<KeyText<'_>>> = row.try_get(4).unwrap_or_default();
            let parts = texts.iter().map(|text| text.as_ref().map(|text| &*text.0));
            let key: Option<Vec<&str>> = match &plan.page.key_places[index] {
                Some(places) => places.iter().map(|place| parts.clone().nth(*place).flatten()).collect(),
                None => parts.collect(),
            };
            let deleted = is_delete(plan, queued_as, row.get(2))? && self.trusts_ops;
            match key.filter(|key| key.len() == stream.binding().schema.key.len()) {
                Some(key) => {
                    self.key_bytes += key.iter().map(|part| part.len()).sum::<usize>();
                    self.by_stream[index].push(stamp, queued_as, &key, deleted);
                }
                None if plan.survey.outbox.mapping.is_none() => self.unreadable.push((place, index)),
                None => {
                    return Err(Problem::new(
                        format!("outbox row {queued_as} has NULL in its key"),
                        "correct or delete that row",
                    ));
                }
            }
        }
        Ok(())
    }
}

pub fn unix_micros(time: SystemTime) -> Option<i64> {
    time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_micros().try_into().ok()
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
