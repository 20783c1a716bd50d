//! A stream as it is tied to its table: what was asked for, what the catalog said, and what is carried.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::filter::Filter;
use crate::joins::ADOPT_OUTBOX;
use crate::keyless::Keyless;
use crate::layout::{self, Layout};
use crate::selection::Selection;
use crate::serving::Serving;
use crate::source::{Attribute, Relation, Source};
use crate::spec::StreamSpec;
use crate::stream::{Column, StreamSchema};
use crate::types::{ColumnType, Kind};

/// Something that an operator has to put right.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{cause}; {mend}")]
pub struct Problem {
    pub cause: String,
    pub mend: String,
    /// The way on is a rebuild of its stream.
    #[serde(skip)]
    pub needs_rebuild: bool,
}

impl Problem {
    pub fn new(cause: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { cause: cause.into(), mend: mend.into(), needs_rebuild: false }
    }
}

/// A problem that does not stop the stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    pub problem: Problem,
    /// Changes are being missed while it lasts.
    pub loses_changes: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub spec: StreamSpec,
    pub source: Source,
    pub schema: StreamSchema,
    #[serde(flatten)]
    pub selection: Selection,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter: Option<Filter>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keyless: Option<Keyless>,
    /// The stored key's columns in the table, which a view may number differently.
    pub table_key: Vec<i16>,
    /// The numbers and names that the capture trigger was generated with. Empty with an adopted outbox.
    pub captured: Vec<(i16, String)>,
    /// The last `init --once` asked for a rebuild, which has been made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_rebuilt: bool,
}

/// A specification, and what `init` has had to ask the servers about it.
#[derive(Clone, Debug, Default)]
pub struct Asked {
    pub spec: StreamSpec,
    pub filter: Option<Filter>,
    /// By column, where PostgreSQL has statistics and the table has no primary key.
    pub rows_per_value: BTreeMap<i16, f64>,
    /// The stream's latest schema in Kafka or ClickHouse, which PostgreSQL may not know of.
    pub known: Option<StreamSchema>,
}

/// Where a generation starts.
#[derive(Clone, Copy, Debug)]
pub struct Start {
    pub generation: u32,
    pub since: i64,
    pub captures: bool,
}

pub(crate) const RUN_INIT: &str = "run `tidemark init`";

pub(crate) fn missing_column(relation: &Relation, setting: &str, name: &str) -> Problem {
    Problem::new(
        format!("`{setting}` names column {name:?}, which {relation} does not have"),
        format!("choose among: {}", relation.column_list()),
    )
}

/// The table's columns that the specification makes the key: those that it lists, the primary key, or else a unique
/// index that will do. `None` if there is none.
pub(crate) fn requested_key(
    spec: &StreamSpec,
    source: &Source,
    selection: &Selection,
) -> Result<Option<Vec<i16>>, Problem> {
    let table = &source.table;
    if let Some(names) = &spec.key {
        let number = |name: &String| {
            table.column(name).map(|c| c.number).ok_or_else(|| missing_column(table, "key", name))
        };
        return names.iter().map(number).collect::<Result<_, _>>().map(Some);
    }
    let will_do = |number: &i16| {
        let column = table.column_at(*number).filter(|column| column.not_null);
        column
            .and_then(|it| source.relation().column(&it.name))
            .is_some_and(|it| selection.carries(it.number))
    };
    let index = table.unique_indexes.iter().find(|index| index.primary || index.columns.iter().all(will_do));
    Ok(index.map(|index| index.columns.clone()))
}

