//! Creates, migrates and drops the streams' tables.

use std::time::Duration;

use tidemark_schemas::CLICKHOUSE_FORMAT;
use tidemark_schemas::clickhouse::ddl::Migration;
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::views::View;
use tidemark_schemas::clickhouse::{ddl, history, rows_table};
use tidemark_schemas::stream::StreamSchema;

use super::cluster::Replicas;
use super::layouts::TRIAL;
use super::showing::check_views_are_not_ahead;
use super::tables::{Listed, viewed};
use super::{ClickHouse, Table};
use crate::{Error, ErrorKind, Result, Server, failpoint, repeat_if_stale};

fn latest<'a>(tables: &'a [Table], stream: &str) -> Option<&'a Table> {
    tables.iter().rfind(|table| table.stream() == stream)
}

/// The server carries on with a statement that is no longer waited for.
async fn within<T>(patience: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(patience, step).await.unwrap_or_else(|_| {
        let cause = "ClickHouse is still changing its table";
        Err(Error::new(ErrorKind::Busy, cause, "it resumes when that is done; see system.mutations")
            .at(Server::ClickHouse))
    })
}

/// Keeps a failure that is one table's, and passes on one that is the server's.
fn own<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error) if error.is_servers() => Err(error),
        outcome => Ok(outcome),
    }
}

/// What one table needs.
struct Work<'a> {
    migration: Migration,
    schema: &'a StreamSchema,
    dialect: Dialect,
    serves: bool,
}

impl ClickHouse {
    /// `table` as it is now, unless its stream has a later schema or another table.
    pub async fn still_latest(&self, table: &Table) -> Result<Option<Table>> {
        let is_same = |now: &&Table| (&now.uuid, now.schema()) == (&table.uuid, table.schema());
        Ok(latest(&self.tables_of(table.stream()).await?, table.stream()).filter(is_same).cloned())
    }

    /// Refuses to put a view where someone else's table is.
    pub async fn check_names_are_free(&self, streams: &[&str]) -> Result<()> {
        self.check_among(&self.list().await?, streams)
    }

