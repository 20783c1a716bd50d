//! A stored row's values one by one, for readers.

use serde_json::Value as Json;

use super::Result;
use super::reader::Reader;
use super::rowbinary::{RowLayout, put_value, skip, value};
use crate::clickhouse::dialect::is_in_narrow_years;
use crate::fit::{Fit, Measure, scale_of};
use crate::stream::Column;
use crate::types::{ColumnType, Kind};
use crate::value::{Value, infinities};

impl RowLayout {
    /// The bytes of each column of a row's content.
    pub fn cells<'a>(&self, content: &'a [u8]) -> Result<Vec<&'a [u8]>> {
        let mut reader = Reader(content);
        let mut cell = |column_type| {
            let before = reader.0;
            skip(&mut reader, column_type)?;
            Ok(&before[..before.len() - reader.0.len()])
        };
        self.schema().columns().map(|column| cell(column.column_type)).collect()
    }

    /// The first column of a row with a date that the server would show as another, unless the user accepts that.
    pub fn misshown(&self, row: &[u8]) -> Option<&Column> {
        if self.dialect().has_all_years {
            return None;
        }
        let (schema, mut reader) = (self.schema(), Reader(row));
        schema.columns().find(|column| {
            if column.kind().has_year() && !schema.serving.clamp_dates.contains(&column.field) {
                let kind = column.kind();
                let is_far = |value: Value<'_>| {
                    u8::from(matches!(value, Value::Int(moment) if !is_in_narrow_years(moment, kind)))
                };
                read_highest(&mut reader, column.column_type, is_far).is_ok_and(|found| found > 0)
            } else {
                _ = skip(&mut reader, column.column_type);
                false
            }
        })
    }

    /// Raises `fit` to what a row needs.
    pub fn measure(&self, row: &[u8], fit: &mut Fit) -> Result<()> {
        let (mut reader, mut place) = (Reader(row), 0);
        for (column, measure) in self.schema().columns().zip(&self.measures) {
            let Some(measure) = measure else {
                skip(&mut reader, column.column_type)?;
                continue;
            };
            let (first, last) = infinities(column.kind());
            let of_value = |value: Value<'_>| match (measure, value) {
                (Measure::Scale { .. }, Value::Bytes(text)) => scale_of(&text),
                (_, value) => u8::from(value == Value::Int(first) || value == Value::Int(last)),
            };
            fit.raise(place, read_highest(&mut reader, column.column_type, of_value)?);
            place += 1;
        }
        Ok(())
    }
}

/// The highest that `of_value` gives for a cell's value or its elements, or 0.
fn read_highest(
    reader: &mut Reader<'_>,
    column_type: ColumnType,
    of_value: impl Fn(Value<'_>) -> u8 + Copy,
) -> Result<u8> {
    let kind = column_type.kind();
    match column_type {
        ColumnType::Nullable(_) if reader.flag()? => Ok(0),
        ColumnType::Array(_) => (0..reader.varint()?).try_fold(0, |highest, _| {
            Ok(read_highest(reader, ColumnType::Nullable(kind), of_value)?.max(highest))
        }),
        _ => value(reader, kind).map(of_value),
    }
}

impl Value<'_> {
    pub fn to_row_binary(&self, kind: Kind) -> Vec<u8> {
        let mut out = Vec::new();
        put_value(&mut out, self, kind);
        out
    }
}

/// The length of an array or a vector.
pub fn cell_elements(cell: &[u8]) -> Result<u64> {
    Reader(cell).varint()
}

/// Booleans, integers and finite floats are JSON's own. Anything else is its text, which loses nothing.
pub fn cell_json(cell: &[u8], column_type: ColumnType) -> Result<Json> {
    read_json(&mut Reader(cell), column_type)
}

fn read_json(reader: &mut Reader<'_>, column_type: ColumnType) -> Result<Json> {
    let element = match column_type {
        ColumnType::Nullable(_) if reader.flag()? => return Ok(Json::Null),
        ColumnType::Required(kind) | ColumnType::Nullable(kind) => {
            return Ok(match value(reader, kind)? {
                Value::Bool(value) => value.into(),
                Value::Int(value) if kind.is_integer() => value.into(),
                // By way of its text, so that 0.1 does not gain digits as it is widened.
                Value::Float32(value) if value.is_finite() => value.to_string().parse::<f64>().ok().into(),
                Value::Float64(value) if value.is_finite() => value.into(),
                value => value.to_text(kind).into(),
            });
        }
        ColumnType::Array(kind) => ColumnType::Nullable(kind),
        ColumnType::Vector => ColumnType::Required(Kind::Float32),
    };
    (0..reader.varint()?).map(|_| read_json(reader, element)).collect()
}
