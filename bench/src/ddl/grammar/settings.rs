//! Settings of the database, the roles and the sessions, and grants.

use super::model::Table;
use super::{Dealer, Move, writes};
use crate::ddl::step::{Actor, Step};

pub const MOVES: &[(usize, Move)] = &[(4, set_in_session), (2, set_for_new_sessions), (1, revoke)];

/// A locale that the server lacks is refused in both databases.
const LOCALES: &[&str] = &["'ja_JP.UTF-8'", "'de_DE.UTF-8'"];
const SETTINGS: &[(&str, &[&str])] = &[
    ("DateStyle", &["'SQL, DMY'", "'German'", "'Postgres, MDY'"]),
    ("TimeZone", &["'Asia/Kathmandu'", "'America/Los_Angeles'", "'Pacific/Kiritimati'"]),
    ("IntervalStyle", &["sql_standard", "iso_8601", "postgres_verbose"]),
    ("lc_monetary", LOCALES),
    ("lc_numeric", LOCALES),
    ("search_path", &["''", "\"Other Schema\"", "public, private, pg_catalog"]),
    ("bytea_output", &["escape"]),
    ("extra_float_digits", &["-3", "0"]),
    ("standard_conforming_strings", &["off"]),
    ("backslash_quote", &["off"]),
    ("array_nulls", &["off"]),
    ("transform_null_equals", &["on"]),
    ("quote_all_identifiers", &["on"]),
    ("default_transaction_isolation", &["serializable", "'repeatable read'"]),
    ("default_transaction_deferrable", &["on"]),
    ("synchronous_commit", &["off"]),
    ("row_security", &["off"]),
    ("enable_indexscan", &["off"]),
    ("plan_cache_mode", &["force_generic_plan"]),
];

fn setting(dealer: &mut Dealer) -> String {
    let (name, values) = dealer.pick(SETTINGS);
    format!("SET {name} = {}", dealer.pick(values))
}

pub fn set_lastingly(dealer: &mut Dealer) {
    let role = dealer.pick(&["{init}", "{produce}", "{reconcile}", "{upkeep}", "{owner}", "{writer}"]);
    let sql = match dealer.random.u32(..12) {
        0 => "ALTER DEFAULT PRIVILEGES FOR ROLE {init} REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC".to_owned(),
        1..5 => format!("ALTER ROLE {role} IN DATABASE {{database}} {}", setting(dealer)),
        _ => format!("ALTER DATABASE {{database}} {}", setting(dealer)),
    };
    dealer.say(Actor::Dba, sql);
    if dealer.random.bool() {
        dealer.steps.push(Step::Reconnect);
    }
}

fn set_for_new_sessions(dealer: &mut Dealer, _: &mut Table) -> Option<()> {
    set_lastingly(dealer);
    Some(())
}

fn set_in_session(dealer: &mut Dealer, _: &mut Table) -> Option<()> {
    let (actor, sql) = (dealer.pick(&[Actor::Writer, Actor::Writer, Actor::Owner]), setting(dealer));
    dealer.say(actor, sql);
    Some(())
}

/// A right that is not given back here is the operator's to restore.
fn revoke(dealer: &mut Dealer, table: &mut Table) -> Option<()> {
    let (name, role) = (table.sql(), dealer.pick(&["{produce}", "{produce}", "{reconcile}", "{upkeep}"]));
    dealer.disrupt(format!("REVOKE SELECT ON {name} FROM {role}"));
    let write = writes::any_write(dealer, table);
    dealer.say(Actor::Writer, write);
    if dealer.random.bool() {
        dealer.migrate(format!("GRANT SELECT ON {name} TO {role}"));
    }
    Some(())
}
