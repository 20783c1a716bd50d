//! PostgreSQL and Kafka, as far as two producers can tell.

use tidemark_rules::Seq;
use tidemark_rules::recovery::Mark;

/// Each key has a partition of its own.
pub const KEYS: usize = 2;

/// Writes are numbered from 1, across failovers, and a row's content is the number of its last write.
pub type Content = u8;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Row {
    pub seq: Seq,
    pub key: usize,
    pub write: Content,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Postgres {
    pub table: [Content; KEYS],
    pub sequence: Seq,
    /// Trimmed rows stay here for the properties, and no producer reads them.
    pub outbox: Vec<Row>,
    pub trimmed: Seq,
    pub epoch: i64,
    pub intent: Mark,
    pub published: Seq,
    pub owes_resync: bool,
}

impl Postgres {
    pub fn queue(&mut self, key: usize, write: Content) {
        self.sequence += 1;
        self.outbox.push(Row { seq: self.sequence, key, write });
    }

    pub fn above(&self, watermark: Seq) -> impl Iterator<Item = Row> {
        self.outbox.iter().copied().filter(move |row| row.seq > watermark.max(self.trimmed))
    }

    /// `catch_up` in `producer/src/recovery.rs`.
    pub fn catch_up(&mut self, mark: Mark) {
        self.sequence = self.sequence.max(mark.watermark);
        let drawn_again = self.published + 1..=mark.watermark;
        for row in self.outbox.extract_if(.., |row| drawn_again.contains(&row.seq)).collect::<Vec<_>>() {
            self.queue(row.key, row.write);
        }
        (self.epoch, self.intent, self.published) = (self.epoch.max(mark.epoch), mark, mark.watermark);
        self.owes_resync = true;
    }
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Event {
    pub seq: Seq,
    pub key: usize,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
pub struct Manifest {
    pub mark: Mark,
    /// For the properties: it was read from a primary that has since been replaced.
    pub is_from_lost_primary: bool,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Kafka {
    /// Of the one transactional id.
    pub epoch: u8,
    pub open_events: Vec<Event>,
    pub open_manifest: Option<Manifest>,
    /// An `EndTxn` of this epoch is still on its way.
    pub late_commit: bool,
    pub events: Vec<Event>,
    pub manifest: Option<Manifest>,
    pub watermark_fell: bool,
}

impl Kafka {
    /// `init_transactions`.
    pub fn fence(&mut self) -> u8 {
        self.open_events.clear();
        (self.epoch, self.open_manifest, self.late_commit) = (self.epoch + 1, None, false);
        self.epoch
    }

    pub fn commit(&mut self) {
        self.events.append(&mut self.open_events);
        if let Some(manifest) = self.open_manifest.take() {
            self.watermark_fell |= manifest.mark.watermark < self.watermark();
            self.manifest = Some(manifest);
        }
    }

    pub fn watermark(&self) -> Seq {
        self.manifest.map_or(0, |manifest| manifest.mark.watermark)
    }

    pub fn carries(&self, row: &Row) -> bool {
        self.events
            .iter()
            .any(|event| event.key == row.key && event.seq >= row.seq && event.content >= row.write)
    }

    /// Whether two committed events share a seq and satisfy `and`.
    pub fn repeats(&self, and: impl Fn(&Event, &Event) -> bool) -> bool {
        let mut events = self.events.iter().enumerate();
        events.any(|(place, later)| {
            self.events[..place].iter().any(|first| first.seq == later.seq && and(first, later))
        })
    }
}
