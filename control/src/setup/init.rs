//! `init`: brings the three servers in line with the file. It checks all that it can before it changes anything, and
//! can be repeated after a kill at any step.

use std::time::Duration;

use tidemark_connect::clickhouse::{ClickHouse, Table};
use tidemark_connect::kafka::{ControlRecords, Kafka, NewTopics};
use tidemark_connect::{Error, Result, failpoint};
use tidemark_rules::Seq;
use tidemark_rules::ownership::{Relation, relate};
use tidemark_rules::verdict::Reason;
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::spec::StreamSpec;

use super::plan::Plan;
use super::undo::Undo;
use super::{Report, Reporter, Request, exposure, leavings, topics};
use crate::context::Context;
use crate::ownership::Ear;
use crate::store::Store;
use crate::tables;

enum Step<'a> {
    Topics(NewTopics),
    /// It needs the rights that the streams' tables do, so a missing one shows before any capture.
    Bookkeeping,
    State,
    Owner,
    /// By its place in the plan.
    Stream(usize),
    Removal(&'a Binding),
    /// The ClickHouse tables of the next few streams, from this place.
    Tables(usize),
}

const TABLES_AT_ONCE: usize = 25;

struct Setup<'a> {
    context: &'a Context,
    request: &'a Request,
    report: Reporter,
    store: &'a Store,
    kafka: Kafka,
    maker: ClickHouse,
    plan: Plan<'a>,
    /// What Kafka and ClickHouse had at the start.
    control: ControlRecords,
    published: Seq,
    tables: Vec<Table>,
}

pub async fn init(context: &Context, request: &Request, report: Reporter) -> Result<()> {
    let (kafka, clickhouse) = (context.kafka()?, context.clickhouse()?);
    let store = &context.store().await?;
    let mut under_way = if request.rebuild.is_empty() { Vec::new() } else { clickhouse.tables().await? };
    under_way.retain(|table| table.awaits_swap() && table.check_intact().is_ok());
    let mut plan = Box::pin(Plan::new(context, store, request, &under_way, report)).await?;
    let names: Vec<&str> = plan.specs.iter().map(|spec| spec.name.as_str()).collect();
    let maker = clickhouse.maker().await?;
    maker.check_names_are_free(&names).await?;
    kafka.check_abilities().await?;
    let ((control, manifest), tables) = tokio::try_join!(kafka.blocking(Kafka::history), maker.tables())?;
    if !request.take_over {
        let (topics, copy) = ((&kafka, control.owner.as_ref()), (&maker, !tables.is_empty()));
        Box::pin(store.check_may_set_up(&context.config, topics, copy)).await?;
    }
    Box::pin(plan.remember(&control, &tables)).await?;
    topics::check_are_ours(&kafka, &plan, &control).await?;
    let missing = plan.missing_topics(&kafka).await?;
    if request.drop_data {
        leavings::check_archives(&maker, &tables, &plan.specs, request.drop_archive, report).await?;
    }
    if let Some((problem, true)) = exposure::publication(store).await?
        && plan.pipeline.is_none()
        && !request.allow_publication
    {
        let mend =
            format!("{}; if only the likes of Debezium read it, add --allow-publication", problem.mend);
        return Err(Error::refused(problem.cause, mend));
    }
    for Binding { schema, .. } in plan.bindings() {
        if !tables.iter().any(|table| **table.schema() == *schema) {
            Box::pin(maker.try_layout(schema)).await.map_err(|error| error.of_stream(&schema.stream))?;
        }
    }
    exposure::announce(&plan, &kafka, report).await?;
    let published = manifest.map_or(0, |manifest| manifest.watermark);
    let setup = Setup { context, request, report, store, kafka, maker, plan, control, published, tables };

    let (plan, maker) = (&setup.plan, &setup.maker);
    let undo = Undo::before(store, plan.bindings(), &plan.installed, &setup.tables).await?;
    let steps = [Step::Topics(missing), Step::Bookkeeping, Step::State, Step::Owner]
        .into_iter()
        .chain((0..plan.streams.len()).map(Step::Stream))
        .chain(plan.removed().map(Step::Removal))
        .chain((0..plan.streams.len()).step_by(TABLES_AT_ONCE).map(Step::Tables));
    let mut refused = plan.refused.clone();
    for step in steps {
        if let Err(error) = Box::pin(setup.apply(step, &mut refused)).await {
            // A later `init` goes on from here, and the stages already serve what is set up.
            let is_resumable = error.is_servers() && plan.specs.iter().any(StreamSpec::is_implied);
            let undone = undo.run(context, maker, request.timeout, |_| !is_resumable, report).await;
            return Err(error.after_cleanup(undone));
        }
        failpoint("after_init_step");
    }
    if request.drop_data {
        Box::pin(leavings::drop_unwanted((&setup.kafka, maker), plan, &setup.control, report)).await?;
    }
    if refused.is_empty() {
        return Ok(());
    }
    let is_refused = |name: &str| refused.iter().any(|error| error.named.stream.as_deref() == Some(name));
    undo.run(context, maker, request.timeout, is_refused, report).await?;
    Err(some_refused(refused, report))
}