/// Refuses what cannot be had without a key.
fn check_keyless(spec: &StreamSpec, table: &Relation, captures: bool) -> Result<(), Problem> {
    if !table.is_table() {
        return Err(Problem::new(
            format!("{table} is a view and has no primary key"),
            "set `key` to the columns that identify a row",
        ));
    }
    let needs = [
        ("`view`", spec.view.is_some()),
        ("search", spec.search.is_some()),
        ("an adopted outbox", !captures),
    ];
    needs.into_iter().find(|(_, is_used)| *is_used).map_or(Ok(()), |(what, _)| {
        Err(Problem::new(
            format!("{table} has no primary key, and {what} needs its rows told apart"),
            format!(
                "add one (ALTER TABLE {} ADD COLUMN id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY), \
                 or a unique index on NOT NULL columns",
                table.sql_name()
            ),
        ))
    })
}

pub(crate) fn check_not_hypertable(table: &Relation) -> Result<(), Problem> {
    if table.members.get(&table.oid).is_some_and(|member| member.is_hypertable) {
        return Err(Problem::new(
            format!("{table} is a TimescaleDB hypertable, whose chunks change in ways that no trigger sees"),
            format!("use declarative partitioning, or name a view of it in `table` and {ADOPT_OUTBOX}"),
        ));
    }
    Ok(())
}

/// Refuses a table in which `key` might not name exactly one row.
pub(crate) fn check_key(table: &Relation, key: &[i16]) -> Result<(), Problem> {
    if table.kind == 'r' && table.has_children {
        return Err(Problem::new(
            format!("{table} has inheritance children, whose writes its triggers do not see"),
            "use declarative partitioning, or take this table out of the file and make each child a stream",
        ));
    }
    if !table.is_table() {
        return Ok(());
    }
    if let Some(column) = key.iter().filter_map(|number| table.column_at(*number)).find(|c| !c.not_null) {
        return Err(Problem::new(
            format!("key column {:?} of {table} allows NULL", column.name),
            format!("ALTER TABLE {} ALTER COLUMN {} SET NOT NULL", table.sql_name(), column.sql_name()),
        ));
    }
    let is_unique =
        |index: &crate::source::UniqueIndex| index.columns.iter().all(|number| key.contains(number));
    if !key.contains(&crate::keyless::DIGEST) && !table.unique_indexes.iter().any(is_unique) {
        return Err(Problem::new(
            format!("no unique index of {table} lies within the key"),
            "create one, without a WHERE clause or expressions, or change `key`",
        ));
    }
    Ok(())
}

