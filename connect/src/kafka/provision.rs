//! Works out how to make the topics that are missing, by asking the broker what it would accept, and makes them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;

use super::admin::{Failure, Settings, Shape};
use super::client::end_offsets;
use super::durability::{MIN_IN_SYNC, default_min_in_sync, min_in_sync, safest};
use super::topics::{MAX_BYTES, TopicState};
use super::{Kafka, TopicKind};
use crate::config::Config;
use crate::{Error, ErrorKind, Result};

/// Room for a record's key and headers, and for Avro's lengths, above the row limit.
const RECORD_HEADROOM: u64 = 1 << 20;
/// How closely a broker's limit on `max.message.bytes` is found.
const SIZE_STEP: u64 = 64 << 10;
const DEFAULT_REPLICAS: i32 = 3;
/// A controller refuses a request that is too large, and a broker opens its new logs one after another.
const PARTITIONS_AT_ONCE: usize = 128;
const OPENING_TIMEOUT: Duration = Duration::from_secs(120);

/// Topics that the broker has said it would create.
pub struct NewTopics(Vec<(Vec<String>, Shape)>);

impl NewTopics {
    /// Gives those of them that are `small` one partition.
    pub fn with_small(self, small: &[String]) -> Self {
        let split = |(names, shape): (Vec<String>, Shape)| {
            let (small, large) = names.into_iter().partition(|topic| small.contains(topic));
            [(large, shape.clone()), (small, Shape { partitions: 1, ..shape })]
        };
        Self(self.0.into_iter().flat_map(split).collect())
    }

    /// The `max.message.bytes` of the data topics, if there are any and it is not left to the broker.
    pub fn max_record_bytes(&self) -> Option<usize> {
        self.0.iter().find_map(|(_, shape)| shape.settings.get(MAX_BYTES)?.parse().ok())
    }
}

/// What is asked for where the file is silent. It gives way to whatever the broker allows.
struct Preferences {
    replicas: Option<i32>,
    /// Those of the pipeline's existing topics, or `None` for a new pipeline.
    inherited: Option<Settings>,
    brokers_min_in_sync: i32,
}

impl Preferences {
    fn settings(&self, replicas: Option<i32>) -> Settings {
        self.inherited.clone().unwrap_or_else(|| {
            let wanted = replicas.map(default_min_in_sync).filter(|wanted| *wanted > 1);
            let setting =
                |wanted: i32| (MIN_IN_SYNC.to_owned(), wanted.max(self.brokers_min_in_sync).to_string());
            wanted.map(setting).into_iter().collect()
        })
    }
}

fn with(shape: &Shape, name: &str, value: impl ToString) -> Shape {
    let mut shape = shape.clone();
    shape.settings.insert(name.to_owned(), value.to_string());
    shape
}

fn chunks<'a>(topics: &'a [String], shape: &Shape) -> impl Iterator<Item = &'a [String]> + use<'a> {
    topics.chunks((PARTITIONS_AT_ONCE / shape.partitions as usize).max(1))
}

impl Kafka {
    /// Changes nothing. Fails if one of `topics` exists and is unfit, or is missing and cannot be created.
    pub async fn plan_topics(&self, topics: &[String], config: &Config) -> Result<NewTopics> {
        let existing = self.inspect(topics).await?;
        let missing: Vec<_> = topics.iter().filter(|topic| !existing.contains_key(*topic)).cloned().collect();
        if missing.is_empty() {
            return Ok(NewTopics(Vec::new()));
        }
        let (preferences, config) = (self.preferences(&existing).await?, config.clone());
        self.blocking(move |kafka| {
            let mut planned = Vec::new();
            for kind in [TopicKind::Control, TopicKind::Data] {
                let names: Vec<_> =
                    missing.iter().filter(|topic| kafka.kind_of(topic) == kind).cloned().collect();
                let Some(first) = names.first() else { continue };
                let shape = kafka.negotiate(first, &config, &preferences)?;
                for chunk in chunks(&names, &shape) {
                    kafka.create(chunk, &shape, true).map_err(|failure| kafka.explain_creation(failure))?;
                }
                planned.push((names, shape));
            }
            Ok(NewTopics(planned))
        })
        .await
    }

    /// A new topic is as durable as the pipeline's others, so that neither kind gets ahead of the other.
    async fn preferences(&self, existing: &BTreeMap<String, TopicState>) -> Result<Preferences> {
        if let Some(replicas) = existing.values().map(|topic| topic.replicas).max() {
            let inherited = Some(safest(existing.values().map(|topic| &topic.overrides)));
            return Ok(Preferences { replicas: Some(replicas), inherited, brokers_min_in_sync: 1 });
        }
        let broker = self.broker_settings().await?;
        let default = broker.get("default.replication.factor").and_then(|replicas| replicas.parse().ok());
        let replicas = default.max(Some(DEFAULT_REPLICAS));
        Ok(Preferences { replicas, inherited: None, brokers_min_in_sync: min_in_sync(&broker) })
    }

