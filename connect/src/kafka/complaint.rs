//! How a sink tells `status` what stops it.
//!
//! It has no PostgreSQL and may write to no topic, and ClickHouse is what refuses it. It may commit offsets, though,
//! and an offset has a note. The one that it uses is on the schemas topic, which the group does not consume.

use std::time::{Duration, SystemTime};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::{Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};
use tidemark_schemas::binding::Problem;

use super::{Kafka, PartitionReader, REQUEST_TIMEOUT};
use crate::{Result, unix_millis};

/// A sink that still fails repeats its complaint far sooner.
const LIFETIME: Duration = Duration::from_secs(15);
/// Of the cause, and of the mend. A broker takes 4 kB for a note.
const MAX_CHARACTERS: usize = 450;

#[derive(Serialize, Deserialize)]
struct Complaint {
    at: i64,
    #[serde(flatten)]
    problem: Problem,
}

impl Kafka {
    /// While the group has members, only one of them can do it. `member` is this sink's, if it has one.
    pub fn complain<C: ConsumerContext>(
        &self,
        member: Option<&BaseConsumer<C>>,
        problem: &Problem,
    ) -> Result<()> {
        let cut =
            |text: &str| text.chars().filter(|c| !c.is_control()).take(MAX_CHARACTERS).collect::<String>();
        let problem = Problem::new(cut(&problem.cause), cut(&problem.mend));
        let (topic, mut note) = (self.names().schemas_topic(), TopicPartitionList::new());
        // At the topic's end, so that no monitor sees a lag.
        let end = Offset::Offset(self.offsets(&topic, 0)?.1);
        let mut element = note.add_partition(&topic, 0);
        element.set_metadata(
            serde_json::json!(Complaint { at: unix_millis(SystemTime::now()), problem }).to_string(),
        );
        element.set_offset(end).map_err(|error| self.explain(&error))?;
        match member {
            Some(member) => member.commit(&note, CommitMode::Sync),
            None => PartitionReader::new(self)?.consumer.commit(&note, CommitMode::Sync),
        }
        .map_err(|error| self.explain(&error))
    }

    /// What a sink has lately failed over.
    pub fn complaint(&self) -> Result<Option<Problem>> {
        let (reader, mut wanted) = (PartitionReader::new(self)?, TopicPartitionList::new());
        wanted.add_partition(&self.names().schemas_topic(), 0);
        let found = reader
            .consumer
            .committed_offsets(wanted, REQUEST_TIMEOUT)
            .map_err(|error| reader.explain(&error))?;
        let complaint = found.elements().first().and_then(|note| serde_json::from_str(note.metadata()).ok());
        let is_recent = |complaint: &Complaint| {
            unix_millis(SystemTime::now()).abs_diff(complaint.at) < LIFETIME.as_millis() as u64
        };
        Ok(complaint.filter(is_recent).map(|complaint| complaint.problem))
    }
}
