//! Queries that read a stream's rows.
//!
//! Every query for rows gives the same columns: the key's place among those asked for, the row's size (NULL
//! if there is no row), the key, and the values. Values are NULL when the size is above the limit, so that an
//! oversized row never leaves the server. A row that is soft-deleted or has expired counts as no row.

use super::{ident, list, text_form};
use crate::binding::Binding;
use crate::source::Attribute;
use crate::stream::Column;
use crate::types::{ColumnType, Kind};

pub const PLACE: usize = 0;
pub const SIZE: usize = 1;
pub const FIRST_KEY: usize = 2;

/// Which ends of a range of keys are given. Each is bound as a `text[]` of the columns in walk order: the
/// lower as `$1`, exclusive, and the upper as `$2`, inclusive.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub lower: bool,
    pub upper: bool,
}

#[derive(Clone, Debug)]
pub struct RowQueries<'a> {
    binding: &'a Binding,
    relation: String,
    /// What every range of keys is narrowed by.
    within: &'a str,
    absent: Absent,
}

/// What becomes of the rows that are soft-deleted or have expired.
#[derive(Clone, Copy, Debug)]
enum Absent {
    Hidden,
    /// They are read, and every row ends in the [`MARKS`].
    Marked,
    /// They are read like any other.
    Unnoticed,
}

/// Whether the row is soft-deleted, expired and temporary.
pub const MARKS: [&str; 3] = ["is_deleted", "is_expired", "is_temporary"];

fn column_of(attribute: &Attribute) -> String {
    format!("r.{}", attribute.sql_name())
}

fn key_as_sent(attribute: &Attribute) -> String {
    let value = column_of(attribute);
    if attribute.key_kind() == Kind::Text {
        format!("concat({value})")
    } else {
        format!("{value}::{}", attribute.cast())
    }
}

fn value_as_sent(column: &Column, attribute: &Attribute) -> String {
    let value = column_of(attribute);
    if column.is_shape {
        return format!(
            "CASE WHEN array_ndims({value}) > 1 OR array_lower({value}, 1) <> 1 THEN array_dims({value}) \
             WHEN {value} IS NOT NULL THEN '' END"
        );
    }
    match (column.column_type, attribute.binary_kind()) {
        (ColumnType::Vector, _) => format!("{}.vector_send({value})", ident(&attribute.type_schema)),
        (_, Some(_)) => format!("{value}::{}", attribute.cast()),
        (ColumnType::Array(_), None) => format!(
            "CASE WHEN {value} IS NOT NULL THEN ARRAY(SELECT {} FROM (SELECT unnest({value}) AS element) elements) END",
            text_form("element")
        ),
        (_, None) => text_form(&value),
    }
}

/// A queued key's text as a value to compare the column with.
fn parse(text: &str, attribute: &Attribute) -> String {
    if attribute.key_kind() == Kind::Int64 {
        format!("{text}::int8")
    } else if attribute.enum_labels.is_some() && !attribute.is_array {
        // A cast would fail on a label that has since been renamed, and that key is simply gone.
        format!(
            "(SELECT label FROM unnest(enum_range(NULL::{})) label WHERE concat(label) = {text})",
            attribute.cast()
        )
    } else {
        format!("{text}::{}", attribute.cast())
    }
}

impl<'a> RowQueries<'a> {
    pub fn new(binding: &'a Binding) -> Self {
        Self {
            binding,
            relation: binding.source.relation().sql_name(),
            within: "true",
            absent: Absent::Hidden,
        }
    }

    /// For the guard, which has to say why a row is absent.
    pub fn marked(self) -> Self {
        Self { absent: Absent::Marked, ..self }
    }

    /// A condition for each of [`MARKS`] that the stream has a column for.
    fn marks(&self) -> [Option<String>; 3] {
        let schema = &self.binding.schema;
        let column = |field: Option<&String>| {
            let (_, column) = schema.field(field?)?;
            Some((column_of(self.binding.attribute(column)), column.kind()))
        };
        let is_set = |(value, kind)| match kind {
            Kind::Bool => format!("{value} IS TRUE"),
            _ if kind.is_integer() || matches!(kind, Kind::Decimal { .. }) => {
                format!("({value} <> 0) IS TRUE")
            }
            _ => format!("num_nulls({value}) = 0"),
        };
        let serving = &schema.serving;
        [
            column(serving.soft_delete.as_ref()).map(is_set),
            column(serving.expiry.as_ref())
                .map(|(value, _)| format!("({value} <= statement_timestamp()) IS TRUE")),
            column(serving.search.as_ref().and_then(|search| search.temporary.as_ref())).map(is_set),
        ]
    }

