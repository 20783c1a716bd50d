//! Finds, creates and migrates the streams' tables.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use tidemark_rules::comparison::Copied;
use tidemark_schemas::CLICKHOUSE_FORMAT;
use tidemark_schemas::clickhouse::ddl::{self, TableComment};
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::history;
use tidemark_schemas::clickhouse::rows::TableQueries;
use tidemark_schemas::clickhouse::{literal, rows_table};
use tidemark_schemas::codec::{RowLayout, StoredRow};
use tidemark_schemas::stream::{Column, StreamSchema};
use tidemark_schemas::types::Kind;

use super::cluster::Replicas;
use super::{ClickHouse, HistoryTables};
use crate::{Error, ErrorKind, Result, Server};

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
    has_view: bool,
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

    fn type_of(&self, column: &Column) -> Option<&str> {
        self.columns.iter().find(|(name, _)| *name == column.field).map(|(_, kind)| kind.as_str())
    }

    fn lost_columns(&self) -> impl Iterator<Item = &Column> {
        self.schema().values.iter().filter(|column| self.type_of(column).is_none())
    }

    /// Refuses a table or a view that is not as Tidemark left it. It is also so for a moment during a migration.
    pub fn check_intact(&self) -> Result<()> {
        self.check_engine()?;
        let (table, stream) = (self.queries.table(), self.stream());
        let is_retyped = |column: &&Column| {
            self.type_of(column)
                .is_some_and(|kind| kind != self.layout().dialect().type_of(column.column_type))
        };
        let cause = if let Some(column) = self.schema().columns().find(is_retyped) {
            let cause = format!("column {:?} of table {table} was given another type", column.field);
            return Err(Error::refused(cause, format!("run `tidemark init --rebuild {stream}`")));
        } else if let Some(column) = self.lost_columns().next() {
            format!("table {table} has lost column {:?}", column.field)
        } else if !self.has_view {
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
        } else if self.engine.contains("PARTITION BY") {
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
    pub comment: String,
    /// A view that reads with its maker's rights. Those of earlier releases do not.
    pub is_definer: bool,
}

impl Listed {
    fn format(&self) -> Option<u32> {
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
        let database = literal(self.names.pipeline());
        self.rows(&format!(
            "SELECT name, uuid, engine_full, comment, columns, \
             create_table_query LIKE '% TTL % ENGINE = %' AS has_column_ttl, \
             toBool(create_table_query LIKE '% SQL SECURITY DEFINER %') AS is_definer \
             FROM system.tables \
             LEFT JOIN (SELECT table AS owner, groupArray([name, type]) AS columns FROM system.columns \
             WHERE database = {database} GROUP BY table) described ON owner = name WHERE database = {database}"
        ))
        .await
    }

    async fn recognise(&self, all: &[Listed]) -> Result<Vec<Table>> {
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
                let view_comment = ddl::view_comment(&schema);
                let has_view =
                    all.iter().any(|view| view.name == schema.stream && view.comment == view_comment);
                let dialect = listed.dialect(&schema, server);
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

    /// Refuses to put a view where someone else's table is.
    pub async fn check_names_are_free(&self, streams: &[&str]) -> Result<()> {
        let listed = self.list().await?;
        let is_foreign = |listed: &&Listed| {
            streams.contains(&listed.name.as_str())
                && ![ddl::VIEW_COMMENT_PREFIX, history::VIEW_COMMENT_PREFIX]
                    .iter()
                    .any(|ours| listed.comment.starts_with(ours))
        };
        match listed.iter().find(is_foreign) {
            Some(foreign) => Err(Error::refused(
                format!("ClickHouse already has {}, and Tidemark did not make it", self.table(&foreign.name)),
                "rename it, or give the stream or the pipeline another name",
            )),
            None => Ok(()),
        }
    }

    /// The client with which to make tables, once the server is seen to be fit for them.
    pub async fn maker(&self) -> Result<Self> {
        self.check_server(Replicas::Serving).await?;
        let mut maker = self.clone();
        maker.names.definer_views = self.why_views_stay_invoker().await?.is_none();
        Ok(maker)
    }

    /// Whether a view has the rights that one made now would have, or more.
    pub(super) fn has_its_rights(&self, view: &Listed) -> bool {
        view.is_definer || !self.names.definer_views
    }

    /// Makes what is missing of the bookkeeping, and today's view of it. Call it on a [`Self::maker`].
    pub async fn ensure_bookkeeping(&self) -> Result<()> {
        let listed = self.list().await?;
        let has = |name: &str| listed.iter().any(|listed| listed.name == name);
        let is_current_view = |view: &Listed| {
            view.name == ddl::SERVED_VIEW
                && self.has_its_rights(view)
                && view.format() >= Some(CLICKHOUSE_FORMAT)
        };
        if !(ddl::BOOKKEEPING.into_iter().all(has) && listed.iter().any(is_current_view)) {
            for statement in ddl::create_bookkeeping(&self.names) {
                self.mutate(&statement).await?;
            }
        }
        Ok(())
    }

    /// Creates what is missing and brings each table up to its schema. A table that is ahead is left as it is. Call it
    /// on a [`Self::maker`].
    pub async fn ensure_tables(&self, schemas: &[&StreamSchema]) -> Result<Vec<Table>> {
        let (listed, server) = (self.list().await?, self.abilities().await?.dialect());
        let is_current =
            |view: &str| listed.iter().any(|listed| listed.name == view && self.has_its_rights(listed));
        let mut statements = Vec::new();
        let mut tables = self.recognise(&listed).await?;
        let latest =
            |tables: &[Table], stream: &str| tables.iter().rfind(|table| table.stream() == stream).cloned();
        for schema in schemas {
            let table = latest(&tables, &schema.stream);
            statements.extend(table.iter().flat_map(|table| {
                table.lost_columns().map(|column| {
                    ddl::restore_column(&self.names, table.schema(), column, table.layout().dialect())
                })
            }));
            match table.as_ref().map(|table| &**table.schema()) {
                Some(existing) if existing.rank() >= schema.rank() => {
                    if table.as_ref().is_some_and(|table| !table.has_view || !is_current(table.stream())) {
                        statements.push(ddl::create_view(&self.names, existing));
                    }
                }
                existing => {
                    let same_table = existing.filter(|existing| existing.generation == schema.generation);
                    let dialect =
                        same_table.and(table.as_ref()).map_or(server, |table| table.layout().dialect());
                    statements.extend(self.history_migration(&listed, same_table, schema, dialect));
                    statements.extend(ddl::migrate(&self.names, same_table, schema, dialect));
                }
            }
        }
        if !statements.is_empty() {
            self.check_names_are_free(
                &schemas.iter().map(|schema| schema.stream.as_str()).collect::<Vec<_>>(),
            )
            .await?;
            for statement in &statements {
                self.mutate(statement).await?;
            }
            tables = self.tables().await?;
        }
        let ensured = |schema: &&StreamSchema| {
            let table =
                latest(&tables, &schema.stream).filter(|table| table.schema().rank() >= schema.rank());
            let table = table.ok_or_else(|| {
                Error::changed(format!(
                    "the table of stream {} changed while it was being made",
                    schema.stream
                ))
            })?;
            table.check_intact().map(|()| table)
        };
        let mut tables = schemas.iter().map(ensured).collect::<Result<Vec<_>>>()?;
        for table in &mut tables {
            self.ensure_history(table).await?;
        }
        Ok(tables)
    }

    /// Drops a stream's tables below `generation`, and its view if that is all of them.
    pub async fn drop_stream(&self, stream: &str, generation: Option<u32>) -> Result<()> {
        let listed = self.list().await?;
        let tables = self.recognise(&listed).await?;
        let doomed = tables.iter().filter(|table| {
            table.stream() == stream && generation.is_none_or(|kept| table.schema().generation < kept)
        });
        for table in doomed.clone() {
            for statement in self.history_removal(&listed, table.schema(), generation.is_none()) {
                self.mutate(&statement).await?;
            }
        }
        let mut names: Vec<String> = doomed.map(|table| rows_table(table.schema())).collect();
        if generation.is_none() && !names.is_empty() {
            names.insert(0, stream.to_owned());
        }
        for name in names {
            self.mutate(&ddl::drop_table(&self.names, &name)).await?;
        }
        Ok(())
    }

    /// Drops all that Tidemark made, and the database unless it holds anything else.
    pub async fn drop_everything(&self) -> Result<()> {
        for table in self.tables().await? {
            self.drop_stream(table.stream(), None).await?;
        }
        for name in [history::FLOORS].into_iter().chain(ddl::BOOKKEEPING) {
            self.mutate(&ddl::drop_table(&self.names, name)).await?;
        }
        if self.list().await?.is_empty() {
            self.mutate(&ddl::drop_database(&self.names)).await?;
        }
        Ok(())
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
