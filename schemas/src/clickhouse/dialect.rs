//! Where older servers differ. The bytes that are stored are the same in every dialect.

use std::ops::RangeInclusive;

use crate::stream::{Column, StreamSchema};
use crate::types::{ColumnType, Kind};
use crate::value::{MICROS_PER_DAY, infinities};

pub const NARROW_YEARS: &str = "1900 to 2299";
/// Those years, in days since 1970.
const NARROW_DAYS: RangeInclusive<i64> = -25_567..=120_529;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    /// Without `Time64`, a time of day is a moment on 1970-01-01.
    pub has_time: bool,
    /// Otherwise a date outside [`NARROW_YEARS`] is stored whole, and shown as another.
    pub has_all_years: bool,
    /// Otherwise a skip index under `FINAL` can pass over a row's newest version, and show an older one.
    pub skips_exactly: bool,
    pub has_text_index: bool,
    pub has_vector_index: bool,
}

impl Dialect {
    pub const NEWEST: Self = Self {
        has_time: true,
        has_all_years: true,
        skips_exactly: true,
        has_text_index: true,
        has_vector_index: true,
    };

    pub fn name_of(self, kind: Kind) -> String {
        match kind {
            Kind::Bool => "Bool",
            Kind::Int16 => "Int16",
            Kind::Int32 => "Int32",
            Kind::Int64 => "Int64",
            Kind::Float32 => "Float32",
            Kind::Float64 => "Float64",
            Kind::Decimal { precision, scale } => return format!("Decimal({precision}, {scale})"),
            Kind::Text | Kind::Bytes => "String",
            Kind::Uuid => "UUID",
            Kind::Date => "Date32",
            Kind::Time if self.has_time => "Time64(6)",
            Kind::Time | Kind::Timestamp | Kind::TimestampTz => "DateTime64(6, 'UTC')",
        }
        .to_owned()
    }

    pub fn type_of(self, column_type: ColumnType) -> String {
        let kind = self.name_of(column_type.kind());
        match column_type {
            ColumnType::Required(_) => kind,
            ColumnType::Nullable(_) => format!("Nullable({kind})"),
            ColumnType::Array(_) => format!("Array(Nullable({kind}))"),
            ColumnType::Vector => format!("Array({kind})"),
        }
    }

    /// The type in the table, whose bytes on the wire are those of [`Self::type_of`].
    pub fn stored_type(self, schema: &StreamSchema, column: &Column) -> String {
        match column.column_type {
            plain if !schema.layout.dictionaries.contains(&column.field) => self.type_of(plain),
            ColumnType::Array(kind) => {
                format!("Array(LowCardinality({}))", self.type_of(ColumnType::Nullable(kind)))
            }
            scalar => format!("LowCardinality({})", self.type_of(scalar)),
        }
    }
}

/// Whether a server without all years shows this date or timestamp as what it is. An infinity shows as the end of the
/// range, except that some servers put a date's `-infinity` at the wrong end.
pub fn is_in_narrow_years(value: i64, kind: Kind) -> bool {
    let (earliest, latest) = infinities(kind);
    match kind {
        Kind::Date => NARROW_DAYS.contains(&value) || value == latest,
        _ => NARROW_DAYS.contains(&value.div_euclid(MICROS_PER_DAY)) || [earliest, latest].contains(&value),
    }
}

/// An expression for the date or timestamp within [`NARROW_YEARS`] that is nearest to `value`.
pub(super) fn clamped(value: &str, kind: Kind) -> String {
    let [first, last] = match kind {
        Kind::Date => ["1900-01-01", "2299-12-31"].map(|day| format!("toDate32('{day}')")),
        _ => ["1900-01-01 00:00:00", "2299-12-31 23:59:59.999999"]
            .map(|moment| format!("toDateTime64('{moment}', 6, 'UTC')")),
    };
    // `least` and `greatest` would turn NULL into a date on newer servers.
    format!("if({value} < {first}, {first}, if({value} > {last}, {last}, {value}))")
}
