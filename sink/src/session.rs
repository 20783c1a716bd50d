//! One session: a thread that follows the manifests, one that reads the group's partitions, and the writer.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tidemark_connect::{Error, Result, failpoint, metrics};
use tidemark_rules::Seq;
use tidemark_rules::backoff::{Backoff, relaxed};
use tidemark_rules::batching::{Cadence, RecentWork};
use tidemark_schemas::records::Manifest;
use tokio::sync::{mpsc, watch};

use crate::batch::Batch;
use crate::group::Group;
use crate::inserts::Inserted;
use crate::manifests::Progress;
use crate::poller::Poller;
use crate::suspensions::Suspensions;
use crate::targets::{Lane, Targets};
use crate::writer::Writer;
use crate::{Sink, consumer_lag, manifests, swaps};

/// How often an idle sink makes sure that its tables and their ledger are still there.
const IDLE_CHECK: Duration = Duration::from_secs(3);

/// Rows show sooner if small batches share one write of the ledger, which takes twice as long as their insert.
const LEDGER_CADENCE: Cadence = Cadence { shortest: Duration::ZERO, longest: Duration::from_millis(500) };

/// How long the other streams wait for a step in the migration of one table.
const STEP_PATIENCE: Duration = Duration::from_secs(2);

/// `Ok` means shutdown.
pub async fn run(sink: &Sink) -> Result<()> {
    let Some(targets) = sink
        .shutdown
        .run_until_cancelled(Targets::prepare(&sink.kafka, &sink.clickhouse, STEP_PATIENCE))
        .await
    else {
        return Ok(());
    };
    let targets = Arc::new(targets?);
    let group = Group::join(sink, targets.clone())?;

    let (batch_sender, batches) = mpsc::channel(1);
    let (manifest_sender, manifests) = mpsc::channel(64);
    let (lane_sender, lanes) = watch::channel(BTreeSet::new());
    let (latest_sender, latest) = watch::channel(Arc::new(targets.manifest.clone()));
    let (served_sender, served) = watch::channel(None);
    let suspensions = Suspensions::default();
    let poller =
        Poller::new(sink, group.clone(), batch_sender, lane_sender, latest.clone(), suspensions.clone());
    let polling = tokio::task::spawn_blocking(move || poller.run());
    let (kafka, followed) = (sink.kafka.clone(), targets.clone());
    let following = tokio::task::spawn_blocking(move || {
        manifests::follow(&kafka, &followed, &manifest_sender, &latest_sender)
    });

    let joined = |result: Result<Result<()>, _>| {
        result.unwrap_or_else(|_| Err(Error::superseded("a thread of the sink ended")))
    };
    let is_behind = || *served.borrow() < Some(latest.borrow().watermark);
    let written = tokio::select! {
        written = write(sink, &group, &suspensions, batches, manifests, lanes, served_sender) => written,
        never = consumer_lag::watch(&sink.kafka, &targets, || is_behind() || !suspensions.suspended().is_empty()) => match never {},
        never = Box::pin(suspensions.report(sink, &targets, is_behind)) => match never {},
        never = Box::pin(swaps::run(sink, &targets, &suspensions)) => match never {},
        () = Box::pin(targets.until_one_is_ready(&sink.kafka, &sink.clickhouse)) => Err(Error::changed("a stream's table is ready")),
        Err(damage) = watch_tables(sink, &targets, latest.clone()) => Err(damage),
        followed = following => joined(followed),
    };
    if let Err(error) = &written {
        // While this sink is still a member: from outside, that works only in a group that is empty.
        sink.complain(error).await;
    }
    // Other sinks may carry on, and what this one last knew would contradict them.
    for gauge in [&metrics::SERVED, &metrics::CONSUMER_LAG, &metrics::HOLES, &metrics::PARKED] {
        gauge.reset();
    }
    let polled = joined(polling.await);
    // Leaving the group waits for the last commit, and hands the partitions on without a timeout.
    _ = tokio::task::spawn_blocking(move || drop(group)).await;
    written.and(polled)
}

