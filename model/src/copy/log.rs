//! The source and its topic. One abstract producer stands for what the other two models check.

use tidemark_rules::Seq;
use tidemark_rules::versions::keep_last_of_each_key;

pub const MAX_KEYS: usize = 2;
pub const MAX_PARTITIONS: usize = 2;

/// The seq of the write that made a row, or `None` for a row that does not exist.
pub type Content = Option<u8>;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Event {
    pub key: u8,
    pub seq: u8,
    pub previous: u8,
    pub offset: u8,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
pub struct Manifest {
    pub watermark: Seq,
    pub unmet: Seq,
    pub lasts: [Seq; MAX_PARTITIONS],
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Partition {
    /// Those below `start` have expired, and stay for the properties.
    pub events: Vec<Event>,
    pub start: usize,
}

impl Partition {
    pub fn held_from(&self, offset: usize) -> &[Event] {
        &self.events[offset.max(self.start)..]
    }
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Log {
    /// The outbox from seq 1: each key, with what its row then held.
    changes: Vec<(u8, Content)>,
    pub partitions: Vec<Partition>,
    pub manifests: Vec<Manifest>,
    /// The highest intent of a term that has ended.
    unmet: Seq,
}

impl Log {
    pub fn new(partitions: usize) -> Self {
        Self { partitions: vec![Partition::default(); partitions], ..Self::default() }
    }

    pub fn head(&self) -> Seq {
        self.changes.len() as Seq
    }

    pub fn manifest(&self) -> Manifest {
        self.manifests.last().copied().unwrap_or_default()
    }

    pub fn partition_of(&self, key: u8) -> usize {
        usize::from(key) % self.partitions.len()
    }

    fn row_at(&self, key: u8, seq: Seq) -> Content {
        self.changes[..seq as usize].iter().rfind(|change| change.0 == key).and_then(|change| change.1)
    }

    pub fn row(&self, key: u8) -> Content {
        self.row_at(key, self.head())
    }

    /// The first seq, from `since` on, at which the source had this content.
    pub fn held_since(&self, key: u8, content: Content, since: Seq) -> Option<Seq> {
        (since..=self.head()).find(|seq| self.row_at(key, *seq) == content)
    }

    pub fn write(&mut self, key: u8, is_delete: bool) {
        self.changes.push((key, (!is_delete).then_some(self.head() as u8 + 1)));
    }

    pub fn queue(&mut self, key: u8) {
        self.changes.push((key, self.row(key)));
    }

    /// The seq and key of each event in the next batch.
    pub fn batch(&self, through: Seq) -> Vec<(u8, u8)> {
        let seqs = self.manifest().watermark as u8 + 1..=through as u8;
        let mut batch = seqs.map(|seq| (seq, self.changes[usize::from(seq) - 1].0)).collect();
        keep_last_of_each_key(&mut batch, |(_, key)| key);
        batch
    }

    fn send(&mut self, events: impl IntoIterator<Item = (u8, u8)>) -> [Seq; MAX_PARTITIONS] {
        let mut lasts = self.manifest().lasts;
        for (seq, key) in events {
            let (partition, content) = (self.partition_of(key), self.row(key));
            let previous = std::mem::replace(&mut lasts[partition], seq.into()) as u8;
            let events = &mut self.partitions[partition].events;
            events.push(Event { key, seq, previous, offset: events.len() as u8, content });
        }
        lasts
    }

    pub fn publish(&mut self, through: Seq) {
        let lasts = self.send(self.batch(through));
        self.manifests.push(Manifest { watermark: through, unmet: self.unmet, lasts });
    }

    /// Commits the first `events` of a batch without its manifest, and ends the term.
    pub fn tear(&mut self, through: Seq, events: usize) {
        self.send(self.batch(through).into_iter().take(events));
        self.unmet = self.unmet.max(through);
    }
}
