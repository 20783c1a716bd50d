//! The leader, as `aside.rs`, `loader.rs`, `reader/poll.rs` and `publisher.rs` in `producer/src` run it.

use std::collections::BTreeSet;

use tidemark_rules::Seq;
use tidemark_rules::frontier::Frontier;
use tidemark_rules::reservation::{Turn, turn};
use tidemark_rules::suspension::Hold;

use super::{Content, Event, Kafka, Postgres, TROUBLED, Trouble, UNTOUCHED, Variant};

/// One is being sent while the next waits.
const MAX_INTENDED: usize = 2;
/// A batch has one outbox row, or all that there are.
const PAGE_LIMITS: [usize; 2] = [99, 1];

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
struct Batch {
    through: Seq,
    events: [Option<(Seq, Content)>; 2],
    held: Option<Seq>,
    is_suspended: bool,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Term {
    read_through: Seq,
    is_suspended: bool,
    /// It may be ahead of PostgreSQL's.
    hold: Option<Hold>,
    /// What the last batch said of it.
    held: Option<Seq>,
    /// A batch has the other table, and waits for the locked one.
    is_waiting: bool,
    reserved: Option<Seq>,
    /// The batch that has the load's chunk, until the cursor has moved.
    chunk_through: Option<Seq>,
    intended: Vec<Batch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Reads a page and its rows, keeps a suspended stream's key, and commits the intent.
    Batch {
        limit: usize,
    },
    Commit,
    Suspend,
    Resume,
    Requeue,
    /// An empty batch says that the hold is over.
    Release,
    ForgetHold,
    Reserve,
    MoveCursor,
}

impl Term {
    pub(super) fn open(postgres: &Postgres, kafka: &mut Kafka, variant: Option<Variant>) -> Self {
        let mut term =
            Self { read_through: kafka.manifest.watermark, hold: postgres.hold, ..Self::default() };
        if postgres.trouble == Trouble::Paused {
            term.suspend(variant);
        }
        term.intend(term.read_through, [None; 2]);
        term.commit(kafka, variant);
        term
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    fn held_at(&self, through: Seq) -> Option<Seq> {
        self.hold?.at(through)
    }

    pub(super) fn work(&self, postgres: &Postgres, variant: Option<Variant>, mut offer: impl FnMut(Work)) {
        let is_locked = matches!(postgres.trouble, Trouble::Locked { .. });
        let is_published = self.intended.is_empty();
        if !is_published {
            offer(Work::Commit);
        }
        let has_rows =
            |stream| postgres.outbox.iter().any(|row| row.seq > self.read_through && row.stream == stream);
        let needs_table = has_rows(TROUBLED) || self.reserved.is_some();
        let meets_lock = is_locked && !self.is_suspended && needs_table;
        if self.is_waiting && is_locked {
            return;
        }
        match (self.is_suspended, postgres.trouble) {
            (false, Trouble::Paused) => offer(Work::Suspend),
            (false, _) if meets_lock && variant != Some(Variant::NoSuspension) => offer(Work::Suspend),
            (true, Trouble::None) => offer(Work::Resume),
            _ => {}
        }
        if self.intended.len() < MAX_INTENDED && !meets_lock {
            if needs_table || has_rows(UNTOUCHED) {
                PAGE_LIMITS.into_iter().for_each(|limit| offer(Work::Batch { limit }));
            } else if self.held.is_some() && self.held_at(self.read_through).is_none() {
                offer(Work::Release);
            }
        }
        match self.hold {
            Some(Hold { until: None, .. }) if !self.is_suspended => offer(Work::Requeue),
            Some(hold) if is_published && hold.at(self.read_through).is_none() => offer(Work::ForgetHold),
            _ => {}
        }
        match self.chunk_through {
            Some(through) if self.intended.iter().all(|batch| batch.through > through) => {
                offer(Work::MoveCursor)
            }
            None if postgres.is_load_pending
                && self.reserved.is_none()
                && !self.is_suspended
                && !is_locked =>
            {
                offer(Work::Reserve)
            }
            _ => {}
        }
    }

    fn suspend(&mut self, variant: Option<Variant>) {
        let watermark = match (variant, self.hold) {
            (Some(Variant::HoldIsNotLowered), Some(hold)) => hold.after,
            _ => self.read_through,
        };
        (self.is_suspended, self.hold) = (true, Some(Hold::extended(self.hold, watermark)));
    }

    fn intend(&mut self, through: Seq, events: [Option<(Seq, Content)>; 2]) {
        (self.read_through, self.held) = (through, self.held_at(through));
        self.intended.push(Batch { through, events, held: self.held, is_suspended: self.is_suspended });
    }

    fn batch(&mut self, limit: usize, postgres: &mut Postgres, variant: Option<Variant>) {
        let rows: Vec<_> =
            postgres.outbox.iter().filter(|row| row.seq > self.read_through).take(limit).copied().collect();
        // No writer stays open here, so every gap is a seq that was reserved and given up.
        let mut frontier = Frontier::new(self.read_through);
        frontier.observe(postgres.sequence, &BTreeSet::new());
        let page: Vec<Seq> = rows.iter().map(|row| row.seq).collect();
        self.reserved.take_if(|_| self.is_suspended);
        let (admitted, chunk) = match turn(&frontier, &page, limit, self.reserved.as_slice()) {
            Turn::Now(prefix) => (prefix.rows, self.reserved.take()),
            Turn::Later(prefix) => (prefix.rows, None),
            Turn::Never => {
                self.reserved = None;
                (frontier.admit(page.iter().copied()).rows, None)
            }
        };
        let Some(through) = chunk.or(page[..admitted].last().copied()) else { return };
        let mut events = [None; 2];
        rows[..admitted]
            .iter()
            .for_each(|row| events[row.stream] = Some((row.seq, postgres.table[row.stream])));
        events[TROUBLED] = events[TROUBLED].or(chunk.map(|seq| (seq, postgres.table[TROUBLED])));
        if self.is_suspended && events[TROUBLED].take().is_some() {
            self.suspend(variant);
            (postgres.hold, postgres.has_kept_key) = (self.hold, true);
        }
        if chunk.is_some() {
            self.chunk_through = Some(through);
            if variant == Some(Variant::CursorBeforeKafka) {
                self.move_cursor(postgres);
            }
        }
        self.intend(through, events);
    }

    fn move_cursor(&mut self, postgres: &mut Postgres) {
        (postgres.is_load_pending, postgres.loaded_through) = (false, self.chunk_through.take().unwrap_or(0));
    }

    fn commit(&mut self, Kafka { events, manifest, watermarks }: &mut Kafka, variant: Option<Variant>) {
        let batch = self.intended.remove(0);
        manifest.watermark = batch.through;
        watermarks.insert(batch.through);
        for (stream, progress) in manifest.streams.iter_mut().enumerate() {
            let (last, mark) = progress.get_or_insert_default();
            mark.follow(batch.held.filter(|_| stream == TROUBLED), batch.through);
            if let Some((seq, content)) = batch.events[stream] {
                events[stream].push(Event { previous: std::mem::replace(last, seq), seq, content });
            }
        }
        manifest.streams[TROUBLED]
            .take_if(|_| batch.is_suspended && variant == Some(Variant::LeftOutOfManifest));
    }

    pub(super) fn perform(
        &mut self,
        work: Work,
        postgres: &mut Postgres,
        kafka: &mut Kafka,
        variant: Option<Variant>,
    ) {
        self.is_waiting &= work == Work::Commit;
        match work {
            Work::Batch { limit } => self.batch(limit, postgres, variant),
            Work::Commit => self.commit(kafka, variant),
            Work::Suspend
                if variant == Some(Variant::WaitsWhileHolding) && postgres.trouble != Trouble::Paused =>
            {
                self.is_waiting = true
            }
            Work::Suspend => {
                self.suspend(variant);
                postgres.hold = self.hold;
            }
            Work::Resume => self.is_suspended = false,
            Work::Requeue => {
                if std::mem::take(&mut postgres.has_kept_key) {
                    postgres.queue(TROUBLED, 0);
                }
                let until = if variant == Some(Variant::ReleasedWhenQueued) { 0 } else { postgres.head() };
                self.hold = self.hold.map(|hold| Hold { until: Some(until), ..hold });
                postgres.hold = self.hold;
            }
            Work::Release => self.intend(self.read_through, [None; 2]),
            Work::ForgetHold => (self.hold, postgres.hold) = (None, None),
            Work::Reserve => {
                postgres.sequence += 1;
                self.reserved = Some(postgres.sequence);
            }
            Work::MoveCursor => self.move_cursor(postgres),
        }
    }
}
