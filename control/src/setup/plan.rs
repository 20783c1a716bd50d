//! What PostgreSQL has, what the file asks of it, and the transactions that lead from the one to the other.

use tidemark_connect::clickhouse::Table;
use tidemark_connect::kafka::{ControlRecords, Kafka, NewTopics};
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::Seq;
use tidemark_schemas::binding::Binding;
use tidemark_schemas::clickhouse::ddl::{create_bookkeeping, migrate};
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::history::History;
use tidemark_schemas::clickhouse::views::{View, Views};
use tidemark_schemas::evolve::{Evolution, Owed, rebuild_mend};
use tidemark_schemas::fit::Fit;
use tidemark_schemas::postgres::ddl;
use tidemark_schemas::postgres::outbox::Outbox;
use tidemark_schemas::spec::{OutboxSpec, StreamSpec};

use super::locks::retrying;
use super::probes::probe_rows;
use super::stream::{Wanted, remove_stream};
use super::{Report, Reporter, Request, absence, triggers};
use crate::context::Context;
use crate::matching::Expansion;
use crate::pipeline::PipelineState;
use crate::store::{Store, Transaction};
use crate::streams::StreamState;

/// A table that a pattern matches gets one partition if it is expected to have fewer rows.
const SMALL_ROWS: u64 = 100_000;

pub struct Planned {
    pub(super) wanted: Wanted,
    pub binding: Binding,
    is_small: bool,
}

