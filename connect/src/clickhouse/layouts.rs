//! Has the server judge the SQL in a stream's layout, and finds what users have attached to the stream.

use serde::Deserialize;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::clickhouse::views::View;
use tidemark_schemas::clickhouse::{ddl, history, layout, literal, rows_table};
use tidemark_schemas::stream::StreamSchema;

use super::{ClickHouse, Table};
use crate::{Error, Result};

pub(super) const TRIAL: &str = "_tidemark_trial";

impl ClickHouse {
    /// Makes and drops an empty table for each setting, so that a refusal names its key. Call it on a [`Self::maker`].
    pub async fn try_layout(&self, schema: &StreamSchema) -> Result<()> {
        let trials = layout::trials(schema);
        if trials.is_empty() {
            return Ok(());
        }
        self.ensure_bookkeeping().await?;
        let (drop, dialect) = (ddl::drop_table(&self.names, TRIAL), self.abilities().await?.dialect());
        for (key, trial) in trials {
            self.mutate(&drop).await?;
            match self.mutate(&ddl::create_table(&self.names, TRIAL, &trial, dialect)).await {
                Err(error) if !error.is_servers() => {
                    self.mutate(&drop).await?;
                    let fields: Vec<_> = schema.key.iter().map(|column| column.field.as_str()).collect();
                    let mend = match key.as_str() {
                        "partition_by" => format!(
                            "give an expression of the columns of the key and of `order_by`: {}",
                            fields.join(", ")
                        ),
                        _ => "correct it; docs/layout.md has examples".to_owned(),
                    };
                    return Err(Error::refused(format!("`{key}` is refused: {}", error.problem.cause), mend));
                }
                outcome => outcome?,
            }
        }
        self.mutate(&drop).await
    }

    /// The incremental materialized views that users have on a stream. None of them can stay right.
    pub async fn wrong_rollups(&self, tables: &[Table]) -> Result<Vec<Problem>> {
        #[derive(Deserialize)]
        struct Dependency {
            name: String,
            dependent: String,
        }
        let sql = format!(
            "SELECT name, concat(its_database, '.', its_table) AS dependent FROM system.tables \
             ARRAY JOIN dependencies_database AS its_database, dependencies_table AS its_table WHERE database = {} ORDER BY 1, 2",
            literal(self.names.database())
        );
        let problem = |Dependency { name, dependent }| {
            let flaw = tables.iter().find_map(|table| {
                let schema = table.schema();
                if View::ALL.iter().any(|view| view.name(table.stream()) == name) {
                    return Some("which is a view and gets no inserts, so it never updates");
                }
                let is_ours = dependent == format!("{}.{}", self.names.database(), history::feed(schema));
                (!is_ours && [rows_table(schema), history::history_table(schema)].contains(&name)).then_some(
                    "which gets every version, tombstone and redelivery, so it counts rows twice; a rebuild also leaves it behind",
                )
            })?;
            Some(Problem::new(
                format!("materialized view {dependent} reads {}.{name}, {flaw}", self.names.database()),
                "make it a refreshable one over the stream's view, as in docs/queries.md#rollups",
            ))
        };
        Ok(self.rows(&sql).await?.into_iter().filter_map(problem).collect())
    }
}