    /// Ranges have only the rows that meet a [`Binding::slice_condition`].
    pub fn within(self, partition: Option<&'a str>) -> Self {
        Self { within: partition.unwrap_or(self.within), ..self }
    }

    fn key(&self) -> impl Iterator<Item = (usize, &'a Attribute)> + use<'a> {
        let binding = self.binding;
        binding.schema.key.iter().map(move |column| binding.attribute(column)).enumerate()
    }

    fn walk_columns(&self) -> Vec<&'a Attribute> {
        let place_to_column = |place: usize| self.binding.attribute(&self.binding.schema.key[place]);
        self.binding.walk_order().into_iter().map(place_to_column).collect()
    }

    /// The outer select list and the subquery `t` that it reads. `OFFSET 0` keeps a value from being computed
    /// once for its size and again for itself, and is left out where each is a plain column.
    fn measured(&self, keys: Vec<String>, with_values: bool, filter: &str, limit: usize) -> (String, String) {
        let (mut inner, mut outer, mut sizes) = (keys, String::new(), vec!["0::int8".to_owned()]);
        let mut are_plain = self.binding.source.relation().is_table();
        for (place, column) in self.binding.schema.values.iter().enumerate().filter(|_| with_values) {
            let attribute = self.binding.attribute(column);
            are_plain &= attribute.binary_kind().is_some()
                && !attribute.is_array
                && column.column_type != ColumnType::Vector;
            inner.push(format!("{} AS v{place}", value_as_sent(column, attribute)));
            let measure = match (column.column_type, column.kind()) {
                (ColumnType::Array(_), _) => "pg_column_size",
                (ColumnType::Vector, _) | (_, Kind::Text | Kind::Bytes) => "octet_length",
                _ => {
                    outer += &format!(", t.v{place}");
                    continue;
                }
            };
            sizes.push(format!("coalesce({measure}(v{place}), 0)"));
            outer += &format!(", CASE WHEN t.size <= {limit} THEN t.v{place} END");
        }
        let mut filter = filter.to_owned();
        match self.absent {
            Absent::Hidden => {
                let [deleted, expired, _] = self.marks();
                filter.extend(
                    [deleted, expired].into_iter().flatten().map(|mark| format!(" AND NOT ({mark})")),
                );
            }
            Absent::Marked => {
                for (name, mark) in MARKS.into_iter().zip(self.marks()) {
                    inner.push(format!("{} AS {name}", mark.as_deref().unwrap_or("false")));
                    outer += &format!(", t.{name}");
                }
            }
            Absent::Unnoticed => {}
        }
        let subquery = format!(
            "(SELECT *, {} AS size FROM (SELECT {} FROM {} r WHERE {filter}{}) sent OFFSET 0) t",
            sizes.join(" + "),
            list(inner),
            self.relation,
            if are_plain { "" } else { " OFFSET 0" }
        );
        (outer, subquery)
    }

    /// Looks up keys, bound as one `text[]` for each key column. Those whose places, counted from 1, are in
    /// the `int8[]` bound after them are taken to have no row.
    pub fn by_keys(&self, limit: usize) -> String {
        let (mut keys, mut conditions) = (Vec::new(), Vec::new());
        for (place, attribute) in self.key() {
            let mut text = format!("q.k{place}");
            if attribute.type_name == "bpchar" && !attribute.is_array && attribute.type_modifier > 4 {
                text = format!("rpad({text}, {})", attribute.type_modifier - 4);
            }
            conditions.push(format!("{} = {}", column_of(attribute), parse(&text, attribute)));
            if attribute.key_kind() == Kind::Text {
                // Equal is not identical: under citext, `Bob` finds the row that is now `bob`.
                conditions.push(format!("{} COLLATE \"C\" = {text}", key_as_sent(attribute)));
                keys.push(text);
            } else {
                keys.push(parse(&text, attribute));
            }
        }
        conditions.push(format!("q.place <> ALL (${})", keys.len() + 1));
        let (values, found) = self.measured(vec!["true".to_owned()], true, &conditions.join(" AND "), limit);
        format!(
            "SELECT q.place, t.size, {}{values} FROM {} LEFT JOIN LATERAL {found} ON true",
            list(keys),
            self.bound_keys()
        )
    }

