//! The pipeline's topics as any Kafka client sees them, decoded by `apache-avro`. All of it blocks.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value;
use fastrand::Rng;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{Headers, OwnedMessage};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value as Json;

use super::history::{Event, Manifest};

/// Passed over, since `apache-avro` has a fingerprint of its own for a schema with a logical type.
const FRAME_BYTES: usize = 10;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Topics {
    pub brokers: String,
    pub pipeline: String,
}

impl Topics {
    /// It is of the sinks' group, and never joins it.
    fn consumer(&self) -> Result<BaseConsumer> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("group.id", format!("{}.sink", self.pipeline));
        config.set("isolation.level", "read_committed").set("enable.auto.commit", "false");
        config.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10");
        Ok(config.set("reconnect.backoff.max.ms", "500").create()?)
    }

    fn beginnings(&self, consumer: &BaseConsumer, suffix: &str) -> Result<TopicPartitionList> {
        let (topic, mut all) = (format!("{}.{suffix}", self.pipeline), TopicPartitionList::new());
        for partition in consumer.fetch_metadata(Some(&topic), PATIENCE)?.topics()[0].partitions() {
            all.add_partition_offset(&topic, partition.id(), Offset::Beginning)?;
        }
        ensure!(all.count() > 0, "topic {topic} has no partitions");
        Ok(all)
    }

    fn records(&self, suffix: &str) -> Result<Vec<OwnedMessage>> {
        let (consumer, began) = (self.consumer()?, Instant::now());
        let partitions = self.beginnings(&consumer, suffix)?;
        consumer.assign(&partitions)?;
        let (mut records, mut ended) = (Vec::new(), HashSet::new());
        while ended.len() < partitions.count() {
            ensure!(began.elapsed() < PATIENCE, "topic {suffix} could not be read to its end");
            match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(record)) => records.push(record.detach()),
                Some(Err(KafkaError::PartitionEOF(partition))) => _ = ended.insert(partition),
                _ => {}
            }
        }
        Ok(records)
    }

    pub fn manifests(&self) -> Result<Vec<Manifest>> {
        let manifest = |record: &OwnedMessage| {
            let json: Json = serde_json::from_slice(record.payload()?).ok()?;
            let (epoch, watermark) = (json["epoch"].as_i64()?, json["watermark"].as_i64()?);
            let [settled, consistent] = ["settled", "consistent"].map(|field| json["extent"][field].as_i64());
            Some(Manifest {
                epoch,
                watermark,
                settled: settled.unwrap_or(watermark),
                consistent,
                sent_at: record.timestamp().to_millis()?,
            })
        };
        self.records("_progress")?
            .iter()
            .map(|record| manifest(record).context("a manifest is unreadable"))
            .collect()
    }

    pub fn events(&self, stream: &str) -> Result<Vec<Event>> {
        let avro = |record: &OwnedMessage| {
            let json = serde_json::from_slice::<Json>(record.payload()?).ok()?;
            json.get("avro").filter(|_| json["schema"]["stream"] == stream).cloned()
        };
        let schema = self.records("_schemas")?.iter().find_map(avro).context("no schema was published")?;
        let schema = Schema::parse(schema)?;
        let reader = GenericDatumReader::builder(&schema).build()?;
        let event = |record: &OwnedMessage| {
            let mut body = record
                .payload()
                .and_then(|value| value.get(FRAME_BYTES..))
                .context("an event has no value")?;
            let value = reader.read_value(&mut body)?;
            decode(record, &value).with_context(|| format!("{value:?} is not an event of this stream"))
        };
        self.records(stream)?.iter().map(event).collect()
    }

    /// Moves each of the group's offsets back to a random place, as Kafka's own tool does: by a commit, which the
    /// broker refuses while the group has a member.
    pub fn rewind(&self, random: &mut Rng) -> Result<()> {
        let (consumer, began) = (self.consumer()?, Instant::now());
        let mut attempt = || -> Result<()> {
            let committed = consumer.committed_offsets(self.beginnings(&consumer, "items")?, PATIENCE)?;
            let mut earlier = TopicPartitionList::new();
            for old in committed.elements() {
                let offset = random.i64(0..=old.offset().to_raw().unwrap_or(0).max(0));
                earlier.add_partition_offset(old.topic(), old.partition(), Offset::Offset(offset))?;
            }
            Ok(consumer.commit(&earlier, CommitMode::Sync)?)
        };
        while let Err(error) = attempt() {
            if began.elapsed() > PATIENCE {
                bail!("the offsets could not be reset: {error}");
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(())
    }
}

fn decode(record: &OwnedMessage, value: &Value) -> Option<Event> {
    let Value::Record(fields) = value else { return None };
    let field = |name: &str| {
        fields.iter().find(|(field, _)| field == name).map(|(_, value)| match value {
            Value::Union(_, value) => &**value,
            value => value,
        })
    };
    let long = |name| if let Value::Long(number) = field(name)? { Some(*number) } else { None };
    let header = |name: &str| {
        let text = record.headers()?.iter().find(|header| header.key == name)?.value?;
        str::from_utf8(text).ok()?.parse::<i64>().ok()
    };
    let (seq, key) = (long("_seq")?, long("id")?);
    let is_consistent = header("tidemark.seq")? == seq && record.key()? == format!("[\"{key}\"]").as_bytes();
    is_consistent.then_some(Event {
        partition: record.partition(),
        seq,
        previous: header("tidemark.prev")?,
        key,
        is_tombstone: *field("_deleted")? == Value::Boolean(true),
        value: long("value"),
    })
}
