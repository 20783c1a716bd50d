//! The rows that only ClickHouse has.

use bytes::BytesMut;
use tidemark_schemas::clickhouse::archive::Carrying;
use tidemark_schemas::clickhouse::{fits, rows_table};
use tidemark_schemas::codec::CodecError;

use super::books::CARRIED;
use super::{ClickHouse, LedgerEntry, Table};
use crate::{Error, ErrorKind, Result, failpoint};

const INSERT_BYTES: usize = 8 << 20;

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
            // A rebuild that was given up has none, and may have types that ClickHouse cannot convert at all.
            let has_rows = self.count(&carrying.count()).await? > 0;
            for (column, sql) in carrying.misfits().filter(|_| has_rows).collect::<Vec<_>>() {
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
            let copying = async {
                if place > 0 {
                    self.mutate(&carrying.insert(&carrying.tombstones())).await?;
                }
                match to.layout.words {
                    _ if !has_rows => Ok(()),
                    Some(_) => self.insert_with_words(table, &carrying.rows()).await,
                    None => self.mutate(&carrying.insert(&carrying.rows())).await,
                }
            };
            copying.await.map_err(|error| error.during("its archived rows cannot be carried over"))?;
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

    /// ClickHouse cannot work out words, so the rows of `select` pass through here.
    async fn insert_with_words(&self, table: &Table, select: &str) -> Result<()> {
        let (layout, mut chunks) = (table.layout(), self.slow_chunks(select).await?);
        let (mut unread, mut body, mut has_more) = (BytesMut::new(), Vec::new(), true);
        while has_more {
            has_more = chunks.next().await?.inspect(|chunk| unread.extend_from_slice(chunk)).is_some();
            while !unread.is_empty() {
                let (start, length) = match layout.read(&unread) {
                    Err(CodecError::Truncated) if has_more => break,
                    row => (body.len(), row?.bytes.len()),
                };
                body.extend_from_slice(&unread.split_to(length));
                layout.put_words(&mut body, start)?;
            }
            if body.len() >= INSERT_BYTES || !has_more {
                self.insert(
                    &table.queries.insert(),
                    [layout.header().into(), std::mem::take(&mut body).into()],
                )
                .await?;
            }
        }
        Ok(())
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
