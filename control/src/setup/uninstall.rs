//! `uninstall`. It goes by the catalog, so it works from any state, and never touches an outbox that the application writes.

use std::collections::BTreeSet;

use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::kafka::{ControlRecords, Kafka};
use tidemark_connect::{Error, Result};
use tidemark_rules::ownership::{Owner, feeds};
use tidemark_rules::verdict::Reason;
use tidemark_schemas::postgres::ddl;
use tidemark_schemas::postgres::support::CAPTURE_PREFIX;
use tidemark_schemas::records::Manifest;

use super::triggers::{self, Removal};
use super::{Report, Reporter, Request, leavings};
use crate::context::Context;
use crate::ownership::Ear;
use crate::store::Store;

const FUNCTIONS: &str =
    "SELECT proname::text FROM pg_proc WHERE pronamespace = to_regnamespace($1) ORDER BY 1";

async fn removals(store: &Store) -> Result<Vec<Removal>> {
    let mut removals = Vec::new();
    for function in store.query(FUNCTIONS, &[&store.schema]).await? {
        if let Some(stream) = function.get::<_, &str>(0).strip_prefix(CAPTURE_PREFIX) {
            removals.extend(triggers::all(store, stream).await?);
        }
    }
    removals.push(Removal { table: format!("{}.outbox", store.schema), sql: ddl::drop_schema(&store.names) });
    Ok(removals)
}

/// The transactions that a DBA would have to run.
pub async fn uninstall_sql(store: &Store) -> Result<Vec<String>> {
    Ok(removals(store).await?.into_iter().map(|removal| removal.sql).collect())
}

pub async fn uninstall(context: &Context, request: &Request, report: Reporter) -> Result<()> {
    let &Request { drop_data, drop_archive, timeout, .. } = request;
    let (store, kafka) = (context.store().await?, context.kafka()?);
    let remove_capture = async || {
        let exists = store.optional("SELECT WHERE to_regnamespace($1) IS NOT NULL", &[&store.schema]).await?;
        for removal in removals(&store).await? {
            removal.run(&store, timeout).await?;
        }
        let schema = store.names.postgres_schema();
        report(Report::Done(match exists {
            Some(_) => format!("removed the triggers and schema {schema} from PostgreSQL"),
            None => format!("this database has no schema {schema}, so nothing was removed from PostgreSQL"),
        }));
        Ok::<_, Error>(())
    };
    if !drop_data {
        // Taking the triggers off must depend on no other server.
        let owner = Box::pin(as_owner(context, &store, &kafka)).await.unwrap_or_else(|error| {
            tracing::warn!("{}; a later `init` on these topics will need --take-over", error.problem.cause);
            None
        });
        remove_capture().await?;
        // They may be another database's, and then --drop-data is refused.
        let hint = if owner.is_some() { "; --drop-data removes them" } else { "" };
        if let Some(owner) = owner {
            release(&kafka, &owner).await?;
            if let Err(error) = mark_not_fed(context, &owner).await {
                tracing::warn!(
                    "{}; `_tidemark_served` says that the copy is behind once its last heartbeat is old",
                    error.problem.cause
                );
            }
        }
        report(Report::Done(format!("the topics and the ClickHouse tables stay{hint}")));
        return Ok(());
    }

    store.installed().await?.iter().try_for_each(|state| store.check_places(state))?;
    let clickhouse = context.clickhouse()?;
    let ((control, manifest), tables) =
        tokio::try_join!(kafka.blocking(Kafka::history), clickhouse.tables())?;
    let (topics, copy) = ((&kafka, control.owner.as_ref()), (&clickhouse, !tables.is_empty()));
    Box::pin(store.check_may_set_up(&context.config, topics, copy)).await?;
    check_is_latest(&store, &kafka, &control, manifest).await?;
    leavings::check_archives(&clickhouse, &tables, &[], drop_archive, report).await?;
    let installed = if store.installed().await?.is_some() { store.streams().await? } else { Vec::new() };
    let known = leavings::known(&control, &tables).chain(installed.iter().map(|state| &state.binding.schema));
    let topics: BTreeSet<_> = kafka.topics(known).into_iter().collect();
    // First, so that a run that is cut short can be repeated without the id.
    if let Some(owner) = control.owner.as_ref().filter(|owner| owner.installation.is_some()) {
        release(&kafka, owner).await?;
    }
    remove_capture().await?;
    clickhouse.drop_everything().await?;
    kafka.delete_topics(&Vec::from_iter(topics)).await?;
    // A sink that still ran has made them again.
    if !clickhouse.tables().await?.is_empty() {
        clickhouse.drop_everything().await?;
    }
    report(Report::Done("dropped the topics and the ClickHouse tables".to_owned()));
    Ok(())
}

/// The topics' owner, if that is this database. A clone has the original's id, and must not give them up in its name.
async fn as_owner(context: &Context, store: &Store, kafka: &Kafka) -> Result<Option<Owner>> {
    let Some(state) = store.installed().await? else { return Ok(None) };
    let (control, manifest) = kafka.blocking(Kafka::history).await?;
    let is_owner = store.check_is_original(&state).await.is_ok()
        && store.check_owns_topics(Some(&state), control.owner.as_ref()).await.is_ok()
        && store.check_no_rival(Ear::Kafka(kafka, &state.installation), &context.config).await.is_ok()
        && check_is_latest(store, kafka, &control, manifest).await.is_ok();
    Ok(control.owner.filter(|owner| is_owner && owner.installation.is_some()))
}

/// A physical clone whose original is paused hears no rival, but does not know all that the original has published.
async fn check_is_latest(
    store: &Store,
    kafka: &Kafka,
    control: &ControlRecords,
    manifest: Option<Manifest>,
) -> Result<()> {
    let (Some(state), Some(manifest)) = (store.installed().await?, manifest) else { return Ok(()) };
    let is_held = control.owner.as_ref().is_some_and(|owner| owner.installation.is_some());
    let server = store.now().await?.server;
    if is_held
        && state.intent.epoch > 0
        && manifest.mark() > state.intent
        && Ear::Kafka(kafka, &state.installation).last_beat().await?.is_some_and(|beat| beat.server != server)
    {
        return Err(Error::refused(
            "another PostgreSQL server has published changes that this one does not know of",
            "if this is a clone, run `tidemark uninstall` without --drop-data; if it replaces that server, let a producer run first",
        ));
    }
    Ok(())
}

async fn mark_not_fed(context: &Context, owner: &Owner) -> Result<()> {
    let Some(clickhouse) = ClickHouse::if_configured(&context.config.names())? else { return Ok(()) };
    if clickhouse.owner().await?.is_some_and(|of_tables| feeds(owner, &of_tables)) {
        clickhouse.mark_unfed(&clickhouse.tables().await?, Reason::NotFed).await?;
    }
    Ok(())
}

/// Frees the topics for any database. Their home stays, which shows that the ClickHouse tables go with them.
async fn release(kafka: &Kafka, owner: &Owner) -> Result<()> {
    let released = Owner { installation: None, ..owner.clone() };
    kafka.blocking(move |kafka| kafka.write_owner(&released)).await
}