impl Binding {
    /// Starts a generation. `earlier` is the one that it replaces, whose exclusions and archive carry over.
    pub fn new(
        Asked { spec, filter, rows_per_value, known }: Asked,
        mut source: Source,
        start: Start,
        earlier: Option<&Self>,
    ) -> Result<Self, Problem> {
        if start.captures && !source.table.is_table() {
            return Err(Problem::new(
                format!("{} is not a table, so it cannot have a capture trigger", source.table),
                "name the table in `table` and the view in `view`, or adopt an outbox that the application writes",
            ));
        }
        check_not_hypertable(&source.table)?;
        let selection = Selection::of(&spec, source.relation(), earlier.map(Self::selected))?;
        let predecessor = earlier.map(|earlier| &earlier.schema).or(known.as_ref());
        // Its archived rows have no values for any other key.
        let stays_keyless =
            spec.key.is_none() && predecessor.is_some_and(|it| it.row_count().is_some() && it.has_archive());
        let (identity, keyless) = match requested_key(&spec, &source, &selection)?.filter(|_| !stays_keyless)
        {
            Some(identity) => (identity, None),
            None => {
                check_keyless(&spec, &source.table, start.captures)?;
                let before = earlier.and_then(|earlier| earlier.keyless.as_ref());
                let keyless =
                    Keyless::of(&source.table, &selection, spec.archives(), &rows_per_value, before);
                if keyless.digested.is_empty() {
                    let cause = format!("{} has no column to copy", source.table);
                    return Err(Problem::new(
                        cause,
                        "leave the table out, or give it a column that is not excluded",
                    ));
                }
                (keyless.add_to(&mut source.table), Some(keyless))
            }
        };
        check_key(&source.table, &identity)?;
        let mut table_key: Vec<_> =
            layout::order_by(&spec, &source.table)?.iter().map(|column| column.number).collect();
        let mut layout = Layout { order_by: table_key.len(), ..Layout::default() };
        for number in identity {
            let place = table_key.iter().position(|known| *known == number).unwrap_or_else(|| {
                table_key.push(number);
                table_key.len() - 1
            });
            layout.identity.extend((layout.order_by > 0).then_some(place));
        }
        let relation = source.relation();
        let mut schema = StreamSchema {
            stream: spec.name.clone(),
            generation: start.generation,
            version: 1,
            since: start.since,
            key: Vec::new(),
            values: Vec::new(),
            retired: Vec::new(),
            topic: spec.topic.clone(),
            layout,
            serving: Serving::default(),
        };
        for keyed in table_key.iter().filter_map(|number| source.table.column_at(*number)) {
            let setting = if spec.order_by.contains(&keyed.name) { "order_by" } else { "key" };
            let column =
                relation.column(&keyed.name).ok_or_else(|| missing_column(relation, setting, &keyed.name))?;
            let column = schema.new_column(column, ColumnType::Required(column.key_kind()), false);
            schema.key.push(column);
        }
        let is_rebuilt = earlier.is_some_and(|earlier| earlier.is_rebuilt);
        let mut binding = Self {
            spec,
            source,
            schema,
            selection,
            filter,
            keyless,
            table_key,
            captured: Vec::new(),
            is_rebuilt,
        };
        if start.captures {
            binding.check_joins()?;
        }
        binding.check_key_is_carried()?;
        binding.carry_new_columns();
        binding.adopt_names(start.captures);
        binding.settle_defaults(earlier);
        binding.check_filter()?;
        binding.inherit_archive(earlier, known.as_ref())?;
        binding.check_order_is_captured()?;
        binding.schema.layout = binding.layout(true)?;
        binding.schema.serving = Serving::resolve(&binding)?;
        Ok(binding)
    }

    pub fn name(&self) -> &str {
        &self.spec.name
    }

    pub(crate) fn selected(&self) -> (&Selection, &Relation) {
        (&self.selection, self.source.relation())
    }

    pub(crate) fn is_excluded(&self, attribute: i16) -> bool {
        !self.selection.carries(attribute)
    }

    pub(crate) fn check_key_is_carried(&self) -> Result<(), Problem> {
        match self.schema.key.iter().find(|column| self.is_excluded(column.attribute)) {
            Some(column) => Err(Problem::new(
                format!("column {:?} is both excluded and part of the key", column.name),
                "take it out of `exclude`, or add it to `columns`; or choose another `key` or `order_by`",
            )),
            None => Ok(()),
        }
    }

    /// Appends the source's columns that are neither carried nor excluded, and returns them.
    pub(crate) fn carry_new_columns(&mut self) -> Vec<Attribute> {
        let carried = |number| self.schema.columns().any(|column| column.attribute == number);
        let columns = self.source.relation().columns.iter();
        let new: Vec<_> =
            columns.filter(|c| !carried(c.number) && !self.is_excluded(c.number)).cloned().collect();
        for attribute in &new {
            let column = self.schema.new_column(attribute, attribute.value_type(), false);
            self.schema.values.push(column);
            if attribute.is_array {
                self.schema.add_shape(attribute);
            }
        }
        new
    }

    /// Takes on today's column names, in the view and in the trigger.
    pub(crate) fn adopt_names(&mut self, captures: bool) {
        let mut taken = BTreeSet::new();
        let mut columns: Vec<_> = self.schema.key.iter_mut().chain(&mut self.schema.values).collect();
        columns.sort_by_key(|column| column.is_shape);
        for column in columns {
            if let Some(attribute) = self.source.relation().column_at(column.attribute) {
                column.name = view_name(attribute, column.is_shape, |name| taken.contains(name));
                taken.insert(column.name.clone());
            }
        }
        if captures {
            self.captured =
                self.table_key_columns().map(|column| (column.number, column.name.clone())).collect();
        }
    }

