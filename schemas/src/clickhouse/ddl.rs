//! What Tidemark creates in ClickHouse. Every statement can be repeated, by several processes at once.

use serde::{Deserialize, Serialize};

use super::{MARKS, ident, key_fields, list, literal, of_current_tables, qualified, rows_table};
use crate::CLICKHOUSE_FORMAT;
use crate::names::Names;
use crate::postgres::render;
use crate::stream::{Column, StreamSchema};

/// The ledger must not outlive the rows that it vouches for, so parts are synced, merged ones too.
const DURABLE: &str = "fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1";

/// The highest seq wins, and of two events with one seq, the first that was published.
const RANK: &str = "bitShiftLeft(toUInt128(_seq), 64) + bitNot(_offset)";

/// A table's comment. A migration rewrites it last, which marks the table and its view as ready.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableComment {
    pub tidemark: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<StreamSchema>,
}

fn comment(schema: Option<&StreamSchema>) -> String {
    serde_json::json!(TableComment { tidemark: CLICKHOUSE_FORMAT, schema: schema.cloned() }).to_string()
}

pub const VIEW_COMMENT_PREFIX: &str = "Tidemark: the live rows of ";

/// Says which schema a view was made for.
pub fn view_comment(schema: &StreamSchema) -> String {
    format!("{VIEW_COMMENT_PREFIX}{}, version {}", rows_table(schema), schema.version)
}

/// The tables that [`create_bookkeeping`] makes.
pub const BOOKKEEPING: [&str; 4] =
    ["_tidemark_served", "_tidemark_ledger", "_tidemark_holes", "_tidemark_parked"];

pub fn create_bookkeeping(names: &Names) -> Vec<String> {
    let values = [
        ("database", &*ident(names.pipeline())),
        ("durable", DURABLE),
        ("comment", &comment(None)),
        ("current", &of_current_tables(names)),
    ];
    let sql = render(include_str!("../../sql/bookkeeping.sql"), &values);
    sql.split_terminator(";\n").map(|statement| statement.trim().to_owned()).collect()
}

fn definition(column: &Column) -> String {
    format!("{} {}", ident(&column.field), column.column_type.clickhouse())
}

/// Brings a stream's table from `existing` to `schema`, while the view keeps answering.
pub fn migrate(names: &Names, existing: Option<&StreamSchema>, schema: &StreamSchema) -> Vec<String> {
    let table = qualified(names, &rows_table(schema));
    let alter = |changes: Vec<String>| {
        (!changes.is_empty()).then(|| format!("ALTER TABLE {table} {}", list(changes)))
    };
    let mut statements = Vec::new();
    match existing {
        None => statements.push(create_table(&table, schema)),
        Some(existing) => statements.extend(alter(
            (schema.values.iter())
                .filter_map(|column| match existing.values.iter().find(|old| old.field == column.field) {
                    None => Some(format!("ADD COLUMN IF NOT EXISTS {}", definition(column))),
                    Some(old) if old.column_type.clickhouse() == column.column_type.clickhouse() => None,
                    Some(_) => Some(format!("MODIFY COLUMN {}", definition(column))),
                })
                .collect(),
        )),
    }
    statements.push(create_view(names, schema));
    let dropped = existing
        .iter()
        .flat_map(|existing| &existing.values)
        .filter(|old| schema.retired.contains(&old.field));
    statements
        .extend(alter(dropped.map(|old| format!("DROP COLUMN IF EXISTS {}", ident(&old.field))).collect()));
    statements.extend(alter(vec![format!("MODIFY COMMENT {}", literal(&comment(Some(schema))))]));
    statements
}

fn create_table(table: &str, schema: &StreamSchema) -> String {
    let marks = MARKS.map(|(name, kind)| format!("{name} {kind}"));
    let columns: Vec<_> = schema.columns().map(definition).chain(marks).collect();
    format!(
        "CREATE TABLE IF NOT EXISTS {table} (\n    {},\n    _rank UInt128 MATERIALIZED {RANK}\n) \
         ENGINE = ReplacingMergeTree(_rank) ORDER BY ({})\nSETTINGS {DURABLE} COMMENT {}",
        columns.join(",\n    "),
        key_fields(schema),
        literal(&comment(Some(schema)))
    )
}

pub fn create_view(names: &Names, schema: &StreamSchema) -> String {
    let mut columns: Vec<_> = schema.columns().collect();
    columns.sort_by_key(|column| (column.attribute, column.is_shape));
    // If a column were named `live`, `live.size` would be read as a part of that column.
    let mut live = "live".to_owned();
    while columns.iter().any(|column| column.name.starts_with(&live) || column.field == live) {
        live.push('_');
    }
    format!(
        "CREATE OR REPLACE VIEW {} AS (SELECT {}\nFROM (SELECT * FROM {} FINAL WHERE NOT _deleted) AS {live})\nCOMMENT {}",
        qualified(names, &schema.stream),
        list(columns.iter().map(|column| format!(
            "{live}.{} AS {}",
            ident(&column.field),
            ident(&column.name)
        ))),
        qualified(names, &rows_table(schema)),
        literal(&view_comment(schema))
    )
}

pub fn drop_table(names: &Names, table: &str) -> String {
    format!("DROP TABLE IF EXISTS {} SYNC", qualified(names, table))
}
