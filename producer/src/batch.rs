//! A batch of events, and how each stream's are read.

use std::ops::Range;
use std::time::SystemTime;

use foldhash::{HashMap, HashSet};
use tidemark_connect::Result;
use tidemark_connect::postgres::{Postgres, SourceRow};
use tidemark_rules::Seq;
use tidemark_rules::archive::Absence;
use tidemark_rules::provenance::Provenance;
use tidemark_rules::snapshot::Extent;
use tidemark_schemas::codec::Stamp;

use crate::changes::{Change, unix_micros};
use crate::plan::StreamPlan;
use crate::scan::Reservation;

/// What Kafka adds to a record's key and value, with room for our headers.
const RECORD_OVERHEAD: usize = 512;
/// With fewer keys, a second query for those that have no row would cost more than the first saves.
const MIN_KEYS_AMONG: usize = 64;
/// How many events it takes to foresee the size of the rest, and how far that is trusted.
const SAMPLED_EVENTS: usize = 100;
const MAX_FORESEEN_BYTES: usize = 16 << 20;

pub struct Batch {
    pub through: Seq,
    pub extent: Option<Extent>,
    pub queued_at: i64,
    /// More rows wait in the outbox.
    pub has_backlog: bool,
    /// In the plan's order.
    pub streams: Vec<Events>,
    /// In the same order, where each suspended stream's own watermark stays.
    pub held: Vec<Option<Seq>>,
}

/// One stream's events in any order, with their bytes in one buffer.
#[derive(Default)]
pub struct Events {
    pub bytes: Vec<u8>,
    pub events: Vec<Event>,
    /// A row was parked only because of the topic's size limit.
    pub met_topic_limit: bool,
    /// The keys of the changes whose rows went with their partition before they could be read.
    pub lost: Vec<String>,
}

pub struct Event {
    pub seq: Seq,
    pub partition: usize,
    pub key: Range<usize>,
    /// Empty if not even the key could be encoded.
    pub value: Range<usize>,
    pub parked: Option<Box<str>>,
}

impl Events {
    /// Reads each key's current row. `check_size` is called after each, with the bytes so far.
    pub async fn hydrate(
        &mut self,
        postgres: &Postgres,
        stream: &StreamPlan,
        changes: &[Change<'_>],
        mut check_size: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        self.events.reserve(changes.len());
        let rest = if changes.len() >= MIN_KEYS_AMONG && stream.rows.can_read_among() {
            self.find_live(postgres, stream, changes, &mut check_size).await?
        } else {
            changes.iter().collect()
        };
        let width = stream.binding().schema.key.len();
        let columns: Vec<Vec<&str>> =
            (0..width).map(|place| rest.iter().map(|change| change.key_part(place)).collect()).collect();
        let deleted: Vec<usize> = (0..rest.len()).filter(|place| rest[*place].deleted).collect();
        let mut key = Vec::new();
        let each = |row: SourceRow<'_>| {
            self.push_change(stream, rest[row.place()], &row, &mut key);
            check_size(self.bytes.len())
        };
        if !rest.is_empty() {
            stream.rows.by_keys(postgres, &columns, &deleted, each).await?;
        }
        Ok(())
    }

