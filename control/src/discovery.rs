//! What `discover` finds out about a database's tables. It changes nothing.

use tidemark_connect::postgres::RowReader;
use tidemark_connect::{ErrorKind, Result};
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::patterns::{Candidate, TablesSpec};
use tidemark_schemas::spec::StreamSpec;
use tidemark_schemas::stream::Column;
use tidemark_schemas::types::Kind;

use crate::matching::candidates;
use crate::setup::Wanted;
use crate::store::Store;

const OTHER_KINDS: &str = "SELECT nspname::text, relname::text, \
    CASE relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized view' ELSE 'foreign table' END \
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('v', 'm', 'f') AND NOT relispartition \
    AND c.oid >= 16384 AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e')) \
    ORDER BY 1, 2";

/// Words of a column's name, in lower case, that it would be a surprise to find in a copy.
const SECRET_WORDS: [&str; 17] = [
    "password",
    "passwd",
    "pwd",
    "passphrase",
    "secret",
    "secrets",
    "token",
    "credential",
    "credentials",
    "salt",
    "encrypted",
    "otp",
    "totp",
    "ssn",
    "cvv",
    "apikey",
    "iban",
];
const SECRET_PAIRS: [[&str; 2]; 9] = [
    ["api", "key"],
    ["private", "key"],
    ["access", "key"],
    ["session", "key"],
    ["session", "data"],
    ["signing", "key"],
    ["card", "number"],
    ["backup", "codes"],
    ["recovery", "codes"],
];
/// A name that ends so is about a secret, and is none.
const HARMLESS_ENDS: [&str; 5] = ["id", "type", "name", "at", "url"];

pub struct Found {
    pub table: Candidate,
    pub bytes: u64,
    pub rows: u64,
    pub is_owned: bool,
    /// How it would be copied, or why it cannot be.
    pub binding: Result<Binding, Problem>,
    /// The columns that look like secrets.
    pub secrets: Vec<String>,
}

pub struct Discovery {
    pub database: String,
    pub tables: Vec<Found>,
    /// What the patterns would match if it were a table, each with its kind.
    pub others: Vec<(Candidate, String)>,
}

fn looks_secret(name: &str) -> bool {
    let mut spaced = String::new();
    for (before, c) in std::iter::once(' ').chain(name.chars()).zip(name.chars()) {
        spaced.extend(
            (before.is_lowercase() && c.is_uppercase()).then_some(' ').into_iter().chain(c.to_lowercase()),
        );
    }
    let words: Vec<_> = spaced.split(|c: char| !c.is_alphanumeric()).collect();
    (words.iter().any(|word| SECRET_WORDS.contains(word))
        || words.windows(2).any(|two| SECRET_PAIRS.iter().any(|pair| pair == two)))
        && !words.last().is_some_and(|last| HARMLESS_ENDS.contains(last))
}

impl Store {
    pub async fn discover(&self, patterns: &TablesSpec) -> Result<Discovery> {
        let mut matched = candidates(self, true).await?;
        matched.retain(|table| patterns.matches(table));
        let oids: Vec<u32> = matched.iter().map(|table| table.oid).collect();
        let mut tables = Vec::new();
        for (table, row) in
            matched.into_iter().zip(self.query(include_str!("../sql/discover.sql"), &[&oids]).await?)
        {
            let (mut spec, mut secrets) = (patterns.stream(&table, None), Vec::new());
            let mut binding = self.try_binding(&spec).await?;
            if let Ok(all) = &binding {
                let may_hold_one = |it: &&Column| {
                    it.attribute > 0
                        && !it.is_shape
                        && matches!(it.kind(), Kind::Text | Kind::Bytes | Kind::Uuid)
                };
                secrets = all
                    .schema
                    .columns()
                    .filter(may_hold_one)
                    .map(|it| it.name.clone())
                    .filter(|it| looks_secret(it))
                    .collect();
            }
            if !secrets.is_empty() {
                spec.exclude.clone_from(&secrets);
                binding = self.try_binding(&spec).await?.map_err(|_| {
                    Problem::new(
                        format!("its key has a column that looks like a secret, among {secrets:?}"),
                        "if it is none, copy the table",
                    )
                });
            }
            let binding = match binding {
                Ok(_) if !row.get::<_, bool>(2) => Err(Problem::new(
                    "this role may not read it",
                    "GRANT SELECT on it, and USAGE on its schema",
                )),
                Ok(_) if row.get(4) => Err(Problem::new(
                    "row-level security hides rows from this role",
                    "connect as a role with BYPASSRLS",
                )),
                Ok(binding) => self.try_reading(binding).await?,
                refused => refused,
            };
            let [bytes, rows] = [0, 1].map(|column| row.get::<_, i64>(column).max(0) as u64);
            tables.push(Found { table, bytes, rows, is_owned: row.get(3), binding, secrets });
        }
        let other = |row: tokio_postgres::Row| {
            (Candidate { schema: row.get(0), name: row.get(1), ..Candidate::default() }, row.get(2))
        };
        let others = self
            .query(OTHER_KINDS, &[])
            .await?
            .into_iter()
            .map(other)
            .filter(|(it, _)| patterns.matches(it))
            .collect();
        Ok(Discovery {
            database: self.one("SELECT current_database()::text", &[]).await?.get(0),
            tables,
            others,
        })
    }

    async fn try_binding(&self, spec: &StreamSpec) -> Result<Result<Binding, Problem>> {
        match async { Wanted::find(self, spec, true).await?.bind(self, None, 0, 0).await }.await {
            Err(error) if error.is_servers() => Err(error),
            outcome => Ok(outcome.map(|evolution| evolution.binding).map_err(|error| error.problem)),
        }
    }

    /// A table that is locked just now is taken to be readable.
    async fn try_reading(&self, binding: Binding) -> Result<Result<Binding, Problem>> {
        match RowReader::new(binding.clone(), 0).probe(&*self.begin().await?).await {
            Err(error) if error.is_servers() => Err(error),
            Err(error) if error.kind != ErrorKind::Busy => Ok(Err(error.problem)),
            _ => Ok(Ok(binding)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::looks_secret;

    #[test]
    fn secrets_are_known_by_whole_words() {
        for name in ["encrypted_password", "passwordHash", "API_KEY", "refreshToken", "otp_backup_codes"] {
            assert!(looks_secret(name), "{name}");
        }
        for name in ["token_id", "tokenizer", "footprint", "password_changed_at", "key", "asphalt"] {
            assert!(!looks_secret(name), "{name}");
        }
    }
}
