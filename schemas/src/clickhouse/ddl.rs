//! What Tidemark creates in ClickHouse. Every statement can be repeated, by several processes at once.

use serde::{Deserialize, Serialize};

use super::cluster::{and_caught_up, everywhere, on_cluster, replicated, view_settings};
use super::dialect::Dialect;
use super::{
    MARKS, derived, fits, heartbeats, ident, key_fields, labels, layout, list, literal, of_current_tables,
    rows_table, suspensions,
};
use crate::CLICKHOUSE_FORMAT;
use crate::fit::Fit;
use crate::names::Names;
use crate::postgres::render;
use crate::stream::{Column, StreamSchema};
use crate::types::{ColumnType, Kind};

/// The ledger must not outlive the rows that it vouches for, so parts are synced, merged ones too.
pub(super) fn durable(names: &Names) -> String {
    let synced = "fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1";
    match names.cluster() {
        // Deduplication would drop the replay of rows that were lost, also on their way into the history.
        Some(_) => format!(
            "{synced}, min_compressed_bytes_to_fsync_after_fetch = 1, replicated_deduplication_window = 0"
        ),
        None => synced.to_owned(),
    }
}

/// What follows a view's name.
pub(super) fn security(names: &Names) -> &'static str {
    if names.definer_views { " DEFINER = CURRENT_USER SQL SECURITY DEFINER" } else { "" }
}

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

pub const SERVED_VIEW: &str = "_tidemark_served";
pub const DIGESTS: &str = "_tidemark_digests";
pub const OWNER: &str = "_tidemark_owner";
/// The tables that [`create_bookkeeping`] makes, in the order in which to drop them.
pub const BOOKKEEPING: [&str; 9] = [
    SERVED_VIEW,
    "_tidemark_ledger",
    "_tidemark_holes",
    "_tidemark_parked",
    heartbeats::TABLE,
    suspensions::TABLE,
    fits::TABLE,
    DIGESTS,
    OWNER,
];

pub fn create_bookkeeping(names: &Names) -> Vec<String> {
    let values = [
        ("database", &*ident(names.database())),
        ("on_cluster", &on_cluster(names)),
        ("replicated", replicated(names)),
        ("view_settings", &view_settings(names)),
        ("security", security(names)),
        ("and_caught_up", &and_caught_up(names)),
        ("durable", &durable(names)),
        ("comment", &comment(None)),
        ("current", &of_current_tables(names)),
        ("said", heartbeats::SAID),
        ("as_of", heartbeats::AS_OF),
        ("is_fresh", heartbeats::IS_FRESH),
        ("behind", &heartbeats::behind()),
        ("suspended", &suspensions::standing(names)),
        ("viewed", &labels::viewed(names)),
    ];
    let sql = render(include_str!("../../sql/bookkeeping.sql"), &values);
    sql.split_terminator(";\n").map(|statement| statement.trim().to_owned()).collect()
}

fn definition(schema: &StreamSchema, column: &Column, dialect: Dialect) -> String {
    let codec = schema.layout.codecs.get(&column.field).map(|codec| format!(" {codec}"));
    format!("{} {}{}", ident(&column.field), dialect.stored_type(schema, column), codec.unwrap_or_default())
}

pub(super) fn alter(table: &str, changes: Vec<String>) -> Option<String> {
    (!changes.is_empty()).then(|| format!("ALTER TABLE {table} {}", list(changes)))
}

/// Adds and widens columns.
pub(super) fn widen(
    table: &str,
    existing: &StreamSchema,
    schema: &StreamSchema,
    dialect: Dialect,
) -> Option<String> {
    let change = |column: &Column| match existing.values.iter().find(|old| old.field == column.field) {
        None => Some(format!("ADD COLUMN IF NOT EXISTS {}", definition(schema, column, dialect))),
        Some(old) if dialect.type_of(old.column_type) == dialect.type_of(column.column_type) => None,
        Some(_) => Some(format!("MODIFY COLUMN {}", definition(schema, column, dialect))),
    };
    alter(table, schema.values.iter().filter_map(change).collect())
}

/// Drops the columns that were retired.
pub(super) fn narrow(table: &str, existing: &StreamSchema, schema: &StreamSchema) -> Vec<String> {
    let dropped = existing.values.iter().map(|old| &old.field).filter(|field| schema.retired.contains(field));
    let converted = dropped.clone().filter(|field| existing.layout.types.contains_key(*field));
    let columns = dropped.map(|field| format!("DROP COLUMN IF EXISTS {}", ident(field))).collect();
    let changes =
        converted.flat_map(|field| layout::unconvert(field)).map(|change| vec![change]).chain([columns]);
    changes.filter_map(|changes| alter(table, changes)).collect()
}

const TOMBSTONE_CONSTRAINT: &str = "tombstone_has_no_content";

