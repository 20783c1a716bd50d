//! What a caller gets. `openapi.json` describes the same.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value as Json;
use tidemark_rules::Seq;
use tidemark_rules::guard::Reason;
use tidemark_schemas::codec::{cell_elements, cell_json};

use crate::allowance::{Allowance, too_large};
use crate::query::Candidate;
use crate::text::Text;
use crate::{Highlight, Object, Result, Stream};

#[derive(Clone, Debug, Serialize)]
pub struct Answer {
    pub stream: String,
    /// Every change up to here is in the answer. Only a pinned answer holds nothing newer.
    pub watermark: Seq,
    pub pinned: bool,
    /// False while a hole or a parked row makes an exception to the watermark.
    pub whole: bool,
    /// The hits were checked against PostgreSQL.
    pub guarded: bool,
    /// A vector index chose the candidates, so a nearer row may be missing.
    pub approximate: bool,
    pub hits: Vec<Hit>,
    pub dropped: BTreeMap<Reason, usize>,
    pub degraded: Vec<Degradation>,
    /// Continues a listing that has more.
    pub cursor: Option<String>,
    #[serde(skip)]
    pub(crate) allowance: Arc<Allowance>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Degradation {
    /// `text`, `vector` or `pin`.
    pub missing: &'static str,
    pub reason: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Hit {
    pub key: Object,
    pub seq: Seq,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<f64>,
    /// Its place in each arm that found it, from 1.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub ranks: BTreeMap<&'static str, usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub highlight: Option<Highlight>,
    /// The other columns, less the vector and any that this version was copied without.
    pub row: Object,
}

/// An element can take one byte in the copy, and takes 32 or more in an answer.
pub(crate) fn check_elements(stream: &Stream, candidates: &[Candidate]) -> Result<()> {
    const MAX_ELEMENTS: u64 = 1_000_000;
    let mut elements = 0;
    for candidate in candidates {
        for (column, cell) in stream.schema().columns().zip(stream.table.layout().cells(&candidate.content)?)
        {
            if !column.is_scalar() && stream.search.vector.as_ref() != Some(&column.field) {
                elements += cell_elements(cell)?;
            }
        }
    }
    if elements > MAX_ELEMENTS {
        Err(too_large(format!("{MAX_ELEMENTS} elements of arrays")))
    } else {
        Ok(())
    }
}

impl Hit {
    pub(crate) fn new(stream: &Stream, candidate: Candidate, text: Option<&Text>) -> Result<Self> {
        let (schema, mut key, mut row) = (stream.schema(), Object::new(), Object::new());
        let (cells, keyed) = (stream.table.layout().cells(&candidate.content)?, schema.lookup_key());
        let highlight = text.map(|text| Highlight::of(stream, &cells, text)).transpose()?.flatten();
        let columns: Vec<_> = schema.columns().zip(cells).collect();
        for (place, (column, cell)) in columns.iter().enumerate() {
            if column.is_shape
                || !column.is_filled_at(candidate.seq)
                || stream.search.vector.as_ref() == Some(&column.field)
            {
                continue;
            }
            // ClickHouse has no NULL array, and says so in the array's shape.
            let shape =
                columns.iter().find(|(other, _)| other.is_shape && other.attribute == column.attribute);
            let value = match shape {
                Some((shape, cell)) if cell_json(cell, shape.column_type)?.is_null() => Json::Null,
                _ => cell_json(cell, column.column_type)?,
            };
            if keyed.contains(&place) { &mut key } else { &mut row }.insert(column.name.clone(), value);
        }
        Ok(Self { key, seq: candidate.seq, score: candidate.score, ranks: candidate.ranks, highlight, row })
    }
}