/// Reports each, and gives the error that sums them up.
pub fn some_refused(refused: Vec<Error>, report: Reporter) -> Error {
    let Problem { cause, mend, .. } = refused[0].problem.clone();
    let others = refused.len() - 1;
    refused.into_iter().skip(1).map(|error| Report::Warning(error.problem)).for_each(report);
    let others = if others > 0 {
        format!(" (and {others} more that a pattern matches, above)")
    } else {
        String::new()
    };
    Error::refused(
        format!("{cause}{others}"),
        format!("{mend}; or add the table to `except`. The other tables do not wait for it"),
    )
}

impl Setup<'_> {
    /// A stream that only a pattern asks for fails alone, into `refused`.
    async fn apply(&self, step: Step<'_>, refused: &mut Vec<Error>) -> Result<()> {
        let (store, config, plan) = (self.store, &self.context.config, &self.plan);
        let mut settle = |binding: &Binding, outcome: Result<Option<String>>| match outcome {
            Err(error) if binding.spec.is_implied() && !error.is_servers() => {
                refused.push(error);
                Ok(())
            }
            outcome => outcome.map(|done| done.into_iter().map(Report::Done).for_each(self.report)),
        };
        match step {
            Step::Topics(missing) => topics::provide(&self.kafka, plan, missing, self.report).await?,
            Step::Bookkeeping => self.maker.ensure_bookkeeping().await?,
            Step::State => {
                self.plan.install_state().await?;
                store.check_outbox(&store.outbox(config.outbox.as_ref()).await?).await?;
            }
            Step::Owner => self.claim().await?,
            Step::Stream(place) => {
                (self.report)(Report::Progress("capturing tables", place, plan.streams.len()));
                let outbox = store.outbox(config.outbox.as_ref()).await?;
                settle(
                    &plan.streams[place].binding,
                    plan.install_stream(place, &outbox, self.published).await.map(Some),
                )?
            }
            Step::Removal(binding) => settle(binding, plan.remove_stream(binding).await.map(Some))?,
            Step::Tables(place) => {
                (self.report)(Report::Progress("making ClickHouse's tables", place, plan.streams.len()));
                if place == 0 {
                    // A sink may have migrated them meanwhile.
                    let (streams, listed) = (store.streams().await?, self.maker.tables().await?);
                    let schemas: Vec<_> = streams.iter().map(|state| &state.binding.schema).collect();
                    tables::prepare(&self.maker, &listed, &schemas).await?;
                }
                let mut streams = Vec::new();
                for binding in plan.bindings().skip(place).take(TABLES_AT_ONCE) {
                    streams.extend(store.streams_named(Some(binding.name())).await?);
                }
                let schemas: Vec<_> = streams.iter().map(|state| &state.binding.schema).collect();
                for (state, table) in
                    streams.iter().zip(self.maker.ensure_tables(&schemas, Duration::MAX).await?)
                {
                    settle(
                        &state.binding,
                        table.map(|_| None).map_err(|error| error.of_stream(state.binding.name())),
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Records this database as the owner: in ClickHouse before Kafka, whose owner entitles a repeat to the tables.
    async fn claim(&self) -> Result<()> {
        let (store, state) = (self.store, self.store.pipeline().await?);
        let mut is_successor = store.check_is_original(&state).await.is_err();
        if self.request.take_over && !is_successor {
            let (claimant, now) = (store.claimant(Some(&state)).await?, store.now().await?);
            let is_elsewhere = Ear::Kafka(&self.kafka, &state.installation)
                .last_beat()
                .await?
                .is_some_and(|beat| beat.server != now.server);
            is_successor =
                is_elsewhere || relate(&claimant, self.control.owner.as_ref()) != Relation::Entitled;
        }
        if is_successor {
            // The last heartbeat speaks of the predecessor, whose rows this database may lack.
            self.maker.mark_unfed(&self.tables, Reason::Lag).await?;
        }
        let owner = store.settle(is_successor).await?;
        if self.maker.owner().await?.as_ref() != Some(&owner) {
            self.maker.write_owner(&owner).await?;
        }
        if self.control.owner.as_ref() != Some(&owner) {
            self.kafka.blocking(move |kafka| kafka.write_owner(&owner)).await?;
        }
        Ok(())
    }
}
