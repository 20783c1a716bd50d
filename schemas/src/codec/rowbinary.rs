//! ClickHouse's RowBinary, for the rows of a stream's table.
//!
//! A stored row is the key, the values, then `_seq`, `_offset`, `_deleted` and `_check`.

use std::sync::Arc;

use ethnum::I256;
use tidemark_rules::Seq;
use tidemark_rules::comparison::{Copied, Digest};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_128;

use super::reader::{Reader, put_varint};
use super::{CodecError, Result};
use crate::clickhouse::dialect::Dialect;
use crate::clickhouse::{MARKS, derived};
use crate::fit::Measure;
use crate::stream::StreamSchema;
use crate::types::{ColumnType, Kind};
use crate::value::Value;

/// The bytes of one value, unless it states its own length.
#[inline]
pub(super) fn width(kind: Kind) -> Option<usize> {
    Some(match kind {
        Kind::Bool => 1,
        Kind::Int16 => 2,
        Kind::Int32 | Kind::Float32 | Kind::Date | Kind::Decimal { precision: ..=9, .. } => 4,
        Kind::Int64 | Kind::Float64 | Kind::Time | Kind::Timestamp | Kind::TimestampTz => 8,
        Kind::Decimal { precision: ..=18, .. } => 8,
        Kind::Uuid | Kind::Decimal { precision: ..=38, .. } => 16,
        Kind::Decimal { .. } => 32,
        Kind::Text | Kind::Bytes => return None,
    })
}

pub(super) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// Opens a `RowBinaryWithNamesAndTypes` body, for columns given by name and type.
pub(super) fn header_of(columns: &[(&str, impl AsRef<str>)]) -> Vec<u8> {
    let mut out = Vec::new();
    put_varint(&mut out, columns.len() as u64);
    columns.iter().for_each(|(name, _)| put_bytes(&mut out, name.as_bytes()));
    columns.iter().for_each(|(_, kind)| put_bytes(&mut out, kind.as_ref().as_bytes()));
    out
}

/// Copying a fixed length and cutting it is cheaper than a call to `memcpy`.
#[inline]
fn put_low_bytes<const N: usize>(out: &mut Vec<u8>, number: [u8; N], kind: Kind) {
    let end = out.len() + width(kind).unwrap_or(N);
    out.extend_from_slice(&number);
    out.truncate(end);
}

#[inline(always)]
pub(super) fn put_value(out: &mut Vec<u8>, value: &Value<'_>, kind: Kind) {
    match value {
        Value::Bool(value) => out.push((*value).into()),
        Value::Int(value) => put_low_bytes(out, value.to_le_bytes(), kind),
        Value::Float32(value) => out.extend(value.to_le_bytes()),
        Value::Float64(value) => out.extend(value.to_le_bytes()),
        Value::Decimal(value) => put_low_bytes(out, value.to_le_bytes(), kind),
        Value::Bytes(bytes) => put_bytes(out, bytes),
        Value::Uuid(value) => {
            let (high, low) = value.as_u64_pair();
            out.extend([high.to_le_bytes(), low.to_le_bytes()].as_flattened());
        }
    }
}

/// NULL where the type has it, else the type's zero.
pub(super) fn put_absent(out: &mut Vec<u8>, column_type: ColumnType) {
    match column_type {
        ColumnType::Nullable(_) => out.push(1),
        ColumnType::Required(kind) => out.resize(out.len() + width(kind).unwrap_or(1), 0),
        ColumnType::Array(_) | ColumnType::Vector => out.push(0),
    }
}

#[inline(always)]
pub(super) fn raw<'a>(reader: &mut Reader<'a>, kind: Kind) -> Result<&'a [u8]> {
    let length = match width(kind) {
        Some(width) => width,
        None => reader.varint().and_then(|length| reader.bounded(length))?,
    };
    reader.take(length)
}

