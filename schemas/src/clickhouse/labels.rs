//! A view's label says that Tidemark made it, and for which table and schema. So the view itself records which
//! generation serves. The label is a constant in its query, since anyone may change a comment. Format 1 had it there alone.

use super::{list, literal};
use crate::fit::Fit;
use crate::names::Names;
use crate::stream::StreamSchema;

const PATTERN: &str = r"Tidemark: the (?:live rows|rows at a pin) of [\w-]+, version \d+";
const GENERATION: &str = r"__rows_(\d+),";
const FIT: &str = r", version \d+, fit \[([\d, ]*)\]";

pub fn of_live_rows(schema: &StreamSchema) -> String {
    format!("Tidemark: the live rows of {}, version {}", super::rows_table(schema), schema.version)
}

pub fn of_pinned_rows(schema: &StreamSchema) -> String {
    format!(
        "Tidemark: the rows at a pin of {}, version {}",
        super::history::history_table(schema),
        schema.version
    )
}

/// A condition that always holds.
pub(super) fn carrying(label: &str, fit: &Fit) -> String {
    format!(
        "notEmpty({})",
        literal(&format!("{label}, fit [{}]", list(fit.numbers().iter().map(u8::to_string))))
    )
}

/// An expression over `system.tables` for the numbers of the fit that a view was made for.
pub fn fit() -> String {
    format!(
        "arrayMap(number -> toUInt8OrZero(number), extractAll(extract(as_select, {}), '[0-9]+'))",
        literal(FIT)
    )
}

/// An expression over `system.tables` for the label, which is empty unless that is one of our views.
pub fn label() -> String {
    format!("if(engine = 'View', extract(concat(as_select, comment), {}), '')", literal(PATTERN))
}

/// The same for the generation that a stream's view reads, or 0.
pub fn generation() -> String {
    format!(
        "toUInt32(if(empty({0}), 0, greatest(toUInt32OrZero(extract({0}, {1})), 1)))",
        label(),
        literal(GENERATION)
    )
}

/// A query for each view's name and [`generation`].
pub fn viewed(names: &Names) -> String {
    format!(
        "SELECT name, {} AS viewed FROM system.tables WHERE database = {} AND engine = 'View'",
        generation(),
        literal(names.database())
    )
}
