//! Queries that read a stream's rows.
//!
//! Every query for rows gives the same columns: the key's place among those asked for, the row's size (NULL
//! if there is no row), the key, and the values. Values are NULL when the size is above the limit, so that an
//! oversized row never leaves the server. A row that is soft-deleted or has expired counts as no row.
//!
//! They run under the prelude of [`RowQueries::needs`], and so perhaps on the role's path: every name is qualified.

use super::compare::{column_of, compare, needed_on_path, parse, schemas_named};
use super::settings::Needs;
use super::{keyless, list, marks, text_form};
use crate::binding::Binding;
use crate::source::Attribute;
use crate::stream::Column;
use crate::types::{ColumnType, Kind};

pub const PLACE: usize = 0;
pub const SIZE: usize = 1;
pub const FIRST_KEY: usize = 2;

/// A row is parked if the text of one of its key's columns has more bytes.
pub const MAX_KEY_BYTES: usize = 1 << 20;

/// Cuts a key's text to where it is seen to be too long, so that no more of it leaves the server.
pub(super) fn cut(text: &str) -> String {
    format!("pg_catalog.substr({text}, 1, {})", MAX_KEY_BYTES + 2)
}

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
    /// The column with the row's `ctid`, if ranges go by that and not by the key.
    place: Option<&'static str>,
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
/// Ends each row of a stream whose `soft_delete` column can hold a value that says neither.
pub const UNCLEAR: &str = "is_unclear";

fn key_as_sent(attribute: &Attribute) -> String {
    let value = column_of(attribute);
    if attribute.key_kind() == Kind::Text {
        format!("pg_catalog.concat({value})")
    } else {
        format!("{value}::{}", attribute.cast())
    }
}

fn value_as_sent(column: &Column, attribute: &Attribute) -> String {
    let value = column_of(attribute);
    if column.is_shape {
        return format!(
            "CASE WHEN pg_catalog.array_ndims({value}) OPERATOR(pg_catalog.>) 1 \
             OR pg_catalog.array_lower({value}, 1) OPERATOR(pg_catalog.<>) 1 THEN pg_catalog.array_dims({value}) \
             WHEN {value} IS NOT NULL THEN '' END"
        );
    }
    match (column.column_type, attribute.binary_kind()) {
        // What `vector_send` gives, after a record's header. Calling it by name would need a right to its schema.
        (ColumnType::Vector, _) => format!(
            "CASE WHEN {value} IS NOT NULL THEN pg_catalog.substr(pg_catalog.record_send(ROW({value})), 13) END"
        ),
        (_, Some(_)) => format!("{value}::{}", attribute.cast()),
        (ColumnType::Array(_), None) => format!(
            "CASE WHEN {value} IS NOT NULL THEN ARRAY(SELECT {} FROM (SELECT pg_catalog.unnest({value}) AS element) elements) END",
            text_form("element")
        ),
        (_, None) => text_form(&value),
    }
}

impl<'a> RowQueries<'a> {
    pub fn new(binding: &'a Binding) -> Self {
        Self {
            binding,
            relation: match binding.keyless {
                Some(_) => keyless::walked(binding, ""),
                None => binding.source.relation().sql_name(),
            },
            within: "true",
            absent: Absent::Hidden,
            place: binding.keyless.as_ref().map(|_| keyless::PLACE),
        }
    }

    /// Ranges follow the table's pages, which reads each once. A row that is updated meanwhile may be missed.
    pub fn by_pages(self) -> Self {
        Self { place: self.place.or(Some("ctid")), ..self }
    }

    /// For the guard, which has to say why a row is absent.
    pub fn marked(self) -> Self {
        Self { absent: Absent::Marked, ..self }
    }