/// Ends the session when a table or a view has been tampered with, so that the next one puts it right.
async fn watch_tables(
    sink: &Sink,
    targets: &Targets,
    latest: watch::Receiver<Arc<Manifest>>,
) -> Result<Infallible> {
    let (mut published, mut looked, mut watermark) = (Instant::now(), Instant::now(), 0);
    let mut suspected = BTreeSet::new();
    loop {
        tokio::time::sleep(IDLE_CHECK * 2).await;
        if latest.borrow().watermark > std::mem::replace(&mut watermark, latest.borrow().watermark) {
            published = Instant::now();
        }
        if looked.elapsed() < relaxed(IDLE_CHECK * 2, published.elapsed()) {
            continue;
        }
        looked = Instant::now();
        // The writer reports a server that is away.
        if let Ok(of_tables) = sink.clickhouse.owner().await
            && of_tables.is_some()
            && of_tables != targets.owner
        {
            return Err(Error::changed("the ClickHouse tables have a new owner"));
        }
        let Ok(tables) = sink.clickhouse.tables().await else { continue };
        let mut ours = Vec::new();
        for was in targets.streams.iter().map(|target| &target.table) {
            let gone = || {
                Error::changed(format!(
                    "the table of stream {} is gone, or has lost its comment",
                    was.stream()
                ))
            };
            let table = tables.iter().find(|table| table.uuid == was.uuid).ok_or_else(gone)?;
            table.check_intact().map_err(|error| Error::changed(error.problem.cause))?;
            if table.layout().dialect() != was.layout().dialect() {
                return Err(Error::changed("ClickHouse's version has changed"));
            }
            ours.extend((table.schema() == was.schema()).then_some(table));
        }
        // At the second look, because another process may be replacing them just now.
        let earlier = std::mem::take(&mut suspected);
        for table in sink.clickhouse.with_outdated_views(ours).await.unwrap_or_default() {
            let show = async { sink.clickhouse.maker().await?.show_again(table).await };
            if !earlier.contains(&table.uuid) {
                suspected.insert(table.uuid.clone());
            } else if let Err(error) = Box::pin(show).await {
                tracing::warn!(stream = table.stream(), "its views cannot be brought up to date: {error}");
            }
        }
    }
}

/// Returns when the poller has gone and its last batch is stored.
async fn write(
    sink: &Sink,
    group: &Group,
    suspensions: &Suspensions,
    mut batches: mpsc::Receiver<Batch>,
    mut manifests: mpsc::Receiver<Progress>,
    mut lanes: watch::Receiver<BTreeSet<Lane>>,
    served: watch::Sender<Option<Seq>>,
) -> Result<()> {
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));
    let (mut stored, mut worked) = (Instant::now(), Instant::now());
    let mut delay = backoff.next_delay();
    let targets = &group.targets;
    let (mut writer, mut next) = (Writer::new(sink, targets.clone(), suspensions.clone()), None);
    let (mut unvouched, mut vouch_at, mut vouchings) =
        (Inserted::default(), Instant::now(), RecentWork::default());
    writer.store(Inserted::default()).await?;
    loop {
        let worth_a_look =
            writer.served.waits_for_others(targets, &writer.books, |lane| lanes.borrow().contains(&lane));
        let is_due = writer.heartbeats.is_due(writer.served.covered());
        let look_at = if !unvouched.positions.is_empty() {
            vouch_at
        } else if is_due {
            stored
        } else if worth_a_look {
            stored + delay
        } else {
            stored + relaxed(IDLE_CHECK, worked.elapsed())
        };
        let inserted = tokio::select! {
            biased;
            Some(progress) = manifests.recv() => {
                match progress {
                    Progress::Manifest(manifest) => {
                        // Those that are looked back on may speak of other streams and schemas.
                        if targets.still_fit(&manifest) {
                            writer.heartbeats.note(&manifest);
                        }
                        writer.served.push(manifest)
                    }
                    Progress::NothingNewer(time) => writer.served.saw_nothing_newer(time),
                }
                continue;
            }
            Some(inserted) = async { next.take() } => inserted,
            batch = batches.recv() => match batch {
                Some(batch) => suspensions.insert(sink, targets, batch).await?,
                None if unvouched.positions.is_empty() => return Ok(()),
                None => Inserted::default(),
            },
            Ok(()) = lanes.changed() => continue,
            () = tokio::time::sleep_until(look_at.into()) => Inserted::default(),
        };
        let may_wait = !inserted.positions.is_empty() && inserted.is_plain() && Instant::now() < vouch_at;
        let inserted = inserted.after(std::mem::take(&mut unvouched));
        if may_wait {
            unvouched = inserted;
            continue;
        }
        let has_moved = !inserted.positions.is_empty();
        let mut vouch = pin!(async {
            let began = Instant::now();
            let positions = writer.store(inserted).await?;
            served.send_replace(writer.served.through);
            if has_moved {
                vouchings.record(began.elapsed());
                vouch_at = began + LEDGER_CADENCE.after(vouchings.usual());
                failpoint("before_offsets");
                group.commit(&positions);
                failpoint("after_offsets");
            }
            Ok(())
        });
        // The next batch's rows need not wait for this one's books.
        tokio::select! {
            biased;
            vouched = &mut vouch => vouched?,
            Some(batch) = batches.recv() => next = Some(tokio::try_join!(vouch, suspensions.insert(sink, targets, batch))?.1),
        }
        if has_moved {
            worked = Instant::now();
        }
        if has_moved || !worth_a_look {
            backoff.reset();
        }
        (stored, delay) = (Instant::now(), backoff.next_delay());
    }
}
