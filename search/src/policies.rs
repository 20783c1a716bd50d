//! Under row-level security, an answer is the one that a table without the hidden rows would give. A short answer, a gap
//! in the ranks or a cursor would each tell of those rows.

use tidemark_rules::guard::Reason;

use crate::finding::{Found, fused};
use crate::query::Candidate;
use crate::{Code, Failure, Result};

/// The most rows that an arm or a page reads to find `limit` that may be seen.
const MAX_DEPTH: usize = 5_000;
const GROWTH: usize = 8;

/// How many rows to read next, if too many of the first `depth` were withheld.
pub fn deeper(found: &Found, verdicts: &[Option<Reason>], depth: usize, limit: usize) -> Option<usize> {
    let is_short = |wanted: usize, belongs: &dyn Fn(&Candidate) -> bool| {
        let judged = || found.candidates.iter().zip(verdicts).filter(|(row, _)| belongs(row));
        judged().count() == depth && judged().filter(|(_, verdict)| verdict.is_none()).count() < wanted
    };
    // One more row says whether there is a next page.
    let needs_more = found.has_more && is_short(limit + 1, &|_| true)
        || found.arms.iter().any(|arm| is_short(limit, &|row| row.ranks.contains_key(arm)));
    (needs_more && depth < MAX_DEPTH).then(|| (depth * GROWTH).min(MAX_DEPTH))
}

/// Ranks a search's admitted candidates as if there had been no others.
pub fn rank_again(found: &mut Found, limit: usize) {
    let of_arm = |arm: &&str| {
        let mut list: Vec<_> = found.candidates.iter().filter(|row| row.ranks.contains_key(arm)).collect();
        list.sort_by_key(|row| row.ranks[arm]);
        list.into_iter().take(limit).cloned().collect()
    };
    found.candidates = fused(&found.arms, found.arms.iter().map(of_arm).collect());
}

/// Cuts a listing's admitted candidates to a page, whose last row the cursor may name.
pub fn end_page(found: &mut Found, limit: usize) -> Result<()> {
    if found.has_more && found.candidates.is_empty() {
        return Err(Failure::new(
            Code::TooLarge,
            format!(
                "row-level security hides all the rows that a page can read, which is {MAX_DEPTH} at most"
            ),
            "add a filter that leaves those rows out",
        ));
    }
    found.has_more |= found.candidates.len() > limit;
    found.candidates.truncate(limit);
    Ok(())
}