    /// What every one of these queries needs.
    pub fn needs(&self) -> Needs<'a> {
        self.needs_with(false)
    }

    /// For [`Self::keys_to_queue`] with a predicate.
    pub fn predicate_prelude(&self) -> String {
        self.needs_with(true).prelude()
    }

    /// [`Self::needs`] where `has_users_code` says whether the statement has more of it than the relation does.
    pub fn needs_with(&self, has_users_code: bool) -> Needs<'a> {
        let is_view_or_guard =
            !self.binding.source.relation().is_table() || matches!(self.absent, Absent::Marked);
        // Such a key must print as it does in the trigger, or its row would look deleted.
        let key_follows_path = self.key().any(|(_, attribute)| attribute.traits.has_object_names);
        let marker =
            self.binding.soft_delete().and_then(|(marker, _)| marker.traits.operator_schema.as_deref());
        Needs {
            has_users_code: (has_users_code || is_view_or_guard) && !key_follows_path,
            lc_monetary: self.binding.lc_monetary(),
            schemas: self.key().flat_map(|(_, attribute)| schemas_named(attribute)).chain(marker).collect(),
            on_path: needed_on_path(&self.walk_columns()),
        }
    }

    /// Whether its rows end in [`UNCLEAR`].
    pub fn can_be_unclear(&self) -> bool {
        marks::is_unclear(self.binding).is_some()
    }

    fn parse(&self, text: &str, attribute: &Attribute) -> String {
        parse(text, self.binding.source.relation(), attribute)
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
        let (mut inner, mut outer, mut sizes) = (keys, String::new(), vec!["0::bigint".to_owned()]);
        let mut are_plain = self.binding.source.relation().is_table();
        for (place, column) in self.binding.schema.values.iter().enumerate().filter(|_| with_values) {
            let attribute = self.binding.attribute(column);
            are_plain &= attribute.binary_kind().is_some()
                && !attribute.is_array
                && column.column_type != ColumnType::Vector;
            inner.push(format!("{} AS v{place}", value_as_sent(column, attribute)));
            sizes.push(match (column.column_type, column.kind()) {
                // Joining it to nothing undoes its compression. Each element is sent with its length.
                (ColumnType::Array(_), _) => format!(
                    "coalesce(pg_catalog.pg_column_size(pg_catalog.array_cat(v{place}, NULL)) \
                     OPERATOR(pg_catalog.+) (4::bigint OPERATOR(pg_catalog.*) pg_catalog.cardinality(v{place})), 0)"
                ),
                (ColumnType::Vector, _) | (_, Kind::Text | Kind::Bytes) => format!("coalesce(pg_catalog.octet_length(v{place}), 0)"),
                _ => {
                    outer += &format!(", t.v{place}");
                    continue;
                }
            });
            outer += &format!(", CASE WHEN t.size OPERATOR(pg_catalog.<=) {limit} THEN t.v{place} END");
        }
        let mut filter = filter.to_owned();
        match self.absent {
            Absent::Hidden => {
                filter += &format!(" AND NOT {}", marks::is_absent(self.binding));
                if let Some(unclear) = marks::is_unclear(self.binding) {
                    inner.push(format!("{unclear} AS {UNCLEAR}"));
                    outer += &format!(", t.{UNCLEAR}");
                }
            }
            Absent::Marked => {
                filter += &format!(" AND {}", self.binding.passes());
                let conditions = [marks::is_deleted, marks::is_expired, marks::is_temporary];
                for (name, mark) in MARKS.into_iter().zip(conditions.map(|condition| condition(self.binding)))
                {
                    inner.push(format!("{} AS {name}", mark.as_deref().unwrap_or("false")));
                    outer += &format!(", t.{name}");
                }
            }
            Absent::Unnoticed => {}
        }
        let subquery = format!(
            "(SELECT *, {} AS size FROM (SELECT {} FROM {} r WHERE {filter}{}) sent OFFSET 0) t",
            sizes.join(" OPERATOR(pg_catalog.+) "),
            list(inner),
            self.relation,
            if are_plain { "" } else { " OFFSET 0" }
        );
        (outer, subquery)
    }

    /// Looks up keys, bound as one `text[]` for each key column. Those whose places, counted from 1, are in
    /// the `int8[]` bound after them are taken to have no row.
    pub fn by_keys(&self, limit: usize) -> String {
        if self.binding.keyless.is_some() {
            return self.by_digests(limit);
        }
        let (mut keys, mut conditions) = (Vec::new(), Vec::new());
        for (place, attribute) in self.key() {
            let mut text = format!("q.k{place}");
            if attribute.type_name == "bpchar" && !attribute.is_array && attribute.type_modifier > 4 {
                text = format!("pg_catalog.rpad({text}, {})", attribute.type_modifier - 4);
            }
            conditions.push(compare(&[attribute], "=", &self.parse(&text, attribute)));
            if attribute.key_kind() == Kind::Text {
                // Equal is not identical: under citext, `Bob` finds the row that is now `bob`.
                conditions.push(format!(
                    "{} COLLATE pg_catalog.\"C\" OPERATOR(pg_catalog.=) {text}",
                    key_as_sent(attribute)
                ));
                keys.push(text);
            } else {
                keys.push(self.parse(&text, attribute));
            }
        }
        conditions.push(format!("q.place OPERATOR(pg_catalog.<>) ALL (${})", keys.len() + 1));
        let (values, found) = self.measured(vec!["true".to_owned()], true, &conditions.join(" AND "), limit);
        format!(
            "SELECT q.place, t.size, {}{values} FROM {} LEFT JOIN LATERAL {found} ON true",
            list(keys),
            self.bound_keys()
        )
    }

    /// A full join cannot be a nested loop, which would compare every key with every row.
    fn by_digests(&self, limit: usize) -> String {
        let asked = |(place, attribute): (usize, &Attribute)| match attribute.key_kind() {
            Kind::Text => format!("q.k{place}"),
            _ => self.parse(&format!("q.k{place}"), attribute),
        };
        let (counted, asked) = (keyless::counted(self.binding), self.key().map(asked).collect::<Vec<_>>());
        let (values, found) =
            Self { relation: counted, ..self.clone() }.measured(self.sent_key(), true, "true", limit);
        format!(
            "SELECT q.place, t.size, {}{values} FROM {} FULL JOIN {found} ON {} WHERE coalesce(q.place, 0) > 0",
            asked.join(", "),
            self.bound_keys(),
            keyless::has_key(&asked)
        )
    }

    /// For [`Binding::when_too_large`].
    pub fn too_large(&self) -> String {
        keyless::too_large(self.binding)
    }

    /// The rows whose key is in the `text[]` `$1`, in any order. One walk of the index finds them all, at some 60%
    /// of the cost of [`Self::by_keys`]. `None` unless the key is one plain column of a table without partitions,
    /// each of which would be searched for every key.
    pub fn among_keys(&self, limit: usize) -> Option<String> {
        let ([column], None) = (&self.binding.schema.key[..], &self.binding.keyless) else { return None };
        let (attribute, relation) = (self.binding.attribute(column), self.binding.source.relation());
        let element = match (attribute.type_schema.as_str(), attribute.type_name.as_str()) {
            _ if attribute.is_array || relation.kind != 'r' || relation.has_children => return None,
            ("pg_catalog", "int2" | "int4" | "int8") => "int8",
            ("pg_catalog", "text" | "varchar") => "text",
            ("pg_catalog", "uuid") => "uuid",
            _ => return None,
        };
        // The subquery hides the number of keys from the planner, which would scan the whole table for so many.
        let filter = format!(
            "{} OPERATOR(pg_catalog.=) ANY ((SELECT $1::pg_catalog.{element}[])::pg_catalog.{element}[])",
            column_of(attribute)
        );
        Some(self.scan(&filter, true, limit))
    }

    fn bound_keys(&self) -> String {
        format!(
            "ROWS FROM ({}) WITH ORDINALITY AS q ({}, place)",
            list(self.key().map(|(place, _)| format!("pg_catalog.unnest(${})", place + 1))),
            list(self.key().map(|(place, _)| format!("k{place}")))
        )
    }

    /// The keys bound as in [`Self::by_keys`], for [`super::outbox::Outbox::queue`].
    pub fn given_keys(&self) -> String {
        format!("SELECT * FROM {}", self.bound_keys())
    }

    fn range(&self, bounds: Bounds) -> String {
        let columns = self.walk_columns();
        let side = |operator: &str, parameter: u8| {
            if let Some(place) = self.place {
                return format!(
                    " AND r.{place} OPERATOR(pg_catalog.{operator}) (${parameter})[1]::pg_catalog.tid"
                );
            }
            let parts = columns
                .iter()
                .enumerate()
                .map(|(n, column)| self.parse(&format!("(${parameter})[{}]", n + 1), column));
            format!(" AND {}", compare(&columns, operator, &list(parts)))
        };
        let (lower, upper) = (bounds.lower.then(|| side(">", 1)), bounds.upper.then(|| side("<=", 2)));
        format!("{}{}{}", self.within, lower.unwrap_or_default(), upper.unwrap_or_default())
    }

    /// The bound that ends a chunk of `rows` rows, or no row if fewer are left.
    pub fn chunk_end(&self, has_lower: bool, rows: usize) -> String {
        if self.place.is_some() {
            return keyless::chunk_end(self.binding, self.within, has_lower, rows);
        }
        let columns = list(self.walk_columns().into_iter().map(column_of));
        format!(
            "SELECT ARRAY[{}] FROM (SELECT {columns} FROM {} r WHERE {} ORDER BY {columns} OFFSET {} LIMIT 1) r",
            list(
                self.walk_columns()
                    .into_iter()
                    .map(|attribute| format!("pg_catalog.concat({})", column_of(attribute)))
            ),
            self.relation,
            self.range(Bounds { lower: has_lower, upper: false }),
            rows.saturating_sub(1)
        )
    }

    fn sent_key(&self) -> Vec<String> {
        self.key().map(|(place, attribute)| format!("{} AS k{place}", key_as_sent(attribute))).collect()
    }

    fn scan(&self, filter: &str, with_values: bool, limit: usize) -> String {
        let (values, rows) = self.measured(self.sent_key(), with_values, filter, limit);
        let sent = |(place, attribute): (usize, &Attribute)| match attribute.key_kind() {
            Kind::Text | Kind::Bytes => cut(&format!("t.k{place}")),
            _ => format!("t.k{place}"),
        };
        format!("SELECT 0::bigint, t.size, {}{values} FROM {rows}", list(self.key().map(sent)))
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
        let clauses = format!(
            "TABLESAMPLE pg_catalog.system ({pages}) WHERE pg_catalog.random() OPERATOR(pg_catalog.<) {}",
            percent / pages
        );
        let sample = match self.binding.keyless {
            Some(_) => keyless::walked(self.binding, &clauses),
            None => format!("(SELECT {key} FROM {} {clauses})", self.relation),
        };
        Self { relation: sample, absent: Absent::Unnoticed, ..self.clone() }.scan("true", false, 0)
    }

    /// The keys in a range that meet an operator's `predicate`, for [`super::outbox::Outbox::queue`].
    pub fn keys_to_queue(&self, bounds: Bounds, predicate: Option<&str>) -> String {
        format!(
            "SELECT {} FROM {} r WHERE {} AND {} AND (\n{}\n)",
            list(self.key().map(|(place, attribute)| format!(
                "pg_catalog.concat({}) AS k{place}",
                column_of(attribute)
            ))),
            self.relation,
            self.range(bounds),
            self.binding.passes(),
            predicate.unwrap_or("true")
        )
    }

    /// In about `percent` of a table and at most `limit` rows: how many that are live by `earlier`'s settings are
    /// absent by these, and how many are live by `earlier`'s.
    pub fn newly_absent(&self, earlier: &Binding, percent: f64, limit: u64) -> String {
        let mut unchanged = Binding { spec: earlier.spec.clone(), ..self.binding.clone() };
        unchanged.schema.serving = earlier.schema.serving.clone();
        // One that was corrected after a rename can no longer be run.
        let table = &self.binding.source.table;
        if earlier.filter.iter().all(|filter| filter.check_names(&earlier.source.table, table).is_ok()) {
            unchanged.filter.clone_from(&earlier.filter);
        }
        let is_table = self.binding.source.relation().is_table();
        format!(
            "SELECT pg_catalog.count(*) FILTER (WHERE is_absent), pg_catalog.count(*) \
             FROM (SELECT {} AS is_absent FROM {} r {} WHERE NOT {} LIMIT {limit}) live",
            marks::is_absent(self.binding),
            self.binding.source.relation().sql_name(),
            if is_table { format!("TABLESAMPLE pg_catalog.system ({percent})") } else { String::new() },
            marks::is_absent(&unchanged)
        )
    }

    /// Its plan says how many rows the planner expects.
    pub fn explain_count(&self) -> String {
        format!("EXPLAIN (FORMAT JSON) SELECT FROM {} r WHERE {}", self.relation, self.within)
    }
}
