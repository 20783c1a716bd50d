//! Queries on a stream's table. Keys are RowBinary, and travel as hexadecimal so that no text needs quoting.

use super::archive::{and_not_archived, is_among};
use super::dialect::Dialect;
use super::merged::select_final;
use super::{ident, is_expired, is_live, key_fields, list, literal, qualified, rows_table};
use crate::archive::Archived;
use crate::codec::{CodecError, RowLayout};
use crate::names::Names;
use crate::partitions::{Limit, Slice, Test};
use crate::stream::Column;
use crate::types::Kind;
use crate::value::Value;

#[derive(Clone, Debug)]
pub struct TableQueries {
    layout: RowLayout,
    table: String,
}

fn decoded(structure: &str, rows: &[u8]) -> String {
    format!("(SELECT * FROM format(RowBinary, {}, unhex('{}')))", literal(structure), hex::encode(rows))
}

fn constant(dialect: Dialect, column: &Column, bytes: &[u8]) -> String {
    match (column.kind(), bytes.try_into()) {
        (Kind::Int64, Ok(bytes)) => i64::from_le_bytes(bytes).to_string(),
        (kind, _) => format!("assumeNotNull({})", decoded(&format!("v {}", dialect.name_of(kind)), bytes)),
    }
}

impl TableQueries {
    pub fn new(names: &Names, layout: RowLayout) -> Self {
        Self { table: qualified(names, &rows_table(layout.schema())), layout }
    }

    pub fn layout(&self) -> &RowLayout {
        &self.layout
    }

    /// Quoted and qualified.
    pub fn table(&self) -> &str {
        &self.table
    }

    pub fn key(&self) -> String {
        key_fields(self.layout.schema())
    }

    pub fn stored_columns(&self) -> String {
        super::stored_columns(self.layout.schema())
    }

    pub fn insert(&self) -> String {
        let schema = self.layout.schema();
        // A vector index takes so long to build that every stream would wait for it, so that is left to merges.
        let settings = schema
            .layout
            .directions
            .as_ref()
            .map_or("", |_| " SETTINGS materialize_skip_indexes_on_insert = 0");
        format!(
            "INSERT INTO {} ({}){settings} FORMAT RowBinaryWithNamesAndTypes",
            self.table,
            super::inserted_columns(schema)
        )
    }

    /// A condition: the key is one of `keys`, which lie end to end.
    pub fn key_in(&self, keys: &[u8]) -> String {
        let columns = self.layout.schema().key.iter().enumerate();
        let structure = list(
            columns
                .map(|(place, column)| format!("k{place} {}", self.layout.dialect().name_of(column.kind()))),
        );
        format!("({}) IN {}", self.key(), decoded(&structure, keys))
    }

    /// Spelt out column by column, which the primary index can use and a tuple comparison cannot.
    fn beyond(&self, operator: &str, or_equal: bool, parts: &[&[u8]]) -> String {
        let columns: Vec<_> = self.layout.schema().key.iter().zip(parts).collect();
        columns.into_iter().rev().fold(u8::from(or_equal).to_string(), |rest, (column, bytes)| {
            let (field, value) = (ident(&column.field), constant(self.layout.dialect(), column, bytes));
            let (mut passes, mut equals) =
                (format!("{field} {operator} {value}"), format!("{field} = {value}"));
            // NaN sorts last, and meets no comparison.
            if matches!(column.kind(), Kind::Float32 | Kind::Float64) {
                passes += &format!(" OR isNaN({field}) {operator} isNaN({value})");
                equals = format!("({equals} OR (isNaN({field}) AND isNaN({value})))");
            }
            format!("({passes} OR ({equals} AND {rest}))")
        })
    }

    /// A condition: the key's leading columns lie above `lower` and not above `upper`.
    pub fn key_between(&self, lower: Option<&[u8]>, upper: Option<&[u8]>) -> Result<String, CodecError> {
        let mut conditions = vec!["1".to_owned()];
        for (bound, operator, or_equal) in [(lower, ">", false), (upper, "<", true)] {
            if let Some(bound) = bound {
                conditions.push(self.beyond(operator, or_equal, &self.layout.split_key(bound)?));
            }
        }
        Ok(conditions.join(" AND "))
    }

    /// A condition: the key sorts before `upper`.
    pub fn key_before(&self, upper: &[u8]) -> Result<String, CodecError> {
        Ok(self.beyond("<", false, &self.layout.split_key(upper)?))
    }

