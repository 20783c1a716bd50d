//! Where Kafka is, the settings that every client shares, and how its errors are worded.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};
use secrecy::ExposeSecret;
use tidemark_schemas::names::Names;

use crate::config::{Config, Environment, KafkaConfig};
use crate::{Error, ErrorKind, Result};

const VARIABLE: &str = "TIDEMARK_KAFKA_BROKERS";
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Properties that a promise rests on, with their aliases.
const FIXED_PROPERTIES: [&str; 17] = [
    "acks",
    "request.required.acks",
    "allow.auto.create.topics",
    "auto.commit.enable",
    "auto.offset.reset",
    "bootstrap.servers",
    "metadata.broker.list",
    "delivery.report.only.error",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.idempotence",
    "enable.partition.eof",
    "group.id",
    "group.protocol",
    "isolation.level",
    "partition.assignment.strategy",
    "transactional.id",
];

pub(crate) fn check_settings(config: &KafkaConfig) -> Result<()> {
    for (name, value) in &config.properties {
        if FIXED_PROPERTIES.contains(&name.trim_start_matches("topic.")) {
            let cause = format!("Kafka property `{name}` is one that Tidemark's promises rest on");
            return Err(Error::refused(cause, "remove it from [kafka.properties]"));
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
    pub names: Names,
}

impl KafkaEndpoint {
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
        Ok(Self { brokers, properties: config.kafka.properties.clone(), names: config.names() })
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
        for (name, value) in shared.into_iter().chain(tuning.iter().copied()).chain(users) {
            config.set(name, value);
        }
        config.set_log_level(RDKafkaLogLevel::Warning);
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
            ("queued.max.messages.kbytes", "8192"),
            ("queued.min.messages", "20000"),
            ("fetch.max.bytes", "4194304"),
            ("fetch.queue.backoff.ms", "5"),
        ];
        self.client_config(&[&shared, tuning].concat())
    }

    pub fn reporter(&self) -> Reporter {
        Reporter { brokers: self.brokers.clone(), last: Arc::default() }
    }
}

/// Remembers what librdkafka reports on the side. A failed call often says only "transport failure" or "timed
/// out", while the reason went to a callback.
#[derive(Clone, Debug)]
pub struct Reporter {
    brokers: String,
    last: Arc<Mutex<Option<(Instant, String)>>>,
}

impl Reporter {
    fn remember(&self, reason: String) {
        *self.last.lock().unwrap_or_else(PoisonError::into_inner) = Some((Instant::now(), reason));
    }

    pub fn explain(&self, error: &KafkaError) -> Error {
        let code = match error {
            KafkaError::Transaction(error) => Some(error.code()),
            KafkaError::AdminOp(code) => Some(*code),
            KafkaError::ClientConfig(_, _, name, _) => {
                return Error::refused(
                    format!("librdkafka does not accept property `{name}`"),
                    "correct it under [kafka.properties]",
                );
            }
            error => error.rdkafka_error_code(),
        };
        self.explain_code(code, &error.to_string())
    }

    pub fn explain_code(&self, code: Option<RDKafkaErrorCode>, message: &str) -> Error {
        use RDKafkaErrorCode as Code;
        let last = self.last.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let reason = last
            .filter(|(at, _)| at.elapsed() < REQUEST_TIMEOUT * 3)
            .map(|(_, reason)| format!(" ({reason})"));
        let cause = format!("Kafka at {}: {message}{}", self.brokers, reason.unwrap_or_default());
        match code {
            Some(Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch) => {
                Error::superseded(format!("another producer has fenced this one: {cause}"))
            }
            Some(
                Code::TopicAuthorizationFailed
                | Code::GroupAuthorizationFailed
                | Code::ClusterAuthorizationFailed
                | Code::TransactionalIdAuthorizationFailed,
            ) => Error::refused(cause, "grant that to the pipeline's Kafka user"),
            Some(
                Code::InvalidReplicationFactor
                | Code::InvalidPartitions
                | Code::InvalidConfig
                | Code::PolicyViolation,
            ) => Error::refused(cause, "adjust the settings under [kafka]"),
            _ => Error::new(
                ErrorKind::Unavailable,
                cause,
                format!("check that it is running, and the addresses in {VARIABLE}"),
            ),
        }
    }
}

impl ClientContext for Reporter {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if !matches!(
            error.rdkafka_error_code(),
            Some(RDKafkaErrorCode::AllBrokersDown | RDKafkaErrorCode::PartitionEOF)
        ) {
            // Without the timings that librdkafka appends, one fault always reads the same.
            self.remember(reason.split(" (after ").next().unwrap_or(reason).to_owned());
        }
    }
}

impl ConsumerContext for Reporter {}

impl ProducerContext for Reporter {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.remember(error.to_string());
        }
    }
}

/// A client for questions about topics and offsets.
#[derive(Clone)]
pub struct Kafka {
    pub endpoint: KafkaEndpoint,
    /// Reads uncommitted, so that its end offsets lie past every open transaction.
    pub(super) inspector: Arc<BaseConsumer<Reporter>>,
}

impl Kafka {
    pub fn new(endpoint: &KafkaEndpoint) -> Result<Self> {
        let reporter = endpoint.reporter();
        let inspector = endpoint
            .client_config(&[("isolation.level", "read_uncommitted")])
            .create_with_context(reporter.clone());
        Ok(Self {
            endpoint: endpoint.clone(),
            inspector: Arc::new(inspector.map_err(|error| reporter.explain(&error))?),
        })
    }

    pub fn names(&self) -> &Names {
        &self.endpoint.names
    }

    /// Serves the callbacks that are waiting, so that the reporter knows what they say.
    pub(super) fn reporter(&self) -> &Reporter {
        for _ in 0..1000 {
            if self.inspector.poll(Duration::from_millis(1)).is_none() {
                break;
            }
        }
        self.inspector.context()
    }

    /// Runs `work` on a thread that may block.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let kafka = self.clone();
        match tokio::task::spawn_blocking(move || work(&kafka)).await {
            Ok(outcome) => outcome,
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
