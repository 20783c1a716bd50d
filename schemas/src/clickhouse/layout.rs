//! A stream's [`crate::layout::Layout`] as parts of DDL, and the skip indexes that keep look-ups by key cheap.

use std::collections::BTreeMap;

use super::casts::{digits, each, shown};
use super::cluster::everywhere;
use super::dialect::Dialect;
use super::{derived, ident, literal, rows_table};
use crate::casts::Cast;
use crate::fit::Fit;
use crate::layout::{Layout, Term};
use crate::names::Names;
use crate::stream::{Column, StreamSchema};
use crate::types::Kind;

/// Finds the names of our indexes in a table's definition.
pub const INDEX_NAMES: &str = "INDEX (_x__index_[0-9a-f]+) ";
/// Ends the name of the constraint that has a row parked if its type under `types` cannot hold a value.
pub const FITS_ITS_TYPE: &str = "_fits_its_type";

pub fn converted_field(field: &str) -> String {
    format!("_x__as_{field}")
}

fn converted(schema: &StreamSchema) -> impl Iterator<Item = (&Column, &Term)> {
    schema.columns().filter_map(|column| Some((column, schema.layout.types.get(&column.field)?)))
}

/// A select list of all that a view or a search reads.
pub fn all_columns(schema: &StreamSchema) -> String {
    let computed =
        converted(schema).map(|(column, _)| converted_field(&column.field)).chain(derived::lengths(schema));
    computed.fold("*".to_owned(), |all, name| format!("{all}, {}", ident(&name)))
}

struct Conversion<'a> {
    cast: Option<&'a Cast>,
    to: &'a Term,
}

impl<'a> Conversion<'a> {
    fn new(schema: &'a StreamSchema, column: &Column, to: &'a Term) -> Self {
        Self { cast: schema.serving.casts.get(&column.field), to }
    }

    fn input(&self, stored: &str) -> String {
        match self.cast {
            Some(Cast::Number { .. }) => digits(stored),
            Some(cast) => cast.apply(stored, 0),
            None => stored.to_owned(),
        }
    }

    fn rounds(&self) -> bool {
        matches!(self.to.family(), "Float32" | "Float64")
    }

    /// NULL where that fails.
    fn apply(&self, stored: &str) -> String {
        match self.rounds() {
            true => format!("to{}OrNull(toString({}))", self.to.family(), self.input(stored)),
            false => format!("accurateCastOrNull({}, {})", self.input(stored), literal(&self.to.to_string())),
        }
    }

    /// ClickHouse drops digits and hours without a word, so the result has to lead back to the input.
    fn is_exact(&self, stored: &str, result: &str, stored_type: &str) -> String {
        let input = self.input(stored);
        let leads_back = match self.cast {
            // To overflow is not to round.
            _ if self.rounds() => format!(
                "isFinite({result}) OR isNotNull({result}) AND NOT match(toString({input}), '[0-9]$')"
            ),
            _ if self.to.family() == "JSON" => format!("isNotNull({result})"),
            Some(Cast::Number { .. } | Cast::Money { .. } | Cast::Interval) => {
                format!(
                    "{} = {}",
                    digits(&format!("toString({result})")),
                    digits(&format!("toString({input})"))
                )
            }
            _ => format!("accurateCastOrNull({result}, {}) = {input}", literal(stored_type)),
        };
        let misfit =
            self.cast.filter(|cast| **cast == Cast::Interval).and_then(|cast| cast.misfit(stored, 0));
        format!(
            "(isNull({stored}) OR ifNull(({leads_back}) AND NOT {}, 0))",
            misfit.as_deref().unwrap_or("0")
        )
    }
}

/// The definitions of the columns that `types` adds.
pub(super) fn converted_columns(schema: &StreamSchema) -> impl Iterator<Item = String> {
    converted(schema).map(|(column, to)| {
        let conversion = Conversion::new(schema, column, to);
        format!(
            "{} {} MATERIALIZED {}",
            ident(&converted_field(&column.field)),
            if column.is_scalar() { format!("Nullable({to})") } else { format!("Array(Nullable({to}))") },
            each(column.column_type, &ident(&column.field), |stored| conversion.apply(stored))
        )
    })
}

pub(super) fn constraints(schema: &StreamSchema, dialect: Dialect) -> impl Iterator<Item = String> {
    converted(schema).map(move |(column, to)| {
        let (stored, result) = (ident(&column.field), ident(&converted_field(&column.field)));
        let is_exact = |stored, result| {
            Conversion::new(schema, column, to).is_exact(stored, result, &dialect.name_of(column.kind()))
        };
        let check = match column.is_scalar() {
            true => is_exact(&stored, &result),
            false => format!(
                "arrayAll((_x__in, _x__out) -> {}, {stored}, {result})",
                is_exact("_x__in", "_x__out")
            ),
        };
        format!("CONSTRAINT {} CHECK _deleted OR {check}", ident(&format!("{}{FITS_ITS_TYPE}", column.field)))
    })
}