    pub(super) fn check_among(&self, listed: &[Listed], streams: &[&str]) -> Result<()> {
        let is_foreign =
            |listed: &&Listed| streams.contains(&listed.name.as_str()) && listed.label.is_empty();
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
        let listed = self.list_where(|name| format!("startsWith({name}, '_tidemark_')")).await?;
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

    /// Creates what is missing and brings each table up to its schema. A table that is ahead is left as it is. A stream
    /// fails alone, also if one of its steps takes longer than `patience`. Call it on a [`Self::maker`].
    pub async fn ensure_tables(
        &self,
        schemas: &[&StreamSchema],
        patience: Duration,
    ) -> Result<Vec<Result<Table>>> {
        let mut ensured = Vec::new();
        // `init` and every sink make the same tables, each at its own pace.
        for (schema, outcome) in schemas.iter().zip(Box::pin(self.ensure_once(schemas, patience)).await?) {
            let again = || async { self.ensure_once(&[schema], patience).await?.remove(0) };
            ensured.push(own(repeat_if_stale(outcome, again).await)?);
        }
        Ok(ensured)
    }

    async fn ensure_once(&self, schemas: &[&StreamSchema], patience: Duration) -> Result<Vec<Result<Table>>> {
        let streams: Vec<&str> = schemas.iter().map(|schema| schema.stream.as_str()).collect();
        let (listed, server) = (self.list_of(&streams).await?, self.abilities().await?.dialect());
        let mut tables = self.recognise(&listed).await?;
        let (mut outcomes, mut has_changed) = (Vec::new(), false);
        for schema in schemas {
            let work = self.work(&listed, latest(&tables, &schema.stream), schema, server);
            has_changed |= work.is_some();
            let run = async {
                self.check_among(&listed, &[&schema.stream])?;
                let is_left_behind =
                    |table: &&Table| table.schema().generation < schema.generation && !table.awaits_swap();
                if let Some(table) = latest(&tables, &schema.stream).filter(is_left_behind) {
                    Box::pin(self.hide_unfilled(table)).await?;
                }
                let Some(work) = work else { return Ok(()) };
                check_views_are_not_ahead(&listed, work.schema)?;
                Box::pin(self.carry_out(work, patience)).await
            };
            outcomes.push(own(run.await)?);
        }
        if has_changed {
            tables = self.recognise(&self.list_of(&streams).await?).await?;
        }
        let (mut ensured, fits) = (Vec::new(), self.fits(schemas.to_vec()).await?);
        for (schema, outcome) in schemas.iter().zip(outcomes) {
            let finish = async {
                outcome?;
                let table =
                    latest(&tables, &schema.stream).filter(|table| table.schema().rank() >= schema.rank());
                let mut table = table.cloned().ok_or_else(|| {
                    Error::changed(format!(
                        "the table of stream {} changed while it was being made",
                        schema.stream
                    ))
                })?;
                table.check_intact()?;
                within(patience, self.ensure_history(&mut table)).await?;
                let lacks_rights = |view: &Listed| {
                    View::ALL.iter().any(|it| it.name(table.stream()) == view.name)
                        && !self.has_its_rights(view)
                };
                if fits.finds_outdated(&table) || listed.iter().any(lacks_rights) {
                    table.shown = Some(within(patience, Box::pin(self.show_again(&table))).await?);
                } else if let Some(fit) = &table.shown {
                    self.reindex(table.schema(), fit, table.layout().dialect(), &table.indexes).await?;
                }
                Ok(table)
            };
            ensured.push(own(finish.await)?);
        }
        Ok(ensured)
    }

    /// What leads from a stream's latest table to `schema`. The views stay with an earlier generation that has them.
    fn work<'a>(
        &self,
        listed: &[Listed],
        table: Option<&'a Table>,
        schema: &'a StreamSchema,
        server: Dialect,
    ) -> Option<Work<'a>> {
        let table = table.filter(|table| table.schema().generation >= schema.generation);
        let (existing, dialect) =
            table.map_or((None, server), |it| (Some(&**it.schema()), it.layout().dialect()));
        let mut migration = Migration::default();
        if let Some(table) = table {
            let restore = |column| ddl::restore_column(&self.names, table.schema(), column, dialect);
            migration.before.extend(table.lost_columns().map(restore));
        }
        if let Some(table) = table.filter(|table| table.schema().rank() >= schema.rank()) {
            let serves = !table.awaits_swap();
            let is_needed = !migration.before.is_empty() || serves && !table.has_view;
            return is_needed.then_some(Work { migration, schema: table.schema(), dialect, serves });
        }
        for step in [
            self.history_migration(listed, existing, schema, dialect),
            ddl::migrate(&self.names, existing, schema, dialect),
        ] {
            migration.before.extend(step.before);
            migration.after.extend(step.after);
        }
        let serves = viewed(listed, schema).is_none_or(|viewed| viewed >= schema.generation);
        Some(Work { migration, schema, dialect, serves })
    }

    async fn carry_out(
        &self,
        Work { migration, schema, dialect, serves }: Work<'_>,
        patience: Duration,
    ) -> Result<()> {
        let run = async |statements: &[String]| {
            for statement in statements {
                within(patience, self.mutate(statement)).await?;
                failpoint("in_migration");
            }
            Ok::<_, Error>(())
        };
        run(&migration.before).await?;
        within(patience, self.show(schema, dialect, serves)).await?;
        failpoint("after_views");
        run(&migration.after).await
    }

    /// Makes a table's constraint, views and comment anew, in today's format. Call it on a [`Self::maker`].
    pub async fn remake(&self, table: &Table) -> Result<()> {
        let (schema, dialect) = (&**table.schema(), table.layout().dialect());
        let migration = ddl::migrate(&self.names, Some(schema), schema, dialect);
        Box::pin(self.carry_out(Work { migration, schema, dialect, serves: true }, Duration::MAX)).await
    }

    /// Drops a stream's tables below `generation`, and its view if that is all of them. Otherwise their archived rows stay.
    pub async fn drop_stream(&self, stream: &str, generation: Option<u32>) -> Result<()> {
        if generation.is_some() {
            Box::pin(self.carry_archive(stream)).await?;
        }
        let listed = self.list_of(&[stream]).await?;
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
            names.splice(..0, View::all(false).map(|view| view.name(stream)));
        }
        // One that something depends on must not keep the others.
        let mut outcome = Ok(());
        for name in names {
            outcome = outcome.and(self.mutate(&ddl::drop_table(&self.names, &name)).await);
        }
        outcome
    }

    /// Drops all that Tidemark made, and the database unless it holds anything else.
    pub async fn drop_everything(&self) -> Result<()> {
        for table in self.tables().await? {
            self.drop_stream(table.stream(), None).await?;
        }
        for name in [history::FLOORS, TRIAL].into_iter().chain(ddl::BOOKKEEPING) {
            self.mutate(&ddl::drop_table(&self.names, name)).await?;
        }
        if self.list().await?.is_empty() {
            self.mutate(&ddl::drop_database(&self.names)).await?;
        }
        Ok(())
    }
}
