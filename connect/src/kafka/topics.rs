//! The pipeline's topics: their kinds, their settings, and deleting them.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, ConfigEntry, ConfigSource, ResourceSpecifier};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use tidemark_schemas::stream::StreamSchema;

use super::admin::Settings;
use super::describe::all_of;
use super::{Client, Kafka, REQUEST_TIMEOUT, Reporter};
use crate::{Error, Result};

pub(super) const MAX_BYTES: &str = "max.message.bytes";

#[derive(Clone)]
pub(super) struct TopicState {
    pub replicas: i32,
    pub max_bytes: usize,
    /// Those in effect.
    pub settings: Settings,
    /// Those that are set on the topic itself.
    pub overrides: Settings,
}

fn settings<'a>(entries: impl IntoIterator<Item = &'a ConfigEntry>) -> Settings {
    entries.into_iter().filter_map(|entry| Some((entry.name.clone(), entry.value.clone()?))).collect()
}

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
    pub fn topics<'a>(&self, streams: impl IntoIterator<Item = &'a StreamSchema>) -> Vec<String> {
        self.control_topics()
            .into_iter()
            .chain(streams.into_iter().map(|it| self.names().topic_of(it)))
            .collect()
    }

    pub(super) fn kind_of(&self, topic: &str) -> TopicKind {
        if self.control_topics().iter().any(|control| control == topic) {
            TopicKind::Control
        } else {
            TopicKind::Data
        }
    }

    fn admin(&self) -> Result<Client<AdminClient<Reporter>>> {
        self.endpoint.open(&self.endpoint.client_config(&[]), self.endpoint.reporter())
    }

    /// How long the topic may keep what is written now: a segment stays open, and then ages. `None` is for good.
    pub async fn longest_stay(&self, topic: &str) -> Result<Option<Duration>> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        let Some(state) = self.inspect(&[topic.to_owned()]).await?.remove(topic) else {
            return Ok(Some(Duration::ZERO));
        };
        let age = |name: &str| state.settings.get(name)?.parse().ok().map(Duration::from_millis);
        Ok(age("retention.ms")
            .map(|kept| kept + age("segment.ms").unwrap_or_default())
            .filter(|stay| *stay < CENTURY))
    }

    pub async fn delete_topics(&self, topics: &[String]) -> Result<()> {
        let names: Vec<&str> = topics.iter().map(String::as_str).collect();
        let deleted =
            self.admin()?.delete_topics(&names, &options()).await.map_err(|error| self.explain(&error))?;
        let mut failures = deleted.into_iter().filter_map(Result::err);
        match failures.find(|(_, code)| *code != RDKafkaErrorCode::UnknownTopicOrPartition) {
            Some((topic, code)) => {
                Err(self.reporter().explain_code(Some(code), &format!("cannot delete topic {topic}: {code}")))
            }
            None => Ok(()),
        }
    }

    /// A resource that this user may not describe has no entries.
    async fn entries(&self, resources: &[ResourceSpecifier<'_>]) -> Result<Vec<Vec<ConfigEntry>>> {
        if resources.is_empty() {
            return Ok(Vec::new());
        }
        let admin = self.admin()?;
        let configs =
            admin.describe_configs(resources, &options()).await.map_err(|error| self.explain(&error))?;
        // Dropping it waits up to 100 ms for its thread, which a standby that takes over cannot spare.
        tokio::task::spawn_blocking(move || drop(admin));
        let entries = configs.into_iter().map(|config| Ok(config?.entries));
        entries.collect::<Result<_, _>>().map_err(|code| self.explain(&KafkaError::AdminOp(code)))
    }

    /// One broker's settings. Most users may not read them, and get none.
    pub(super) async fn broker_settings(&self) -> Result<Settings> {
        let broker = self.blocking(Self::brokers).await?.first().copied().map(ResourceSpecifier::Broker);
        Ok(settings(self.entries(broker.as_slice()).await.unwrap_or_default().iter().flatten()))
    }

    /// Those of `topics` that exist. Refuses one that would break a promise.
    pub(super) async fn inspect(&self, topics: &[String]) -> Result<BTreeMap<String, TopicState>> {
        let wanted = topics.to_vec();
        let described = self.blocking(move |kafka| kafka.describe_replicas(&wanted)).await?;
        let resources: Vec<_> = described.keys().map(|topic| ResourceSpecifier::Topic(topic)).collect();
        let mut states = BTreeMap::new();
        for ((topic, (info, replicas)), entries) in described.iter().zip(self.entries(&resources).await?) {
            let overrides =
                settings(entries.iter().filter(|entry| entry.source == ConfigSource::DynamicTopic));
            let settings = settings(&entries);
            let (Some(policy), Some(max_bytes)) = (
                settings.get("cleanup.policy"),
                settings.get(MAX_BYTES).and_then(|limit| limit.parse().ok()),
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
            if kind == TopicKind::Control && info.partitions != 1 {
                return Err(Error::refused(
                    format!("topic {topic} has several partitions"),
                    "delete it and run `tidemark init`",
                ));
            }
            states.insert(topic.clone(), TopicState { replicas: *replicas, max_bytes, settings, overrides });
        }
        Ok(states)
    }

    /// Refuses topics that are missing or would break a promise, and returns each one's `max.message.bytes`.
    pub async fn check_topics(&self, topics: &[String]) -> Result<BTreeMap<String, usize>> {
        let states = all_of(topics, self.inspect(topics).await?)?;
        Ok(states.into_iter().map(|(topic, state)| (topic, state.max_bytes)).collect())
    }
}
