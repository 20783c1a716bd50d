//! The settings under which statements run, whatever the database's, the role's and the session's are.
//!
//! Our own statements see `pg_catalog` alone, since a function or an operator anywhere else on the path wins when its
//! arguments fit better. The role's path comes back only around what may run a user's code, and such a statement
//! qualifies every name of ours.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::{ident, list, literal};

type Settings = [(&'static str, &'static str)];

/// Those on which a value's text form depends, besides `lc_monetary`. The trigger and every reader use the same ones.
pub(super) const TEXT: &Settings = &[
    ("DateStyle", "ISO, YMD"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "1"),
    ("bytea_output", "hex"),
    ("quote_all_identifiers", "off"),
];

/// With it on, even an error that is caught ends the session.
pub(super) const SURVIVE_ERRORS: (&str, &str) = ("exit_on_error", "off");

/// Those that change how a condition's text is read.
pub(super) const SYNTAX: &Settings =
    &[("standard_conforming_strings", "on"), ("array_nulls", "on"), ("transform_null_equals", "off")];

/// The others that change what a statement means, or which rows it finds.
const MEANING: &Settings = &[
    ("xmloption", "content"),
    ("xmlbinary", "base64"),
    ("gin_fuzzy_search_limit", "0"),
    ("constraint_exclusion", "partition"),
    // A row hidden by a policy would look deleted. This makes it an error.
    ("row_security", "off"),
    SURVIVE_ERRORS,
];

const EFFORT: &Settings = &[
    // For Tidemark's own tables. The application's are never waited for: see `NO_WAIT`.
    ("lock_timeout", "400ms"),
    ("statement_timeout", "60s"),
    // A process that is frozen or cut off must not sit on its locks. The second ends a backend that cannot send, which
    // no timeout of PostgreSQL's own does, and the keepalives one that is sent half of a request.
    ("idle_in_transaction_session_timeout", "10s"),
    ("tcp_user_timeout", "10s"),
    ("tcp_keepalives_idle", "5s"),
    ("tcp_keepalives_interval", "1s"),
    ("jit", "off"),
    ("enable_indexscan", "on"),
    ("enable_memoize", "off"),
    ("max_parallel_workers_per_gather", "0"),
];

/// Not every supported version has these. A timeout that is already running is replaced only by way of 0.
const RECENT: &Settings = &[
    ("transaction_timeout", "0"),
    ("transaction_timeout", "5min"),
    ("restrict_nonsystem_relation_kind", ""),
];

const STORAGE: &Settings = &[("default_table_access_method", "heap"), ("default_tablespace", "")];

/// Keeps the role's path for the length of a transaction.
const ROLES_PATH: &str = "tidemark.search_path";

/// The least that PostgreSQL takes. Waiting for one table while holding another could make a migration the victim of a
/// deadlock, and a single statement locks several: partitions, indexes, and whatever a view reads.
pub const NO_WAIT: &str = "SET LOCAL lock_timeout = '1ms';";

/// While a request for a lock waits, later ones wait behind it, and whatever is held stays so.
pub const BRIEF_WAIT: &str = "SET LOCAL lock_timeout = '150ms';";

/// For an expression that is printed to become part of a function, whose language has words of its own.
pub const QUOTE_ALL: &str = "SET LOCAL quote_all_identifiers = on;";

const OWN_NAMES: &str =
    "SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL lc_monetary = 'C'; SET LOCAL TimeZone = 'UTC';";

/// In a SQL_ASCII database, these have text travel unchecked and checked. The check fails a whole result over one value.
pub const RAW_TEXT: &str = "SET LOCAL client_encoding = 'SQL_ASCII';";
pub const CHECKED_TEXT: &str = "SET LOCAL client_encoding = 'UTF8';";

/// Undoes any prelude. The transaction may now hold a table of the application's.
pub static AFTER_PRELUDE: LazyLock<String> = LazyLock::new(|| format!("{OWN_NAMES} {BRIEF_WAIT}"));

/// The prelude under which `pg_settings` says where the session got these from.
pub const OWN_DEFAULTS: &str = "SET LOCAL lc_monetary TO DEFAULT; SET LOCAL TimeZone TO DEFAULT";

/// Says whether transactions have to ask for the right to write, which a standby would refuse them, and the database's
/// encoding. The one timeout that runs between transactions can be lifted only for the session.
pub const ON_CONNECT: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
     SELECT pg_catalog.current_setting('default_transaction_read_only')::boolean \
     AND NOT pg_catalog.pg_is_in_recovery(), pg_catalog.current_setting('server_encoding'), \
     CASE WHEN pg_catalog.current_setting('idle_session_timeout') OPERATOR(pg_catalog.<>) '0' \
     THEN pg_catalog.set_config('idle_session_timeout', '0', false) END; COMMIT";

