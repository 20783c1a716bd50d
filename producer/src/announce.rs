//! Gives each stream's schema its frame, and works out what the schemas topic lacks.

use std::time::Duration;

use tidemark_connect::kafka::{ControlRecords, Kafka};
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_control::{Store, Survey};
use tidemark_schemas::binding::Problem;
use tidemark_schemas::records::{self, OWNER_KEY, SchemaRecord};
use tidemark_schemas::stream::StreamSchema;
use tidemark_schemas::wire::{self, Framing};

use crate::plan::Plan;
use crate::stage::Producer;

/// How often the registry is asked again for a schema that it has not taken.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The frame of each stream's schema or why it has none, and the keys and values to publish before any event.
pub async fn announce(
    producer: &Producer,
    store: &Store,
    survey: &Survey,
    control: &ControlRecords,
) -> Result<(Vec<Result<Vec<u8>, Problem>>, Vec<(String, Vec<u8>)>)> {
    let mut missing =
        store.schemas_other_than(control.schemas.iter().map(SchemaRecord::key).collect()).await?;
    let restored: Vec<SchemaRecord> =
        missing.iter().filter_map(|(_, record)| records::from_json(record).ok()).collect();

    let kept = store.schema_keys().await?;
    let (mut frames, mut away) = (Vec::new(), None);
    for schema in survey.schemas() {
        let is_its = |record: &&SchemaRecord| record.schema.stream == schema.stream;
        let published: Vec<_> = control.schemas.iter().chain(&restored).filter(is_its).collect();
        // A registry that is away would cost each stream its timeout.
        let record = match away.clone() {
            Some(error) => Err(error),
            None => frame(producer, schema, &published).await,
        };
        away = record.as_ref().err().filter(|error| error.kind == ErrorKind::Unavailable).cloned();
        let registered = published.iter().rfind(|it| it.schema == *schema && it.registry_id.is_some());
        let record = match (record, registered) {
            (Ok(record), _) => record,
            (Err(error), Some(earlier)) => {
                tracing::warn!(stream = schema.stream, "its schema keeps the id that it had: {error}");
                (*earlier).clone()
            }
            (Err(error), None) => {
                frames.push(Err(error.problem));
                continue;
            }
        };
        let json = records::to_json(&record);
        if !kept.contains(&record.key()) {
            store.keep_schema(&record.key(), &json).await?;
        }
        missing.extend(record.fresh_key(&published).map(|key| (key, json)));
        frames.push(Ok(record.frame()));
    }
    if control.owner.as_ref().is_none_or(|owner| owner.installation.is_none() || owner.home.is_none()) {
        missing.push((OWNER_KEY.to_owned(), records::to_json(&store.settle(false).await?)));
    }
    Ok((frames, missing))
}

/// Returns once the registry has taken a schema that it had not, which the next term can then publish.
pub async fn until_registered(producer: &Producer, plan: &Plan) -> Result<()> {
    let unregistered: Vec<_> = plan.streams.iter().filter(|stream| stream.unregistered.is_some()).collect();
    if unregistered.is_empty() {
        return std::future::pending().await;
    }
    let (control, _) = producer.kafka.blocking(Kafka::history).await?;
    loop {
        tokio::time::sleep(RETRY_INTERVAL).await;
        for schema in unregistered.iter().map(|stream| &stream.binding().schema) {
            let published: Vec<_> =
                control.schemas.iter().filter(|it| it.schema.stream == schema.stream).collect();
            if frame(producer, schema, &published).await.is_ok() {
                return Ok(());
            }
        }
    }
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
        let id = registry.register(&names.topic_of(schema), &avro).await?;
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
