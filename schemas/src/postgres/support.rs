//! Tidemark's own outbox, and what the capture function needs around it. `support.sql` says what each object is for.

use super::{ident, literal, qualified, render};
use crate::names::Names;

pub const CAPTURE_PREFIX: &str = "capture_";

/// What a role that may read `lastval_is_unknown` all the same, such as a superuser, gets from `lastval()` in place of
/// a failure. No sequence starts near it.
const UNKNOWN: [i64; 2] = [-6_666_666_666_666_999_999, -6_666_666_666_666_000_000];

/// Truncation by vacuum is off because it would lock out the application's writes.
const STORAGE: &str = "autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, \
     autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false";

/// Each has two holes: `{room}` is its quoted name, and `{room_name}` that as a literal.
const OBJECTS: [(&str, &str); 11] = [
    ("outbox", "outbox"),
    ("spare", "outbox_spare"),
    ("sequence", "outbox_seq_seq"),
    ("room", "outbox_room"),
    ("missed", "missed"),
    ("restored", "lastval_restored"),
    ("unknown", "lastval_is_unknown"),
    ("set_room", "set_outbox_room"),
    ("empty", "empty_outbox_table"),
    ("truncated", "note_truncated_outbox"),
    ("secret", "key_buffer_secret"),
];

/// Fills in the schema, its objects, and `more`.
pub fn render_with(template: &str, names: &Names, more: &[(&str, &str)]) -> String {
    let schema = names.postgres_schema();
    let objects = OBJECTS.map(|(hole, name)| (hole, qualified(&schema, name)));
    let both =
        |(hole, name): (&str, String)| [(format!("{hole}_name"), literal(&name)), (hole.to_owned(), name)];
    let named: Vec<_> = objects.into_iter().chain([("schema", ident(&schema))]).flat_map(both).collect();
    let ([lowest, highest], prefix) = (UNKNOWN.map(|end| end.to_string()), literal(CAPTURE_PREFIX));
    let mut values =
        vec![("lowest", &*lowest), ("highest", &highest), ("storage", STORAGE), ("capture_prefix", &prefix)];
    let schema_text = literal(&schema);
    values.push(("schema_text", &schema_text));
    values.extend(named.iter().map(|(hole, value)| (hole.as_str(), value.as_str())));
    render(template, &[&values, more].concat())
}

pub fn create_outbox(names: &Names) -> String {
    render_with(include_str!("../../sql/outbox.sql"), names, &[])
}

/// A query for `role, privilege, kind, name, is_granted`.
pub fn lacking(names: &Names) -> String {
    render_with(include_str!("../../sql/lacking.sql"), names, &[])
}

/// `room` is what capture starts with, if it is off.
pub fn install(names: &Names, room: i64) -> String {
    let caller_may_trim = render_with(
        "has_table_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user), {outbox_name}, 'DELETE')",
        names,
        &[],
    );
    let more =
        [("limit", &*room.to_string()), ("lacking", &lacking(names)), ("caller_may_trim", &caller_may_trim)];
    render_with(include_str!("../../sql/support.sql"), names, &more)
}
