//! What `discover` finds out about a database's tables. It changes nothing.

use tidemark_connect::postgres::RowReader;
use tidemark_connect::{ErrorKind, Result};
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::patterns::{Candidate, TablesSpec};
use tidemark_schemas::spec::StreamSpec;

use crate::matching::candidates;
use crate::secrets::secrets;
use crate::setup::Wanted;
use crate::store::Store;

const OTHER_KINDS: &str = "SELECT nspname::text, relname::text, \
    CASE relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized view' ELSE 'foreign table' END \
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('v', 'm', 'f') AND NOT relispartition \
    AND c.oid >= 16384 AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e')) \
    ORDER BY 1, 2";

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

impl Store {
    pub async fn discover(&self, patterns: &TablesSpec) -> Result<Discovery> {
        let mut matched = candidates(self, true).await?;
        matched.retain(|table| patterns.matches(table));
        let oids: Vec<u32> = matched.iter().map(|table| table.oid).collect();
        let mut tables = Vec::new();
        for (table, row) in
            matched.into_iter().zip(self.query(include_str!("../sql/discover.sql"), &[&oids]).await?)
        {
            let mut spec = patterns.stream(&table, None);
            let mut binding = self.try_binding(&spec).await?;
            let secrets: Vec<String> = binding.iter().flat_map(secrets).cloned().collect();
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
