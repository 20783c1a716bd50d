//! Reads the outbox as far as the frontier allows, and turns it into a batch.
//!
//! Each batch is one PostgreSQL transaction, from the guard to the intent. A transaction cannot outlive a
//! restart, even behind a pooler, so all that it saw belongs to one run of the server. Batches are read one
//! after another, so their snapshots are in seq order.

use std::sync::{Arc, PoisonError};
use std::time::{Instant, SystemTime};

use tidemark_connect::{Error, ErrorKind, Result, failpoint, metrics, unix_millis};
use tidemark_control::Store;
use tidemark_rules::reservation::{Turn, turn};
use tidemark_rules::suspension::LOCK_GRACE;
use tidemark_schemas::binding::Problem;

use super::Reader;
use crate::batch::{Batch, Events};
use crate::changes::{Changes, Page};
use crate::plan::{Plan, Topics};
use crate::scan::Reservation;

pub(super) enum Poll {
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
    /// A table was locked. Nothing is held until the next attempt.
    Locked,
    /// The batch grew too large in the middle of a result. Read fewer rows.
    Abandoned,
    /// The catalog has changed under the plan.
    Stale,
}

/// Why a page has to be read again.
enum Retry {
    /// Shorter, with one of its rows parked, or without the chunk.
    Again,
    Without {
        stream: usize,
        error: Error,
    },
}

