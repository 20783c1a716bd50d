//! The keys that a partition holds, so that work on one costs what the partition does and needs no right on it.
//!
//! A unique index includes the partition key, so a partition's bounds speak only of the stream's key.

use serde::{Deserialize, Serialize};

use crate::binding::Binding;
use crate::postgres::compare::compare;
use crate::postgres::literal;
use crate::source::Bound;
use crate::types::Kind;
use crate::value::Value;

/// Every key of a partition meets all of these. Other keys may too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice(pub Vec<Limit>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    /// The column's place in the key.
    pub place: usize,
    pub test: Test,
    /// As PostgreSQL prints them. Only [`Test::Among`] has several.
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Test {
    Among,
    AtLeast,
    Below,
    AtMost,
}

impl Test {
    /// The same in both databases.
    pub fn operator(self) -> &'static str {
        match self {
            Self::Among => "IN",
            Self::AtLeast => ">=",
            Self::Below => "<",
            Self::AtMost => "<=",
        }
    }
}

impl Binding {
    /// `None` where its bounds narrow nothing that both databases agree on: a hash or a default partition, or a
    /// range of text.
    pub fn slice(&self, partition: u32) -> Option<Slice> {
        let table = Some(&self.source.table).filter(|_| self.source.view.is_none())?;
        let below_table = table.lineage(partition).take_while(|(oid, _)| *oid != table.oid);
        let bounds = below_table.filter_map(|(_, member)| member.bound.as_ref());
        let limits: Vec<_> = bounds.filter_map(|bound| self.limits(bound)).flatten().collect();
        (!limits.is_empty()).then_some(Slice(limits))
    }

    pub(crate) fn limits(&self, bound: &Bound) -> Option<Vec<Limit>> {
        let key = self.schema.key.iter().map(|column| self.attribute(column));
        let (place, column) = key.enumerate().find(|(_, column)| column.name == bound.column)?;
        let kind = column.key_kind();
        let is_ordered = !matches!(kind, Kind::Text | Kind::Bytes | Kind::Float32 | Kind::Float64);
        let is_exact = is_ordered || column.is_enum() || column.is_varying_text();
        let limits = tests(bound)?.into_iter().filter(|(test, values)| {
            (if *test == Test::Among { is_exact } else { is_ordered })
                && !values.is_empty()
                && values.iter().all(|text| Value::from_text(text, kind).is_some())
        });
        Some(limits.map(|(test, values)| Limit { place, test, values }).collect())
    }

    /// The slice as a condition on the table. Its constants name no type, which may be in a schema that is closed.
    pub fn slice_condition(&self, slice: &Slice) -> String {
        let condition = |limit: &Limit| {
            let column = self.attribute(self.schema.key.get(limit.place)?);
            let operator = if limit.test == Test::Among { "=" } else { limit.test.operator() };
            let tests: Vec<_> =
                limit.values.iter().map(|text| compare(&[column], operator, &literal(text))).collect();
            Some(format!("({})", tests.join(" OR ")))
        };
        slice.0.iter().filter_map(condition).collect::<Vec<_>>().join(" AND ")
    }
}

/// What a bound asks of the first column of the partition key.
pub(crate) fn tests(bound: &Bound) -> Option<Vec<(Test, Vec<String>)>> {
    // How a backslash is printed depends on a setting.
    let text = bound.text.strip_prefix("FOR VALUES ").filter(|text| !text.contains('\\'))?;
    if let Some(list) = text.strip_prefix("IN (") {
        return Some(vec![(Test::Among, constants(list)?.0.into_iter().flatten().collect())]);
    }
    let (from, rest) = constants(text.strip_prefix("FROM (")?)?;
    let (to, _) = constants(rest.strip_prefix(" TO (")?)?;
    let first = |row: Vec<Option<String>>| row.into_iter().take(1).flatten().collect();
    let upper = if bound.is_whole_key { Test::Below } else { Test::AtMost };
    Some(vec![(Test::AtLeast, first(from)), (upper, first(to))])
}

/// Reads a list up to its closing parenthesis, and returns what follows that. NULL and the open ends are `None`.
fn constants(mut text: &str) -> Option<(Vec<Option<String>>, &str)> {
    let mut found = Vec::new();
    loop {
        if text.starts_with('\'') {
            let mut pieces = Vec::new();
            while let Some(inside) = text.strip_prefix('\'') {
                let (piece, rest) = inside.split_once('\'')?;
                pieces.push(piece);
                text = rest;
            }
            found.push(Some(pieces.join("'")));
        } else {
            let (word, rest) = text.split_at(text.find([',', ')'])?);
            found.push((!matches!(word, "NULL" | "MINVALUE" | "MAXVALUE")).then(|| word.to_owned()));
            text = rest;
        }
        match text.strip_prefix(", ") {
            Some(rest) => text = rest,
            None => return Some((found, text.strip_prefix(')')?)),
        }
    }
}
