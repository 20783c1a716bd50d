//! The served watermark: for each stream, the highest manifest that the ledger covers.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use tidemark_connect::clickhouse::{Books, CONSISTENT, COVERED, Hole, LedgerEntry, SERVED, SETTLED};
use tidemark_connect::{metrics, unix_millis};
use tidemark_rules::Seq;
use tidemark_rules::ledger::{covers, is_servable};
use tidemark_rules::suspension::StreamMark;
use tidemark_schemas::records::{Manifest, StreamProgress};

use crate::targets::{Lane, Target, Targets};

/// When more than this wait, every other one is forgotten. That only makes the watermark's steps coarser.
const MAX_PENDING: usize = 2048;
/// The same for the streams in all of them together.
const MAX_PENDING_STREAMS: usize = 32_768;

pub struct Served {
    pending: VecDeque<Arc<Manifest>>,
    /// The last that was pending, which a stream that resumes may have yet to reach.
    passed: Option<Arc<Manifest>>,
    /// What this session has written for each stream.
    written: Vec<Option<Seq>>,
    covered: Vec<Option<Seq>>,
    /// Manifests up to here were served before this session began, and say nothing of its latency.
    timed_above: Option<Seq>,
    /// The last manifest that this session has seen served in every stream that is not suspended.
    pub through: Option<Seq>,
}

/// Ledger entries that are about to be written, and what to report once they are.
#[derive(Default)]
pub struct Advance {
    pub entries: Vec<LedgerEntry>,
    /// The watermarks that those jump over, which must be stored first.
    pub skipped: Vec<Hole>,
    queued_at: Vec<i64>,
    /// When the oldest change that is still waiting was queued, if that is known.
    waiting_since: Option<i64>,
}

impl Advance {
    fn raise(&mut self, books: &Books, target: &Target, partition: i32, seq: Seq) {
        if Some(seq) > books.through(&target.table, partition) {
            self.entries.push(LedgerEntry::new(&target.table, partition, seq));
        }
    }

    pub fn report(self) {
        for entry in self.entries.iter().filter(|entry| entry.partition == SERVED) {
            metrics::SERVED.with_label_values(&[&entry.stream]).set(entry.through);
        }
        if let Some(since) = self.waiting_since.or(self.queued_at.last().copied()) {
            report_caught_up(since as f64 / 1000.0);
        }
        let now = unix_millis(SystemTime::now());
        for queued_at in self.queued_at {
            metrics::COMMIT_TO_SERVED.observe(now.saturating_sub(queued_at).max(0) as f64 / 1000.0);
        }
    }
}

fn report_caught_up(timestamp: f64) {
    metrics::CAUGHT_UP.with_label_values(&["sink"]).set(timestamp);
}

/// What a manifest says of the generation that the target's table holds.
pub fn progress<'a>(manifest: &'a Manifest, target: &Target) -> Option<&'a StreamProgress> {
    let schema = target.table.schema();
    manifest.streams.get(&schema.stream).filter(|progress| progress.generation == schema.generation)
}

fn is_covered(progress: &StreamProgress, target: &Target, books: &Books) -> bool {
    covers(&progress.lasts, |partition| target.through(books, partition as i32))
}

/// The covered and the settled seq that a manifest gives a stream. `None` while it has only known strict order.
fn extent_of(manifest: &Manifest, mark: &StreamMark, target: &Target, books: &Books) -> Option<[Seq; 2]> {
    let stored = |partition| books.through(&target.table, partition);
    (manifest.extent.is_some() || stored(COVERED).is_some()).then(|| match mark.held {
        // A kept key may be a late row's, and so lie below the hold.
        Some(_) => [COVERED, SETTLED].map(|partition| stored(partition).or(stored(SERVED)).unwrap_or(0)),
        None => [manifest.extent().covered, manifest.extent().settled],
    })
}

impl Served {
    pub fn new(targets: &Targets) -> Self {
        Self {
            pending: VecDeque::new(),
            passed: None,
            written: vec![None; targets.streams.len()],
            covered: vec![None; targets.streams.len()],
            timed_above: None,
            through: None,
        }
    }

    /// For each target, what this session has recorded it to cover.
    pub fn covered(&self) -> &[Option<Seq>] {
        &self.covered
    }

