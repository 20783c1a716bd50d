//! Whether a candidate from the copy may be shown, given what PostgreSQL holds now.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// There is no such row, or row-level security hides it.
    Missing,
    Deleted,
    Expired,
    Temporary,
    Superseded,
}

impl Reason {
    pub const ALL: [Self; 5] =
        [Self::Missing, Self::Deleted, Self::Expired, Self::Temporary, Self::Superseded];

    pub fn name(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Deleted => "deleted",
            Self::Expired => "expired",
            Self::Temporary => "temporary",
            Self::Superseded => "superseded",
        }
    }
}

/// The candidate's row in PostgreSQL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Current {
    pub is_deleted: bool,
    pub is_expired: bool,
    pub is_temporary: bool,
    /// It differs from the candidate in its version, or in what was searched.
    pub has_changed: bool,
    /// It has the candidate's value in every column.
    pub is_identical: bool,
}

/// A pinned reader asked for the past, so a change is no reason to withhold a row from it. But a policy has judged
/// only the row as it is now, and may have hidden any other version.
pub fn withholds(current: Option<Current>, is_pinned: bool, has_policies: bool) -> Option<Reason> {
    match current {
        None => Some(Reason::Missing),
        Some(row) if row.is_deleted => Some(Reason::Deleted),
        Some(row) if row.is_expired => Some(Reason::Expired),
        Some(row) if row.is_temporary => Some(Reason::Temporary),
        Some(row) if row.has_changed && !is_pinned => Some(Reason::Superseded),
        Some(row) if has_policies && !row.is_identical => Some(Reason::Superseded),
        Some(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_forgives_a_change_and_nothing_else() {
        let changed = Current { has_changed: true, ..Current::default() };
        assert_eq!(withholds(Some(changed), false, false), Some(Reason::Superseded));
        assert_eq!(withholds(Some(changed), true, false), None);
        assert_eq!(
            withholds(Some(Current { is_deleted: true, ..changed }), true, false),
            Some(Reason::Deleted)
        );
        assert_eq!(
            withholds(Some(Current { is_expired: true, ..changed }), true, false),
            Some(Reason::Expired)
        );
        assert_eq!(withholds(Some(changed), true, true), Some(Reason::Superseded));
        assert_eq!(withholds(None, true, false), Some(Reason::Missing));
    }
}
