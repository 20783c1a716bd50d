//! A topic's id, which tells it from an earlier one of the same name. The `rdkafka` crate has no safe call
//! for it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::time::Duration;

use rdkafka::bindings as sys;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode;

use super::{Kafka, REQUEST_TIMEOUT};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicInfo {
    pub id: String,
    pub partitions: usize,
}

/// Long enough for a broker to refuse a connection. librdkafka would go on trying for the whole timeout.
const FIRST_TRY: Duration = Duration::from_secs(1);

type Failure = (RDKafkaErrorCode, String);

impl Kafka {
    /// Those of `topics` that exist.
    pub fn describe(&self, topics: &[String]) -> Result<BTreeMap<String, TopicInfo>> {
        let described = match self.describe_within(topics, FIRST_TRY) {
            Err((RDKafkaErrorCode::OperationTimedOut, _)) => {
                self.reporter().check_not_shut_out()?;
                self.describe_within(topics, REQUEST_TIMEOUT - FIRST_TRY)
            }
            described => described,
        };
        let reporter = self.reporter();
        described
            .inspect(|_| reporter.forget())
            .map_err(|(code, message)| reporter.explain_code(Some(code), &message))
    }

    fn describe_within(
        &self,
        topics: &[String],
        timeout: Duration,
    ) -> Result<BTreeMap<String, TopicInfo>, Failure> {
        let names: Vec<CString> =
            topics.iter().filter_map(|topic| CString::new(topic.as_str()).ok()).collect();
        let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
        let client = self.inspector.client().native_ptr();
        // SAFETY: `client` lives as long as `self`, and librdkafka copies the names. Each object that is made here
        // is destroyed once, and the event only after `read` has copied what it needs.
        unsafe {
            let queue = sys::rd_kafka_queue_new(client);
            let collection =
                sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            let options = sys::rd_kafka_AdminOptions_new(
                client,
                sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS,
            );
            let mut message = [0; 128];
            let timeout = timeout.as_millis() as i32;
            sys::rd_kafka_AdminOptions_set_request_timeout(
                options,
                timeout,
                message.as_mut_ptr(),
                message.len(),
            );
            sys::rd_kafka_DescribeTopics(client, collection, options, queue);
            let event = sys::rd_kafka_queue_poll(queue, timeout + REQUEST_TIMEOUT.as_millis() as i32);
            let described = read(event);
            if !event.is_null() {
                sys::rd_kafka_event_destroy(event);
            }
            sys::rd_kafka_AdminOptions_destroy(options);
            sys::rd_kafka_TopicCollection_destroy(collection);
            sys::rd_kafka_queue_destroy(queue);
            described
        }
    }

    /// All of `topics`, or an error that names one that is missing.
    pub fn require(&self, topics: &[String]) -> Result<BTreeMap<String, TopicInfo>> {
        let found = self.describe(topics)?;
        match topics.iter().find(|topic| !found.contains_key(*topic)) {
            Some(topic) => Err(Error::new(
                ErrorKind::Refused,
                format!("Kafka has no topic {topic}"),
                "run `tidemark init`",
            )),
            None => Ok(found),
        }
    }
}

/// # Safety
///
/// `event` is null, or the live result of a `DescribeTopics` call.
unsafe fn read(event: *mut sys::rd_kafka_event_t) -> Result<BTreeMap<String, TopicInfo>, Failure> {
    if event.is_null() {
        return Err((RDKafkaErrorCode::OperationTimedOut, "it did not answer in time".to_owned()));
    }
    // SAFETY: every pointer below is owned by the event, and librdkafka gives each array's length.
    unsafe {
        let text = |pointer: *const c_char| CStr::from_ptr(pointer).to_string_lossy().into_owned();
        match sys::rd_kafka_event_error(event).into() {
            RDKafkaErrorCode::NoError => {}
            code => return Err((code, text(sys::rd_kafka_event_error_string(event)))),
        }
        let mut count = 0;
        let topics = sys::rd_kafka_DescribeTopics_result_topics(
            sys::rd_kafka_event_DescribeTopics_result(event),
            &raw mut count,
        );
        let mut found = BTreeMap::new();
        for topic in (0..count).map(|index| *topics.add(index)) {
            let name = text(sys::rd_kafka_TopicDescription_name(topic));
            // This takes a null pointer for no error.
            match sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic)).into() {
                RDKafkaErrorCode::NoError => {}
                RDKafkaErrorCode::UnknownTopicOrPartition => continue,
                code => return Err((code, format!("topic {name}: {code}"))),
            }
            let mut partitions = 0;
            sys::rd_kafka_TopicDescription_partitions(topic, &raw mut partitions);
            let id = text(sys::rd_kafka_Uuid_base64str(sys::rd_kafka_TopicDescription_topic_id(topic)));
            found.insert(name, TopicInfo { id, partitions });
        }
        Ok(found)
    }
}
