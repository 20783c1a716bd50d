//! Archived rows. PostgreSQL no longer has them, so they are held against the copy as it was when it was last equal.

use std::collections::BTreeMap;

use anyhow::Result;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::sheet::{Sheet, scalar};
use crate::ddl::file::Entry;
use crate::ddl::operator::Operator;

const ATTACHED: &str = "SELECT substring(pg_get_expr(relpartbound, oid) FROM '[0-9]+')
    FROM pg_inherits JOIN pg_class ON oid = inhrelid WHERE inhparent = $1";

fn counts(rows: &[Vec<String>]) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    rows.iter().for_each(|row| *counts.entry(row[0].clone()).or_default() += 1);
    counts
}

/// The dealer has the copy checked before each partition goes.
pub async fn note_archives(operator: &mut Operator<'_>, is_equal: bool) -> Result<()> {
    for entry in operator.entries.iter_mut().filter(|entry| entry.stream.archive) {
        let query = format!(
            "SELECT * FROM {}.{}__exact FORMAT RowBinaryWithNamesAndTypes",
            operator.pipeline.name, entry.stream.name
        );
        entry.counts = match is_equal {
            true => Some(counts(
                &super::copy::decode(&operator.pipeline.clickhouse_bytes(query.into()).await?)?.rows,
            )),
            false => None,
        };
    }
    Ok(())
}

/// Takes the archived rows out of `copy`, and says how they differ from what they should be.
pub async fn set_aside(postgres: &Client, entry: &Entry, copy: &mut Sheet) -> Result<Option<String>> {
    let Some((table, _)) = entry.relations(postgres).await?.filter(|_| entry.stream.archive) else {
        return Ok(None);
    };
    let attached = postgres.query_typed(ATTACHED, &[(&table.oid, Type::OID)]).await?;
    let attached: Vec<_> =
        attached.iter().map(|row| scalar(Some(row.get::<_, &str>(0).as_bytes()))).collect();
    let found = counts(&copy.rows.extract_if(.., |row| !attached.contains(&row[0])).collect::<Vec<_>>());
    let Some(mut expected) = entry.counts.clone() else { return Ok(None) };
    expected.retain(|value, _| !attached.contains(value));
    Ok((found != expected)
        .then(|| format!("its archive has the rows {found:?} by partition, and should have {expected:?}")))
}
