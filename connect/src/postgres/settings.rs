//! The settings under which every statement runs, whatever the database's, the role's and the session's are.

use std::sync::LazyLock;

use tidemark_schemas::postgres::TEXT_SETTINGS;

/// Starts a transaction.
pub(super) static BEGIN: LazyLock<String> = LazyLock::new(|| {
    let settings = [
        // A row hidden by a policy would look deleted. This makes it an error.
        ("row_security", "off"),
        // Below the default `deadlock_timeout`: in a deadlock with the application, we are the one to yield.
        ("lock_timeout", "400ms"),
        ("statement_timeout", "60s"),
        // A paused process must not sit on its locks.
        ("idle_in_transaction_session_timeout", "20s"),
        ("jit", "off"),
        ("enable_memoize", "off"),
        ("max_parallel_workers_per_gather", "0"),
    ];
    let set = |(name, value): &(&str, &str)| format!("SET LOCAL {name} = '{value}';");
    // An older snapshot would see a table that has been rewritten since as empty.
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;{}{FIND_EXTENSIONS}",
        settings.iter().chain(&TEXT_SETTINGS).map(set).collect::<String>()
    )
});

/// An extension's `=` must be found even when its schema is not on the role's path, or its index is not used.
const FIND_EXTENSIONS: &str = "SELECT set_config('search_path', concat_ws(', ', nullif(current_setting('search_path'), ''), \
     string_agg(DISTINCT extnamespace::regnamespace::text, ', ')), true) FROM pg_extension WHERE extname <> 'plpgsql'";
