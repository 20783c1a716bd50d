//! How a stream's table is sorted, partitioned, typed, compressed and indexed. It is fixed for a generation.
//!
//! A tombstone carries only the stored key, and `FINAL` collapses only rows whose sort keys are equal. So the columns of
//! `order_by` join the stored key, ahead of the table's own key, and a row whose values there change gets a new key.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::binding::{Binding, Problem, missing_column};
use crate::derived::{Directions, Words};
use crate::source::{Attribute, Relation};
use crate::spec::StreamSpec;
use crate::stream::{Column, StreamSchema};
use crate::types::{ColumnType, Kind};

/// A user's ClickHouse SQL: a name, a part in parentheses, or the two together. It cannot reach beyond its place in a statement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Term(String);

impl TryFrom<String> for Term {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const MAX_BYTES: usize = 4096;
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let group = text.trim_start_matches(is_word);
        // Quotes alternate with what stands between them.
        let unquoted: Vec<&str> = group.split('\'').step_by(2).collect();
        let code = unquoted.join("0");
        let mut depth = 0_i32;
        let closes_last = code.char_indices().all(|(place, c)| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            (depth == 0) == (place + 1 == code.len()) && depth >= 0
        });
        if text.is_empty() || text.len() > MAX_BYTES {
            Err("is empty, or longer than 4,096 bytes")
        } else if !closes_last || code.len() == 1 || group.matches('\'').count() % 2 == 1 {
            Err("is not one term with matching parentheses and quotes")
        } else if text.contains('\\')
            || ["--", "/*", "//"].iter().any(|comment| code.contains(comment))
            || !code.chars().all(|c| is_word(c) || c.is_ascii_whitespace() || "(),.+-*/%=<>!".contains(c))
        {
            Err("has a comment, or a sign other than ( ) , . + - * / % = < > ! and '")
        } else {
            Ok(Self(text))
        }
    }
}

impl std::fmt::Display for Term {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Term {
    fn of(key: &str, text: String) -> Result<Self, Problem> {
        Self::try_from(text).map_err(|flaw| {
            Problem::new(format!("`{key}` {flaw}"), "correct it; docs/layout.md has examples")
        })
    }

    /// Those outside quotes.
    fn words(&self) -> impl Iterator<Item = &str> {
        self.0
            .split('\'')
            .step_by(2)
            .flat_map(|code| code.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'))
    }

    /// The name before any parenthesis.
    pub fn family(&self) -> &str {
        self.0.split('(').next().unwrap_or_default()
    }
}

/// Columns are given by field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Layout {
    /// How many of the stored key's first columns are those of `order_by`.
    pub order_by: usize,
    /// With `order_by`: the places of the table's own key in the stored key.
    pub identity: Vec<usize>,
    pub partition_by: Option<Term>,
    /// Stored as `LowCardinality`.
    pub dictionaries: BTreeSet<String>,
    /// Stored a second time under this type, which the view shows. The first is what is verified.
    pub types: BTreeMap<String, Term>,
    pub codecs: BTreeMap<String, Term>,
    pub indexes: BTreeMap<String, Term>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub words: Option<Words>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directions: Option<Directions>,
}

impl Layout {
    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }

    /// With only the settings of the columns that are `kept`.
    pub fn of_columns(&self, kept: impl Fn(&String) -> bool) -> Self {
        let mut layout = self.clone();
        layout.dictionaries.retain(&kept);
        for terms in [&mut layout.types, &mut layout.codecs, &mut layout.indexes] {
            terms.retain(|field, _| kept(field));
        }
        layout
    }

    fn has(&self, field: &str) -> bool {
        self.dictionaries.contains(field)
            || self.directions.as_ref().is_some_and(|directions| directions.field == field)
            || [&self.types, &self.codecs, &self.indexes].iter().any(|terms| terms.contains_key(field))
    }
}

impl StreamSchema {
    /// The places in the stored key of the columns that tell rows apart.
    pub fn identity(&self) -> Vec<usize> {
        match self.layout.order_by {
            0 => (0..self.key.len()).collect(),
            _ => self.layout.identity.iter().copied().filter(|place| *place < self.key.len()).collect(),
        }
    }

