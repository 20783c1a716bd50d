//! One session: a thread that follows the manifests, one that reads the group's partitions, and the writer.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tidemark_connect::{Error, Result, failpoint};
use tidemark_rules::backoff::Backoff;
use tidemark_schemas::records::Manifest;
use tokio::sync::{mpsc, watch};

use crate::batch::Batch;
use crate::group::{Group, Poller};
use crate::targets::{Lane, Targets};
use crate::writer::Writer;
use crate::{Sink, manifests};

/// How often an idle sink makes sure that its tables and their ledger are still there.
const IDLE_CHECK: Duration = Duration::from_secs(3);

/// `Ok` means shutdown.
pub async fn run(sink: &Sink) -> Result<()> {
    let Some(targets) =
        sink.shutdown.run_until_cancelled(Targets::prepare(&sink.kafka, &sink.clickhouse)).await
    else {
        return Ok(());
    };
    let targets = Arc::new(targets?);
    let group = Group::join(sink, targets.clone())?;

    // One batch fills and one waits while one is written.
    let (batch_sender, batches) = mpsc::channel(1);
    let (manifest_sender, manifests) = mpsc::channel(64);
    let (lane_sender, lanes) = watch::channel(BTreeSet::new());
    let (latest_sender, latest) = watch::channel(Arc::new(targets.manifest.clone()));
    let poller = Poller::new(sink, group.clone(), batch_sender, lane_sender, latest);
    let polling = tokio::task::spawn_blocking(move || poller.run());
    let (kafka, followed) = (sink.kafka.clone(), targets.clone());
    let following = tokio::task::spawn_blocking(move || {
        manifests::follow(&kafka, &followed, &manifest_sender, &latest_sender)
    });

    let joined = |result: Result<Result<()>, _>| {
        result.unwrap_or_else(|_| Err(Error::superseded("a thread of the sink ended")))
    };
    let written = tokio::select! {
        written = write(Writer::new(sink, targets.clone()), &group, batches, manifests, lanes) => written,
        Err(damage) = watch_tables(sink, &targets) => Err(damage),
        followed = following => joined(followed),
    };
    let polled = joined(polling.await);
    // Leaving the group waits for the last commit, and hands the partitions on without a timeout.
    _ = tokio::task::spawn_blocking(move || drop(group)).await;
    written.and(polled)
}

/// Ends the session when a table or a view has been tampered with, so that the next one puts it right.
async fn watch_tables(sink: &Sink, targets: &Targets) -> Result<Infallible> {
    loop {
        tokio::time::sleep(IDLE_CHECK * 2).await;
        // The writer reports a server that is away.
        for table in sink.clickhouse.tables().await.unwrap_or_default() {
            if targets.streams.iter().any(|target| target.table.uuid == table.uuid) {
                table.check_intact()?;
            }
        }
    }
}

/// Returns when the poller has gone and its last batch is stored.
async fn write(
    mut writer: Writer,
    group: &Group,
    mut batches: mpsc::Receiver<Batch>,
    mut manifests: mpsc::Receiver<Arc<Manifest>>,
    mut lanes: watch::Receiver<BTreeSet<Lane>>,
) -> Result<()> {
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));
    let mut stored = Instant::now();
    let mut delay = backoff.next_delay();
    writer.store(Batch::default()).await?;
    loop {
        let worth_a_look = writer
            .served
            .waits_for_others(&writer.targets, &writer.books, |lane| lanes.borrow().contains(&lane));
        let look_at = stored + if worth_a_look { delay } else { IDLE_CHECK };
        let batch = tokio::select! {
            biased;
            Some(manifest) = manifests.recv() => {
                writer.served.push(manifest);
                continue;
            }
            batch = batches.recv() => match batch {
                Some(batch) => batch,
                None => return Ok(()),
            },
            Ok(()) = lanes.changed() => continue,
            () = tokio::time::sleep_until(look_at.into()) => Batch::default(),
        };
        let positions = writer.store(batch).await?;
        if !positions.is_empty() {
            failpoint("before_offsets");
            group.commit(&positions);
            failpoint("after_offsets");
        }
        if !positions.is_empty() || !worth_a_look {
            backoff.reset();
        }
        (stored, delay) = (Instant::now(), backoff.next_delay());
    }
}
