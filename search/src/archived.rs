//! For a row whose partition is gone, the copy's newest version stands in for PostgreSQL's.

use tidemark_rules::guard::Current;
use tidemark_schemas::codec::{StoredRow, cell_json};

use crate::Result;
use crate::query::{Candidate, Rows};

/// Fills in those of `current` that PostgreSQL lacks and the archive has. A candidate may be an old version, at a pin, of a
/// row that was deleted before its partition went, or erased since.
pub async fn stand_in(
    rows: Rows<'_>,
    candidates: &[Candidate],
    current: &mut [Option<Current>],
) -> Result<()> {
    let stream = rows.scope.stream();
    let is_wanted = |(candidate, current): &(&Candidate, &mut Option<Current>)| {
        current.is_none() && stream.is_archived(&candidate.key, candidate.seq)
    };
    let mut wanted: Vec<_> = candidates.iter().zip(current).filter(is_wanted).collect();
    if wanted.is_empty() {
        return Ok(());
    }
    let (table, queries) = (&stream.table, &stream.table.queries);
    let keys =
        queries.key_in(&wanted.iter().flat_map(|(candidate, _)| candidate.key.clone()).collect::<Vec<_>>());
    let temporary = stream.search.temporary.as_ref().map(|field| stream.field(field)).transpose()?;
    let each = |row: StoredRow<'_>| {
        let is_temporary = temporary.is_some_and(|(place, column)| {
            let flag = table
                .layout()
                .cells(row.content)
                .and_then(|cells| cell_json(cells[place], column.column_type));
            flag.is_ok_and(|flag| flag == true)
        });
        if let Some((candidate, current)) = wanted.iter_mut().find(|(candidate, _)| candidate.key == row.key)
        {
            let is_identical = candidate.seq == row.seq;
            let found =
                Current { is_temporary, has_changed: !is_identical, is_identical, ..Current::default() };
            **current = stream.is_archived(row.key, row.seq).then_some(found);
        }
    };
    Ok(rows.clickhouse.stored_rows(table, &queries.newest_live(&keys), each).await?)
}
