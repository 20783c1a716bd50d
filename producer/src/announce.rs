//! Gives each stream's schema its frame, and works out what the schemas topic lacks.

use tidemark_connect::kafka::ControlRecords;
use tidemark_connect::{Error, Result};
use tidemark_control::{Store, Survey};
use tidemark_schemas::records::{self, OWNER_KEY, SchemaRecord};
use tidemark_schemas::stream::StreamSchema;
use tidemark_schemas::wire::{self, Framing};

use crate::plan::schemas;
use crate::stage::Producer;

/// Today's schema of each stream, and the keys and values to publish before any event.
pub async fn announce(
    producer: &Producer,
    store: &Store,
    survey: &Survey,
    control: &ControlRecords,
) -> Result<(Vec<SchemaRecord>, Vec<(String, Vec<u8>)>)> {
    let mut missing =
        store.schemas_other_than(control.schemas.iter().map(SchemaRecord::key).collect()).await?;
    let restored: Vec<SchemaRecord> =
        missing.iter().filter_map(|(_, record)| records::from_json(record).ok()).collect();

    let mut current = Vec::new();
    for schema in schemas(survey) {
        let is_its = |record: &&SchemaRecord| record.schema.stream == schema.stream;
        let published: Vec<_> = control.schemas.iter().chain(&restored).filter(is_its).collect();
        let record = frame(producer, schema, &published).await?;
        let json = records::to_json(&record);
        store.keep_schema(&record.key(), &json).await?;
        missing.extend(record.fresh_key(&published).map(|key| (key, json)));
        current.push(record);
    }
    if control.owner.as_ref().is_none_or(|owner| owner.installation.is_none() || owner.home.is_none()) {
        missing.push((OWNER_KEY.to_owned(), records::to_json(&store.settle(false).await?)));
    }
    Ok((current, missing))
}

async fn frame(
    producer: &Producer,
    schema: &StreamSchema,
    published: &[&SchemaRecord],
) -> Result<SchemaRecord> {
    let (names, stream) = (producer.kafka.names(), &schema.stream);
    let namespace = wire::namespace(names, stream, published.iter().copied());
    let Some(registry) = &producer.registry else {
        return Ok(SchemaRecord::new(
            schema.clone(),
            wire::avro(schema, &namespace, Framing::SingleObject),
            None,
        ));
    };
    // A registry that lost its data, or was replaced, gives out ids that the topic's events already use. Each
    // attempt draws another id, and a later term finds the same ones again.
    for attempt in 0..=published.len() {
        let avro = wire::avro(schema, &namespace, Framing::Registry { attempt });
        let id = registry.register(&names.topic(stream), &avro).await?;
        let record = SchemaRecord::new(schema.clone(), avro, Some(id));
        if !published.iter().any(|earlier| record.clashes_with(earlier)) {
            return Ok(record);
        }
        tracing::warn!(
            stream,
            id,
            "the schema registry gave an id that earlier events use for another schema, so its clients misread \
             those events; asking for another id"
        );
    }
    Err(Error::refused(
        format!(
            "the schema registry at {} gives stream {stream} only ids that its events use for other schemas",
            registry.shown()
        ),
        "have it tell schemas apart by their whole text, or unset TIDEMARK_SCHEMA_REGISTRY_URL",
    ))
}
