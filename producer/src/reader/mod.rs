//! The producer's main loop: when to poll the outbox, what to report, and what to watch in between.

mod draws;
mod hydrate;
mod late;
mod poll;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use tidemark_connect::{Result, metrics};
use tidemark_control::Store;
use tidemark_rules::Seq;
use tidemark_rules::backoff::{Backoff, relaxed};
use tidemark_rules::batching::{Cadence, PageSize, RecentWork};
use tidemark_rules::frontier::Frontier;
use tidemark_rules::snapshot::LateRows;
use tokio::sync::mpsc;

use self::draws::Draws;
use self::poll::{Connections, Poll};
use crate::aside::Aside;
use crate::batch::Batch;
use crate::plan::Plan;
use crate::scan::Reservation;
use crate::term::Term;

/// How often the catalog, the sequence and the topics are looked at when no batch does it.
const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const MAX_RELAXED_POLL: Duration = Duration::from_millis(500);
/// A draw is seen before its transaction commits.
const FIRST_LOOK_FOR_COMMIT: Duration = Duration::from_millis(1);
const GAP_LOG_INTERVAL: Duration = Duration::from_secs(30);

pub struct Reader<'a> {
    term: &'a Term<'a>,
    batches: mpsc::Sender<Batch>,
    plan: Arc<Plan>,
    frontier: Frontier,
    late: Option<LateRows>,
    page: PageSize,
    /// The last page had a gap, so the next needs the barrier.
    saw_gap: bool,
    /// The seq and stream whose row PostgreSQL itself fails to produce, and why.
    poisoned: Vec<(Seq, usize, String)>,
    /// The watermark above which lies a key that PostgreSQL cannot send.
    unsendable_above: Option<Seq>,
    reservation: Option<Reservation>,
    aside: Aside,
    /// What the last batch said of the suspended streams.
    held: Vec<Option<Seq>>,
    /// Since when the next batch has been kept from going by tables that are locked.
    locked_since: Option<Instant>,
    held_since: Option<Instant>,
    gap_logged: Option<Instant>,
}

impl<'a> Reader<'a> {
    pub fn new(
        term: &'a Term<'a>,
        aside: Aside,
        late: Option<LateRows>,
        batches: mpsc::Sender<Batch>,
    ) -> Self {
        let config = &term.producer.config.producer;
        let watermark = late.as_ref().map_or(*term.read_through.borrow(), LateRows::watermark);
        let page = PageSize::new(config.batch_rows.get(), config.batch_bytes.as_u64() as usize);
        // The loader starts while the reader is still connecting.
        term.page_rows.store(page.rows(), Ordering::Relaxed);
        Self {
            plan: term.plan.borrow().clone(),
            frontier: Frontier::in_order(config.order, watermark),
            late,
            page,
            saw_gap: false,
            poisoned: Vec::new(),
            unsendable_above: None,
            reservation: None,
            held: aside.held(*term.covered.borrow()),
            aside,
            locked_since: None,
            held_since: None,
            gap_logged: None,
            term,
            batches,
        }
    }