pub(super) fn value<'a>(reader: &mut Reader<'a>, kind: Kind) -> Result<Value<'a>> {
    let raw = raw(reader, kind)?;
    let signed = || {
        let mut whole = [if raw.last().is_some_and(|byte| *byte >= 0x80) { 0xff } else { 0 }; 32];
        whole[..raw.len()].copy_from_slice(raw);
        I256::from_le_bytes(whole)
    };
    Ok(match kind {
        Kind::Bool => Value::Bool(raw != [0]),
        Kind::Float32 => Value::Float32(f32::from_bits(signed().as_u32())),
        Kind::Float64 => Value::Float64(f64::from_bits(signed().as_u64())),
        Kind::Decimal { .. } => Value::Decimal(signed()),
        Kind::Text | Kind::Bytes => Value::Bytes(raw.into()),
        Kind::Uuid => Value::Uuid(Uuid::from_u128(signed().as_u128().rotate_left(64))),
        _ => Value::Int(signed().as_i64()),
    })
}

pub(super) fn skip(reader: &mut Reader<'_>, column_type: ColumnType) -> Result<()> {
    match column_type {
        ColumnType::Nullable(_) if reader.flag()? => {}
        ColumnType::Required(kind) | ColumnType::Nullable(kind) => _ = raw(reader, kind)?,
        ColumnType::Array(kind) => {
            for _ in 0..reader.varint()? {
                skip(reader, ColumnType::Nullable(kind))?;
            }
        }
        ColumnType::Vector => {
            let floats = reader.varint()?;
            reader.take(reader.bounded(floats.saturating_mul(4))?)?;
        }
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Live,
    Deleted,
}

/// One row of a stream's table, borrowed from a buffer.
#[derive(Clone, Copy, Debug)]
pub struct StoredRow<'a> {
    pub bytes: &'a [u8],
    pub key: &'a [u8],
    /// The key and the values.
    pub content: &'a [u8],
    pub seq: Seq,
    pub offset: i64,
    pub liveness: Liveness,
    check: u64,
}

#[derive(Clone, Debug)]
pub struct RowLayout {
    schema: Arc<StreamSchema>,
    dialect: Dialect,
    /// For each column up to the last that has one.
    pub(super) measures: Vec<Option<Measure>>,
}

