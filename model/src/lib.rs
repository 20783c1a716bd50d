//! Models of the pipeline, for Stateright. They play the servers and the order of each stage's steps, and leave
//! the decisions to `tidemark-rules`. `docs/models.md` says what each one leaves out.

pub mod barrier;
pub mod copy;
mod explore;
pub mod promises;
pub mod publishing;
pub mod snapshot;
pub mod streams;
mod writers;

pub use explore::{Checked, Exploration, System, counterexample, explore};
