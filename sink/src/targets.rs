//! The streams that a session stores: each one's topic, table, and the decoders for its events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::select_all;
use tidemark_connect::clickhouse::{Books, ClickHouse, SERVED, Table};
use tidemark_connect::kafka::{ControlRecords, Kafka, PartitionReader, Reach, TopicInfo};
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_control::ownership::check_feeds;
use tidemark_control::tables;
use tidemark_rules::Seq;
use tidemark_rules::backoff::Backoff;
use tidemark_rules::ledger::Span;
use tidemark_rules::ownership::Owner;
use tidemark_schemas::codec::Transcoder;
use tidemark_schemas::fit::Fit;
use tidemark_schemas::records::{Manifest, StreamProgress};
use tidemark_schemas::stream::StreamSchema;

/// A producer that starts beside the sink needs a while for its first manifest, which is no reason for a warning.
const FIRST_MANIFEST_WAIT: Duration = Duration::from_secs(10);

/// A partition of one of the session's streams, which is given by its place among the targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane {
    pub stream: usize,
    pub partition: i32,
}

pub struct Target {
    pub topic: String,
    pub info: TopicInfo,
    pub table: Table,
    /// An earlier generation's table is still there.
    pub has_predecessor: bool,
    /// What the stored fit and the views are known to cover.
    pub fit: tokio::sync::Mutex<Fit>,
    /// By frame. `None` is a schema of an earlier generation, whose events are passed over.
    decoders: Vec<(Vec<u8>, Option<Transcoder>)>,
    /// The highest served watermark that this session has seen.
    served: AtomicI64,
}

impl Target {
    /// `None` if no schema has this frame.
    pub fn decoder(&self, frame: &[u8]) -> Option<Option<&Transcoder>> {
        self.decoders.iter().rfind(|(known, _)| known == frame).map(|(_, decoder)| decoder.as_ref())
    }

    /// How far the partition is accounted for. Nothing up to `since` belongs in this table.
    pub fn through(&self, books: &Books, partition: i32) -> Seq {
        books.through(&self.table, partition).unwrap_or(0).max(self.table.schema().since)
    }

    pub fn note_served(&self, books: &Books) {
        self.served.fetch_max(books.through(&self.table, SERVED).unwrap_or(0), Ordering::Relaxed);
    }

    pub fn unserved(&self, span: Span) -> Option<Span> {
        span.above(self.served.load(Ordering::Relaxed))
    }
}

/// A stream whose table could not be made ready. It is left out of the session.
pub struct Unready {
    pub schema: StreamSchema,
    pub error: Error,
}

pub struct Targets {
    pub streams: Vec<Target>,
    pub unready: Vec<Unready>,
    /// The last one when the session began.
    pub manifest: Manifest,
    /// Of the tables, then.
    pub owner: Option<Owner>,
    known_schemas: usize,
    /// Places among `streams`.
    by_topic: BTreeMap<String, usize>,
}

impl Targets {
    /// Learns the streams from Kafka alone, and makes their tables ready. `patience` is for each step of that.
    pub async fn prepare(kafka: &Kafka, clickhouse: &ClickHouse, patience: Duration) -> Result<Self> {
        let (manifest, control, mut topics) = read_kafka(kafka).await?;
        if manifest.database != kafka.names().places().database {
            let database = manifest.database.as_deref().unwrap_or(kafka.names().pipeline());
            let cause = format!(
                "the pipeline's ClickHouse database is {database}, and this sink's file says otherwise"
            );
            return Err(Error::refused(cause, "give it the producer's `clickhouse.database`"));
        }
        // A schema is published before its manifests, so an older one must not stand in for one that was lost.
        let latest = |(stream, progress): (&String, &StreamProgress)| {
            let lost = || {
                let cause = format!("Kafka has lost or damaged the schema of stream {stream}");
                Error::new(ErrorKind::Unavailable, cause, "restart the producer, which publishes it again")
            };
            control
                .latest(stream)
                .filter(|it| it.rank() >= (progress.generation, progress.version))
                .ok_or_else(lost)
        };
        let schemas: Vec<_> = manifest.streams.iter().map(latest).collect::<Result<_>>()?;
        let maker = clickhouse.maker().await?;
        let (listed, mut owner) = (maker.tables().await?, maker.owner().await?);
        // Tables that name no owner are an earlier format's, and only `init` can tell whose.
        if let Some(of_topics) = control.owner.as_ref().filter(|_| owner.is_none() && listed.is_empty()) {
            maker.ensure_bookkeeping().await?;
            maker.write_owner(owner.insert(of_topics.clone())).await?;
        }
        check_feeds(control.owner.as_ref(), owner.as_ref())?;
        let (mut streams, mut unready) = (Vec::new(), Vec::new());
        tables::prepare(&maker, &listed, &schemas).await?;
        for (schema, table) in schemas.iter().zip(maker.ensure_tables(&schemas, patience).await?) {
            let topic =
                kafka.names().topic(&schema.stream, manifest.streams[&schema.stream].topic.as_deref());
            let info = topics.remove(&topic).expect("every stream's topic was required");
            let is_earlier =
                |it: &Table| it.stream() == schema.stream && it.schema().generation < schema.generation;
            match table.and_then(|table| Ok((decoders(&control, &table)?, table))) {
                Ok((decoders, table)) => {
                    let has_predecessor = table.awaits_swap() || listed.iter().any(is_earlier);
                    let fit = table.shown.clone().unwrap_or_default().into();
                    streams.push(Target {
                        fit,
                        decoders,
                        topic,
                        info,
                        table,
                        has_predecessor,
                        served: 0.into(),
                    })
                }
                Err(error) if error.kind == ErrorKind::Changed => return Err(error),
                Err(error) => unready.push(Unready { schema: (*schema).clone(), error }),
            }
        }
        let by_topic = streams.iter().map(|target| target.topic.clone()).zip(0..).collect();
        Ok(Self { streams, unready, manifest, owner, by_topic, known_schemas: control.schemas.len() })
    }

