//! What Tidemark creates in ClickHouse. Every statement can be repeated, by several processes at once.

use serde::{Deserialize, Serialize};

use super::cluster::{and_caught_up, everywhere, on_cluster, replicated, view_settings};
use super::dialect::{Dialect, clamped};
use super::merged::select_final;
use super::{
    MARKS, heartbeats, ident, is_live, key_fields, labels, list, literal, of_current_tables, qualified,
    rows_table, suspensions,
};
use crate::CLICKHOUSE_FORMAT;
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
pub const OWNER: &str = "_tidemark_owner";
/// The tables that [`create_bookkeeping`] makes, in the order in which to drop them.
pub const BOOKKEEPING: [&str; 7] = [
    SERVED_VIEW,
    "_tidemark_ledger",
    "_tidemark_holes",
    "_tidemark_parked",
    heartbeats::TABLE,
    suspensions::TABLE,
    OWNER,
];

pub fn create_bookkeeping(names: &Names) -> Vec<String> {
    let values = [
        ("database", &*ident(names.pipeline())),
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

fn definition(column: &Column, dialect: Dialect) -> String {
    format!("{} {}", ident(&column.field), dialect.type_of(column.column_type))
}

fn alter(table: &str, changes: Vec<String>) -> Option<String> {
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
        None => Some(format!("ADD COLUMN IF NOT EXISTS {}", definition(column, dialect))),
        Some(old) if dialect.type_of(old.column_type) == dialect.type_of(column.column_type) => None,
        Some(_) => Some(format!("MODIFY COLUMN {}", definition(column, dialect))),
    };
    alter(table, schema.values.iter().filter_map(change).collect())
}

/// Drops the columns that were retired.
pub(super) fn narrow(table: &str, existing: &StreamSchema, schema: &StreamSchema) -> Option<String> {
    let dropped = existing.values.iter().filter(|old| schema.retired.contains(&old.field));
    alter(table, dropped.map(|old| format!("DROP COLUMN IF EXISTS {}", ident(&old.field))).collect())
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
        definition(column, dialect)
    )
}

/// Brings a stream's table from `existing` to `schema`, while the view keeps answering. Unless it `serves`, the view is
/// another generation's.
pub fn migrate(
    names: &Names,
    existing: Option<&StreamSchema>,
    schema: &StreamSchema,
    dialect: Dialect,
    serves: bool,
) -> Vec<String> {
    let (table, view) = (everywhere(names, &rows_table(schema)), serves.then(|| create_view(names, schema)));
    let change = |change: String| alter(&table, vec![change]);
    let steps = match existing {
        None => vec![Some(create_table(names, schema, dialect)), view],
        Some(existing) => vec![
            tombstone_check(existing)
                .and_then(|_| change(format!("DROP CONSTRAINT IF EXISTS {TOMBSTONE_CONSTRAINT}"))),
            widen(&table, existing, schema, dialect),
            view,
            narrow(&table, existing, schema),
            tombstone_check(schema).and_then(|check| change(format!("ADD CONSTRAINT IF NOT EXISTS {check}"))),
        ],
    };
    let ready = change(format!("MODIFY COMMENT {}", literal(&comment(Some(schema)))));
    steps.into_iter().chain([ready]).flatten().collect()
}

pub(super) fn column_definitions(schema: &StreamSchema, dialect: Dialect) -> String {
    let marks = MARKS.map(|(name, kind)| format!("{name} {kind}"));
    let rank = format!("_rank UInt128 MATERIALIZED {RANK}");
    schema
        .columns()
        .map(|column| definition(column, dialect))
        .chain(marks)
        .chain([rank])
        .collect::<Vec<_>>()
        .join(",\n    ")
}

/// A search reads one scope, and pays for the whole granules at both ends of it.
pub(super) fn table_settings(names: &Names, schema: &StreamSchema) -> String {
    let durable = durable(names);
    match &schema.serving.search {
        Some(search) => {
            format!("{durable}, index_granularity = {}", if search.vector.is_some() { 256 } else { 1024 })
        }
        None => durable,
    }
}

fn create_table(names: &Names, schema: &StreamSchema, dialect: Dialect) -> String {
    format!(
        "CREATE TABLE IF NOT EXISTS {} (\n    {}{}\n) \
         ENGINE = {}ReplacingMergeTree(_rank) ORDER BY ({})\nSETTINGS {} COMMENT {}",
        everywhere(names, &rows_table(schema)),
        column_definitions(schema, dialect),
        tombstone_check(schema).map(|check| format!(",\n    CONSTRAINT {check}")).unwrap_or_default(),
        replicated(names),
        key_fields(schema),
        table_settings(names, schema),
        literal(&comment(Some(schema)))
    )
}

/// `value`, in a query that fails on a version which lacks it. ClickHouse leaves out the whole expression where the
/// column is not read. It may evaluate it before the view has passed over a tombstone.
fn refusing_unfilled(value: &str, row: &str, column: &Column) -> String {
    let Some(after) = column.filled_after else { return value.to_owned() };
    let message = format!(
        "column {} was added after this version of a row was copied: leave it out, or read again after \
         `tidemark wait`, and at a later pin",
        column.name
    );
    format!(
        "if(throwIf({row}._seq <= {after} AND NOT {row}._deleted, {}), defaultValueOfArgumentType({value}), {value})",
        literal(&message)
    )
}

/// Selects the columns of `rows` under their PostgreSQL names, and in that order.
pub(super) fn select_named(schema: &StreamSchema, rows: &str) -> String {
    let mut columns: Vec<_> = schema.columns().collect();
    columns.sort_by_key(|column| (column.attribute, column.is_shape));
    // If a column were named `live`, `live.size` would be read as a part of that column.
    let mut live = "live".to_owned();
    while columns.iter().any(|column| column.name.starts_with(&live) || column.field == live) {
        live.push('_');
    }
    let named = |column: &&Column| {
        let mut value = format!("{live}.{}", ident(&column.field));
        if schema.serving.clamp_dates.contains(&column.field) {
            value = clamped(&value, column.column_type);
        }
        format!("{} AS {}", refusing_unfilled(&value, &live, column), ident(&column.name))
    };
    format!("SELECT {}\nFROM ({rows}) AS {live}", list(columns.iter().map(named)))
}

pub fn create_view(names: &Names, schema: &StreamSchema) -> String {
    let (table, label) = (qualified(names, &rows_table(schema)), labels::of_live_rows(schema));
    let is_shown = format!("{} AND {}", is_live(schema), labels::carrying(&label));
    format!(
        "CREATE OR REPLACE VIEW {}{} AS ({}{})\nCOMMENT {}",
        everywhere(names, &schema.stream),
        security(names),
        select_named(schema, &select_final(schema, "*", &table, &is_shown)),
        view_settings(names),
        literal(&label)
    )
}

pub fn drop_table(names: &Names, table: &str) -> String {
    format!("DROP TABLE IF EXISTS {} SYNC", everywhere(names, table))
}

pub fn drop_database(names: &Names) -> String {
    format!("DROP DATABASE IF EXISTS {}{} SYNC", ident(names.pipeline()), on_cluster(names))
}
