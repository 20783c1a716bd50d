//! The table of docs/types.md: what a value of each PostgreSQL type is in ClickHouse.

use std::ops::RangeInclusive;

/// The years 0001 to 9999, in days since 1970.
const DAYS: RangeInclusive<i64> = -719_162..=2_932_896;
const MICROSECONDS_A_DAY: i64 = 86_400_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Bool,
    Integer { bits: u8 },
    Float32,
    Float64,
    Decimal { precision: i32, scale: i32 },
    Bytes,
    Uuid,
    Date,
    Time,
    Timestamp,
    Vector,
    Text,
}

impl Form {
    /// `known_type` is the name of one of PostgreSQL's or pgvector's types, and else empty.
    pub fn of(known_type: &str, modifier: i32) -> Self {
        // A negative scale reads as one far above any precision.
        let (precision, scale) = ((modifier - 4) >> 16, (modifier - 4) & 0xffff);
        match known_type {
            "bool" => Self::Bool,
            "int2" => Self::Integer { bits: 16 },
            "int4" => Self::Integer { bits: 32 },
            "int8" => Self::Integer { bits: 64 },
            "float4" => Self::Float32,
            "float8" => Self::Float64,
            "numeric" if scale <= precision && precision <= 76 => Self::Decimal { precision, scale },
            "bytea" => Self::Bytes,
            "uuid" => Self::Uuid,
            "date" => Self::Date,
            "time" => Self::Time,
            "timestamp" | "timestamptz" => Self::Timestamp,
            "vector" => Self::Vector,
            _ => Self::Text,
        }
    }

    /// Without `Nullable`, which may stay after `SET NOT NULL`.
    pub fn clickhouse_type(self) -> String {
        match self {
            Self::Bool => "Bool".to_owned(),
            Self::Integer { bits } => format!("Int{bits}"),
            Self::Float32 => "Float32".to_owned(),
            Self::Float64 => "Float64".to_owned(),
            Self::Decimal { precision, scale } => format!("Decimal({precision}, {scale})"),
            Self::Bytes | Self::Text => "String".to_owned(),
            Self::Uuid => "UUID".to_owned(),
            Self::Date => "Date32".to_owned(),
            Self::Time => "Time64(6)".to_owned(),
            Self::Timestamp => "DateTime64(6, 'UTC')".to_owned(),
            Self::Vector => "Array(Float32)".to_owned(),
        }
    }

    /// SQL for a `bytea`: the string that ClickHouse should hold, or the digits of the integer that it should.
    pub fn reading(self, value: &str) -> String {
        let finite = |finite: String, lowest: i64, highest: i64| {
            format!(
                "CASE {value}::text WHEN 'infinity' THEN {highest} WHEN '-infinity' THEN {lowest} ELSE {finite} END"
            )
        };
        let microseconds = format!("trunc(extract(epoch FROM {value}) * 1000000)");
        let printed = match self {
            Self::Bytes => return format!("{value}::bytea"),
            Self::Bool => format!("{value}::boolean::integer"),
            Self::Float32 => format!("('x' || encode(float4send({value}), 'hex'))::bit(32)::integer"),
            Self::Float64 => format!("('x' || encode(float8send({value}), 'hex'))::bit(64)::bigint"),
            Self::Decimal { .. } => format!("replace({value}::text, '.', '')::numeric"),
            Self::Date => finite(format!("{value} - date '1970-01-01'"), i32::MIN.into(), i32::MAX.into()),
            Self::Time => microseconds,
            Self::Timestamp => finite(microseconds, i64::MIN, i64::MAX),
            Self::Uuid => format!("replace({value}::text, '-', '')"),
            Self::Integer { .. } | Self::Vector | Self::Text => value.to_owned(),
        };
        // `format` prints as the type does, where a cast may not. `IS NULL` would also take a row of NULLs.
        format!("CASE num_nulls({value}) WHEN 0 THEN convert_to(format('%s', {printed}), 'UTF8') END")
    }

    pub fn can_hold(self, reading: &[u8]) -> bool {
        let number = || String::from_utf8_lossy(reading).parse::<i64>();
        match self {
            Self::Decimal { .. } => reading != b"NaN",
            Self::Date => number()
                .is_ok_and(|it| DAYS.contains(&it) || it == i64::from(i32::MIN) || it == i64::from(i32::MAX)),
            Self::Timestamp => number().is_ok_and(|it| {
                DAYS.contains(&it.div_euclid(MICROSECONDS_A_DAY)) || it == i64::MIN || it == i64::MAX
            }),
            _ => true,
        }
    }
}
