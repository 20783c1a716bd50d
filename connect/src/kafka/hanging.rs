//! Finds transactions that stay open, and words the commands that abort them.

use std::time::{Duration, Instant};

use super::PartitionReader;
use super::client::{Offsets, end_offsets};
use crate::{Error, ErrorKind, Result};

const MAX_COMMANDS: usize = 20;

impl PartitionReader {
    /// Fails if a transaction that is open now, in any of the pipeline's topics, still is after `wait`.
    pub fn check_transactions_end(&self, wait: Duration) -> Result<()> {
        self.hanging(wait)?.map_or(Ok(()), Err)
    }

    /// One transaction spans many partitions, and each needs a command of its own.
    pub(super) fn hanging(&self, wait: Duration) -> Result<Option<Error>> {
        let (kafka, names) = (&self.kafka, self.kafka.names());
        let metadata = kafka.metadata(None)?;
        let topics = metadata.topics().iter().filter(|topic| names.may_own(topic.name()));
        let partitions = topics.flat_map(|topic| {
            let led = topic.partitions().iter().filter(|partition| partition.leader() >= 0);
            led.map(|partition| (topic.name().to_owned(), partition.id()))
        });
        let written = end_offsets(&kafka.inspector, partitions).map_err(|error| kafka.explain(&error))?;
        let (mut open, began) = (written.clone(), Instant::now());
        loop {
            // For this consumer a partition ends where its oldest open transaction starts.
            open = end_offsets(&self.consumer, open.into_keys()).map_err(|error| self.explain(&error))?;
            open.retain(|partition, decided| written.get(partition).is_some_and(|end| *decided < *end));
            if open.is_empty() {
                return Ok(None);
            }
            if began.elapsed() > wait {
                return Ok(Some(self.describe_hanging(open)));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    fn describe_hanging(&self, open: Offsets) -> Error {
        let (endpoint, mut open) = (&self.kafka.endpoint, Vec::from_iter(open));
        // The manifests' topic goes last: a producer that got past it would write behind the other transactions.
        open.sort_by_key(|((topic, _), _)| *topic == endpoint.names.progress_topic());
        let login = if endpoint.security.is_plaintext() { "" } else { " --command-config admin.properties" };
        let mut mend = "it ends when a producer starts, or when it times out. If this message stays the same for \
                        minutes, the broker has left it hanging (docs/runbook.md). Then abort it, in this order:"
            .to_owned();
        for ((topic, partition), offset) in open.iter().take(MAX_COMMANDS) {
            mend += &format!(
                " `kafka-transactions.sh --bootstrap-server {}{login} abort --topic {topic} --partition {partition} \
                 --start-offset {offset}`",
                endpoint.shown()
            );
        }
        if open.len() > MAX_COMMANDS {
            mend += &format!(" and {} more, which `tidemark check` then shows", open.len() - MAX_COMMANDS);
        }
        let ((topic, _), _) = &open[0];
        Error::new(
            ErrorKind::Unavailable,
            format!("a transaction is still open in Kafka topic {topic}"),
            mend,
        )
    }
}