pub struct Plan<'a> {
    pub(super) context: &'a Context,
    pub(super) store: &'a Store,
    pub(super) request: &'a Request,
    pub(super) pipeline: Option<PipelineState>,
    pub(super) installed: Vec<StreamState>,
    /// All that the file asks for.
    pub specs: Vec<StreamSpec>,
    pub(super) streams: Vec<Planned>,
    /// Why each of the others cannot be set up. Only a pattern asks for them, so they do not hold up the rest.
    pub refused: Vec<Error>,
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
        let pipeline = store.installed().await?;
        store.pending_migrations().await?;
        let installed = if pipeline.is_some() { store.streams().await? } else { Vec::new() };
        if let Some(pipeline) = pipeline.as_ref().filter(|it| !installed.is_empty() || it.intent.epoch > 0) {
            store.check_places(pipeline)?;
        }
        let Expansion { specs, warnings } = store.expand(&context.config, &installed).await?;
        warnings.into_iter().map(Report::Warning).for_each(report);
        if let Some(unknown) =
            request.rebuild.iter().find(|name| !specs.iter().any(|spec| spec.name == **name))
        {
            return Err(Error::refused(
                format!("--rebuild names {unknown:?}, which is not a stream in the file"),
                "check its spelling",
            ));
        }
        let (streams, refused) = Default::default();
        let mut plan = Self { context, store, request, pipeline, installed, specs, streams, refused };
        let outbox = plan.adopted_outbox().await?;
        let (mut rebuilds, mut unfollowed) = (request.rebuild.clone(), None);
        for (place, spec) in plan.specs.iter().enumerate() {
            report(Report::Progress("checking tables", place, plan.specs.len()));
            match Box::pin(plan.plan_stream(spec, outbox.as_ref(), under_way, report)).await {
                Ok(planned) => plan.streams.push(planned),
                Err(error) if spec.is_implied() && !error.is_servers() => {
                    plan.refused.push(error.of_stream(&spec.name))
                }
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
            outbox.page(&plan.bindings().collect::<Vec<_>>())?;
        }
        Ok(plan)
    }

    pub(super) fn installed(&self, stream: &str) -> Option<&StreamState> {
        self.installed.iter().find(|state| state.binding.name() == stream)
    }

    async fn bind(&self, wanted: &Wanted) -> Result<Evolution> {
        let installed = self.installed(wanted.name());
        wanted
            .bind(self.store, installed, installed.map_or(0, |state| state.binding.source.outbox_file), 0)
            .await
    }

    async fn plan_stream(
        &self,
        spec: &StreamSpec,
        outbox: Option<&Outbox>,
        under_way: &[Table],
        report: Reporter,
    ) -> Result<Planned> {
        let (store, request, installed) = (self.store, self.request, self.installed(&spec.name));
        let mut wanted = Wanted::find(store, spec, outbox.is_none()).await?;
        wanted.starts = match installed {
            Some(state) => self.next_generation(&wanted, &state.binding, under_way, report).await,
            None => Some(1),
        };
        let evolution = match self.bind(&wanted).await {
            // Nobody has chosen its key, and the old rows serve until the new ones are verified.
            Err(error) if error.problem.needs_rebuild && spec.is_implied() => {
                wanted.starts = installed.map(|state| state.binding.schema.generation + 1);
                self.bind(&wanted).await?
            }
            evolution => evolution?,
        };
        let binding = evolution.binding.clone();
        let probe = async |transaction: &Transaction<'_>| probe_rows(transaction, &binding).await;
        // A lock on a table that needs nothing must not hold up the work on another.
        let is_unchanged = installed.is_some_and(|state| state.binding == binding);
        if !is_unchanged || store.lockers([&binding]).await?.of(&binding).is_none() {
            retrying(store, &binding.source.table.sql_name(), request.timeout, probe).await?;
        }
        absence::check_zone(store, &binding).await?;
        if let Some(state) = installed.filter(|_| wanted.starts.is_none() && !request.allow_deletes) {
            absence::brake(
                store,
                &state.binding,
                &evolution,
                self.context.config.reconciler.max_delete_share,
            )
            .await?;
        }
        if let Some(outbox) = outbox {
            store.probe_queue(outbox, &binding).await?;
        }
        let is_small = spec.is_implied()
            && !is_unchanged
            && binding.source.table.kind == 'r'
            && store.estimate_rows(&binding, None).await.is_ok_and(|rows| rows < SMALL_ROWS);
        Ok(Planned { wanted, binding, is_small })
    }

    /// The generation that a rebuild starts, unless none is asked for, `--once` has already made it, or one that
    /// fits the file is under way.
    async fn next_generation(
        &self,
        wanted: &Wanted,
        binding: &Binding,
        under_way: &[Table],
        report: Reporter,
    ) -> Option<u32> {
        self.request.rebuild.iter().find(|name| *name == binding.name())?;
        if under_way.iter().any(|table| **table.schema() == binding.schema) && self.bind(wanted).await.is_ok()
        {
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

    /// Kafka and ClickHouse may remember generations, and archives, that PostgreSQL does not.
    pub(super) async fn remember(&mut self, control: &ControlRecords, tables: &[Table]) -> Result<()> {
        for mut planned in std::mem::take(&mut self.streams) {
            let (wanted, name) = (&mut planned.wanted, planned.binding.name().to_owned());
            let stored = tables.iter().filter(|table| table.stream() == name).map(|table| &**table.schema());
            let known = stored.chain(control.latest(&name)).max_by_key(|schema| schema.rank());
            wanted.starts =
                wanted.starts.map(|generation| generation.max(known.map_or(0, |it| it.generation) + 1));
            wanted.asked.known = known
                .filter(|known| {
                    known.has_archive() || known.serving.is_archiving || wanted.asked.spec.archives()
                })
                .cloned();
            if wanted.asked.known.is_some() {
                match self.bind(wanted).await.map_err(|error| error.of_stream(&name)) {
                    Err(error) if wanted.asked.spec.is_implied() && !error.is_servers() => {
                        self.refused.push(error);
                        continue;
                    }
                    evolution => planned.binding = evolution?.binding,
                }
            }
            self.streams.push(planned);
        }
        Ok(())
    }

    /// Those that have yet to be made, if the broker would make them.
    pub async fn missing_topics(&self, kafka: &Kafka) -> Result<NewTopics> {
        let small = self.streams.iter().filter(|planned| planned.is_small);
        let small: Vec<_> = small.map(|planned| kafka.names().topic_of(&planned.binding.schema)).collect();
        let topics = kafka.topics(self.bindings().map(|binding| &binding.schema));
        Ok(kafka.plan_topics(&topics, &self.context.config).await?.with_small(&small))
    }

    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.streams.iter().map(|planned| &planned.binding)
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
        let is_wanted = |name: &str| self.specs.iter().any(|spec| spec.name == name);
        self.installed.iter().map(|state| &state.binding).filter(move |binding| !is_wanted(binding.name()))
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
        for Planned { wanted, binding, .. } in &self.streams {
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

    /// The trigger and the stream's state commit together, so no captured change is without its stream. `published`
    /// is the last manifest's watermark, which may be an earlier installation's.
    pub(super) async fn install_stream(
        &self,
        place: usize,
        outbox: &Outbox,
        published: Seq,
    ) -> Result<String> {
        let Planned { wanted, binding: planned, .. } = &self.streams[place];
        for stray in wanted.strays(self.store, planned).await? {
            stray
                .run(self.store, self.request.timeout)
                .await
                .map_err(|error| error.of_stream(planned.name()))?;
        }
        let install = async |store: &Transaction<'_>| {
            let installed = store.streams_named(Some(wanted.name())).await?.pop();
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
                evolution.binding.is_rebuilt = self.request.rebuild.contains(&wanted.asked.spec.name);
            }
            let is_narrowed =
                installed.as_ref().is_some_and(|state| !evolution.binding.has_absence_of(&state.binding));
            for owed in evolution.owed.iter_mut().filter(|_| is_narrowed && self.request.allow_deletes) {
                if let Owed::Resync { explained, .. } = owed {
                    *explained = true;
                }
            }
            if evolution.owes_fill() {
                store.outlast_batches().await?;
            }
            match installed.filter(|_| wanted.starts.is_none()) {
                None => store.start_stream(&evolution.binding).await.map(|()| "first load pending"),
                Some(state) if state.binding == evolution.binding && sql.is_empty() => Ok("up to date"),
                Some(state) if store.save(state.revision, &evolution, outbox).await? => {
                    Ok(if evolution.is_rebuild() { "first load pending" } else { "updated" })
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
            self.store.names.topic_of(&planned.schema)
        ))
    }

    pub(super) async fn remove_stream(&self, binding: &Binding) -> Result<String> {
        remove_stream(self.store, binding, self.request.timeout).await?;
        let done = if binding.spec.is_implied() { "retired" } else { "removed" };
        let kept = if self.request.drop_data {
            ""
        } else if binding.schema.has_archive() {
            "; its archived rows stay in its own views, and no other stream gets them"
        } else {
            "; its topic and its table stay until `tidemark init --drop-data`"
        };
        Ok(format!("stream {}: {done}{kept}", binding.name()))
    }
}
