//! How statements differ on a cluster. Without one, each function here gives the plain form.

use super::{list, literal, profile, qualified};
use crate::names::Names;

/// One shard of replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub name: String,
    /// The replicas that must have an insert before it is answered. All when absent.
    pub quorum: Option<u8>,
}

/// Tables replicate apart, so a replica can have the ledger before the rows that it vouches for. With these,
/// a replica that lacks the last acknowledged insert refuses to read that table.
pub const READ_SETTINGS: [(&str, &str); 3] = [
    ("select_sequential_consistency", "1"),
    // Either would answer a count from the local parts, without that check.
    ("optimize_trivial_count_query", "0"),
    ("optimize_use_implicit_projections", "0"),
];

pub fn on_cluster(names: &Names) -> String {
    names.cluster().map(|cluster| format!(" ON CLUSTER {}", literal(&cluster.name))).unwrap_or_default()
}

/// A table or view as DDL names it. The server that takes the statement chooses one UUID for all replicas, so
/// the books, which are tied to UUIDs, hold on each.
pub fn everywhere(names: &Names, table: &str) -> String {
    qualified(names, table) + &on_cluster(names)
}

/// What goes before an engine's name. The Keeper path and the replica's name are the server's defaults.
pub fn replicated(names: &Names) -> &'static str {
    if names.cluster().is_some() { "Replicated" } else { "" }
}

/// Ends a view's query, so that plain SQL is as true as Tidemark's own.
pub fn view_settings(names: &Names) -> String {
    let of_cluster = READ_SETTINGS.iter().filter(|_| names.cluster().is_some());
    let settings = of_cluster.chain(profile::OF_QUERIES).map(|(name, value)| match value.parse::<u64>() {
        Ok(number) => format!("{name} = {number}"),
        Err(_) => format!("{name} = {}", literal(value)),
    });
    format!("\nSETTINGS {}", list(settings))
}

/// Goes on a condition, to make it false on a replica that awaits a part which [`READ_SETTINGS`] would not miss: any
/// but a table's newest. A new or restored replica does, whatever the quorum.
pub fn and_caught_up(names: &Names) -> String {
    let of_pipeline = format!("database = {}", literal(names.database()));
    let condition = format!(
        " AND (SELECT count() FROM (SELECT table, count() AS parts, \
         min(toInt64OrZero(splitByChar('_', new_part_name)[2])) AS oldest FROM system.replication_queue \
         WHERE {of_pipeline} AND type IN ('GET_PART', 'ATTACH_PART') GROUP BY table) AS awaited \
         LEFT JOIN (SELECT table, max(max_block_number) + 1 AS next FROM system.parts \
         WHERE {of_pipeline} AND active GROUP BY table) AS held USING table WHERE parts > 1 OR oldest < next) = 0"
    );
    names.cluster().map(|_| condition).unwrap_or_default()
}

/// Gives each replica all of `table`. A count or a mutation's subquery sees only what its own replica has.
pub fn sync(names: &Names, table: &str) -> Option<String> {
    names
        .cluster()
        .map(|_| format!("SYSTEM SYNC REPLICA{} {} LIGHTWEIGHT", on_cluster(names), qualified(names, table)))
}
