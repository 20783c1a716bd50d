//! Words Kafka's errors. A failed call often says only "transport failure" or "timed out", while the reason
//! went to a callback.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};

use super::client::VARIABLE;
use super::security::Security;
use crate::{Error, ErrorKind, Result, Server};

/// librdkafka repeats an unchanged reason only every 30 seconds.
const REMEMBER: Duration = Duration::from_secs(45);
const HUNG_UP: &str = "Disconnected";
const GRANT: &str = "grant this stage's Kafka user the ACLs that docs/security.md lists";

#[derive(Default)]
struct Heard {
    reason: Option<(Instant, String)>,
    /// Kept apart, so that the noise of another address or broker does not hide it.
    refusal: Option<(Instant, Error)>,
    are_all_down: bool,
    callbacks: u64,
}

fn recent<T: Clone>(heard: &Option<(Instant, T)>) -> Option<T> {
    heard.clone().filter(|(at, _)| at.elapsed() < REMEMBER).map(|(_, what)| what)
}

/// Remembers what librdkafka reports on the side.
#[derive(Clone)]
pub struct Reporter {
    brokers: String,
    security: Arc<Security>,
    heard: Arc<Mutex<Heard>>,
}

impl Reporter {
    pub(super) fn new(brokers: &str, security: &Arc<Security>) -> Self {
        Self { brokers: brokers.to_owned(), security: security.clone(), heard: Arc::default() }
    }

    fn heard(&self) -> MutexGuard<'_, Heard> {
        self.heard.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn callbacks(&self) -> u64 {
        self.heard().callbacks
    }

    /// A request was answered, so what went wrong before explains nothing that follows.
    pub(super) fn forget(&self) {
        *self.heard() = Heard::default();
    }

    /// Fails, once, when every broker is down and one has refused us or hung up, and whenever there is no token to
    /// log in with: more waiting would not help.
    pub(super) fn check_not_shut_out(&self) -> Result<()> {
        let mut heard = self.heard();
        let was_turned_away = recent(&heard.refusal).is_some()
            || recent(&heard.reason).is_some_and(|reason| reason.contains(HUNG_UP));
        let is_shut_out = was_turned_away && std::mem::take(&mut heard.are_all_down);
        drop(heard);
        let is_shut_out =
            is_shut_out || self.security.tokens.as_ref().is_some_and(|tokens| tokens.have_failed());
        if is_shut_out { Err(self.explain_code(None, "no broker keeps a connection open")) } else { Ok(()) }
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
            KafkaError::ClientCreation(why) => {
                return Error::refused(
                    format!("librdkafka cannot start: {why}"),
                    "correct [kafka.properties]",
                );
            }
            error => error.rdkafka_error_code(),
        };
        self.explain_code(code, &error.to_string())
    }

    pub fn explain_code(&self, code: Option<RDKafkaErrorCode>, message: &str) -> Error {
        use RDKafkaErrorCode as Code;
        let heard = self.heard();
        let (reason, refusal) = (recent(&heard.reason).unwrap_or_default(), recent(&heard.refusal));
        // Without a token nothing else can work, whatever a broker has said.
        let refusal = self.security.tokens.as_ref().and_then(|tokens| tokens.lack()).or(refusal);
        let cause = if reason.is_empty() { message.to_owned() } else { format!("{message} ({reason})") };
        let unavailable = |mend| Error::new(ErrorKind::Unavailable, &cause, mend);
        let error = match (code, refusal) {
            (Some(Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch), _) => {
                Error::superseded(format!("another producer has fenced this one: {cause}"))
            }
            (
                Some(
                    Code::TopicAuthorizationFailed
                    | Code::GroupAuthorizationFailed
                    | Code::ClusterAuthorizationFailed
                    | Code::TransactionalIdAuthorizationFailed,
                ),
                _,
            ) => Error::refused(&cause, GRANT),
            (
                Some(
                    Code::InvalidReplicationFactor
                    | Code::InvalidPartitions
                    | Code::InvalidConfig
                    | Code::PolicyViolation,
                ),
                _,
            ) => Error::refused(&cause, "adjust the settings under [kafka]"),
            (_, Some(refusal)) => refusal,
            _ if reason.contains("authorization failed") => Error::refused(&cause, GRANT),
            // A TLS alert, read as a length, is an "Invalid response size".
            _ if [HUNG_UP, "SSL", "Invalid response size"].iter().any(|mark| reason.contains(mark)) => {
                unavailable(self.security.mend_for_hang_up())
            }
            _ => unavailable(format!("check that it is running, and the addresses in {VARIABLE}")),
        };
        error.during(format!("Kafka at {}", self.brokers)).at(Server::Kafka)
    }

    fn remember(&self, reason: &str) {
        // Without the timings that librdkafka appends, one fault always reads the same.
        let reason = reason.split(" (after ").next().unwrap_or(reason);
        let refusal = self.security.refusal(reason);
        let mut heard = self.heard();
        match refusal {
            Some(refusal) => heard.refusal = Some((Instant::now(), refusal)),
            None => heard.reason = Some((Instant::now(), reason.to_owned())),
        }
    }
}

impl ClientContext for Reporter {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        self.heard().callbacks += 1;
        // A broker that hangs up is only logged, and is never an error.
        if facility == "FAIL" && message.contains(HUNG_UP) {
            self.remember(message.split_once("]: ").map_or(message, |(_, reason)| reason));
        }
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.heard().callbacks += 1;
        match error.rdkafka_error_code() {
            Some(RDKafkaErrorCode::AllBrokersDown) => self.heard().are_all_down = true,
            Some(RDKafkaErrorCode::PartitionEOF) => {}
            _ => self.remember(reason),
        }
    }
}

impl ConsumerContext for Reporter {}

impl ProducerContext for Reporter {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.remember(&error.to_string());
        }
    }
}
