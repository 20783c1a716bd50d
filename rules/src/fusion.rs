//! Reciprocal rank fusion: one order from several whose scores cannot be compared.

use std::collections::HashMap;
use std::hash::Hash;

/// The usual constant. It keeps one list's first place from outweighing agreement between lists.
const DAMPING: f64 = 60.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Fused<T> {
    /// As the first list that has it gave it.
    pub item: T,
    pub score: f64,
    /// Its place in each list, from 1.
    pub ranks: Vec<Option<usize>>,
}

/// Ties go to the earlier list, and then to the earlier place in it.
pub fn fuse<T, K: Eq + Hash>(lists: Vec<Vec<T>>, key: impl Fn(&T) -> K) -> Vec<Fused<T>> {
    let (count, mut places, mut fused) = (lists.len(), HashMap::new(), Vec::new());
    for (list, items) in lists.into_iter().enumerate() {
        for (item, rank) in items.into_iter().zip(1..) {
            let place = *places.entry(key(&item)).or_insert_with(|| {
                fused.push(Fused { item, score: 0.0, ranks: vec![None; count] });
                fused.len() - 1
            });
            let entry = &mut fused[place];
            if entry.ranks[list].is_none() {
                entry.ranks[list] = Some(rank);
                entry.score += 1.0 / (DAMPING + rank as f64);
            }
        }
    }
    fused.sort_by(|a, b| b.score.total_cmp(&a.score));
    fused
}

/// Merges a caller's own hits from PostgreSQL with candidates from the copy, each best first. The caller's win
/// ties, and of a row that is in both it is the caller's that is kept.
pub fn merge<T, K: Eq + Hash>(own: Vec<T>, candidates: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    fuse(vec![own, candidates], key).into_iter().map(|fused| fused.item).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agreement_outranks_a_single_first_place() {
        let fused = fuse(vec![vec!['a', 'b'], vec!['c', 'b']], |item| *item);
        assert_eq!(fused.iter().map(|fused| fused.item).collect::<String>(), "bac");
        assert_eq!((fused[0].score, &fused[2].ranks), (2.0 / 62.0, &vec![None, Some(1)]));
    }

    #[test]
    fn the_callers_own_hits_win_ties_and_duplicates() {
        let merged = merge(vec![(1, "own"), (2, "own")], vec![(3, "copy"), (2, "copy")], |hit| hit.0);
        assert_eq!(merged, [(2, "own"), (1, "own"), (3, "copy")]);
    }
}
