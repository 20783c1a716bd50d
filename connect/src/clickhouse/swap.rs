//! Gives a stream's views to its new generation. Every step can be repeated, and the last one is the swap.

use tidemark_schemas::clickhouse::heartbeats::vouch_for;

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

    /// Takes out of a table's views the new columns that it was still filling when a rebuild began. They would fail every
    /// `SELECT *` until the swap.
    pub(super) async fn hide_unfilled(&self, table: &Table) -> Result<()> {
        let mut schema = (**table.schema()).clone();
        for column in &table.schema().values {
            let Some(after) = column.filled_after else { continue };
            let unfilled = table.queries.live_keys(&table.queries.unarchived(&format!("_seq <= {after}")));
            if self.count(&format!("SELECT count() FROM ({unfilled} LIMIT 1)")).await? > 0 {
                schema.values.retain(|kept| kept.field != column.field);
                schema.serving.expiry.take_if(|field| *field == column.field);
            }
        }
        if schema != **table.schema() {
            self.show(&schema, table.layout().dialect(), true).await?;
        }
        Ok(())
    }

    /// Call it on a [`Self::maker`].
    pub async fn swap(&self, table: &Table) -> Result<()> {
        Box::pin(self.carry_archive(table.stream())).await?;
        failpoint("before_swap");
        if table.history.is_some() {
            // A pin from the time of the load would find only a part of the rows.
            self.raise_floor(table, self.ledger().await?.through(table, SERVED).unwrap_or(0)).await?;
        }
        self.show(table.schema(), table.layout().dialect(), true).await?;
        failpoint("after_swap");
        Ok(())
    }
}
