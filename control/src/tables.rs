//! The streams' ClickHouse tables, as the state says they should be.

use tidemark_connect::Result;
use tidemark_connect::clickhouse::{ClickHouse, Table};
use tidemark_rules::verdict::Reason;
use tidemark_schemas::stream::StreamSchema;

use crate::migrations::migrate_clickhouse;
use crate::survey::Survey;

/// Those of `tables` that the surveyed streams are stored in today.
pub fn current(tables: Vec<Table>, survey: &Survey) -> Vec<Table> {
    let is_current = |table: &Table| {
        let mut schemas = survey.streams.iter().map(|stream| &stream.binding().schema);
        schemas.any(|schema| {
            (schema.stream.as_str(), schema.generation) == (table.stream(), table.schema().generation)
        })
    };
    tables.into_iter().filter(is_current).collect()
}

/// What comes before [`ClickHouse::ensure_tables`]: migrates the formats, and marks as not fed the tables that are not
/// those of `schemas`. `maker` is a [`ClickHouse::maker`], and `listed` what it has just listed.
pub async fn prepare(maker: &ClickHouse, listed: &[Table], schemas: &[&StreamSchema]) -> Result<()> {
    migrate_clickhouse(maker, listed).await?;
    let schema_of = |table: &Table| schemas.iter().find(|schema| schema.stream == table.stream());
    let is_earlier =
        |table: &&Table| schema_of(table).is_some_and(|it| it.generation > table.schema().generation);
    maker.mark_unfed(listed.iter().filter(|table| schema_of(table).is_none()), Reason::NotFed).await?;
    maker.mark_unfed(listed.iter().filter(is_earlier), Reason::Rebuild).await
}