    /// Returns once a stream that was left out could take part in the next session.
    pub async fn until_one_is_ready(&self, kafka: &Kafka, clickhouse: &ClickHouse) {
        if self.unready.is_empty() {
            return std::future::pending().await;
        }
        let is_ready = async |schema: &StreamSchema| {
            let table = clickhouse.maker().await?.ensure_tables(&[schema], Duration::MAX).await?.remove(0)?;
            decoders(&kafka.blocking(Kafka::history).await?.0, &table).map(drop)
        };
        let retry = async |unready: &Unready| {
            let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(5));
            while is_ready(&unready.schema).await.is_err() {
                tokio::time::sleep(backoff.next_delay()).await;
            }
        };
        select_all(self.unready.iter().map(|unready| Box::pin(retry(unready))).collect::<Vec<_>>()).await;
    }

    pub fn tables(&self) -> Vec<Table> {
        self.streams.iter().map(|target| target.table.clone()).collect()
    }

    pub fn place_of(&self, topic: &str) -> Option<usize> {
        self.by_topic.get(topic).copied()
    }

    /// Whether a later manifest speaks of the same streams, schemas and topics.
    pub fn still_fit(&self, later: &Manifest) -> bool {
        let shape = |manifest: &Manifest| -> Vec<_> {
            let streams = manifest.streams.iter();
            streams
                .map(|(name, stream)| {
                    (
                        name.clone(),
                        stream.generation,
                        stream.version,
                        stream.topic_id.clone(),
                        stream.lasts.len(),
                    )
                })
                .collect()
        };
        shape(later) == shape(&self.manifest)
    }

    /// Fails if Kafka has gained a schema. A schema is committed before any event that uses it, so after this
    /// an unknown frame is certainly junk.
    pub fn check_no_new_schema(&self, reader: &PartitionReader) -> Result<()> {
        if reader.control_records(Reach::Written)?.schemas.len() == self.known_schemas {
            Ok(())
        } else {
            Err(Error::changed("a stream has a new schema"))
        }
    }
}

async fn read_kafka(kafka: &Kafka) -> Result<(Manifest, ControlRecords, BTreeMap<String, TopicInfo>)> {
    let open =
        |kafka: &Kafka| kafka.require(&kafka.control_topics()).and_then(|_| PartitionReader::new(kafka));
    let (reader, began) = (Arc::new(kafka.blocking(open).await?), Instant::now());
    loop {
        let reader = reader.clone();
        let read = move |kafka: &Kafka| {
            let Some(manifest) = reader.last_manifest(Reach::Decided)? else { return Ok(None) };
            let topics = kafka.require(&[kafka.control_topics(), manifest.topics(kafka.names())].concat())?;
            Ok(Some((manifest, reader.control_records(Reach::Written)?, topics)))
        };
        match kafka.blocking(read).await? {
            Some(found) => return Ok(found),
            None if began.elapsed() < FIRST_MANIFEST_WAIT => {
                tokio::time::sleep(Duration::from_millis(50)).await
            }
            None => {
                let hint = "the sink starts once `tidemark produce` is running";
                return Err(Error::new(ErrorKind::Unavailable, "nothing has been published yet", hint));
            }
        }
    }
}

fn decoders(control: &ControlRecords, table: &Table) -> Result<Vec<(Vec<u8>, Option<Transcoder>)>> {
    let mut decoders = Vec::new();
    for record in control.schemas.iter().filter(|record| record.schema.stream == table.stream()) {
        let is_current = record.schema.generation == table.schema().generation;
        let decoder = is_current.then(|| Transcoder::new(&record.schema, table.layout()));
        let unfit = || {
            Error::refused(
                format!(
                    "table {} does not fit the events of stream {}",
                    table.queries.table(),
                    table.stream()
                ),
                format!("run `tidemark init --rebuild {}`", table.stream()),
            )
        };
        decoders.push((record.frame(), decoder.map(|decoder| decoder.ok_or_else(unfit)).transpose()?));
    }
    Ok(decoders)
}
