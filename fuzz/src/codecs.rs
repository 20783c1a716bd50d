//! PostgreSQL's binary format, Avro, RowBinary, and the text of keys.

use std::sync::Arc;

use tidemark_schemas::codec::{CodecError, RowLayout, Transcoder, cell_json, key_from_record, key_text};
use tidemark_schemas::stream::StreamSchema;
use tidemark_schemas::types::{ColumnType, Kind};

use crate::Target;
use crate::columns::{STREAMS, Stream, choose, column, seeds};

pub const POSTGRES: Target = Target {
    name: "postgres",
    seeds: || seeds(|stream| stream.value.clone()),
    decode: |input| {
        let (stream, raw) = choose(input)?;
        let mut key = Vec::new();
        if stream.encoder.record_key(|_| Some(raw), &mut key).is_ok() {
            assert_eq!(key_from_record(&key).map(|parts| key_text(&parts).into_bytes()), Some(key));
        }
        transcode(&stream.transcoder, &stream.layout, &stream.encode(raw)?).map(drop)
    },
};

pub const AVRO: Target = Target {
    name: "avro",
    seeds: || seeds(Stream::event),
    decode: |input| {
        let (stream, event) = choose(input)?;
        transcode(&stream.transcoder, &stream.layout, event).map(drop)
    },
};

/// An event under one schema, into a table whose column has since been widened, or dropped.
pub const TRANSCODE: Target = Target {
    name: "transcode",
    seeds: || {
        let widest = |stream: &Stream| {
            let from = stream.schema().values[0].column_type;
            let place =
                STREAMS.iter().rposition(|to| from.widened(to.schema().values[0].column_type).is_some());
            [vec![place.unwrap_or(0) as u8], stream.event()].concat()
        };
        seeds(widest)
    },
    decode: |input| {
        let (writer, rest) = choose(input)?;
        let (later, event) = choose(rest)?;
        let (from, to) = (writer.schema().values[0].column_type, later.schema().values[0].column_type);
        let kept = from.widened(to).map(|widened| column("v", widened));
        let values = kept.into_iter().chain([column("added", to)]).collect();
        let layout = RowLayout::new(Arc::new(StreamSchema { values, version: 2, ..writer.schema().clone() }));
        let transcoder =
            Transcoder::new(writer.schema(), &layout).expect("the table descends from the writer");
        let widened = transcode(&transcoder, &layout, event);
        let plain = transcode(&writer.transcoder, &writer.layout, event);
        assert!(widened.is_some() || plain.is_none(), "a schema change makes no event unreadable");
        if let (
            Some(plain),
            Some(widened),
            ColumnType::Nullable(_),
            ColumnType::Nullable(Kind::Decimal { .. }),
        ) = (&plain, &widened, from, layout.schema().values[0].column_type)
            && from.widened(to).is_some()
        {
            assert_eq!(number(&plain[1]), number(&widened[1]), "widening keeps the value");
        }
        widened.map(drop)
    },
};

pub const ROWBINARY: Target = Target {
    name: "rowbinary",
    seeds: || seeds(Stream::row),
    decode: |input| {
        let (Stream { layout, .. }, bytes) = choose(input)?;
        _ = (layout.split_key(bytes), layout.key_to_text(bytes));
        _ = cell_json(bytes, layout.schema().values[0].column_type);
        let row = layout.read(bytes).ok()?;
        layout.summarise(&row);
        // Results are streamed, so a part of a row must ask for more.
        for length in [row.key.len() / 2, row.content.len() - 1, row.bytes.len() - 1] {
            assert_eq!(layout.read(&bytes[..length]).err(), Some(CodecError::Truncated));
        }
        cells(layout, row.content);
        Some(())
    },
};

pub const KEY_TEXT: Target = Target {
    name: "key_text",
    seeds: || seeds(|stream| key_text(&stream.layout.key_to_text(&stream.row()).unwrap()).into_bytes()),
    decode: |input| {
        let (Stream { layout, .. }, record_key) = choose(input)?;
        let key = layout.key_from_text(&key_from_record(record_key)?).ok()?;
        assert_eq!(layout.read_key(&key), Ok(&key[..]));
        let text = layout.key_to_text(&key).expect("it was just written");
        let again = layout.key_from_text(&text).expect("a key's own text is read back");
        assert_eq!(layout.key_to_text(&again), Ok(text));
        Some(())
    },
};

/// Without the zeros that a larger scale adds.
fn number(cell: &serde_json::Value) -> String {
    let text = cell.as_str().map_or_else(|| cell.to_string(), str::to_owned);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}

fn cells(layout: &RowLayout, content: &[u8]) -> Vec<serde_json::Value> {
    let cells = layout.cells(content).expect("a row that was read has its cells");
    let columns = layout.schema().columns().zip(cells);
    columns.map(|(column, cell)| cell_json(cell, column.column_type).expect("each cell is whole")).collect()
}

/// An event gives one whole row, or leaves the batch as it was. Returns the row's cells.
fn transcode(transcoder: &Transcoder, layout: &RowLayout, event: &[u8]) -> Option<Vec<serde_json::Value>> {
    const EARLIER: &[u8] = b"earlier rows";
    let mut batch = EARLIER.to_vec();
    let outcome = transcoder.transcode(event, 3, &mut batch);
    let added = batch.strip_prefix(EARLIER).expect("earlier rows are left alone");
    assert_eq!(outcome.is_err(), added.is_empty());
    let transcoded = outcome.ok()?;
    let row = layout.read(added).expect("the row is whole");
    assert_eq!((row.bytes, row.offset, row.liveness), (added, 3, transcoded.liveness));
    let copied = layout.summarise(&row);
    assert!(copied.intact);
    assert_eq!(transcoder.digest(event, &mut Vec::new()), Ok(copied.content));
    Some(cells(layout, row.content))
}
