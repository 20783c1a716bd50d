//! Reads the outbox as far as the frontier allows, and turns it into batches.
//!
//! Each batch is one PostgreSQL transaction, from the guard to the intent. A transaction cannot outlive a
//! restart, even behind a pooler, so all that it saw belongs to one run of the server. Batches are read one
//! after another, so their snapshots are in seq order.

use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use tidemark_connect::postgres::Store;
use tidemark_connect::{Error, ErrorKind, Result, failpoint, metrics};
use tidemark_rules::Seq;
use tidemark_rules::backoff::{Backoff, relaxed};
use tidemark_rules::batching::PageSize;
use tidemark_rules::frontier::Frontier;
use tidemark_rules::reservation::{Turn, turn};
use tidemark_schemas::binding::Problem;
use tokio::sync::mpsc;

use crate::batch::{Batch, Events};
use crate::changes::{Changes, changes, seq_of};
use crate::plan::{Plan, Topics};
use crate::scan::Reservation;
use crate::term::Term;

/// How often the catalog, the sequence and the topics are looked at when no batch does it.
const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const MAX_RELAXED_POLL: Duration = Duration::from_millis(500);
const GAP_LOG_INTERVAL: Duration = Duration::from_secs(30);

enum Poll {
    Idle,
    Batch {
        batch: Batch,
        more: bool,
    },
    /// An open gap withholds the next row.
    Held,
    /// The next row cannot be published until an operator acts.
    Obstructed(Problem),
    /// Nothing was decided. Read again.
    Again,
    /// The catalog has changed under the plan.
    Stale,
}

pub struct Reader<'a> {
    term: &'a Term<'a>,
    store: Store,
    batches: mpsc::Sender<Batch>,
    plan: Arc<Plan>,
    frontier: Frontier,
    page: PageSize,
    /// The last page had a gap, so the next needs the barrier.
    saw_gap: bool,
    /// The seq and stream whose row PostgreSQL itself fails to produce, and why.
    poisoned: Vec<(Seq, usize, String)>,
    reservation: Option<Reservation>,
    held_since: Option<Instant>,
    gap_logged: Option<Instant>,
}

impl<'a> Reader<'a> {
    pub fn new(term: &'a Term<'a>, store: Store, batches: mpsc::Sender<Batch>) -> Self {
        let config = &term.producer.config.producer;
        Self {
            plan: term.plan.borrow().clone(),
            frontier: Frontier::new(*term.read_through.borrow()),
            page: PageSize::new(config.batch_rows.get(), config.batch_bytes.as_u64() as usize),
            saw_gap: false,
            poisoned: Vec::new(),
            reservation: None,
            held_since: None,
            gap_logged: None,
            term,
            store,
            batches,
        }
    }

    /// Returns at shutdown, or when the term has to start over.
    pub async fn run(mut self) -> Result<()> {
        let producer = self.term.producer;
        let interval = producer.config.producer.flush_interval;
        let mut gap_backoff = Backoff::new(Duration::from_millis(5), interval);
        let (mut watched, mut worked) = (Instant::now(), Instant::now());
        while !producer.shutdown.is_cancelled() {
            self.term.page_rows.store(self.page.rows(), Ordering::Relaxed);
            // One batch is read while one is sent, and none waits in between.
            let Ok(slot) = self.batches.clone().reserve_owned().await else { return Ok(()) };
            let began = Instant::now();
            let poll = self.poll().await?;
            let stale = matches!(poll, Poll::Stale);
            let pause = match poll {
                Poll::Idle => {
                    self.report_caught_up(began);
                    self.flowing(relaxed(interval, worked.elapsed()).min(MAX_RELAXED_POLL.max(interval)))
                }
                Poll::Again | Poll::Stale => Duration::ZERO,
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
                    worked = began;
                    self.term.read_through.send_replace(batch.through);
                    slot.send(batch);
                    self.flowing(if more { Duration::ZERO } else { interval })
                }
            };
            if stale || watched.elapsed() > WATCH_INTERVAL {
                watched = Instant::now();
                if !self.watch(stale).await? {
                    return Ok(());
                }
            }
            if !pause.is_zero() {
                let due = tokio::time::timeout_at((began + pause).into(), self.term.queued.notified());
                producer.shutdown.run_until_cancelled(due).await;
            }
        }
        Ok(())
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
    async fn watch(&mut self, stale: bool) -> Result<bool> {
        let (producer, plan) = (self.term.producer, self.plan.clone());
        // A table that is gone has no catalog rows to stamp, so its return has to be looked for.
        let any_blocked = plan.streams.iter().any(|stream| stream.blocked.is_some());
        if stale || any_blocked || !self.store.is_current(&plan.survey).await? {
            let Some(plan) = plan.refreshed(producer, self.store.follow().await?)? else {
                tracing::info!("the streams or their columns have changed");
                return Ok(false);
            };
            self.plan = Arc::new(plan);
            self.term.plan.send_replace(self.plan.clone());
        }
        if self.store.sequence_is_behind(&plan.survey.outbox, self.frontier.watermark()).await? {
            return Ok(false);
        }
        if let Some(since) = self.held_since {
            self.report_gap(since.elapsed()).await?;
        }
        let names = plan.topics.names();
        Ok(producer.kafka.blocking(move |kafka| kafka.describe(&names)).await? == plan.topics.info)
    }