    /// Takes the rows that spell their key exactly as it was queued, and returns the other changes.
    async fn find_live<'a, 'b>(
        &mut self,
        postgres: &Postgres,
        stream: &StreamPlan,
        changes: &'a [Change<'b>],
        mut check_size: impl FnMut(usize) -> Result<()>,
    ) -> Result<Vec<&'a Change<'b>>> {
        let live = || changes.iter().enumerate().filter(|(_, change)| !change.deleted);
        let mut unfound = HashMap::with_capacity_and_hasher(changes.len(), Default::default());
        unfound.extend(live().map(|(place, change)| (change.record_key, (change.stamp, place))));
        let (mut key, wanted) = (Vec::new(), live().map(|(_, change)| change.key_part(0)).collect());
        let mut is_found = vec![false; changes.len()];
        let each = |row: SourceRow<'_>| {
            key.clear();
            let Some((stamp, place)) =
                row.put_record_key(&mut key).ok().and_then(|()| unfound.remove(&key[..]))
            else {
                return Ok(());
            };
            is_found[place] = true;
            self.push(stream, stamp, &key, &row, None);
            check_size(self.bytes.len())
        };
        stream.rows.among(postgres, wanted, each).await?;
        Ok(changes.iter().zip(is_found).filter(|(_, is_found)| !is_found).map(|(change, _)| change).collect())
    }

    /// Adds a load's chunk under its reserved seqs. `false` means that it cannot go this way: the range has
    /// outgrown them, or has a key that only its queued text could report.
    pub async fn scan(
        &mut self,
        postgres: &Postgres,
        stream: &StreamPlan,
        Reservation { scan, seqs, .. }: &Reservation,
        mut check_size: impl FnMut(usize) -> Result<()>,
    ) -> Result<bool> {
        // These were read in an earlier snapshot, and may have higher seqs.
        let hydrated: HashSet<_> =
            self.events.iter().map(|event| self.bytes[event.key.clone()].to_vec()).collect();
        self.events.reserve(seqs.len());
        let loaded =
            Stamp { seq: 0, queued_at: unix_micros(SystemTime::now()), provenance: Some(Provenance::Load) };
        let (mut unused, mut key, mut fits) = (seqs.iter(), Vec::new(), true);
        let each = |row: SourceRow<'_>| {
            key.clear();
            match (row.put_record_key(&mut key), unused.next()) {
                (Ok(()), Some(_)) if hydrated.contains(&key) => {}
                (Ok(()), Some(&seq)) => self.push(stream, Stamp { seq, ..loaded }, &key, &row, None),
                _ => fits = false,
            }
            check_size(self.bytes.len())
        };
        let range = (&scan.range.0, &scan.range.1);
        stream.rows.in_range(postgres, scan.partition.as_deref(), range, true, seqs.len() + 1, each).await?;
        Ok(fits)
    }

    fn push_change(
        &mut self,
        stream: &StreamPlan,
        change: &Change<'_>,
        row: &SourceRow<'_>,
        key: &mut Vec<u8>,
    ) {
        if let Some((places, provenance)) =
            stream.places.as_ref().zip(change.stamp.provenance).filter(|_| !row.exists())
        {
            match places.place(&change.key()).absence(provenance, change.queued_as) {
                Absence::Deleted => {}
                Absence::Archived => return,
                Absence::Lost => {
                    return self.lost.push(String::from_utf8_lossy(change.record_key).into_owned());
                }
            }
        }
        // A lateral join yields all the rows of one key together.
        let repeated = self.events.pop_if(|event| event.seq == change.stamp.seq);
        if let Some(event) = &repeated {
            self.bytes.truncate(event.key.start);
        }
        key.clear();
        match row.put_record_key(key) {
            Ok(()) => self.push(
                stream,
                change.stamp,
                key,
                row,
                repeated.map(|_| "the view has several rows for this key"),
            ),
            Err(error) if row.exists() => self.push_queued(stream, change, &[], Some(error.to_string())),
            // The key was never in the copy, but a parked record may be waiting for it.
            Err(_) => self.push_queued(stream, change, &[], None),
        }
    }

    /// With a `fault`, the row is parked.
    fn push(
        &mut self,
        stream: &StreamPlan,
        stamp: Stamp,
        key: &[u8],
        row: &SourceRow<'_>,
        fault: Option<&str>,
    ) {
        let start = self.bytes.len();
        if self.events.len() == SAMPLED_EVENTS {
            // Doubling would copy the buffer, and leave as much again behind.
            let expected = start.div_ceil(SAMPLED_EVENTS) * self.events.capacity();
            self.bytes.reserve_exact((expected + expected / 16).min(MAX_FORESEEN_BYTES));
        }
        self.bytes.extend_from_slice(key);
        let partition = stream.partition_of(key);
        let key = start..self.bytes.len();
        self.bytes.extend_from_slice(&stream.frame);
        let body = self.bytes.len();
        let mut parked = fault.map(str::to_owned).or_else(|| row.put_event(stamp, &mut self.bytes).err());
        let size = self.bytes.len() - start + RECORD_OVERHEAD;
        if parked.is_none() && size > stream.topic_max_bytes {
            self.met_topic_limit = true;
            parked = Some(format!(
                "the record has {size} bytes, and the topic's max.message.bytes is {}",
                stream.topic_max_bytes
            ));
        }
        if let Some(reason) = &parked {
            self.bytes.truncate(body);
            row.put_parked(stamp, reason, &mut self.bytes).expect("the key was encoded a moment ago");
        }
        let value = key.end..self.bytes.len();
        self.events.push(Event { seq: stamp.seq, partition, key, value, parked: parked.map(Into::into) });
    }

    /// Parks a change of which nothing is known but the queued text of its key.
    pub fn park_key(&mut self, stream: &StreamPlan, change: &Change<'_>, reason: String) {
        // Without a value, a consumer that has the row would take it for deleted.
        let (encoder, mut value) = (&stream.rows.encoder, stream.frame.clone());
        match encoder.key_from_text(&change.key(), &mut value) {
            Some(()) => encoder.parked(change.stamp, &reason, &mut value),
            None => value.clear(),
        }
        self.push_queued(stream, change, &value, Some(reason));
    }

    /// Adds an event under the queued text of its key.
    fn push_queued(
        &mut self,
        stream: &StreamPlan,
        change: &Change<'_>,
        value: &[u8],
        parked: Option<String>,
    ) {
        let key = self.bytes.len()..self.bytes.len() + change.record_key.len();
        self.bytes.extend_from_slice(change.record_key);
        self.bytes.extend_from_slice(value);
        self.events.push(Event {
            seq: change.stamp.seq,
            partition: stream.partition_of(change.record_key),
            value: key.end..self.bytes.len(),
            key,
            parked: parked.map(Into::into),
        });
    }
}
