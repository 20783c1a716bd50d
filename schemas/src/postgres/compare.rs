//! Compares a column with a value by the operators of the column's own type, under any `search_path`.

use std::collections::BTreeSet;

use super::{ident, list, literal};
use crate::source::{Attribute, Relation};
use crate::types::Kind;

/// A column of the relation that a query calls `r`.
pub(super) fn column_of(attribute: &Attribute) -> String {
    format!("r.{}", attribute.sql_name())
}

/// Takes any domain off an enum, which no operator accepts, without naming its type. The planner drops the CASE.
fn as_enum(value: &str) -> String {
    format!("CASE WHEN true THEN {value} END")
}

fn operator_schema(attribute: &Attribute) -> &str {
    attribute.traits.operator_schema.as_deref().unwrap_or("pg_catalog")
}

/// The schemas that a role must be able to use to [`parse`] and [`compare`] a column's values.
pub(super) fn schemas_named(attribute: &Attribute) -> impl Iterator<Item = &str> {
    let named = [&attribute.type_schema, operator_schema(attribute)];
    named.into_iter().filter(|schema| *schema != "pg_catalog" && !attribute.is_enum())
}

/// A row comparison has one operator name for all its columns, so operators of several schemas must be on the path.
pub(super) fn needed_on_path<'a>(columns: &[&'a Attribute]) -> BTreeSet<&'a str> {
    let mut schemas: BTreeSet<_> = columns.iter().map(|column| operator_schema(column)).collect();
    let is_mixed = schemas.len() > 1;
    schemas.retain(|schema| is_mixed && *schema != "pg_catalog");
    schemas
}

/// `(columns) operator (values)`, which an index on those columns can answer.
pub(crate) fn compare(columns: &[&Attribute], operator: &str, values: &str) -> String {
    let operand =
        |column: &&Attribute| if column.is_enum() { as_enum(&column_of(column)) } else { column_of(column) };
    let operator = match columns.first().filter(|_| needed_on_path(columns).is_empty()) {
        Some(column) => format!("OPERATOR({}.{operator})", ident(operator_schema(column))),
        None => operator.to_owned(),
    };
    format!("({}) {operator} ({values})", list(columns.iter().map(operand)))
}

/// A queued key's text as a value to compare one of `relation`'s columns with.
pub(super) fn parse(text: &str, relation: &Relation, attribute: &Attribute) -> String {
    if attribute.key_kind() == Kind::Int64 {
        format!("{text}::bigint")
    } else if attribute.is_enum() {
        // A cast would fail on a label that has since been renamed, and that key is simply gone. It would also need a
        // right to the type's schema.
        format!(
            "(SELECT label FROM pg_catalog.unnest(pg_catalog.enum_range({})) label \
             WHERE pg_catalog.concat(label) OPERATOR(pg_catalog.=) {text})",
            as_enum(&format!("(NULL::{}).{}", relation.sql_name(), attribute.sql_name()))
        )
    } else {
        format!("{text}::{}", attribute.cast())
    }
}

/// The column equals one of `texts`, each read as its type reads it.
pub(super) fn is_among(attribute: &Attribute, texts: &[String]) -> String {
    let equals = |text: &String| match attribute.is_enum() {
        true => format!(
            " OR pg_catalog.concat({}) OPERATOR(pg_catalog.=) {}",
            column_of(attribute),
            literal(text)
        ),
        false => format!(" OR {}", compare(&[attribute], "=", &literal(text))),
    };
    format!("(false{})", texts.iter().map(equals).collect::<String>())
}
