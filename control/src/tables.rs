//! The streams' ClickHouse tables, as the state says they should be.

use tidemark_connect::Result;
use tidemark_connect::clickhouse::{ClickHouse, Table};
use tidemark_schemas::stream::StreamSchema;

use crate::migrations::migrate_clickhouse;
use crate::survey::Survey;

/// The tables that the surveyed streams are stored in today.
pub async fn current(clickhouse: &ClickHouse, survey: &Survey) -> Result<Vec<Table>> {
    let is_current = |table: &Table| {
        let mut schemas = survey.streams.iter().map(|stream| &stream.binding().schema);
        schemas.any(|schema| {
            (schema.stream.as_str(), schema.generation) == (table.stream(), table.schema().generation)
        })
    };
    Ok(clickhouse.tables().await?.into_iter().filter(is_current).collect())
}

/// Makes or migrates the table of each schema, and marks the others as not fed. `maker` is a [`ClickHouse::maker`], and
/// `listed` what it has just listed.
pub async fn ensure(maker: &ClickHouse, listed: &[Table], schemas: &[&StreamSchema]) -> Result<Vec<Table>> {
    migrate_clickhouse(maker, listed).await?;
    let tables = maker.ensure_tables(schemas).await?;
    maker.mark_not_fed(listed.iter().filter(|old| tables.iter().all(|table| table.uuid != old.uuid))).await?;
    Ok(tables)
}
