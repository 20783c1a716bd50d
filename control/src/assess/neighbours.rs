//! Capture that another pipeline has left on this one's tables, as after a change of `name`.

use tidemark_connect::Result;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::postgres::ident;

use crate::store::Store;
use crate::survey::Survey;

/// A pipeline whose state this role may not read is somebody else's to watch.
const NEIGHBOURS: &str = "SELECT n.nspname::text, min(t.tgrelid::regclass::text) FROM pg_trigger t \
     JOIN pg_proc f ON f.oid = t.tgfoid JOIN pg_namespace n ON n.oid = f.pronamespace \
     JOIN pg_class state ON state.relnamespace = n.oid AND state.relname = 'pipeline' \
     WHERE t.tgrelid = ANY ($1) AND starts_with(n.nspname, 'tidemark_') AND n.nspname <> $2 AND t.tgenabled <> 'D' \
     AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(state.oid, 'SELECT') GROUP BY n.nspname";

impl Store {
    /// Each pipeline that has a trigger on one of the surveyed tables, and no producer.
    pub async fn abandoned_capture(&self, survey: &Survey) -> Result<Vec<Problem>> {
        let tables: Vec<u32> =
            survey.streams.iter().map(|stream| stream.current().source.table.oid).collect();
        let mut problems = Vec::new();
        for row in self.query(NEIGHBOURS, &[&tables, &self.names.postgres_schema()]).await? {
            let (schema, table): (&str, &str) = (row.get(0), row.get(1));
            let is_led =
                format!("SELECT FROM {}.pipeline WHERE lease_until > clock_timestamp()", ident(schema));
            if self.optional(&is_led, &[]).await?.is_none() {
                let name = schema.strip_prefix("tidemark_").unwrap_or(schema);
                problems.push(Problem::new(
                    format!("pipeline {name:?} also captures {table}, and no producer drains its outbox"),
                    format!(
                        "start its stages, or run `tidemark uninstall` with a file that has name = {name:?}"
                    ),
                ));
            }
        }
        Ok(problems)
    }
}
