//! `check`: tests each connection, right and assumption, and goes on past a failure as far as it can.

use std::process::ExitCode;
use std::time::Duration;

use tidemark_connect::clickhouse::{Abilities, ClickHouse, Replicas};
use tidemark_connect::config::Config;
use tidemark_connect::kafka::{Kafka, PartitionReader, REQUEST_TIMEOUT};
use tidemark_connect::{Error, Result};
use tidemark_control::assess::Assessor;
use tidemark_control::setup::{Plan, Request, exposure, probes, row_limit};
use tidemark_control::{Context, Store, Survey, tables};
use tidemark_producer::Registry;
use tidemark_rules::verdict::State;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::clickhouse::dialect::NARROW_YEARS;
use tidemark_schemas::stream::StreamSchema;

use crate::output::{self, NO};

#[derive(Default)]
struct Checklist {
    failures: usize,
    /// What passes is not shown.
    is_terse: bool,
}

/// With more streams, only those that fail get lines of their own.
const FEW_STREAMS: usize = 10;

impl Checklist {
    fn record<T>(&mut self, what: &str, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) if self.is_terse => {}
            Ok(_) => output::line(format_args!("ok    {what}")),
            Err(Error { problem, .. }) => {
                self.failures += 1;
                output::line(format_args!("FAIL  {what}: {}\n      hint: {}", problem.cause, problem.mend));
            }
        }
        outcome.ok()
    }

    /// For what works as it is, and may surprise. It does not change the exit code.
    fn warn(&self, problem: Option<Problem>) {
        if let Some(Problem { cause, mend, .. }) = problem {
            output::line(format_args!("warn  {cause}\n      hint: {mend}"));
        }
    }
}

pub async fn run(context: &Context) -> Result<ExitCode> {
    let mut list = Checklist::default();
    list.record("the configuration file", Ok(()));
    let request = Request { timeout: Duration::from_secs(5), ..Request::default() };
    let (mut survey, mut plan, mut is_new) = (None, None, false);
    let store =
        list.record("PostgreSQL answers, is a primary, and is version 14 or later", context.store().await);
    if let Some(store) = &store {
        list.warn(exposure::publication(store).await.ok().flatten().map(|(problem, _)| problem));
        match store.installed().await {
            Ok(None) => (is_new, plan) = (true, before_init(&mut list, context, store, &request).await),
            _ => survey = Box::pin(installed(&mut list, context, store)).await,
        }
        if survey.as_ref().is_some_and(|survey| context.unapplied_edit(survey).is_some()) {
            plan = planned(&mut list, "the edited file can be installed", context, store, &request).await;
        }
    }
    let kafka = kafka(&mut list, context, survey.as_ref(), plan.as_ref()).await;
    let schemas: Vec<_> = match (&plan, &survey) {
        (Some(plan), _) => plan.bindings().map(|binding| binding.schema.clone()).collect(),
        (_, survey) => {
            survey.iter().flat_map(|it| &it.streams).map(|it| it.current().schema.clone()).collect()
        }
    };
    let clickhouse = clickhouse(&mut list, context, survey.as_ref(), &schemas).await;
    if let (Some(store), Some(kafka), Some(clickhouse)) = (&store, &kafka, &clickhouse)
        && (is_new || survey.is_some())
    {
        let outcome = Box::pin(probes::ownership(store, &context.config, kafka, clickhouse)).await;
        list.record("the topics and the ClickHouse tables are not another database's", outcome);
    }
    if survey.is_some() && clickhouse.is_some() && kafka.is_some() {
        Box::pin(verdict(&mut list, context)).await;
    }
    if let Some(registry) = Registry::from_environment().transpose() {
        list.record("the schema registry answers", async { registry?.check().await }.await);
    }
    match (list.failures, survey) {
        (0, Some(_)) => output::line("all is in order"),
        (0, None) => output::line("all is in order for `tidemark init`, which has not been run yet"),
        (failures, _) => output::line(format_args!("{failures} failed")),
    }
    Ok(ExitCode::from(if list.failures > 0 { NO } else { 0 }))
}

/// What `init` would do, with a line for each thing that it would refuse.
async fn planned<'a>(
    list: &mut Checklist,
    what: &str,
    context: &'a Context,
    store: &'a Store,
    request: &'a Request,
) -> Option<Plan<'a>> {
    match Box::pin(Plan::new(context, store, request, &[], drop)).await {
        Ok(plan) if !plan.refused.is_empty() => {
            plan.refused.iter().for_each(|error| _ = list.record::<()>(what, Err(error.clone())));
            Some(plan)
        }
        plan => list.record(what, plan),
    }
}

