//! The outbox's space. It has two tables, and a writer locks only the one that it writes, so the other can be truncated.

use std::time::Duration;

/// A table up to this size is left to vacuum.
const KEPT_BYTES: u64 = 16 << 20;
/// About four ordinary rows. With fewer rows than fit at this size, a table is mostly empty space.
const SPARSE_ROW_BYTES: u64 = 400;
/// So that a busy outbox is not truncated again as soon as it has grown back.
const REST: Duration = Duration::from_secs(60);

/// What capture goes by. One number holds it, which a sequence can give without a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// In bytes, for the table that is written.
    pub limit: u64,
    pub is_spare: bool,
    /// Capture has passed the limit, and queues nothing.
    pub is_full: bool,
}

impl Room {
    pub fn new(limit: u64) -> Self {
        Self { limit: limit & !1, is_spare: false, is_full: false }
    }

    /// `None` while capture is off.
    pub fn from_number(number: i64) -> Option<Self> {
        (number != 0).then(|| Self {
            is_spare: number % 2 != 0,
            is_full: number < 0,
            ..Self::new(number.unsigned_abs())
        })
    }

    pub fn number(self) -> i64 {
        let size = self.limit as i64 + i64::from(self.is_spare);
        if self.is_full { -size } else { size }
    }

    /// Capture finds out again whether it is full.
    pub fn with_limit(self, limit: u64) -> Self {
        let room = Self { is_spare: self.is_spare, ..Self::new(limit) };
        if room.limit == self.limit { self } else { room }
    }
}

/// The state of the sequence that capture draws from for each change that it does not queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub draws: i64,
    /// Changes with its owner or its rights.
    pub revision: i64,
    pub grants: i64,
}

impl Mark {
    /// Whether capture may have been unable to draw. A grant to one more role has taken nothing away.
    pub fn may_have_failed_since(self, earlier: Self) -> bool {
        self.revision != earlier.revision && self.grants <= earlier.grants
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Set(Room),
    /// Truncate the table that is not written, if it has no row.
    Empty,
}

/// `written` and `idle` are the two tables' bytes, and `backlog` the seqs that are not trimmed.
pub fn next_step(
    room: Room,
    [written, idle]: [u64; 2],
    backlog: u64,
    since_emptied: Duration,
) -> Option<Step> {
    let kept = KEPT_BYTES.min(room.limit / 4);
    if idle > kept {
        return Some(Step::Empty);
    }
    let is_sparse = backlog.saturating_mul(SPARSE_ROW_BYTES) <= written;
    let switches = match room {
        Room { is_full: true, .. } => is_sparse,
        Room { is_spare: true, .. } => written <= kept || is_sparse,
        _ => written > kept && is_sparse && since_emptied >= REST,
    };
    switches.then_some(Step::Set(Room { is_spare: !room.is_spare, is_full: false, ..room }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_room_survives_as_a_number() {
        for (is_spare, is_full) in [(false, false), (true, false), (false, true), (true, true)] {
            let room = Room { is_spare, is_full, ..Room::new(GIB + 1) };
            assert_eq!(Room::from_number(room.number()), Some(room));
        }
        assert_eq!(Room::from_number(0), None);
    }

    #[test]
    fn a_full_outbox_reopens_only_once_it_is_drained_and_ends_where_it_began() {
        let (open, soon) = (Room::new(GIB), Duration::ZERO);
        let (full, spare) = (Room { is_full: true, ..open }, Room { is_spare: true, ..open });
        assert_eq!(next_step(full, [GIB, 0], 9_000_000, soon), None);
        assert_eq!(next_step(full, [GIB, 0], 10, soon), Some(Step::Set(spare)));
        assert_eq!(next_step(spare, [8192, GIB], 10, soon), Some(Step::Empty));
        assert_eq!(next_step(spare, [8192, 0], 100, soon), Some(Step::Set(open)));
        assert_eq!(next_step(open, [8192, 8192], 0, REST), None);
    }

    #[test]
    fn an_outbox_that_grows_back_rests_between_truncations() {
        let step = |since| next_step(Room::new(GIB), [GIB / 2, 0], 0, since);
        assert!(step(REST / 2).is_none() && step(REST).is_some());
    }
}