    pub fn table_key_columns(&self) -> impl Iterator<Item = &Attribute> {
        self.table_key.iter().filter_map(|number| self.source.table.column_at(*number))
    }

    /// The PostgreSQL column behind one of the schema's.
    pub fn attribute(&self, column: &Column) -> &Attribute {
        self.source.relation().column_at(column.attribute).expect("a binding's schema matches its source")
    }

    /// The key columns, by their place in the key, whose order an index can give cheaply.
    pub fn walk_order(&self) -> Vec<usize> {
        let places = |index: &crate::source::UniqueIndex| {
            index.columns.iter().map(|number| self.table_key.iter().position(|key| key == number)).collect()
        };
        self.source
            .table
            .unique_indexes
            .iter()
            .find_map(places)
            .unwrap_or_else(|| (0..self.table_key.len()).collect())
    }

    pub fn warnings(&self) -> Vec<Warning> {
        let mut warnings = Vec::new();
        let mut warn = |cause: String, loses_changes| {
            warnings.push(Warning { problem: Problem::new(cause, RUN_INIT), loses_changes });
        };
        for column in self.schema.columns().filter(|column| !column.is_shape) {
            let now = &self.attribute(column).name;
            if *now != column.name {
                warn(
                    format!(
                        "column {:?} was renamed to {now:?}, and the copy keeps the old name",
                        column.name
                    ),
                    false,
                );
            }
        }
        if self.captured.is_empty() {
            return warnings;
        }
        let table = &self.source.table;
        for ((number, name), now) in self.captured.iter().zip(self.table_key_columns()) {
            // The trigger goes by the name, and by the number once that name is gone.
            if table.column(name).map_or(*number, |column| column.number) != now.number {
                warn(
                    format!(
                        "the trigger on {table} reads {name:?}, but the key column is now {:?}",
                        now.name
                    ),
                    true,
                );
            }
        }
        let triggers =
            table.members.values().map(|member| (member, member.trigger.as_ref().map(|t| t.enabled)));
        match triggers
            .filter(|(_, enabled)| *enabled != Some('A'))
            .min_by_key(|(_, enabled)| *enabled == Some('O'))
        {
            None => {}
            Some((member, None)) => warn(format!("{} has no capture trigger", member.name), true),
            // As `ENABLE TRIGGER` leaves it. Nothing shows whether such a write has been made.
            Some((member, Some('O'))) => warn(
                format!(
                    "the capture trigger on {} misses writes made with session_replication_role = replica",
                    member.name
                ),
                true,
            ),
            Some((member, Some(_))) => {
                warn(format!("the capture trigger on {} is disabled", member.name), true)
            }
        }
        warnings.extend(self.join_warning());
        warnings
    }

    pub fn loses_changes(&self) -> bool {
        self.warnings().iter().any(|warning| warning.loses_changes)
    }
}

fn view_name(attribute: &Attribute, is_shape: bool, taken: impl Fn(&str) -> bool) -> String {
    let mut name = format!("{}{}", attribute.name, if is_shape { "__shape" } else { "" });
    while taken(&name) {
        name.push('_');
    }
    name
}

impl StreamSchema {
    pub(crate) fn add_shape(&mut self, array: &Attribute) {
        self.values.push(self.new_column(array, ColumnType::Nullable(Kind::Text), true));
    }

    fn new_column(&self, attribute: &Attribute, column_type: ColumnType, is_shape: bool) -> Column {
        let name = view_name(attribute, is_shape, |name| self.columns().any(|column| column.name == name));
        Column {
            field: self.fresh_field(&name),
            name,
            column_type,
            attribute: attribute.number,
            is_shape,
            filled_after: None,
        }
    }
}
