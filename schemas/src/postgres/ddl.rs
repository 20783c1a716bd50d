//! What `init` creates in PostgreSQL.

use std::collections::BTreeSet;

use super::support::{CAPTURE_PREFIX, render_with};
use super::{buffer, ident, keyless, list, literal, qualified, render, settings};
use crate::binding::Binding;
use crate::names::Names;
use crate::source::Attribute;
use crate::types::Kind;

const MAX_IDENTIFIER: usize = 63;
const FLUSH_SUFFIX: &str = ".flush";

pub fn create_schema(names: &Names) -> String {
    format!("CREATE SCHEMA {};\n", ident(&names.postgres_schema()))
}

/// Needed when someone other than the pipeline's role has run the DDL.
pub fn grants(names: &Names, role: &str) -> String {
    let (schema, role) = (ident(&names.postgres_schema()), ident(role));
    format!(
        "GRANT USAGE ON SCHEMA {schema} TO {role};\n\
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role};\n\
         GRANT USAGE, SELECT, UPDATE ON ALL SEQUENCES IN SCHEMA {schema} TO {role};\n"
    )
}

pub fn drop_schema(names: &Names) -> String {
    format!("DROP SCHEMA IF EXISTS {} CASCADE;\n", ident(&names.postgres_schema()))
}

/// Takes the stream's triggers with it.
pub fn drop_capture(names: &Names, stream: &str) -> String {
    format!("DROP FUNCTION IF EXISTS {}() CASCADE;\n", capture_function(names, stream))
}

pub fn capture_function(names: &Names, stream: &str) -> String {
    qualified(&names.postgres_schema(), &shortened(format!("{CAPTURE_PREFIX}{stream}")))
}

/// `name` is ASCII.
fn shortened(mut name: String) -> String {
    if name.len() > MAX_IDENTIFIER {
        let digest = format!(".{:08x}", xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32);
        name.replace_range(MAX_IDENTIFIER - digest.len().., &digest);
    }
    name
}

/// Those of the trigger function. Each costs every write, so they are left out where the key's text depends on none.
pub fn capture_settings(binding: &Binding) -> Vec<(&str, &str)> {
    let is_fixed = |column: &Attribute| {
        !column.is_array
            && column
                .binary_kind()
                .is_some_and(|kind| kind.is_integer() || matches!(kind, Kind::Text | Kind::Uuid))
    };
    let mut needed = vec![settings::SURVIVE_ERRORS];
    if binding.filter.is_some() {
        needed.extend(settings::SYNTAX);
    }
    if binding.filter.is_some() || binding.keyless.is_some() || !binding.table_key_columns().all(is_fixed) {
        needed.extend(settings::TEXT);
        needed.push(("lc_monetary", binding.key_lc_monetary().unwrap_or("C")));
    }
    needed
}

/// The trigger that queues a table's keys, and its function.
///
/// It is a row trigger because only those are cloned to partitions and fired by logical replication.
pub struct Capture<'a> {
    pub names: &'a Names,
    pub binding: &'a Binding,
}

