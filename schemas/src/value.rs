//! One value, between two encodings, and its text form, in which keys are queued and reported.

use std::borrow::Cow;
use std::sync::LazyLock;

use ethnum::I256;
use jiff::SignedDuration;
use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;
use serde_json::Value as Json;
use uuid::Uuid;

use crate::types::Kind;

pub const MICROS_PER_DAY: i64 = 86_400_000_000;
/// 0001-01-01 to 9999-12-31, in days since 1970.
pub const DAYS: std::ops::RangeInclusive<i64> = -719_162..=2_932_896;

const EPOCH: DateTime = jiff::civil::datetime(1970, 1, 1, 0, 0, 0, 0);

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Bool(bool),
    /// Also days since 1970, and microseconds since midnight or 1970.
    Int(i64),
    Float32(f32),
    Float64(f64),
    /// Unscaled.
    Decimal(I256),
    /// Also text.
    Bytes(Cow<'a, [u8]>),
    Uuid(Uuid),
}

/// What stands for `-infinity` and `infinity`: the ends of the integer underneath.
pub fn infinities(kind: Kind) -> (i64, i64) {
    if kind == Kind::Date { (i32::MIN.into(), i32::MAX.into()) } else { (i64::MIN, i64::MAX) }
}

/// Saturates above the widest decimal.
pub(crate) fn power_of_ten(exponent: u8) -> I256 {
    static POWERS: LazyLock<[I256; 77]> =
        LazyLock::new(|| std::array::from_fn(|n| I256::new(10).pow(n as u32)));
    POWERS.get(usize::from(exponent)).copied().unwrap_or(I256::MAX)
}

impl Value<'_> {
    /// The same value as one of `to`, which `from` must widen to.
    pub fn widen(self, from: Kind, to: Kind) -> Self {
        let from_scale = if let Kind::Decimal { scale, .. } = from { scale } else { 0 };
        match (self, to) {
            (Self::Float32(value), Kind::Float64) => Self::Float64(value.into()),
            (Self::Int(value), Kind::Decimal { scale, .. }) => {
                Self::Decimal(I256::from(value).saturating_mul(power_of_ten(scale)))
            }
            (Self::Decimal(value), Kind::Decimal { scale, .. }) => {
                Self::Decimal(value.saturating_mul(power_of_ten(scale.saturating_sub(from_scale))))
            }
            (value @ (Self::Int(_) | Self::Decimal(_)), Kind::Text) => {
                Self::Bytes(value.to_text(from).into_bytes().into())
            }
            (value, _) => value,
        }
    }

    /// A form that PostgreSQL reads back as the same value, with `TimeZone` set to UTC.
    pub fn to_text(&self, kind: Kind) -> String {
        match (self, kind) {
            (Self::Bool(value), _) => value.to_string(),
            (Self::Int(value), Kind::Date | Kind::Timestamp | Kind::TimestampTz) => moment_text(*value, kind),
            (Self::Int(micros), Kind::Time) => {
                let seconds = micros / 1_000_000;
                let (hour, minute) = (seconds / 3600, seconds / 60 % 60);
                format!("{hour:02}:{minute:02}:{:02}.{:06}", seconds % 60, micros % 1_000_000)
            }
            (Self::Int(value), _) => value.to_string(),
            (Self::Float32(value), _) => value.to_string(),
            (Self::Float64(value), _) => value.to_string(),
            (Self::Decimal(value), Kind::Decimal { scale: scale @ 1.., .. }) => {
                let scale = usize::from(scale);
                let digits = format!("{:0>width$}", value.unsigned_abs().to_string(), width = scale + 1);
                let (whole, fraction) = digits.split_at(digits.len() - scale);
                format!("{}{whole}.{fraction}", if value.is_negative() { "-" } else { "" })
            }
            (Self::Decimal(value), _) => value.to_string(),
            (Self::Bytes(bytes), Kind::Bytes) => format!("\\x{}", hex::encode(bytes)),
            (Self::Bytes(bytes), _) => String::from_utf8_lossy(bytes).into_owned(),
            (Self::Uuid(value), _) => value.to_string(),
        }
    }

    /// Reads what [`Value::to_text`] writes, and what PostgreSQL does with `TimeZone` set to UTC.
    pub fn from_text(text: &str, kind: Kind) -> Option<Value<'_>> {
        Some(match kind {
            Kind::Bool if matches!(text, "t" | "f") => Value::Bool(text == "t"),
            Kind::Bool => Value::Bool(text.parse().ok()?),
            Kind::Int16 => Value::Int(text.parse::<i16>().ok()?.into()),
            Kind::Int32 => Value::Int(text.parse::<i32>().ok()?.into()),
            Kind::Int64 => Value::Int(text.parse().ok()?),
            Kind::Float32 => Value::Float32(text.parse().ok()?),
            Kind::Float64 => Value::Float64(text.parse().ok()?),
            Kind::Decimal { scale, .. } => {
                let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
                let scale = usize::from(scale);
                let unscaled = (fraction.len() <= scale).then(|| format!("{whole}{fraction:0<scale$}"))?;
                Value::Decimal(unscaled.parse().ok()?)
            }
            Kind::Text => Value::Bytes(text.as_bytes().into()),
            Kind::Bytes => Value::Bytes(hex::decode(text.strip_prefix("\\x")?).ok()?.into()),
            Kind::Uuid => Value::Uuid(text.parse().ok()?),
            Kind::Time if text.starts_with("24:00:00") => Value::Int(MICROS_PER_DAY),
            Kind::Time => Value::Int(moment_from_text(&format!("1970-01-01T{text}"), kind)?),
            Kind::Date | Kind::Timestamp | Kind::TimestampTz => Value::Int(moment_from_text(text, kind)?),
        })
    }
}

