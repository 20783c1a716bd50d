//! Says where the application's data goes, before it does.

use std::time::SystemTime;

use tidemark_connect::Result;
use tidemark_connect::kafka::Kafka;
use tidemark_schemas::binding::{Binding, Problem};
use tidemark_schemas::postgres::ident;

use super::{Plan, Report, Reporter};
use crate::secrets::secrets;
use crate::store::Store;

const PUBLICATION: &str = "SELECT pubname::text, EXISTS (SELECT FROM pg_replication_slots \
     WHERE database = current_database() AND plugin = 'pgoutput') FROM pg_publication WHERE puballtables LIMIT 1";

/// A publication that takes in Tidemark's tables, and whether it may have a subscriber.
pub async fn publication(store: &Store) -> Result<Option<(Problem, bool)>> {
    Ok(store.optional(PUBLICATION, &[]).await?.map(|row| {
        let cause = format!(
            "publication {} is FOR ALL TABLES, so it has those of schema {} too, and a PostgreSQL subscriber stops \
             at a table that it lacks",
            ident(row.get(0)),
            store.schema
        );
        let mend = "publish a list of tables instead, or see \"Logical replication\" in docs/application.md";
        (Problem::new(cause, mend), row.get(1))
    }))
}

pub fn policy(binding: &Binding) -> Option<Problem> {
    let (stream, table) = (binding.name(), &binding.source.secured_tables().next()?.1.name);
    let search = binding.spec.search.as_ref().filter(|search| !search.ignore_policies);
    let mend = match search.filter(|search| !search.guard || search.guard_role.is_none()) {
        Some(_) => {
            "search needs `guard_role`, with the guard on, or `ignore_policies = true`; also limit who may read them"
        }
        None => "limit who may read them, or put a row policy on the ClickHouse view",
    };
    let cause = format!(
        "stream {stream}: {table} has row-level security, but its topic and its copy have every row and no policy"
    );
    Some(Problem::new(cause, mend))
}

/// The names of the columns that `binding` carries and `other` does not.
fn carried_only_by<'a>(binding: &'a Binding, other: Option<&Binding>) -> Vec<&'a str> {
    let is_same_generation = other.is_some_and(|other| other.schema.generation == binding.schema.generation);
    let is_shared = |field: &str, name: &str| {
        let mut columns = other.iter().flat_map(|other| other.schema.columns());
        columns.any(|column| if is_same_generation { column.field == field } else { column.name == name })
    };
    let columns = binding
        .schema
        .columns()
        .filter(|column| !column.is_shape && column.attribute > 0 && !is_shared(&column.field, &column.name));
    columns.map(|column| column.name.as_str()).collect()
}

fn listed(columns: &[&str]) -> String {
    columns.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ")
}

pub(super) async fn announce(plan: &Plan<'_>, kafka: &Kafka, report: Reporter) -> Result<()> {
    let mut suspects = Vec::new();
    for binding in plan.bindings() {
        let stream = binding.name();
        let installed = plan.installed.iter().map(|state| &state.binding).find(|old| old.name() == stream);
        let added = carried_only_by(binding, installed);
        if !added.is_empty() {
            report(Report::Note(format!("stream {stream}: starts to export {}", listed(&added))));
        }
        if binding.spec.is_implied() {
            let new = secrets(binding).filter(|name| added.contains(&name.as_str()));
            suspects.extend(new.map(|name| format!("{}.{name}", binding.source.table.name)));
        }
        let removed = installed.map_or(Vec::new(), |installed| carried_only_by(installed, Some(binding)));
        if !removed.is_empty() {
            let topic = kafka.names().topic_of(&installed.unwrap_or(binding).schema);
            let until = match kafka
                .longest_stay(&topic)
                .await?
                .and_then(|stay| SystemTime::now().checked_add(stay))
            {
                Some(time) => format!("until {} at the latest", humantime::format_rfc3339_seconds(time)),
                None => "for good, since it has no limit on their age".to_owned(),
            };
            report(Report::Note(format!(
                "stream {stream}: stops exporting {}; topic {topic} keeps the earlier events {until}",
                listed(&removed)
            )));
        }
        policy(binding).into_iter().for_each(|problem| report(Report::Warning(problem)));
    }
    if !suspects.is_empty() {
        report(Report::Warning(Problem::new(
            format!("a pattern exports columns whose names look like secrets: {suspects:?}"),
            "if they are, add them to `exclude` and run this again, before any stage runs if you can; `tidemark discover` writes that list",
        )));
    }
    Ok(())
}
