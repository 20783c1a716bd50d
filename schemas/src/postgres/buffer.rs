//! The key buffer, with which a large transaction inserts a stream's keys into the outbox many at a time. Most of the
//! cost of a single insert is in starting it, and in the checks that keep it from failing.
//!
//! The buffer is a local setting, so it rolls back with a savepoint. Its name comes from a secret, since a writer that
//! could set it could hide changes. It holds the newest key first, and each key after a character that counts them.
//!
//! A security-restricted operation, such as refreshing a materialized view, undoes its settings and keeps its writes.
//! Telling that one is running takes too long for each row, so the buffer serves one command that has been checked.
//!
//! Opening it empties the key of the outbox row just inserted, which queues the deferred trigger `flush`. That inserts
//! the last keys and puts the row's own back. So if they are lost, as to `RESET ALL`, an empty key commits, and
//! asks for a resync. The keys' seqs are drawn ahead, which keeps `flush` from changing `lastval()` and `currval()`.

use super::support::render_with;
use super::{list, literal, render};
use crate::binding::Binding;
use crate::names::Names;

/// The codes of the first character.
const CLOSED: u8 = 1;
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

/// The id of the command that changed the row. It is NULL for a version that this transaction may have both made and
/// ended, whose header has another number in that place.
const COMMAND: &str = "(CASE WHEN TG_OP = 'INSERT' THEN CASE WHEN NEW.xmax = 0 THEN NEW.cmin END \
     WHEN age(OLD.xmin) > 0 THEN OLD.cmax END)::text";
/// PostgreSQL has no function that says so, and refuses this statement there before it looks for the name.
const FAIL_IF_RESTRICTED: &str =
    "BEGIN DEALLOCATE \"tidemark.none\"; EXCEPTION WHEN invalid_sql_statement_name THEN NULL; END;";

/// The parts of a capture function that use the buffer.
#[derive(Default)]
pub(super) struct Steps {
    /// Returns from the function, if the buffer takes the key.
    pub append: String,
    /// Inserts the keys of a full buffer.
    pub renew: String,
    pub open: String,
}

/// `stream` is an expression. The holes `{insert}` and `{buffer_name}` are for that stream.
fn fill(template: &str, names: &Names, stream: &str, more: &[(&str, &str)]) -> String {
    let name = "'tidemark.keys_' || to_hex(hashtextextended({stream}, pg_sequence_last_value({secret_name}::regclass)))";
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
    let insert = render_with(include_str!("../../sql/buffer/insert.sql"), names, &[("buffered", &buffered)]);
    let values = [
        ("buffer_name", &*render_with(name, names, &[("stream", stream)])),
        ("insert", insert.trim_end()),
        ("between_keys", BETWEEN_KEYS),
        ("command", COMMAND),
        ("fail_if_restricted", FAIL_IF_RESTRICTED),
        ("closed", &CLOSED.to_string()),
        ("no_keys", &NO_KEYS.to_string()),
        ("all_keys", &ALL_KEYS.to_string()),
        ("max_bytes", &MAX_BYTES.to_string()),
        ("large", &literal(&"+".repeat(SAMPLES))),
    ];
    render_with(template, names, &[&values, more].concat())
}

/// For a stream whose trigger reads only the key.
pub(super) fn steps(names: &Names, binding: &Binding) -> Steps {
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
    let values = [("old_joined", &*joined("OLD")), ("new_joined", &joined("NEW")), ("is_plain", &is_plain)];
    let step = |template| fill(template, names, &literal(binding.name()), &values);
    Steps {
        append: step(include_str!("../../sql/buffer/append.sql")),
        renew: step(include_str!("../../sql/buffer/renew.sql")),
        open: step(include_str!("../../sql/buffer/open.sql")),
    }
}

/// The body of the function that `flush` runs.
pub(super) fn flush(names: &Names) -> String {
    fill(include_str!("../../sql/buffer/flush.sql"), names, "OLD.stream", &[])
}
