//! What goes into a batch, in either order: rows of the page, a load's chunk, and snapshot order's marker.

use crate::Seq;
use crate::frontier::{Frontier, Prefix};
use crate::reservation::{Turn, turn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub prefix: Prefix,
    pub has_chunk: bool,
    /// The chunk goes in a later batch.
    pub keeps_reservation: bool,
    /// The batch's watermark. `None` if there is nothing to publish.
    pub through: Option<Seq>,
    /// The lowest seq below that which may yet commit.
    pub passed: Option<Seq>,
    /// It leaves no row that the page's snapshot has above the watermark.
    pub drains: bool,
}

impl Choice {
    /// `page` and `reserved` are as for [`turn`]. A page `is_cut` if it ends before a row that cannot be published.
    pub fn of(
        frontier: &Frontier,
        (page, limit): (&[Seq], usize),
        reserved: &[Seq],
        marker: Option<Seq>,
        is_cut: bool,
    ) -> Self {
        let (mut prefix, has_chunk, keeps_reservation) =
            match turn(frontier, page, limit, if is_cut { &[] } else { reserved }) {
                Turn::Now(prefix) => (prefix, true, false),
                Turn::Later(prefix) => (prefix, false, true),
                Turn::Never => (frontier.admit(page.iter().copied()), false, false),
            };
        let mut taken = [&page[..prefix.rows], if has_chunk { reserved } else { &[] }].concat();
        taken.sort();
        let mut drains = prefix.rows == page.len() && page.len() < limit && !keeps_reservation && !is_cut;
        // Below a renumbered row the marker is no gap, and at the end it moves the watermark of a batch that has no row.
        if let Some(marker) = marker.filter(|marker| drains || taken.last() > Some(marker)) {
            let place = taken.partition_point(|seq| *seq < marker);
            taken.insert(place, marker);
            if let Some(gap) = frontier.admit(taken.iter().copied()).gap {
                (prefix.gap, drains) = (Some(gap), false);
                taken.remove(place);
            }
        }
        let through = taken.last().copied();
        Self { prefix, has_chunk, keeps_reservation, through, passed: frontier.contiguous(taken).gap, drains }
    }
}
