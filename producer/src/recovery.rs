//! How a term begins: fence, read the last manifest, and deal with a server that has lost history.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use tidemark_connect::kafka::{ControlRecords, PartitionReader, Reach};
use tidemark_connect::{Error, Result, metrics, unix_millis};
use tidemark_control::lease::Lease;
use tidemark_control::ownership::Ear;
use tidemark_control::{Store, Survey};
use tidemark_rules::Seq;
use tidemark_rules::frontier::Frontier;
use tidemark_rules::ownership::ServerRun;
use tidemark_rules::provenance::Provenance;
use tidemark_rules::recovery::{Mark, Resume, resume};
use tidemark_rules::snapshot::{Extent, LateRows, Legacy};
use tidemark_schemas::evolve::Evolution;
use tidemark_schemas::postgres::outbox::Outbox;
use tidemark_schemas::records::{Manifest, StreamProgress};
use tokio::sync::watch;

use crate::announce::announce;
use crate::aside::Aside;
use crate::batch::Batch;
use crate::changes::Page;
use crate::plan::{Plan, Topics};
use crate::publisher::{Publisher, Transactions};
use crate::stage::Producer;

/// Up to this far, a sequence is moved by drawing from it. `setval` could take it backwards past a writer.
const MAX_DRAWN: i64 = 5_000_000;
const REQUEUE_ROWS: usize = 10_000;

/// What a term starts with.
pub struct Opening {
    pub plan: Plan,
    pub aside: Aside,
    pub late: Option<LateRows>,
    pub publisher: Publisher,
}

