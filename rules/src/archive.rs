//! What a key without a row means, in a stream that keeps the rows of partitions that are gone.

use crate::Seq;
use crate::provenance::Provenance;

/// Where a key lies among the table's partitions, past and present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The last partition that took this key went at this seq.
    pub archived_through: Option<Seq>,
    /// One of today's partitions takes it.
    pub is_taken: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    /// A tombstone goes out.
    Deleted,
    /// The row went with its partition, and the copy keeps it.
    Archived,
    /// The same, but a change to it can no longer be read. It may have been an insert, an update or a delete.
    Lost,
}

impl Place {
    /// Whether a version with this seq is one that PostgreSQL need not have.
    pub fn keeps(self, seq: Seq) -> bool {
        Some(seq) <= self.archived_through
    }

    /// Whatever Tidemark queues may have been listed before the partition went, so only a removal speaks for itself.
    pub fn absence(self, provenance: Provenance, seq: Seq) -> Absence {
        let is_deleted = !self.keeps(seq)
            && match provenance {
                Provenance::Removal => true,
                Provenance::Change => self.is_taken,
                _ => self.is_taken && self.archived_through.is_none(),
            };
        match provenance {
            _ if is_deleted => Absence::Deleted,
            Provenance::Load | Provenance::Removal => Absence::Archived,
            _ => Absence::Lost,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Absence::{Archived, Deleted, Lost};
    use super::*;

    #[test]
    fn only_a_later_change_or_a_removal_deletes_in_an_archived_range() {
        let each = |archived_through, is_taken, seq| {
            Provenance::ALL.map(|provenance| Place { archived_through, is_taken }.absence(provenance, seq))
        };
        assert_eq!(each(None, true, 5), [Deleted; 5]);
        assert_eq!(each(Some(5), true, 5), [Lost, Lost, Archived, Lost, Archived]);
        assert_eq!(each(Some(5), true, 6), [Deleted, Lost, Archived, Lost, Deleted]);
        // A writer that outlasts DETACH CONCURRENTLY, and a partition that came and went unseen.
        assert_eq!(each(Some(5), false, 6), [Lost, Lost, Archived, Lost, Deleted]);
        assert_eq!(each(None, false, 6), [Lost, Lost, Archived, Lost, Deleted]);
    }
}
