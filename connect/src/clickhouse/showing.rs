//! Makes a stream's views, and keeps them and the table's indexes fit for its values.
//!
//! The stored fit only rises, and whoever makes the views reads it again afterwards. So of two sinks that do so at once,
//! the last one ends with views that fit the values of both.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::views::{View, Views};
use tidemark_schemas::clickhouse::{fits, history, layout, qualified, rows_table};
use tidemark_schemas::fit::{Fit, Measure};
use tidemark_schemas::stream::{Column, StreamSchema};

use super::tables::Listed;
use super::{ClickHouse, HistoryTables, Table};
use crate::{Error, ErrorKind, Result, Server, failpoint};

#[derive(Deserialize, Serialize)]
struct Measured {
    table_uuid: String,
    measure: String,
    value: u8,
}

/// By table and measure.
pub(super) struct Fits(HashMap<(String, String), u8>);

impl Fits {
    fn get(&self, table_uuid: &str, measure: String) -> Option<u8> {
        self.0.get(&(table_uuid.to_owned(), measure)).copied()
    }

    /// `None` while a column has yet to be measured.
    fn of(&self, table_uuid: &str, schema: &StreamSchema) -> Option<Fit> {
        schema.measures().map(|(column, measure)| self.get(table_uuid, measure.name(column))).collect()
    }

    /// Whether one of the table's views is missing, or was made for another schema or for other values.
    pub fn finds_outdated(&self, table: &Table) -> bool {
        !table.awaits_swap() && (table.shown.is_none() || table.shown != self.of(&table.uuid, table.schema()))
    }
}

/// The fit that all of a stream's views were made for, if they are complete and those of `schema`.
pub(super) fn shown_fit(all: &[Listed], schema: &StreamSchema) -> Option<Fit> {
    let mut fits = View::all(schema.serving.pin_retention.is_some()).map(|view| {
        let name = view.name(&schema.stream);
        let listed = all.iter().find(|listed| listed.name == name && listed.label == view.label(schema))?;
        let lacks_comments =
            view == View::MAIN && !listed.has_comments && !schema.serving.comments.is_empty();
        (!lacks_comments).then(|| listed.fit.iter().copied().collect::<Fit>())
    });
    let first = fits.next()?;
    fits.all(|fit| fit == first).then_some(first)?
}

/// A migration replaces the views before the table's comment. Whoever has yet to learn of it must not put the old ones back.
pub(super) fn check_views_are_not_ahead(all: &[Listed], schema: &StreamSchema) -> Result<()> {
    if all.iter().any(|listed| View::ALL.iter().any(|view| view.is_ahead(&listed.label, schema))) {
        let cause = format!("the table of stream {} is being migrated to a later schema", schema.stream);
        let mend = "a running producer and sink finish that, and so does `tidemark init`";
        return Err(Error::new(ErrorKind::Missing, cause, mend).at(Server::ClickHouse));
    }
    Ok(())
}

impl ClickHouse {
    pub(super) async fn fits<'a>(&self, schemas: impl IntoIterator<Item = &'a StreamSchema>) -> Result<Fits> {
        let mut rows: Vec<Measured> = Vec::new();
        if schemas.into_iter().any(|schema| schema.measures().next().is_some()) {
            rows = self
                .rows(&format!("SELECT table_uuid, measure, value FROM {} FINAL", self.table(fits::TABLE)))
                .await?;
        }
        Ok(Fits(rows.into_iter().map(|row| ((row.table_uuid, row.measure), row.value)).collect()))
    }

    /// Those of `tables` whose views [`Self::show_again`] would replace.
    pub async fn with_outdated_views<'a>(&self, tables: Vec<&'a Table>) -> Result<Vec<&'a Table>> {
        let fits = self.fits(tables.iter().map(|table| &**table.schema()).collect::<Vec<_>>()).await?;
        Ok(tables.into_iter().filter(|table| fits.finds_outdated(table)).collect())
    }

    /// Call it on a [`Self::maker`].
    pub async fn show_again(&self, table: &Table) -> Result<Fit> {
        self.show(table.schema(), table.layout().dialect(), !table.awaits_swap()).await
    }

    /// Readies the views for values that need `wanted`, and returns what they fit now. Call it on a [`Self::maker`].
    pub async fn widen(&self, table: &Table, wanted: &Fit) -> Result<Fit> {
        let measures = table.schema().measures().enumerate().filter(|(place, _)| wanted.at(*place) > 0);
        let raised = measures.map(|(place, (column, measure))| Measured {
            table_uuid: table.uuid.clone(),
            measure: measure.name(column),
            value: wanted.at(place),
        });
        self.append(fits::TABLE, &raised.collect::<Vec<_>>()).await?;
        failpoint("in_widening");
        // Only now, so that a swap either is seen here or sees that fit.
        match self.still_latest(table).await? {
            Some(now) => self.show_again(&now).await,
            None => Err(Error::changed(format!("the table of stream {} has changed", table.stream()))),
        }
    }

    /// Measures what was never measured, and makes the indexes. Unless the table `serves`, the views are another generation's.
    pub(super) async fn show(&self, schema: &StreamSchema, dialect: Dialect, serves: bool) -> Result<Fit> {
        let (rows, history) = (rows_table(schema), history::history_table(schema));
        let mut shown = None;
        loop {
            let listed = self.list_of(&[&schema.stream]).await?;
            check_views_are_not_ahead(&listed, schema)?;
            let gone = || Error::changed(format!("the table of stream {} is gone", schema.stream));
            let table = listed.iter().find(|listed| listed.name == rows).ok_or_else(gone)?;
            let has_history =
                schema.serving.pin_retention.is_some() && HistoryTables::find(&listed, schema).is_some();
            let fits = self.fits([schema]).await?;
            let Some(fit) = fits.of(&table.uuid, schema) else {
                let is_new = |(column, measure): &(&Column, Measure)| {
                    fits.get(&table.uuid, measure.name(column)).is_none()
                };
                let sources = [&rows].into_iter().chain(has_history.then_some(&history));
                let sources: Vec<_> = sources.map(|name| qualified(&self.names, name)).collect();
                let measures: Vec<_> = schema.measures().filter(is_new).collect();
                self.mutate(&fits::measure(&self.names, &table.uuid, &measures, &sources)).await?;
                continue;
            };
            if shown.as_ref() == Some(&fit) {
                return Ok(fit);
            }
            self.reindex(schema, &fit, dialect, &table.indexes).await?;
            let views = Views { names: &self.names, schema, dialect, fit: &fit };
            for view in View::all(has_history).filter(|_| serves) {
                self.check_among(&listed, &[&view.name(&schema.stream)])?;
                if view == View::MAIN {
                    failpoint("before_view");
                }
                for statement in views.create(view) {
                    self.mutate(&statement).await?;
                }
            }
            if schema.measures().next().is_none() {
                return Ok(fit);
            }
            shown = Some(fit);
        }
    }

    /// An index only makes queries faster, so the stream goes on without one.
    pub(super) async fn reindex(
        &self,
        schema: &StreamSchema,
        fit: &Fit,
        dialect: Dialect,
        present: &[String],
    ) -> Result<()> {
        for statement in layout::reindex(&self.names, schema, fit, dialect, present) {
            match self.mutate(&statement).await {
                Err(error) if error.kind == ErrorKind::Refused => {
                    tracing::warn!(
                        stream = schema.stream,
                        "a skip index cannot be changed, so some queries read more: {error}"
                    );
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }
}