impl Capture<'_> {
    fn trigger(&self, suffix: &str) -> String {
        shortened(format!("tidemark.{}.{}{suffix}", self.names.pipeline(), self.binding.name()))
    }

    /// A write to one partition would fire no statement trigger of a partitioned table.
    fn has_buffer(&self) -> bool {
        let table = &self.binding.source.table;
        self.row_tests().is_empty()
            && table.members.get(&table.oid).is_some_and(|root| root.kind != Some('p'))
    }

    /// The part that reads more of a row than its key: for `where`, and for a digest. Empty without either.
    fn row_tests(&self) -> String {
        let binding = self.binding;
        if binding.filter.is_none() && binding.keyless.is_none() {
            return String::new();
        }
        let filtered = binding.filter.iter().flat_map(|filter| &filter.columns);
        let names: BTreeSet<_> = filtered.chain(binding.keyless.iter().flat_map(|it| &it.digested)).collect();
        let key = binding.keyless.as_ref().map(|_| {
            let parts =
                binding.table_key_columns().map(|it| format!("concat({})", keyless::key_value(binding, it)));
            format!(", ARRAY[{}]", list(parts))
        });
        let select = |row: &str, into: &str| {
            let columns = list(names.iter().map(|name| format!("{row}.{0} AS {0}", ident(name))));
            format!(
                "SELECT {}{}{into} FROM (SELECT {columns}) r",
                binding.passes(),
                key.as_deref().unwrap_or_default()
            )
        };
        let [old, new] = ["old", "new"].map(|row| {
            format!(" INTO {row}_passes{}", key.as_ref().map_or(String::new(), |_| format!(", {row}_key")))
        });
        let values = [
            ("of_old", &*select("OLD", &old)),
            ("of_new", &select("NEW", &new)),
            ("of_either", &literal(&select("($1)", ""))),
            ("into_old", &old),
            ("into_new", &new),
        ];
        render(include_str!("../../sql/row_tests.sql"), &values)
    }

    /// What `pg_proc.prosrc` holds when the function is up to date.
    pub fn body(&self) -> String {
        let key = |row: &str| match self.binding.keyless {
            Some(_) => "''".to_owned(),
            None => list(self.binding.table_key_columns().map(|c| format!("concat({row}.{})", c.sql_name()))),
        };
        let row_tests = self.row_tests();
        let buffer = match self.has_buffer() {
            true => buffer::steps(self.names, self.binding, &self.trigger(FLUSH_SUFFIX)),
            false => buffer::Steps::default(),
        };
        let values = [
            ("stream", &*literal(self.binding.name())),
            ("buffer_append", &buffer.append),
            ("buffer_renew", &buffer.renew),
            ("buffer_open", &buffer.open),
            ("buffer_flush", &buffer.flush),
            ("options", if row_tests.is_empty() { "" } else { "#variable_conflict use_column\n" }),
            ("row_tests", &row_tests),
            ("old_key", &key("OLD")),
            ("new_key", &key("NEW")),
            ("numbers", &list(self.binding.table_key.iter().map(i16::to_string))),
        ];
        render_with(include_str!("../../sql/capture.sql"), self.names, &values)
    }

    /// Whoever adds a partition needs the right to execute it, which a database's defaults may withhold.
    pub fn create_function(&self) -> String {
        let body = self.body();
        let mut quote = "$capture$".to_owned();
        while body.contains(&quote) {
            quote.insert(1, '_');
        }
        let settings: String = capture_settings(self.binding)
            .iter()
            .map(|(name, value)| format!("SET {name} = {}\n", literal(value)))
            .collect();
        format!(
            "CREATE OR REPLACE FUNCTION {}() RETURNS trigger\nLANGUAGE plpgsql SECURITY DEFINER\n\
             SET search_path = pg_catalog, pg_temp\n{settings}AS {quote}{body}{quote};\n\
             GRANT EXECUTE ON FUNCTION {0}() TO PUBLIC;\n",
            capture_function(self.names, self.binding.name())
        )
    }

    /// Waits for the table's writers, so that each transaction is captured wholly by one function.
    pub fn lock_table(&self) -> String {
        lock(&self.binding.source.table.sql_name(), "SHARE ROW EXCLUSIVE")
    }

    pub fn create_trigger(&self) -> String {
        self.trigger_on(&self.binding.source.table.sql_name(), "", "ROW", "")
    }

    /// The statement trigger that empties the key buffer, if the stream has one. Without it, no key is buffered.
    pub fn create_flush_trigger(&self) -> Option<String> {
        let table = self.binding.source.table.sql_name();
        self.has_buffer().then(|| self.trigger_on(&table, FLUSH_SUFFIX, "STATEMENT", ""))
    }

    /// For one of [`Binding::joined`], by its quoted name.
    pub fn create_join_trigger(&self, table: &str) -> String {
        self.trigger_on(table, ".joined", "ROW", "'joined'")
    }

    fn trigger_on(&self, table: &str, suffix: &str, level: &str, argument: &str) -> String {
        let trigger = ident(&self.trigger(suffix));
        format!(
            "CREATE OR REPLACE TRIGGER {trigger} AFTER INSERT OR UPDATE OR DELETE ON {table}\n\
             FOR EACH {level} EXECUTE FUNCTION {}({argument});\nALTER TABLE {table} ENABLE ALWAYS TRIGGER {trigger};\n",
            capture_function(self.names, self.binding.name())
        )
    }
}

/// Waits for the table itself, and for nothing after it, not even its partitions. `table` is quoted.
fn lock(table: &str, mode: &str) -> String {
    format!(
        "LOCK TABLE ONLY {table} IN {mode} MODE;\n{}\nLOCK TABLE {table} IN {mode} MODE;\n",
        settings::NO_WAIT
    )
}

/// `table` is quoted.
pub fn drop_triggers(triggers: &[&str], table: &str) -> String {
    let drops =
        triggers.iter().map(|trigger| format!("DROP TRIGGER IF EXISTS {} ON {table};\n", ident(trigger)));
    lock(table, "ACCESS EXCLUSIVE") + &drops.collect::<String>()
}
