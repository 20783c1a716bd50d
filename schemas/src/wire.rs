//! The Avro schema of a stream's events, and its fingerprint.
//!
//! A record keeps one full name for life, since registries and Kafka Connect compare it. Yet a frame must never
//! stand for two ways to read an event, and Avro's types say too little: they omit the generation, the width of
//! an integer and NOT NULL, and the fingerprint also omits logical types such as a decimal's scale. So each
//! schema carries a digest of all that. Serving settings are no part of it.

use apache_avro::rabin::Rabin;
use serde_json::{Value as Json, json};

use crate::names::Names;
use crate::records::SchemaRecord;
use crate::stream::StreamSchema;
use crate::types::Kind;

/// The schema's property that holds the digest.
const DIGEST: &str = "tidemark.digest";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// A fingerprint covers no property, so the digest is also the name of a `null` field, which takes no bytes.
    SingleObject,
    /// An id covers the schema's whole text. Kafka Connect has no `null` type, so there is no such field.
    /// Each `attempt` above 0 gives the same schema in another text, and so another id.
    Registry { attempt: usize },
}

/// The namespace that the stream was last published under, or the pipeline's for a new stream. Schemas without
/// a digest each had their own, and count only until there is one with a digest.
pub fn namespace<'a>(
    names: &Names,
    stream: &str,
    published: impl IntoIterator<Item = &'a SchemaRecord>,
) -> String {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphabetic())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let candidate = |record: &'a SchemaRecord| {
        let namespace = record.avro["namespace"].as_str().filter(|name| name.split('.').all(is_name))?;
        Some((record.avro[DIGEST].is_string(), record.schema.rank(), namespace))
    };
    let latest =
        published.into_iter().filter(|record| record.schema.stream == stream).filter_map(candidate).max();
    latest.map_or_else(|| format!("tidemark.{}", avro_name(names.pipeline())), |(.., name)| name.to_owned())
}

fn avro_name(name: &str) -> String {
    name.replace('-', "_")
}

pub fn avro(schema: &StreamSchema, namespace: &str, framing: Framing) -> Json {
    let key =
        schema.key.iter().map(|c| json!({"name": c.field, "doc": c.name, "type": c.column_type.avro()}));
    // Every value is optional, because a tombstone carries only its key.
    let values = schema.values.iter().map(
        |c| json!({"name": c.field, "doc": c.name, "type": ["null", c.column_type.avro()], "default": null}),
    );
    // A column may have had one of these fields before events did.
    let optional = |name: &str, kind: Kind| {
        let mut name = name.to_owned();
        while schema.field(&name).is_some() {
            name.push('_');
        }
        json!({"name": name, "type": ["null", kind.avro()], "default": null})
    };
    let marks = [
        json!({"name": "_seq", "type": "long"}),
        json!({"name": "_deleted", "type": "boolean"}),
        optional("_parked", Kind::Text),
        optional("_queued_at", Kind::TimestampTz),
        optional("_origin", Kind::Text),
    ];
    let digest = digest(schema);
    let marker = (framing == Framing::SingleObject)
        .then(|| json!({"name": format!("_schema_{digest}"), "type": "null", "default": null}));
    let mut avro = json!({
        "type": "record",
        "name": format!("{}_event", avro_name(&schema.stream)),
        "namespace": namespace,
        DIGEST: digest,
        "fields": key.chain(values).chain(marks).chain(marker).collect::<Vec<_>>(),
    });
    if let Framing::Registry { attempt: attempt @ 1.. } = framing {
        avro["doc"] = format!("Schema {digest}, registered again to get an unused id ({attempt}).").into();
    }
    avro
}

/// With `retired`, dropping a new column gives a registry a new latest version rather than an earlier one again.
fn digest(schema: &StreamSchema) -> String {
    let columns: Vec<_> = schema.columns().map(|c| (&c.field, &c.name, c.column_type)).collect();
    let meaning = json!([schema.stream, schema.generation, schema.key.len(), columns, schema.retired]);
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(meaning.to_string().as_bytes()))
}