async fn before_init<'a>(
    list: &mut Checklist,
    context: &'a Context,
    store: &'a Store,
    request: &'a Request,
) -> Option<Plan<'a>> {
    let plan = planned(list, "the tables can be read and have usable keys", context, store, request).await;
    list.record("the pipeline's schema can be created", probes::may_install(store).await);
    plan.iter().flat_map(Plan::bindings).for_each(|binding| list.warn(exposure::policy(binding)));
    plan
}

async fn installed(list: &mut Checklist, context: &Context, store: &Store) -> Option<Survey> {
    let survey = list.record("the pipeline's state can be read", store.survey().await)?;
    list.record(
        "what is installed is what the file says",
        context.unapplied_edit(&survey).map_or(Ok(()), |problem| Err(problem.into())),
    );
    list.record(
        "the outbox's sequence is logged, with CACHE 1, INCREMENT 1 and NO CYCLE",
        store.check_outbox(&survey.outbox).await,
    );
    list.record(
        "the role may keep the pipeline's state and the outbox",
        probes::rights(store, &survey).await,
    );
    if survey.outbox.mapping.is_none() {
        list.record("capture is this release's", probes::capture(store, &survey).await);
        list.warn(probes::unreadable_sequences(store).await.ok().flatten());
    }
    store.abandoned_capture(&survey).await.into_iter().flatten().for_each(|problem| list.warn(Some(problem)));
    let mut fit = 0;
    list.is_terse = survey.streams.len() > FEW_STREAMS;
    for stream in &survey.streams {
        let failures = list.failures;
        let (binding, name) = (stream.current(), stream.binding().name());
        let problem =
            stream.blocked().cloned().or_else(|| Some(binding.warnings().into_iter().next()?.problem));
        list.record(
            &format!("stream {name} fits its table, and its changes are captured"),
            problem.map_or(Ok(()), |problem| Err(problem.into())),
        );
        if let Some((_, lock)) = store.lockers([binding]).await.ok().and_then(|lockers| lockers.of(binding)) {
            list.warn(Some(Problem::new(
                format!("stream {name} cannot be tried now: {}", lock.cause),
                lock.mend,
            )));
        } else if stream.blocked().is_none() {
            let probe = async {
                probes::probe_rows(store, binding).await?;
                store.probe_queue(&survey.outbox, binding).await
            };
            list.record(&format!("stream {name} can be read in full, and queued"), probe.await);
        }
        list.warn(exposure::policy(binding));
        if let Some(role) = binding.spec.search.as_ref().and_then(|search| search.guard_role.as_ref()) {
            let what = format!("policies can apply to the guard of stream {name}");
            list.record(&what, probes::guard(store, binding, role).await);
        }
        fit += usize::from(list.failures == failures);
    }
    if std::mem::take(&mut list.is_terse) {
        list.record(
            &format!("{fit} streams fit their tables, are captured, and can be read and queued"),
            Ok(()),
        );
    }
    Some(survey)
}

/// `None` if it does not answer.
async fn kafka(
    list: &mut Checklist,
    context: &Context,
    survey: Option<&Survey>,
    plan: Option<&Plan<'_>>,
) -> Option<Kafka> {
    let reached = async {
        let kafka = context.kafka()?;
        kafka.check_abilities().await?;
        kafka.blocking(Kafka::history).await.map(|_| kafka)
    };
    let kafka = list.record("Kafka answers, and has transactions", reached.await)?;
    let config = &context.config;
    if let Some(plan) = plan {
        let missing = list.record("the topics can be created", plan.missing_topics(&kafka).await);
        list.warn(row_limit(missing.and_then(|missing| missing.max_record_bytes()), config));
    }
    if let Some(survey) = survey {
        topics(list, &kafka, survey, config).await;
    }
    Some(kafka)
}

async fn topics(list: &mut Checklist, kafka: &Kafka, survey: &Survey, config: &Config) -> Option<()> {
    let topics = kafka.topics(survey.schemas());
    let inspection = list
        .record("the topics exist, with the right cleanup policies", kafka.inspect_topics(&topics).await)?;
    list.record("the control topics are as durable as the data", inspection.check_control_topics());
    list.warn(inspection.check_survival().err().map(|error| error.problem));
    list.warn(row_limit(inspection.max_record_bytes(), config));
    let ended = |kafka: &Kafka| PartitionReader::new(kafka)?.check_transactions_end(REQUEST_TIMEOUT);
    list.record("no transaction hangs", kafka.blocking(ended).await)
}

