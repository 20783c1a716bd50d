//! Tidemark's headers on a record, and whether the record is still what was written.

use std::ffi::{CStr, CString};
use std::sync::LazyLock;
use std::{ptr, slice};

use rdkafka::Message;
use rdkafka::bindings::{rd_kafka_header_get_last, rd_kafka_message_headers};
use rdkafka::message::{BorrowedMessage, Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;
use tidemark_rules::Seq;
use tidemark_schemas::records::{
    CHECKSUM_HEADER, PARKED_HEADER, PREVIOUS_HEADER, SEQ_HEADER, checksum, read_link,
};

/// What marks a record as one of the producer's events.
#[derive(Clone, Copy, Debug)]
pub struct EventHeaders<'a> {
    pub seq: Seq,
    pub previous: Seq,
    pub parked: Option<&'a [u8]>,
    /// Those of format 1 have none.
    pub has_checksum: bool,
}

/// The record fails its checksum, so nothing in it can be believed.
#[derive(Clone, Copy, Debug)]
pub struct Damaged;

impl<'a> EventHeaders<'a> {
    /// `None` for a record that is no event.
    pub fn checked(message: &'a BorrowedMessage<'_>) -> Result<Option<Self>, Damaged> {
        static NAMES: LazyLock<[CString; 4]> = LazyLock::new(|| {
            [SEQ_HEADER, PREVIOUS_HEADER, PARKED_HEADER, CHECKSUM_HEADER]
                .map(|name| CString::new(name).expect("it has no NUL"))
        });
        let [seq, previous, parked, sum] = NAMES.each_ref().map(|name| header(message, name));
        let (key, value) = (message.key().unwrap_or_default(), message.payload().unwrap_or_default());
        if sum.is_some_and(|sum| sum != checksum(key, value, [seq, previous, parked])) {
            return Err(Damaged);
        }
        let link = previous.zip(seq).and_then(|(previous, seq)| read_link(previous, seq));
        Ok(link.map(|(previous, seq)| Self { seq, previous, parked, has_checksum: sum.is_some() }))
    }

    /// `None` also for a damaged record.
    pub fn of(message: &'a BorrowedMessage<'_>) -> Option<Self> {
        Self::checked(message).ok()?
    }
}

/// A record with its checksum, after those of the seq, the previous seq and the reason for parking that it has.
pub fn summed_record<'a>(
    topic: &'a str,
    key: &'a [u8],
    value: Option<&'a [u8]>,
    own: [Option<&[u8]>; 3],
) -> BaseRecord<'a, [u8], [u8]> {
    let sum = checksum(key, value.unwrap_or_default(), own);
    let named = [SEQ_HEADER, PREVIOUS_HEADER, PARKED_HEADER].into_iter().zip(own);
    let headers = (named.filter(|(_, value)| value.is_some()).chain([(CHECKSUM_HEADER, Some(&sum[..]))]))
        .fold(OwnedHeaders::new_with_capacity(3), |all, (key, value)| all.insert(Header { key, value }));
    let mut record = BaseRecord::to(topic).key(key).headers(headers);
    record.payload = value;
    record
}

/// One for the only partition of a control topic.
pub fn control_record<'a>(topic: &'a str, key: &'a str, value: &'a [u8]) -> BaseRecord<'a, [u8], [u8]> {
    summed_record(topic, key.as_bytes(), Some(value), [None; 3]).partition(0)
}

/// The last header of this name. The crate's own iterator panics on a name that is not UTF-8, which anyone who
/// can write to the topic could send.
#[allow(unsafe_code)]
fn header<'a>(message: &'a BorrowedMessage<'_>, name: &CStr) -> Option<&'a [u8]> {
    let (mut headers, mut value, mut size) = (ptr::null_mut(), ptr::null(), 0);
    // SAFETY: the message owns its headers and their values, and nothing changes them while it is borrowed.
    unsafe {
        let is_found = rd_kafka_message_headers(message.ptr(), &mut headers) == NO_ERROR
            && rd_kafka_header_get_last(headers, name.as_ptr(), &mut value, &mut size) == NO_ERROR;
        (is_found && !value.is_null()).then(|| slice::from_raw_parts(value.cast(), size))
    }
}