/// `None` means that the stored state was put right, and that a new term should start from it.
pub async fn open(
    producer: &Producer,
    lease: &Lease,
    store: &Store,
    last_term: Option<(i64, ServerRun)>,
) -> Result<Option<Opening>> {
    let survey = store.follow(None).await?;
    store.guard(&survey.outbox, survey.pipeline.intent.watermark).await?;
    let topics = Topics::read(producer, producer.kafka.topics(survey.schemas())).await?;

    check_entitled(producer, store, &survey, last_term).await?;
    let described = topics.clone();
    let fence = move |kafka: &_| {
        let reader = PartitionReader::new(kafka)?;
        let transactions = Transactions::fence(kafka, &described)?;
        Ok((transactions, reader.last_manifest(Reach::Written)?, reader.control_records(Reach::Written)?))
    };
    let (transactions, last, control) = producer.kafka.blocking(fence).await?;
    let state = store.pipeline().await?;
    if state.epoch != lease.epoch {
        return Err(Error::superseded("another producer took the lease while this one was starting"));
    }
    if restore_schemas(store, &survey, &control).await? {
        return Ok(None);
    }

    let (frames, control_records) = announce(producer, store, &survey, &control).await?;
    let plan = Plan::new(producer, survey, topics, frames)?;
    let decision = resume(state.intent, state.published, last.as_ref().map(Manifest::mark));
    let last = last.unwrap_or_default();
    let watermark = match decision {
        Resume::PostgresWentBack(watermark) => {
            let reason = (state.intent.epoch > 0).then(|| {
                format!(
                    "PostgreSQL went back in time: it remembers seq {}, and seq {watermark} was published",
                    state.intent.watermark
                )
            });
            catch_up(store, lease, &plan, state.published, Mark { watermark, ..last.mark() }, reason).await?;
            return Ok(None);
        }
        Resume::Above(watermark) | Resume::KafkaWentBack(watermark) => watermark,
    };
    let extent = match decision {
        Resume::KafkaWentBack(_) if state.has_late_rows => Extent::strict(state.trimmed),
        Resume::KafkaWentBack(_) => Extent::strict(watermark),
        _ => last.extent(),
    };
    let order = producer.config.producer.order;
    let legacy = Legacy { watermark, extent, unmet: lease.unmet, had_late_rows: state.has_late_rows };
    let late = LateRows::begin(order, legacy);
    if late.is_some() && !plan.survey.outbox.is_trimmed() {
        return Err(Error::refused(
            "the outbox is not trimmed, so its late rows cannot be told from published ones",
            "set `trim = true` under [outbox] and run `tidemark init`; turn it off only once strict order has settled",
        ));
    }
    let (start, extent) =
        (late.as_ref().map_or(watermark, LateRows::watermark), late.as_ref().map(LateRows::extent));
    if store.sequence_is_behind(&plan.survey.outbox, start).await? {
        let reason = format!("the outbox's sequence was set back below the watermark {start}");
        let from = if plan.survey.outbox.is_trimmed() { 0 } else { start };
        catch_up(store, lease, &plan, from, Mark { epoch: lease.epoch, watermark: start }, Some(reason))
            .await?;
        return Ok(None);
    }

    let progress_topic = producer.kafka.names().progress_topic();
    let topic_id = plan.topics.info[&progress_topic].id.clone();
    if last.epoch > 0 && last.topic_id != topic_id {
        let what = format!(
            "Kafka lost manifests: topic {progress_topic} was made again, and a later one replaces them"
        );
        record_incident(store, &what).await?;
    }
    let mut manifest = Manifest {
        epoch: lease.epoch,
        watermark,
        unmet: lease.unmet,
        extent,
        queued_at: 0,
        backlog: false,
        topic_id,
        database: producer.kafka.names().places().database.clone(),
        streams: BTreeMap::new(),
        // A clone that is listening must not take a new term for silence.
        heartbeat: last.heartbeat.clone(),
    };
    for stream in &plan.streams {
        let schema = &stream.binding().schema;
        let topic = producer.kafka.names().topic_of(schema);
        let info = &plan.topics.info[&topic];
        let earlier = last.streams.get(&schema.stream);
        if earlier.is_some_and(|earlier| earlier.topic_id != info.id && earlier.topic == schema.topic) {
            record_incident(
                store,
                &format!(
                    "topic {topic} was deleted and made again; events that were not yet stored are a hole"
                ),
            )
            .await?;
        } else if earlier.is_some_and(|earlier| earlier.lasts.len() < info.partitions) {
            tracing::warn!(
                topic,
                partitions = info.partitions,
                "the topic has more partitions, so keys move; seq still orders their events"
            );
        }
        let mut lasts = earlier.map(|earlier| earlier.lasts.clone()).unwrap_or_default();
        lasts.resize(lasts.len().max(info.partitions), 0);
        if let Resume::KafkaWentBack(_) = decision {
            // Any partition may have held an event this high. Claiming so makes the sinks record the holes.
            lasts.fill(watermark);
        }
        // An unregistered stream stays as it was announced. Leaving it out would reset its partitions' chains.
        let announced = earlier.map(|earlier| (earlier.generation, earlier.version));
        let Some((generation, version)) =
            stream.unregistered.as_ref().map_or(Some(schema.rank()), |_| announced)
        else {
            continue;
        };
        let mark =
            earlier.filter(|it| it.generation == generation).map(|it| it.mark.clone()).unwrap_or_default();
        let progress = StreamProgress {
            generation,
            version,
            topic: schema.topic.clone(),
            topic_id: info.id.clone(),
            lasts,
            mark,
        };
        manifest.streams.insert(schema.stream.clone(), progress);
    }
    if let Resume::KafkaWentBack(_) = decision {
        record_incident(
            store,
            &format!(
                "Kafka lost manifests: it remembers seq {}, and seq {watermark} was published",
                last.watermark
            ),
        )
        .await?;
    }

    lease.commit_first_intent(store, watermark, order, late.is_some()).await?;
    let aside = Aside::new(&plan, store.suspensions().await?, watermark);
    let streams = plan.streams.iter().map(|stream| stream.binding().name().to_owned()).collect();
    let held = aside.held(manifest.extent().covered);
    let mut publisher = Publisher {
        transactions,
        manifest,
        streams,
        published: lease.published.clone(),
        covered: watch::Sender::new(0),
    };
    let publisher = producer.kafka.blocking(move |_| {
        publisher.transactions.publish_control(&control_records)?;
        // An empty batch tells the sinks of the streams and their schemas, even if nothing is ever written.
        publisher.publish(&Batch {
            through: watermark,
            extent,
            queued_at: unix_millis(SystemTime::now()),
            has_backlog: false,
            streams: Vec::new(),
            held,
        })?;
        Ok(publisher)
    });
    Ok(Some(Opening { plan, aside, late, publisher: publisher.await? }))
}

/// Comes before fencing, or a producer on the wrong database would keep interrupting the right one.
async fn check_entitled(
    producer: &Producer,
    store: &Store,
    survey: &Survey,
    last_term: Option<(i64, ServerRun)>,
) -> Result<()> {
    let read = producer.kafka.blocking(|kafka| {
        let reader = PartitionReader::new(kafka)?;
        Ok((reader.control_records(Reach::Decided)?, reader.last_manifest(Reach::Decided)?))
    });
    let (control, last) = read.await?;
    store.check_owns_topics(Some(&survey.pipeline), control.owner.as_ref()).await?;
    // After a restart of PostgreSQL, the heartbeat of the other run may be this very process's, which has stopped.
    if last_term.is_some() && last_term == last.and_then(|last| Some((last.epoch, last.heartbeat?.server))) {
        return Ok(());
    }
    store.yield_to_rival(Ear::Kafka(&producer.kafka, &survey.pipeline.installation), &producer.config).await
}

