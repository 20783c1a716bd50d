//! Gives a stream's views to its new generation. Every step can be repeated, and the last one is the swap.

use tidemark_schemas::clickhouse::heartbeats::vouch_for;
use tidemark_schemas::clickhouse::{ddl, history};

use super::{ClickHouse, SERVED, Table};
use crate::{Result, failpoint};

impl ClickHouse {
    /// Whether the table would be whole if it served. PostgreSQL's word, in the heartbeats, is against it until it is
    /// loaded and verified.
    pub async fn is_ready_to_serve(&self, table: &Table) -> Result<bool> {
        if self
            .count(&format!("SELECT toUInt64({})", vouch_for(&self.names, table.stream(), &table.uuid)))
            .await?
            == 0
        {
            return Ok(false);
        }
        let books = self.books().await?;
        Ok(books.open_holes(table) == 0 && books.parked_waiting(table) == 0)
    }

    /// Call it on a [`Self::maker`].
    pub async fn swap(&self, table: &Table) -> Result<()> {
        let schema = table.schema();
        failpoint("before_swap");
        if table.history.is_some() {
            // A pin from the time of the load would find only a part of the rows.
            self.raise_floor(table, self.ledger().await?.through(table, SERVED).unwrap_or(0)).await?;
            self.check_names_are_free(&[&history::pinned_view(table.stream())]).await?;
            self.mutate(&self.history(schema).create_view()).await?;
            failpoint("in_swap");
        }
        self.mutate(&ddl::create_view(&self.names, schema)).await?;
        failpoint("after_swap");
        Ok(())
    }
}
