//! The reconciler as a service: one pass at a time, and the most pressing first. Summaries go in rounds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant, SystemTime};

use tidemark_connect::clickhouse::Hole;
use tidemark_connect::health::StageHealth;
use tidemark_connect::{Error, ErrorKind, Result, metrics};
use tidemark_control::passes::Leftover;
use tidemark_control::{Store, StreamCache, StreamState};
use tidemark_rules::comparison::Difference;
use tidemark_schemas::binding::Problem;
use tokio_util::sync::CancellationToken;

use crate::round::Round;
use crate::schedule::{Due, Owed, Schedule};
use crate::{Depth, Options, Reconciler, StreamReport};

const TICK: Duration = Duration::from_secs(1);
/// Holes are asked for less often than resyncs, because ClickHouse's queries cost more.
const HOLE_CHECK_INTERVAL: Duration = Duration::from_secs(3);
const HEARTBEAT: Duration = Duration::from_secs(3);
/// Unless the file says otherwise, so that a pass in the background never takes all that the servers have.
const DEFAULT_ROWS_PER_SECOND: usize = 100_000;
/// A routine pass that has had to give way is then left alone for this long, in which it reaches a checkpoint.
const ROUTINE_TURN: Duration = Duration::from_secs(10);

/// How many streams' summaries share a round, all of which is given up for a pressing pass.
const SUMMARIES_AT_ONCE: usize = 50;

type Schedules = HashMap<String, Schedule>;

/// What the last agenda read.
#[derive(Default)]
struct Seen {
    /// With when that was.
    holes: Option<(Instant, Vec<Hole>)>,
    streams: StreamCache,
}

