//! What the stored heartbeats say of a stream's table. Each expression is an aggregate over that table's rows.

use tidemark_rules::verdict::{Reason, State};

use super::{cluster, list, literal, qualified, suspensions};
use crate::names::Names;

pub const TABLE: &str = "_tidemark_heartbeats";

/// The reasons in the latest.
pub(super) const SAID: &str = "argMax(reasons, (version, is_served))";
/// When the latest one that is served was observed, or 0.
pub(super) const AS_OF: &str = "argMaxIf(observed_at, version, is_served)";
pub(super) const IS_FRESH: &str =
    "argMaxIf(abs(toUnixTimestamp64Milli(now64(3)) - observed_at) < fresh_for, version, is_served)";

/// An array of the reasons that leave a copy behind, and no worse.
pub(super) fn behind() -> String {
    let reasons = Reason::ALL.iter().filter(|reason| reason.state() == State::Behind);
    format!("[{}]", list(reasons.map(|reason| literal(reason.name()))))
}

/// An expression for whether `_tidemark_served` calls the table whole, holes, parked records and a swap aside. It costs a
/// fraction of reading that view.
pub fn vouch_for(names: &Names, stream: &str, table_uuid: &str) -> String {
    format!(
        "ifNull((SELECT empty({SAID}) AND {IS_FRESH} FROM {} WHERE table_uuid = {}) \
         AND (SELECT count() FROM {} AND stream = {}) = 0{}, 0)",
        qualified(names, TABLE),
        literal(table_uuid),
        suspensions::standing(names),
        literal(stream),
        cluster::and_caught_up(names)
    )
}
