//! A stream's `where`. The trigger tests it too, so that the key of a row which is left out is never queued.

use serde::{Deserialize, Serialize};

use crate::binding::{Binding, Problem, RUN_INIT};
use crate::source::Relation;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// As PostgreSQL prints it for a path with `pg_catalog` alone.
    pub sql: String,
    /// The table's columns that it reads.
    pub columns: Vec<String>,
}

impl Filter {
    /// Refuses a table in which those names no longer stand for the columns that they did in `before`.
    pub(crate) fn check_names(&self, before: &Relation, now: &Relation) -> Result<(), Problem> {
        let keeps_name = |name: &&String| {
            before
                .column(name)
                .and_then(|column| now.successor(before, column))
                .is_some_and(|it| it.name == **name)
        };
        self.columns.iter().find(|name| !keeps_name(name)).map_or(Ok(()), |name| {
            Err(Problem::new(
                format!("`where` reads column {name:?} of {now}, which was renamed or dropped"),
                format!("correct `where`, then {RUN_INIT}"),
            ))
        })
    }
}

impl Binding {
    /// Refuses a `where` that the trigger and a reader might not agree on.
    pub(crate) fn check_filter(&self) -> Result<(), Problem> {
        let Some(filter) = &self.filter else { return Ok(()) };
        if self.captured.is_empty() {
            return Err(Problem::new(
                "`where` needs Tidemark's own trigger, since an adopted outbox has the keys of the other rows too",
                "remove it, and have the application queue only those rows",
            ));
        }
        for column in filter.columns.iter().filter_map(|name| self.source.table.column(name)) {
            let flaw = if column.inputs.has_expression() {
                "is virtual, so that no trigger can read it"
            } else if self.source.view.as_ref().is_some_and(|view| !self.passes_on(view, column)) {
                "the view does not pass on as it is"
            } else {
                continue;
            };
            let cause = format!("`where` reads column {:?}, which {flaw}", column.name);
            return Err(Problem::new(cause, "write it in terms of other columns"));
        }
        Ok(())
    }

    /// A condition on a row of the relation, which is never NULL.
    pub(crate) fn passes(&self) -> String {
        self.filter.as_ref().map_or("true".to_owned(), |filter| format!("({}) IS TRUE", filter.sql))
    }
}
