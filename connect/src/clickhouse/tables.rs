//! Finds the streams' tables, and reads their rows.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use tidemark_rules::comparison::Copied;
use tidemark_schemas::CLICKHOUSE_FORMAT;
use tidemark_schemas::clickhouse::ddl::TableComment;
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::history::FLOORS;
use tidemark_schemas::clickhouse::is_of_streams;
use tidemark_schemas::clickhouse::rows::TableQueries;
use tidemark_schemas::clickhouse::{derived, labels, layout, literal, rows_table};
use tidemark_schemas::codec::{RowLayout, StoredRow};
use tidemark_schemas::fit::Fit;
use tidemark_schemas::stream::{Column, StreamSchema};
use tidemark_schemas::types::Kind;

use super::showing::shown_fit;
use super::{ClickHouse, HistoryTables};
use crate::{Error, ErrorKind, Result, Server};

const MAX_NAMED_STREAMS: usize = 50;

/// The table that holds a stream's rows.
#[derive(Clone, Debug)]
pub struct Table {
    /// Ties the books to this very table, and not to an earlier one of the same name.
    pub uuid: String,
    pub format: u32,
    pub queries: TableQueries,
    /// The engine and its arguments, as the server has them.
    pub engine: String,
    has_column_ttl: bool,
    /// The name and type of each column, as the server has them.
    columns: Vec<(String, String)>,
    /// The stream's view is the one for this table and its schema.
    pub(super) has_view: bool,
    /// What its views were made for, if it has them all.
    pub shown: Option<Fit>,
    pub(super) indexes: Vec<String>,
    /// The generation that the stream's view reads, if that has a table.
    pub viewed: Option<u32>,
    pub history: Option<HistoryTables>,
}

impl Table {
    pub fn layout(&self) -> &RowLayout {
        self.queries.layout()
    }

    pub fn schema(&self) -> &Arc<StreamSchema> {
        self.layout().schema()
    }

    pub fn stream(&self) -> &str {
        &self.schema().stream
    }

    /// Whether an earlier generation serves in its place.
    pub fn awaits_swap(&self) -> bool {
        self.viewed.is_some_and(|viewed| viewed < self.schema().generation)
    }

    /// Whether a later generation does.
    pub fn is_replaced(&self) -> bool {
        self.viewed > Some(self.schema().generation)
    }

    pub fn has_index(&self, definition: &str) -> bool {
        self.indexes.contains(&layout::index_name(definition))
    }

    fn type_of(&self, column: &Column) -> Option<&str> {
        self.columns.iter().find(|(name, _)| *name == column.field).map(|(_, kind)| kind.as_str())
    }

    pub(super) fn lost_columns(&self) -> impl Iterator<Item = &Column> {
        self.schema().values.iter().filter(|column| self.type_of(column).is_none())
    }

    /// Refuses a table or a view that is not as Tidemark left it. It is also so for a moment during a migration.
    pub fn check_intact(&self) -> Result<()> {
        self.check_engine()?;
        let (table, stream) = (self.queries.table(), self.stream());
        let is_retyped = |column: &&Column| {
            let converted = layout::converted_field(&column.field);
            self.type_of(column)
                .is_some_and(|kind| kind != self.layout().dialect().stored_type(self.schema(), column))
                || self.schema().layout.types.contains_key(&column.field)
                    && self.has_view
                    && !self.columns.iter().any(|(name, _)| *name == converted)
        };
        let is_lost = |column: &String| self.columns.iter().all(|(name, _)| name != column);
        let cause = if let Some(column) = self.schema().columns().find(is_retyped) {
            let cause = format!("column {:?} of table {table} was given another type", column.field);
            return Err(Error::refused(cause, format!("run `tidemark init --rebuild {stream}`")));
        } else if let Some(lost) = derived::inserted(self.schema()).into_iter().find(is_lost) {
            let cause = format!("table {table} has lost column {lost:?}");
            return Err(Error::refused(cause, format!("run `tidemark init --rebuild {stream}`")));
        } else if let Some(column) = self.lost_columns().next() {
            format!("table {table} has lost column {:?}", column.field)
        } else if !self.has_view && !self.awaits_swap() {
            format!("the view of stream {stream} is missing, or is not Tidemark's")
        } else {
            return Ok(());
        };
        let mend =
            "a running sink puts it back, and so does `tidemark init`; the reconciler restores any values";
        Err(Error::new(ErrorKind::Missing, cause, mend).at(Server::ClickHouse))
    }

