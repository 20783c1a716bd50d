//! Planning and applying `init` and `uninstall`, and testing what they install.

mod absence;
pub mod exposure;
mod init;
mod locks;
mod plan;
pub mod probes;
mod stream;
mod topics;
mod triggers;
mod undo;
mod uninstall;

use std::time::Duration;

pub use init::init;
pub use plan::Plan;
use tidemark_schemas::binding::Problem;
pub use topics::row_limit;
pub use uninstall::{uninstall, uninstall_sql};

/// What `init` is asked for beyond the file.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub rebuild: Vec<String>,
    pub once: bool,
    pub drop_data: bool,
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
}

pub type Reporter = fn(Report);
