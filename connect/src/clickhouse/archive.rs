//! The rows that only ClickHouse has.

use tidemark_schemas::clickhouse::archive::Carrying;
use tidemark_schemas::clickhouse::{fits, rows_table};

use super::books::CARRIED;
use super::{ClickHouse, LedgerEntry, Table};
use crate::{Error, ErrorKind, Result, failpoint};

impl ClickHouse {
    /// Copies the archived rows of a stream's earlier generations into its later ones. It must come before a swap, and before
    /// an earlier table is dropped or emptied. Once it is done it does nothing, so an erased row never comes back.
    pub async fn carry_archive(&self, stream: &str) -> Result<()> {
        let tables = self.tables_of(stream).await?;
        // The one that serves may be about to outlive its predecessors, while a later one is still loading.
        let is_wanted = |(place, table): &(usize, &Table)| {
            *place > 0 && (place + 1 == tables.len() || table.viewed == Some(table.schema().generation))
        };
        for (place, table) in tables.iter().enumerate().filter(is_wanted) {
            let has_archive = tables[..=place].iter().any(|table| table.schema().has_archive());
            if has_archive
                && !table.is_replaced()
                && self.ledger_of(stream).await?.through(table, CARRIED).is_none()
            {
                let viewed = tables[..place].iter().position(|it| it.viewed == Some(it.schema().generation));
                self.carry(&tables[viewed.unwrap_or(0)..place], table).await?;
            }
        }
        Ok(())
    }

    async fn carry(&self, earlier: &[Table], table: &Table) -> Result<()> {
        let (to, dialect) = (&**table.schema(), table.layout().dialect());
        for (place, from) in earlier.iter().enumerate().rev() {
            let carrying = Carrying { names: &self.names, from: from.schema(), to, dialect };
            self.sync(&rows_table(from.schema())).await?;
            for (column, sql) in carrying.misfits().collect::<Vec<_>>() {
                match self.count(&sql).await {
                    Ok(0) => {}
                    Err(error) if error.kind != ErrorKind::BadData => return Err(error),
                    _ => {
                        return Err(Error::refused(
                            format!(
                                "its archived rows cannot be carried over, since a value of column {} does not fit the new type",
                                column.name
                            ),
                            format!(
                                "give the column a wider type, or correct those values in {}",
                                from.queries.table()
                            ),
                        ));
                    }
                }
            }
            for statement in (place > 0).then(|| carrying.tombstones()).into_iter().chain([carrying.rows()]) {
                self.mutate(&statement)
                    .await
                    .map_err(|error| error.during("its archived rows cannot be carried over"))?;
            }
        }
        failpoint("in_carrying");
        let measures: Vec<_> = to.measures().collect();
        if !measures.is_empty() {
            self.mutate(&fits::measure(
                &self.names,
                &table.uuid,
                &measures,
                &[table.queries.table().to_owned()],
            ))
            .await?;
        }
        self.write_ledger(&[LedgerEntry::new(table, CARRIED, 1)]).await
    }

    /// How many rows would be lost for good with the stream's `tables`, which are all of its generations.
    pub async fn archived_rows(&self, tables: &[&Table]) -> Result<u64> {
        let ranges = || tables.iter().flat_map(|table| &table.schema().serving.archive);
        let mut most = 0;
        for table in tables.iter().filter(|_| ranges().next().is_some()) {
            most = most.max(self.count(&table.queries.count_archived(ranges())).await?);
        }
        Ok(most)
    }
}
