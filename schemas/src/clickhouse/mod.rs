//! The SQL that Tidemark runs in ClickHouse.

pub mod archive;
pub mod casts;
pub mod cluster;
pub mod ddl;
pub mod derived;
pub mod dialect;
pub mod fits;
pub mod heartbeats;
pub mod history;
pub mod labels;
pub mod layout;
pub mod merged;
pub mod profile;
pub mod readers;
pub mod rows;
pub mod suspensions;
pub mod versions;
pub mod views;

use crate::list;
use crate::names::Names;
use crate::stream::StreamSchema;

/// The columns that follow a row's own, in the order in which they are inserted.
pub const MARKS: [(&str, &str); 4] =
    [("_seq", "UInt64"), ("_offset", "UInt64"), ("_deleted", "Bool"), ("_check", "UInt64")];

fn quoted(text: &str, quote: char) -> String {
    let mut out = String::from(quote);
    for c in text.chars() {
        match c {
            '\0'..='\x1f' => out += &format!("\\x{:02x}", c as u8),
            _ if c == quote || c == '\\' => out.extend(['\\', c]),
            _ => out.push(c),
        }
    }
    out + &quote.to_string()
}

pub fn ident(name: &str) -> String {
    quoted(name, '`')
}

/// For DDL, where a value cannot be bound.
pub fn literal(text: &str) -> String {
    quoted(text, '\'')
}

pub fn qualified(names: &Names, table: &str) -> String {
    format!("{}.{}", ident(names.database()), ident(table))
}

/// Each generation has its own table, so that a sink that is behind cannot write into the new one.
pub fn rows_table(schema: &StreamSchema) -> String {
    of_generation(schema, "rows")
}

fn of_generation(schema: &StreamSchema, part: &str) -> String {
    match schema.generation {
        1 => format!("{}__{part}", schema.stream),
        generation => format!("{}__{part}_{generation}", schema.stream),
    }
}

/// A condition on a row, if the stream's rows can expire. It must be applied to a key's newest version only.
pub fn is_expired(schema: &StreamSchema) -> Option<String> {
    // A `timestamp` is stored as if its wall-clock time were UTC's, so it is compared with the zone's own.
    let now = match &schema.serving.expiry_zone {
        Some(zone) => format!("addSeconds(now64(6, 'UTC'), timeZoneOffset(now({})))", literal(zone)),
        None => "now64(6)".to_owned(),
    };
    schema.serving.expiry.as_ref().map(|field| format!("ifNull({} <= {now}, 0)", ident(field)))
}

/// A condition on a key's newest version: it is neither a tombstone nor expired.
pub fn is_live(schema: &StreamSchema) -> String {
    is_expired(schema).map_or("NOT _deleted".to_owned(), |expired| format!("NOT (_deleted OR {expired})"))
}

/// A condition on a table's name, which holds for all of a stream's tables and views.
pub fn is_of_stream(name: &str, stream: &str) -> String {
    let [main, pinned, others] = ["", "_at", "__"].map(|suffix| literal(&format!("{stream}{suffix}")));
    format!("({name} = {main} OR {name} = {pinned} OR startsWith({name}, {others}))")
}

/// The same for those of any of `streams`.
pub fn is_of_streams(name: &str, streams: &[&str]) -> String {
    format!("(0{})", streams.iter().map(|it| format!(" OR {}", is_of_stream(name, it))).collect::<String>())
}

/// A condition on bookkeeping rows: the table that they speak of still exists.
pub fn of_current_tables(names: &Names) -> String {
    format!(
        "table_uuid IN (SELECT toString(uuid) FROM system.tables WHERE database = {})",
        literal(names.database())
    )
}

fn key_fields(schema: &StreamSchema) -> String {
    list(schema.key.iter().map(|column| ident(&column.field)))
}

fn stored_columns(schema: &StreamSchema) -> String {
    list(schema.columns().map(|column| ident(&column.field)).chain(MARKS.map(|(name, _)| name.to_owned())))
}

fn inserted_columns(schema: &StreamSchema) -> String {
    list([stored_columns(schema)].into_iter().chain(derived::inserted(schema).iter().map(|name| ident(name))))
}
