//! What travels in Kafka beside the rows. `docs/formats.md` describes it for other readers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidemark_rules::Seq;
use tidemark_rules::ownership::{Beat, ServerRun};
use tidemark_rules::recovery::Mark;
use tidemark_rules::snapshot::Extent;
use tidemark_rules::suspension::StreamMark;
use tidemark_rules::verdict::Reason;

use crate::names::Names;
use crate::stream::StreamSchema;
use crate::types::ColumnType;
use crate::{KAFKA_FORMAT, wire};

/// The event's seq, in decimal.
pub const SEQ_HEADER: &str = "tidemark.seq";
/// The seq of the previous event in the same partition, in decimal.
pub const PREVIOUS_HEADER: &str = "tidemark.prev";
/// Why the row could not be carried. The value then has its key alone, or is absent if even that could not be.
pub const PARKED_HEADER: &str = "tidemark.parked";
/// The record's [`checksum`]. Format 1 has none, so it goes last: damage that reaches from the value to this header's
/// name takes the event's other headers with it.
pub const CHECKSUM_HEADER: &str = "tidemark.sum";

/// Of a record's key and value, and of its seq, previous seq and reason for parking. Kafka's own is no use: librdkafka aborts the process
/// when a transaction's batch fails it.
pub fn checksum(key: &[u8], value: &[u8], headers: [Option<&[u8]>; 3]) -> [u8; 16] {
    let parts = [key, value].into_iter().chain(headers.map(Option::unwrap_or_default));
    let sum = parts.fold(0, |sum, part| xxhash_rust::xxh3::xxh3_64_with_seed(part, sum));
    let mut text = [0; 16];
    hex::encode_to_slice(sum.to_be_bytes(), &mut text).expect("eight bytes have sixteen digits");
    text
}

/// An event's previous seq and its own, from the values of their headers.
pub fn read_link(previous: &[u8], seq: &[u8]) -> Option<(Seq, Seq)> {
    let number = |value| str::from_utf8(value).ok()?.parse::<Seq>().ok();
    let (previous, seq) = (number(previous)?, number(seq)?);
    (0..seq).contains(&previous).then_some((previous, seq))
}

pub const MANIFEST_KEY: &str = "manifest";
pub const OWNER_KEY: &str = "owner";

/// Closes a batch. The last committed one is the published watermark.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub epoch: i64,
    pub watermark: Seq,
    /// The highest intent of any earlier term. A manifest below it is published, and never served.
    #[serde(default)]
    pub unmet: Seq,
    /// Only where rows below the watermark may be late.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extent: Option<Extent>,
    /// When the batch's oldest change was queued, in milliseconds since 1970.
    pub queued_at: i64,
    /// The batch was full of queued changes, so the next is likely to follow at once.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub backlog: bool,
    /// The id that the progress topic had when the term began. A term can write on into one that was made again.
    pub topic_id: String,
    /// The ClickHouse database, unless it has the pipeline's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub database: Option<String>,
    pub streams: BTreeMap<String, StreamProgress>,
    /// The latest. Each new one repeats the manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<Heartbeat>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamProgress {
    pub generation: u32,
    pub version: u32,
    /// The stream's own `topic`, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    pub topic_id: String,
    /// The last seq of each partition.
    pub lasts: Vec<Seq>,
    #[serde(flatten)]
    pub mark: StreamMark,
}

impl Manifest {
    pub fn topics(&self, names: &Names) -> Vec<String> {
        self.streams.iter().map(|(stream, progress)| names.topic(stream, progress.topic.as_deref())).collect()
    }

    pub fn extent(&self) -> Extent {
        self.extent.unwrap_or(Extent::strict(self.watermark))
    }

    pub fn mark(&self) -> Mark {
        Mark { epoch: self.epoch, watermark: self.watermark }
    }
}

/// How often the leader sends a [`Heartbeat`] when nothing has changed.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