impl RowLayout {
    pub fn new(schema: Arc<StreamSchema>) -> Self {
        let mut measures: Vec<_> = schema.columns().map(|column| schema.measure_of(column)).collect();
        measures.truncate(measures.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
        Self { schema, dialect: Dialect::NEWEST, measures }
    }

    pub fn in_dialect(self, dialect: Dialect) -> Self {
        Self { dialect, ..self }
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub fn schema(&self) -> &Arc<StreamSchema> {
        &self.schema
    }

    /// Opens an insert's `RowBinaryWithNamesAndTypes` body, so that ClickHouse refuses rows meant for other columns.
    pub fn header(&self) -> Vec<u8> {
        let words = derived::inserted(&self.schema);
        self.header_with(&words.iter().map(|name| (name.as_str(), "String")).collect::<Vec<_>>())
    }

    /// That of stored rows that go on with further columns, given by name and type.
    pub fn header_with(&self, further: &[(&str, &str)]) -> Vec<u8> {
        let columns =
            self.schema.columns().map(|c| (c.field.as_str(), self.dialect.stored_type(&self.schema, c)));
        let columns: Vec<_> = columns
            .chain(MARKS.iter().chain(further).map(|(name, kind)| (*name, kind.to_string())))
            .collect();
        header_of(&columns)
    }

    /// Part of the digest, under the schema version that it is valid for.
    fn check(&self, digest: Digest) -> u64 {
        u64::from(self.schema.version as u16) << 32 | u64::from(digest as u32)
    }

    /// Ends the row whose content is `out[start..]`.
    pub(super) fn seal(&self, out: &mut Vec<u8>, start: usize, seq: Seq, offset: i64, liveness: Liveness) {
        let check = self.check(xxh3_128(&out[start..]));
        out.extend(seq.to_le_bytes());
        out.extend(offset.to_le_bytes());
        out.push((liveness == Liveness::Deleted).into());
        out.extend(check.to_le_bytes());
    }

    pub fn put_tombstone(&self, out: &mut Vec<u8>, key: &[u8], seq: Seq, offset: i64) {
        let start = out.len();
        out.extend_from_slice(key);
        self.schema.values.iter().for_each(|column| put_absent(out, column.column_type));
        self.seal(out, start, seq, offset, Liveness::Deleted);
    }

    /// The key at the start of `bytes`.
    pub fn read_key<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let mut reader = Reader(bytes);
        self.schema.key.iter().try_for_each(|column| skip(&mut reader, column.column_type))?;
        Ok(&bytes[..bytes.len() - reader.0.len()])
    }

    /// The row at the start of `bytes`. [`CodecError::Truncated`] means that more of it is to come.
    pub fn read<'a>(&self, bytes: &'a [u8]) -> Result<StoredRow<'a>> {
        let key = self.read_key(bytes)?;
        let mut reader = Reader(&bytes[key.len()..]);
        self.schema.values.iter().try_for_each(|column| skip(&mut reader, column.column_type))?;
        let content = &bytes[..bytes.len() - reader.0.len()];
        let seq = u64::from_le_bytes(reader.array()?).try_into().unwrap_or(Seq::MAX);
        let offset = i64::from_le_bytes(reader.array()?);
        let liveness = if reader.array()? == [0] { Liveness::Live } else { Liveness::Deleted };
        let check = u64::from_le_bytes(reader.array()?);
        Ok(StoredRow {
            bytes: &bytes[..bytes.len() - reader.0.len()],
            key,
            content,
            seq,
            offset,
            liveness,
            check,
        })
    }

    /// What the reconciler needs to know of a row.
    pub fn summarise(&self, row: &StoredRow<'_>) -> Copied {
        let mut digest = xxh3_128(row.content);
        // Readers see other values than these, or are refused one, so it equals no source row. Its repair parks or
        // fills it.
        if self.misshown(row.content).is_some() || !self.schema.values.iter().all(|c| c.is_filled_at(row.seq))
        {
            digest = !digest;
        }
        // A checksum from an earlier version covered other columns, and cannot speak against the row.
        let earlier = (1..self.check(0) >> 32).contains(&(row.check >> 32));
        Copied {
            seq: row.seq,
            content: (row.liveness == Liveness::Live).then_some(digest),
            intact: earlier || row.check == self.check(digest),
        }
    }

    /// The text form of each of a key's columns.
    pub fn key_to_text(&self, key: &[u8]) -> Result<Vec<String>> {
        let mut reader = Reader(key);
        self.schema
            .key
            .iter()
            .map(|column| Ok(value(&mut reader, column.kind())?.to_text(column.kind())))
            .collect()
    }

    pub fn key_from_text<S: AsRef<str>>(&self, parts: &[S]) -> Result<Vec<u8>> {
        if parts.len() != self.schema.key.len() {
            return Err(CodecError::Malformed("the key has the wrong number of columns"));
        }
        self.key_prefix_from_text(parts)
    }

    /// Encodes a key's leading columns.
    pub fn key_prefix_from_text<S: AsRef<str>>(&self, parts: &[S]) -> Result<Vec<u8>> {
        let mut key = Vec::new();
        for (column, text) in self.schema.key.iter().zip(parts) {
            let value = Value::from_text(text.as_ref(), column.kind()).ok_or_else(|| {
                CodecError::Malformed("the text is not of its type").in_column(&column.name)
            })?;
            put_value(&mut key, &value, column.kind());
        }
        Ok(key)
    }

    /// Each column of a key, or of its leading columns, by itself.
    pub fn split_key<'a>(&self, mut key: &'a [u8]) -> Result<Vec<&'a [u8]>> {
        let mut parts = Vec::new();
        for column in &self.schema.key {
            if key.is_empty() {
                break;
            }
            let mut reader = Reader(key);
            skip(&mut reader, column.column_type)?;
            parts.push(&key[..key.len() - reader.0.len()]);
            key = reader.0;
        }
        Ok(parts)
    }
}
