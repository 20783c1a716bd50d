//! Takes a row through the pipeline's own codecs, so that it is equal to a candidate exactly if the copy would be.

use std::sync::Arc;

use tidemark_connect::postgres::{RowReader, SourceRow};
use tidemark_connect::{Error, Result};
use tidemark_schemas::codec::{RowLayout, Transcoder, cell_json};
use tidemark_schemas::stream::{Column, StreamSchema};

use crate::Stream;
use crate::filter::Filter;
use crate::query::Candidate;

pub struct Comparison<'a> {
    stream: &'a Stream,
    /// What the row is made into. During a rebuild it is the new generation's, and the candidates are the old one's.
    /// Its key has no columns that only order it.
    layout: RowLayout,
    transcoder: Transcoder,
    /// For each of the candidates' columns, its place there.
    counterparts: Vec<Option<usize>>,
    /// The version column, or else those that a candidate is chosen by.
    places: Vec<usize>,
}

impl<'a> Comparison<'a> {
    pub fn new(stream: &'a Stream, reader: &RowReader, filters: &[Filter]) -> Result<Self> {
        let (schema, search, served) = (&reader.binding.schema, &stream.search, stream.table.layout());
        let layout =
            match schema.generation == stream.schema().generation && stream.schema().layout.order_by == 0 {
                true => served.clone(),
                false => RowLayout::new(Arc::new(schema.clone())).in_dialect(served.dialect()),
            };
        let key = |schema: &StreamSchema| {
            schema.lookup_key().into_iter().map(|place| schema.key[place].name.clone()).collect::<Vec<_>>()
        };
        let transcoder = Transcoder::new(schema, &layout)
            .filter(|_| key(layout.schema()) == key(stream.schema()))
            .ok_or_else(|| Error::changed("the copy has yet to follow a change to the table"))?;
        let fields: Vec<&String> = match &search.version {
            Some(version) => vec![version],
            None => (search.text.iter().map(|text| &text.field))
                .chain(&search.vector)
                .chain(filters.iter().map(|filter| &filter.column.field))
                .collect(),
        };
        let places = fields.into_iter().map(|field| Ok(stream.field(field)?.0)).collect::<Result<_>>()?;
        let counterpart = |column: &Column| layout.schema().columns().position(|it| it.name == column.name);
        let counterparts = stream.schema().columns().map(counterpart).collect();
        Ok(Self { stream, layout, transcoder, counterparts, places })
    }

    /// Whether the row is the same at those places, and at all. `None` for a row that can no longer be carried.
    pub fn of(&self, row: &SourceRow<'_>, candidate: &Candidate) -> Option<(bool, bool)> {
        let (mut event, mut stored) = (Vec::new(), Vec::new());
        row.put_event(1, &mut event).ok()?;
        self.transcoder.transcode(&event, 0, &mut stored).ok()?;
        let (now, then) =
            (self.layout.cells(&stored).ok()?, self.stream.table.layout().cells(&candidate.content).ok()?);
        let types: Vec<_> = self.layout.schema().columns().map(|column| column.column_type).collect();
        let is_same = |((column, then), place): ((&Column, &&[u8]), &Option<usize>)| {
            let Some(place) = *place else { return false };
            if types[place] == column.column_type {
                return now[place] == *then;
            }
            let values =
                cell_json(now[place], types[place]).ok().zip(cell_json(then, column.column_type).ok());
            values.is_some_and(|(now, then)| now == then)
        };
        let same: Vec<bool> =
            self.stream.schema().columns().zip(&then).zip(&self.counterparts).map(is_same).collect();
        Some((self.places.iter().all(|place| same[*place]), same.iter().all(|is_same| *is_same)))
    }
}
