//! What PostgreSQL has, what the file asks of it, and the transactions that lead from the one to the other.

use tidemark_connect::clickhouse::Table;
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::Seq;
use tidemark_rules::space::Room;
use tidemark_schemas::binding::Binding;
use tidemark_schemas::clickhouse::ddl::{create_bookkeeping, migrate};
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::history::History;
use tidemark_schemas::clickhouse::views::{View, Views};
use tidemark_schemas::evolve::rebuild_mend;
use tidemark_schemas::fit::Fit;
use tidemark_schemas::postgres::outbox::Outbox;
use tidemark_schemas::postgres::{ddl, support};
use tidemark_schemas::spec::{OutboxSpec, StreamSpec};

use super::locks::retrying;
use super::probes::probe_rows;
use super::stream::{Wanted, remove_stream};
use super::{Report, Reporter, Request, absence, triggers};
use crate::context::Context;
use crate::pipeline::PipelineState;
use crate::store::{Store, Transaction};
use crate::streams::StreamState;

pub struct Plan<'a> {
    context: &'a Context,
    store: &'a Store,
    request: &'a Request,
    pub(super) pipeline: Option<PipelineState>,
    pub(super) installed: Vec<StreamState>,
    pub(super) streams: Vec<(Wanted<'a>, Binding)>,
}

impl<'a> Plan<'a> {
    /// Reads only, and refuses whatever could not be installed. `under_way` has the tables of unfinished rebuilds.
    pub async fn new(
        context: &'a Context,
        store: &'a Store,
        request: &'a Request,
        under_way: &[Table],
        report: Reporter,
    ) -> Result<Self> {
        let config = &context.config;
        if let Some(unknown) =
            request.rebuild.iter().find(|name| !config.streams.iter().any(|spec| spec.name == **name))
        {
            return Err(Error::refused(
                format!("--rebuild names {unknown:?}, which is not a stream in the file"),
                "check its spelling",
            ));
        }
        let pipeline = store.installed().await?;
        store.pending_migrations().await?;
        let installed = if pipeline.is_some() { store.streams().await? } else { Vec::new() };
        let mut plan = Self { context, store, request, pipeline, installed, streams: Vec::new() };
        let outbox = plan.adopted_outbox().await?;
        let (mut rebuilds, mut unfollowed) = (request.rebuild.clone(), None);
        for spec in &config.streams {
            let installed = plan.installed.iter().find(|state| state.binding.name() == spec.name);
            let starts = match installed {
                Some(state) => plan.next_generation(spec, state, under_way, report).await,
                None => Some(1),
            };
            let planned = async {
                let wanted = Wanted::find(store, spec, outbox.is_none(), starts).await?;
                let outbox_file = installed.map_or(0, |state| state.binding.source.outbox_file);
                let evolution = wanted.bind(store, installed, outbox_file, 0).await?;
                let binding = evolution.binding.clone();
                let probe = async |transaction: &Transaction<'_>| probe_rows(transaction, &binding).await;
                // A lock on a table that needs nothing must not hold up the work on another.
                let is_unchanged = installed.is_some_and(|state| state.binding == binding);
                if !is_unchanged || store.lockers([&binding]).await?.of(&binding).is_none() {
                    retrying(store, &binding.source.table.sql_name(), request.timeout, probe).await?;
                }
                absence::check_zone(store, &binding).await?;
                if let Some(state) = installed.filter(|_| starts.is_none() && !request.allow_deletes) {
                    absence::brake(store, &state.binding, &evolution, config.reconciler.max_delete_share)
                        .await?;
                }
                if let Some(outbox) = &outbox {
                    store.probe_queue(outbox, &binding).await?;
                }
                Ok::<_, Error>((wanted, binding))
            };
            match planned.await {
                Ok(planned) => plan.streams.push(planned),
                Err(error) if error.problem.needs_rebuild => {
                    rebuilds.push(spec.name.clone());
                    unfollowed.get_or_insert(error.of_stream(&spec.name));
                }
                Err(error) => return Err(error.of_stream(&spec.name)),
            }
        }
        if let Some(mut error) = unfollowed {
            error.problem.mend = rebuild_mend(&rebuilds);
            return Err(error);
        }
        if let Some(outbox) = &outbox {
            outbox.page(&plan.streams.iter().map(|(_, binding)| binding).collect::<Vec<_>>())?;
        }
        Ok(plan)
    }

