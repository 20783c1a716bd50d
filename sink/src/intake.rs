//! Turns Kafka's records into a batch, following each partition's chain of seqs.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use tidemark_connect::Result;
use tidemark_connect::clickhouse::{Books, Hole, ParkedRecord};
use tidemark_connect::kafka::{Damaged, EventHeaders, PartitionReader};
use tidemark_rules::Seq;
use tidemark_rules::ledger::{Chain, Link, Span};
use tidemark_schemas::clickhouse::dialect::NARROW_YEARS;
use tidemark_schemas::codec::{Liveness, key_from_record};
use tidemark_schemas::records::split_frame;

use crate::batch::{Batch, Position, key_digest};
use crate::targets::{Lane, Targets};

/// How many unknown frames are remembered as junk, to save asking Kafka about each again.
const MAX_JUNK_FRAMES: usize = 1024;
/// Of a record that is no event. An event's key is kept whole, since a later event for it closes the record.
const MAX_FOREIGN_KEY_BYTES: usize = 64 << 10;

pub struct LaneState {
    pub chain: Chain,
    /// The offset to read next, or 0 for the partition's first.
    pub next_offset: i64,
    /// The seq of the last event read. Genuine events only ever rise.
    last_seq: Seq,
    open_holes: Vec<Hole>,
    /// It began at an offset that someone may have moved, and no event has yet shown that the ledger reaches there.
    pub may_have_skipped: bool,
    has_read: bool,
    moved: bool,
}

pub struct Intake {
    targets: Arc<Targets>,
    pub lanes: BTreeMap<Lane, LaneState>,
    pub batch: Batch,
    /// The table may lack what the ledger vouches for.
    pub is_replay: bool,
    /// A lane whose first event lies beyond its ledger. Kafka may still have those in between.
    pub skipped: Option<Lane>,
    junk_frames: HashSet<Vec<u8>>,
    /// Where each row is put together.
    row: Vec<u8>,
}

impl Intake {
    pub fn new(targets: Arc<Targets>) -> Self {
        Self {
            targets,
            lanes: BTreeMap::new(),
            batch: Batch::default(),
            is_replay: false,
            skipped: None,
            junk_frames: HashSet::new(),
            row: Vec::new(),
        }
    }

    /// `books` must have been read after `next_offset` was chosen, or they could be behind it and show a hole.
    pub fn open_lane(&mut self, lane: Lane, next_offset: i64, books: &Books, holes: &[Hole]) {
        let target = &self.targets.streams[lane.stream];
        target.note_served(books);
        let open_holes = holes
            .iter()
            .filter(|hole| (&hole.table_uuid, hole.partition) == (&target.table.uuid, lane.partition));
        let chain = Chain::new(target.through(books, lane.partition));
        let state = LaneState {
            chain,
            next_offset,
            last_seq: 0,
            open_holes: open_holes.cloned().collect(),
            may_have_skipped: next_offset > 0 && !self.is_replay,
            has_read: false,
            moved: false,
        };
        self.lanes.insert(lane, state);
    }

    /// Forgets all that was read of a stream and is not yet handed over.
    pub fn close_stream(&mut self, stream: usize) {
        self.lanes.retain(|lane, _| lane.stream != stream);
        self.batch.leave_out(stream, &self.targets.streams[stream].table);
    }

    pub fn is_idle(&self) -> bool {
        self.batch.is_empty()
    }

    /// Takes the batch, with the positions that storing it reaches.
    pub fn take(&mut self) -> Batch {
        let mut batch = std::mem::take(&mut self.batch);
        // One huge row must not keep its room for good.
        self.row = Vec::new();
        for (lane, state) in self.lanes.iter_mut().filter(|(_, state)| state.moved) {
            state.moved = false;
            let next_offset = state.has_read.then_some(state.next_offset);
            batch.positions.insert(*lane, Position { through: state.chain.through(), next_offset });
            let filled = state.open_holes.extract_if(.., |hole| state.chain.fills(hole.span()));
            batch.holes.extend(filled.map(|hole| Hole { mended_at: hole.after + 1, ..hole }));
        }
        batch
    }

