//! Reads PostgreSQL's binary format.

use ethnum::I256;
use uuid::Uuid;

use super::reader::Reader;
use super::{CodecError, Result};
use crate::types::Kind;
use crate::value::{DAYS, MICROS_PER_DAY, Value, infinities, power_of_ten};

/// PostgreSQL counts from 2000-01-01.
const EPOCH_DAYS: i64 = 10_957;

#[inline(always)]
pub(super) fn value(kind: Kind, raw: &[u8]) -> Result<Value<'_>> {
    let mut reader = Reader(raw);
    Ok(match kind {
        Kind::Bool => Value::Bool(reader.flag()?),
        Kind::Int16 | Kind::Int32 | Kind::Int64 | Kind::Time => Value::Int(integer(raw)?),
        Kind::Float32 => Value::Float32(f32::from_be_bytes(reader.array()?)),
        Kind::Float64 => Value::Float64(f64::from_be_bytes(reader.array()?)),
        Kind::Decimal { precision, scale } => Value::Decimal(numeric(reader, precision, scale)?),
        // A SQL_ASCII database takes any bytes for text.
        Kind::Text if str::from_utf8(raw).is_err() => {
            return Err(CodecError::CannotHold("text that is not UTF-8"));
        }
        Kind::Text | Kind::Bytes => Value::Bytes(raw.into()),
        Kind::Uuid => Value::Uuid(Uuid::from_bytes(reader.array()?)),
        Kind::Date => Value::Int(moment(integer(raw)?, kind, 1)?),
        Kind::Timestamp | Kind::TimestampTz => Value::Int(moment(integer(raw)?, kind, MICROS_PER_DAY)?),
    })
}

#[inline]
fn integer(raw: &[u8]) -> Result<i64> {
    let mut reader = Reader(raw);
    Ok(match raw.len() {
        2 => i16::from_be_bytes(reader.array()?).into(),
        4 => i32::from_be_bytes(reader.array()?).into(),
        _ => i64::from_be_bytes(reader.array()?),
    })
}

fn moment(value: i64, kind: Kind, units_per_day: i64) -> Result<i64> {
    let (earliest, latest) = infinities(kind);
    if value == earliest || value == latest {
        return Ok(value);
    }
    let since_1970 = value.saturating_add(EPOCH_DAYS * units_per_day);
    if DAYS.contains(&since_1970.div_euclid(units_per_day)) {
        Ok(since_1970)
    } else {
        Err(CodecError::CannotHold("a year outside 0001 to 9999"))
    }
}

/// The value is a run of base-10,000 digits, the first of which has the given weight.
fn numeric(mut reader: Reader<'_>, precision: u8, scale: u8) -> Result<I256> {
    let too_long = || CodecError::CannotHold("a number with more digits than were declared");
    let count = u16::from_be_bytes(reader.array()?);
    let weight = i32::from(i16::from_be_bytes(reader.array()?));
    let negative = match u16::from_be_bytes(reader.array()?) {
        0 => false,
        0x4000 => true,
        _ => return Err(CodecError::CannotHold("NaN or an infinity")),
    };
    reader.take(2)?;
    let mut unscaled = I256::ZERO;
    // The decimal places by which `unscaled` must still be shifted left.
    let mut shift = 4 * (weight + 1) + i32::from(scale);
    for _ in 0..count {
        let digit = u16::from_be_bytes(reader.array()?);
        let places = shift.clamp(0, 4);
        let cut = 10_u16.pow(4 - places as u32);
        if digit % cut != 0 {
            return Err(too_long());
        }
        unscaled = shifted(unscaled, places, precision).ok_or_else(too_long)? + I256::from(digit / cut);
        shift -= 4;
    }
    unscaled = shifted(unscaled, shift.max(0), precision).ok_or_else(too_long)?;
    if unscaled >= power_of_ten(precision) {
        return Err(too_long());
    }
    Ok(if negative { -unscaled } else { unscaled })
}

/// Comparing first is far cheaper than a checked multiplication of 256 bits.
#[inline(always)]
fn shifted(value: I256, places: i32, precision: u8) -> Option<I256> {
    let places = u8::try_from(places).unwrap_or(u8::MAX);
    (value < power_of_ten(precision.saturating_sub(places))).then(|| value.wrapping_mul(power_of_ten(places)))
}

/// The elements of an array of any number of dimensions, in row-major order.
pub(super) struct Elements<'a> {
    reader: Reader<'a>,
    pub count: usize,
}

impl<'a> Elements<'a> {
    pub fn new(raw: &'a [u8]) -> Result<Self> {
        let mut reader = Reader(raw);
        let dimensions = u32::from_be_bytes(reader.array()?);
        reader.take(8)?;
        let mut count = u64::from(dimensions > 0);
        for _ in 0..dimensions {
            count = count.saturating_mul(u32::from_be_bytes(reader.array()?).into());
            reader.take(4)?;
        }
        Ok(Self { count: reader.bounded(count)?, reader })
    }

    pub fn read(&mut self) -> Result<Option<&'a [u8]>> {
        let length = i32::from_be_bytes(self.reader.array()?);
        usize::try_from(length).ok().map(|length| self.reader.take(length)).transpose()
    }
}

/// The big-endian floats that `vector_send` wrote.
pub(super) fn vector(raw: &[u8]) -> Result<&[[u8; 4]]> {
    let mut reader = Reader(raw);
    let dimensions = usize::from(u16::from_be_bytes(reader.array()?));
    reader.take(2)?;
    Ok(reader.take(dimensions * 4)?.as_chunks().0)
}