    /// The generation that a rebuild starts, unless none is asked for, `--once` has already made it, or one that
    /// fits the file is under way.
    async fn next_generation(
        &self,
        spec: &StreamSpec,
        state: &StreamState,
        under_way: &[Table],
        report: Reporter,
    ) -> Option<u32> {
        let binding = &state.binding;
        self.request.rebuild.iter().find(|name| *name == binding.name())?;
        let carries_on = async {
            let wanted = Wanted::find(self.store, spec, !binding.captured.is_empty(), None).await?;
            wanted.bind(self.store, Some(state), binding.source.outbox_file, 0).await
        };
        if under_way.iter().any(|table| **table.schema() == binding.schema) && carries_on.await.is_ok() {
            report(Report::Note(format!("stream {} is already being rebuilt", binding.name())));
            return None;
        }
        if self.request.once && binding.is_rebuilt {
            report(Report::Note(format!(
                "stream {} was already rebuilt: to do it again, apply these arguments without its --rebuild first",
                binding.name()
            )));
            return None;
        }
        Some(binding.schema.generation + 1)
    }

    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.streams.iter().map(|(_, binding)| binding)
    }

    async fn adopted_outbox(&self) -> Result<Option<Outbox>> {
        let mapping = self.context.config.outbox.as_ref();
        if let Some(pipeline) =
            self.pipeline.as_ref().filter(|pipeline| !self.installed.is_empty() || pipeline.intent.epoch > 0)
        {
            let identity = |mapping: Option<&OutboxSpec>| {
                mapping.map(|mapping| (mapping.table.clone(), mapping.seq.clone()))
            };
            let is_same = match (mapping, &pipeline.outbox) {
                (new, old) if identity(new) == identity(old.as_ref()) => true,
                // A table that was renamed is still the same outbox.
                (Some(_), Some(_)) => {
                    let file = self.store.outbox(mapping).await?.file();
                    self.installed.iter().all(|state| state.binding.source.outbox_file == file)
                }
                _ => false,
            };
            if !is_same {
                return Err(Error::refused(
                    "the file names another outbox than the one that is installed",
                    "run `tidemark uninstall` first",
                ));
            }
        }
        let Some(mapping) = mapping else { return Ok(None) };
        let outbox = self.store.outbox(Some(mapping)).await?;
        self.store.check_outbox(&outbox).await?;
        Ok(Some(outbox))
    }

    pub(super) fn removed(&self) -> impl Iterator<Item = &Binding> {
        let is_wanted = |name: &str| self.streams.iter().any(|(wanted, _)| wanted.spec.name == name);
        self.installed.iter().map(|state| &state.binding).filter(move |binding| !is_wanted(binding.name()))
    }

    /// What is missing of the schema, to go before the migrations, and of the pipeline's row and its outbox, after them.
    async fn around_migrations(&self, store: &Store) -> Result<[String; 2]> {
        let names = &store.names;
        let schema = store
            .optional("SELECT FROM pg_namespace WHERE nspname = $1", &[&names.postgres_schema()])
            .await?;
        let mut after = String::new();
        if self.pipeline.is_none() {
            after += &format!("INSERT INTO {}.pipeline DEFAULT VALUES;\n", store.schema);
        }
        if self.context.config.outbox.is_none() && !store.has_table("outbox").await? {
            after += &support::create_outbox(names);
        }
        Ok([schema.map_or_else(|| ddl::create_schema(names), |_| String::new()), after])
    }

    fn max_outbox_bytes(&self) -> u64 {
        self.context.config.producer.max_outbox_bytes.as_u64()
    }

    /// Empty if capture has all that it needs, unless `is_forced`.
    async fn support_ddl(&self, store: &Store, is_forced: bool) -> Result<String> {
        let is_needed =
            self.context.config.outbox.is_none() && (is_forced || store.lack_of_capture().await?.is_some());
        let room = Room::new(self.max_outbox_bytes());
        Ok(if is_needed { support::install(&store.names, room.number()) } else { String::new() })
    }

    /// The transactions that a DBA would have to run.
    pub async fn postgres_sql(&self) -> Result<Vec<String>> {
        let store = self.store;
        let [before, after] = self.around_migrations(store).await?;
        let mut state =
            [before, store.pending_migrations().await?, after.clone()].join("\n").trim_start().to_owned();
        // A migration's columns come under the grants that their tables have.
        let is_new = !after.is_empty();
        if is_new {
            let role: String = store.one("SELECT current_user::text", &[]).await?.get(0);
            state += &format!("\n{}", ddl::grants(&store.names, &role));
        }
        // After the grants, of which it takes some back.
        let mut blocks = vec![state, self.support_ddl(store, is_new).await?];
        for (wanted, binding) in &self.streams {
            blocks.extend(wanted.strays(store, binding).await?.into_iter().map(|removal| removal.sql));
            blocks.push(wanted.capture_ddl(store, binding).await?);
        }
        for binding in self.removed() {
            blocks.extend(triggers::all(store, binding.name()).await?.into_iter().map(|removal| removal.sql));
        }
        blocks.retain(|block| !block.is_empty());
        Ok(blocks)
    }

    pub fn clickhouse_sql(&self, dialect: Dialect) -> Vec<String> {
        let names = &self.store.names;
        let tables = self.bindings().flat_map(|Binding { schema, .. }| {
            let mut statements = migrate(names, None, schema, dialect).before;
            let has_history = schema.serving.pin_retention.is_some();
            statements.extend(History { names, schema }.create(dialect).into_iter().filter(|_| has_history));
            let views = Views { names, schema, dialect, fit: &Fit::default() };
            statements.extend(View::all(has_history).flat_map(|view| views.create(view)));
            statements
        });
        create_bookkeeping(names).into_iter().chain(tables).collect()
    }

    /// Makes or migrates the pipeline's own tables.
    pub(super) async fn install_state(&self) -> Result<()> {
        let install = async |transaction: &Transaction<'_>| {
            let [before, after] = self.around_migrations(transaction).await?;
            transaction.script(&before).await?;
            transaction.migrate().await?;
            transaction.script(&after).await?;
            self.support_capture(transaction).await?;
            transaction.set_mapping(self.context.config.outbox.as_ref()).await
        };
        retrying(self.store, &format!("{}.pipeline", self.store.schema), self.request.timeout, install).await
    }

    async fn support_capture(&self, transaction: &Transaction<'_>) -> Result<()> {
        if self.context.config.outbox.is_some() {
            return Ok(());
        }
        transaction.script(&self.support_ddl(transaction, false).await?).await?;
        // A grant by someone other than the owner only warns.
        if let Some(lack) = transaction.lack_of_capture().await? {
            return Err(Error::refused(lack.cause, "have a DBA run what `tidemark init --print` shows"));
        }
        transaction.grant_own_sequences().await?;
        let state = transaction.capture_state().await?;
        transaction.begin_following_marks(&state).await?;
        match state.room {
            Some(room) if room != room.with_limit(self.max_outbox_bytes()) => {
                transaction.set_room(room.with_limit(self.max_outbox_bytes())).await
            }
            _ => Ok(()),
        }
    }

    /// The trigger and the stream's state commit together, so no captured change is without its stream. `published`
    /// is the last manifest's watermark, which may be an earlier installation's.
    pub(super) async fn install_stream(
        &self,
        place: usize,
        outbox: &Outbox,
        published: Seq,
    ) -> Result<String> {
        let (wanted, planned) = &self.streams[place];
        for stray in wanted.strays(self.store, planned).await? {
            stray
                .run(self.store, self.request.timeout)
                .await
                .map_err(|error| error.of_stream(planned.name()))?;
        }
        let install = async |store: &Transaction<'_>| {
            let installed =
                store.streams().await?.into_iter().find(|state| state.binding.name() == wanted.spec.name);
            let before = wanted.bind(store, installed.as_ref(), outbox.file(), 0).await?;
            let sql = wanted.capture_ddl(store, &before.binding).await?;
            store.script(&sql).await?;
            // Its function may be the first that this role owns.
            if !sql.is_empty() {
                self.support_capture(store).await?;
            }
            // Older rows are an earlier generation's, or the application's history. The first load covers both.
            let has_older_rows = outbox.mapping.is_some() || wanted.starts > Some(1);
            let since = if has_older_rows {
                store.head(outbox).await?
            } else {
                store.pipeline().await?.intent.watermark
            };
            let mut evolution =
                wanted.bind(store, installed.as_ref(), outbox.file(), since.max(published)).await?;
            // It commits with the new generation, so a retry neither repeats nor misses the rebuild.
            if self.request.once {
                evolution.binding.is_rebuilt = self.request.rebuild.contains(&wanted.spec.name);
            }
            if evolution.owes_fill() {
                store.outlast_batches().await?;
            }
            match installed.filter(|_| wanted.starts.is_none()) {
                None => store.start_stream(&evolution.binding).await.map(|()| "its first load is owed"),
                Some(state) if state.binding == evolution.binding && sql.is_empty() => Ok("up to date"),
                Some(state) if store.save(state.revision, &evolution, outbox).await? => {
                    Ok(if evolution.is_rebuild() { "its first load is owed" } else { "updated" })
                }
                Some(_) => Err(Error::new(
                    ErrorKind::Busy,
                    "the producer changed the stream meanwhile",
                    "run this again",
                )),
            }
        };
        let (name, table) = (planned.name(), planned.source.table.sql_name());
        let done = retrying(self.store, &table, self.request.timeout, install).await;
        let done = done.map_err(|error| error.of_stream(name))?;
        Ok(format!(
            "stream {name}: {} -> {}: {done}",
            planned.source.relation(),
            self.store.names.topic(name)
        ))
    }

    pub(super) async fn remove_stream(&self, binding: &Binding) -> Result<String> {
        remove_stream(self.store, binding, self.request.timeout).await?;
        let kept = if self.request.drop_data {
            ""
        } else {
            "; its topic and its table stay until `tidemark init --drop-data`"
        };
        Ok(format!("stream {}: removed{kept}", binding.name()))
    }
}