impl Reader<'_> {
    pub(super) async fn poll(&mut self, store: &Store) -> Result<Poll> {
        let plan = self.plan.clone();
        let watermark = self.frontier.watermark();
        let has_requeued = match self.aside.tend(self.term, store, &plan, watermark).await {
            Err(error) if error.kind == ErrorKind::Busy => return Ok(Poll::Locked),
            Err(error) if error.kind == ErrorKind::Changed => return Ok(Poll::Stale),
            outcome => outcome?,
        };
        let guard = store.guard(&plan.survey.outbox, watermark).await?;
        metrics::OUTBOX_HEAD.set(guard.head);
        let scan = self.term.scan.lock().unwrap_or_else(PoisonError::into_inner).take();
        if guard.head == watermark && scan.is_none() && self.reservation.is_none() {
            // A promoted standby can hand the lease back to a producer that has been fenced since. Behind a pooler
            // and with nothing to publish, it would never learn that, or of what the failover took back.
            if guard.server_started != self.term.lease.server_started {
                return Err(Error::superseded("PostgreSQL has restarted or failed over"));
            }
            // A stream that has resumed with nothing to catch up on still needs a manifest that says so.
            let held = self.aside.held(watermark);
            if self.held.iter().zip(&held).any(|(before, now)| before.is_some() && now.is_none()) {
                let queued_at = unix_millis(SystemTime::now());
                let batch = Batch { through: watermark, queued_at, streams: Vec::new(), held };
                return Ok(Poll::Batch { batch, more: true });
            }
            return Ok(if has_requeued { Poll::Again } else { Poll::Idle });
        }
        if guard.incarnation.is_none() {
            store.begin_incarnation().await?;
        }
        if let Some(scan) = scan {
            self.reservation = Some(Reservation::draw(store, scan).await?);
        }
        let error = match self.read_batch(store, &plan).await {
            Err(error) if error.kind != ErrorKind::Unavailable && !error.kind.is_stale() => error,
            Ok(Poll::Batch { batch, more }) => return Ok(Poll::Batch { batch, more: more || has_requeued }),
            outcome => return outcome,
        };
        if error.kind == ErrorKind::TooLarge {
            Ok(Poll::Abandoned)
        } else if error.kind == ErrorKind::Busy {
            Ok(Poll::Locked)
        } else if store.is_current(&plan.survey).await? {
            Ok(Poll::Obstructed(error.problem))
        } else {
            Ok(Poll::Stale)
        }
    }

    /// Decides what becomes of a stream whose rows could not be read.
    fn set_aside(&mut self, stream: usize, error: Error) -> Poll {
        // One grace for all, or a migration of ten tables would hold the rest ten times as long.
        if error.kind == ErrorKind::Busy
            && self.locked_since.get_or_insert_with(Instant::now).elapsed() < LOCK_GRACE
        {
            return Poll::Locked;
        }
        self.aside.suspend(stream, error, self.frontier.watermark());
        Poll::Again
    }

    /// Commits its transaction if it returns a batch.
    async fn read_batch(&mut self, outside: &Store, plan: &Arc<Plan>) -> Result<Poll> {
        let store = outside.begin().await?;
        let outbox = &plan.survey.outbox;
        let watermark = self.frontier.watermark();
        // The order is the barrier: the head, then the holders, then the page, each in a new snapshot.
        let guard = store.guard(outbox, watermark).await?;
        let Some(incarnation) = guard.incarnation else { return Ok(Poll::Again) };
        self.reservation.take_if(|reservation| !reservation.holds_in(plan, &incarnation));
        self.frontier.enter(&incarnation);
        let observed = self.saw_gap;
        if observed {
            let head = guard.head.max(self.reservation.as_ref().map_or(0, Reservation::last));
            self.frontier.observe(head, &store.holders(outbox).await?);
        }
        failpoint("before_page");
        // While a gap holds, one row is enough to learn whether it still does.
        let limit = if self.held_since.is_some_and(|since| since.elapsed().as_secs() > 0) {
            1
        } else {
            self.page.rows()
        };
        let with_keys = self.unsendable_above != Some(watermark);
        let limit = if with_keys { limit } else { 1 };
        let page = match Page::read(&store, plan, watermark, limit, with_keys).await {
            // A key has a character that UTF-8 lacks. Once that row is alone, it owes a resync.
            Err(error) if error.kind == ErrorKind::BadData && with_keys => {
                self.unsendable_above = (limit == 1).then_some(watermark);
                self.page.shrink(limit);
                return Ok(Poll::Again);
            }
            page => page?,
        };
        let (seqs, limit) = (&page.seqs, page.limit);
        let reserved = self.reservation.as_ref().map_or(&[][..], |reservation| &reservation.seqs);
        let (prefix, mut chunk) = match turn(&self.frontier, seqs, limit, reserved) {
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
        let changes = page.changes(prefix.rows);
        chunk.take_if(|chunk| changes.obstacle.is_some() || self.aside.is_suspended(chunk.scan.stream));
        let Some(through) = chunk.as_ref().map(Reservation::last).or(seqs[..changes.rows].last().copied())
        else {
            return Ok(changes
                .obstacle
                .map_or(if prefix.gap.is_some() { Poll::Held } else { Poll::Idle }, Poll::Obstructed));
        };
        let streams = match self.hydrate(&store, plan, &changes, chunk.as_ref()).await? {
            Ok(streams) => streams,
            Err(Retry::Again) => return Ok(Poll::Again),
            Err(Retry::Without { stream, error }) => {
                drop(store);
                // The error may come of a change that the plan has yet to follow.
                return Ok(if outside.is_current(&plan.survey).await? {
                    self.set_aside(stream, error)
                } else {
                    Poll::Stale
                });
            }
        };
        // The tables that were read are locked by now, so their columns cannot change after this look.
        if !store.is_current(&plan.survey).await? {
            return Ok(Poll::Stale);
        }
        if streams.iter().any(|events| events.met_topic_limit)
            && Topics::read(self.term.producer, plan.topics.names()).await? != plan.topics
        {
            return Err(Error::changed("a topic's settings have changed"));
        }
        for (&index, &seq) in &changes.unreadable {
            store.add_keyless_change(plan.streams[index].binding(), seq).await?;
        }
        for (stream, events) in
            plan.streams.iter().zip(&streams).filter(|(_, events)| !events.lost.is_empty())
        {
            store.note_lost_changes(stream.binding().name(), &events.lost).await?;
        }
        let max_kept = self.term.producer.config.producer.max_kept_bytes.as_u64();
        let kept = match self.aside.keep(&store, (plan, max_kept), &changes, watermark).await {
            Err(error) if error.kind == ErrorKind::Changed => return Ok(Poll::Stale),
            kept => kept?,
        };
        self.term.lease.commit_intent(store, through).await?;
        self.aside.note_recorded(kept);
        self.frontier.advance(through);
        self.poisoned.clear();
        let rows = changes.rows + chunk.as_ref().map_or(0, |chunk| chunk.scan.rows);
        self.page.record(rows, streams.iter().map(|events| events.bytes.len()).sum());
        if let Some(chunk) = chunk {
            _ = chunk.scan.taken.send(through);
        }
        let more = (seqs.len() == limit && changes.rows * 2 > limit) || self.reservation.is_some();
        let batch = Batch { through, queued_at: changes.queued_at, streams, held: self.aside.held(through) };
        Ok(Poll::Batch { batch, more })
    }

    async fn hydrate(
        &mut self,
        store: &Store,
        plan: &Plan,
        changes: &Changes<'_>,
        chunk: Option<&Reservation>,
    ) -> Result<Result<Vec<Events>, Retry>> {
        let (mut streams, mut bytes, mut rows) = (Vec::new(), 0, 0);
        let (watermark, is_one_row) = (self.frontier.watermark(), changes.rows == 1 && chunk.is_none());
        for (index, (stream, keys)) in plan.streams.iter().zip(&changes.by_stream).enumerate() {
            let mut events = Events::default();
            if self.aside.is_suspended(index) {
                streams.push(events);
                continue;
            }
            let poisoned =
                self.poisoned.iter().find(|poisoned| (poisoned.0, poisoned.1) == (watermark, index));
            if let (Some((.., reason)), [change], true) = (poisoned, &keys[..], is_one_row) {
                events.park_key(stream, change, reason.clone());
                streams.push(events);
                continue;
            }
            let mut check_size = |more| {
                rows += 1;
                if is_one_row || !self.page.overflows(bytes + more) {
                    return Ok(());
                }
                Err(Error::new(ErrorKind::TooLarge, "the batch is too large", "fewer rows are read"))
            };
            let read = async {
                events.hydrate(store, stream, keys, &mut check_size).await?;
                match chunk.filter(|chunk| chunk.scan.stream == index) {
                    Some(chunk) => events.scan(store, stream, chunk, &mut check_size).await,
                    None => Ok(true),
                }
            };
            match read.await {
                Ok(true) => {}
                Ok(false) => return Ok(Err(Retry::Again)),
                Err(error) if error.kind == ErrorKind::TooLarge => {
                    self.page.shrink(if chunk.is_some() { rows } else { rows.min(changes.rows) });
                    return Err(error);
                }
                Err(error) if error.is_servers() => return Err(error),
                // The fault may be the chunk's, and then it is met again where its keys are queued or read.
                Err(_) if chunk.is_some() => return Ok(Err(Retry::Again)),
                Err(error) if error.kind == ErrorKind::BadData => {
                    if is_one_row {
                        self.poisoned.push((watermark, index, error.problem.cause));
                    }
                    self.page.shrink(changes.rows);
                    return Ok(Err(Retry::Again));
                }
                Err(error) => {
                    if error.is_cancelled() {
                        self.page.shrink(changes.rows);
                    }
                    return Ok(Err(Retry::Without { stream: index, error }));
                }
            }
            bytes += events.bytes.len();
            streams.push(events);
        }
        Ok(Ok(streams))
    }
}
