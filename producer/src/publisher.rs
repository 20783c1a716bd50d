//! Sends each batch and its manifest in one Kafka transaction. All of it blocks.
//!
//! After any error the producer is dropped and never used again. A late `EndTxn` from a call that timed out
//! could otherwise commit the next batch's events without their manifest.

use std::time::{Duration, Instant, SystemTime};

use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tidemark_connect::kafka::{
    Client, Kafka, REQUEST_TIMEOUT, Reporter, TRANSACTION_TIMEOUT, control_record, summed_record,
};
use tidemark_connect::{Error, Result, failpoint, metrics, unix_millis};
use tidemark_rules::Seq;
use tidemark_schemas::names::Names;
use tidemark_schemas::records::{self, Heartbeat, MANIFEST_KEY, Manifest, StreamProgress};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};

use crate::batch::{Batch, Events};
use crate::plan::Topics;

const MAX_REQUEST_BATCH: usize = 1_000_000;

/// A transactional producer that has fenced all before it.
pub struct Transactions {
    producer: Client<BaseProducer<Reporter>>,
    names: Names,
}

impl Transactions {
    pub fn fence(kafka: &Kafka, topics: &Topics) -> Result<Self> {
        let limits = || topics.max_bytes.values().copied();
        let batch_size = (limits().min().unwrap_or(0) / 10 * 9).clamp(1, MAX_REQUEST_BATCH).to_string();
        let max_bytes = limits().max().unwrap_or(0).clamp(MAX_REQUEST_BATCH, 1_000_000_000).to_string();
        let config = kafka.endpoint.client_config(&[
            ("transactional.id", &kafka.names().transactional_id()),
            ("transaction.timeout.ms", &TRANSACTION_TIMEOUT.as_millis().to_string()),
            ("enable.idempotence", "true"),
            ("acks", "all"),
            ("delivery.report.only.error", "true"),
            ("batch.size", &batch_size),
            ("message.max.bytes", &max_bytes),
            // A flush does not cut this short, and joining the partitions to the transaction takes as long.
            ("linger.ms", "2"),
            // The client's copy of a record is twice its size, so it is given a part of a batch at a time.
            ("queue.buffering.max.messages", "8000"),
            ("retry.backoff.ms", "2"),
        ]);
        let producer = kafka.endpoint.open(&config, kafka.endpoint.reporter())?;
        let transactions = Self { producer, names: kafka.names().clone() };
        // The client would otherwise learn of each topic in the middle of the first transaction, a second late.
        // Asked first, it also connects to a broker, without which fencing waits half a second for a timer.
        for topic in topics.names() {
            let metadata = transactions.producer.client().fetch_metadata(Some(&topic), REQUEST_TIMEOUT);
            metadata.map_err(|error| transactions.explain(&error))?;
        }
        transactions
            .producer
            .init_transactions(TRANSACTION_TIMEOUT)
            .map_err(|error| transactions.explain(&error))?;
        Ok(transactions)
    }

    fn explain(&self, error: &KafkaError) -> Error {
        self.producer.poll(Duration::from_millis(5));
        match self.producer.client().fatal_error() {
            Some((code, message)) => self.producer.context().explain_code(Some(code), &message),
            None => self.producer.context().explain(error),
        }
    }

    fn send(&self, mut record: BaseRecord<'_, [u8], [u8]>) -> Result<()> {
        loop {
            match self.producer.send(record) {
                Ok(()) => return Ok(()),
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), returned)) => {
                    record = returned
                }
                Err((error, _)) => return Err(self.explain(&error)),
            }
            self.let_client_work();
        }
    }

    /// The library's own waits take steps of 100 ms, which would be most of a small batch's latency.
    fn let_client_work(&self) {
        self.producer.poll(Duration::ZERO);
        std::thread::sleep(Duration::from_micros(500));
    }

    fn begin(&self) -> Result<()> {
        self.producer.begin_transaction().map_err(|error| self.explain(&error))
    }

    fn flush(&self) {
        let deadline = Instant::now() + TRANSACTION_TIMEOUT;
        while self.producer.flush(Duration::ZERO).is_err() && Instant::now() < deadline {
            self.let_client_work();
        }
    }

    fn commit(&self) -> Result<()> {
        self.producer.commit_transaction(REQUEST_TIMEOUT).map_err(|error| self.explain(&error))
    }

    fn transact(&self, fill: impl FnOnce() -> Result<()>) -> Result<()> {
        self.begin()?;
        fill()?;
        self.flush();
        failpoint("before_kafka_commit");
        self.commit()?;
        failpoint("after_kafka_commit");
        Ok(())
    }

    fn send_manifest(&self, manifest: &Manifest) -> Result<()> {
        let (topic, payload) = (self.names.progress_topic(), records::to_json(manifest));
        self.send(control_record(&topic, MANIFEST_KEY, &payload))
    }

    /// Commits records to the schemas topic. That comes before, and apart from, any event that needs them.
    pub fn publish_control(&self, records: &[(String, Vec<u8>)]) -> Result<()> {
        let topic = self.names.schemas_topic();
        let send = |(key, value): &(String, Vec<u8>)| self.send(control_record(&topic, key, value));
        if records.is_empty() { Ok(()) } else { self.transact(|| records.iter().try_for_each(send)) }
    }

    fn send_events(&self, stream: &str, events: &Events, progress: &mut StreamProgress) -> Result<()> {
        let (topic, lasts) = (self.names.topic(stream, progress.topic.as_deref()), &mut progress.lasts);
        let (mut seq, mut previous) = (itoa::Buffer::new(), itoa::Buffer::new());
        // One partition after another: the client's thread then finds each request's records side by side in memory.
        let mut order: Vec<_> = events
            .events
            .iter()
            .enumerate()
            .map(|(place, event)| (event.partition, event.seq, place))
            .collect();
        order.sort_unstable();
        let now = unix_millis(SystemTime::now());
        for (partition, _, place) in order {
            let event = &events.events[place];
            let key = &events.bytes[event.key.clone()];
            let value = Some(&events.bytes[event.value.clone()]).filter(|value| !value.is_empty());
            if let Some(reason) = &event.parked {
                tracing::warn!(stream, seq = event.seq, "parking a row: {reason}");
            }
            let headers = [
                Some(seq.format(event.seq)),
                Some(previous.format(lasts[partition])),
                event.parked.as_deref(),
            ];
            let record = summed_record(&topic, key, value, headers.map(|value| value.map(str::as_bytes)));
            self.send(record.partition(partition as i32).timestamp(now))?;
            lasts[partition] = event.seq;
        }
        Ok(())
    }
}