    /// Starts from what is required, and adds each preference that the broker accepts. Hosted services limit or
    /// forbid settings, and say so only in words of their own.
    fn negotiate(&self, topic: &str, config: &Config, preferences: &Preferences) -> Result<Shape> {
        let (file, is_data) = (&config.kafka, self.kind_of(topic) == TopicKind::Data);
        let trial = |shape: &Shape| self.create(&[topic.to_owned()], shape, true);
        let accepts = |shape: &Shape| match trial(shape) {
            Ok(()) => Ok(true),
            Err((
                Code::PolicyViolation
                | Code::InvalidConfig
                | Code::InvalidReplicationFactor
                | Code::InvalidRequest,
                _,
            )) => Ok(false),
            Err(failure) => Err(self.explain_creation(failure)),
        };
        let (partitions, mut settings, policy) = match is_data {
            true => (file.partitions, file.topic.clone(), "delete"),
            false => (1, safest([&file.topic]), "compact"),
        };
        settings.entry("cleanup.policy".to_owned()).or_insert_with(|| policy.to_owned());
        let replicas = file.replication_factor.or(preferences.replicas);
        let required = Shape { partitions, replicas: file.replication_factor, settings };
        let mut shape = Shape { replicas, ..required.clone() };
        if !accepts(&shape)? {
            trial(&required).map_err(|failure| self.explain_creation(failure))?;
            shape = required;
        }

        let mut preferred = preferences.settings(shape.replicas);
        // More than there are replicas would refuse every write.
        if shape.replicas.is_some_and(|replicas| min_in_sync(&preferred) > replicas) {
            preferred.remove(MIN_IN_SYNC);
        }
        if !is_data {
            preferred.insert("segment.bytes".to_owned(), "67108864".to_owned());
        }
        for (name, value) in preferred {
            let richer = with(&shape, &name, value);
            if !shape.settings.contains_key(&name) && accepts(&richer)? {
                shape = richer;
            }
        }
        if is_data && !shape.settings.contains_key(MAX_BYTES) {
            let wanted = config.producer.max_row_bytes.as_u64() + RECORD_HEADROOM;
            if let Some(bytes) = largest(wanted, |bytes| accepts(&with(&shape, MAX_BYTES, bytes)))? {
                shape = with(&shape, MAX_BYTES, bytes);
            }
        }
        Ok(shape)
    }

    fn explain_creation(&self, (code, message): Failure) -> Error {
        let mut error = self.reporter().explain_code(Some(code), &message);
        // Our names are valid, which leaves only this reason.
        if code == Code::InvalidTopic {
            error.kind = ErrorKind::Refused;
            error.problem.mend =
                "Kafka takes `.` and `_` in a topic's name for the same character: choose another \
                                  `name` for the stream or the pipeline, or delete the other topic"
                    .to_owned();
        }
        error
    }

    /// Returns once each partition takes requests. `created` hears of each topic.
    pub async fn create_topics(
        &self,
        topics: NewTopics,
        created: impl Fn(&str) + Send + 'static,
    ) -> Result<()> {
        self.blocking(move |kafka| {
            for (names, shape) in &topics.0 {
                for chunk in chunks(names, shape) {
                    kafka.create(chunk, shape, false).map_err(|failure| kafka.explain_creation(failure))?;
                    chunk.iter().for_each(|topic| created(topic));
                    kafka.wait_until_open(chunk)?;
                }
            }
            Ok(())
        })
        .await
    }

    /// The controller answers before every broker knows of a topic, and a broker names a partition's leader before
    /// that has opened its log.
    fn wait_until_open(&self, topics: &[String]) -> Result<()> {
        let ask = || {
            let described = self.require(topics)?;
            let partitions = (described.iter()).flat_map(|(topic, info)| {
                (0..info.partitions as i32).map(|partition| (topic.clone(), partition))
            });
            end_offsets(&self.inspector, partitions).map(drop).map_err(|error| self.explain(&error))
        };
        let deadline = Instant::now() + OPENING_TIMEOUT;
        loop {
            match ask() {
                Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
                outcome => return outcome,
            }
        }
    }
}

/// `wanted`, or else the largest multiple of [`SIZE_STEP`] below it that is accepted.
fn largest(wanted: u64, accepts: impl Fn(u64) -> Result<bool>) -> Result<Option<u64>> {
    if accepts(wanted)? {
        return Ok(Some(wanted));
    }
    let (mut accepted, mut refused) = (0, wanted.div_ceil(SIZE_STEP));
    while refused - accepted > 1 {
        let middle = accepted.midpoint(refused);
        *(if accepts(middle * SIZE_STEP)? { &mut accepted } else { &mut refused }) = middle;
    }
    Ok((accepted > 0).then_some(accepted * SIZE_STEP))
}
