//! Reads the outbox as far as the frontier allows, and turns it into a batch.
//!
//! Each batch is one PostgreSQL transaction, from the guard to the intent. A transaction cannot outlive a
//! restart, even behind a pooler, so all that it saw belongs to one run of the server. Batches are read one
//! after another, so their snapshots are in seq order.
//!
//! Where rows can be late, a batch is read in one snapshot, on a second connection. That snapshot could neither see a table
//! change nor update the lease's row after a renewal, so the first connection does both while the second holds its locks.

use std::sync::{Arc, PoisonError};
use std::time::{Instant, SystemTime};

use tidemark_connect::{Error, ErrorKind, Result, failpoint, metrics, unix_millis};
use tidemark_control::{Store, Transaction};
use tidemark_rules::Seq;
use tidemark_rules::choice::Choice;
use tidemark_rules::snapshot::Pass;
use tidemark_rules::suspension::LOCK_GRACE;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::postgres::settings::BRIEF_WAIT;

use super::Reader;
use super::hydrate::Retry;
use super::late::Search;
use crate::batch::{Batch, Events};
use crate::changes::{Changes, Page};
use crate::plan::{Plan, Topics};
use crate::scan::Reservation;

pub(super) struct Connections {
    pub main: Store,
    pub for_snapshots: Option<Store>,
}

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