    /// A condition: the key lies within a partition's bounds.
    pub fn key_within(&self, slice: &Slice) -> String {
        let dialect = self.layout.dialect();
        let condition = |Limit { place, test, values }: &Limit| {
            let column = self.layout.schema().key.get(*place)?;
            let (field, kind, operator) = (ident(&column.field), column.kind(), test.operator());
            let stored = values.iter().map(|text| Some(Value::from_text(text, kind)?.to_row_binary(kind)));
            let stored = stored.collect::<Option<Vec<_>>>()?.concat();
            Some(match (test, kind) {
                (Test::Among, _) => {
                    format!("{field} IN {}", decoded(&format!("v {}", dialect.name_of(kind)), &stored))
                }
                // PostgreSQL sorts a UUID as its text does, and ClickHouse by its second half.
                (_, Kind::Uuid) => format!("toString({field}) {operator} {}", literal(values.first()?)),
                _ => format!("{field} {operator} {}", constant(dialect, column, &stored)),
            })
        };
        slice.0.iter().filter_map(condition).chain(["1".to_owned()]).collect::<Vec<_>>().join(" AND ")
    }

    fn merged(&self, columns: &str, condition: &str) -> String {
        select_final(self.layout.schema(), columns, &self.table, condition)
    }

    /// The newest version of each key that meets a condition *on the key*, tombstones included.
    pub fn newest(&self, condition: &str) -> String {
        self.merged(&self.stored_columns(), condition)
    }

    /// The same without tombstones and expired rows.
    pub fn newest_live(&self, condition: &str) -> String {
        self.newest(&format!("{condition} AND {}", is_live(self.layout.schema())))
    }

    /// `condition`, for a row that PostgreSQL should have too.
    pub fn unarchived(&self, condition: &str) -> String {
        format!("{condition}{}", and_not_archived(self.layout.schema(), ""))
    }

    /// The archived rows whose key meets `of_key`, and that meet a user's `condition` on the view's columns.
    pub fn archived_keys(&self, of_key: &str, condition: &str) -> String {
        let schema = self.layout.schema();
        let key = schema
            .key
            .iter()
            .enumerate()
            .map(|(place, it)| format!("_x__row.{} AS _x__k{place}", ident(&it.field)));
        let named = schema.columns().map(|it| format!("_x__row.{} AS {}", ident(&it.field), ident(&it.name)));
        let archived =
            format!("{of_key} AND NOT _deleted AND {}", is_among(schema, &schema.serving.archive, ""));
        let places = list((0..schema.key.len()).map(|place| format!("_x__k{place}")));
        format!(
            "SELECT {places} FROM (SELECT {} FROM ({}) AS _x__row) WHERE (\n{condition}\n) ORDER BY {places}",
            list(key.chain(named)),
            self.merged("*", &archived)
        )
    }

    pub fn count_archived<'a>(&self, ranges: impl IntoIterator<Item = &'a Archived>) -> String {
        let condition = &format!("NOT _deleted AND {}", is_among(self.layout.schema(), ranges, ""));
        // A table without a key stores a row once, however often it occurs.
        let each = self.layout.schema().row_count().map_or("1".to_owned(), |count| ident(&count.field));
        self.merged(&format!("toUInt64(ifNull(sum({each}), 0))"), condition)
    }

    /// The first `limit` of [`Self::newest`] in key order, but for archived rows. An expired row is marked as deleted.
    pub fn newest_page(&self, condition: &str, limit: usize) -> String {
        let (schema, newest) = (self.layout.schema(), self.newest(&self.unarchived(condition)));
        let rows = match schema.serving.expiry {
            Some(_) => {
                format!("SELECT * REPLACE (toBool(NOT ({})) AS _deleted) FROM ({newest})", is_live(schema))
            }
            None => newest,
        };
        format!("{rows} ORDER BY {} LIMIT {limit}", self.key())
    }

    /// The keys whose newest version has expired. `None` if the stream's rows never do.
    pub fn expired_keys(&self, condition: &str) -> Option<String> {
        let (key, expired) = (self.key(), is_expired(self.layout.schema())?);
        Some(self.merged(&key, &format!("{condition} AND NOT _deleted AND {expired}")))
    }

    pub fn live_keys(&self, condition: &str) -> String {
        self.merged(&self.key(), &format!("{condition} AND NOT _deleted"))
    }

    /// Keys of about one in `one_in` stored rows, whatever their version.
    pub fn sampled_keys(&self, one_in: u64, limit: usize) -> String {
        format!(
            "SELECT DISTINCT {} FROM {} WHERE rand64() % {one_in} = 0 LIMIT {limit}",
            self.key(),
            self.table
        )
    }

    pub fn count_live(&self) -> String {
        self.merged("count()", &self.unarchived("NOT _deleted"))
    }
}
