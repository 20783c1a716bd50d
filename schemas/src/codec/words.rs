//! The words that follow a stored row in an insert.

use std::borrow::Cow;

use tidemark_text::Stored;

use super::Result;
use super::reader::Reader;
use super::rowbinary::{RowLayout, put_bytes, raw};
use crate::types::{ColumnType, Kind};

/// A text column's value, or each element of an array. NULL is empty.
pub fn cell_texts(
    cell: &[u8],
    column_type: ColumnType,
) -> Result<impl Iterator<Item = Result<Cow<'_, str>>>> {
    let mut reader = Reader(cell);
    let count = if let ColumnType::Array(_) = column_type { reader.varint()? } else { 1 };
    Ok((0..count).map(move |_| match column_type {
        ColumnType::Nullable(_) | ColumnType::Array(_) if reader.flag()? => Ok("".into()),
        _ => raw(&mut reader, Kind::Text).map(String::from_utf8_lossy),
    }))
}

impl RowLayout {
    /// Makes the stored row at `out[start..]` one to insert.
    pub fn put_words(&self, out: &mut Vec<u8>, start: usize) -> Result<()> {
        let Some(words) = &self.schema().layout.words else { return Ok(()) };
        let (analyzer, cells, mut all) = (words.analyzer(), self.cells(&out[start..])?, Vec::new());
        for field in &words.fields {
            let mut stored = Stored::default();
            if let Some((place, column)) = self.schema().field(field) {
                for text in cell_texts(cells[place], column.column_type)? {
                    analyzer.store(&text?, &mut stored);
                }
            }
            all.push(stored.stems);
            all.extend(words.language.as_ref().map(|_| stored.forms));
        }
        all.iter().for_each(|stored| put_bytes(out, stored.as_bytes()));
        Ok(())
    }

    /// Of the row to insert at the start of `bytes`.
    pub fn inserted_length(&self, bytes: &[u8]) -> Result<usize> {
        let mut reader = Reader(&bytes[self.read(bytes)?.bytes.len()..]);
        for _ in self.schema().layout.words.iter().flat_map(|words| words.inserted()) {
            raw(&mut reader, Kind::Text)?;
        }
        Ok(bytes.len() - reader.0.len())
    }
}
