//! Whether a watermark can be pinned. A pin is answered in full or not at all.

use crate::Seq;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unpinnable {
    /// The stream keeps no history, or its history has yet to be seeded.
    NoHistory,
    Unserved {
        served: Seq,
    },
    Pruned {
        floor: Seq,
    },
    /// An event up to the pin was lost or parked, and was not repaired by then.
    InGap,
}

/// `served` must have been observed before the read, and the rest after it: the floor rises before history is
/// pruned, and a gap is recorded before the watermark passes it.
pub fn check(pin: Seq, served: Seq, floor: Option<Seq>, is_in_gap: bool) -> Result<(), Unpinnable> {
    match floor {
        None => Err(Unpinnable::NoHistory),
        Some(_) if pin > served => Err(Unpinnable::Unserved { served }),
        Some(floor) if pin < floor => Err(Unpinnable::Pruned { floor }),
        Some(_) if is_in_gap => Err(Unpinnable::InGap),
        Some(_) => Ok(()),
    }
}

/// Whether a hole above `after` makes `pin` unanswerable. `mended_at` is zero while it is open. Readers ask this
/// in SQL.
pub fn is_in_hole(pin: Seq, after: Seq, mended_at: Seq) -> bool {
    after < pin && (mended_at == 0 || pin < mended_at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_lies_between_the_floor_and_the_served_watermark_and_outside_gaps() {
        assert_eq!([10, 20].map(|pin| check(pin, 20, Some(10), false)), [Ok(()); 2]);
        assert_eq!(check(9, 20, Some(10), false), Err(Unpinnable::Pruned { floor: 10 }));
        assert_eq!(check(21, 20, Some(10), false), Err(Unpinnable::Unserved { served: 20 }));
        assert_eq!(check(15, 20, Some(10), true), Err(Unpinnable::InGap));
        assert_eq!(check(15, 20, None, false), Err(Unpinnable::NoHistory));
    }
}
