//! What `soft_delete` and `expiry` mean for a column. A marker that could be read two ways is refused.

use crate::binding::{Binding, Problem};
use crate::defaults::is_utc;
use crate::source::Attribute;
use crate::spec::StreamSpec;
use crate::types::Kind;

/// The values of a `soft_delete` column that mark a row as deleted. NULL never does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deleted<'a> {
    True,
    NonZero,
    /// Any time at which a row can have been deleted. Another is more likely a stand-in for "never", and parks its row.
    PlausibleTime,
    Among(&'a [String]),
    NotAmong(&'a [String]),
}

pub const IMPLAUSIBLE_TIME: &str = "its `soft_delete` time is before 1971 or over a year ahead, and may stand for \
     \"never\"; list such times in `live_values`, or set `live_values = []`, and run `tidemark init`";

impl<'a> Deleted<'a> {
    /// `None` if neither the file nor the column's type says.
    pub fn of(spec: &'a StreamSpec, marker: &Attribute) -> Option<Self> {
        let is_numeric = (&*marker.type_schema, &*marker.type_name) == ("pg_catalog", "numeric");
        Some(match (&spec.deleted_values, &spec.live_values, marker.binary_kind()) {
            (Some(deleted), ..) => Self::Among(deleted),
            (_, Some(live), _) => Self::NotAmong(live),
            (.., Some(Kind::Bool)) => Self::True,
            (.., Some(Kind::Int16 | Kind::Int32 | Kind::Int64 | Kind::Float32 | Kind::Float64)) => {
                Self::NonZero
            }
            _ if is_numeric => Self::NonZero,
            (.., Some(kind)) if kind.has_year() && !marker.not_null => Self::PlausibleTime,
            _ => return None,
        })
    }
}

/// Refuses settings under which some value of the marker has no one meaning.
pub(crate) fn check_soft_delete(spec: &StreamSpec, marker: Option<&Attribute>) -> Result<(), Problem> {
    let lists = [&spec.deleted_values, &spec.live_values];
    if lists.into_iter().flatten().count() > usize::from(marker.is_some()) {
        return Err(Problem::new(
            "`deleted_values` and `live_values` need `soft_delete`, and exclude each other",
            "keep one of them beside `soft_delete`, or neither",
        ));
    }
    let Some(marker) = marker else { return Ok(()) };
    let (name, declared) = (&marker.name, &marker.declared);
    let unclear = |why: &str| {
        let only_null = if marker.not_null { "" } else { ", or set `live_values = []` if only NULL is live" };
        Err(Problem::new(
            format!("`soft_delete` names column {name:?} of type {declared}, {why}"),
            format!(
                "list the values of deleted rows in `deleted_values` or those of live rows in `live_values`{only_null}; \
                 then run `tidemark init`"
            ),
        ))
    };
    let is_no_label = |value: &&String| marker.enum_labels.as_ref().is_some_and(|all| !all.contains(value));
    match Deleted::of(spec, marker) {
        None => unclear("which does not say which of its values mean deleted"),
        Some(Deleted::NotAmong([])) if marker.not_null => {
            unclear("which is never NULL, so no row would be live")
        }
        Some(Deleted::Among(values) | Deleted::NotAmong(values)) => values
            .iter()
            .find(is_no_label)
            .map_or(Ok(()), |value| unclear(&format!("which has no label {value:?}"))),
        Some(_) => Ok(()),
    }
}

/// The zone of an `expiry` column's wall-clock times. `None` for UTC, and for a column that holds moments.
pub(crate) fn expiry_zone(binding: &Binding, expiry: Option<&Attribute>) -> Result<Option<String>, Problem> {
    match (expiry, &binding.spec.expiry_zone, &binding.source.table.defaults.time_zone) {
        (None, Some(_), _) => Err(Problem::new("`expiry_zone` needs `expiry`", "remove it")),
        (Some(column), ..) if column.binary_kind() != Some(Kind::Timestamp) => Ok(None),
        (_, Some(zone), _) if is_utc(zone) => Ok(None),
        // PostgreSQL and ClickHouse read abbreviations and offsets differently.
        (_, Some(zone), _) if !zone.contains('/') => Err(unknown_zone(zone)),
        (Some(column), None, Some(zone)) => Err(Problem::new(
            format!(
                "`expiry` names column {:?}, a timestamp without a zone, in a database whose zone is {zone}",
                column.name
            ),
            format!(
                "name the zone that the application writes it in, as `expiry_zone = {zone:?}` or `expiry_zone = \"UTC\"`, \
                 then run `tidemark init`"
            ),
        )),
        (_, zone, _) => Ok(zone.clone()),
    }
}

pub fn unknown_zone(zone: &str) -> Problem {
    Problem::new(
        format!("`expiry_zone` is {zone:?}, which is not the name of a region's time zone"),
        "write it like \"Europe/Berlin\", or \"UTC\"",
    )
}

impl Binding {
    pub(crate) fn attribute_of(&self, field: Option<&String>) -> Option<&Attribute> {
        Some(self.attribute(self.schema.field(field?)?.1))
    }

    /// The `soft_delete` column and its meaning. A binding that was stored before it had to say took any value.
    pub(crate) fn soft_delete(&self) -> Option<(&Attribute, Deleted<'_>)> {
        let marker = self.attribute_of(self.schema.serving.soft_delete.as_ref())?;
        Some((marker, Deleted::of(&self.spec, marker).unwrap_or(Deleted::NotAmong(&[]))))
    }

    pub fn has_expiry_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.schema.serving, &other.schema.serving);
        (&ours.expiry, &ours.expiry_zone) == (&theirs.expiry, &theirs.expiry_zone)
    }

    /// Whether both count the same rows as absent.
    pub fn has_absence_of(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other]
            .map(|it| (&it.schema.serving.soft_delete, it.soft_delete().map(|(_, deleted)| deleted)));
        ours == theirs && self.has_expiry_of(other) && self.filter == other.filter
    }
}
