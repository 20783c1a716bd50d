//! Conditions on a row of `r` for the columns that mark it as deleted, expired or temporary. None is ever NULL.

use super::compare::{column_of, compare, is_among};
use super::literal;
use crate::absence::Deleted;
use crate::binding::Binding;
use crate::source::Attribute;
use crate::types::Kind;

const NOW: &str = "pg_catalog.statement_timestamp()";

fn is_present(column: &Attribute) -> String {
    format!("pg_catalog.num_nulls({}) OPERATOR(pg_catalog.=) 0", column_of(column))
}

/// The start of 1970 in any zone, the year 1, the year 9999 and the infinities are all in use for "never".
fn is_plausible_time(column: &Attribute) -> String {
    let latest = format!("{NOW} OPERATOR(pg_catalog.+) interval '1 year'");
    format!("{} AND {}", compare(&[column], ">=", "'1971-01-01'"), compare(&[column], "<=", &latest))
}

pub(super) fn is_deleted(binding: &Binding) -> Option<String> {
    let (marker, deleted) = binding.soft_delete()?;
    let condition = match deleted {
        Deleted::True => column_of(marker),
        Deleted::NonZero => compare(&[marker], "<>", "0"),
        Deleted::PlausibleTime => is_plausible_time(marker),
        Deleted::Among(values) => format!("{} AND {}", is_present(marker), is_among(marker, values)),
        Deleted::NotAmong(values) => format!("{} AND NOT {}", is_present(marker), is_among(marker, values)),
    };
    Some(format!("({condition}) IS TRUE"))
}

/// The marker holds a value that says neither.
pub(super) fn is_unclear(binding: &Binding) -> Option<String> {
    let (marker, _) = binding.soft_delete().filter(|(_, deleted)| *deleted == Deleted::PlausibleTime)?;
    Some(format!("({}) IS FALSE", is_plausible_time(marker)))
}

pub(super) fn is_expired(binding: &Binding) -> Option<String> {
    let serving = &binding.schema.serving;
    let column = binding.attribute_of(serving.expiry.as_ref())?;
    let now = match (&serving.expiry_zone, column.binary_kind()?) {
        (Some(zone), Kind::Timestamp) => format!("{NOW} AT TIME ZONE {}", literal(zone)),
        (_, Kind::Timestamp | Kind::TimestampTz) => NOW.to_owned(),
        _ => return None,
    };
    Some(format!("({}) IS TRUE", compare(&[column], "<=", &now)))
}

/// Deleted, expired, or left out by `where`.
pub(super) fn is_absent(binding: &Binding) -> String {
    let is_left_out = binding.filter.as_ref().map(|_| format!("NOT {}", binding.passes()));
    let marks = [is_deleted(binding), is_expired(binding), is_left_out].into_iter().flatten();
    format!("(false{})", marks.map(|mark| format!(" OR {mark}")).collect::<String>())
}

pub(super) fn is_temporary(binding: &Binding) -> Option<String> {
    let column = binding.attribute_of(binding.schema.serving.search.as_ref()?.temporary.as_ref())?;
    Some(format!("{} IS TRUE", column_of(column)))
}
