//! The reconciler as a service: which pass each stream is due, and when.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant, SystemTime};

use tidemark_connect::clickhouse::Hole;
use tidemark_connect::health::StageHealth;
use tidemark_connect::{ErrorKind, Result, metrics};
use tidemark_control::StreamState;
use tidemark_control::passes::Leftover;
use tidemark_rules::comparison::Difference;
use tidemark_schemas::binding::Problem;
use tokio_util::sync::CancellationToken;

use crate::{Depth, Options, Reconciler, StreamReport};

const TICK: Duration = Duration::from_secs(1);
/// Holes are asked for less often than resyncs, because ClickHouse's queries cost more.
const TICKS_PER_HOLE_CHECK: u64 = 3;
const HEARTBEAT: Duration = Duration::from_secs(3);
/// Unless the file says otherwise, so that a pass in the background never takes all that the servers have.
const DEFAULT_ROWS_PER_SECOND: usize = 100_000;
const RETRY_FAILED_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Schedule {
    summarised: Option<Instant>,
    /// When this process last took a full pass to its end, clean or not.
    passed: Option<Instant>,
    /// A summary found something, or a pass left it.
    wants_full: bool,
    /// A pass failed or left something unmended, and would do so again at once. What was owed then is kept, so
    /// that a new resync or hole does not have to wait.
    rests: Option<(Instant, Owed)>,
    failure: Option<String>,
}

type Owed = (Vec<i64>, usize);

impl Reconciler {
    /// Runs until shutdown. A pass that is cut short carries on from its checkpoint next time.
    pub async fn serve(self, health: StageHealth, shutdown: CancellationToken) -> Result<()> {
        let mut schedules = HashMap::new();
        loop {
            let working = async {
                tokio::try_join!(
                    self.work(&health, &mut schedules),
                    self.heartbeat(),
                    Box::pin(self.reclaim_when_due())
                )
            };
            let Some(Err(error)) = shutdown.run_until_cancelled(working).await else { return Ok(()) };
            if error.kind == ErrorKind::NotInitialised && schedules.is_empty() {
                return Err(error);
            }
            health.back_off(&error, &shutdown).await;
        }
    }

    /// Tells `wait` that a hole will be closed, and keeps the metrics current during a long pass.
    async fn heartbeat(&self) -> Result<Infallible> {
        let store = self.connect().await?;
        store.require_installed().await?;
        metrics::PASS_INTERVAL.set(self.config.reconciler.full_interval.as_secs_f64());
        loop {
            if self.config.reconciler.repair {
                store.announce_reconciler(HEARTBEAT * 2).await?;
            }
            export(&store.streams().await?, &store.leftovers().await?);
            tokio::time::sleep(HEARTBEAT).await;
        }
    }

    async fn work(
        &self,
        health: &StageHealth,
        schedules: &mut HashMap<String, Schedule>,
    ) -> Result<Infallible> {
        let store = self.connect().await?;
        store.require_installed().await?;
        let mut holes = Vec::new();
        for tick in 0_u64.. {
            if tick % TICKS_PER_HOLE_CHECK == 0 {
                holes = self.open_holes().await?;
            }
            if schedules.values().all(|schedule| schedule.failure.is_none()) {
                health.ready();
            }
            let streams = store.streams().await?;
            schedules.retain(|name, _| streams.iter().any(|stream| stream.binding.name() == name));
            let (loads, resyncs, leftovers) =
                (store.loads().await?, store.resyncs().await?, store.leftovers().await?);
            for stream in streams.iter().filter(|stream| {
                !loads.iter().any(|load| load.stream == stream.binding.name() && !load.has_failed())
            }) {
                let name = stream.binding.name();
                let resyncs = || resyncs.iter().filter(|resync| resync.stream == name);
                let is_sliced = resyncs().all(|resync| resync.slice.is_some());
                let owed = (
                    resyncs().map(|resync| resync.id).collect(),
                    holes.iter().filter(|hole| hole.stream == name).count(),
                );
                let schedule = schedules.entry(name.to_owned()).or_default();
                schedule.wants_full |= self.config.reconciler.repair && leftovers.contains_key(name);
                if let Some(depth) = self.due(stream, schedule, &owed, is_sliced) {
                    let refusal = self.run_due(name, depth, schedule, owed, health).await;
                    store.note_refusal(name, refusal.as_ref()).await?;
                    holes = self.open_holes().await?;
                }
            }
            tokio::time::sleep(TICK.min(self.config.reconciler.summary_interval)).await;
        }
        unreachable!("the ticks never run out")
    }

    /// Listing the tables costs several times as much as finding that there is no hole at all.
    async fn open_holes(&self) -> Result<Vec<Hole>> {
        if self.clickhouse.has_open_holes().await? {
            self.clickhouse.open_holes(&self.clickhouse.tables().await?).await
        } else {
            Ok(Vec::new())
        }
    }