enum Outgoing {
    Batch(Batch),
    Heartbeat(Heartbeat),
}

async fn next(
    batches: &mut mpsc::Receiver<Batch>,
    heartbeats: &mut mpsc::Receiver<Heartbeat>,
) -> Option<Outgoing> {
    tokio::select! {
        biased;
        Some(heartbeat) = heartbeats.recv() => Some(Outgoing::Heartbeat(heartbeat)),
        batch = batches.recv() => batch.map(Outgoing::Batch),
    }
}

pub struct Publisher {
    pub transactions: Transactions,
    /// The last one that was committed.
    pub manifest: Manifest,
    /// In the plan's order.
    pub streams: Vec<String>,
    pub published: watch::Sender<Seq>,
    pub covered: watch::Sender<Seq>,
}

impl Publisher {
    /// The batch's intent must have been recorded.
    pub fn publish(&mut self, batch: &Batch) -> Result<()> {
        let Self { transactions, manifest, streams, .. } = self;
        (manifest.watermark, manifest.extent, manifest.queued_at, manifest.backlog) =
            (batch.through, batch.extent, batch.queued_at, batch.has_backlog);
        transactions.transact(|| {
            for (place, stream) in streams.iter().enumerate() {
                // Only one whose first schema is unregistered is not listed, and that has no events.
                let Some(progress) = manifest.streams.get_mut(stream) else { continue };
                progress.mark.follow(batch.held[place], batch.through);
                if let Some(events) = batch.streams.get(place).filter(|events| !events.events.is_empty()) {
                    transactions.send_events(stream, events, progress)?;
                }
            }
            transactions.send_manifest(manifest)
        })?;
        self.published.send_replace(batch.through);
        self.covered.send_replace(self.manifest.extent().covered);
        metrics::PUBLISHED.set(batch.through);
        for (stream, events) in self.streams.iter().zip(&batch.streams) {
            metrics::PUBLISHED_EVENTS.with_label_values(&[stream]).inc_by(events.events.len() as u64);
            metrics::PUBLISHED_BYTES.with_label_values(&[stream]).inc_by(events.bytes.len() as u64);
        }
        Ok(())
    }

    fn publish_heartbeat(&mut self, heartbeat: Heartbeat) -> Result<()> {
        self.manifest.heartbeat = Some(heartbeat);
        self.transactions.begin()?;
        self.transactions.send_manifest(&self.manifest)?;
        self.transactions.flush();
        self.transactions.commit()
    }

    /// Returns once `batches` is closed and empty.
    pub fn run(
        mut self,
        mut batches: mpsc::Receiver<Batch>,
        mut heartbeats: mpsc::Receiver<Heartbeat>,
    ) -> Result<()> {
        let runtime = Handle::current();
        while let Some(next) = runtime.block_on(next(&mut batches, &mut heartbeats)) {
            let batch = match next {
                Outgoing::Batch(batch) => batch,
                Outgoing::Heartbeat(heartbeat) => {
                    self.publish_heartbeat(heartbeat)?;
                    continue;
                }
            };
            self.publish(&batch)?;
            // Not in `publish`: the empty batch that opens a term is dated now, whatever waits behind it.
            metrics::CAUGHT_UP.with_label_values(&["producer"]).set(batch.queued_at as f64 / 1000.0);
            let rows: usize = batch.streams.iter().map(|events| events.events.len()).sum();
            metrics::BATCH_ROWS.with_label_values(&["producer"]).observe(rows as f64);
        }
        Ok(())
    }
}
