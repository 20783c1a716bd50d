//! Turns an event, written under any version of a stream's schema, into a row of today's table.

use tidemark_rules::Seq;
use tidemark_rules::comparison::Digest;
use xxhash_rust::xxh3::xxh3_128;

use super::reader::{Reader, put_varint};
use super::rowbinary::{self, Liveness, RowLayout};
use super::{CodecError, Result, avro};
use crate::stream::StreamSchema;
use crate::types::{ColumnType, Kind};

#[derive(Clone, Copy, Debug)]
enum Step {
    Carry {
        from: ColumnType,
        to: ColumnType,
    },
    /// The column has since been dropped.
    Skip(ColumnType),
    /// The column has since been added.
    Fill(ColumnType),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transcoded {
    pub seq: Seq,
    pub liveness: Liveness,
}

#[derive(Clone, Debug)]
pub struct Transcoder {
    layout: RowLayout,
    steps: Vec<Step>,
}

impl Transcoder {
    /// `None` unless the table's schema descends from the writer's.
    pub fn new(writer: &StreamSchema, layout: &RowLayout) -> Option<Self> {
        let table = layout.schema();
        let keys = |schema: &StreamSchema| {
            schema.key.iter().map(|c| layout.dialect().type_of(c.column_type)).collect::<Vec<_>>()
        };
        if keys(writer) != keys(table) {
            return None;
        }
        let mut remaining = table.values.iter().peekable();
        let mut steps = Vec::new();
        for written in &writer.values {
            let from = written.column_type;
            if !table.values.iter().any(|column| column.field == written.field) {
                steps.push(Step::Skip(from));
                continue;
            }
            while let Some(added) = remaining.next_if(|column| column.field != written.field) {
                steps.push(Step::Fill(added.column_type));
            }
            let to = remaining.next()?.column_type;
            from.widened(to)?;
            steps.push(Step::Carry { from, to });
        }
        steps.extend(remaining.map(|added| Step::Fill(added.column_type)));
        Some(Self { layout: layout.clone(), steps })
    }

    /// Appends one row to `out`, or nothing if it fails.
    pub fn transcode(&self, body: &[u8], offset: i64, out: &mut Vec<u8>) -> Result<Transcoded> {
        let start = out.len();
        let transcoded = self.put_content(Reader(body), out).inspect_err(|_| out.truncate(start))?;
        self.layout.seal(out, start, transcoded.seq, offset, transcoded.liveness);
        Ok(transcoded)
    }

    /// What [`RowLayout::summarise`] would give as the content of the event's row, which is left in `content`.
    pub fn digest(&self, body: &[u8], content: &mut Vec<u8>) -> Result<Option<Digest>> {
        content.clear();
        let Transcoded { liveness, .. } = self.put_content(Reader(body), content)?;
        Ok((liveness == Liveness::Live).then(|| xxh3_128(content)))
    }

    fn put_content(&self, mut reader: Reader<'_>, out: &mut Vec<u8>) -> Result<Transcoded> {
        for column in &self.layout.schema().key {
            carry_value(&mut reader, column.kind(), column.kind(), out)?;
        }
        let mut has_values = false;
        for step in &self.steps {
            match *step {
                Step::Carry { from, to } => has_values |= carry(&mut reader, from, to, out)?,
                Step::Fill(to) => rowbinary::put_absent(out, to),
                Step::Skip(from) => {
                    let length = out.len();
                    carry(&mut reader, from, from, out)?;
                    out.truncate(length);
                }
            }
        }
        let seq = avro::long(&mut reader)?;
        let liveness = if reader.flag()? { Liveness::Deleted } else { Liveness::Live };
        // Events of format 1 end here.
        if !reader.0.is_empty() {
            if avro::present(&mut reader)? {
                return Err(CodecError::Malformed("it stands for a row that is parked"));
            }
            // When it was queued, and its origin.
            for kind in [Kind::Int64, Kind::Bytes] {
                if avro::present(&mut reader)? {
                    avro::value(&mut reader, kind)?;
                }
            }
        }
        reader.finish()?;
        if liveness == Liveness::Deleted && has_values {
            return Err(CodecError::Malformed("a tombstone carries more than its key"));
        }
        Ok(Transcoded { seq, liveness })
    }
}

#[inline(always)]
fn carry_value(reader: &mut Reader<'_>, from: Kind, to: Kind, out: &mut Vec<u8>) -> Result<()> {
    // Apart, so that the usual case never puts a `Value` in memory.
    if from == to {
        rowbinary::put_value(out, &avro::value(reader, to)?, to);
    } else {
        rowbinary::put_value(out, &avro::value(reader, from)?.widen(from, to), to);
    }
    Ok(())
}

/// Carries one optional value, and says whether it was present.
fn carry(reader: &mut Reader<'_>, from: ColumnType, to: ColumnType, out: &mut Vec<u8>) -> Result<bool> {
    if !avro::present(reader)? {
        rowbinary::put_absent(out, to);
        return Ok(false);
    }
    match to {
        ColumnType::Required(_) => {}
        ColumnType::Nullable(_) => out.push(0),
        ColumnType::Array(_) | ColumnType::Vector => {
            return carry_array(reader, from.kind(), to, out).map(|()| true);
        }
    }
    carry_value(reader, from.kind(), to.kind(), out).map(|()| true)
}

fn carry_array(reader: &mut Reader<'_>, from: Kind, to: ColumnType, out: &mut Vec<u8>) -> Result<()> {
    let start = out.len();
    let mut total = 0;
    while let count @ 1.. = avro::block(reader)? {
        total += count;
        if to == ColumnType::Vector {
            out.extend_from_slice(reader.take(count * 4)?);
        } else {
            for _ in 0..count {
                carry(reader, ColumnType::Nullable(from), ColumnType::Nullable(to.kind()), out)?;
            }
        }
    }
    // RowBinary wants the length first, and Avro's blocks reveal it last.
    let elements_end = out.len();
    put_varint(out, total as u64);
    let length_bytes = out.len() - elements_end;
    out[start..].rotate_right(length_bytes);
    Ok(())
}
