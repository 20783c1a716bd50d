//! A page of a listing: in key order, or newest first.

use serde_json::Value as Json;
use tidemark_schemas::clickhouse::ident;
use tidemark_schemas::codec::{Cursor, cell_json};
use tidemark_schemas::stream::Column;
use tidemark_schemas::types::Kind;
use tidemark_schemas::value::value_of;

use crate::error::quoted;
use crate::query::{Candidate, Rows, Selection};
use crate::{Failure, NewestFirst, Result, Stream, cursor};

pub enum Order {
    Key,
    /// The last change first.
    Seq,
    /// The highest value first, and NULL last. The column has this place.
    Column(usize, Column),
}

impl Order {
    pub fn parse(stream: &Stream, given: Option<&NewestFirst>) -> Result<Self> {
        let name = match given {
            None | Some(NewestFirst::Changed(false)) => return Ok(Self::Key),
            Some(NewestFirst::Changed(true)) => return Ok(Self::Seq),
            Some(NewestFirst::By(name)) => name,
        };
        let is_ordered = |(_, column): &(usize, &Column)| {
            let kind = column.kind();
            column.is_scalar()
                && (kind.is_integer() || kind.has_year() || matches!(kind, Kind::Decimal { .. }))
        };
        let offered = || stream.schema().columns().enumerate().filter(is_ordered);
        let (place, column) = offered().find(|(_, column)| column.name == *name).ok_or_else(|| {
            let names: Vec<_> = offered().map(|(_, column)| column.name.as_str()).collect();
            let cause =
                format!("{} is no column of dates, timestamps, integers or numeric(p, s)", quoted(name));
            Failure::invalid(cause, format!("give `newest_first` one of: {}", names.join(", ")))
        })?;
        Ok(Self::Column(place, column.clone()))
    }

    fn expression(&self) -> Option<(String, Kind)> {
        match self {
            Self::Key => None,
            Self::Seq => Some(("_seq".to_owned(), Kind::Int64)),
            Self::Column(_, column) => Some((ident(&column.field), column.kind())),
        }
    }

    /// For [`Cursor::value`].
    pub fn value_of(&self, stream: &Stream, row: &Candidate) -> Result<Option<String>> {
        let json = match self {
            Self::Key => Json::Null,
            Self::Seq => row.seq.into(),
            Self::Column(place, column) => {
                cell_json(stream.table.layout().cells(&row.content)?[*place], column.column_type)?
            }
        };
        Ok((!json.is_null()).then(|| json.as_str().map_or_else(|| json.to_string(), str::to_owned)))
    }
}

impl Rows<'_> {
    /// With whether more may follow. Large rows make it shorter than `limit`.
    pub async fn page(
        &self,
        order: &Order,
        cursor: Option<&Cursor>,
        limit: usize,
    ) -> Result<(Vec<Candidate>, bool)> {
        let (stream, mut selection) =
            (self.scope.stream(), Selection { limit: limit + 1, ..self.everything() });
        let queries = &stream.table.queries;
        if let Order::Column(_, column) = order {
            selection.reads.push(column.field.clone());
        }
        if let Some((ordered, kind)) = order.expression() {
            // NaN in a key sorts last going up, and so has to come first here.
            let keys = stream
                .schema()
                .key
                .iter()
                .map(|column| format!(", {} DESC NULLS FIRST", ident(&column.field)));
            selection.order = Some(format!("{ordered} DESC NULLS LAST{}", keys.collect::<String>()));
            if let Some(Cursor { after, value, .. }) = cursor {
                let by_key = queries.key_before(after)?;
                selection.conditions.push(match value {
                    None => format!("isNull({ordered}) AND {by_key}"),
                    Some(text) => {
                        let value = value_of(&text.as_str().into(), kind).ok_or_else(cursor::damaged)?;
                        let last = selection.parameters.value(&value, kind);
                        format!("ifNull({ordered} < {last} OR ({ordered} = {last} AND {by_key}), 1)")
                    }
                });
            }
        } else {
            selection.on_key = Some(queries.key_between(cursor.map(|cursor| &cursor.after[..]), None)?);
        }
        let (mut candidates, is_cut) = self.select_what_fits(selection).await?;
        if is_cut && candidates.is_empty() {
            return Err(self.too_large());
        }
        let has_more = is_cut || candidates.len() > limit;
        candidates.truncate(limit);
        Ok((candidates, has_more))
    }
}
