//! Has PostgreSQL read a `where` as the predicate of an index, which it takes only if that is immutable and reads the row alone.

use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_schemas::filter::Filter;
use tidemark_schemas::postgres::settings::{Needs, QUOTE_ALL};
use tidemark_schemas::source::Relation;

use crate::store::Store;

const SHAPE: &str = "SELECT string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)) \
    || CASE attcollation WHEN 0 THEN '' ELSE ' COLLATE ' || attcollation::regcollation END, ', ') \
    FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped";

/// The condition, its columns, and what it runs that is neither PostgreSQL's nor an extension's.
const READ: &str = "SELECT coalesce(pg_get_expr(indpred, indrelid), 'true'), \
    ARRAY(SELECT DISTINCT attname::text FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid) \
        WHERE (classid, objid, refclassid) = ('pg_class'::regclass, indexrelid, 'pg_class'::regclass) ORDER BY 1), \
    (SELECT min(pg_describe_object(refclassid, refobjid, 0)) FROM pg_depend used \
        WHERE (classid, objid) = ('pg_class'::regclass, indexrelid) AND (refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass) \
            OR refclassid = 'pg_type'::regclass AND (SELECT typtype = 'd' FROM pg_type WHERE oid = refobjid)) \
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (used.refclassid, used.refobjid, 'e'))) \
    FROM pg_index WHERE indrelid = 'pg_temp.tidemark_where'::regclass";

/// These are read as times at once, and would then stand still.
const MOMENTS: [&str; 4] = ["'now'", "'today'", "'yesterday'", "'tomorrow'"];

const MEND: &str =
    "write it with the row's own columns and constants: `now()` or a subquery would change with no write";

/// It uses a temporary table, in a transaction that is rolled back.
pub async fn resolve(store: &Store, table: &Relation, text: &str) -> Result<Filter> {
    let transaction = store.begin().await?;
    let (shape, as_role): (String, _) = (
        transaction.one(SHAPE, &[&table.oid]).await?.get(0),
        transaction.under(&Needs::users_code().prelude()),
    );
    as_role.query(&format!("CREATE TEMPORARY TABLE tidemark_where ({shape})"), &[]).await.map_err(
        |mut error| {
            error.problem.mend =
                "`where` is tested on a temporary table: GRANT TEMPORARY ON DATABASE to the role of `init`"
                    .to_owned();
            error
        },
    )?;
    // Not as a script, so that it can only be one statement.
    let index = format!("CREATE INDEX ON pg_temp.tidemark_where ((1)) WHERE (\n{text}\n)");
    match as_role.query(&index, &[]).await {
        Err(error) if error.code.as_deref() == Some("42P17") => {
            return Err(Error::refused("`where` is not immutable", MEND));
        }
        Err(error) if !matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Busy) => {
            let mend = format!("{MEND}; the columns are: {}", table.column_list());
            return Err(Error::refused(format!("`where` is refused: {}", error.problem.cause), mend));
        }
        outcome => outcome?,
    };
    transaction.bare(QUOTE_ALL).await?;
    let row = transaction.one(READ, &[]).await?;
    let filter = Filter { sql: row.get(0), columns: row.get(1) };
    let has = |sql: &str, moment| sql.to_lowercase().contains(moment);
    if let Some(moment) = MOMENTS.into_iter().find(|moment| has(text, *moment) && !has(&filter.sql, *moment))
    {
        return Err(Error::refused(format!("`where` has the time {moment}, which is not a constant"), MEND));
    }
    match row.get::<_, Option<&str>>(2) {
        // The trigger would run it with its owner's rights, and nothing would see it being replaced.
        Some(object) => Err(Error::refused(
            format!("`where` uses {object}, which can be redefined"),
            "write out what it does",
        )),
        None => Ok(filter),
    }
}