/// What has to go before a column that had a type under `types` can be dropped.
pub(super) fn unconvert(field: &str) -> [String; 2] {
    [
        format!("DROP CONSTRAINT IF EXISTS {}", ident(&format!("{field}{FITS_ITS_TYPE}"))),
        format!("DROP COLUMN IF EXISTS {}", ident(&converted_field(field))),
    ]
}

/// The type of a column's index. The primary index is of no use for a key column that the view casts, or that `order_by`
/// has put behind others, so those get one unasked.
pub(super) fn index_type(schema: &StreamSchema, column: &Column, fit: &Fit) -> Option<String> {
    if let Some(wanted) = schema.layout.indexes.get(&column.field) {
        return Some(wanted.to_string());
    }
    let place = schema.key.iter().position(|key| key.field == column.field && key.attribute > 0)?;
    let is_displaced = (1..=place).contains(&schema.layout.order_by);
    let kind = match schema.serving.casts.get(&column.field) {
        _ if schema.layout.types.contains_key(&column.field) => "minmax",
        // They are sorted as text, so a granule's range says little, and no Bloom filter takes a decimal.
        Some(Cast::Number { .. } | Cast::Money { .. } | Cast::Interval) => "set(0)",
        Some(Cast::Address) => "bloom_filter(0.001)",
        _ if is_displaced && matches!(column.kind(), Kind::Int64 | Kind::Text | Kind::Bytes | Kind::Uuid) => {
            "bloom_filter(0.001)"
        }
        _ if is_displaced || !shown(schema, column, "", Some(fit)).is_stored => "minmax",
        _ => return None,
    };
    Some(kind.to_owned())
}

/// ClickHouse uses an index only for the very expression that it is on, so each is named by its definition's digest.
pub fn index_name(definition: &str) -> String {
    format!("_x__index_{:016x}", xxhash_rust::xxh3::xxh3_64(definition.as_bytes()))
}

fn named(definition: String, granularity: u32) -> (String, String) {
    let name = index_name(&definition);
    (name.clone(), format!("{name} {definition} GRANULARITY {granularity}"))
}

/// The definitions by name. Each is on the view's expression for its column.
pub fn indexes(schema: &StreamSchema, fit: &Fit) -> BTreeMap<String, String> {
    let index = |column: &Column| {
        let (value, kind) = (shown(schema, column, "", Some(fit)).value, index_type(schema, column, fit)?);
        Some(named(format!("({value}) TYPE {kind}"), 1))
    };
    schema.columns().filter_map(index).collect()
}

/// What leads from the `present` indexes to those that are wanted. It does not wait for the parts that exist.
pub fn reindex(
    names: &Names,
    schema: &StreamSchema,
    fit: &Fit,
    dialect: Dialect,
    present: &[String],
) -> Vec<String> {
    // A table is made without these, since some builds of ClickHouse lack them whatever their version. Each part has one.
    let of_search =
        derived::text_indexes(schema, dialect).into_iter().chain(derived::vector_index(schema, dialect));
    let mut wanted = indexes(schema, fit);
    wanted.extend(of_search.map(|definition| named(definition, 100_000_000)));
    let drops = present
        .iter()
        .filter(|name| !wanted.contains_key(*name))
        .map(|name| format!("DROP INDEX IF EXISTS {name}"));
    let additions =
        wanted.iter().filter(|(name, _)| !present.contains(name)).flat_map(|(name, definition)| {
            [format!("ADD INDEX IF NOT EXISTS {definition}"), format!("MATERIALIZE INDEX {name}")]
        });
    let table = everywhere(names, &rows_table(schema));
    drops
        .chain(additions)
        .map(|change| format!("ALTER TABLE {table} {change} SETTINGS mutations_sync = 0, alter_sync = 0"))
        .collect()
}

/// For each setting that has a user's SQL: its key in the file, and a schema with no other that it does not rest on.
pub fn trials(schema: &StreamSchema) -> Vec<(String, StreamSchema)> {
    let with = |layout| StreamSchema { layout: Layout { partition_by: None, ..layout }, ..schema.clone() };
    let mut trials = Vec::new();
    if schema.layout.partition_by.is_some() {
        // A tombstone has to fall into its row's partition.
        let (layout, values) = (schema.layout.of_columns(|_| false), Vec::new());
        trials.push(("partition_by".to_owned(), StreamSchema { layout, values, ..schema.clone() }));
    }
    for column in schema.columns() {
        let all = schema.layout.of_columns(|field| *field == column.field);
        let up_to_codec = Layout { indexes: BTreeMap::new(), ..all.clone() };
        let up_to_type = Layout { codecs: BTreeMap::new(), ..up_to_codec.clone() };
        let steps = [
            ("types", &all.types, up_to_type),
            ("codecs", &all.codecs, up_to_codec),
            ("indexes", &all.indexes, all.clone()),
        ];
        for (key, _, layout) in steps.into_iter().filter(|(_, terms, _)| !terms.is_empty()) {
            trials.push((format!("{key}.{}", column.name), with(layout)));
        }
    }
    trials
}
