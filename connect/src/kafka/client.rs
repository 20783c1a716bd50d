//! Where Kafka is, and the settings that every client shares.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::metadata::Metadata;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use secrecy::ExposeSecret;
use tidemark_schemas::names::Names;

use super::security::Security;
use super::{Client, Reporter};
use crate::config::{Config, Environment, KafkaConfig};
use crate::{Error, Result, Server};

pub(super) const VARIABLE: &str = "TIDEMARK_KAFKA_BROKERS";
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for a broker to refuse a connection. librdkafka would go on trying for the whole timeout.
pub(super) const FIRST_TRY: Duration = Duration::from_secs(1);
pub const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(30);

/// Properties that a promise rests on, with their aliases.
const FIXED_PROPERTIES: [&str; 19] = [
    "acks",
    "request.required.acks",
    "allow.auto.create.topics",
    "auto.commit.enable",
    "auto.offset.reset",
    "bootstrap.servers",
    "metadata.broker.list",
    // A follower that lags would end a scan short of the last manifest.
    "client.rack",
    "delivery.report.only.error",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.idempotence",
    "enable.partition.eof",
    "group.id",
    "group.protocol",
    "isolation.level",
    "partition.assignment.strategy",
    "test.mock.num.brokers",
    "transactional.id",
];

/// The file is shared more widely than secrets are.
const SECRET_PROPERTIES: [(&str, &str); 3] = [
    ("sasl.password", "TIDEMARK_KAFKA_PASSWORD"),
    ("ssl.key.password", "TIDEMARK_KAFKA_KEY_PASSWORD"),
    ("ssl.key.pem", "TIDEMARK_KAFKA_KEY"),
];

pub(crate) fn check_settings(config: &KafkaConfig) -> Result<()> {
    for (name, value) in &config.properties {
        if FIXED_PROPERTIES.contains(&name.trim_start_matches("topic.")) {
            let cause = format!("Kafka property `{name}` is one that Tidemark's promises rest on");
            return Err(Error::refused(cause, "remove it from [kafka.properties]"));
        }
        if let Some((_, variable)) = SECRET_PROPERTIES.iter().find(|(secret, _)| secret == name) {
            let mend = format!("remove it from [kafka.properties], and set {variable} or {variable}_FILE");
            return Err(Error::refused(format!("Kafka property `{name}` is a secret"), mend));
        }
        if name.contains("sasl.oauthbearer.") {
            let mend =
                format!("remove it from [kafka.properties], and use the {}_ variables", super::oauth::PREFIX);
            return Err(Error::refused(format!("Kafka property `{name}` has no effect"), mend));
        }
        if ClientConfig::new().set(name, value).create_native_config().is_err() {
            let cause = format!("librdkafka does not accept property `{name}`, or not with that value");
            return Err(Error::refused(cause, "check it against librdkafka's CONFIGURATION.md"));
        }
    }
    if config.topic.get("cleanup.policy").is_some_and(|policy| policy.contains("compact")) {
        return Err(Error::refused(
            "a compacted data topic would look full of holes",
            "remove `cleanup.policy` from [kafka.topic]",
        ));
    }
    Ok(())
}

#[derive(Clone)]
pub struct KafkaEndpoint {
    brokers: String,
    properties: BTreeMap<String, String>,
    pub(super) security: Arc<Security>,
    pub names: Names,
}

impl KafkaEndpoint {
    /// For a stage or a command that can do without it. `None` only if no brokers are set.
    pub fn if_configured(config: &Config) -> Result<Option<Self>> {
        Environment.optional(VARIABLE)?.map(|_| Self::from_environment(config)).transpose()
    }

    pub fn from_environment(config: &Config) -> Result<Self> {
        let example = "host1:9092,host2:9092";
        let brokers = Environment.required(VARIABLE, example)?.expose_secret().replace(' ', "");
        let is_address = |broker: &str| {
            let (host, port) = broker.rsplit_once(':').unwrap_or((broker, "9092"));
            !host.is_empty() && !host.contains(['@', '/']) && port.parse::<u16>().is_ok()
        };
        if !brokers.split(',').all(is_address) {
            let mend = format!("write it like {example}, with no scheme and no credentials");
            return Err(Error::refused(format!("{VARIABLE} is not a list of brokers"), mend));
        }
        let mut properties = config.kafka.properties.clone();
        let security = Arc::new(Security::from_environment(&properties)?);
        // An alias, which would race with the name that `security` uses.
        properties.remove("sasl.mechanisms");
        Ok(Self { brokers, properties, security, names: config.names() })
    }

    pub fn shown(&self) -> &str {
        &self.brokers
    }

    /// `tuning` gives way to the user's properties. Those that a promise rests on cannot be among them.
    pub fn client_config(&self, tuning: &[(&str, &str)]) -> ClientConfig {
        let shared = [
            ("bootstrap.servers", &*self.brokers),
            ("client.id", "tidemark"),
            ("allow.auto.create.topics", "false"),
            ("socket.nagle.disable", "true"),
            ("socket.keepalive.enable", "true"),
            ("reconnect.backoff.max.ms", "1000"),
            ("enable.metrics.push", "false"),
        ];
        let mut config = ClientConfig::new();
        let users = self.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let security = self.security.properties.iter().map(|(name, value)| (*name, value.expose_secret()));
        for (name, value) in shared.into_iter().chain(tuning.iter().copied()).chain(users).chain(security) {
            config.set(name, value);
        }
        config.set_log_level(RDKafkaLogLevel::Info);
        config
    }