/// What the leader saw in PostgreSQL, for those who cannot look there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// It speaks of the streams of that term's manifests.
    pub epoch: i64,
    pub installation: String,
    pub server: ServerRun,
    /// Milliseconds since 1970, by PostgreSQL's clock.
    pub observed_at: i64,
    /// The copy is as of `observed_at` once it covers this.
    pub head: Seq,
    /// Only the streams that have any.
    pub reasons: BTreeMap<String, BTreeSet<Reason>>,
    /// The first of the streams that a pattern asks for, and that `init` has yet to set up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uncaptured: Vec<String>,
}

impl Heartbeat {
    pub fn beat(&self) -> Beat {
        Beat { server: self.server, observed_at: self.observed_at }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchemaRecord {
    /// In hexadecimal, in the byte order of the frame. It is read and never worked out again, since not every
    /// stored one is the specification's.
    pub fingerprint: String,
    pub registry_id: Option<u32>,
    pub avro: serde_json::Value,
    pub schema: StreamSchema,
}

impl SchemaRecord {
    /// `avro` is what [`wire::avro`] gave for the schema.
    pub fn new(schema: StreamSchema, avro: serde_json::Value, registry_id: Option<u32>) -> Self {
        Self { fingerprint: hex::encode(wire::fingerprint(&avro)), registry_id, avro, schema }
    }

    /// The key of the first record with this frame.
    pub fn key(&self) -> String {
        match self.registry_id {
            Some(id) => format!("schema/{}/{id}", self.fingerprint),
            None => format!("schema/{}", self.fingerprint),
        }
    }

    /// The key to publish it under, unless it is published. No key is written twice, so compaction removes
    /// nothing, and a sink can tell by their number that there is a new record.
    pub fn fresh_key(&self, published: &[&Self]) -> Option<String> {
        let key = self.key();
        let mut sharing = published.iter().filter(|other| other.key() == key).peekable();
        if sharing.peek().is_none() {
            return Some(key);
        }
        let (generation, version) = self.schema.rank();
        sharing.all(|other| other.schema != self.schema).then(|| format!("{key}/{generation}.{version}"))
    }

    /// Whether one frame would stand for two ways to read an event. Both records must be of one stream.
    pub fn clashes_with(&self, other: &Self) -> bool {
        fn fields(record: &SchemaRecord) -> impl Iterator<Item = (&String, ColumnType)> {
            record.schema.columns().map(|column| (&column.field, column.column_type))
        }
        self.frame() == other.frame()
            && (self.schema.generation != other.schema.generation || !fields(self).eq(fields(other)))
    }

    /// The bytes before each event: Confluent's framing with a registry, else Avro's single-object encoding.
    pub fn frame(&self) -> Vec<u8> {
        match self.registry_id {
            Some(id) => [&[0][..], &id.to_be_bytes()].concat(),
            None => [&[0xc3, 0x01][..], &hex::decode(&self.fingerprint).unwrap_or_default()].concat(),
        }
    }
}

/// Splits an event into its frame and its Avro body.
pub fn split_frame(event: &[u8]) -> Option<(&[u8], &[u8])> {
    match event {
        [0xc3, 0x01, ..] => event.split_at_checked(10),
        [0, ..] => event.split_at_checked(5),
        _ => None,
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("it has format {0}, and this release reads format {KAFKA_FORMAT}")]
    Newer(u64),
    #[error("it is not one of Tidemark's: {0}")]
    Foreign(#[from] serde_json::Error),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u64,
    #[serde(flatten)]
    record: T,
}

pub fn to_json<T: Serialize>(record: &T) -> Vec<u8> {
    serde_json::to_vec(&Versioned { format: KAFKA_FORMAT.into(), record }).expect("records have string keys")
}

pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, RecordError> {
    let Versioned { format, record } = serde_json::from_slice::<Versioned<serde_json::Value>>(bytes)?;
    if format > KAFKA_FORMAT.into() {
        return Err(RecordError::Newer(format));
    }
    Ok(serde_json::from_value(record)?)
}

/// The partition that Java's default partitioner gives a key.
pub fn partition_of(key: &[u8], partitions: usize) -> usize {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) as usize % partitions
}
