//! What `init` and `check` say and do about the topics.

use bytesize::ByteSize;
use tidemark_connect::Result;
use tidemark_connect::config::Config;
use tidemark_connect::kafka::{Kafka, NewTopics};
use tidemark_schemas::binding::Problem;

use super::{Report, Reporter};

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

/// Creates the missing ones, and brings the control topics up to the data's durability.
pub(super) async fn provide(
    kafka: &Kafka,
    config: &Config,
    missing: NewTopics,
    report: Reporter,
) -> Result<()> {
    kafka.create_topics(missing, move |topic| report(Report::Done(format!("created topic {topic}")))).await?;
    let topics = kafka.topics(config.streams.iter().map(|spec| spec.name.as_str()));
    let mut inspection = kafka.inspect_topics(&topics).await?;
    inspection.raise_control_topics().await?.into_iter().map(Report::Done).for_each(report);
    // A running pipeline is no worse off for these, so they do not stop its upgrade.
    let frailties = [inspection.check_control_topics(), inspection.check_survival()];
    let frailties = frailties.into_iter().filter_map(|outcome| Some(outcome.err()?.problem));
    frailties.chain(row_limit(inspection.max_record_bytes(), config)).map(Report::Warning).for_each(report);
    Ok(())
}
