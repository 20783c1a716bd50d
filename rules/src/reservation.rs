//! When a load's chunk may be published without passing through the outbox.
//!
//! The producer draws seqs for the chunk and commits no row under them. Nobody else can ever use those seqs, so
//! to the frontier they are as good as committed rows. Writers draw theirs in between, and the chunk is read in
//! one scan, so it goes out whole, in one batch with every outbox row that lies among its seqs.

use crate::Seq;
use crate::frontier::{Frontier, Prefix};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// The batch is these rows of the page and the chunk, and ends at the last reserved seq.
    Now(Prefix),
    /// These rows go first, or a gap has to close.
    Later(Prefix),
    /// No batch can hold it. Its seqs are left to be passed like a rollback's.
    Never,
}

/// `page` is the outbox's first `limit` seqs above the watermark, and no batch may have more events than that.
/// Both lists ascend. The frontier's last observation must have come after `reserved` was drawn to settle the
/// gaps among them.
pub fn turn(frontier: &Frontier, page: &[Seq], limit: usize, reserved: &[Seq]) -> Turn {
    let (Some(&first), Some(&last)) = (reserved.first(), reserved.last()) else { return Turn::Never };
    let (below, rows) = (page.partition_point(|seq| *seq < first), page.partition_point(|seq| *seq < last));
    if first <= frontier.watermark() {
        return Turn::Never;
    }
    let before = frontier.admit(page[..below].iter().copied());
    // Room to spare also shows that the page was not cut short among the reserved seqs.
    if rows + reserved.len() > limit {
        return if below > 0 { Turn::Later(before) } else { Turn::Never };
    }
    let mut merged = [&page[..rows], reserved].concat();
    merged.sort();
    match frontier.admit(merged).gap {
        None => Turn::Now(Prefix { rows, gap: None }),
        gap => Turn::Later(Prefix { gap, ..before }),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::frontier::Holder;

    #[test]
    fn a_writer_among_the_reserved_seqs_holds_the_chunk_back() {
        let frontier = Frontier::new(0);
        assert_eq!(turn(&frontier, &[1], 10, &[2, 4]), Turn::Later(Prefix { rows: 1, gap: Some(3) }));
        assert_eq!(turn(&frontier, &[1, 3, 5], 10, &[2, 4]), Turn::Now(Prefix { rows: 2, gap: None }));
    }

    #[test]
    fn a_chunk_that_no_batch_can_hold_is_given_up_once_nothing_is_before_it() {
        assert_eq!(turn(&Frontier::new(0), &[1, 3], 2, &[2, 4]), Turn::Later(Prefix { rows: 1, gap: None }));
        assert_eq!(turn(&Frontier::new(1), &[3], 2, &[2, 4]), Turn::Never);
        assert_eq!(turn(&Frontier::new(2), &[], 9, &[2, 4]), Turn::Never);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn no_committed_seq_is_passed_over_and_none_goes_out_twice(
            steps in prop::collection::vec((0..6_u8, 0..3_usize), 0..120),
            limit in 1..8_usize,
        ) {
            let mut open: [Vec<Seq>; 3] = Default::default();
            let (mut ended, mut drawn, mut reserved) = ([0; 3], 0, Vec::new());
            let (mut committed, mut published) = (BTreeSet::new(), Vec::new());
            let mut frontier = Frontier::new(0);
            let wind_down = (0..3).map(|writer| (2, writer)).chain([(5, 0); 130]);
            for (action, writer) in steps.into_iter().chain(wind_down) {
                match action {
                    0 | 1 | 4 => {
                        drawn += 1;
                        if action == 4 { &mut reserved } else { &mut open[writer] }.push(drawn);
                    }
                    2 | 3 => {
                        committed.extend(open[writer].drain(..).filter(|_| action == 2));
                        ended[writer] += 1;
                    }
                    _ => {
                        let holding = (0..3).filter(|&w| !open[w].is_empty());
                        let holding = holding.map(|w| Holder(format!("{w}/{}", ended[w]))).collect();
                        frontier.observe(committed.last().max(reserved.last()).copied().unwrap_or(0), &holding);
                        let page: Vec<Seq> = committed.range(frontier.watermark() + 1..).take(limit).copied().collect();
                        let mut batch = match turn(&frontier, &page, limit, &reserved) {
                            Turn::Now(prefix) => [&page[..prefix.rows], &std::mem::take(&mut reserved)].concat(),
                            Turn::Later(prefix) => page[..prefix.rows].to_vec(),
                            Turn::Never => {
                                reserved.clear();
                                page[..frontier.admit(page.iter().copied()).rows].to_vec()
                            }
                        };
                        batch.sort();
                        prop_assert!(batch.len() <= limit);
                        batch.iter().for_each(|seq| frontier.advance(*seq));
                        published.extend(batch);
                    }
                }
            }
            prop_assert!(published.is_sorted_by(|earlier, later| earlier < later));
            prop_assert!(committed.iter().all(|seq| published.contains(seq)));
            prop_assert!(reserved.is_empty());
        }
    }
}
