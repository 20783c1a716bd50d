//! Reads the copy within a scope: search, get by keys, and listing, now or at a pin.
//!
//! ClickHouse is not the access fence: this crate is. Every query starts from a [`Scope`], and renders its
//! predicate itself.

mod allowance;
mod answer;
mod archived;
mod body;
mod catalog;
mod comparison;
mod cursor;
mod error;
mod filter;
mod finding;
mod guard;
mod highlight;
mod listing;
mod nearest;
mod parameters;
mod policies;
mod query;
mod range;
mod request;
mod scope;
mod searcher;
mod server;
mod standing;
mod text;
mod vector;
mod words;

pub use answer::{Answer, Degradation, Hit};
pub use catalog::Stream;
pub use error::{Code, Failure};
pub use highlight::Highlight;
pub use request::{NewestFirst, Object, Operation, Request};
pub use scope::Scope;
pub use searcher::Searcher;
pub use server::Server;
pub use tidemark_rules::fusion::merge;

type Result<T, E = Failure> = std::result::Result<T, E>;