    /// The same for the columns by which search knows a row: those, and any others of its scope.
    pub fn lookup_key(&self) -> Vec<usize> {
        let mut places = self.identity();
        for scope in self.serving.search.iter().flat_map(|search| &search.scope) {
            let place = self.key.iter().position(|column| column.field == scope.field);
            places.extend(place.filter(|place| !places.contains(place)));
        }
        places
    }

    /// Whether its table can become that of `next` without a rebuild, as far as the layout goes.
    pub(crate) fn keeps_layout_in(&self, next: &Self) -> bool {
        let is_alike = |column: &Column| {
            let (field, casts) = (&column.field, [self, next].map(|it| it.serving.casts.get(&column.field)));
            self.field(field).is_some_and(|(_, before)| before.column_type == column.column_type)
                && (casts[0] == casts[1] || !next.layout.types.contains_key(field))
        };
        self.layout.of_columns(|field| !next.retired.contains(field)) == next.layout
            && next.columns().filter(|column| next.layout.has(&column.field)).all(is_alike)
    }
}

/// The table's columns that `order_by` names.
pub(crate) fn order_by<'a>(spec: &StreamSpec, table: &'a Relation) -> Result<Vec<&'a Attribute>, Problem> {
    let column = |(place, name): (usize, &String)| {
        let column = table.column(name).ok_or_else(|| missing_column(table, "order_by", name))?;
        // Equal floats can differ, and what travels as text would be sorted as text.
        let is_sortable = column.is_enum()
            || !column.is_array
                && column.binary_kind().is_some_and(|kind| !matches!(kind, Kind::Float32 | Kind::Float64));
        let flaw = if spec.order_by[..place].contains(name) {
            " twice".to_owned()
        } else if !is_sortable {
            format!(", whose type {} cannot lead a sort key", column.declared)
        } else if column.inputs.has_expression() {
            ", which is virtual, so that no trigger can read it".to_owned()
        } else {
            return check_not_null(table, column).map(|()| column);
        };
        Err(Problem::new(
            format!("`order_by` names column {name:?}{flaw}"),
            "name stored columns of integers, numeric(p, s), dates, times, text, uuids, booleans or enums",
        ))
    };
    spec.order_by.iter().enumerate().map(column).collect()
}

/// Capture cannot tell NULL from empty text.
pub(crate) fn check_not_null(table: &Relation, column: &Attribute) -> Result<(), Problem> {
    column.not_null.then_some(()).ok_or_else(|| {
        Problem::new(
            format!("`order_by` names column {:?} of {table}, which allows NULL", column.name),
            format!(
                "take it out of `order_by` and run `tidemark init`, or ALTER TABLE {} ALTER COLUMN {} SET NOT NULL",
                table.sql_name(),
                column.sql_name()
            ),
        )
    })
}

/// What stands in `wrapper(…)`, or all of `text`.
fn inside<'a>(wrapper: &str, text: &'a str) -> &'a str {
    let inner = || text.trim().strip_prefix(wrapper)?.strip_prefix('(')?.strip_suffix(')');
    inner().unwrap_or(text).trim()
}

impl Binding {
    /// Refuses an `order_by` whose old values would not be queued.
    pub(crate) fn check_order_is_captured(&self) -> Result<(), Problem> {
        let is_computed =
            |column: &&Attribute| self.source.view.as_ref().is_some_and(|view| !self.passes_on(view, column));
        let cause = match self.table_key_columns().take(self.schema.layout.order_by).find(is_computed) {
            Some(column) => {
                format!("`order_by` names column {:?}, which the view does not pass on as it is", column.name)
            }
            None if self.schema.layout.order_by > 0 && self.captured.is_empty() => {
                "`order_by` needs Tidemark's own trigger, since an adopted outbox lacks a row's old values"
                    .to_owned()
            }
            None => return Ok(()),
        };
        Err(Problem::new(cause, "take it out of `order_by`"))
    }

