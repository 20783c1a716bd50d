//! Turns a row of PostgreSQL's binary values into the Avro body of an event.

use std::sync::Arc;

use serde::Serializer;
use tidemark_rules::Seq;
use tidemark_rules::provenance::Provenance;

use super::postgres::{self, Elements};
use super::{CodecError, Liveness, Result, avro};
use crate::stream::{Column, StreamSchema};
use crate::types::{ColumnType, Kind};
use crate::value::Value;

/// A key as Kafka records, reports and commands show it: a JSON array of its columns' text forms.
pub fn key_text<S: AsRef<str>>(parts: &[S]) -> String {
    let mut text = Vec::new();
    put_key_text(&mut text, parts);
    String::from_utf8(text).expect("JSON is UTF-8")
}

pub fn put_key_text<S: AsRef<str>>(out: &mut Vec<u8>, parts: &[S]) {
    let mut json = serde_json::Serializer::new(out);
    json.collect_seq(parts.iter().map(AsRef::as_ref)).expect("a vector accepts every write");
}

/// Reads what [`key_text`] writes.
pub fn key_from_record(key: &[u8]) -> Option<Vec<String>> {
    serde_json::from_slice(key).ok()
}

/// What an event says of itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stamp {
    pub seq: Seq,
    /// Microseconds since 1970. An adopted outbox may have no time.
    pub queued_at: Option<i64>,
    /// `None` with an adopted outbox, which has no place for it.
    pub provenance: Option<Provenance>,
}

impl From<Seq> for Stamp {
    fn from(seq: Seq) -> Self {
        Self { seq, ..Self::default() }
    }
}

#[derive(Clone, Debug)]
pub struct EventEncoder {
    schema: Arc<StreamSchema>,
}

/// Column `n` of a row, or `None` where it is NULL.
pub trait Fields<'a>: Fn(usize) -> Option<&'a [u8]> {}
impl<'a, F: Fn(usize) -> Option<&'a [u8]>> Fields<'a> for F {}

impl EventEncoder {
    pub fn new(schema: Arc<StreamSchema>) -> Self {
        Self { schema }
    }

    /// Appends the key's fields, with which every event starts.
    pub fn key<'a>(&self, fields: impl Fields<'a>, out: &mut Vec<u8>) -> Result<()> {
        for (index, column) in self.schema.key.iter().enumerate() {
            avro::put_value(out, &key_value(column, fields(index))?);
        }
        Ok(())
    }

    /// The same from the key's text. `None` if that cannot be carried, and part of it is then left behind.
    pub fn key_from_text(&self, parts: &[&str], out: &mut Vec<u8>) -> Option<()> {
        for (column, text) in self.schema.key.iter().zip(parts) {
            avro::put_value(out, &Value::from_text(text, column.kind())?);
        }
        Some(())
    }

    /// Appends what [`key_text`] gives for the key.
    pub fn record_key<'a>(&self, fields: impl Fields<'a>, out: &mut Vec<u8>) -> Result<()> {
        for (index, column) in self.schema.key.iter().enumerate() {
            out.push(if index == 0 { b'[' } else { b',' });
            let written = match (key_value(column, fields(index))?, column.kind()) {
                (Value::Int(value), Kind::Int64) => {
                    [b"\"", itoa::Buffer::new().format(value).as_bytes(), b"\""]
                        .iter()
                        .for_each(|part| out.extend_from_slice(part));
                    continue;
                }
                (value, kind) => serde_json::to_writer(&mut *out, &value.to_text(kind)),
            };
            written.expect("a vector accepts every write");
        }
        out.push(b']');
        Ok(())
    }

    /// Completes an event, after its key, with the row's other columns.
    pub fn row<'a>(&self, fields: impl Fields<'a>, stamp: impl Into<Stamp>, out: &mut Vec<u8>) -> Result<()> {
        for (index, column) in self.schema.values.iter().enumerate() {
            put_column(column.column_type, fields(index), out)
                .map_err(|error| error.in_column(&column.name))?;
        }
        put_marks(stamp.into(), Liveness::Live, None, out);
        Ok(())
    }

    /// Completes an event, after its key, as a tombstone.
    pub fn tombstone(&self, stamp: impl Into<Stamp>, out: &mut Vec<u8>) {
        self.schema.values.iter().for_each(|_| avro::put_present(out, false));
        put_marks(stamp.into(), Liveness::Deleted, None, out);
    }

    /// Completes an event, after its key, for a live row whose values cannot be carried.
    pub fn parked(&self, stamp: impl Into<Stamp>, reason: &str, out: &mut Vec<u8>) {
        self.schema.values.iter().for_each(|_| avro::put_present(out, false));
        put_marks(stamp.into(), Liveness::Live, Some(reason), out);
    }
}

fn put_marks(stamp: Stamp, liveness: Liveness, parked: Option<&str>, out: &mut Vec<u8>) {
    avro::put_long(out, stamp.seq);
    out.push((liveness == Liveness::Deleted).into());
    avro::put_present(out, parked.is_some());
    if let Some(reason) = parked {
        avro::put_value(out, &Value::Bytes(reason.as_bytes().into()));
    }
    avro::put_present(out, stamp.queued_at.is_some());
    stamp.queued_at.into_iter().for_each(|micros| avro::put_long(out, micros));
    avro::put_present(out, stamp.provenance.is_some());
    if let Some(provenance) = stamp.provenance {
        avro::put_value(out, &Value::Bytes(provenance.origin().as_bytes().into()));
    }
}

fn key_value<'a>(column: &Column, raw: Option<&'a [u8]>) -> Result<Value<'a>> {
    let value = match raw {
        Some(raw) => postgres::value(column.kind(), raw),
        None => Err(CodecError::CannotHold("NULL")),
    };
    value.map_err(|error| error.in_column(&column.name))
}

fn put_column(column_type: ColumnType, raw: Option<&[u8]>, out: &mut Vec<u8>) -> Result<()> {
    avro::put_present(out, raw.is_some());
    let count = match (column_type, raw) {
        (ColumnType::Required(_), None) => return Err(CodecError::CannotHold("NULL")),
        (_, None) => return Ok(()),
        (ColumnType::Required(kind) | ColumnType::Nullable(kind), Some(raw)) => {
            avro::put_value(out, &postgres::value(kind, raw)?);
            return Ok(());
        }
        (ColumnType::Array(kind), Some(raw)) => {
            let mut elements = Elements::new(raw)?;
            avro::put_long(out, elements.count as i64);
            for _ in 0..elements.count {
                put_column(ColumnType::Nullable(kind), elements.read()?, out)?;
            }
            elements.count
        }
        (ColumnType::Vector, Some(raw)) => {
            let floats = postgres::vector(raw)?;
            avro::put_long(out, floats.len() as i64);
            out.extend(floats.iter().flat_map(|float| u32::from_be_bytes(*float).to_le_bytes()));
            floats.len()
        }
    };
    // An empty array's count has already served as its end.
    if count > 0 {
        avro::put_long(out, 0);
    }
    Ok(())
}
