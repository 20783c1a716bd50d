//! What the reader needs to know about the streams and their topics, worked out once for each change.

use std::collections::BTreeMap;

use foldhash::HashMap;
use tidemark_connect::Result;
use tidemark_connect::kafka::TopicInfo;
use tidemark_connect::postgres::RowReader;
use tidemark_control::Survey;
use tidemark_rules::provenance::Provenance;
use tidemark_schemas::archive::Places;
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::codec::{key_from_record, key_text};
use tidemark_schemas::postgres::outbox::PageQuery;
use tidemark_schemas::records::partition_of;

use crate::stage::Producer;

/// What Kafka said of the pipeline's topics when the term began.
#[derive(Clone, Debug, PartialEq)]
pub struct Topics {
    pub info: BTreeMap<String, TopicInfo>,
    pub max_bytes: BTreeMap<String, usize>,
}

impl Topics {
    pub async fn read(producer: &Producer, names: Vec<String>) -> Result<Self> {
        let max_bytes = producer.kafka.check_topics(&names).await?;
        Ok(Self { info: producer.kafka.blocking(move |kafka| kafka.require(&names)).await?, max_bytes })
    }

    pub fn names(&self) -> Vec<String> {
        self.info.keys().cloned().collect()
    }
}

pub struct StreamPlan {
    pub rows: RowReader,
    /// The bytes before each event. Empty if the stream is unregistered.
    pub frame: Vec<u8>,
    /// If it has an archive.
    pub places: Option<Places>,
    partitions: usize,
    pub topic_max_bytes: usize,
    pub blocked: Option<Problem>,
    /// Why the registry has not given its schema a frame.
    pub unregistered: Option<Problem>,
}

impl StreamPlan {
    pub fn binding(&self) -> &Binding {
        &self.rows.binding
    }

    /// By the table's own key, so that the tombstone of a row that `order_by` moves comes before the row.
    pub fn partition_of(&self, record_key: &[u8]) -> usize {
        let layout = &self.binding().schema.layout;
        let identity = || {
            let parts = key_from_record(record_key)?;
            Some(key_text(
                &layout.identity.iter().map(|place| parts.get(*place)).collect::<Option<Vec<_>>>()?,
            ))
        };
        let identity = (layout.order_by > 0).then(identity).flatten();
        partition_of(identity.as_ref().map_or(record_key, String::as_bytes), self.partitions)
    }
}

pub struct Plan {
    pub survey: Survey,
    pub topics: Topics,
    /// In the survey's order.
    pub streams: Vec<StreamPlan>,
    pub page: PageQuery,
    /// The streams that each value of the outbox's stream column stands for.
    by_outbox_value: HashMap<String, (Vec<usize>, Option<Provenance>)>,
    every_stream: Vec<usize>,
}

impl Plan {
    /// `frames` are in the survey's order.
    pub fn new(
        producer: &Producer,
        survey: Survey,
        topics: Topics,
        frames: Vec<Result<Vec<u8>, Problem>>,
    ) -> Result<Self> {
        let bindings: Vec<_> = survey.streams.iter().map(|stream| stream.binding()).collect();
        let mut by_outbox_value = HashMap::default();
        let provenances = match survey.outbox.mapping {
            None => Provenance::ALL.map(Some).to_vec(),
            Some(_) => vec![None],
        };
        for (index, binding) in bindings.iter().enumerate() {
            for &provenance in &provenances {
                let value =
                    format!("{}{}", binding.spec.outbox_value(), provenance.map_or("", Provenance::suffix));
                by_outbox_value.entry(value).or_insert((Vec::new(), provenance)).0.push(index);
            }
        }
        let max_row_bytes = producer.config.producer.max_row_bytes.as_u64() as usize;
        let streams = survey.streams.iter().zip(frames).map(|(stream, frame)| {
            let topic = producer.kafka.names().topic_of(&stream.binding().schema);
            // Its rows must not be read as they were, even if the pause has ended since the survey.
            let is_unfollowed = matches!(stream.change, Ok(Some(_)));
            let unfollowed =
                || Problem::new("its table has changed during a pause", "it resumes in a moment");
            StreamPlan {
                rows: RowReader::new(stream.binding().clone(), max_row_bytes),
                unregistered: frame.as_ref().err().cloned(),
                frame: frame.unwrap_or_default(),
                places: Places::of(stream.binding()),
                partitions: topics.info[&topic].partitions,
                topic_max_bytes: topics.max_bytes[&topic],
                blocked: stream.blocked().cloned().or_else(|| is_unfollowed.then(unfollowed)),
            }
        });
        Ok(Self {
            streams: streams.collect(),
            page: survey.outbox.page(&bindings)?,
            every_stream: (0..bindings.len()).collect(),
            by_outbox_value,
            topics,
            survey,
        })
    }

    /// The same plan over a newer survey, or `None` if the events would look different.
    pub fn refreshed(&self, producer: &Producer, survey: Survey) -> Result<Option<Self>> {
        if survey.schemas() != self.survey.schemas()
            || survey.outbox.sequence_oid != self.survey.outbox.sequence_oid
        {
            return Ok(None);
        }
        let frame = |stream: &StreamPlan| stream.unregistered.clone().map_or(Ok(stream.frame.clone()), Err);
        let frames = self.streams.iter().map(frame).collect();
        Self::new(producer, survey, self.topics.clone(), frames).map(Some)
    }

    /// The streams that an outbox row is a change to, and who queued it.
    pub fn streams_of(&self, outbox_value: Option<&str>) -> (&[usize], Option<Provenance>) {
        if self.survey.outbox.mapping.as_ref().is_some_and(|mapping| mapping.stream.is_none()) {
            return (&self.every_stream, None);
        }
        outbox_value
            .and_then(|value| self.by_outbox_value.get(value))
            .map_or((&[], None), |(streams, by)| (streams, *by))
    }
}