    /// Ties the specification's settings to the columns. Unless it `is_strict`, one whose column is gone or no longer fits is left out.
    pub(crate) fn layout(&self, is_strict: bool) -> Result<Layout, Problem> {
        let Layout { order_by, identity, .. } = self.schema.layout.clone();
        let partition_by = self
            .spec
            .partition_by
            .as_ref()
            .map(|text| Term::of("partition_by", format!("({})", text.trim())));
        let mut layout =
            Layout { order_by, identity, partition_by: partition_by.transpose()?, ..Layout::default() };
        if let Some(mark) = layout.partition_by.iter().flat_map(Term::words).find(|word| self.is_mark(word)) {
            return Err(Problem::new(
                format!("`partition_by` names {mark}, which differs between the versions of a row"),
                "give an expression of the columns of the key and of `order_by`",
            ));
        }
        let spec = &self.spec;
        for (key, settings) in [("types", &spec.types), ("codecs", &spec.codecs), ("indexes", &spec.indexes)]
        {
            for (name, text) in settings {
                let outcome = self
                    .column_named(key, name, "", |_| true)
                    .and_then(|column| layout.set(key, column, text));
                outcome.or_else(|problem| if is_strict { Err(problem) } else { Ok(()) })?;
            }
        }
        if let Some(search) = &spec.search {
            (layout.words, layout.directions) = (self.words(search)?, self.directions(search)?);
        }
        Ok(layout)
    }

    /// Whether this may be a column of Tidemark's own in the table. They all begin so, and no function does.
    fn is_mark(&self, word: &str) -> bool {
        word.starts_with('_') && self.schema.key.iter().all(|column| column.field != word)
    }

    /// For reading rows by [`StreamSchema::lookup_key`], which finds one wherever `order_by` has moved it.
    pub fn by_lookup_key(mut self) -> Self {
        let places = self.schema.lookup_key();
        let key = std::mem::take(&mut self.schema.key);
        self.schema.key = places.iter().map(|place| key[*place].clone()).collect();
        self.table_key = places.iter().map(|place| self.table_key[*place]).collect();
        let others = key.into_iter().enumerate().filter(|(place, _)| !places.contains(place));
        self.schema.values.extend(others.map(|(_, column)| column));
        self.schema.layout = Layout::default();
        self
    }
}

impl Layout {
    fn set(&mut self, key: &str, column: &Column, text: &str) -> Result<(), Problem> {
        let (setting, field) = (format!("{key}.{}", column.name), column.field.clone());
        let unfit = |what: &str| Err(Problem::new(format!("`{setting}` {what}"), "remove it"));
        // Whether it is an array, or allows NULL, follows from the column.
        let element = inside("Nullable", inside("Array", text));
        let is_text = column.kind() == Kind::Text;
        match key {
            "codecs" => {
                _ = self
                    .codecs
                    .insert(field, Term::of(&setting, format!("CODEC({})", inside("CODEC", text)))?)
            }
            "indexes" => _ = self.indexes.insert(field, Term::of(&setting, text.trim().to_owned())?),
            _ if column.column_type == ColumnType::Vector => {
                return unfit("names a vector, which keeps its type");
            }
            _ if matches!(
                inside("Nullable", inside("LowCardinality", element)),
                "String" | "LowCardinality"
            ) && element.starts_with("LowCardinality") =>
            {
                if !is_text {
                    return unfit("asks for LowCardinality, and the column is not text");
                }
                self.dictionaries.insert(field);
            }
            // Only the view changes.
            _ if element == "String" && is_text => {}
            _ => _ = self.types.insert(field, Term::of(&setting, element.to_owned())?),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_term_cannot_reach_beyond_its_place() {
        let is_term = |text: &&str| Term::try_from((*text).to_owned()).is_ok();
        let terms =
            ["minmax", "(toYYYYMM(at), id % 4)", "Enum8(')' = 1, 'it''s -- é' = 2)", "CODEC(Delta, ZSTD(3))"];
        assert!(terms.iter().all(is_term));
        let others = [
            "",
            "a, b",
            "a b",
            "a;",
            "(a) + (b)",
            "a(",
            "a())",
            "(a -- )",
            "(a /* )",
            "(')",
            "('\\')')",
            "(a; b)",
            "a(b)'c'",
            "({x})",
        ];
        assert_eq!(others.into_iter().find(is_term), None);
    }
}