impl Reader<'_> {
    pub(super) async fn poll(&mut self, connections: &Connections) -> Result<Poll> {
        let (store, plan) = (&connections.main, self.plan.clone());
        let watermark = self.frontier.watermark();
        if self.term.untrimmed().is_some_and(|untrimmed| untrimmed.is_full()) {
            return Ok(Poll::Obstructed(Problem::new(
                "too many published rows are still in the outbox",
                "see the producer's log for why it is not trimmed",
            )));
        }
        let has_requeued = match self.aside.tend(self.term, store, &plan, watermark).await {
            Err(error) if error.kind == ErrorKind::Busy => return Ok(Poll::Locked),
            Err(error) if error.kind == ErrorKind::Changed => return Ok(Poll::Stale),
            outcome => outcome?,
        };
        let guard = store.guard(&plan.survey.outbox, watermark).await?;
        metrics::OUTBOX_HEAD.set(guard.head);
        let scan = self.term.scan.lock().unwrap_or_else(PoisonError::into_inner).take();
        if guard.head == watermark
            && scan.is_none()
            && self.reservation.is_none()
            && !self.owes_marker(store, &plan).await?
        {
            // A promoted standby can hand the lease back to a producer that has been fenced since. Behind a pooler
            // and with nothing to publish, it would never learn that, or of what the failover took back.
            if guard.server_started != self.term.lease.server_started {
                return Err(Error::superseded("PostgreSQL has restarted or failed over"));
            }
            // A stream that has resumed with nothing to catch up on still needs a manifest that says so.
            let extent = self.late.as_ref().map(|late| late.extent());
            let held = self.aside.held(extent.map_or(watermark, |extent| extent.covered));
            if self.held.iter().zip(&held).any(|(before, now)| before.is_some() && now.is_none()) {
                let queued_at = unix_millis(SystemTime::now());
                let batch = Batch {
                    through: watermark,
                    extent,
                    queued_at,
                    has_backlog: false,
                    streams: Vec::new(),
                    held,
                };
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
        let error = match self.read_batch(connections, &plan).await {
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
    async fn read_batch(&mut self, connections: &Connections, plan: &Arc<Plan>) -> Result<Poll> {
        let (outside, outbox, watermark) =
            (&connections.main, &plan.survey.outbox, self.frontier.watermark());
        let single = if self.late.is_none() { Some(outside.begin().await?) } else { None };
        let first = single.as_deref().unwrap_or(outside);
        // The order is the barrier: the head, then the holders, then the page, each in a new snapshot.
        let guard = first.guard(outbox, watermark).await?;
        let Some(incarnation) = guard.incarnation else { return Ok(Poll::Again) };
        self.reservation.take_if(|reservation| !reservation.holds_in(plan, &incarnation));
        if self.frontier.enter(&incarnation) {
            self.late.iter_mut().for_each(|late| late.restart());
        }
        let mut marker = None;
        if self.late.is_some() {
            let Some(drawn) = self.draw(outside, 1, &incarnation).await? else { return Ok(Poll::Again) };
            marker = Some(drawn[0]);
        }
        let observed = self.saw_gap;
        if observed {
            let drawn = marker.max(self.reservation.as_ref().map(Reservation::last));
            self.frontier.observe(guard.head.max(drawn.unwrap_or(0)), &first.holders(outbox).await?);
        }
        let (mut snapshot, mut search) = (None, None);
        if let Some((store, marker)) = connections.for_snapshots.as_ref().zip(marker) {
            let read = self.term.untrimmed().map(|untrimmed| untrimmed.rows()).unwrap_or_default();
            let snapshot = snapshot.insert(store.begin_snapshot().await?);
            failpoint("after_snapshot");
            search = self.search((snapshot, outside), (marker, &read), &incarnation).await?;
            if search.is_none() {
                return Ok(Poll::Again);
            }
        }
        let reading = snapshot.as_deref().unwrap_or(first);
        failpoint("before_page");
        // While a gap holds, one row is enough to learn whether it still does.
        let limit = if self.held_since.is_some_and(|since| since.elapsed().as_secs() > 0) {
            1
        } else {
            self.page.rows()
        };
        let with_keys = self.unsendable_above != Some(watermark);
        let limit = if with_keys { limit } else { 1 };
        let page = match Page::read(reading, plan, (watermark, self.late.as_ref()), limit, with_keys).await {
            // A key has a character that UTF-8 lacks. Once that row is alone, it owes a resync.
            Err(error) if error.kind == ErrorKind::BadData && with_keys => {
                self.unsendable_above = (limit == 1).then_some(watermark);
                self.page.shrink(limit);
                return Ok(Poll::Again);
            }
            page => page?,
        };
        let (seqs, limit) = (page.publishable(), page.limit);
        self.reservation.take_if(|reservation| self.aside.is_suspended(reservation.scan.stream));
        let reserved = self.reservation.as_ref().map_or(&[][..], |reservation| &reservation.seqs);
        let Choice { prefix, has_chunk, keeps_reservation, through, passed: gap, drains } =
            Choice::of(&self.frontier, (seqs, limit), reserved, marker, page.obstacle().is_some());
        let chunk = self.reservation.take_if(|_| !keeps_reservation).filter(|_| has_chunk);
        self.saw_gap = self.frontier.wants_barrier(prefix);
        if prefix.gap.is_some() && !observed {
            return Ok(Poll::Again);
        }
        let Some(through) = through else {
            return Ok(match (prefix.gap, page.obstacle()) {
                (Some(_), _) => Poll::Held,
                (None, obstacle) => obstacle.cloned().map_or(Poll::Idle, Poll::Obstructed),
            });
        };
        let (changes, holders) = (page.changes(prefix.rows), self.holders(reading, gap).await?);
        let streams = match self.hydrate(reading, plan, &changes, chunk.as_ref()).await? {
            Ok(streams) => streams,
            Err(Retry::Again) => return Ok(Poll::Again),
            Err(Retry::Without { stream, error }) => {
                drop((snapshot, single));
                // The error may come of a change that the plan has yet to follow.
                return Ok(if outside.is_current(&plan.survey).await? {
                    self.set_aside(stream, error)
                } else {
                    Poll::Stale
                });
            }
        };
        let is_complete = search.is_some()
            && drains
            && changes.unreadable.is_empty()
            && self.aside.held(through).iter().all(Option::is_none)
            && reading.outbox_has_all(&plan.survey).await?;
        let store = match single {
            Some(transaction) => transaction,
            None => {
                let transaction = outside.begin().await?;
                transaction.bare(BRIEF_WAIT).await?;
                if !transaction.is_in(&incarnation).await? {
                    return Ok(Poll::Again);
                }
                transaction
            }
        };
        if !self.record(store, plan, (&changes, &streams), through).await? {
            return Ok(Poll::Stale);
        }
        drop(snapshot);
        let extent = self.late.as_mut().zip(search).map(|(late, Search { marker, cut })| {
            late.advance(Pass { marker, cut, holders: &holders, through, gap, is_complete })
        });
        if let Some((extent, mut untrimmed)) = extent.zip(self.term.untrimmed()) {
            untrimmed.push(through, extent.settled, page.queued_as[..changes.rows].iter().copied());
        }
        self.frontier.advance(through);
        self.poisoned.clear();
        let rows = changes.rows + chunk.as_ref().map_or(0, |chunk| chunk.scan.rows);
        self.page.record(rows, streams.iter().map(|events| events.bytes.len()).sum());
        if let Some(chunk) = chunk {
            _ = chunk.scan.taken.send(through);
        }
        let has_backlog = seqs.len() == limit && changes.rows * 2 > limit;
        let more =
            has_backlog || self.reservation.is_some() || search.is_some_and(|search| search.cut.is_some());
        let held = self.aside.held(extent.map_or(through, |extent| extent.covered));
        Ok(Poll::Batch {
            batch: Batch { through, extent, queued_at: changes.queued_at, has_backlog, streams, held },
            more,
        })
    }

    /// Commits the batch's intent, with what it leaves to be done later. `false` means that the plan is stale.
    async fn record(
        &mut self,
        store: Transaction<'_>,
        plan: &Plan,
        (changes, streams): (&Changes<'_>, &[Events]),
        through: Seq,
    ) -> Result<bool> {
        // The tables that were read are locked by now, so their columns cannot change after this look. It also finds one
        // that was rewritten after the snapshot, and so looked empty.
        if !store.is_current(&plan.survey).await? {
            return Ok(false);
        }
        if streams.iter().any(|events| events.met_topic_limit)
            && Topics::read(self.term.producer, plan.topics.names()).await? != plan.topics
        {
            return Err(Error::changed("a topic's settings have changed"));
        }
        for (&index, &seq) in &changes.unreadable {
            store.add_keyless_change(plan.streams[index].binding(), seq).await?;
        }
        for (stream, events) in plan.streams.iter().zip(streams).filter(|(_, events)| !events.lost.is_empty())
        {
            store.note_lost_changes(stream.binding().name(), &events.lost).await?;
        }
        let max_kept = self.term.producer.config.producer.max_kept_bytes.as_u64();
        let kept = match self.aside.keep(&store, (plan, max_kept), changes, self.frontier.watermark()).await {
            Err(error) if error.kind == ErrorKind::Changed => return Ok(false),
            kept => kept?,
        };
        self.term.lease.commit_intent(store, through).await?;
        self.aside.note_recorded(kept);
        Ok(true)
    }
}
