//! Okapi BM25, with its usual constants. The columns' counts are weighted and added before they saturate, as in BM25F.

/// How soon repeats stop adding to a score.
pub const K1: f64 = 1.2;
/// How much less a word counts in a long text.
pub const B: f64 = 0.75;

/// What a term is worth when `matching` of `rows` have it. It is always positive.
pub fn rarity(rows: u64, matching: u64) -> f64 {
    ((rows.saturating_sub(matching) as f64 + 0.5) / (matching as f64 + 0.5)).ln_1p()
}
