//! The SQL that Tidemark runs in PostgreSQL.

mod buffer;
pub(crate) mod compare;
pub mod ddl;
mod keyless;
mod marks;
pub mod outbox;
pub mod rows;
pub mod settings;
pub mod support;

use crate::list;

pub const DESCRIBE: &str = include_str!("../../sql/describe.sql");
pub const TRAITS: &str = include_str!("../../sql/traits.sql");
pub const DEFAULTS: &str = include_str!("../../sql/defaults.sql");

pub fn ident(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", ident(schema), ident(name))
}

/// For the few places where a value cannot be bound. It holds whatever `standard_conforming_strings` is.
pub fn literal(text: &str) -> String {
    let quoted = text.replace('\'', "''");
    if text.contains('\\') { format!("E'{}'", quoted.replace('\\', "\\\\")) } else { format!("'{quoted}'") }
}

/// The output of the value's type, or NULL. A cast to text would trim `char(n)` and add a mask to `inet`,
/// and `IS NULL` is also true of a composite whose fields are all NULL.
fn text_form(value: &str) -> String {
    format!(
        "CASE WHEN pg_catalog.num_nulls({value}) OPERATOR(pg_catalog.=) 0 THEN pg_catalog.concat({value}) END"
    )
}

/// Fills `{name}` holes in one pass, so that a hole spelt inside a user's identifier stays text.
pub fn render(template: &str, values: &[(&str, &str)]) -> String {
    let mut pieces = template.split('{');
    let mut sql = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let filled = piece.split_once('}').and_then(|(hole, rest)| {
            values.iter().find(|(name, _)| *name == hole).map(|(_, value)| [*value, rest])
        });
        sql.extend(filled.unwrap_or(["{", piece]));
    }
    sql
}