    /// Returns at shutdown, or when the term has to start over.
    pub async fn run(mut self, store: Store) -> Result<()> {
        let producer = self.term.producer;
        let mut draws = Draws::open(producer, &store, &self.plan.survey.outbox).await?;
        let mut connections = self.connections(store).await?;
        let cadence = producer.config.producer.cadence();
        let (interval, mut reads) = (cadence.longest, RecentWork::default());
        let mut commit_backoff = Backoff::new(FIRST_LOOK_FOR_COMMIT, MAX_RELAXED_POLL);
        let mut gap_backoff = Backoff::new(Duration::from_millis(5), interval);
        let (mut watched, mut worked) = (Instant::now(), Instant::now());
        let mut reads_ahead = true;
        while !producer.shutdown.is_cancelled() {
            if self.late.as_ref().is_some_and(|late| late.may_leave(producer.config.producer.order)) {
                tracing::info!(
                    "the writers that snapshot order had passed have ended, and strict order holds from here"
                );
                return Ok(());
            }
            let limit = self.page.rows();
            self.term.page_rows.store(limit, Ordering::Relaxed);
            // The next batch is read while a large one is sent. After a small one, it would only grow stale as it waited.
            let is_sent = async {
                let mut published = self.term.lease.published.subscribe();
                _ = published.wait_for(|seq| reads_ahead || *seq >= self.frontier.watermark()).await;
            };
            tokio::select! { () = is_sent => {}, () = self.batches.closed() => {} }
            let Ok(slot) = self.batches.clone().reserve_owned().await else { return Ok(()) };
            let began = Instant::now();
            let poll = Box::pin(self.poll(&connections)).await?;
            let at_rest = relaxed(interval, worked.elapsed()).min(MAX_RELAXED_POLL.max(interval));
            let stale = matches!(poll, Poll::Stale);
            // Once this much of the pause is over, a draw ends it.
            let mut rest = Duration::MAX;
            let pause = match poll {
                Poll::Idle => {
                    self.report_caught_up(began);
                    // A poll walks through an open writer's rows.
                    rest = Cadence { shortest: Duration::ZERO, ..cadence }.after(began.elapsed());
                    let awaits_commit = draws.last > self.frontier.watermark();
                    self.flowing(match awaits_commit {
                        true => commit_backoff.next_delay().max(rest).min(at_rest),
                        false => at_rest,
                    })
                }
                Poll::Again | Poll::Stale => Duration::ZERO,
                Poll::Locked => gap_backoff.next_delay(),
                Poll::Abandoned => {
                    // Only a new connection keeps the rest of the result from being sent.
                    connections = self.connections(producer.connect().await?).await?;
                    Duration::ZERO
                }
                Poll::Held => {
                    self.held_since.get_or_insert(began);
                    self.report_working();
                    gap_backoff.next_delay()
                }
                Poll::Obstructed(problem) => {
                    self.term.lease.report(Some(problem.clone()));
                    producer.health.failed(&problem.into()).min(Duration::from_millis(500))
                }
                Poll::Batch { batch, more } => {
                    gap_backoff.reset();
                    self.locked_since = None;
                    let rows: usize = batch.streams.iter().map(|events| events.events.len()).sum();
                    reads_ahead = more || rows * 2 > limit;
                    reads.record(began.elapsed());
                    rest = cadence.after(reads.usual());
                    let pause = if rows == 0 && self.late.is_some() {
                        at_rest
                    } else {
                        worked = began;
                        rest
                    };
                    self.held.clone_from(&batch.held);
                    self.term.read_through.send_replace(batch.through);
                    slot.send(batch);
                    self.flowing(if more { Duration::ZERO } else { pause })
                }
            };
            if stale || watched.elapsed() > WATCH_INTERVAL {
                watched = Instant::now();
                if !self.watch(&connections.main, stale).await? {
                    return Ok(());
                }
            }
            if !pause.is_zero() {
                let drawn = async {
                    tokio::time::sleep_until((began + rest.min(pause)).into()).await;
                    let (outbox, watermark) = (&self.plan.survey.outbox, self.frontier.watermark());
                    draws.wait(outbox, watermark, began + pause, worked.elapsed()).await
                };
                tokio::select! {
                    is_drawn = Box::pin(drawn) => if is_drawn? { commit_backoff.reset() },
                    () = self.term.queued.notified() => {}
                    () = producer.shutdown.cancelled() => {}
                }
            }
        }
        Ok(())
    }

    async fn connections(&self, main: Store) -> Result<Connections> {
        let for_snapshots =
            if self.late.is_some() { Some(self.term.producer.connect().await?) } else { None };
        Ok(Connections { main, for_snapshots })
    }

    fn report_working(&self) {
        self.term.lease.report(None);
        self.term.producer.health.ready();
    }

    /// The outbox had nothing new at `looked`. That counts once the last batch is in Kafka.
    fn report_caught_up(&self, looked: Instant) {
        if *self.term.lease.published.borrow() >= self.frontier.watermark() {
            let looked = metrics::timestamp(SystemTime::now() - looked.elapsed());
            metrics::CAUGHT_UP.with_label_values(&["producer"]).set(looked);
        }
    }

    fn flowing(&mut self, pause: Duration) -> Duration {
        self.report_working();
        (self.held_since, self.gap_logged) = (None, None);
        metrics::GAP_AGE.set(0.0);
        metrics::GAP_BLOCKER.set(0);
        pause
    }

    /// Looks at all that can change without an outbox row. `false` means that the term has to start over.
    async fn watch(&mut self, store: &Store, stale: bool) -> Result<bool> {
        let (producer, plan) = (self.term.producer, self.plan.clone());
        if stale || !store.is_current(&plan.survey).await? {
            let Some(plan) = plan.refreshed(producer, store.follow(None).await?)? else {
                tracing::info!("the streams or their columns have changed");
                return Ok(false);
            };
            self.plan = Arc::new(plan);
            self.term.plan.send_replace(self.plan.clone());
            self.aside.look_now();
            self.term.news.notify_one();
        }
        if store.sequence_is_behind(&plan.survey.outbox, self.frontier.watermark()).await? {
            return Ok(false);
        }
        if let Some(since) = self.held_since {
            self.report_gap(store, since.elapsed()).await?;
        }
        let names = plan.topics.names();
        Ok(producer.kafka.blocking(move |kafka| kafka.describe(&names)).await? == plan.topics.info)
    }

    async fn report_gap(&mut self, store: &Store, held: Duration) -> Result<()> {
        let Some(gap) =
            store.gap(&self.plan.survey.outbox, self.frontier.watermark(), self.late.is_some()).await?
        else {
            return Ok(());
        };
        metrics::GAP_AGE.set(gap.age_seconds.unwrap_or(0.0).max(held.as_secs_f64()));
        metrics::GAP_BLOCKER.set(gap.blockers[0].pid.map_or(-1, i64::from));
        if held > Duration::from_secs(1) && self.gap_logged.is_none_or(|at| at.elapsed() > GAP_LOG_INTERVAL) {
            self.gap_logged = Some(Instant::now());
            tracing::warn!("{gap}; nothing later is published until that transaction ends");
        }
        Ok(())
    }
}
