//! Which tombstones may be removed.

use crate::Seq;

/// The highest seq whose tombstone may go, once the versions below it are gone.
///
/// A tombstone guards against older versions of its key, which are harmless only when Kafka can no
/// longer replay any. `oldest_in_kafka` has the first seq of each partition that still holds events. All
/// partitions count, because a key moves when its topic is given more of them.
pub fn removable_through(served: Seq, oldest_in_kafka: impl IntoIterator<Item = Seq>) -> Seq {
    oldest_in_kafka.into_iter().fold(served, Seq::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tombstone_stays_while_anything_older_can_be_replayed_or_is_unserved() {
        assert_eq!(removable_through(100, [70, 40]), 40);
        assert_eq!(removable_through(30, [70, 40]), 30);
        assert_eq!(removable_through(100, []), 100);
    }
}