/// The CRC-64-AVRO of the Parsing Canonical Form of what [`avro`] gave, as single-object encoding writes it.
pub(crate) fn fingerprint(avro: &Json) -> [u8; 8] {
    // `apache-avro` leaves traces of logical types in its canonical form, and the specification leaves none.
    let schema =
        apache_avro::Schema::parse(without_logical_types(avro)).expect("generated schemas are valid");
    schema.fingerprint::<Rabin>().bytes.try_into().expect("the fingerprint has 64 bits")
}

fn without_logical_types(avro: &Json) -> Json {
    match avro {
        Json::Object(logical) if logical.contains_key("logicalType") => avro["type"].clone(),
        Json::Object(parts) => {
            parts.iter().map(|(name, part)| (name.clone(), without_logical_types(part))).collect()
        }
        Json::Array(parts) => parts.iter().map(without_logical_types).collect(),
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::time::Duration;

    use super::*;
    use crate::serving::Serving;
    use crate::stream::Column;
    use crate::types::ColumnType::{self, Nullable, Required};
    use crate::types::Kind;

    fn stream(value: ColumnType) -> StreamSchema {
        let column = |name: &str, column_type, attribute| Column {
            field: name.to_owned(),
            name: name.to_owned(),
            column_type,
            attribute,
            is_shape: false,
            filled_after: None,
        };
        StreamSchema {
            stream: "a_b".to_owned(),
            generation: 1,
            version: 1,
            since: 0,
            key: vec![column("id", Required(Kind::Int64), 1)],
            values: vec![column("v", value, 2)],
            retired: Vec::new(),
            topic: None,
            layout: Default::default(),
            serving: Serving::default(),
        }
    }

    fn record(schema: &StreamSchema, namespace: &str) -> SchemaRecord {
        SchemaRecord::new(schema.clone(), avro(schema, namespace, Framing::SingleObject), None)
    }

    #[test]
    fn schemas_that_read_differently_share_neither_a_fingerprint_nor_a_registrys_text() {
        let decimal = |precision, scale| Nullable(Kind::Decimal { precision, scale });
        let kinds = [Kind::Int16, Kind::Int32, Kind::Date, Kind::Int64, Kind::Timestamp, Kind::TimestampTz];
        let types = kinds.into_iter().flat_map(|kind| [Required(kind), Nullable(kind)]);
        let mut all: Vec<_> =
            types.chain([decimal(9, 2), decimal(12, 2), decimal(12, 4)]).map(stream).collect();
        all.push(StreamSchema { generation: 2, ..all[0].clone() });
        all.push(StreamSchema { stream: "a-b".to_owned(), ..all[0].clone() });
        let frames: HashSet<_> = all.iter().map(|schema| record(schema, "n").frame()).collect();
        let texts: HashSet<_> =
            all.iter().map(|schema| avro(schema, "n", Framing::Registry { attempt: 0 })).collect();
        assert_eq!((frames.len(), texts.len()), (all.len(), all.len()));
    }

    #[test]
    fn serving_settings_and_column_numbers_leave_the_schema_alone() {
        let before = stream(Nullable(Kind::Text));
        let mut after = StreamSchema { version: 2, ..before.clone() };
        after.serving.pin_retention = Some(Duration::from_secs(60));
        after.values[0].attribute = 7;
        for framing in [Framing::SingleObject, Framing::Registry { attempt: 0 }] {
            assert_eq!(avro(&before, "n", framing), avro(&after, "n", framing));
        }
    }

    #[test]
    fn a_stream_keeps_the_namespace_that_it_was_published_under() {
        let published = |version, namespace: &str, has_digest: bool| {
            let mut record = record(&StreamSchema { version, ..stream(Nullable(Kind::Text)) }, "n");
            record.avro["namespace"] = namespace.into();
            if !has_digest {
                record.avro[DIGEST].take();
            }
            record
        };
        let names = Names::new("my-shop");
        let mut history = vec![published(2, "t.v2", false), published(1, "t.v1", false)];
        assert_eq!(namespace(&names, "other", &history), "tidemark.my_shop");
        assert_eq!(namespace(&names, "a_b", &history), "t.v2");
        history.extend([
            published(2, "t.v2", true),
            published(3, "t.v3", false),
            published(4, "no name", true),
        ]);
        assert_eq!(namespace(&names, "a_b", &history), "t.v2");
    }
}
