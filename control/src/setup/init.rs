//! `init`: brings the three servers in line with the file. It checks all that it can before it changes anything, and
//! can be repeated after a kill at any step.

use std::collections::BTreeSet;
use std::time::Duration;

use tidemark_connect::clickhouse::{ClickHouse, Table};
use tidemark_connect::kafka::{ControlRecords, Kafka, NewTopics};
use tidemark_connect::{Error, Result, failpoint};
use tidemark_rules::Seq;
use tidemark_rules::ownership::{Relation, relate};
use tidemark_schemas::binding::Binding;

use super::plan::Plan;
use super::undo::Undo;
use super::{Report, Reporter, Request, exposure, topics};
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
    Tables,
}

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
    let names: Vec<&str> = context.config.streams.iter().map(|spec| spec.name.as_str()).collect();
    let maker = clickhouse.maker().await?;
    maker.check_names_are_free(&names).await?;
    kafka.check_abilities().await?;
    let ((control, manifest), tables) = tokio::try_join!(kafka.blocking(Kafka::history), maker.tables())?;
    if !request.take_over {
        let (topics, copy) = ((&kafka, control.owner.as_ref()), (&maker, !tables.is_empty()));
        Box::pin(store.check_may_set_up(&context.config, topics, copy)).await?;
    }
    // Kafka and ClickHouse may remember generations that PostgreSQL does not.
    for (wanted, _) in &mut plan.streams {
        let stored =
            tables.iter().filter(|table| table.stream() == wanted.spec.name).map(|table| &**table.schema());
        let known = stored.chain(control.latest(&wanted.spec.name)).map(|schema| schema.generation).max();
        wanted.starts = wanted.starts.map(|generation| generation.max(known.unwrap_or(0) + 1));
    }
    let missing = kafka.plan_topics(&kafka.topics(names.iter().copied()), &context.config).await?;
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
    let undo =
        Undo::before(store, plan.streams.iter().map(|(_, binding)| binding), &plan.installed, &setup.tables)
            .await?;
    let steps = [Step::Topics(missing), Step::Bookkeeping, Step::State, Step::Owner]
        .into_iter()
        .chain((0..plan.streams.len()).map(Step::Stream))
        .chain(plan.removed().map(Step::Removal))
        .chain([Step::Tables]);
    for step in steps {
        if let Err(error) = Box::pin(setup.apply(step)).await {
            return Err(error.after_cleanup(undo.run(context, maker, request.timeout, report).await));
        }
        failpoint("after_init_step");
    }
    Box::pin(setup.drop_unwanted(&names)).await
}

impl Setup<'_> {
    async fn apply(&self, step: Step<'_>) -> Result<()> {
        let (store, config) = (self.store, &self.context.config);
        match step {
            Step::Topics(missing) => topics::provide(&self.kafka, config, missing, self.report).await?,
            Step::Bookkeeping => self.maker.ensure_bookkeeping().await?,
            Step::State => {
                self.plan.install_state().await?;
                store.check_outbox(&store.outbox(config.outbox.as_ref()).await?).await?;
            }
            Step::Owner => self.claim().await?,
            Step::Stream(place) => {
                let outbox = store.outbox(config.outbox.as_ref()).await?;
                (self.report)(Report::Done(self.plan.install_stream(place, &outbox, self.published).await?))
            }
            Step::Removal(binding) => (self.report)(Report::Done(self.plan.remove_stream(binding).await?)),
            Step::Tables => {
                let streams = store.streams().await?;
                let schemas: Vec<_> = streams.iter().map(|state| &state.binding.schema).collect();
                // A sink may have migrated them meanwhile.
                let tables =
                    tables::ensure(&self.maker, &self.maker.tables().await?, &schemas, Duration::MAX).await?;
                for (schema, table) in schemas.iter().zip(tables) {
                    table.map_err(|error| error.of_stream(&schema.stream))?;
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
        let owner = store.settle(is_successor).await?;
        if self.maker.owner().await?.as_ref() != Some(&owner) {
            self.maker.write_owner(&owner).await?;
        }
        if self.control.owner.as_ref() != Some(&owner) {
            self.kafka.blocking(move |kafka| kafka.write_owner(&owner)).await?;
        }
        Ok(())
    }

    /// With `--drop-data`, drops all that the file does not ask for and that no view reads.
    async fn drop_unwanted(&self, kept: &[&str]) -> Result<()> {
        let (kafka, maker) = (&self.kafka, &self.maker);
        if !self.request.drop_data {
            return Ok(());
        }
        for table in maker.tables().await?.iter().filter(|table| table.is_replaced()) {
            maker.drop_stream(table.stream(), table.viewed).await?;
        }
        for stream in
            known_streams(&self.control, &self.tables).into_iter().filter(|stream| !kept.contains(stream))
        {
            // The topic first: while it exists, a sink that is behind would make the table again.
            kafka.delete_topics(&[kafka.names().topic(stream)]).await?;
            maker.drop_stream(stream, None).await?;
            (self.report)(Report::Done(format!("stream {stream}: its topic and its table are gone")));
        }
        Ok(())
    }
}

/// The streams that Kafka or ClickHouse has data of. Only these are dropped, not all that shares the prefix.
pub(super) fn known_streams<'a>(control: &'a ControlRecords, tables: &'a [Table]) -> BTreeSet<&'a str> {
    let published = control.schemas.iter().map(|record| record.schema.stream.as_str());
    tables.iter().map(Table::stream).chain(published).collect()
}