    pub fn push(&mut self, manifest: Arc<Manifest>) {
        if !is_servable(manifest.extent().covered, manifest.unmet) {
            return;
        }
        if self.pending.len() >= MAX_PENDING.min(MAX_PENDING_STREAMS / manifest.streams.len().max(1)).max(2) {
            self.pending = self.pending.iter().step_by(2).cloned().collect();
        }
        self.pending.push_back(manifest);
    }

    /// Kafka had no further manifest at `time`.
    pub fn saw_nothing_newer(&self, time: SystemTime) {
        if self.pending.is_empty() {
            report_caught_up(metrics::timestamp(time));
        }
    }

    /// Whether reading the ledger again could serve the oldest manifest. It could not while that waits for one of
    /// the lanes that `is_ours` picks, since our own next flush comes first.
    pub fn waits_for_others(&self, targets: &Targets, books: &Books, is_ours: impl Fn(Lane) -> bool) -> bool {
        self.pending.front().is_some_and(|manifest| {
            targets.streams.iter().enumerate().all(|(stream, target)| {
                let through = |partition: usize| {
                    let lane = Lane { stream, partition: partition as i32 };
                    if is_ours(lane) { target.through(books, lane.partition) } else { Seq::MAX }
                };
                progress(manifest, target).is_none_or(|progress| covers(&progress.lasts, through))
            })
        })
    }

    /// A manifest counts as served without the streams in `suspended`, whose own watermarks stay.
    pub fn advance(&mut self, targets: &Targets, books: &Books, suspended: &BTreeSet<usize>) -> Advance {
        let mut advance = Advance::default();
        let newest_first = || self.passed.iter().chain(&self.pending).rev();
        for ((target, written), covered) in
            targets.streams.iter().zip(&mut self.written).zip(&mut self.covered)
        {
            let found = newest_first().find_map(|manifest| {
                Some((manifest, &progress(manifest, target).filter(|it| is_covered(it, target, books))?.mark))
            });
            let Some((manifest, mark)) = found else { continue };
            let (table, watermark) = (&target.table, mark.watermark(manifest.watermark));
            if Some(watermark) > *written {
                let served = books.through(table, SERVED).unwrap_or(0);
                advance.skipped.extend(mark.unpinnable_above(served).map(|span| Hole::skipped(table, span)));
                advance.entries.push(LedgerEntry::new(table, SERVED, *written.insert(watermark.max(served))));
            }
            let extent = extent_of(manifest, mark, target, books);
            *covered = extent.map_or(*written, |[now, _]| Some(now).max(*covered));
            for (partition, seq) in [COVERED, SETTLED].into_iter().zip(extent.into_iter().flatten()) {
                advance.raise(books, target, partition, seq);
            }
        }
        // One insert has it for all streams, so that a reader never finds it for only some.
        let consistent = newest_first().find_map(|manifest| {
            let has_it = |target| progress(manifest, target).is_some_and(|it| is_covered(it, target, books));
            manifest.extent?.consistent.filter(|_| targets.streams.iter().all(has_it))
        });
        if let Some(watermark) = consistent {
            targets.streams.iter().for_each(|target| advance.raise(books, target, CONSISTENT, watermark));
        }
        let already_served = || {
            targets
                .streams
                .iter()
                .filter_map(|target| books.through(&target.table, SERVED))
                .max()
                .unwrap_or(0)
        };
        let timed_above = *self.timed_above.get_or_insert_with(already_served);
        let is_done = |manifest: &mut Arc<Manifest>| {
            targets.streams.iter().enumerate().all(|(place, target)| {
                suspended.contains(&place)
                    || progress(manifest, target).is_none_or(|progress| is_covered(progress, target, books))
            })
        };
        while let Some(manifest) = self.pending.pop_front_if(is_done) {
            if manifest.watermark > timed_above.max(self.through.unwrap_or(0)) {
                advance.queued_at.push(manifest.queued_at);
            }
            self.through = Some(manifest.watermark);
            self.passed = Some(manifest);
        }
        // Until one is served, older manifests may be waiting than those that this session looked back to.
        advance.waiting_since = self.through.and(self.pending.front()).map(|manifest| manifest.queued_at);
        advance
    }
}
