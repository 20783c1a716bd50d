//! Shows why a row was found. It is made from the hit's own row, so it says nothing that the hit does not.

use serde::Serialize;
use tidemark_schemas::codec::cell_texts;
use tidemark_text::snippet::Snippet;

use crate::text::Text;
use crate::{Result, Stream};

/// Offsets count Unicode code points, from 0.
#[derive(Clone, Debug, Serialize)]
pub struct Highlight {
    pub column: String,
    /// If the column is an array.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub element: Option<usize>,
    /// Where `text` starts in the value.
    pub start: usize,
    pub text: String,
    /// The start of each in `text`, and the offset just past its end.
    pub matches: Vec<[usize; 2]>,
}

impl Highlight {
    /// The snippet with the most terms, from the first column that has one as good.
    pub(crate) fn of(stream: &Stream, cells: &[&[u8]], sought: &Text) -> Result<Option<Self>> {
        let (mut best, mut most) = (None, 0);
        for searched in &stream.search.text {
            let (place, column) = stream.field(&searched.field)?;
            for (element, value) in cell_texts(cells[place], column.column_type)?.enumerate() {
                let value = value?;
                let snippet = sought.matches(&value).snippet(&value).filter(|snippet| snippet.terms > most);
                if let Some(Snippet { text, start, matches, terms }) = snippet {
                    let (column, element) = (column.name.clone(), (!column.is_scalar()).then_some(element));
                    let matches = matches.iter().map(|span| [span.start, span.end]).collect();
                    (best, most) = (Some(Self { column, element, start, text, matches }), terms);
                }
            }
        }
        Ok(best)
    }
}