    /// Kafka has nothing more to give for this lane up to `last`.
    pub fn end_lane(&mut self, lane: Lane, last: Seq) {
        if let Some(span) = self.lanes.get_mut(&lane).and_then(|state| state.chain.end_at(last)) {
            self.record_break(lane, span);
        }
    }

    fn record_break(&mut self, lane: Lane, span: Span) {
        if let Some(span) = self.targets.streams[lane.stream].unserved(span) {
            self.record_hole(lane, span);
        }
    }

    pub fn record_hole(&mut self, lane: Lane, span: Span) {
        let hole = Hole::new(&self.targets.streams[lane.stream].table, lane.partition, span);
        tracing::error!("{hole}; the reconciler closes it");
        if let Some(state) = self.lanes.get_mut(&lane) {
            state.moved = true;
            state.open_holes.push(hole.clone());
        }
        self.batch.holes.push(hole);
    }

    /// `reader` is needed only for a record whose schema is unknown.
    pub fn accept(
        &mut self,
        stream: usize,
        message: &BorrowedMessage<'_>,
        reader: impl FnOnce() -> Result<PartitionReader>,
    ) -> Result<()> {
        let lane = Lane { stream, partition: message.partition() };
        let headers = EventHeaders::checked(message);
        let framed = message.payload().and_then(split_frame);
        if let (Ok(Some(_)), Some((frame, _))) = (headers, framed)
            && self.targets.streams[stream].decoder(frame).is_none()
            && !self.junk_frames.contains(frame)
        {
            self.targets.check_no_new_schema(&reader()?)?;
            if self.junk_frames.len() < MAX_JUNK_FRAMES {
                self.junk_frames.insert(frame.to_vec());
            }
        }

        let Some(state) = self.lanes.get_mut(&lane) else { return Ok(()) };
        if let Ok(Some(headers)) = headers
            && std::mem::take(&mut state.may_have_skipped)
            && headers.previous > state.chain.through()
        {
            self.skipped = Some(lane);
            return Ok(());
        }
        (state.next_offset, state.has_read, state.moved) = (message.offset() + 1, true, true);
        self.batch.records += 1;
        let headers = match headers {
            Ok(Some(headers)) => headers,
            // One that is an event in all but its headers has lost them.
            Ok(None) if !self.decodes(stream, framed) => {
                self.park(lane, message, 0, "the record has no Tidemark headers".to_owned());
                return Ok(());
            }
            Ok(None) | Err(Damaged) => {
                self.pass_over_damaged(lane, message.offset());
                return Ok(());
            }
        };
        let Some(state) = self.lanes.get_mut(&lane) else { return Ok(()) };
        let is_genuine = headers.seq > state.last_seq;
        state.last_seq = state.last_seq.max(headers.seq);
        if let Link::AfterHole(span) = state.chain.follow(headers.previous, headers.seq) {
            self.record_break(lane, span);
        }
        if headers.seq <= self.targets.streams[stream].table.schema().since {
            return Ok(());
        }
        if headers.has_checksum && headers.parked.is_none() && message.payload().is_none() {
            let record =
                self.record_of(lane, message, headers.seq, "a key that cannot be carried is gone".to_owned());
            self.batch.gone.push(record);
            self.hide(lane, message, headers.seq);
            return Ok(());
        }

        let trouble = match (self.add_row(lane, message.offset(), headers.seq, framed), headers.parked) {
            (Ok(false), _) | (Ok(true), None) => return Ok(()),
            (Ok(true), Some(reason)) => String::from_utf8_lossy(reason).into_owned(),
            (Err(undecodable), reason) => {
                self.hide(lane, message, headers.seq);
                reason.map_or(undecodable, |reason| String::from_utf8_lossy(reason).into_owned())
            }
        };
        self.park(lane, message, if is_genuine { headers.seq } else { 0 }, trouble);
        Ok(())
    }

    fn decodes(&mut self, stream: usize, framed: Option<(&[u8], &[u8])>) -> bool {
        framed.is_some_and(|(frame, body)| {
            let decoder = self.targets.streams[stream].decoder(frame).flatten();
            decoder.is_some_and(|decoder| decoder.digest(body, &mut self.row).is_ok())
        })
    }