    async fn report_gap(&mut self, held: Duration) -> Result<()> {
        let Some(gap) = self.store.gap(&self.plan.survey.outbox, self.frontier.watermark()).await? else {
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

    async fn poll(&mut self) -> Result<Poll> {
        let plan = self.plan.clone();
        let watermark = self.frontier.watermark();
        let guard = self.store.guard(&plan.survey.outbox, watermark).await?;
        metrics::OUTBOX_HEAD.set(guard.head);
        let scan = self.term.scan.lock().unwrap_or_else(PoisonError::into_inner).take();
        if guard.head == watermark && scan.is_none() && self.reservation.is_none() {
            // A promoted standby can hand the lease back to a producer that has been fenced since. Behind a pooler
            // and with nothing to publish, it would never learn that, or of what the failover took back.
            if guard.server_started != self.term.lease.server_started {
                return Err(Error::superseded("PostgreSQL has restarted or failed over"));
            }
            return Ok(Poll::Idle);
        }
        if guard.incarnation.is_none() {
            let name_it = format!(
                "INSERT INTO {}.incarnation DEFAULT VALUES ON CONFLICT DO NOTHING",
                self.store.schema
            );
            self.store.query(&name_it, &[]).await?;
        }
        if let Some(scan) = scan {
            self.reservation = Some(Reservation::draw(&self.store, scan).await?);
        }
        self.store.begin().await?;
        let error = match self.read_batch(&plan).await {
            Ok(poll @ Poll::Batch { .. }) => return Ok(poll),
            Ok(poll) => return self.store.rollback().await.map(|()| poll),
            Err(error) if matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Superseded) => {
                return Err(error);
            }
            Err(error) => error,
        };
        if let Err(cleanup) = self.store.rollback().await {
            return Err(error.after_cleanup::<()>(Err(cleanup)));
        }
        if error.kind == ErrorKind::Busy {
            Ok(Poll::Again)
        } else if self.store.is_current(&plan.survey).await? {
            Ok(Poll::Obstructed(error.problem))
        } else {
            Ok(Poll::Stale)
        }
    }

    /// Commits the open transaction if it returns a batch.
    async fn read_batch(&mut self, plan: &Arc<Plan>) -> Result<Poll> {
        let outbox = &plan.survey.outbox;
        let watermark = self.frontier.watermark();
        // The order is the barrier: the head, then the holders, then the page, each in a new snapshot.
        let guard = self.store.guard(outbox, watermark).await?;
        let Some(incarnation) = guard.incarnation else { return Ok(Poll::Again) };
        self.reservation.take_if(|reservation| !reservation.holds_in(plan, &incarnation));
        self.frontier.enter(&incarnation);
        let observed = self.saw_gap;
        if observed {
            let head = guard.head.max(self.reservation.as_ref().map_or(0, Reservation::last));
            self.frontier.observe(head, &self.store.holders(outbox).await?);
        }
        failpoint("before_page");
        // While a gap holds, one row is enough to learn whether it still does.
        let limit = if self.held_since.is_some_and(|since| since.elapsed().as_secs() > 0) {
            1
        } else {
            self.page.rows()
        };
        let page = self.store.query(&plan.page.sql, &[&watermark, &(limit as i64)]).await?;
        let seqs: Vec<Seq> = page.iter().map(seq_of).collect();
        let reserved = self.reservation.as_ref().map_or(&[][..], |reservation| &reservation.seqs);
        let (prefix, mut chunk) = match turn(&self.frontier, &seqs, limit, reserved) {
            Turn::Now(prefix) => (prefix, self.reservation.take()),
            Turn::Later(prefix) => (prefix, None),
            Turn::Never => {
                self.reservation = None;
                (self.frontier.admit(seqs.iter().copied()), None)
            }
        };
        self.saw_gap = self.frontier.wants_barrier(prefix);
        if prefix.gap.is_some() && !observed {
            return Ok(Poll::Again);
        }
        let changes = changes(plan, &page[..prefix.rows]);
        chunk.take_if(|_| changes.obstacle.is_some());
        let Some(through) = chunk.as_ref().map(Reservation::last).or(seqs[..changes.rows].last().copied())
        else {
            return Ok(changes
                .obstacle
                .map_or(if prefix.gap.is_some() { Poll::Held } else { Poll::Idle }, Poll::Obstructed));
        };
        let Some(streams) = self.hydrate(plan, &changes, chunk.as_ref()).await? else {
            return Ok(Poll::Again);
        };
        // The tables that were read are locked by now, so their columns cannot change after this look.
        if !self.store.is_current(&plan.survey).await? {
            return Ok(Poll::Stale);
        }
        if streams.iter().any(|events| events.met_topic_limit)
            && Topics::read(self.term.producer, plan.topics.names()).await? != plan.topics
        {
            return Err(Error::superseded("a topic's settings have changed"));
        }
        for &index in &changes.unreadable {
            self.store
                .owe_resync(plan.streams[index].binding().name(), "the trigger could not read a key", false)
                .await?;
        }
        self.term.lease.commit_intent(&self.store, through).await?;
        self.frontier.advance(through);
        self.poisoned.clear();
        let rows = changes.rows + chunk.as_ref().map_or(0, |chunk| chunk.scan.rows);
        self.page.record(rows, streams.iter().map(|events| events.bytes.len()).sum());
        if let Some(chunk) = chunk {
            _ = chunk.scan.taken.send(through);
        }
        let more = (page.len() == limit && changes.rows * 2 > limit) || self.reservation.is_some();
        Ok(Poll::Batch { batch: Batch { through, queued_at: changes.queued_at, streams }, more })
    }

    /// `None` means that the page has to be read again: shorter, with one of its rows set aside, or without the chunk.
    async fn hydrate(
        &mut self,
        plan: &Plan,
        changes: &Changes<'_>,
        chunk: Option<&Reservation>,
    ) -> Result<Option<Vec<Events>>> {
        let (mut streams, mut bytes, mut rows) = (Vec::new(), 0, 0);
        let (watermark, is_one_row) = (self.frontier.watermark(), changes.rows == 1 && chunk.is_none());
        for (index, (stream, keys)) in plan.streams.iter().zip(&changes.by_stream).enumerate() {
            let mut events = Events::default();
            let poisoned =
                self.poisoned.iter().find(|poisoned| (poisoned.0, poisoned.1) == (watermark, index));
            if let (Some((.., reason)), [change], true) = (poisoned, &keys[..], is_one_row) {
                events.park_key(stream, change, reason.clone());
                streams.push(events);
                continue;
            }
            let mut overflowed = false;
            let mut is_too_much = |more| {
                rows += 1;
                overflowed = !is_one_row && self.page.overflows(bytes + more);
                overflowed
            };
            let read = async {
                events.hydrate(&self.store, stream, keys, &mut is_too_much).await?;
                match chunk.filter(|chunk| chunk.scan.stream == index) {
                    Some(chunk) => events.scan(&self.store, stream, chunk, &mut is_too_much).await,
                    None => Ok(true),
                }
            };
            match read.await {
                Ok(true) => {}
                Ok(false) => return Ok(None),
                Err(_) if overflowed => {
                    // Only a new connection keeps the rest of the result from being sent.
                    self.store = self.term.producer.connect().await?;
                    self.store.begin().await?;
                    self.page.shrink(if chunk.is_some() { rows } else { rows.min(changes.rows) });
                    return Ok(None);
                }
                // The fault may be the chunk's, and then it is met again where its keys are queued or read.
                Err(error) if chunk.is_some() && error.kind != ErrorKind::Unavailable => return Ok(None),
                Err(error) if error.kind == ErrorKind::BadData => {
                    if is_one_row {
                        self.poisoned.push((watermark, index, error.without_values()));
                    }
                    self.page.shrink(changes.rows);
                    return Ok(None);
                }
                Err(error) => return Err(error.during(format!("stream {}", stream.binding().name()))),
            }
            bytes += events.bytes.len();
            streams.push(events);
        }
        Ok(Some(streams))
    }
}
