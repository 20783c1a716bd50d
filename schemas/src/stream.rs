//! One version of a stream's columns.

use serde::{Deserialize, Serialize};
use tidemark_rules::Seq;

use crate::layout::Layout;
use crate::serving::Serving;
use crate::types::{ColumnType, Kind};

/// Names that ClickHouse or Tidemark gives a meaning to, and their prefixes.
const RESERVED: [&str; 6] = ["_seq", "_deleted", "_offset", "_rank", "_check", "_row_exists"];
const RESERVED_PREFIXES: [&str; 8] =
    ["_x_", "_part", "_block_", "_table", "_database", "_sample_", "_shard_", "_di"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// The name in Avro and in the ClickHouse table. It never changes and is never reused, so it is what
    /// ties an old event's value to today's column.
    pub field: String,
    /// The name in the ClickHouse view.
    pub name: String,
    #[serde(rename = "type")]
    pub column_type: ColumnType,
    /// The number of the PostgreSQL column that it is read from, or one of [`crate::keyless`]'s own.
    pub attribute: i16,
    /// It holds the shape of that column's array rather than its value.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_shape: bool,
    /// Versions up to this seq were published without the column, though their rows had a value in it. What
    /// ClickHouse holds for them must never be shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filled_after: Option<Seq>,
}

impl Column {
    pub fn is_filled_at(&self, seq: Seq) -> bool {
        self.filled_after.is_none_or(|after| seq > after)
    }

    pub fn kind(&self) -> Kind {
        self.column_type.kind()
    }

    pub fn is_scalar(&self) -> bool {
        matches!(self.column_type, ColumnType::Required(_) | ColumnType::Nullable(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamSchema {
    pub stream: String,
    /// Rises when the stream starts over, with a new table. Events of an earlier one are ignored.
    pub generation: u32,
    pub version: u32,
    /// This generation's events all lie above this seq.
    pub since: i64,
    pub key: Vec<Column>,
    /// New columns are appended, so the columns that two versions share are in the same order.
    pub values: Vec<Column>,
    /// The fields of dropped columns.
    pub retired: Vec<String>,
    /// The stream's own `topic`, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    #[serde(default, skip_serializing_if = "Layout::is_plain")]
    pub layout: Layout,
    #[serde(default, skip_serializing_if = "Serving::is_plain")]
    pub serving: Serving,
}

impl StreamSchema {
    /// Orders the schemas of one stream.
    pub fn rank(&self) -> (u32, u32) {
        (self.generation, self.version)
    }

    /// Whether one table holds both, and they differ at most in how it is served.
    pub fn has_table_of(&self, other: &Self) -> bool {
        *self == Self { version: self.version, serving: self.serving.clone(), ..other.clone() }
    }

    /// In the order of events and of stored rows.
    pub fn columns(&self) -> impl Iterator<Item = &Column> {
        self.key.iter().chain(&self.values)
    }

    /// The column with this field, and its place among [`Self::columns`].
    pub fn field(&self, field: &str) -> Option<(usize, &Column)> {
        self.columns().enumerate().find(|(_, column)| column.field == field)
    }

    /// The field of the first column that has this name: the name itself where Avro and ClickHouse both allow it.
    pub(crate) fn plain_field(name: &str) -> String {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        let reserved =
            RESERVED.contains(&name) || RESERVED_PREFIXES.iter().any(|start| name.starts_with(start));
        if name.bytes().all(plain) && !name.starts_with(|c: char| c.is_ascii_digit()) && !reserved {
            name.to_owned()
        } else {
            let escape =
                |byte| if plain(byte) { char::from(byte).to_string() } else { format!("_{byte:02x}") };
            format!("_x_{}", name.bytes().map(escape).collect::<String>())
        }
    }

    /// A field name for a new column.
    pub(crate) fn fresh_field(&self, name: &str) -> String {
        let base = Self::plain_field(name);
        let taken =
            |field: &String| self.retired.contains(field) || self.columns().any(|c| c.field == *field);
        let mut field = base.clone();
        for attempt in 2.. {
            if !taken(&field) {
                break;
            }
            field = format!("{base}__{attempt}");
        }
        field
    }
}
