//! What is read from Kafka beside the rows: frames, headers, manifests and schemas.

use std::fmt::Debug;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidemark_rules::ledger::{Chain, Link};
use tidemark_rules::ownership::Owner;
use tidemark_schemas::clickhouse::ddl::{self, TableComment};
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::codec::{RowLayout, Transcoder, cell_json};
use tidemark_schemas::names::Names;
use tidemark_schemas::records::{
    Manifest, SchemaRecord, StreamProgress, from_json, read_link, split_frame, to_json,
};
use tidemark_schemas::stream::StreamSchema;
use tidemark_schemas::wire::{self, Framing};

use crate::Target;
use crate::columns::STREAMS;

pub const RECORDS: Target = Target {
    name: "records",
    seeds: || {
        let progress = StreamProgress { lasts: vec![3, 0], ..StreamProgress::default() };
        let manifest = Manifest { streams: [("items".to_owned(), progress)].into(), ..Manifest::default() };
        let framed = |registry_id| record(STREAMS[0].schema(), registry_id).frame();
        let owner = to_json(&Owner { installation: Some("a".to_owned()), home: None });
        vec![to_json(&manifest), owner, framed(None), framed(Some(1)), b"0 3 3 9 12 14 3 9".to_vec()]
    },
    decode: |input| {
        let framed = split_frame(input).map(|(frame, body)| assert_eq!([frame, body].concat(), input));
        let (manifest, owner) = (round_trip::<Manifest>(input), round_trip::<Owner>(input));
        follow_headers(input).or(framed).or(manifest.map(drop)).or(owner.map(drop))
    },
};

/// A schema from the schemas topic or a table's comment, and what a sink goes on to do with it.
pub const SCHEMA_JSON: Target = Target {
    name: "schema_json",
    seeds: || {
        let streams = STREAMS.iter().step_by(4).chain(STREAMS.last());
        let mut records: Vec<_> = streams.map(|stream| record(stream.schema(), None)).collect();
        let serving = r#"{"pin_retention": "1h", "soft_delete": "v", "expiry": "v"}"#;
        records[0].schema.serving = serde_json::from_str(serving).expect("it is valid");
        let comment = TableComment { tidemark: 1, schema: Some(records[0].schema.clone()) };
        records.iter().map(to_json).chain(serde_json::to_vec(&comment)).collect()
    },
    decode: |input| {
        let schema = match from_json::<SchemaRecord>(input) {
            Ok(record) => {
                _ = (record.fresh_key(&[&record]), record.clashes_with(&record));
                // A producer goes on under the namespace that it finds.
                let ours = STREAMS[0].schema();
                let namespace = wire::namespace(&Names::new("shop"), &record.schema.stream, [&record]);
                SchemaRecord::new(ours.clone(), wire::avro(ours, &namespace, Framing::SingleObject), None);
                record.schema
            }
            Err(_) => serde_json::from_slice::<TableComment>(input).ok()?.schema?,
        };
        ddl::migrate(&Names::new("shop"), None, &schema, Dialect::NEWEST);
        let layout = RowLayout::new(Arc::new(schema));
        layout.header();
        let transcoder = Transcoder::new(layout.schema(), &layout)?;
        for stream in STREAMS.iter() {
            let mut row = Vec::new();
            if transcoder.transcode(&stream.event(), 0, &mut row).is_ok() {
                for (column, cell) in layout.schema().columns().zip(layout.cells(&row).unwrap_or_default()) {
                    _ = cell_json(cell, column.column_type);
                }
            }
        }
        Some(())
    },
};

fn record(schema: &StreamSchema, registry_id: Option<u32>) -> SchemaRecord {
    SchemaRecord::new(schema.clone(), wire::avro(schema, "tidemark.shop", Framing::SingleObject), registry_id)
}

fn round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(input: &[u8]) -> Option<T> {
    let record = from_json::<T>(input).ok();
    assert_eq!(record.as_ref().and_then(|record| from_json(&to_json(record)).ok()), record);
    record
}

/// Takes the words of the input, in pairs, as the headers of one partition's events.
fn follow_headers(input: &[u8]) -> Option<()> {
    let (mut words, mut chain) = (input.split(|byte| *byte == b' '), Chain::new(0));
    while let (Some(previous), Some(seq)) = (words.next(), words.next()) {
        let ((previous, seq), before) = (read_link(previous, seq)?, chain.through());
        if let Link::AfterHole(hole) = chain.follow(previous, seq) {
            assert!(hole.after == before && hole.after < hole.through && hole.through < seq);
        }
        assert_eq!(chain.through(), before.max(seq));
    }
    (chain.through() > 0).then_some(())
}
