//! Closes the holes that a clean pass began with.

use std::ops::{ControlFlow, Range};

use rdkafka::Message;
use tidemark_connect::clickhouse::Hole;
use tidemark_connect::kafka::{EventHeaders, Kafka, PartitionReader, Reach};
use tidemark_connect::{ErrorKind, Result};
use tidemark_rules::batching::KeyBudget;
use tidemark_rules::provenance::Provenance;
use tidemark_schemas::codec::key_from_record;

use crate::subject::Subject;

/// How many keys are queued at once, so that a live change never finds many ahead of it.
const CHUNK: usize = 5_000;

type Keys = Vec<Vec<String>>;

impl Subject<'_> {
    pub async fn close_holes(&self, holes: &[Hole]) -> Result<()> {
        if holes.is_empty() {
            return Ok(());
        }
        if let Some(endpoint) = self.kafka {
            let kafka = Kafka::new(endpoint)?;
            for hole in holes {
                match self.outrank_held_events(&kafka, hole).await {
                    Err(error) if error.kind == ErrorKind::Refused => {
                        tracing::warn!(
                            "a later replay may briefly show rows that were deleted in a hole: {error}"
                        )
                    }
                    outcome => outcome?,
                }
            }
        }
        let transaction = self.store.begin().await?;
        let after = holes.iter().map(|hole| hole.after).min().unwrap_or(0);
        transaction
            .doubt_archive(self.binding(), after, "and Kafka had lost events that may have been its rows'")
            .await?;
        transaction.commit().await?;
        // A key may have compared equal thanks to an event that is stored and not yet served. Pins below that
        // event would still lack what the hole lost.
        let mended_at = self.served(self.head().await?).await?.max(1);
        let closed: Vec<_> = holes.iter().map(|hole| Hole { mended_at, ..hole.clone() }).collect();
        self.clickhouse.write_holes(&closed).await
    }

    /// After a reset forward, Kafka still holds the hole's events. A row that was made and deleted among them
    /// compares equal, and a later replay would bring it back for a moment. A newer event prevents that.
    async fn outrank_held_events(&self, kafka: &Kafka, hole: &Hole) -> Result<()> {
        let topic = kafka.names().topic_of(self.table.schema());
        let located = (topic.clone(), hole.clone());
        let mut offsets = kafka.blocking(move |kafka| offsets_of(kafka, located.0, &located.1)).await?;
        while !offsets.is_empty() {
            let (topic, hole, unread) = (topic.clone(), hole.clone(), offsets.clone());
            let (mut keys, next) =
                kafka.blocking(move |kafka| first_keys(kafka, &topic, &hole, unread)).await?;
            keys.retain(|key| self.table.layout().key_from_text(key).is_ok());
            self.served(self.queue(Provenance::Repair, &keys).await?).await?;
            offsets.start = next;
        }
        Ok(())
    }
}

fn offsets_of(kafka: &Kafka, topic: String, hole: &Hole) -> Result<Range<i64>> {
    if hole.partition as usize >= kafka.require(std::slice::from_ref(&topic))?[&topic].partitions {
        return Ok(0..0);
    }
    let reader = PartitionReader::new(kafka)?;
    let end = reader.end(&topic, hole.partition, Reach::Decided)?;
    let offset_above = |seq: i64| reader.offset_of_seq(&topic, hole.partition, seq.saturating_add(1), end);
    Ok(offset_above(hole.after)?..offset_above(hole.through)?)
}

/// Also returns the offset to go on from.
fn first_keys(kafka: &Kafka, topic: &str, hole: &Hole, offsets: Range<i64>) -> Result<(Keys, i64)> {
    let (end, mut keys) = (offsets.end, Keys::new());
    let mut budget = KeyBudget::default();
    let next = PartitionReader::new(kafka)?.scan(topic, hole.partition, offsets, |message| {
        if EventHeaders::of(message).is_some_and(|headers| hole.span().holds(headers.seq)) {
            keys.extend(message.key().filter(|key| budget.admits(key)).and_then(key_from_record));
        }
        Ok(if keys.len() < CHUNK && !budget.is_spent() {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(message.offset() + 1)
        })
    })?;
    Ok((keys, next.unwrap_or(end)))
}
