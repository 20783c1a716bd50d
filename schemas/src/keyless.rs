//! A table with no unique key, which is a multiset.
//!
//! Its stream has a row for each distinct row of the table, keyed on a digest of the carried columns, with a count that
//! the views repeat it by. No index finds a digest, so the key also has the text of one column, the locator. These are
//! added to the table's description, and from there on are columns like any other.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::binding::{Binding, Problem};
use crate::selection::Selection;
use crate::source::{Attribute, Relation, Traits};
use crate::stream::{Column, StreamSchema};
use crate::types::Kind;

pub const LOCATOR: i16 = -101;
pub const DIGEST: i16 = -102;
pub const COUNT: i16 = -103;

/// Without an index, each batch that has a change of the table reads all of it.
pub const MAX_SCANNED_BYTES: i64 = 32 << 20;
/// An index is of no help where one value has more rows than this.
const MAX_ROWS_PER_VALUE: f64 = 100_000.0;

/// Columns are given by name, as the trigger has them. So it stands only while none is added, dropped or renamed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keyless {
    pub digested: BTreeSet<String>,
    pub locator: Option<String>,
    /// With `archive`, the columns that the table is partitioned by. They join the key, which has to tell a row's partition.
    pub placed: BTreeSet<String>,
}

/// The lower, the more distinct values a column of the type tends to have.
fn rank(column: &Attribute) -> Option<u8> {
    match column.binary_kind().filter(|_| !column.is_array && !column.inputs.has_expression())? {
        Kind::Uuid => Some(0),
        Kind::Timestamp | Kind::TimestampTz => Some(1),
        Kind::Int64 | Kind::Int32 | Kind::Int16 => Some(2),
        Kind::Date => Some(3),
        _ => column.is_varying_text().then_some(4),
    }
}

impl Keyless {
    /// `rows_per_value` is what PostgreSQL's statistics say, by column. The `earlier` locator stays while it is as good as any.
    pub(crate) fn of(
        table: &Relation,
        selection: &Selection,
        archives: bool,
        rows_per_value: &BTreeMap<i16, f64>,
        earlier: Option<&Self>,
    ) -> Self {
        let carried = || table.own_columns().filter(|column| selection.carries(column.number));
        let spread = |column: &Attribute| rows_per_value.get(&column.number).copied();
        let is_earlier =
            |column: &Attribute| earlier.is_some_and(|it| it.locator.as_ref() == Some(&column.name));
        let helps = |column: &Attribute| {
            table.indexed.contains(&column.number)
                && (is_earlier(column) || spread(column).is_none_or(|rows| rows <= MAX_ROWS_PER_VALUE))
        };
        // A key is shown in reports, so it has no free text, and is never all of a row.
        let may_be_shown = |column: &Attribute| !column.is_varying_text() && carried().count() > 1;
        let candidates = carried().filter(|it| rank(it).is_some() && (helps(it) || may_be_shown(it)));
        let locator = candidates.min_by_key(|it| {
            (!helps(it), !is_earlier(it), spread(it).map_or(u64::MAX, |rows| rows as u64), rank(it))
        });
        let bounds = table.members.values().filter_map(|member| member.bound.as_ref()).filter(|_| archives);
        let kept =
            earlier.iter().flat_map(|earlier| &earlier.placed).filter(|name| table.column(name).is_some());
        Self {
            digested: carried().filter(|it| !it.inputs.has_expression()).map(|it| it.name.clone()).collect(),
            locator: locator.map(|column| column.name.clone()),
            placed: bounds.map(|bound| &bound.column).chain(kept).cloned().collect(),
        }
    }

    /// Whether its trigger still gives the keys that a reader would.
    pub(crate) fn fits(
        &self,
        (before, table): (&Relation, &Relation),
        selection: &Selection,
        archives: bool,
    ) -> bool {
        let now = Self::of(table, selection, archives, &BTreeMap::new(), Some(self));
        let keeps_name = |name: &String| {
            before
                .column(name)
                .and_then(|column| table.successor(before, column))
                .is_some_and(|it| it.name == *name)
        };
        (&now.digested, &now.placed) == (&self.digested, &self.placed)
            && self.digested.iter().all(keeps_name)
            && self.locator.iter().all(|name| table.column(name).and_then(rank).is_some())
    }

    /// Adds its columns to the table, and returns those that identify a row.
    pub(crate) fn add_to(&self, table: &mut Relation) -> Vec<i16> {
        table.columns.retain(|column| column.number > 0);
        let any = |has: fn(&Traits) -> bool| {
            self.digested.iter().filter_map(|name| table.column(name)).any(|column| has(&column.traits))
        };
        let traits = Traits {
            has_money: any(|it| it.has_money),
            has_object_names: any(|it| it.has_object_names),
            operator_schema: None,
        };
        let column = |number, name: &str, type_name: &str| Attribute {
            number,
            name: name.to_owned(),
            not_null: true,
            declared: type_name.to_owned(),
            type_schema: "pg_catalog".to_owned(),
            type_name: type_name.to_owned(),
            type_modifier: -1,
            ..Attribute::default()
        };
        table.columns.extend(self.locator.as_ref().map(|_| column(LOCATOR, "_row_locator", "text")));
        table.columns.push(Attribute { traits, ..column(DIGEST, "_row_digest", "uuid") });
        table.columns.push(column(COUNT, "_row_count", "int8"));
        let placed = self.placed.iter().filter_map(|name| Some(table.column(name)?.number));
        placed.chain(self.locator.as_ref().map(|_| LOCATOR)).chain([DIGEST]).collect()
    }
}

impl Binding {
    pub(crate) fn locator(&self) -> Option<&Attribute> {
        self.source.table.column(self.keyless.as_ref()?.locator.as_ref()?)
    }

    /// What to say if the table has more than [`MAX_SCANNED_BYTES`]. `None` if an index finds its rows.
    pub fn when_too_large(&self) -> Option<Problem> {
        let table = &self.source.table;
        self.keyless.as_ref()?;
        let index = match self.locator() {
            Some(locator) if table.indexed.contains(&locator.number) => return None,
            Some(locator) => format!("CREATE INDEX ON {} ({})", table.sql_name(), locator.sql_name()),
            None => "an index on an integer, uuid, time or text column with many values".to_owned(),
        };
        Some(Problem::new(
            format!(
                "{table} has no unique key and no index that finds its rows, and above {} MiB it is too large to be \
                 read for every change",
                MAX_SCANNED_BYTES >> 20
            ),
            format!("give it a primary key, or {index}; then run `tidemark init`"),
        ))
    }
}

impl StreamSchema {
    /// How often each row occurs, if the table has no key.
    pub fn row_count(&self) -> Option<&Column> {
        self.values.iter().find(|column| column.attribute == COUNT)
    }
}
