//! Creates, checks and deletes topics. One that already exists is checked and never altered.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::{Kafka, REQUEST_TIMEOUT, Reporter};
use crate::config::Config;
use crate::{Error, Result};

/// Room for a record's key and headers, and for Avro's lengths, above the row limit.
const RECORD_HEADROOM: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicKind {
    Data,
    /// Manifests or schemas: one partition, compacted and never expired.
    Control,
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT * 2)).operation_timeout(Some(REQUEST_TIMEOUT))
}

impl Kafka {
    pub fn control_topics(&self) -> Vec<String> {
        vec![self.names().progress_topic(), self.names().schemas_topic()]
    }

    /// The control topics, and those of `streams`.
    pub fn topics<'a>(&self, streams: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        self.control_topics()
            .into_iter()
            .chain(streams.into_iter().map(|stream| self.names().topic(stream)))
            .collect()
    }

    fn kind_of(&self, topic: &str) -> TopicKind {
        if self.control_topics().iter().any(|control| control == topic) {
            TopicKind::Control
        } else {
            TopicKind::Data
        }
    }

    fn admin(&self) -> Result<AdminClient<Reporter>> {
        self.endpoint
            .client_config(&[])
            .create_with_context(self.endpoint.reporter())
            .map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &KafkaError) -> Error {
        self.reporter().explain(error)
    }

    /// Creates those of `topics` that are missing, and returns their names.
    pub async fn create_topics(&self, topics: &[String], config: &Config) -> Result<Vec<String>> {
        let wanted = topics.to_vec();
        let existing = self.blocking(move |kafka| kafka.describe(&wanted)).await?;
        let missing: Vec<String> =
            topics.iter().filter(|topic| !existing.contains_key(*topic)).cloned().collect();
        if missing.is_empty() {
            return Ok(missing);
        }
        let max_bytes = (config.producer.max_row_bytes.as_u64() + RECORD_HEADROOM).to_string();
        let mut data = BTreeMap::from([("cleanup.policy", "delete"), ("max.message.bytes", &max_bytes)]);
        data.extend(config.kafka.topic.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let control = BTreeMap::from([("cleanup.policy", "compact"), ("segment.bytes", "67108864")]);
        let new_topic = |topic| {
            let is_data = self.kind_of(topic) == TopicKind::Data;
            let (partitions, settings) =
                if is_data { (config.kafka.partitions, &data) } else { (1, &control) };
            let new = NewTopic::new(
                topic,
                partitions,
                TopicReplication::Fixed(config.kafka.replication_factor.unwrap_or(-1)),
            );
            settings.iter().fold(new, |new, (name, value)| new.set(name, value))
        };
        let new_topics: Vec<_> = missing.iter().map(String::as_str).map(new_topic).collect();
        let created = self
            .admin()?
            .create_topics(&new_topics, &options())
            .await
            .map_err(|error| self.explain(&error))?;
        self.check_results(created, RDKafkaErrorCode::TopicAlreadyExists, "create")?;

        // The controller answers before every broker knows of the topic, and a broker names a partition's leader
        // before that has opened its log.
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        loop {
            let wanted = missing.clone();
            let are_ready = move |kafka: &Self| {
                kafka.require(&wanted)?;
                wanted.iter().try_for_each(|topic| kafka.offsets(topic, 0).map(drop))
            };
            match self.blocking(are_ready).await {
                Err(_) if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(20)).await,
                outcome => return outcome.map(|()| missing),
            }
        }
    }

    fn check_results(
        &self,
        results: Vec<Result<String, (String, RDKafkaErrorCode)>>,
        harmless: RDKafkaErrorCode,
        verb: &str,
    ) -> Result<()> {
        match results.into_iter().filter_map(Result::err).find(|(_, code)| *code != harmless) {
            Some((topic, code)) => {
                Err(self.reporter().explain_code(Some(code), &format!("cannot {verb} topic {topic}: {code}")))
            }
            None => Ok(()),
        }
    }

    pub async fn delete_topics(&self, topics: &[String]) -> Result<()> {
        let names: Vec<&str> = topics.iter().map(String::as_str).collect();
        let deleted =
            self.admin()?.delete_topics(&names, &options()).await.map_err(|error| self.explain(&error))?;
        self.check_results(deleted, RDKafkaErrorCode::UnknownTopicOrPartition, "delete")
    }

    /// Refuses topics that would break a promise, and returns each one's `max.message.bytes`.
    pub async fn check_topics(&self, topics: &[String]) -> Result<BTreeMap<String, usize>> {
        let wanted = topics.to_vec();
        let described = self.blocking(move |kafka| kafka.require(&wanted)).await?;
        let resources: Vec<_> = topics.iter().map(|topic| ResourceSpecifier::Topic(topic)).collect();
        let admin = self.admin()?;
        let configs =
            admin.describe_configs(&resources, &options()).await.map_err(|error| self.explain(&error))?;
        // Dropping it waits up to 100 ms for its thread, which a standby that takes over cannot spare.
        tokio::task::spawn_blocking(move || drop(admin));
        let mut limits = BTreeMap::new();
        for (topic, config) in topics.iter().zip(configs) {
            let config = config.map_err(|code| self.explain(&KafkaError::AdminOp(code)))?;
            let setting = |name: &str| config.get(name).and_then(|entry| entry.value.clone());
            let (Some(policy), Some(limit)) = (
                setting("cleanup.policy"),
                setting("max.message.bytes").and_then(|limit| limit.parse().ok()),
            ) else {
                return Err(Error::refused(
                    format!("the settings of topic {topic} cannot be read"),
                    "grant DescribeConfigs on it to this stage's Kafka user",
                ));
            };
            let kind = self.kind_of(topic);
            let needed = if kind == TopicKind::Data { "delete" } else { "compact" };
            if policy != needed {
                return Err(Error::refused(
                    format!("topic {topic} has cleanup.policy={policy}"),
                    format!("set cleanup.policy={needed} on it"),
                ));
            }
            if kind == TopicKind::Control && described[topic].partitions != 1 {
                return Err(Error::refused(
                    format!("topic {topic} has several partitions"),
                    "delete it and run `tidemark init`",
                ));
            }
            limits.insert(topic.clone(), limit);
        }
        Ok(limits)
    }
}