/// A PostgreSQL that went back may have forgotten schema versions that Kafka and ClickHouse know. Such a stream
/// starts a new generation, since its table may have columns and types that the source no longer has. Where only
/// the serving settings differ, the table fits, and a later version is enough to restate them.
async fn restore_schemas(store: &Store, survey: &Survey, control: &ControlRecords) -> Result<bool> {
    let mut restarted = false;
    for stream in &survey.streams {
        let ours = &stream.binding().schema;
        let Some(known) =
            control.latest(&ours.stream).filter(|known| known.rank() >= ours.rank() && *known != ours)
        else {
            continue;
        };
        let mut binding = stream.binding().clone();
        binding.schema.remember_archive(known);
        restarted = true;
        if ours.has_table_of(known) {
            binding.schema.version = known.version + 1;
            let restated = Evolution { binding, owed: Vec::new() };
            let transaction = store.begin().await?;
            transaction.save(stream.state.revision, &restated, &survey.outbox).await?;
            transaction.commit().await?;
            continue;
        }
        (binding.schema.generation, binding.schema.since) = (known.generation, known.since);
        let what =
            format!("PostgreSQL went back past a change to stream {}, which is loaded anew", ours.stream);
        let transaction = store.begin().await?;
        transaction.save(stream.state.revision, &binding.rebuilt(what.clone()), &survey.outbox).await?;
        record_incident(&transaction, &what).await?;
        transaction.commit().await?;
    }
    Ok(restarted)
}

async fn record_incident(store: &Store, what: &str) -> Result<()> {
    tracing::error!("{what}");
    metrics::INCIDENTS.inc();
    metrics::LAST_INCIDENT.set(metrics::timestamp(SystemTime::now()));
    store.record_incident(what).await
}

/// Brings PostgreSQL past what Kafka has published. Seqs up to there may have been drawn again, so their rows
/// above `from` are queued anew, and what was lost is left to a resync. `reason` is `None` for a new
/// installation on old topics, whose first load covers everything.
async fn catch_up(
    store: &Store,
    lease: &Lease,
    plan: &Plan,
    from: Seq,
    mark: Mark,
    reason: Option<String>,
) -> Result<()> {
    let outbox = &plan.survey.outbox;
    move_sequence_past(store, outbox, mark.watermark).await?;
    let mut frontier = Frontier::new(0);
    loop {
        frontier.observe(mark.watermark, &store.holders(outbox).await?);
        if frontier.settled() >= mark.watermark {
            break;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let all_queued = requeue(store, plan, from, mark.watermark).await?;

    let transaction = store.begin().await?;
    lease.catch_up(&transaction, mark).await?;
    if let Some(reason) = reason.or_else(|| (!all_queued).then(|| "outbox rows were passed over".to_owned()))
    {
        for binding in plan.streams.iter().map(|stream| stream.binding()) {
            transaction.add_resync(binding.name(), &reason, !binding.loses_changes()).await?;
        }
        record_incident(&transaction, &reason).await?;
    }
    transaction.commit().await
}

async fn move_sequence_past(store: &Store, outbox: &Outbox, watermark: Seq) -> Result<()> {
    loop {
        let drawn: Seq = store.one("SELECT nextval($1)", &[&outbox.sequence_oid]).await?.get(0);
        match watermark - drawn {
            ..=0 => return Ok(()),
            behind @ ..=MAX_DRAWN => {
                store
                    .one(
                        "SELECT max(nextval($1)) FROM generate_series(1, $2)",
                        &[&outbox.sequence_oid, &behind],
                    )
                    .await?
            }
            _ => store.one("SELECT setval($1, $2)", &[&outbox.sequence_oid, &watermark]).await?,
        };
    }
}

/// Says whether every row in the range could be queued again.
async fn requeue(store: &Store, plan: &Plan, mut after: Seq, through: Seq) -> Result<bool> {
    loop {
        let page = Page::read(store, plan, (after, None), REQUEUE_ROWS, true).await?;
        let in_range = page.seqs.partition_point(|seq| *seq <= through);
        let Some(last) = page.seqs[..in_range].last() else { return Ok(true) };
        after = *last;
        let changes = page.changes(in_range);
        for (stream, changes) in
            plan.streams.iter().zip(&changes.by_stream).filter(|(_, changes)| !changes.is_empty())
        {
            let keys: Vec<_> = changes.iter().map(|change| change.key()).collect();
            store.queue_keys(&plan.survey.outbox, stream.binding(), Provenance::Requeued, &keys).await?;
        }
        if changes.rows < in_range {
            return Ok(false);
        }
    }
}