    /// The rows whose key is in the `text[]` `$1`, in any order. One walk of the index finds them all, at some 60%
    /// of the cost of [`Self::by_keys`]. `None` unless the key is one plain column of a table without partitions,
    /// each of which would be searched for every key.
    pub fn among_keys(&self, limit: usize) -> Option<String> {
        let [column] = &self.binding.schema.key[..] else { return None };
        let (attribute, relation) = (self.binding.attribute(column), self.binding.source.relation());
        let element = match (attribute.type_schema.as_str(), attribute.type_name.as_str()) {
            _ if attribute.is_array || relation.kind != 'r' || relation.has_children => return None,
            ("pg_catalog", "int2" | "int4" | "int8") => "int8",
            ("pg_catalog", "text" | "varchar") => "text",
            ("pg_catalog", "uuid") => "uuid",
            _ => return None,
        };
        // The subquery hides the number of keys from the planner, which would scan the whole table for so many.
        let filter = format!("{} = ANY ((SELECT $1::{element}[])::{element}[])", column_of(attribute));
        Some(self.scan(&filter, true, limit))
    }

    fn bound_keys(&self) -> String {
        format!(
            "unnest({}) WITH ORDINALITY AS q ({}, place)",
            list(self.key().map(|(place, _)| format!("${}", place + 1))),
            list(self.key().map(|(place, _)| format!("k{place}")))
        )
    }

    /// The keys bound as in [`Self::by_keys`], for [`super::outbox::Outbox::queue`].
    pub fn given_keys(&self) -> String {
        format!("SELECT * FROM {}", self.bound_keys())
    }

    fn range(&self, bounds: Bounds) -> String {
        let columns = self.walk_columns();
        let row = list(columns.iter().map(|attribute| column_of(attribute)));
        let side = |operator: &str, parameter: u8| {
            let parts = columns
                .iter()
                .enumerate()
                .map(|(n, column)| parse(&format!("(${parameter})[{}]", n + 1), column));
            format!(" AND ({row}) {operator} ({})", list(parts))
        };
        let (lower, upper) = (bounds.lower.then(|| side(">", 1)), bounds.upper.then(|| side("<=", 2)));
        format!("{}{}{}", self.within, lower.unwrap_or_default(), upper.unwrap_or_default())
    }

    /// The bound that ends a chunk of `rows` rows, or no row if fewer are left.
    pub fn chunk_end(&self, has_lower: bool, rows: usize) -> String {
        let columns = list(self.walk_columns().into_iter().map(column_of));
        format!(
            "SELECT ARRAY[{}] FROM (SELECT {columns} FROM {} r WHERE {} ORDER BY {columns} OFFSET {} LIMIT 1) r",
            list(
                self.walk_columns().into_iter().map(|attribute| format!("concat({})", column_of(attribute)))
            ),
            self.relation,
            self.range(Bounds { lower: has_lower, upper: false }),
            rows.saturating_sub(1)
        )
    }

    fn scan(&self, filter: &str, with_values: bool, limit: usize) -> String {
        let keys =
            self.key().map(|(place, attribute)| format!("{} AS k{place}", key_as_sent(attribute))).collect();
        let (values, rows) = self.measured(keys, with_values, filter, limit);
        format!(
            "SELECT 0::int8, t.size, {}{values} FROM {rows}",
            list(self.key().map(|(place, _)| format!("t.k{place}")))
        )
    }

    pub fn rows_in_range(&self, bounds: Bounds, limit: usize) -> String {
        self.scan(&self.range(bounds), true, limit)
    }

    pub fn keys_in_range(&self, bounds: Bounds) -> String {
        self.scan(&self.range(bounds), false, 0)
    }

    /// The keys of about `percent` of a table's rows.
    pub fn sampled_keys(&self, percent: f64) -> String {
        // PostgreSQL draws whole pages. A small sample of narrow rows would be one or two of them, or none,
        // so more pages are drawn and their rows are thinned.
        const SPREAD: f64 = 16.0;
        let pages = (percent * SPREAD).min(100.0);
        // The role may have no right to the excluded columns.
        let key = list(self.key().map(|(_, attribute)| attribute.sql_name()));
        let sample = format!(
            "(SELECT {key} FROM {} TABLESAMPLE SYSTEM ({pages}) WHERE random() < {})",
            self.relation,
            percent / pages
        );
        Self { relation: sample, absent: Absent::Unnoticed, ..self.clone() }.scan("true", false, 0)
    }

    /// The keys in a range that meet an operator's `predicate`, for [`super::outbox::Outbox::queue`].
    pub fn keys_to_queue(&self, bounds: Bounds, predicate: Option<&str>) -> String {
        format!(
            "SELECT {} FROM {} r WHERE {} AND (\n{}\n)",
            list(
                self.key().map(|(place, attribute)| format!("concat({}) AS k{place}", column_of(attribute)))
            ),
            self.relation,
            self.range(bounds),
            predicate.unwrap_or("true")
        )
    }

    /// Its plan says how many rows the planner expects.
    pub fn explain_count(&self) -> String {
        format!("EXPLAIN (FORMAT JSON) SELECT FROM {} r WHERE {}", self.relation, self.within)
    }
}
