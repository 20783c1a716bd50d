//! Text search with no I/O. The sink stores each text's words, and a search reads its query and its hits the same way.

mod analysis;
pub mod bm25;
mod query;
pub mod snippet;
pub mod substrings;

pub use analysis::{Analyzer, Stored};
pub use query::{Query, Term};
