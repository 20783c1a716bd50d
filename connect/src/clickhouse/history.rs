//! Keeps a stream's history in place, and its floor true. [`History`] says how the parts fit.

use std::time::Duration;

use serde::Deserialize;
use tidemark_rules::Seq;
use tidemark_schemas::clickhouse::ddl::{self, Migration};
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::history::{self, FLOORS, History};
use tidemark_schemas::clickhouse::views::View;
use tidemark_schemas::clickhouse::{literal, rows_table};
use tidemark_schemas::stream::StreamSchema;

use super::tables::Listed;
use super::{ClickHouse, SERVED, Table};
use crate::{Error, Result};

/// The UUIDs of a history table and of the view that feeds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HistoryTables {
    pub table_uuid: String,
    pub feed_uuid: String,
}

fn uuid_of(listed: &[Listed], name: &str) -> Option<String> {
    listed.iter().find(|listed| listed.name == name).map(|listed| listed.uuid.clone())
}

impl HistoryTables {
    pub(super) fn find(listed: &[Listed], schema: &StreamSchema) -> Option<Self> {
        Some(Self {
            table_uuid: uuid_of(listed, &history::history_table(schema))?,
            feed_uuid: uuid_of(listed, &history::feed(schema))?,
        })
    }
}

impl ClickHouse {
    pub fn history<'a>(&'a self, schema: &'a StreamSchema) -> History<'a> {
        History { names: &self.names, schema }
    }

    /// What must become of the history before the stream's table goes from `existing` to `schema`.
    pub(super) fn history_migration(
        &self,
        listed: &[Listed],
        existing: Option<&StreamSchema>,
        schema: &StreamSchema,
        dialect: Dialect,
    ) -> Migration {
        let is_wanted = schema.serving.pin_retention.is_some();
        match existing {
            Some(existing) if is_wanted && HistoryTables::find(listed, schema).is_some() => {
                self.history(schema).follow(existing, dialect)
            }
            _ => Migration { before: self.history_removal(listed, schema, !is_wanted), after: Vec::new() },
        }
    }

    /// The feed goes first, since inserts fail while it has nowhere to write.
    pub(super) fn history_removal(
        &self,
        listed: &[Listed],
        schema: &StreamSchema,
        views: bool,
    ) -> Vec<String> {
        let tables = [history::feed(schema), history::history_table(schema)];
        let is_our_view = |listed: &&Listed| {
            !listed.label.is_empty()
                && View::ALL.iter().any(|it| it.is_pinned && it.name(&schema.stream) == listed.name)
        };
        let views = listed.iter().filter(|_| views).filter(is_our_view).map(|listed| &listed.name);
        let present = tables.iter().filter(|name| uuid_of(listed, name).is_some());
        views.chain(present).map(|name| ddl::drop_table(&self.names, name)).collect()
    }

    /// Makes and seeds the history if it is wanted and is new, or has lost a part.
    pub(super) async fn ensure_history(&self, table: &mut Table) -> Result<()> {
        let schema = table.schema().clone();
        if schema.serving.pin_retention.is_none() {
            return Ok(());
        }
        let (history, listed) = (self.history(&schema), self.list_of(&[&schema.stream]).await?);
        let has_floors = uuid_of(&listed, FLOORS).is_some();
        table.history = HistoryTables::find(&listed, &schema);
        if !has_floors || self.floor(table).await?.is_none() {
            if self.is_broken(&listed, &schema, has_floors).await? {
                tracing::warn!(stream = table.stream(), "its history has lost a part, and starts anew");
                for statement in self.history_removal(&listed, &schema, false) {
                    self.mutate(&statement).await?;
                }
            }
            for statement in history.create(table.layout().dialect()) {
                self.mutate(&statement).await?;
            }
            table.history = HistoryTables::find(&self.list_of(&[&schema.stream]).await?, &schema);
            self.seed(table).await?;
        }
        Ok(())
    }

    /// Tells a history that has been in use from one that another process is making just now.
    async fn is_broken(&self, listed: &[Listed], schema: &StreamSchema, has_floors: bool) -> Result<bool> {
        let feed = uuid_of(listed, &history::feed(schema));
        let Some(uuid) = uuid_of(listed, &history::history_table(schema)) else { return Ok(feed.is_some()) };
        let sql =
            format!("SELECT count() FROM {} WHERE history_uuid = {}", self.table(FLOORS), literal(&uuid));
        Ok(feed.is_none() && has_floors && self.count(&sql).await? > 0)
    }

    /// The table has only the versions that merges have left, so pins start above all that it holds.
    async fn seed(&self, table: &Table) -> Result<()> {
        let schema = table.schema();
        self.outlast_inserts(table).await?;
        self.mutate(&format!("{} SETTINGS insert_deduplicate = 0", self.history(schema).seed())).await?;
        let highest = self.count(&format!("SELECT max(_seq) FROM {}", table.queries.table())).await?;
        let served = self.ledger().await?.through(table, SERVED).unwrap_or(0);
        // A pin at `since` may have been given out by the generation before.
        let start = schema.since + Seq::from(schema.generation > 1);
        self.raise_floor(table, Seq::try_from(highest).unwrap_or(Seq::MAX).max(served).max(start)).await
    }

    /// An insert that began before the feed existed passes it by, and must have landed before the seed is read.
    async fn outlast_inserts(&self, table: &Table) -> Result<()> {
        #[derive(Deserialize, PartialEq)]
        struct Running {
            query_id: String,
        }
        let sql = format!(
            "SELECT query_id FROM {} WHERE query_kind = 'Insert' AND position(query, {}) > 0 \
             AND position(query, {}) > 0",
            self.of_every_replica("system.processes").await?,
            literal(self.names.database()),
            literal(&rows_table(table.schema()))
        );
        let mut earlier: Vec<Running> = self.rows(&sql).await?;
        while !earlier.is_empty() {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let running: Vec<Running> = self.rows(&sql).await?;
            earlier.retain(|insert| running.contains(insert));
        }
        Ok(())
    }

    /// The lowest pin that the history can answer. `None` if it can answer none.
    pub async fn floor(&self, table: &Table) -> Result<Option<Seq>> {
        #[derive(Deserialize)]
        struct Floor {
            lowest: Option<Seq>,
        }
        if table.history.is_none() {
            return Ok(None);
        }
        let floor = self.history(table.schema()).standing("0", |name| table.uuid_set(&name)).floor;
        Ok(self.rows::<Floor>(&format!("SELECT {floor} AS lowest")).await?.pop().and_then(|row| row.lowest))
    }

    /// A floor never falls: the highest that was written counts.
    pub async fn raise_floor(&self, table: &Table, floor: Seq) -> Result<()> {
        let gone = || Error::missing(format!("the history of stream {} is gone", table.stream()));
        let history = table.history.as_ref().ok_or_else(gone)?;
        let row = serde_json::json!({
            "stream": table.stream(),
            "rows_uuid": table.uuid,
            "history_uuid": history.table_uuid,
            "feed_uuid": history.feed_uuid,
            "floor": floor,
        });
        self.append(FLOORS, &[row]).await
    }
}

impl Table {
    /// For [`History::standing`]: the UUID that one of this stream's tables had when it was listed.
    pub fn uuid_set(&self, name: &str) -> String {
        let uuid = match &self.history {
            _ if name == rows_table(self.schema()) => &self.uuid,
            Some(history) if name == history::feed(self.schema()) => &history.feed_uuid,
            Some(history) => &history.table_uuid,
            None => "",
        };
        format!("({})", literal(uuid))
    }
}