/// Only where a row may be deleted and still have content, or is searched: it is checked on every insert.
fn tombstone_check(schema: &StreamSchema) -> Option<String> {
    let is_absent = |column: &Column| {
        let field = ident(&column.field);
        match column.column_type {
            ColumnType::Nullable(_) => format!(" AND isNull({field})"),
            ColumnType::Required(Kind::Text | Kind::Bytes | Kind::Uuid)
            | ColumnType::Array(_)
            | ColumnType::Vector => {
                format!(" AND empty({field})")
            }
            // A tombstone holds zeros, which is not every type's default: that of `Date32` is 1900.
            ColumnType::Required(_) => format!(" AND toFloat64({field}) = 0"),
        }
    };
    let serving = &schema.serving;
    (serving.soft_delete.is_some() || serving.expiry.is_some() || serving.search.is_some()).then(|| {
        let absent: String = schema.values.iter().map(is_absent).collect();
        format!("{TOMBSTONE_CONSTRAINT} CHECK NOT _deleted OR (1{absent})")
    })
}

/// Puts back, empty, a column that was dropped by hand.
pub fn restore_column(names: &Names, schema: &StreamSchema, column: &Column, dialect: Dialect) -> String {
    format!(
        "ALTER TABLE {} ADD COLUMN IF NOT EXISTS {}",
        everywhere(names, &rows_table(schema)),
        definition(schema, column, dialect)
    )
}

/// Statements to run before and after the views are replaced, so that those keep answering.
#[derive(Debug, Default)]
pub struct Migration {
    pub before: Vec<String>,
    pub after: Vec<String>,
}

/// Brings a stream's table from `existing` to `schema`.
pub fn migrate(
    names: &Names,
    existing: Option<&StreamSchema>,
    schema: &StreamSchema,
    dialect: Dialect,
) -> Migration {
    let table = everywhere(names, &rows_table(schema));
    let change = |change: String| alter(&table, vec![change]);
    let mut migration = Migration::default();
    let Migration { before, after } = &mut migration;
    match existing {
        None => before.push(create_table(names, &rows_table(schema), schema, dialect)),
        Some(existing) => {
            before.extend(
                tombstone_check(existing)
                    .and_then(|_| change(format!("DROP CONSTRAINT IF EXISTS {TOMBSTONE_CONSTRAINT}"))),
            );
            before.extend(widen(&table, existing, schema, dialect));
            after.extend(narrow(&table, existing, schema));
            after.extend(
                tombstone_check(schema)
                    .and_then(|check| change(format!("ADD CONSTRAINT IF NOT EXISTS {check}"))),
            );
        }
    }
    after.extend(change(format!("MODIFY COMMENT {}", literal(&comment(Some(schema))))));
    migration
}

pub(super) fn column_definitions(schema: &StreamSchema, dialect: Dialect) -> String {
    let marks = MARKS.map(|(name, kind)| format!("{name} {kind}"));
    let rank = format!("_rank UInt128 MATERIALIZED {RANK}");
    schema
        .columns()
        .map(|column| definition(schema, column, dialect))
        .chain(marks)
        .chain([rank])
        .chain(layout::converted_columns(schema))
        .chain(derived::word_columns(schema))
        .collect::<Vec<_>>()
        .join(",\n    ")
}

/// A search reads one scope, and pays for the whole granules at both ends of it.
pub(super) fn table_settings(names: &Names, schema: &StreamSchema) -> String {
    // A part that is merged away is otherwise kept for eight minutes, in case the merged one was not synced.
    let durable = format!("{}, old_parts_lifetime = 30", durable(names));
    // A sink's full batch stays a compact part: one data file to write and sync, and not two or more for each column.
    let common = format!("{durable}, min_bytes_for_wide_part = {}", 64 << 20);
    match &schema.serving.search {
        Some(search) => {
            format!("{common}, index_granularity = {}", if search.vector.is_some() { 256 } else { 1024 })
        }
        None => common,
    }
}

pub fn create_table(names: &Names, name: &str, schema: &StreamSchema, dialect: Dialect) -> String {
    let indexes =
        layout::indexes(schema, &Fit::default()).into_values().map(|index| format!("INDEX {index}"));
    let parts: Vec<_> = [column_definitions(schema, dialect)]
        .into_iter()
        .chain(derived::direction_column(schema))
        .chain(indexes)
        .chain(tombstone_check(schema).map(|check| format!("CONSTRAINT {check}")))
        .chain(layout::constraints(schema, dialect))
        .collect();
    format!(
        "CREATE TABLE IF NOT EXISTS {} (\n    {}\n) \
         ENGINE = {}ReplacingMergeTree(_rank){} ORDER BY ({})\nSETTINGS {} COMMENT {}",
        everywhere(names, name),
        parts.join(",\n    "),
        replicated(names),
        schema.layout.partition_by.as_ref().map(|term| format!(" PARTITION BY {term}")).unwrap_or_default(),
        key_fields(schema),
        table_settings(names, schema),
        literal(&comment(Some(schema)))
    )
}

pub fn drop_table(names: &Names, table: &str) -> String {
    format!("DROP TABLE IF EXISTS {} SYNC", everywhere(names, table))
}

pub fn drop_database(names: &Names) -> String {
    format!("DROP DATABASE IF EXISTS {}{} SYNC", ident(names.database()), on_cluster(names))
}
