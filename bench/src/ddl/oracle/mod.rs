//! Compares each stream's view with PostgreSQL, by the documentation alone.

mod archive;
mod catalog;
mod copy;
mod forms;
mod names;
mod sheet;
mod source;

use anyhow::Result;

use super::operator::Operator;
pub use archive::note_archives;
pub use catalog::Relation;
pub use names::Names;
pub use sheet::Likeness;
pub use source::fix_settings;

/// The worst of the streams.
pub async fn compare(operator: &Operator<'_>) -> Result<Likeness> {
    let (pipeline, mut worst) = (&operator.pipeline, Likeness::Equal);
    for entry in &operator.entries {
        let name = &entry.stream.name;
        let query =
            format!("SELECT * FROM {}.{name}__exact FORMAT RowBinaryWithNamesAndTypes", pipeline.name);
        let source = source::read(&pipeline.postgres, entry, &operator.names).await?;
        let likeness = match (source, pipeline.clickhouse_bytes(query.into()).await) {
            (Some(source), Ok(copy)) => {
                let mut copy = copy::decode(&copy)?;
                let lost = archive::set_aside(&pipeline.postgres, entry, &mut copy).await?;
                lost.map_or_else(|| source.sheet.compare(&copy), Likeness::Different)
            }
            (None, _) => Likeness::Different("its table is gone".to_owned()),
            (_, Err(error)) => Likeness::Different(format!("{error:#}")),
        };
        let for_querying =
            pipeline.clickhouse(&format!("SELECT * FROM {}.{name} FORMAT Null", pipeline.name)).await;
        if let Some(error) =
            for_querying.err().map(|error| format!("{error:#}")).filter(|it| !it.contains("cannot hold"))
        {
            return Ok(Likeness::Different(format!("{name}: {error}")));
        }
        match likeness {
            Likeness::Equal => {}
            Likeness::UnderFormerNames(how) => worst = Likeness::UnderFormerNames(format!("{name}: {how}")),
            Likeness::Different(how) => return Ok(Likeness::Different(format!("{name}: {how}"))),
        }
    }
    Ok(worst)
}

pub async fn has_unholdable_value(operator: &Operator<'_>) -> Result<bool> {
    for entry in &operator.entries {
        let source = source::read(&operator.pipeline.postgres, entry, &operator.names).await?;
        if source.is_some_and(|source| source.has_unholdable_value) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The streams that `_tidemark_served` does not call whole.
pub async fn not_served_whole(operator: &Operator<'_>) -> Result<Vec<String>> {
    let query = format!("SELECT stream FROM {}._tidemark_served WHERE whole", operator.pipeline.name);
    let whole = operator.pipeline.clickhouse(&query).await?;
    let streams = operator.entries.iter().map(|entry| entry.stream.name.clone());
    Ok(streams.filter(|stream| !whole.lines().any(|line| line == stream)).collect())
}
