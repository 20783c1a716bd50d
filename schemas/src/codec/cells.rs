//! A stored row's values one by one, for readers.

use serde_json::Value as Json;

use super::Result;
use super::reader::Reader;
use super::rowbinary::{RowLayout, put_value, skip, value};
use crate::clickhouse::dialect::is_in_narrow_years;
use crate::stream::Column;
use crate::types::{ColumnType, Kind};
use crate::value::Value;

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
                read_has_far_date(&mut reader, column.column_type).unwrap_or(false)
            } else {
                _ = skip(&mut reader, column.column_type);
                false
            }
        })
    }
}

fn read_has_far_date(reader: &mut Reader<'_>, column_type: ColumnType) -> Result<bool> {
    let kind = column_type.kind();
    match column_type {
        ColumnType::Nullable(_) if reader.flag()? => Ok(false),
        ColumnType::Array(_) => (0..reader.varint()?)
            .try_fold(false, |found, _| Ok(read_has_far_date(reader, ColumnType::Nullable(kind))? || found)),
        _ => Ok(matches!(value(reader, kind)?, Value::Int(moment) if !is_in_narrow_years(moment, kind))),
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