    /// Not even its key or its seq can be believed. It leaves a break in the chain, which the next event or the
    /// manifest shows as a hole. Below the ledger nothing would, so a replay records one itself.
    fn pass_over_damaged(&mut self, lane: Lane, offset: i64) {
        let table = &self.targets.streams[lane.stream].table;
        tracing::error!(
            stream = table.stream(),
            partition = lane.partition,
            offset,
            "passing over a damaged record"
        );
        let Some(state) = self.lanes.get(&lane).filter(|_| self.is_replay) else { return };
        let vouched = Span { after: state.last_seq, through: state.chain.through() };
        if let Some(span) = vouched.above(table.schema().since) {
            self.record_hole(lane, span);
        }
    }

    /// `Ok(false)` is an event of an earlier generation.
    fn add_row(
        &mut self,
        lane: Lane,
        offset: i64,
        seq: Seq,
        framed: Option<(&[u8], &[u8])>,
    ) -> Result<bool, String> {
        let (frame, body) = framed.ok_or("the value is absent, or not framed as Avro")?;
        let Some(decoder) =
            self.targets.streams[lane.stream].decoder(frame).ok_or("the value names an unknown schema")?
        else {
            return Ok(false);
        };
        self.row.clear();
        let row = decoder
            .transcode(body, offset, &mut self.row)
            .map_err(|error| format!("the value cannot be decoded: {error}"))?;
        if row.seq != seq {
            return Err("the value's seq is not the header's".to_owned());
        }
        let misshown = self.targets.streams[lane.stream].table.layout().misshown(&self.row);
        if let Some(column) = misshown.filter(|_| row.liveness == Liveness::Live) {
            return Err(format!(
                "column {0}: this ClickHouse shows only the years {NARROW_YEARS}; upgrade it, or accept the nearest \
                 date with `clamp_dates = [{0:?}]` and `tidemark init`",
                column.name
            ));
        }
        self.keep_row(lane);
        Ok(true)
    }

    fn keep_row(&mut self, lane: Lane) {
        let layout = self.targets.streams[lane.stream].table.layout();
        layout.put_words(&mut self.row, 0).expect("the row was written in this layout");
        self.batch.bytes += self.row.len();
        let rows = self.batch.rows.entry(lane.stream).or_default();
        rows.push(&self.row, lane.partition);
        rows.keys.extend(layout.read_key(&self.row).map(key_digest));
        layout.measure(&self.row, &mut rows.fit).expect("the row was written in this layout");
    }

    /// Keeps an older version of a parked row from passing for the current one. If this seq was published
    /// properly before, that first publication outranks the tombstone.
    fn hide(&mut self, lane: Lane, message: &BorrowedMessage<'_>, seq: Seq) {
        let layout = self.targets.streams[lane.stream].table.layout();
        if let Some(key) =
            message.key().and_then(key_from_record).and_then(|parts| layout.key_from_text(&parts).ok())
        {
            self.row.clear();
            layout.put_tombstone(&mut self.row, &key, seq, message.offset());
            self.keep_row(lane);
        }
    }

    /// Counts towards the batch's size.
    fn record_of(
        &mut self,
        lane: Lane,
        message: &BorrowedMessage<'_>,
        seq: Seq,
        reason: String,
    ) -> ParkedRecord {
        let (table, key) = (&self.targets.streams[lane.stream].table, message.key().unwrap_or_default());
        let key = if seq > 0 { key } else { &key[..key.len().min(MAX_FOREIGN_KEY_BYTES)] };
        self.batch.bytes += key.len() + reason.len() + size_of::<ParkedRecord>();
        ParkedRecord {
            stream: table.stream().to_owned(),
            table_uuid: table.uuid.clone(),
            partition: lane.partition,
            offset: message.offset(),
            seq,
            key: String::from_utf8_lossy(key).into_owned(),
            reason,
        }
    }

    fn park(&mut self, lane: Lane, message: &BorrowedMessage<'_>, seq: Seq, reason: String) {
        let record = self.record_of(lane, message, seq, reason);
        // An event is retried by its key, and its values must not outlive its row.
        let payload = message.payload().filter(|_| seq == 0).unwrap_or_default();
        // It is written out in hexadecimal, and copied once on the way.
        self.batch.bytes += 4 * payload.len();
        self.batch.parked.push((record, Bytes::copy_from_slice(payload)));
    }
}
