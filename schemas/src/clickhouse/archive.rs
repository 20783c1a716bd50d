//! The archived rows of a stream's table, and how they are carried into its next generation.

use super::dialect::Dialect;
use super::merged::select_final;
use super::{ident, list, literal, qualified, rows_table, stored_columns};
use crate::archive::{Archived, Bounds, Limit};
use crate::names::Names;
use crate::partitions::Test;
use crate::stream::{Column, StreamSchema};
use crate::types::{ColumnType, Kind};
use crate::value::Value;

/// Dates are compared as numbers, which an older server does not clamp.
fn meets(schema: &StreamSchema, Limit { field, test, values }: &Limit, row: &str) -> Option<String> {
    let kind = schema.field(field)?.1.kind();
    let field = format!("{row}{}", ident(field));
    let constant = |text: &String| {
        Some(match (Value::from_text(text, kind)?, kind) {
            (Value::Int(number), _) => number.to_string(),
            (Value::Bool(value), _) => value.to_string(),
            (value, Kind::Decimal { scale, .. }) => {
                format!("toDecimal256({}, {scale})", literal(&value.to_text(kind)))
            }
            (value, _) => literal(&value.to_text(kind)),
        })
    };
    let operand = match kind {
        Kind::Date => format!("toInt32({field})"),
        Kind::Timestamp | Kind::TimestampTz => format!("toUnixTimestamp64Micro({field})"),
        // PostgreSQL sorts a UUID as its text does, and ClickHouse by its second half.
        Kind::Uuid => format!("toString({field})"),
        _ => field,
    };
    let constants = list(values.iter().map(constant).collect::<Option<Vec<_>>>()?);
    Some(match test {
        Test::Among if matches!(kind, Kind::Decimal { .. }) => format!("has([{constants}], {operand})"),
        _ => format!("{operand} {} ({constants})", test.operator()),
    })
}

/// It treats a limit that cannot be read as [`crate::archive::Places`] does.
fn is_within(schema: &StreamSchema, bounds: &Bounds, row: &str) -> String {
    let all = |conditions: Vec<String>| {
        format!("(1{})", conditions.iter().map(|it| format!(" AND {it}")).collect::<String>())
    };
    let within = bounds.within.iter().filter_map(|limit| meets(schema, limit, row));
    let but =
        bounds.but.iter().filter_map(|limits| limits.iter().map(|limit| meets(schema, limit, row)).collect());
    all(within.chain(but.map(|conditions| format!("NOT {}", all(conditions)))).collect())
}

/// A condition on a key's newest version in the table of `schema`. `row` comes before each column.
pub fn is_among<'a>(
    schema: &StreamSchema,
    ranges: impl IntoIterator<Item = &'a Archived>,
    row: &str,
) -> String {
    let range =
        |it: &Archived| format!(" OR {} AND {row}_seq <= {}", is_within(schema, &it.bounds, row), it.through);
    format!("(0{})", ranges.into_iter().map(range).collect::<String>())
}

/// What to append to a condition so that it leaves out the archived rows.
pub fn and_not_archived(schema: &StreamSchema, row: &str) -> String {
    match schema.has_archive() {
        true => format!(" AND NOT {}", is_among(schema, &schema.serving.archive, row)),
        false => String::new(),
    }
}

/// From a table of an earlier generation into the latest.
pub struct Carrying<'a> {
    pub names: &'a Names,
    pub from: &'a StreamSchema,
    pub to: &'a StreamSchema,
    pub dialect: Dialect,
}

impl Carrying<'_> {
    /// What a tombstone has.
    fn nothing(&self, column: &Column) -> String {
        match column.column_type {
            ColumnType::Required(Kind::Date) => "CAST(0 AS Date32)".to_owned(),
            other => format!("defaultValueOfTypeName({})", literal(&self.dialect.type_of(other))),
        }
    }

    fn value(&self, column: &Column) -> String {
        match self.from.field(&column.field) {
            Some(_) => format!(
                "CAST(_x__old.{}, {})",
                ident(&column.field),
                literal(&self.dialect.type_of(column.column_type))
            ),
            None => self.nothing(column),
        }
    }

    /// For each column with a new type, a query that fails or counts some rows unless each conversion leads back to its
    /// value. PostgreSQL is not there to say what else it should become.
    pub fn misfits(&self) -> impl Iterator<Item = (&Column, String)> {
        self.to.columns().filter_map(|column| {
            let old = self.from.field(&column.field)?.1.column_type;
            let stored = format!("_x__old.{}", ident(&column.field));
            let back = format!("CAST({}, {})", self.value(column), literal(&self.dialect.type_of(old)));
            let sql = format!(
                "SELECT countIf(ifNull({back} != {stored}, isNotNull({stored}))) FROM ({}) AS _x__old",
                self.old_rows(&self.is_carried())
            );
            (old.widened(column.column_type) != Some(column.column_type)).then_some((column, sql))
        })
    }

    pub fn count(&self) -> String {
        format!("SELECT count() FROM ({})", self.old_rows(&self.is_carried()))
    }

    fn old_rows(&self, condition: &str) -> String {
        select_final(self.from, "*", &qualified(self.names, &rows_table(self.from)), condition)
    }

    fn is_carried(&self) -> String {
        format!("NOT _deleted AND {}", is_among(self.from, self.ranges(), ""))
    }

    /// No seq lies above `since`, so every event of the new generation outranks what is carried.
    fn select(&self, values: impl Fn(&Column) -> String, condition: &str) -> String {
        let to = self.to;
        format!(
            "SELECT {}, toUInt64(least(_x__old._seq, {})), _x__old._offset, _x__old._deleted, _x__old._check FROM ({}) AS _x__old",
            list(to.key.iter().map(|column| self.value(column)).chain(to.values.iter().map(values))),
            to.since,
            self.old_rows(condition)
        )
    }

    /// Stores [`Self::rows`] or [`Self::tombstones`], with no words.
    pub fn insert(&self, select: &str) -> String {
        format!(
            "INSERT INTO {} ({}) {select} SETTINGS insert_deduplicate = 0, max_partitions_per_insert_block = 0",
            qualified(self.names, &rows_table(self.to)),
            stored_columns(self.to)
        )
    }

    /// The earlier table's own ranges count too, since its seqs may be those of another installation.
    fn ranges(&self) -> impl Iterator<Item = &Archived> {
        self.to.serving.archive.iter().chain(&self.from.serving.archive)
    }

    /// A query for them as the new table stores them.
    pub fn rows(&self) -> String {
        self.select(|column| self.value(column), &self.is_carried())
    }

    /// Those of a rebuild that was never finished, which may cover rows of the generation before it.
    pub fn tombstones(&self) -> String {
        let within: String =
            self.ranges().map(|it| format!(" OR {}", is_within(self.from, &it.bounds, ""))).collect();
        self.select(|column| self.nothing(column), &format!("_deleted AND (0{within})"))
    }
}
