//! The vector arm. It is exact, unless the stream has a vector index and the scope is large.

use serde::Deserialize;
use tidemark_schemas::clickhouse::{derived, ident};
use tidemark_schemas::derived::Directions;
use tidemark_schemas::stream::Column;

use crate::Result;
use crate::parameters::Parameters;
use crate::query::{Candidate, PATIENCE, Rows, Selection};

/// Below this many stored rows, a scope is quickly read whole.
const MIN_INDEXED_ROWS: u64 = 20_000;
/// The most that ClickHouse takes from its index.
const MAX_NEIGHBOURS: u64 = 1000;

impl Rows<'_> {
    /// A row whose vector is absent, of another length or without a direction is passed over.
    fn by_cosine(&self, column: &Column, vector: &[f32], limit: usize) -> (Selection, String) {
        let mut selection = Selection { limit, reads: vec![column.field.clone()], ..self.everything() };
        let numbers: Vec<_> = vector.iter().map(|number| format!("{number:e}")).collect();
        // It makes ClickHouse reckon in Float64, where no square of a Float32 overflows or vanishes.
        let query = selection.parameters.bind("Array(Float64)", format!("[{}]", numbers.join(",")));
        // Resized, because ClickHouse may measure a row before it has applied the condition on its length.
        let stored = format!("arrayResize({}, {})", derived::numbers(column), vector.len());
        // Rounding can take a distance below 0.
        selection.score = Some(format!("1 - abs(cosineDistance({stored}, {query}))"));
        selection.conditions = vec![
            format!("length({}) = {}", ident(&column.field), vector.len()),
            "isFinite(_x__score)".to_owned(),
        ];
        (selection, query)
    }

    /// How many of the whole table's nearest rows should have `limit` of the scope's among them, if the index is worth asking.
    async fn neighbours_needed(&self, limit: usize) -> Result<Option<u64>> {
        #[derive(Deserialize)]
        struct Stored {
            _x_ours: u64,
            _x_all: u64,
        }
        let stream = self.scope.stream();
        let index = derived::vector_index(stream.schema(), stream.table.layout().dialect());
        if self.at.is_some() || !index.is_some_and(|index| stream.table.has_index(&index)) {
            return Ok(None);
        }
        let (table, mut parameters) = (stream.table.queries.table(), Parameters::new(&stream.table));
        let sql = format!(
            "SELECT count() AS _x_ours, (SELECT count() FROM {table}) AS _x_all FROM {table} WHERE {}",
            self.scope.predicate(&mut parameters)
        );
        let Stored { _x_ours: ours, _x_all: all } =
            self.clickhouse.bound_one(&sql, &parameters.0, PATIENCE).await?;
        // With room for versions that have been replaced, and for chance.
        let needed = (2 * limit as u64 + 16).saturating_mul(all) / ours.max(1);
        Ok(Some(needed).filter(|needed| ours >= MIN_INDEXED_ROWS && *needed <= MAX_NEIGHBOURS))
    }

    /// Also says whether a nearer row may be missing.
    ///
    /// The index knows neither scopes nor versions, so it only proposes keys. Their newest versions are then scored as any others.
    pub async fn nearest(
        &self,
        column: &Column,
        vector: &[f32],
        limit: usize,
        is_exact: bool,
    ) -> Result<(Vec<Candidate>, bool)> {
        if !is_exact && let Some(neighbours) = self.neighbours_needed(limit).await? {
            let (queries, (selection, query)) =
                (&self.scope.stream().table.queries, self.by_cosine(column, vector, limit));
            let on_key = Some(format!(
                "({0}) IN (SELECT {0} FROM {1} ORDER BY cosineDistance({2}, {query}) LIMIT {neighbours} \
                 SETTINGS max_limit_for_vector_search_queries = {MAX_NEIGHBOURS})",
                queries.key(),
                queries.table(),
                Directions::COLUMN
            ));
            let found = self.select(Selection { on_key, ..selection }).await?;
            if found.len() == limit {
                return Ok((found, true));
            }
        }
        Ok((self.select(self.by_cosine(column, vector, limit).0).await?, false))
    }

    /// A row that has a vector, and one of this length if there is any.
    pub async fn with_vector(&self, column: &Column, length: usize) -> Result<Option<Candidate>> {
        let field = ident(&column.field);
        let (conditions, score) =
            (vec![format!("notEmpty({field})")], Some(format!("length({field}) = {length}")));
        Ok(self.select(Selection { conditions, score, limit: 1, ..self.everything() }).await?.pop())
    }
}