fn narrow_years(server: &Abilities, schemas: &[StreamSchema]) -> Option<Problem> {
    let exposed = schemas.iter().flat_map(|schema| {
        let columns = schema
            .columns()
            .filter(|c| c.kind().has_year() && !schema.serving.clamp_dates.contains(&c.field));
        columns.map(|column| format!("{}.{}", schema.stream, column.name))
    });
    let exposed: Vec<String> = exposed.filter(|_| !server.dialect().has_all_years).collect();
    let (named, more) = exposed.split_at(exposed.len().min(5));
    let more = if more.is_empty() { String::new() } else { format!(" or {} more columns", more.len()) };
    (!named.is_empty()).then(|| {
        Problem::new(
            format!(
                "ClickHouse {} shows only the years {NARROW_YEARS}, so a row with another in {}{more} is parked",
                server.version,
                named.join(", ")
            ),
            "if a column has such dates, as 9999-12-31 for \"never\", list it in its stream's `clamp_dates`, or upgrade ClickHouse",
        )
    })
}

/// `None` if it does not answer.
async fn clickhouse(
    list: &mut Checklist,
    context: &Context,
    survey: Option<&Survey>,
    schemas: &[StreamSchema],
) -> Option<ClickHouse> {
    let reached = async {
        let clickhouse = context.clickhouse()?;
        Ok((clickhouse.abilities().await?, clickhouse))
    };
    let (server, clickhouse) =
        list.record("ClickHouse answers, and is version 24.8 or later", reached.await)?;
    list.warn(narrow_years(&server, schemas));
    let what = match clickhouse.names.cluster() {
        Some(_) => "the database and the profile fit, and the cluster is one shard that shares its tables",
        None => "the database and the profile fit, and the tables need no cluster",
    };
    let fit = async {
        clickhouse.check_server(Replicas::All).await?;
        Ok([clickhouse.quorum_warning().await?, clickhouse.why_views_stay_invoker().await?])
    };
    list.record(what, fit.await).into_iter().flatten().for_each(|warning| list.warn(warning));
    let names: Vec<&str> = context
        .config
        .streams
        .iter()
        .map(|spec| &*spec.name)
        .chain(schemas.iter().map(|it| &*it.stream))
        .collect();
    list.record("no other table has a stream's name", clickhouse.check_names_are_free(&names).await);
    let Some(survey) = survey else { return Some(clickhouse) };
    let tables = async {
        let all = clickhouse.tables().await?;
        for table in all.iter().filter(|table| table.is_replaced()) {
            list.warn(Some(Problem::new(
                format!("table {} was replaced by a rebuild, and is still there", table.queries.table()),
                "a running sink drops it, unless something of yours depends on it; the sink's log names that",
            )));
        }
        let tables = tables::current(all, survey);
        if tables.len() < survey.streams.len() {
            return Err(Error::refused("a stream has no table", "run `tidemark init`"));
        }
        for table in &tables {
            table.check_intact()?;
            clickhouse.insert(&table.queries.insert(), [table.layout().header().into()]).await?;
        }
        clickhouse.books().await?;
        clickhouse.wrong_rollups(&tables).await
    };
    let outcome = tables.await;
    let rollups = list.record("the tables exist, keep their tombstones, and may be inserted into", outcome);
    rollups.into_iter().flatten().for_each(|problem| list.warn(Some(problem)));
    Some(clickhouse)
}

/// A copy that is only behind is no failure.
async fn verdict(list: &mut Checklist, context: &Context) {
    let assessment = async { Assessor::new(context).await?.assess_settled().await }.await;
    let first = assessment.map(|seen| seen.findings.into_iter().next());
    match first {
        Ok(Some(finding)) if finding.reason.state() == State::Behind => {
            let Problem { cause, mend, .. } = finding.problem;
            list.warn(Some(Problem::new(format!("the copy is behind: {cause}"), mend)));
        }
        Ok(Some(finding)) => _ = list.record::<()>("the copy is whole", Err(finding.problem.into())),
        outcome => _ = list.record("the copy is whole", outcome),
    }
}
