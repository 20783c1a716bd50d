//! Passes the leader's heartbeats on to ClickHouse: bad news at once, and good news once it is true of the copy.

use std::collections::VecDeque;
use std::time::Duration;

use tidemark_connect::clickhouse::HeartbeatRow;
use tidemark_rules::Seq;
use tidemark_rules::ownership::Beat;
use tidemark_schemas::records::{Heartbeat, Manifest};

use crate::targets::Targets;

/// When more than this wait, every other one is forgotten. That only makes the steps of `as_of` coarser.
const MAX_PENDING: usize = 256;

pub struct Heartbeats {
    /// Each with its number in this session, oldest first.
    pending: VecDeque<(u64, Heartbeat)>,
    received: u64,
    last: Option<Beat>,
    streams: Vec<Stream>,
    fresh_for: Duration,
    /// The streams that the last heartbeat lists as not set up, and its time unless that is written.
    uncaptured: Option<(Vec<String>, Option<i64>)>,
}

struct Stream {
    name: String,
    table_uuid: String,
    /// The numbers of the last heartbeats that were written as not served and as served.
    written: [u64; 2],
}

impl Heartbeats {
    pub fn new(targets: &Targets, fresh_for: Duration) -> Self {
        let streams = targets.streams.iter().map(|target| Stream {
            name: target.table.stream().to_owned(),
            table_uuid: target.table.uuid.clone(),
            written: [0; 2],
        });
        Self {
            pending: VecDeque::new(),
            received: 0,
            last: None,
            streams: streams.collect(),
            fresh_for,
            uncaptured: None,
        }
    }

    /// Takes the manifest's heartbeat, if that is new and of its own term.
    pub fn note(&mut self, manifest: &Manifest) {
        let is_new =
            |heartbeat: &&Heartbeat| heartbeat.epoch == manifest.epoch && Some(heartbeat.beat()) != self.last;
        let Some(heartbeat) = manifest.heartbeat.as_ref().filter(is_new).cloned() else { return };
        self.last = Some(heartbeat.beat());
        if self.uncaptured.as_ref().is_none_or(|(listed, _)| *listed != heartbeat.uncaptured) {
            self.uncaptured = Some((heartbeat.uncaptured.clone(), Some(heartbeat.observed_at)));
        }
        if self.pending.len() >= MAX_PENDING {
            self.pending = self.pending.drain(..).step_by(2).collect();
        }
        self.received += 1;
        self.pending.push_back((self.received, heartbeat));
    }

    /// The stream's place, whether the heartbeat is served, and its place among those pending.
    fn due(&self, served: &[Option<Seq>]) -> impl Iterator<Item = (usize, bool, usize)> {
        self.streams.iter().zip(served).enumerate().flat_map(move |(place, (stream, served))| {
            let is_served = |(_, heartbeat): &(u64, Heartbeat)| Some(heartbeat.head) <= *served;
            let is_bad_news = |last: &usize| {
                !is_served(&self.pending[*last]) && self.pending[*last].1.reasons.contains_key(&stream.name)
            };
            let chosen = [
                self.pending.len().checked_sub(1).filter(is_bad_news),
                self.pending.iter().rposition(is_served),
            ];
            [false, true].into_iter().zip(chosen).filter_map(move |(is_served, chosen)| {
                let is_new = self.pending[chosen?].0 > stream.written[usize::from(is_served)];
                is_new.then_some((place, is_served, chosen?))
            })
        })
    }

    /// `served` has what each target is recorded to cover.
    pub fn is_due(&self, served: &[Option<Seq>]) -> bool {
        self.due(served).next().is_some() || matches!(self.uncaptured, Some((_, Some(_))))
    }

    pub fn take_uncaptured(&mut self) -> Option<(i64, Vec<String>)> {
        let (streams, observed_at) = self.uncaptured.as_mut()?;
        Some((observed_at.take()?, streams.clone()))
    }

    pub fn take(&mut self, served: &[Option<Seq>]) -> Vec<HeartbeatRow> {
        let mut rows = Vec::new();
        for (place, is_served, chosen) in self.due(served).collect::<Vec<_>>() {
            let (stream, (number, heartbeat)) = (&mut self.streams[place], &self.pending[chosen]);
            stream.written[usize::from(is_served)] = *number;
            rows.push(HeartbeatRow {
                stream: stream.name.clone(),
                table_uuid: stream.table_uuid.clone(),
                is_served: is_served.into(),
                observed_at: heartbeat.observed_at,
                fresh_for: self.fresh_for.as_millis() as i64,
                server: heartbeat.server,
                reasons: heartbeat.reasons.get(&stream.name).into_iter().flatten().copied().collect(),
            });
        }
        let spent = self.streams.iter().map(|stream| stream.written[1]).min().unwrap_or(0);
        self.pending.retain(|(number, _)| *number > spent);
        rows
    }
}
