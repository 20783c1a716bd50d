//! Numbered upgrades of what is stored. A new installation goes through them all, so it is the same as an old one.
//!
//! PostgreSQL's each commit together with their number. ClickHouse has no transactions, so each of its statements can
//! be repeated, and a table's number is written last. The trigger function has no number: `init` replaces one whose
//! text is not today's, in a transaction for each table. Kafka's records are never rewritten, and each names its format.

use tidemark_connect::clickhouse::{ClickHouse, Table};
use tidemark_connect::{Error, ErrorKind, Result, failpoint};
use tidemark_schemas::CLICKHOUSE_FORMAT;
use tidemark_schemas::postgres::render;

use crate::pipeline::PipelineState;
use crate::store::{Store, Transaction};

/// The one at place N makes format N + 1. A released one is never edited.
const POSTGRES: [&str; 2] =
    [include_str!("../sql/migrations/1.sql"), include_str!("../sql/migrations/2.sql")];
pub const POSTGRES_FORMAT: i32 = POSTGRES.len() as i32;

fn too_new(format: i32) -> Error {
    Error::refused(
        format!(
            "the pipeline's tables have format {format}, and this release reads format {POSTGRES_FORMAT}"
        ),
        "run the release that set them up, or a later one",
    )
}

pub(crate) fn check_format(state: &PipelineState) -> Result<()> {
    match state.format {
        POSTGRES_FORMAT => Ok(()),
        older @ ..POSTGRES_FORMAT => Err(Error::new(
            ErrorKind::Outdated,
            format!(
                "the pipeline's tables have format {older}, and this release needs format {POSTGRES_FORMAT}"
            ),
            "run `tidemark init`",
        )),
        newer => Err(too_new(newer)),
    }
}

impl Store {
    /// 0 if there are no tables. It is read from the column's default, which a dump of the schema alone has too.
    async fn format(&self) -> Result<i32> {
        let sql = "SELECT coalesce(pg_get_expr(adbin, adrelid)::int, 1) FROM pg_attribute \
             LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) \
             WHERE attrelid = to_regclass($1) AND attname = 'format'";
        Ok(self.optional(sql, &[&format!("{}.pipeline", self.schema)]).await?.map_or(0, |row| row.get(0)))
    }

    /// The SQL that brings the tables to today's format, for one transaction.
    pub(crate) async fn pending_migrations(&self) -> Result<String> {
        let (format, schema) = (self.format().await?, &self.schema);
        let pending = POSTGRES.get(format as usize..).ok_or_else(|| too_new(format))?;
        let mut sql: Vec<_> = pending.iter().map(|sql| render(sql, &[("schema", schema)])).collect();
        if !sql.is_empty() {
            sql.push(format!(
                "ALTER TABLE {schema}.pipeline ALTER format SET DEFAULT {POSTGRES_FORMAT};\n\
                 UPDATE {schema}.pipeline SET format = DEFAULT;\n"
            ));
        }
        Ok(sql.join("\n"))
    }

    /// For a producer that was upgraded before `init` was run. Without the rights, the error says to run it.
    pub async fn migrate_if_outdated(&self) -> Result<()> {
        let Some(Err(outdated)) = self.installed().await?.as_ref().map(check_format) else { return Ok(()) };
        let migrate = async {
            let transaction = self.begin().await?;
            transaction.migrate().await?;
            transaction.commit().await
        };
        migrate.await.map_err(|error| if error.kind == ErrorKind::Refused { outdated } else { error })
    }
}

impl Transaction<'_> {
    pub(crate) async fn migrate(&self) -> Result<()> {
        if (1..POSTGRES_FORMAT).contains(&self.format().await?) {
            // Whoever else is migrating goes first, and running stages wait outside instead of deadlocking.
            self.script(&format!("LOCK {0}.pipeline, {0}.streams, {0}.loads", self.schema)).await?;
        }
        let sql = self.pending_migrations().await?;
        if !sql.is_empty() {
            self.script(&sql).await?;
            failpoint("in_migration");
        }
        Ok(())
    }
}

/// Makes or upgrades the bookkeeping, and upgrades each stream's newest table.
pub(crate) async fn migrate_clickhouse(maker: &ClickHouse, tables: &[Table]) -> Result<()> {
    maker.ensure_bookkeeping().await?;
    for (place, table) in tables.iter().enumerate() {
        // The view is the newest generation's, and one that has lost a column is put right first.
        let is_replaced = tables[place + 1..].iter().any(|later| later.stream() == table.stream());
        if is_replaced || table.check_intact().is_err() {
            continue;
        }
        // Format 1 lacks views, and its constraint refuses the tombstones of a table with a NOT NULL date.
        if table.format < CLICKHOUSE_FORMAT {
            maker.remake(table).await?;
        }
    }
    Ok(())
}