fn set_local(groups: &[&Settings]) -> String {
    groups.concat().iter().map(|(name, value)| format!("SET LOCAL {name} = '{value}';\n")).collect()
}

/// Starts a transaction. With `one_snapshot`, a table that is rewritten after that looks empty.
pub fn begin(asks_to_write: bool, one_snapshot: bool) -> &'static str {
    static SCRIPTS: LazyLock<[[String; 2]; 2]> = LazyLock::new(|| {
        let where_known = |(name, value): &(&str, &str)| {
            format!(
                "CASE WHEN pg_catalog.current_setting('{name}', true) IS NOT NULL \
                 THEN pg_catalog.set_config('{name}', '{value}', true) END"
            )
        };
        let script = |isolation, access| {
            format!(
                "BEGIN ISOLATION LEVEL {isolation}{access};\n{}\
                 SELECT pg_catalog.set_config('{ROLES_PATH}', pg_catalog.current_setting('search_path'), true), {};\
                 {OWN_NAMES}",
                set_local(&[EFFORT, SYNTAX, MEANING, TEXT]),
                list(RECENT.iter().map(where_known))
            )
        };
        ["", " READ WRITE"]
            .map(|access| ["READ COMMITTED", "REPEATABLE READ"].map(|level| script(level, access)))
    });
    &SCRIPTS[usize::from(asks_to_write)][usize::from(one_snapshot)]
}

/// DDL fires a user's event triggers, which need the path in `setting`. Ours names only what `pg_catalog` has.
fn for_ddl(setting: &str) -> String {
    format!(
        "{}SELECT pg_catalog.set_config('search_path', pg_catalog.rtrim(\
         pg_catalog.concat('pg_catalog, ', pg_catalog.current_setting('{setting}')), ', '), true);\n",
        set_local(&[STORAGE])
    )
}

/// The prelude of a script that changes the schema.
pub fn before_ddl() -> String {
    for_ddl(ROLES_PATH)
}

/// Starts a transaction of DDL in a DBA's own session.
pub fn begin_printed() -> String {
    format!(
        "BEGIN;\nSET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE;\n{BRIEF_WAIT}\n{}{}",
        set_local(&[&[("client_encoding", "UTF8")]]),
        for_ddl("search_path")
    )
}

/// What a statement about a user's table needs beyond the transaction's settings.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Needs<'a> {
    /// It may run a view's functions, a policy, a trigger or a `--where`, which find names as the role does.
    pub has_users_code: bool,
    /// `None` for "C".
    pub lc_monetary: Option<&'a str>,
    /// The schemas of the types and operators that it names.
    pub schemas: BTreeSet<&'a str>,
    /// Those among them whose operators it cannot qualify.
    pub on_path: BTreeSet<&'a str>,
}

impl Needs<'_> {
    pub fn users_code() -> Self {
        Self { has_users_code: true, ..Self::default() }
    }

    /// What to run before the statement. A column `grant` in its result has a right that the role lacks.
    pub fn prelude(&self) -> String {
        if *self == Self::default() {
            return NO_WAIT.to_owned();
        }
        let first = match self.has_users_code {
            true => format!(
                "nullif(current_setting('{ROLES_PATH}'), ''), (SELECT string_agg(DISTINCT extnamespace::regnamespace::text, ', ') \
                 FROM pg_extension WHERE extnamespace <> 'pg_catalog'::regnamespace)"
            ),
            false => "'pg_catalog'".to_owned(),
        };
        let path = [first].into_iter().chain(self.on_path.iter().map(|schema| literal(&ident(schema))));
        format!(
            "{NO_WAIT} SELECT set_config('search_path', concat_ws(', ', {}), true), set_config('lc_monetary', {}, true), \
             (SELECT 'GRANT USAGE ON SCHEMA ' || string_agg(quote_ident(nspname), ', ') || ' TO ' || quote_ident(current_user) \
             FROM pg_namespace WHERE nspname = ANY (ARRAY[{}]::name[]) AND NOT has_schema_privilege(oid, 'USAGE')) AS grant",
            list(path),
            literal(self.lc_monetary.unwrap_or("C")),
            list(self.schemas.iter().map(|schema| literal(schema)))
        )
    }
}
