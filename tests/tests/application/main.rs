//! The application cannot tell that Tidemark is there, and where both want a lock or the disk, Tidemark gives way.

mod clients;
mod copies;
mod giving_way;
mod guides;
mod invisible;
mod large_transactions;
mod outbox_limit;
mod rights;

/// A `[[stream]]` for each table, under the table's name.
fn streams(tables: &[&str]) -> String {
    tables.iter().map(|table| format!("[[stream]]\nname = '{table}'\ntable = '{table}'\n")).collect()
}

const ISOLATION_LEVELS: [&str; 3] = ["read committed", "repeatable read", "serializable"];
