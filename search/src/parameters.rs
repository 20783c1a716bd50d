//! A caller's values, on their way into a query. None of them becomes part of its text.

use std::borrow::Cow;

use serde_json::Value as Json;
use tidemark_schemas::clickhouse::literal;
use tidemark_schemas::types::Kind;
use tidemark_schemas::value::Value;

/// Half of what ClickHouse takes for a parameter, since bytes are bound in hexadecimal.
pub const MAX_BOUND_BYTES: usize = 60 << 10;

#[derive(Clone, Debug, Default)]
pub struct Parameters(pub Vec<String>);

impl Parameters {
    /// Returns the placeholder.
    pub fn bind(&mut self, kind: &str, text: String) -> String {
        self.0.push(text);
        format!("{{p{}:{kind}}}", self.0.len() - 1)
    }

    /// In hexadecimal, because ClickHouse reads escapes in a parameter.
    pub fn bytes(&mut self, bytes: &[u8]) -> String {
        format!("unhex({})", self.bind("String", hex::encode(bytes)))
    }

    /// A subquery for RowBinary `rows` with columns of these kinds.
    pub fn rows(&mut self, kinds: impl IntoIterator<Item = Kind>, rows: &[u8]) -> String {
        let structure: Vec<_> =
            kinds.into_iter().enumerate().map(|(n, kind)| format!("v{n} {}", kind.clickhouse())).collect();
        format!("(SELECT * FROM format(RowBinary, {}, {}))", literal(&structure.join(", ")), self.bytes(rows))
    }

    pub fn value(&mut self, value: &Value<'_>, kind: Kind) -> String {
        match value {
            Value::Bytes(bytes) => self.bytes(bytes),
            _ if kind.is_integer() || matches!(kind, Kind::Bool | Kind::Uuid) => {
                self.bind(&kind.clickhouse(), value.to_text(kind))
            }
            _ => format!("assumeNotNull({})", self.rows([kind], &value.to_row_binary(kind))),
        }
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
