//! Which of a key's versions counts.

use std::hash::Hash;

use foldhash::{HashSet, HashSetExt};

use crate::Seq;

/// The highest seq wins, and of two events with one seq, the first that was published. ClickHouse computes
/// this itself, as the column `_rank`.
pub fn rank(seq: Seq, offset: i64) -> u128 {
    u128::from(seq as u64) << 64 | u128::from(!(offset as u64))
}

/// A batch carries each key once, under its last seq.
pub fn keep_last_of_each_key<T, K: Eq + Hash>(changes: &mut Vec<T>, key: impl Fn(&T) -> &K) {
    let mut later = HashSet::with_capacity(changes.len());
    let mut is_last: Vec<bool> = changes.iter().rev().map(|change| later.insert(key(change))).collect();
    changes.retain(|_| is_last.pop().unwrap_or(true));
}
