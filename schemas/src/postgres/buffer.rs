//! The key buffer, with which a large statement inserts a stream's keys into the outbox many at a time. Most of the
//! cost of a single insert is in starting it, and in the checks that keep it from failing.
//!
//! The buffer is a local setting, so it rolls back with a savepoint. Its name comes from a secret, since a writer that
//! could set it could hide changes. It holds the newest key first, and each key after a character that counts them.
//!
//! A statement trigger inserts the last keys, so no buffer outlives its statement, and nothing that the transaction does
//! next can lose it. A statement that a trigger runs meanwhile has a buffer of its own, since it may be part of a
//! security-restricted operation, such as refreshing a materialized view, which undoes its settings and keeps its writes.
//!
//! Opening a buffer empties the key of the outbox row just inserted, and the statement trigger puts that back. So if the
//! keys are lost all the same, an empty key commits, and asks for a resync. Their seqs are drawn ahead, which keeps the
//! statement trigger from changing `lastval()` and `currval()`.

use super::support::render_with;
use super::{list, literal, render};
use crate::binding::Binding;
use crate::names::Names;

/// The codes of the first character.
const NO_KEYS: u8 = 32;
const ALL_KEYS: u8 = 127;
/// Each key that is added copies the buffer.
const MAX_BYTES: usize = 8192;
/// One seq in 128 is a sample, so a transaction counts as large after about a thousand changes.
const SAMPLES: usize = 8;
/// Both separators start with it. A key that has it is inserted by itself.
const ESCAPE: &str = "chr(31)";
const BETWEEN_KEYS: &str = "chr(31) || 'k'";
const BETWEEN_PARTS: &str = "chr(31) || 'p'";

/// Asked first, because a write in a block that catches errors would use up a subtransaction id.
const MAY_WRITE: &str = "target IN ({outbox_name}::regclass, {spare_name}::regclass) AND NOT row_security_active(target) \
     AND has_table_privilege(target, 'INSERT') AND has_table_privilege(target, 'SELECT') AND has_table_privilege(target, 'UPDATE')";
/// Those that only the buffer calls where no error is caught, and that a hardened database may withhold.
const FUNCTIONS: [&str; 4] = [
    "set_config(text, text, boolean)",
    "generate_series(int, int)",
    "string_to_table(text, text)",
    "string_to_array(text, text)",
];
/// Planned each time, since a plan that was made for an empty outbox would read all of it.
const SET_KEY: &str = "format('UPDATE ONLY %s SET key = $1 WHERE seq = $2', target)";
const NAME: &str = "'tidemark.keys_' || to_hex(hashtextextended({stream}, \
     pg_sequence_last_value({secret_name}::regclass) # pg_trigger_depth()))";

/// The parts of a capture function that use the buffer.
#[derive(Default)]
pub(super) struct Steps {
    /// Returns from the function, if the buffer takes the key.
    pub append: String,
    /// Inserts the keys of a full buffer.
    pub renew: String,
    pub open: String,
    /// For the statement trigger.
    pub flush: String,
}

/// Inserts the buffered keys into `target`. `stream` is a literal.
fn insert(names: &Names, stream: &str) -> String {
    let buffered = render(
        "SELECT seqs[ascii(entry) - {no_keys}], {stream}, CASE strpos(entry, {between_parts}) WHEN 0 \
         THEN ARRAY[substr(entry, 2)] ELSE string_to_array(substr(entry, 2), {between_parts}) END \
         FROM string_to_table(buffer, {between_keys}) entry WHERE seqs[ascii(entry) - {no_keys}] IS NOT NULL",
        &[
            ("no_keys", &NO_KEYS.to_string()),
            ("stream", stream),
            ("between_parts", BETWEEN_PARTS),
            ("between_keys", BETWEEN_KEYS),
        ],
    );
    render_with(include_str!("../../sql/buffer/insert.sql").trim_end(), names, &[("buffered", &buffered)])
}

/// For a stream whose trigger reads only the key. `flush_trigger` is the name of its statement trigger.
pub(super) fn steps(names: &Names, binding: &Binding, flush_trigger: &str) -> Steps {
    let parts = |row: &str| -> Vec<_> {
        binding.table_key_columns().map(|column| format!("{row}.{}", column.sql_name())).collect()
    };
    // The text would otherwise compare as its column does, to which `Bob` may be `bob`.
    let joined = |row| format!("concat({}) COLLATE \"C\"", parts(row).join(&format!(", {BETWEEN_PARTS}, ")));
    let unjoined = match parts("NEW").len() {
        1 => "key".to_owned(),
        _ => format!("concat({}, {}) COLLATE \"C\"", list(parts("OLD")), list(parts("NEW"))),
    };
    let is_plain = format!("strpos({unjoined}, {ESCAPE}) = 0");
    let stream = literal(binding.name());
    let values = [
        ("old_joined", &*joined("OLD")),
        ("new_joined", &joined("NEW")),
        ("is_plain", &is_plain),
        ("buffer_name", &render_with(NAME, names, &[("stream", &stream)])),
        ("insert", &insert(names, &stream)),
        ("may_write", &render_with(MAY_WRITE, names, &[])),
        ("functions", &list(FUNCTIONS.map(literal))),
        ("set_key", SET_KEY),
        ("flush_trigger", &literal(flush_trigger)),
        ("between_keys", BETWEEN_KEYS),
        ("no_keys", &NO_KEYS.to_string()),
        ("all_keys", &ALL_KEYS.to_string()),
        ("max_bytes", &MAX_BYTES.to_string()),
        ("large", &literal(&"+".repeat(SAMPLES))),
    ];
    let step = |template| render_with(template, names, &values);
    Steps {
        append: step(include_str!("../../sql/buffer/append.sql")),
        renew: step(include_str!("../../sql/buffer/renew.sql")),
        open: step(include_str!("../../sql/buffer/open.sql")),
        flush: step(include_str!("../../sql/buffer/flush.sql")),
    }
}
