//! The sink, as `poller.rs`, `suspensions.rs` and `served.rs` in `sink/src` run it.

use tidemark_rules::Seq;
use tidemark_rules::ledger::{Chain, Link, Span, covers};

use super::{Content, Event, Kafka, TROUBLED, UNTOUCHED, Variant};

/// One is being inserted while the next fills.
const MAX_BATCHES: usize = 2;

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Sink {
    /// The offset to read next in the troubled stream. The other's events are stored as they are read.
    offset: usize,
    /// Events that were read, each with the count of refusals that the poller knew of then.
    batches: Vec<(Event, u8)>,
    refusals: u8,
    known_refusals: u8,
    rows: [Vec<Event>; 2],
    ledger: [Seq; 2],
    pub(super) served: [Seq; 2],
    pub(super) skipped: Vec<Span>,
    pub(super) has_hole: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Read,
    Insert,
    Refuse,
    /// The poller learns of a refusal, and goes back to the ledger.
    Reopen,
    StoreOther,
    Serve {
        stream: usize,
    },
}

impl Sink {
    /// What a stream's row is at a pin.
    pub(super) fn content(&self, stream: usize, pin: Seq) -> Content {
        let events = self.rows[stream].iter().filter(|event| event.seq <= pin);
        events.max_by_key(|event| event.seq).map_or(0, |event| event.content)
    }

    pub(super) fn may_be_refused(&self, bound: u8) -> bool {
        self.refusals < bound && self.batches.first().is_some_and(|(_, known)| *known == self.refusals)
    }

    fn servable(&self, kafka: &Kafka, stream: usize, variant: Option<Variant>) -> Option<Seq> {
        let (last, mark) = kafka.manifest.streams[stream].as_ref()?;
        let watermark = match variant {
            Some(Variant::NoStreamWatermark) => kafka.manifest.watermark,
            _ => mark.watermark(kafka.manifest.watermark),
        };
        (covers(&[*last], |_| self.ledger[stream]) && watermark > self.served[stream]).then_some(watermark)
    }

    pub(super) fn work(&self, kafka: &Kafka, variant: Option<Variant>, mut offer: impl FnMut(Work)) {
        let has_room = self.batches.len() < MAX_BATCHES;
        let duties = [
            (Work::Reopen, self.known_refusals < self.refusals),
            (Work::Insert, !self.batches.is_empty()),
            (Work::Read, has_room && self.offset < kafka.events[TROUBLED].len()),
            (Work::StoreOther, self.rows[UNTOUCHED].len() < kafka.events[UNTOUCHED].len()),
        ];
        duties.into_iter().filter(|(_, is_due)| *is_due).for_each(|(work, _)| offer(work));
        for stream in [TROUBLED, UNTOUCHED] {
            self.servable(kafka, stream, variant).into_iter().for_each(|_| offer(Work::Serve { stream }));
        }
    }

    /// The poller's chain is unbroken, since it has read all that the writer left out.
    fn store(&mut self, stream: usize, event: Event) {
        self.ledger[stream] = self.ledger[stream].max(event.seq);
        self.rows[stream].push(event);
    }

    pub(super) fn perform(&mut self, work: Work, kafka: &Kafka, variant: Option<Variant>) {
        let events = &kafka.events[TROUBLED];
        match work {
            Work::Read => {
                let (event, read) =
                    (events[self.offset], self.offset.checked_sub(1).map_or(0, |last| events[last].seq));
                self.has_hole |=
                    matches!(Chain::new(read).follow(event.previous, event.seq), Link::AfterHole(_));
                self.batches.push((event, self.known_refusals));
                self.offset += 1;
            }
            Work::Insert => {
                let (event, known) = self.batches.remove(0);
                if known == self.refusals || variant == Some(Variant::StoresPastRefusal) {
                    self.store(TROUBLED, event);
                }
            }
            Work::Refuse => {
                self.batches.remove(0);
                self.refusals += 1;
            }
            Work::Reopen => {
                self.known_refusals = self.refusals;
                self.offset = events.partition_point(|event| event.seq <= self.ledger[TROUBLED]);
            }
            Work::StoreOther => self.store(UNTOUCHED, kafka.events[UNTOUCHED][self.rows[UNTOUCHED].len()]),
            Work::Serve { stream } => {
                let marks = kafka.manifest.streams[stream]
                    .iter()
                    .filter(|_| variant != Some(Variant::SkippedPinsAreAnswered));
                let served = self.served[stream];
                self.skipped.extend(marks.flat_map(|(_, mark)| mark.unpinnable_above(served)));
                self.served[stream] = self.servable(kafka, stream, variant).unwrap_or(served);
            }
        }
    }
}