/// The passes that could start now, most pressing first.
struct Agenda {
    due: Vec<Due>,
    /// The streams that are suspended or locked, for which a pass would only wait.
    held_up: BTreeSet<String>,
}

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
        let mut streams = StreamCache::default();
        loop {
            if self.config.reconciler.repair {
                store.announce_reconciler(HEARTBEAT * 2).await?;
            }
            export(streams.read(&store).await?, &store.leftovers().await?);
            tokio::time::sleep(HEARTBEAT).await;
        }
    }

    async fn work(&self, health: &StageHealth, schedules: &mut Schedules) -> Result<Infallible> {
        let store = self.connect().await?;
        store.require_installed().await?;
        let (mut seen, mut routine_is_owed) = (Seen::default(), false);
        let mut last_routine = Instant::now();
        loop {
            if schedules.values().all(|schedule| !schedule.has_failed) {
                health.ready();
            }
            let mut due = self.agenda(&store, schedules, &mut seen).await?.due;
            // Resyncs can be owed without end, as for a view over a busy table.
            let is_starved = last_routine.elapsed() > ROUTINE_TURN * 6;
            let routine = due.iter().position(|due| !due.is_urgent());
            let Some(place) = routine.filter(|_| is_starved).or((!due.is_empty()).then_some(0)) else {
                last_routine = Instant::now();
                tokio::time::sleep(TICK.min(self.config.reconciler.summary_interval)).await;
                continue;
            };
            let mut turn = vec![due.swap_remove(place)];
            if turn[0].depth == Depth::Summary {
                turn.extend(
                    due.into_iter().filter(|due| due.depth == Depth::Summary).take(SUMMARIES_AT_ONCE - 1),
                );
            }
            let (due, began) = (&turn[0], Instant::now());
            let protection = if is_starved || routine_is_owed { ROUTINE_TURN } else { Duration::ZERO };
            let give_way = async {
                let mut was_held_up = false;
                loop {
                    tokio::time::sleep(TICK).await;
                    let agenda = self.agenda(&store, schedules, &mut seen).await?;
                    let is_outranked = !due.is_urgent() && agenda.due.iter().any(Due::is_urgent);
                    let is_held_up = turn.iter().any(|due| agenda.held_up.contains(&due.stream));
                    if (is_outranked && began.elapsed() > protection) || (is_held_up && was_held_up) {
                        return Ok::<_, Error>(());
                    }
                    was_held_up = is_held_up;
                }
            };
            // A pass that is dropped carries on from its checkpoint.
            let reports = tokio::select! {
                reports = Box::pin(self.run_due(&turn)) => Some(reports),
                given_way = Box::pin(give_way) => given_way.map(|()| None)?,
            };
            if !due.is_urgent() || routine.is_none() {
                last_routine = Instant::now();
            }
            if !due.is_urgent() {
                routine_is_owed = reports.is_none();
            }
            for (due, report) in turn.into_iter().zip(reports.unwrap_or_default()) {
                announce(&report, health);
                store.note_refusal(&due.stream, refusal(&report).as_ref()).await?;
                schedules.entry(due.stream.clone()).or_default().note(&self.config.reconciler, due, &report);
                seen.holes.take_if(|(_, holes)| !holes.is_empty());
            }
        }
    }

    async fn agenda(
        &self,
        store: &Store,
        schedules: &mut Schedules,
        Seen { holes, streams }: &mut Seen,
    ) -> Result<Agenda> {
        if holes.as_ref().is_none_or(|(read_at, _)| read_at.elapsed() > HOLE_CHECK_INTERVAL) {
            *holes = Some((Instant::now(), self.open_holes().await?));
        }
        let (config, streams) = (&self.config.reconciler, streams.read(store).await?);
        schedules.retain(|name, _| streams.iter().any(|stream| stream.binding.name() == name));
        let (loads, resyncs) = (store.loads().await?, store.resyncs().await?);
        let (leftovers, unverified) = (store.leftovers().await?, store.unverified().await?);
        let mut due = Vec::new();
        for stream in streams {
            let name = stream.binding.name();
            let resyncs = || resyncs.iter().filter(|resync| resync.stream == name);
            let owed = Owed {
                resyncs: resyncs().map(|resync| resync.id).collect(),
                is_whole_table: resyncs().any(|resync| resync.slice.is_none()),
                holes: holes.iter().flat_map(|(_, holes)| holes).filter(|hole| hole.stream == name).count(),
                unverified: unverified.contains(name).then_some(stream.binding.schema.generation),
            };
            let schedule = schedules.entry(name.to_owned()).or_default();
            schedule.wants_full |= config.repair && leftovers.contains_key(name);
            let is_loading = loads.iter().any(|load| load.stream == name && !load.has_failed());
            due.extend(schedule.due(config, stream, owed).filter(|_| !is_loading));
        }
        let mut held_up = BTreeSet::new();
        if !due.is_empty() {
            let bindings: Vec<_> = streams.iter().map(|stream| &stream.binding).collect();
            let (lockers, of_producer) = (store.lockers(bindings.clone()).await?, store.suspensions().await?);
            held_up
                .extend(bindings.iter().filter(|it| lockers.of(it).is_some()).map(|it| it.name().to_owned()));
            held_up.extend(of_producer.paused.into_keys().chain(of_producer.recorded.into_keys()));
            held_up.extend(self.clickhouse.suspensions().await?.into_keys());
        }
        // Its suspension says what is wrong with it, and it must not keep this stage from being ready.
        schedules
            .iter_mut()
            .filter(|(name, _)| held_up.contains(*name))
            .for_each(|(_, it)| it.has_failed = false);
        due.retain(|due| !held_up.contains(&due.stream));
        due.sort_by_key(|due| (!due.is_urgent(), schedules[&due.stream].tried));
        Ok(Agenda { due, held_up })
    }

    /// Listing the tables costs several times as much as finding that there is no hole at all.
    async fn open_holes(&self) -> Result<Vec<Hole>> {
        if self.clickhouse.has_open_holes().await? {
            self.clickhouse.open_holes(&self.clickhouse.tables().await?).await
        } else {
            Ok(Vec::new())
        }
    }

    /// They are all of one depth.
    async fn run_due(&self, turn: &[Due]) -> Vec<StreamReport> {
        let (config, depth) = (&self.config.reconciler, turn[0].depth);
        let options = Options {
            depth,
            // What a summary finds is left to the full pass that follows it, whose brake sees the whole table.
            repair: config.repair && depth != Depth::Summary,
            allow_deletes: false,
            resume: true,
            rows_per_second: Some(config.rows_per_second.map_or(DEFAULT_ROWS_PER_SECOND, usize::from)),
            runner: "service",
        };
        self.patience.forgive();
        let streams: Vec<_> = turn.iter().map(|due| due.stream.as_str()).collect();
        let round = if streams.len() > 1 { Round::open(self, None).await.ok() } else { None };
        self.passes(round, &streams, options, &|_, _, _| {}).await
    }
}

fn announce(report: &StreamReport, health: &StageHealth) {
    if let Some(mut error) = failure(report) {
        if error.kind.is_stale() {
            error.kind = ErrorKind::Unavailable;
        }
        health.failed(&error);
        return;
    }
    log(report);
    if report.depth == Depth::Full {
        metrics::UNCHECKED.with_label_values(&[&report.stream]).set(report.unchecked as i64);
        metrics::BRAKED.with_label_values(&[&report.stream]).set(report.braked.is_some().into());
    }
}

fn failure(report: &StreamReport) -> Option<Error> {
    Some(report.failure.clone()?.during("it could not be compared").of_stream(&report.stream))
}

/// What a server has refused, which no retry will cure.
fn refusal(report: &StreamReport) -> Option<Problem> {
    let is_refusal =
        |error: &Error| error.code.is_some() && matches!(error.kind, ErrorKind::Refused | ErrorKind::BadData);
    Some(failure(report).filter(is_refusal)?.during("the reconciler fails").problem)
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
