//! The SQL that Tidemark runs in PostgreSQL.

pub mod ddl;
pub mod lastval;
pub mod outbox;
pub mod rows;

use crate::list;

pub const DESCRIBE: &str = include_str!("../../sql/describe.sql");

/// The settings on which a value's text form depends. The trigger and every reader use the same ones.
pub const TEXT_SETTINGS: [(&str, &str); 6] = [
    ("DateStyle", "ISO, YMD"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "1"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
];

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
    format!("CASE WHEN num_nulls({value}) = 0 THEN concat({value}) END")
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
