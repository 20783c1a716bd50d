//! Planning and applying `init` and `uninstall`, and testing what they install.

mod absence;
pub mod exposure;
mod filter;
mod init;
mod leavings;
mod locks;
mod plan;
pub mod probes;
mod state;
mod stream;
mod topics;
mod triggers;
mod undo;
mod uninstall;

use std::time::Duration;

pub use init::{init, some_refused};
pub use plan::Plan;
pub(crate) use stream::Wanted;
use tidemark_schemas::binding::Problem;
pub use topics::row_limit;
pub use uninstall::{uninstall, uninstall_sql};

/// What `init` is asked for beyond the file.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub rebuild: Vec<String>,
    pub once: bool,
    pub drop_data: bool,
    pub drop_archive: bool,
    pub take_over: bool,
    pub allow_deletes: bool,
    pub allow_publication: bool,
    /// For each table's lock.
    pub timeout: Duration,
}

/// What a step has to tell.
pub enum Report {
    Done(String),
    Note(String),
    Warning(Problem),
    /// What is under way, how many streams it has got through, and how many there are.
    Progress(&'static str, usize, usize),
}

pub type Reporter = fn(Report);
