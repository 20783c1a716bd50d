//! The two control topics: manifests in one, schemas and the owner in the other.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use rdkafka::producer::{BaseProducer, Producer};
use serde::de::DeserializeOwned;
use tidemark_rules::Seq;
use tidemark_rules::ownership::Owner;
use tidemark_schemas::records::{self, MANIFEST_KEY, Manifest, OWNER_KEY, RecordError, SchemaRecord};
use tidemark_schemas::stream::StreamSchema;

use super::{Client, EventHeaders, Kafka, PartitionReader, REQUEST_TIMEOUT, Reach, Reporter, control_record};
use crate::{Error, Result};

/// Reading this many offsets costs less than another seek.
const SHORT_SCAN: i64 = 64;

/// What the schemas topic holds.
#[derive(Clone, Debug, Default)]
pub struct ControlRecords {
    pub owner: Option<Owner>,
    pub schemas: Vec<SchemaRecord>,
}

impl ControlRecords {
    pub fn latest(&self, stream: &str) -> Option<&StreamSchema> {
        let schemas = self.schemas.iter().map(|record| &record.schema);
        schemas.filter(|schema| schema.stream == stream).max_by_key(|schema| schema.rank())
    }
}

/// Passes over what is damaged or someone else wrote, and refuses what a later release did.
fn parse<T: DeserializeOwned>(message: &BorrowedMessage<'_>) -> Result<Option<T>> {
    if EventHeaders::checked(message).is_err() {
        tracing::error!(topic = message.topic(), offset = message.offset(), "passing over a damaged record");
        return Ok(None);
    }
    match records::from_json(message.payload().unwrap_or_default()) {
        Ok(record) => Ok(Some(record)),
        Err(error @ RecordError::Newer(_)) => Err(Error::refused(
            format!("a record in topic {}: {error}", message.topic()),
            "run the release that wrote it",
        )),
        Err(error) => {
            tracing::warn!(
                topic = message.topic(),
                offset = message.offset(),
                "passing over a record: {error}"
            );
            Ok(None)
        }
    }
}

pub fn parse_manifest(message: &BorrowedMessage<'_>) -> Result<Option<Manifest>> {
    if message.key() == Some(MANIFEST_KEY.as_bytes()) { parse(message) } else { Ok(None) }
}

impl PartitionReader {
    /// Hands over the manifests in the last `window` offsets, and in more if those hold none.
    pub fn recent_manifests(
        &self,
        mut window: i64,
        reach: Reach,
        mut each: impl FnMut(i64, Manifest),
    ) -> Result<()> {
        let topic = self.kafka.names().progress_topic();
        let end = self.end(&topic, 0, reach)?;
        let mut found = false;
        while !found && end > 0 {
            self.scan::<()>(&topic, 0, end - window..end, |message| {
                if let Some(manifest) = parse_manifest(message)? {
                    found = true;
                    each(message.offset(), manifest);
                }
                Ok(ControlFlow::Continue(()))
            })?;
            if window >= end {
                break;
            }
            window *= 16;
        }
        Ok(())
    }

    pub fn last_manifest(&self, reach: Reach) -> Result<Option<Manifest>> {
        let mut last = None;
        self.recent_manifests(16, reach, |_, manifest| last = Some(manifest))?;
        Ok(last)
    }

    /// The oldest manifest above `watermark` that compaction has left. Watermarks rise, so halving finds it.
    pub fn first_manifest_above(&self, watermark: Seq) -> Result<Option<Manifest>> {
        let topic = self.kafka.names().progress_topic();
        let first_above = |offsets, watermark| {
            self.scan(&topic, 0, offsets, |message| {
                let above = parse_manifest(message)?.filter(|manifest| manifest.watermark > watermark);
                Ok(above.map_or(ControlFlow::Continue(()), ControlFlow::Break))
            })
        };
        let end = self.end(&topic, 0, Reach::Decided)?;
        // It is usually among the last few, so the search goes back from the end before it halves.
        let (mut low, mut high, mut reach) = (0, end, SHORT_SCAN);
        while high - low > SHORT_SCAN {
            let middle = low.midpoint(high).max(high - reach);
            match first_above(middle..end, Seq::MIN)? {
                Some(manifest) if manifest.watermark <= watermark => low = middle,
                _ => (high, reach) = (middle, reach.saturating_mul(16)),
            }
        }
        first_above(low..end, watermark)
    }

    pub fn control_records(&self, reach: Reach) -> Result<ControlRecords> {
        let topic = self.kafka.names().schemas_topic();
        let mut found = ControlRecords::default();
        self.scan::<()>(&topic, 0, 0..self.end(&topic, 0, reach)?, |message| {
            match message.key() {
                Some(key) if key == OWNER_KEY.as_bytes() => {
                    found.owner = parse(message)?.or(found.owner.take())
                }
                Some(key) if key.starts_with(b"schema/") => found.schemas.extend(parse(message)?),
                _ => {}
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(found)
    }
}

impl Kafka {
    /// What the control topics hold, as far as they exist: the owner and the schemas, and the last manifest.
    pub fn history(&self) -> Result<(ControlRecords, Option<Manifest>)> {
        let existing = self.describe(&self.control_topics())?;
        let (mut control, mut manifest) = (ControlRecords::default(), None);
        if !existing.is_empty() {
            let reader = PartitionReader::new(self)?;
            if existing.contains_key(&self.names().schemas_topic()) {
                control = reader.control_records(Reach::Decided)?;
            }
            if existing.contains_key(&self.names().progress_topic()) {
                manifest = reader.last_manifest(Reach::Decided)?;
            }
        }
        Ok((control, manifest))
    }

    pub fn write_owner(&self, owner: &Owner) -> Result<()> {
        let reporter = self.endpoint.reporter();
        let config = self.endpoint.client_config(&[("acks", "all"), ("linger.ms", "0")]);
        let producer: Client<BaseProducer<Reporter>> = self.endpoint.open(&config, reporter.clone())?;
        let (topic, payload) = (self.names().schemas_topic(), records::to_json(owner));
        let before = self.offsets(&topic, 0)?.1;
        producer
            .send(control_record(&topic, OWNER_KEY, &payload))
            .map_err(|(error, _)| reporter.explain(&error))?;
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        while producer.in_flight_count() > 0 && Instant::now() < deadline {
            producer.poll(Duration::from_millis(2));
        }
        if self.offsets(&topic, 0)?.1 > before {
            Ok(())
        } else {
            Err(reporter.explain_code(None, &format!("cannot write to topic {topic}")))
        }
    }
}
