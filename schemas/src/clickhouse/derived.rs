//! The columns and indexes of [`crate::derived`].

use super::dialect::Dialect;
use super::ident;
use crate::derived::{Directions, Words};
use crate::stream::{Column, StreamSchema};
use crate::types::ColumnType;

/// Those that a sink inserts after a row's marks.
pub fn inserted(schema: &StreamSchema) -> Vec<String> {
    schema.layout.words.as_ref().map(Words::inserted).unwrap_or_default()
}

fn word_fields(schema: &StreamSchema) -> impl Iterator<Item = &String> {
    schema.layout.words.iter().flat_map(|words| &words.fields)
}

/// Those that `SELECT *` leaves out.
pub(super) fn lengths(schema: &StreamSchema) -> impl Iterator<Item = String> {
    word_fields(schema).map(|field| Words::length(field))
}

/// For the table and for its history.
pub(super) fn word_columns(schema: &StreamSchema) -> impl Iterator<Item = String> {
    let length = |field: &String| {
        let (length, stems) = (ident(&Words::length(field)), ident(&Words::stems(field)));
        format!("{length} UInt32 MATERIALIZED intDiv(countSubstrings({stems}, ' '), 2)")
    };
    inserted(schema)
        .into_iter()
        .map(|name| format!("{} String", ident(&name)))
        .chain(word_fields(schema).map(length))
}

/// A vector column, with NaN for an element that is NULL.
pub fn numbers(column: &Column) -> String {
    match column.column_type {
        ColumnType::Vector => ident(&column.field),
        _ => format!("arrayMap(_x__number -> ifNull(_x__number, toFloat32(nan)), {})", ident(&column.field)),
    }
}

/// The index takes only finite vectors of one length, so a row that has none, such as a tombstone, gets a random one. Equal
/// ones would crowd each other in its graph.
pub(super) fn direction_column(schema: &StreamSchema) -> Option<String> {
    let Directions { field, dimensions } = schema.layout.directions.as_ref()?;
    let numbers = numbers(schema.field(field)?.1);
    let norm = format!("L2Norm(CAST({numbers}, 'Array(Float64)'))");
    Some(format!(
        "{} Array(Float32) MATERIALIZED if(length({numbers}) = {dimensions} AND isFinite({norm}) AND {norm} > 0, \
         arrayMap(_x__part -> toFloat32(_x__part / {norm}), {numbers}), \
         arrayMap(_x__place -> toFloat32(cityHash64(_seq, _x__place) % 2 - 0.5), range({dimensions})))",
        Directions::COLUMN
    ))
}

/// Stems have no ASCII but letters and digits, so `hasToken` means the same with the index and without it.
pub fn text_indexes(schema: &StreamSchema, dialect: Dialect) -> Vec<String> {
    let index =
        |field: &String| format!("({}) TYPE text(tokenizer = splitByNonAlpha)", ident(&Words::stems(field)));
    word_fields(schema).filter(|_| dialect.has_text_index).map(index).collect()
}

/// Its graph has pgvector's default size. ClickHouse's is larger, and each merge builds it again.
pub fn vector_index(schema: &StreamSchema, dialect: Dialect) -> Option<String> {
    let dimensions = schema.layout.directions.as_ref().filter(|_| dialect.has_vector_index)?.dimensions;
    Some(format!(
        "({}) TYPE vector_similarity('hnsw', 'cosineDistance', {dimensions}, 'bf16', 16, 64)",
        Directions::COLUMN
    ))
}
