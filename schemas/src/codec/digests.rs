//! The rows of `_tidemark_digests`, whose keys are written so that their bytes sort as the stream's table does.

use tidemark_rules::comparison::Digest;

use super::reader::Reader;
use super::rowbinary::{RowLayout, header_of, put_bytes, raw, width};
use super::{CodecError, Result};
use crate::types::Kind;

/// In a text, a zero byte is followed by one of these.
const END: u8 = 0;
const ZERO: u8 = 1;

/// Makes a big-endian number sort by its bytes, or undoes that. A float `is_negative` by its own sign bit.
fn flip(number: &mut [u8], kind: Kind, is_negative: bool) {
    match kind {
        // Reversed, its second half comes first, by which ClickHouse sorts.
        Kind::Bool | Kind::Uuid => {}
        Kind::Float32 | Kind::Float64 if is_negative => number.iter_mut().for_each(|byte| *byte = !*byte),
        _ => number[0] ^= 0x80,
    }
}

impl RowLayout {
    /// Appends a key in its sorting form.
    pub fn put_sorting_key(&self, out: &mut Vec<u8>, key: &[u8]) -> Result<()> {
        let mut reader = Reader(key);
        for kind in self.schema().key.iter().map(|column| column.kind()) {
            let (value, start) = (raw(&mut reader, kind)?, out.len());
            if width(kind).is_some() {
                out.extend(value.iter().rev());
                let is_negative = out[start] >= 0x80;
                flip(&mut out[start..], kind, is_negative);
                continue;
            }
            for part in value.split_inclusive(|byte| *byte == 0) {
                out.extend_from_slice(part);
                out.extend(part.ends_with(&[0]).then_some(ZERO));
            }
            out.extend([0, END]);
        }
        Ok(())
    }

    fn key_from_sorting(&self, sorting: &[u8]) -> Result<Vec<u8>> {
        let (mut reader, mut key) = (Reader(sorting), Vec::with_capacity(sorting.len()));
        for kind in self.schema().key.iter().map(|column| column.kind()) {
            if let Some(width) = width(kind) {
                let (number, start) = (reader.take(width)?, key.len());
                key.extend_from_slice(number);
                flip(&mut key[start..], kind, number[0] < 0x80);
                key[start..].reverse();
                continue;
            }
            let mut text = Vec::new();
            loop {
                let length = reader.0.iter().position(|byte| *byte == 0).ok_or(CodecError::Truncated)?;
                text.extend_from_slice(reader.take(length)?);
                match reader.array()? {
                    [_, END] => break,
                    _ => text.push(0),
                }
            }
            put_bytes(&mut key, &text);
        }
        reader.finish().map(|()| key)
    }

    /// A `RowBinaryWithNamesAndTypes` body. The rows are numbered from `first`.
    pub fn digest_rows(&self, pass: u64, first: u64, rows: &[(Vec<u8>, Digest)]) -> Result<Vec<u8>> {
        let columns = [("pass", "UInt64"), ("number", "UInt64"), ("key", "String"), ("digest", "UInt128")];
        let (mut out, mut sorting) = (header_of(&columns), Vec::new());
        for (number, (key, digest)) in (first..).zip(rows) {
            sorting.clear();
            self.put_sorting_key(&mut sorting, key)?;
            out.extend([pass.to_le_bytes(), number.to_le_bytes()].as_flattened());
            put_bytes(&mut out, &sorting);
            out.extend(digest.to_le_bytes());
        }
        Ok(out)
    }

    /// The `key` and `digest` at the start of `bytes`, and how many bytes they took.
    pub fn read_digest_row(&self, bytes: &[u8]) -> Result<((Vec<u8>, Digest), usize)> {
        let mut reader = Reader(bytes);
        let (sorting, digest) = (raw(&mut reader, Kind::Bytes)?, Digest::from_le_bytes(reader.array()?));
        // It must not pass for a row of which more is to come.
        let key = self
            .key_from_sorting(sorting)
            .map_err(|_| CodecError::Malformed("a digest has another table's key"))?;
        Ok(((key, digest), bytes.len() - reader.0.len()))
    }
}