/// Reads a string, a number or a boolean as a value of a column.
pub fn value_of(json: &Json, kind: Kind) -> Option<Value<'static>> {
    let text = match json {
        Json::String(text) => text.clone(),
        Json::Number(_) | Json::Bool(_) => json.to_string(),
        _ => return None,
    };
    Some(match Value::from_text(&text, kind)? {
        Value::Bytes(bytes) => Value::Bytes(Cow::Owned(bytes.into_owned())),
        Value::Bool(value) => Value::Bool(value),
        Value::Int(value) => Value::Int(value),
        Value::Float32(value) => Value::Float32(value),
        Value::Float64(value) => Value::Float64(value),
        // A decimal that is too wide would be cut to its column's width, and so become another value.
        Value::Decimal(value) => match kind {
            Kind::Decimal { precision, .. } if value.unsigned_abs().to_string().len() > precision.into() => {
                return None;
            }
            _ => Value::Decimal(value),
        },
        Value::Uuid(value) => Value::Uuid(value),
    })
}

fn moment_text(value: i64, kind: Kind) -> String {
    let micros = if kind == Kind::Date { value.saturating_mul(MICROS_PER_DAY) } else { value };
    match EPOCH.checked_add(SignedDuration::from_micros(micros)) {
        Ok(moment) if kind == Kind::Date => moment.date().to_string(),
        Ok(moment) => moment.to_string(),
        Err(_) if value < 0 => "-infinity".to_owned(),
        Err(_) => "infinity".to_owned(),
    }
}

fn moment_from_text(text: &str, kind: Kind) -> Option<i64> {
    match text {
        "-infinity" => Some(infinities(kind).0),
        "infinity" => Some(infinities(kind).1),
        _ => {
            let pieces = Pieces::parse(text).ok()?;
            // As in PostgreSQL, only a type with a zone heeds an offset.
            let offset =
                pieces.to_numeric_offset().filter(|_| kind == Kind::TimestampTz).unwrap_or(Offset::UTC);
            let since = pieces.date().to_datetime(pieces.time().unwrap_or_default()).duration_since(EPOCH);
            let micros =
                i64::try_from((since - SignedDuration::from_secs(offset.seconds().into())).as_micros())
                    .ok()?;
            Some(if kind == Kind::Date { micros.div_euclid(MICROS_PER_DAY) } else { micros })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_forms_read_back_as_themselves() {
        let cases = [
            (Kind::Decimal { precision: 6, scale: 3 }, "-0.050"),
            (Kind::Date, "0001-01-01"),
            (Kind::Date, "infinity"),
            (Kind::Time, "24:00:00.000000"),
            (Kind::Time, "01:02:03.000004"),
            (Kind::TimestampTz, "9999-12-31T23:59:59.999999"),
            (Kind::Timestamp, "1969-12-31T23:59:59.5"),
            (Kind::Timestamp, "-infinity"),
            (Kind::Bytes, "\\x00ff"),
        ];
        for (kind, text) in cases {
            assert_eq!(Value::from_text(text, kind).unwrap().to_text(kind), text);
        }
    }

    #[test]
    fn an_offset_moves_only_a_time_with_a_zone() {
        let read = |text, kind| Value::from_text(text, kind).unwrap().to_text(kind);
        for text in ["2026-01-01T12:00:00+02:00", "2026-01-01T10:00:00Z", "2026-01-01 10:00:00+00"] {
            assert_eq!(read(text, Kind::TimestampTz), "2026-01-01T10:00:00");
        }
        assert_eq!(read("2026-01-01T12:00:00+02:00", Kind::Timestamp), "2026-01-01T12:00:00");
    }
}
