//! Where each table's [`crate::fit::Fit`] is kept. A sink raises it before it inserts a value that needs more.

use super::casts::{any, each, is_infinite};
use super::{ident, list, literal, qualified};
use crate::fit::{MAX_SCALE, Measure};
use crate::names::Names;
use crate::stream::Column;

pub const TABLE: &str = "_tidemark_fits";

/// Takes `measures` of all that `tables` hold, which are quoted.
pub fn measure(
    names: &Names,
    table_uuid: &str,
    measures: &[(&Column, Measure)],
    tables: &[String],
) -> String {
    let taken = |(column, measure): &(&Column, Measure)| {
        let (column_type, stored) = (column.column_type, ident(&column.field));
        let scale = |text: &str| {
            let digits = format!("length(extract(ifNull({text}, ''), '[.]([0-9]*[1-9])'))");
            format!("if({digits} > {MAX_SCALE}, 0, {digits})")
        };
        let of_row = match measure {
            Measure::Infinity => any(column_type, &stored, |value| is_infinite(value, column.kind())),
            Measure::Scale { .. } if column.is_scalar() => scale(&stored),
            Measure::Scale { .. } => format!("arrayMax({})", each(column_type, &stored, scale)),
        };
        format!("({}, toUInt8(max({of_row})))", literal(&measure.name(column)))
    };
    let fields = list(measures.iter().map(|(column, _)| ident(&column.field)));
    let rows: Vec<_> = tables.iter().map(|table| format!("SELECT {fields} FROM {table}")).collect();
    format!(
        "INSERT INTO {} (table_uuid, measure, value) SELECT {}, _x__taken.1, _x__taken.2 \
         FROM (SELECT arrayJoin([{}]) AS _x__taken FROM ({}))",
        qualified(names, TABLE),
        literal(table_uuid),
        list(measures.iter().map(taken)),
        rows.join(" UNION ALL ")
    )
}