    /// Refuses a table that someone has given the means to drop a tombstone.
    pub fn check_engine(&self) -> Result<()> {
        let unsafe_part = if !self.engine.contains("ReplacingMergeTree(") || !self.engine.contains("_rank)") {
            "an engine other than ReplacingMergeTree(_rank)"
        } else if self.engine.contains(" TTL ") || self.has_column_ttl {
            "a TTL"
        } else if self.engine.contains("PARTITION BY") && self.schema().layout.partition_by.is_none() {
            "a partition expression"
        } else {
            return Ok(());
        };
        Err(Error::refused(
            format!("table {} has {unsafe_part}, which can uncover a deleted row", self.queries.table()),
            format!(
                "undo that (ALTER TABLE … [MODIFY COLUMN …] REMOVE TTL), or run `tidemark init --rebuild {}`",
                self.stream()
            ),
        ))
    }
}

#[derive(Deserialize)]
pub(super) struct Listed {
    pub name: String,
    pub uuid: String,
    pub engine_full: String,
    has_column_ttl: u8,
    columns: Vec<(String, String)>,
    comment: String,
    /// Empty unless it is a view of ours.
    pub label: String,
    viewed: u32,
    pub fit: Vec<u8>,
    /// Of its columns.
    pub has_comments: bool,
    /// Those that are ours.
    pub indexes: Vec<String>,
    /// A view that reads with its maker's rights. Those of earlier releases do not.
    pub is_definer: bool,
}

/// The generation that a stream's view reads, if that has a table.
pub(super) fn viewed(all: &[Listed], schema: &StreamSchema) -> Option<u32> {
    let generation = all.iter().find(|view| view.name == schema.stream && view.viewed > 0)?.viewed;
    let name = rows_table(&StreamSchema { generation, ..schema.clone() });
    all.iter().any(|table| table.name == name).then_some(generation)
}

impl Listed {
    pub fn format(&self) -> Option<u32> {
        serde_json::from_str::<TableComment>(&self.comment).ok().map(|comment| comment.tidemark)
    }

    /// A table keeps the type that its times of day were given, whatever the server has learnt since.
    fn dialect(&self, schema: &StreamSchema, server: Dialect) -> Dialect {
        let is_time =
            |field: &str| schema.field(field).is_some_and(|(_, column)| column.kind() == Kind::Time);
        let time = self.columns.iter().find(|(field, _)| is_time(field));
        Dialect { has_time: time.map_or(server.has_time, |(_, kind)| !kind.contains("DateTime64")), ..server }
    }
}

impl ClickHouse {
    pub(super) async fn list(&self) -> Result<Vec<Listed>> {
        self.list_where(|_| "1".to_owned()).await
    }

    /// The tables and views of these streams, and perhaps others. A listing costs as much as it has entries.
    pub(super) async fn list_of(&self, streams: &[&str]) -> Result<Vec<Listed>> {
        if streams.len() > MAX_NAMED_STREAMS {
            return self.list().await;
        }
        self.list_where(|column| {
            format!("({column} = {} OR {})", literal(FLOORS), is_of_streams(column, streams))
        })
        .await
    }

    /// `condition` is given the column that has a table's name.
    pub(super) async fn list_where(&self, condition: impl Fn(&str) -> String) -> Result<Vec<Listed>> {
        let database = literal(self.names.database());
        let [among_columns, among_tables] =
            ["table", "name"].map(|column| format!(" AND {}", condition(column)));
        self.rows(&format!(
            "SELECT name, uuid, engine_full, comment, columns, toBool(commented) AS has_comments, {} AS label, {} AS viewed, \
             {} AS fit, extractAll(create_table_query, {}) AS indexes, \
             create_table_query LIKE '% TTL % ENGINE = %' AS has_column_ttl, \
             toBool(create_table_query LIKE '% SQL SECURITY DEFINER %') AS is_definer \
             FROM system.tables \
             LEFT JOIN (SELECT table AS owner, groupArray([name, type]) AS columns, max(comment != '') AS commented \
             FROM system.columns WHERE database = {database}{among_columns} GROUP BY table) described \
             ON owner = name WHERE database = {database}{among_tables}",
            labels::label(),
            labels::generation(),
            labels::fit(),
            literal(layout::INDEX_NAMES)
        ))
        .await
    }

