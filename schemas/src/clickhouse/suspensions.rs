//! The streams that a sink has suspended. It repeats its note, so one that a dead sink left runs out.

use super::qualified;
use crate::names::Names;

pub const TABLE: &str = "_tidemark_suspensions";

/// The notes that count, as what follows `FROM`.
pub fn standing(names: &Names) -> String {
    format!(
        "{} FINAL WHERE cause != '' AND noted_at > now64(6) - INTERVAL 15 SECOND",
        qualified(names, TABLE)
    )
}