    /// A consumer that sees committed records only, and commits no offset by itself.
    pub fn consumer_config(&self, tuning: &[(&str, &str)]) -> ClientConfig {
        let group = self.names.sink_group();
        let shared = [
            ("group.id", &*group),
            ("isolation.level", "read_committed"),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("auto.offset.reset", "earliest"),
            // Together these bound what is held in memory ahead of the reader.
            ("queued.max.messages.kbytes", "4096"),
            ("queued.min.messages", "8000"),
            ("fetch.max.bytes", "2097152"),
            ("fetch.queue.backoff.ms", "2"),
        ];
        self.client_config(&[&shared, tuning].concat())
    }

    pub fn reporter(&self) -> Reporter {
        Reporter::new(&self.brokers, &self.security)
    }
}

/// A client for questions about topics and offsets.
#[derive(Clone)]
pub struct Kafka {
    pub endpoint: KafkaEndpoint,
    /// Reads uncommitted, so that its end offsets lie past every open transaction.
    pub(super) inspector: Arc<Client<BaseConsumer<Reporter>>>,
}

impl Kafka {
    pub fn new(endpoint: &KafkaEndpoint) -> Result<Self> {
        let config = endpoint.client_config(&[("isolation.level", "read_uncommitted")]);
        Ok(Self {
            endpoint: endpoint.clone(),
            inspector: Arc::new(endpoint.open(&config, endpoint.reporter())?),
        })
    }

    /// Starts over from the bootstrap addresses. A client that was told of no brokers at all, as a fenced broker
    /// tells it, forgets every address and never connects again.
    pub async fn reconnect(&mut self) -> Result<()> {
        let old = std::mem::replace(self, Self::new(&self.endpoint)?);
        // Awaited, because a client that is still closing when the process exits can crash it.
        _ = tokio::task::spawn_blocking(move || drop(old)).await;
        Ok(())
    }

    pub fn names(&self) -> &Names {
        &self.endpoint.names
    }

    /// Serves the callbacks that are waiting, so that the reporter knows what they say.
    pub(super) fn reporter(&self) -> &Reporter {
        let reporter = self.inspector.context();
        serve_callbacks(&self.inspector, || reporter.callbacks());
        reporter
    }

    pub(super) fn explain(&self, error: &KafkaError) -> Error {
        self.reporter().explain(error)
    }

    /// Of one topic, or of all that this user may see.
    pub(super) fn metadata(&self, topic: Option<&str>) -> Result<Metadata> {
        self.inspector.fetch_metadata(topic, FIRST_TRY).or_else(|_| {
            self.reporter().check_not_shut_out()?;
            self.inspector
                .fetch_metadata(topic, REQUEST_TIMEOUT - FIRST_TRY)
                .map_err(|error| self.explain(&error))
        })
    }

    /// The ids of those that are up.
    pub(super) fn brokers(&self) -> Result<Vec<i32>> {
        let metadata = self.metadata(Some(&self.names().progress_topic()))?;
        Ok(metadata.brokers().iter().map(|broker| broker.id()).collect())
    }

    /// Runs `work` on a thread that may block.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let kafka = self.clone();
        match tokio::task::spawn_blocking(move || work(&kafka)).await {
            Ok(outcome) => outcome.map_err(|error| error.at(Server::Kafka)),
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(_) => Err(Error::superseded("the process is shutting down")),
        }
    }

    /// A partition's first offset, and the one past its last record, committed or not.
    pub fn offsets(&self, topic: &str, partition: i32) -> Result<(i64, i64)> {
        let offsets = self.inspector.fetch_watermarks(topic, partition, REQUEST_TIMEOUT);
        offsets.map_err(|error| self.reporter().explain(&error).during(format!("topic {topic}")))
    }
}

/// Polls until `served`, which counts the client's callbacks, stands still.
pub(super) fn serve_callbacks<C: ConsumerContext>(client: &BaseConsumer<C>, served: impl Fn() -> u64) {
    for _ in 0..1000 {
        let before = served();
        client.poll(Duration::from_millis(1));
        if served() == before {
            break;
        }
    }
}

/// An offset for each topic and partition.
pub(super) type Offsets = BTreeMap<(String, i32), i64>;

/// Where each partition ends at the client's isolation level, with one request to each broker.
pub(super) fn end_offsets(
    client: &BaseConsumer<Reporter>,
    partitions: impl Iterator<Item = (String, i32)>,
) -> KafkaResult<Offsets> {
    let mut wanted = TopicPartitionList::new();
    for (topic, partition) in partitions {
        wanted.add_partition_offset(&topic, partition, Offset::End)?;
    }
    if wanted.count() == 0 {
        return Ok(Offsets::new());
    }
    let mut ends = Offsets::new();
    for end in client.offsets_for_times(wanted, REQUEST_TIMEOUT)?.elements() {
        end.error()?;
        ends.insert((end.topic().to_owned(), end.partition()), end.offset().to_raw().unwrap_or(0));
    }
    Ok(ends)
}
