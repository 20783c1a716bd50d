//! What `init` and `check` say and do about the topics.

use bytesize::ByteSize;
use tidemark_connect::config::Config;
use tidemark_connect::kafka::{ControlRecords, Kafka, NewTopics};
use tidemark_connect::{Error, Result};
use tidemark_schemas::binding::Problem;
use tidemark_schemas::stream::StreamSchema;

use super::{Plan, Report, Reporter};

/// Says so if Kafka, and not `max_row_bytes`, is what limits a row.
pub fn row_limit(max_record_bytes: Option<usize>, config: &Config) -> Option<Problem> {
    let (limit, wanted) = (max_record_bytes? as u64, config.producer.max_row_bytes);
    (limit < wanted.as_u64()).then(|| {
        Problem::new(
            format!(
                "a topic's max.message.bytes is {limit}, so a row above about {} is parked, though `max_row_bytes` is {wanted}",
                ByteSize::b(limit)
            ),
            "if rows can be that large, raise the topic's limit where the broker allows it, or `exclude` the large columns",
        )
    })
}

/// Refuses to give a stream a topic of the file's choosing that has someone else's records. `--drop-data` would delete it.
pub(super) async fn check_are_ours(kafka: &Kafka, plan: &Plan<'_>, control: &ControlRecords) -> Result<()> {
    let names = kafka.names();
    let known = || {
        control.schemas.iter().map(|it| &it.schema).chain(plan.installed.iter().map(|it| &it.binding.schema))
    };
    let is_chosen =
        |schema: &&StreamSchema| schema.topic.is_some() || names.places().topic_template.is_some();
    let new = plan
        .bindings()
        .map(|binding| &binding.schema)
        .filter(is_chosen)
        .map(|it| (&it.stream, names.topic_of(it)));
    let new = new
        .filter(|(stream, topic)| !known().any(|it| it.stream == **stream && names.topic_of(it) == *topic));
    let topics: Vec<_> = new.map(|(_, topic)| topic).collect();
    if topics.is_empty() {
        return Ok(());
    }
    kafka
        .blocking(move |kafka| {
            for (topic, info) in kafka.describe(&topics)? {
                for partition in 0..info.partitions as i32 {
                    if kafka.offsets(&topic, partition)?.1 > 0 {
                        let cause = format!("topic {topic} has had records that are not this stream's");
                        return Err(Error::refused(cause, "choose another `topic`, or delete that one"));
                    }
                }
            }
            Ok(())
        })
        .await
}

/// Creates the missing ones, and brings the control topics up to the data's durability.
pub(super) async fn provide(
    kafka: &Kafka,
    plan: &Plan<'_>,
    missing: NewTopics,
    report: Reporter,
) -> Result<()> {
    kafka.create_topics(missing, move |topic| report(Report::Done(format!("created topic {topic}")))).await?;
    let (topics, config) =
        (kafka.topics(plan.bindings().map(|binding| &binding.schema)), &plan.context.config);
    let mut inspection = kafka.inspect_topics(&topics).await?;
    inspection.raise_control_topics().await?.into_iter().map(Report::Done).for_each(report);
    // A running pipeline is no worse off for these, so they do not stop its upgrade.
    let frailties = [inspection.check_control_topics(), inspection.check_survival()];
    let frailties = frailties.into_iter().filter_map(|outcome| Some(outcome.err()?.problem));
    frailties.chain(row_limit(inspection.max_record_bytes(), config)).map(Report::Warning).for_each(report);
    Ok(())
}