    pub(super) async fn recognise(&self, all: &[Listed]) -> Result<Vec<Table>> {
        let server = self.abilities().await?.dialect();
        let mut tables = Vec::new();
        // One that is being dropped has no engine any more.
        for listed in all.iter().filter(|listed| !listed.engine_full.is_empty()) {
            let Ok(comment) = serde_json::from_str::<TableComment>(&listed.comment) else { continue };
            if comment.tidemark > CLICKHOUSE_FORMAT {
                let cause = format!(
                    "table {} has format {}, and this release reads format {CLICKHOUSE_FORMAT}",
                    listed.name, comment.tidemark
                );
                return Err(Error::refused(cause, "run the release that made it, or a later one"));
            }
            // A copy that someone made of a table has its comment too.
            if let Some(schema) = comment.schema.filter(|schema| rows_table(schema) == listed.name) {
                let history = HistoryTables::find(all, &schema);
                let (label, viewed) = (labels::of_live_rows(&schema), viewed(all, &schema));
                let has_view = all.iter().any(|view| view.name == schema.stream && view.label == label);
                let (dialect, shown) = (listed.dialect(&schema, server), shown_fit(all, &schema));
                let queries =
                    TableQueries::new(&self.names, RowLayout::new(Arc::new(schema)).in_dialect(dialect));
                tables.push(Table {
                    uuid: listed.uuid.clone(),
                    format: comment.tidemark,
                    queries,
                    engine: listed.engine_full.clone(),
                    has_column_ttl: listed.has_column_ttl != 0,
                    columns: listed.columns.clone(),
                    has_view,
                    shown,
                    indexes: listed.indexes.clone(),
                    viewed,
                    history,
                });
            }
        }
        tables.sort_by_key(|table| table.schema().rank());
        Ok(tables)
    }

    /// Every stream's tables, earlier generations first.
    pub async fn tables(&self) -> Result<Vec<Table>> {
        self.recognise(&self.list().await?).await
    }

    /// The same for one stream.
    pub async fn tables_of(&self, stream: &str) -> Result<Vec<Table>> {
        self.tables_among(&[stream]).await
    }

    pub async fn tables_among(&self, streams: &[&str]) -> Result<Vec<Table>> {
        let mut tables = self.recognise(&self.list_of(streams).await?).await?;
        tables.retain(|table| streams.contains(&table.stream()));
        Ok(tables)
    }

    /// Streams the rows of a query from [`TableQueries::newest`].
    pub async fn stored_rows(
        &self,
        table: &Table,
        sql: &str,
        mut each: impl FnMut(StoredRow<'_>),
    ) -> Result<()> {
        let row = |bytes: &[u8]| {
            let row = table.layout().read(bytes)?;
            each(row);
            Ok(row.bytes.len())
        };
        self.stream(sql, row).await
    }

    /// Streams the rows of a query that selects the key alone.
    pub async fn stored_keys(&self, table: &Table, sql: &str, mut each: impl FnMut(&[u8])) -> Result<()> {
        self.stream(sql, |bytes| table.layout().read_key(bytes).inspect(|key| each(key)).map(<[u8]>::len))
            .await
    }

    /// The newest version of each of `keys` that the table has.
    pub async fn newest(&self, table: &Table, keys: &[Vec<u8>]) -> Result<HashMap<Vec<u8>, Copied>> {
        let mut found = HashMap::new();
        if !keys.is_empty() {
            let sql = table.queries.newest(&table.queries.key_in(&keys.concat()));
            self.stored_rows(table, &sql, |row| {
                _ = found.insert(row.key.to_vec(), table.layout().summarise(&row))
            })
            .await?;
        }
        Ok(found)
    }
}
