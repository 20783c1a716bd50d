//! The streams that ClickHouse refuses. Their events stay in Kafka, and their partitions are not read until the next attempt.
//!
//! The writer learns of a refusal while the poller is already a batch further. So refusals are counted, and a batch says
//! under which count it was read: the ledger must not be carried past the events that were left out.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tidemark_connect::suspension::{Announcer, Trouble};
use tidemark_connect::{Error, ErrorKind, Result, Server, metrics};
use tidemark_rules::backoff::Backoff;
use tidemark_rules::suspension::Cause;
use tokio::sync::Notify;

use crate::Sink;
use crate::batch::Batch;
use crate::inserts::{Inserted, insert_batch};
use crate::targets::Targets;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
/// An attempt holds the other streams, so it is followed by this many times its length without one.
const REST_FACTOR: u32 = 20;
/// With no further refusal for this long, the partitions have gone to another sink.
const LAPSE: Duration = Duration::from_secs(30);
/// A new session learns of a refusal anew. Within this time it counts as the same one.
const RELAPSE: Duration = Duration::from_secs(10);
const NOTE_INTERVAL: Duration = Duration::from_secs(3);

struct Stream {
    refusals: u64,
    trouble: Option<Trouble>,
    retry_at: Instant,
    backoff: Backoff,
}

#[derive(Default)]
struct State {
    /// Those that were ever refused, by their place among the targets.
    streams: BTreeMap<usize, Stream>,
    /// Those that any sink has suspended.
    noted: BTreeSet<usize>,
    /// Those whose views could not be swapped.
    unswapped: BTreeMap<String, Trouble>,
}

#[derive(Clone, Default)]
pub struct Suspensions {
    state: Arc<Mutex<State>>,
    news: Arc<Notify>,
}

pub fn trouble_of(error: &Error) -> Trouble {
    let cause = if error.kind == ErrorKind::Busy { Cause::Migrating } else { Cause::Refused };
    Trouble { blocker: error.named.blocker.clone(), ..Trouble::new(cause, error.problem.clone()) }
}

impl Suspensions {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For each stream that was ever refused: how often, and whether it is time to read it.
    pub fn refusals(&self) -> Vec<(usize, u64, bool)> {
        self.state()
            .streams
            .iter()
            .map(|(place, it)| (*place, it.refusals, it.retry_at <= Instant::now()))
            .collect()
    }

    /// The streams that no manifest should wait for.
    pub fn suspended(&self) -> BTreeSet<usize> {
        let state = self.state();
        let own = state.streams.iter().filter(|(_, stream)| stream.trouble.is_some());
        own.map(|(place, _)| place).chain(&state.noted).copied().collect()
    }

    pub fn note_swap(&self, stream: &str, outcome: &Result<()>) {
        match outcome {
            Ok(()) => self.state().unswapped.remove(stream),
            Err(error) => self.state().unswapped.insert(stream.to_owned(), trouble_of(error)),
        };
        self.news.notify_one();
    }

    /// [`insert_batch`], without what was read before a stream's last refusal.
    pub async fn insert(&self, sink: &Sink, targets: &Arc<Targets>, mut batch: Batch) -> Result<Inserted> {
        for (place, refusals, _) in self.refusals() {
            if batch.refusals.get(&place) != Some(&refusals) {
                batch.leave_out(place, &targets.streams[place].table);
            }
        }
        let inserted = insert_batch(sink, targets, batch).await?;
        let mut state = self.state();
        for place in inserted.keys.keys() {
            if let Some(stream) = state.streams.get_mut(place).filter(|stream| stream.trouble.is_some()) {
                stream.trouble = None;
                stream.backoff.reset();
                self.news.notify_one();
            }
        }
        for (place, error, cost) in &inserted.refused {
            metrics::RETRIES.with_label_values(&["sink", Server::ClickHouse.label()]).inc();
            let backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
            let new = Stream { refusals: 0, trouble: None, retry_at: Instant::now(), backoff };
            let stream = state.streams.entry(*place).or_insert(new);
            (stream.refusals, stream.trouble) = (stream.refusals + 1, Some(trouble_of(error)));
            stream.retry_at = Instant::now() + stream.backoff.next_delay().max(*cost * REST_FACTOR);
            self.news.notify_one();
        }
        Ok(inserted)
    }

    fn troubles(&self, sink: &Sink, targets: &Targets) -> BTreeMap<String, Trouble> {
        let mut state = self.state();
        let mut troubles = state.unswapped.clone();
        troubles.extend(targets.unready.iter().map(|it| (it.schema.stream.clone(), trouble_of(&it.error))));
        for (place, stream) in &mut state.streams {
            stream.trouble.take_if(|_| stream.retry_at.elapsed() > LAPSE);
            troubles.extend(
                stream.trouble.clone().map(|it| (targets.streams[*place].table.stream().to_owned(), it)),
            );
        }
        let mut since = sink.suspended_since.lock().unwrap_or_else(PoisonError::into_inner);
        for (stream, trouble) in &mut troubles {
            let (began, seen_at) = since.entry(stream.clone()).or_insert((trouble.since, Instant::now()));
            (trouble.since, *seen_at) = (*began, Instant::now());
        }
        troubles
    }

    /// Tells the log, the metrics and ClickHouse's readers of this sink's suspensions, and learns of the other sinks'.
    pub async fn report(&self, sink: &Sink, targets: &Targets, is_behind: impl Fn() -> bool) -> Infallible {
        let mut announcer = Announcer::new("sink");
        let since = || sink.suspended_since.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            let troubles = self.troubles(sink, targets);
            let listed: Vec<String> = since().keys().cloned().collect();
            let notes: Vec<_> = listed.iter().map(|stream| (stream.as_str(), troubles.get(stream))).collect();
            announcer.announce(troubles.clone());
            // The writer reports a server that is away.
            if sink.clickhouse.note_suspensions(&sink.id, &notes).await.is_ok() {
                since().retain(|stream, (_, seen_at)| {
                    troubles.contains_key(stream) || seen_at.elapsed() < RELAPSE
                });
            }
            let mut noted = BTreeMap::new();
            if is_behind() || !self.state().noted.is_empty() {
                noted = sink.clickhouse.suspensions().await.unwrap_or_default();
            }
            let is_noted = |place: &usize| noted.contains_key(targets.streams[*place].table.stream());
            self.state().noted = (0..targets.streams.len()).filter(is_noted).collect();
            _ = tokio::time::timeout(NOTE_INTERVAL, self.news.notified()).await;
        }
    }
}
