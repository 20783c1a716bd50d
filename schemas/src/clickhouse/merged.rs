//! Reads of a stream's table with `FINAL`.

use crate::stream::StreamSchema;
use crate::types::Kind;

/// To share `FINAL` among threads, ClickHouse cuts the table at some of its keys. A row at such a cut is lost if its key has
/// a date after 2299, such as 9999-12-31 or `infinity`. Tables with other keys keep their threads.
pub fn is_unsafe_to_split(schema: &StreamSchema) -> bool {
    schema.key.iter().any(|column| column.column_type.kind() == Kind::Date)
}

/// Clauses from `ORDER BY` on may follow it.
pub fn select_final(schema: &StreamSchema, columns: &str, table: &str, condition: &str) -> String {
    let select = format!("SELECT {columns} FROM {table} FINAL WHERE {condition}");
    if is_unsafe_to_split(schema) {
        // With the first alone, 24.8 cannot read a table that is merged to one part.
        format!(
            "SELECT * FROM ({select} SETTINGS split_intersecting_parts_ranges_into_layers_final = 0, \
             split_parts_ranges_into_intersecting_and_non_intersecting_final = 0)"
        )
    } else {
        select
    }
}
