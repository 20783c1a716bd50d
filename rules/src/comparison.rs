//! What the reconciler concludes about a key, and when it must not act on it.

use serde::{Deserialize, Serialize};

use crate::Seq;

/// A digest of all of a row's values.
pub type Digest = u128;

/// The newest version of a key in ClickHouse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Copied {
    pub seq: Seq,
    /// `None` for a tombstone.
    pub content: Option<Digest>,
    /// The values still match the checksum that the sink stored with them.
    pub intact: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    /// PostgreSQL has the row and the copy does not.
    Missing,
    /// The copy holds what the sink wrote, and PostgreSQL has moved on.
    Stale,
    /// The copy's values were altered after the sink wrote them.
    Changed,
    /// The copy holds a row that no sink wrote and PostgreSQL does not have.
    Extra,
    /// The copy still holds a row that PostgreSQL has deleted.
    WronglyAlive,
}

impl Difference {
    pub const ALL: [Self; 5] = [Self::Missing, Self::Stale, Self::Changed, Self::Extra, Self::WronglyAlive];

    pub fn name(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Stale => "stale",
            Self::Changed => "changed",
            Self::Extra => "extra",
            Self::WronglyAlive => "wrongly_alive",
        }
    }

    pub fn repair_deletes(self) -> bool {
        matches!(self, Self::Extra | Self::WronglyAlive)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Judgement {
    Equal,
    InFlight,
    Differs(Difference),
}

/// The observations around a comparison, in the order in which they must be made:
///
/// 1. `served_before`, the served watermark;
/// 2. the source row;
/// 3. the outbox's head, then a wait until that is served;
/// 4. the copied row;
/// 5. `head_after`, the outbox's head again.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub served_before: Seq,
    pub head_after: Seq,
}

impl Window {
    /// No event can have had this seq yet, so the row was put there by something else.
    pub fn is_forged(&self, copied: &Copied) -> bool {
        copied.seq > self.head_after
    }

    /// A copied row at or below `served_before` was hydrated before the source was read, and any change
    /// between the two would have been served by step 4. So if they differ, no event is on its way.
    pub fn judge(&self, source: Option<Digest>, copied: Option<Copied>) -> Judgement {
        let forged = copied.is_some_and(|row| self.is_forged(&row));
        if source == copied.and_then(|row| row.content) {
            return Judgement::Equal;
        }
        if !forged && copied.is_some_and(|row| row.seq > self.served_before) {
            return Judgement::InFlight;
        }
        let from_the_sink = copied.and_then(|row| row.content.map(|_| row.intact && !forged));
        Judgement::Differs(match (source, from_the_sink) {
            (_, None) => Difference::Missing,
            (Some(_), Some(true)) => Difference::Stale,
            (Some(_), Some(false)) => Difference::Changed,
            (None, Some(true)) => Difference::WronglyAlive,
            (None, Some(false)) => Difference::Extra,
        })
    }
}

/// The keys of each side whose digest the other lacks. A digest covers its key, so no key is compared.
pub fn unmatched<K>(mut source: Vec<(K, Digest)>, mut copy: Vec<(K, Digest)>) -> (Vec<K>, Vec<K>) {
    // Both sides usually come in one order, and then nothing is left to sort.
    let alike = source.iter().zip(&copy).take_while(|(source, copy)| source.1 == copy.1).count();
    source[alike..].sort_unstable_by_key(|row| row.1);
    copy[alike..].sort_unstable_by_key(|row| row.1);
    let (mut only_source, mut only_copy) = (Vec::new(), Vec::new());
    let mut copy = copy.drain(alike..).peekable();
    for (key, digest) in source.drain(alike..) {
        while let Some((lower, _)) = copy.next_if(|row| row.1 < digest) {
            only_copy.push(lower);
        }
        if copy.next_if(|row| row.1 == digest).is_none() {
            only_source.push(key);
        }
    }
    only_copy.extend(copy.map(|(key, _)| key));
    (only_source, only_copy)
}

/// So few deletions pass whatever their share, or a small table could never be mended.
pub const DELETES_ALWAYS_ALLOWED: u64 = 10;

/// Whether a pass that would delete `deletes` of the copy's `rows` must stop and ask.
pub fn brakes(deletes: u64, rows: u64, max_share: f64) -> bool {
    deletes > DELETES_ALWAYS_ALLOWED && deletes as f64 > rows as f64 * max_share
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Window = Window { served_before: 10, head_after: 20 };

    fn copied(seq: Seq, content: Option<Digest>, intact: bool) -> Option<Copied> {
        Some(Copied { seq, content, intact })
    }

    #[test]
    fn each_kind_of_damage_has_its_name() {
        let cases = [
            (Some(1), None, Difference::Missing),
            (Some(1), copied(5, None, true), Difference::Missing),
            (Some(1), copied(5, Some(2), true), Difference::Stale),
            (Some(1), copied(5, Some(2), false), Difference::Changed),
            (None, copied(5, Some(2), true), Difference::WronglyAlive),
            (None, copied(5, Some(2), false), Difference::Extra),
            (None, copied(21, Some(2), true), Difference::Extra),
        ];
        for (source, copy, expected) in cases {
            assert_eq!(WINDOW.judge(source, copy), Judgement::Differs(expected));
        }
    }

    #[test]
    fn a_key_written_during_the_comparison_is_no_difference() {
        assert_eq!(WINDOW.judge(Some(1), copied(11, Some(2), true)), Judgement::InFlight);
        assert_eq!(WINDOW.judge(Some(1), copied(11, None, true)), Judgement::InFlight);
        assert_eq!(WINDOW.judge(Some(1), copied(11, Some(1), true)), Judgement::Equal);
        assert_eq!(WINDOW.judge(None, copied(5, None, true)), Judgement::Equal);
    }

    #[test]
    fn rows_match_in_any_order() {
        let source = vec![('a', 1), ('b', 7), ('c', 3), ('d', 4)];
        let copy = vec![('a', 1), ('d', 4), ('e', 9), ('c', 2)];
        assert_eq!(unmatched(source, copy), (vec!['c', 'b'], vec!['c', 'e']));
    }

    #[test]
    fn the_brake_holds_large_shares_only() {
        assert!(brakes(21, 100, 0.2));
        assert!(!brakes(20, 100, 0.2));
        assert!(!brakes(10, 10, 0.2));
    }
}
