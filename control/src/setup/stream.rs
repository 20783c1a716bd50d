//! Works out what `init` has to do for one stream.

use std::collections::BTreeSet;
use std::time::Duration;

use tidemark_connect::Result;
use tidemark_rules::Seq;
use tidemark_schemas::binding::{Asked, Binding, Start};
use tidemark_schemas::evolve::Evolution;
use tidemark_schemas::postgres::ddl::{Capture, capture_function};
use tidemark_schemas::source::Source;
use tidemark_schemas::spec::StreamSpec;

use super::filter;
use super::locks::retrying;
use super::probes::has_current_function;
use super::triggers::{self, Removal};
use crate::store::{Store, Transaction};
use crate::streams::StreamState;

/// By column. A negative `n_distinct` is a share of the rows.
const ROWS_PER_VALUE: &str = "SELECT attnum, max(CASE WHEN n_distinct < 0 THEN -1 / n_distinct \
    ELSE greatest(reltuples, 1) / greatest(n_distinct, 1) END)::float8 FROM pg_class c JOIN pg_attribute a ON attrelid = c.oid \
    JOIN pg_stats s ON (schemaname, tablename, s.attname) = ($2::name, relname, a.attname) WHERE c.oid = $1 GROUP BY attnum";

/// A stream from the file, with its relations found.
pub struct Wanted {
    pub asked: Asked,
    table: u32,
    view: Option<u32>,
    captures: bool,
    /// The generation to start, unless an installed one carries on.
    pub starts: Option<u32>,
}

impl Wanted {
    pub async fn find(store: &Store, spec: &StreamSpec, captures: bool) -> Result<Self> {
        let view = match &spec.view {
            Some(view) => Some(store.find_relation(view).await?),
            None => None,
        };
        let table = store.find_relation(&spec.table).await?;
        let mut asked = Asked { spec: spec.clone(), ..Asked::default() };
        let has_key = store
            .optional("SELECT FROM pg_index WHERE indrelid = $1 AND indisprimary", &[&table])
            .await?
            .is_some();
        if spec.filter.is_some() || !has_key {
            let described = store.describe_one(table, 0).await?;
            if let Some(text) = &spec.filter {
                asked.filter = Some(filter::resolve(store, &described, text).await?);
            }
            let statistics = store.query(ROWS_PER_VALUE, &[&table, &described.schema]).await?;
            asked.rows_per_value = statistics.iter().map(|row| (row.get(0), row.get(1))).collect();
        }
        Ok(Self { asked, table, view, captures, starts: None })
    }

    pub fn name(&self) -> &str {
        &self.asked.spec.name
    }

    /// The binding that the catalog gives now.
    pub async fn bind(
        &self,
        store: &Store,
        installed: Option<&StreamState>,
        outbox_file: u32,
        since: Seq,
    ) -> Result<Evolution> {
        let function = function_of(store, self.name()).await?;
        let view = match self.view {
            Some(view) => Some(store.describe_one(view, function).await?),
            None => None,
        };
        let source = Source { table: store.describe_one(self.table, function).await?, view, outbox_file };
        let (asked, earlier) = (self.asked.clone(), installed.map(|state| &state.binding));
        Ok(match (self.starts, earlier) {
            (None, Some(earlier)) => earlier.reinit(asked, source)?,
            (generation, _) => {
                let start = Start { generation: generation.unwrap_or(1), since, captures: self.captures };
                Evolution { binding: Binding::new(asked, source, start, earlier)?, owed: Vec::new() }
            }
        })
    }

    /// A trigger stays with a table that was renamed and replaced, or that the view no longer reads.
    pub async fn strays(&self, store: &Store, binding: &Binding) -> Result<Vec<Removal>> {
        let roots = binding.joined().keys().filter_map(|oid| Some(binding.join_root(*oid)?.0)).collect();
        triggers::all_but(store, binding.name(), self.table, roots).await
    }

    /// The DDL that capture still needs. Nothing, and so no lock and no right, when it is in place.
    pub async fn capture_ddl(&self, store: &Store, binding: &Binding) -> Result<String> {
        if !self.captures {
            return Ok(String::new());
        }
        let (capture, joined) = (Capture { names: &store.names, binding }, binding.joined());
        let mut sql = String::new();
        if !has_current_function(store, binding).await? {
            sql += &capture.create_function();
        }
        if binding
            .source
            .table
            .members
            .values()
            .any(|member| member.trigger.as_ref().is_none_or(|trigger| trigger.enabled != 'A'))
        {
            sql += &capture.create_trigger();
        }
        if !sql.is_empty() {
            sql.extend(capture.create_flush_trigger());
        }
        if binding.check_joins().is_ok() {
            let lacking = joined.iter().filter(|(_, member)| !member.is_join_captured());
            let tables: BTreeSet<_> =
                lacking.filter_map(|(oid, _)| Some(&binding.join_root(*oid)?.1.name)).collect();
            sql.extend(tables.into_iter().map(|table| capture.create_join_trigger(table)));
        }
        Ok(if sql.is_empty() { sql } else { capture.lock_table() + &sql })
    }
}

/// The oid of a stream's trigger function, or 0.
pub async fn function_of(store: &Store, stream: &str) -> Result<u32> {
    Ok(store.oids("to_regproc", vec![capture_function(&store.names, stream)]).await?[0])
}

/// Takes away a stream's capture and its state.
pub async fn remove_stream(store: &Store, binding: &Binding, patience: Duration) -> Result<()> {
    let removals = triggers::all(store, binding.name()).await?;
    let Some((last, others)) = removals.split_last() else { return Ok(()) };
    for removal in others {
        removal.run(store, patience).await?;
    }
    let remove = async |transaction: &Transaction<'_>| {
        transaction.script(&last.sql).await?;
        transaction.forget_stream(binding.name()).await
    };
    retrying(store, &last.table, patience, remove).await
}
