//! Watches a trial's topics from outside, at little cost to the servers.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value as Json;

use crate::pipeline::variable;

/// As many as `tidemark init` gives a topic.
pub const PARTITIONS: i32 = 4;
const TIMEOUT: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(1800);

pub fn client_config() -> Result<ClientConfig> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", variable("TIDEMARK_KAFKA_BROKERS")?).set("enable.metrics.push", "false");
    Ok(config)
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let began = std::time::Instant::now();
    while !holds().await? {
        ensure!(began.elapsed() < PATIENCE, "waited in vain until {what}");
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
    Ok(())
}

/// The topics whose names start with the trial's, and the group `NAME.sink` that reads them.
pub struct Topics {
    name: String,
    consumer: BaseConsumer,
}

impl Topics {
    pub fn of(name: &str) -> Result<Self> {
        let mut config = client_config()?;
        config.set("group.id", format!("{name}.sink")).set("enable.auto.commit", "false");
        Ok(Self {
            name: name.to_owned(),
            consumer: config.set("isolation.level", "read_committed").create()?,
        })
    }

    fn admin() -> Result<AdminClient<DefaultClientContext>> {
        Ok(client_config()?.create()?)
    }

    pub async fn create(&self, suffix: &str) -> Result<String> {
        let topic = format!("{}.{suffix}", self.name);
        let new = NewTopic::new(&topic, PARTITIONS, TopicReplication::Fixed(1));
        for outcome in Self::admin()?.create_topics([&new], &AdminOptions::new()).await? {
            outcome.map_err(|(topic, code)| anyhow!("cannot create {topic}: {code}"))?;
        }
        Ok(topic)
    }

    /// Every partition, of the data topics alone or of all.
    pub fn partitions(&self, with_control: bool) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for topic in self.consumer.fetch_metadata(None, TIMEOUT)?.topics() {
            let suffix = topic.name().strip_prefix(&self.name).and_then(|rest| rest.strip_prefix('.'));
            if suffix.is_some_and(|suffix| with_control || !suffix.starts_with('_')) {
                list.add_partition_range(topic.name(), 0, topic.partitions().len() as i32 - 1);
            }
        }
        Ok(list)
    }

    /// The sum of the partitions' end offsets.
    pub fn written(&self, partitions: &TopicPartitionList) -> Result<i64> {
        let mut ends = partitions.clone();
        ends.set_all_offsets(Offset::End)?;
        Ok(sum(&self.consumer.offsets_for_times(ends, TIMEOUT)?))
    }

    /// Returns once the group has committed all that is there now, but for `markers` offsets in each partition.
    pub async fn until_consumed(&self, markers: i64) -> Result<()> {
        let partitions = self.partitions(false)?;
        let end = self.written(&partitions)? - markers * partitions.count() as i64;
        let committed = || self.consumer.committed_offsets(partitions.clone(), TIMEOUT);
        until("the topics were consumed", async || Ok(sum(&committed()?) >= end)).await
    }

    /// A member that has gone without a word would keep the next from reading until its session ends.
    pub async fn until_group_is_empty(&self) -> Result<()> {
        let name = format!("{}.sink", self.name);
        until("the group was empty", async || {
            let groups = self.consumer.fetch_group_list(Some(&name), TIMEOUT)?;
            Ok(groups.groups().iter().all(|group| matches!(group.state(), "Empty" | "Dead")))
        })
        .await
    }

    /// Returns once a manifest has the watermark that `needed` gives. That is `None` while it is unknown.
    pub async fn until_published(&self, needed: impl AsyncFn() -> Result<Option<i64>>) -> Result<()> {
        let mut progress = TopicPartitionList::new();
        progress.add_partition_offset(&format!("{}._progress", self.name), 0, Offset::Beginning)?;
        self.consumer.assign(&progress)?;
        let (mut published, mut target) = (None, None);
        until("all was published", async || {
            if target.is_none() {
                target = needed().await?;
            }
            while let Some(record) = self.consumer.poll(Duration::ZERO) {
                published =
                    serde_json::from_slice::<Json>(record?.payload().unwrap_or_default())?["watermark"]
                        .as_i64();
            }
            Ok(target.is_some() && published >= target)
        })
        .await?;
        Ok(self.consumer.unassign()?)
    }

    pub async fn delete(&self) -> Result<()> {
        let partitions = self.partitions(true)?;
        let elements = partitions.elements();
        let names: Vec<_> =
            elements.iter().filter(|first| first.partition() == 0).map(|first| first.topic()).collect();
        if !names.is_empty() {
            Self::admin()?.delete_topics(&names, &AdminOptions::new()).await?;
        }
        Ok(())
    }
}

fn sum(offsets: &TopicPartitionList) -> i64 {
    offsets.elements().iter().filter_map(|element| element.offset().to_raw()).map(|raw| raw.max(0)).sum()
}
