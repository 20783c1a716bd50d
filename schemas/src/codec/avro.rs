//! Avro's binary encoding of single values.

use ethnum::I256;
use uuid::Uuid;

use super::reader::{Reader, put_varint};
use super::{CodecError, Result};
use crate::types::Kind;
use crate::value::{Value, power_of_ten};

#[inline]
pub(super) fn put_long(out: &mut Vec<u8>, value: i64) {
    put_varint(out, ((value << 1) ^ (value >> 63)) as u64);
}

/// Chooses a branch of `["null", T]`.
pub(super) fn put_present(out: &mut Vec<u8>, present: bool) {
    put_long(out, present.into());
}

#[inline]
fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_long(out, bytes.len() as i64);
    out.extend_from_slice(bytes);
}

#[inline(always)]
pub(super) fn put_value(out: &mut Vec<u8>, value: &Value<'_>) {
    match value {
        Value::Bool(value) => out.push((*value).into()),
        Value::Int(value) => put_long(out, *value),
        Value::Float32(value) => out.extend(value.to_le_bytes()),
        Value::Float64(value) => out.extend(value.to_le_bytes()),
        Value::Decimal(value) => {
            let sign_bits = if value.is_negative() { value.leading_ones() } else { value.leading_zeros() };
            put_bytes(out, &value.to_be_bytes()[(sign_bits as usize - 1) / 8..]);
        }
        Value::Bytes(bytes) => put_bytes(out, bytes),
        Value::Uuid(value) => put_bytes(out, value.hyphenated().encode_lower(&mut [0; 36]).as_bytes()),
    }
}

#[inline]
pub(super) fn long(reader: &mut Reader<'_>) -> Result<i64> {
    let zigzag = reader.varint()?;
    Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[inline(always)]
pub(super) fn present(reader: &mut Reader<'_>) -> Result<bool> {
    match long(reader)? {
        0 => Ok(false),
        1 => Ok(true),
        _ => Err(CodecError::Malformed("a union has no such branch")),
    }
}

#[inline]
fn bytes<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8]> {
    let length = long(reader)?;
    reader.take(reader.bounded(length as u64)?)
}

/// The number of items in an array's next block, or zero at its end.
pub(super) fn block(reader: &mut Reader<'_>) -> Result<usize> {
    let count = long(reader)?;
    if count < 0 {
        long(reader)?;
    }
    reader.bounded(count.unsigned_abs())
}

#[inline(always)]
pub(super) fn value<'a>(reader: &mut Reader<'a>, kind: Kind) -> Result<Value<'a>> {
    let out_of_range = || CodecError::Malformed("a number is out of its type's range");
    Ok(match kind {
        Kind::Bool => Value::Bool(reader.flag()?),
        Kind::Int16 => Value::Int(i16::try_from(long(reader)?).map_err(|_| out_of_range())?.into()),
        Kind::Int32 | Kind::Date => {
            Value::Int(i32::try_from(long(reader)?).map_err(|_| out_of_range())?.into())
        }
        Kind::Int64 | Kind::Time | Kind::Timestamp | Kind::TimestampTz => Value::Int(long(reader)?),
        Kind::Float32 => Value::Float32(f32::from_le_bytes(reader.array()?)),
        Kind::Float64 => Value::Float64(f64::from_le_bytes(reader.array()?)),
        Kind::Decimal { precision, .. } => {
            let given = bytes(reader)?;
            let mut whole = [if given.first().is_some_and(|byte| *byte >= 0x80) { 0xff } else { 0 }; 32];
            whole[32_usize.checked_sub(given.len()).ok_or_else(out_of_range)?..].copy_from_slice(given);
            let value = I256::from_be_bytes(whole);
            if value.unsigned_abs() >= power_of_ten(precision).unsigned_abs() {
                return Err(out_of_range());
            }
            Value::Decimal(value)
        }
        Kind::Text | Kind::Bytes => Value::Bytes(bytes(reader)?.into()),
        Kind::Uuid => Value::Uuid(
            Uuid::try_parse_ascii(bytes(reader)?).map_err(|_| CodecError::Malformed("a UUID is misspelt"))?,
        ),
    })
}