    fn due(&self, stream: &StreamState, schedule: &Schedule, owed: &Owed, is_sliced: bool) -> Option<Depth> {
        let config = &self.config.reconciler;
        if schedule.rests.as_ref().is_some_and(|(until, then)| Instant::now() < *until && then == owed) {
            return None;
        }
        let is_older = |at: Option<Instant>, interval| at.is_none_or(|at| at.elapsed() >= interval);
        let unverified =
            stream.verified_seconds_ago.is_none_or(|age| age >= config.full_interval.as_secs_f64());
        let (resyncs, holes) = owed;
        if is_sliced && !resyncs.is_empty() && *holes == 0 && !schedule.wants_full {
            Some(Depth::Partitions)
        } else if *owed != Owed::default()
            || schedule.wants_full
            || (unverified && is_older(schedule.passed, config.full_interval))
        {
            Some(Depth::Full)
        } else {
            is_older(schedule.summarised, config.summary_interval).then_some(Depth::Summary)
        }
    }

    /// Returns what a server has refused, which no retry will cure.
    async fn run_due(
        &self,
        stream: &str,
        depth: Depth,
        schedule: &mut Schedule,
        owed: Owed,
        health: &StageHealth,
    ) -> Option<Problem> {
        let config = &self.config.reconciler;
        let options = Options {
            depth,
            // What a summary finds is left to the full pass that follows it, whose brake sees the whole table.
            repair: config.repair && depth != Depth::Summary,
            allow_deletes: false,
            resume: true,
            rows_per_second: Some(config.rows_per_second.map_or(DEFAULT_ROWS_PER_SECOND, usize::from)),
            runner: "service",
        };
        let report = self.pass(stream, options, &|_, _, _| {}).await;
        let now = Instant::now();
        (schedule.failure, schedule.rests) = (report.error.clone(), None);
        if let Some(error) = report.failure.clone() {
            let mut error = error.during("it could not be compared").of_stream(stream);
            if error.kind.is_stale() {
                error.kind = ErrorKind::Unavailable;
            }
            health.failed(&error);
            schedule.rests =
                Some((now + RETRY_FAILED_AFTER.max(Duration::from_secs_f64(report.seconds)), owed));
            let is_refusal =
                error.code.is_some() && matches!(error.kind, ErrorKind::Refused | ErrorKind::BadData);
            return is_refusal.then(|| error.during("the reconciler fails").problem);
        }
        log(&report);
        (schedule.summarised, schedule.wants_full) =
            (Some(now), depth != Depth::Full && report.unmended() > 0);
        if depth == Depth::Full {
            schedule.passed = Some(now);
            metrics::UNCHECKED.with_label_values(&[stream]).set(report.unchecked as i64);
            metrics::BRAKED.with_label_values(&[stream]).set(report.braked.is_some().into());
            if report.unmended() > 0 {
                schedule.rests = Some((
                    now + config.summary_interval.max(Duration::from_secs_f64(report.seconds * 10.0)),
                    owed,
                ));
            }
        }
        None
    }
}

/// What PostgreSQL remembers of the passes, whichever process made them.
fn export(streams: &[StreamState], leftovers: &BTreeMap<String, Leftover>) {
    let exists = |name: &str| streams.iter().any(|stream| stream.binding.name() == name);
    for gauge in [&metrics::VERIFIED, &metrics::UNMENDED, &metrics::BRAKED, &metrics::UNCHECKED] {
        metrics::keep_streams(gauge, exists);
    }
    metrics::keep_streams(&metrics::CLEAN_PASS, exists);
    let now = metrics::timestamp(SystemTime::now());
    for stream in streams {
        let name = [stream.binding.name()];
        metrics::VERIFIED.with_label_values(&name).set(stream.verified.unwrap_or(0));
        metrics::CLEAN_PASS
            .with_label_values(&name)
            .set(stream.verified_seconds_ago.map_or(0.0, |ago| now - ago));
        let leftover = leftovers.get(name[0]);
        metrics::UNMENDED.with_label_values(&name).set(leftover.is_some().into());
        metrics::BRAKED.with_label_values(&name).set(leftover.is_some_and(|left| left.is_braked).into());
        metrics::UNCHECKED.with_label_values(&name);
        metrics::REPAIRS.with_label_values(&name);
        Difference::ALL
            .iter()
            .for_each(|kind| _ = metrics::DIFFERENCES.with_label_values(&[name[0], kind.name()]));
    }
}

fn log(report: &StreamReport) {
    let StreamReport { stream, depth, watermark, compared, repaired, unchecked, .. } = report;
    match (&report.braked, report.found(), depth) {
        (Some(reason), ..) => tracing::error!(stream, "{reason}"),
        (None, 0, Depth::Summary) => tracing::debug!(stream, watermark, compared, "the sample is equal"),
        (None, 0, Depth::Partitions) => {
            tracing::info!(stream, watermark, compared, "the partitions are equal")
        }
        (None, 0, Depth::Full) => {
            tracing::info!(stream, watermark, compared, unchecked, "a full pass found no difference")
        }
        (None, found, _) => {
            tracing::warn!(stream, ?depth, watermark, compared, found, repaired, unchecked, "rows differed")
        }
    }
}
