//! Judges a history by the first six promises. It knows the stored formats from the documentation alone.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::history::{Claim, Event, History, Key, Read, Rows, Seq, Write, WriteId, digest};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breach {
    Loss,
    Disorder,
    DuplicateSeq,
    FalseWatermark,
    EarlyWait,
    Regression,
    FlippedPin,
    Resurrection,
    Phantom,
    HalfTransfer,
    Held,
    ManualRestart,
}

impl Breach {
    pub const ALL: [(Self, &str); 12] = [
        (Self::Loss, "writes lost"),
        (Self::Disorder, "events or manifests out of order"),
        (Self::DuplicateSeq, "seqs published twice"),
        (Self::FalseWatermark, "false served watermarks"),
        (Self::EarlyWait, "early returns of `wait`"),
        (Self::Regression, "rows that went back"),
        (Self::FlippedPin, "flipped pins"),
        (Self::Resurrection, "resurrections"),
        (Self::Phantom, "values that never committed"),
        (Self::HalfTransfer, "consistent watermarks within a transfer"),
        (Self::Held, "streams held by another"),
        (Self::ManualRestart, "faults that needed a manual restart"),
    ];
}

pub type Violation = (Breach, String);

/// Each key's writes in commit order, which is seq order, since a write holds its row's lock as it draws.
struct Journal(HashMap<Key, Vec<Write>>);

impl Journal {
    fn of(&self, key: Key) -> &[Write] {
        self.0.get(&key).map_or(&[], Vec::as_slice)
    }

    /// A key's *version* is how many of its writes have taken effect.
    fn version_at(&self, key: Key, watermark: Seq) -> usize {
        self.of(key).partition_point(|write| write.seq <= watermark)
    }

    /// The first version from `least` on in which the key has this value, among the writes up to `last_begun`.
    fn version_with(
        &self,
        key: Key,
        value: Option<WriteId>,
        least: usize,
        last_begun: WriteId,
    ) -> Option<usize> {
        let writes = self.of(key);
        (least..=writes.len()).find(|version| match version.checked_sub(1).map(|place| writes[place]) {
            None => value.is_none(),
            Some(write) => write.id <= last_begun && value == (!write.deletes).then_some(write.id),
        })
    }
}

pub fn check(history: &History) -> Vec<Violation> {
    let mut journal = Journal(HashMap::new());
    history.journal.iter().for_each(|write| journal.0.entry(write.key).or_default().push(*write));
    // Of two events with one seq, the first counts.
    let published: BTreeMap<Seq, Event> =
        history.events.iter().rev().map(|event| (event.seq, *event)).collect();

    let mut found = Vec::new();
    check_nothing_is_skipped(history, &journal, &published, &mut found);
    check_order(history, &mut found);
    check_contents(history, &journal, &published, &mut found);
    check_claims(history, &mut found);
    let (mut seen, acknowledged) = (HashMap::new(), history.acknowledged.iter().copied().zip(0..).collect());
    history.reads.iter().for_each(|read| check_read(read, &journal, &acknowledged, &mut seen, &mut found));
    check_pins(history, &published, &mut found);
    found
}

fn check_nothing_is_skipped(
    history: &History,
    journal: &Journal,
    published: &BTreeMap<Seq, Event>,
    found: &mut Vec<Violation>,
) {
    let committed: HashSet<_> = history.journal.iter().map(|write| write.id).collect();
    for id in history.acknowledged.iter().filter(|id| !committed.contains(id)) {
        found.push((Breach::Loss, format!("write {id} was acknowledged, and PostgreSQL does not have it")));
    }
    if history.has_late_rows {
        return check_late_rows_arrive(history, journal, published, found);
    }
    // Only a later event of the key in the same batch may stand in for a write.
    let batch = |seq| history.manifests.partition_point(|manifest| manifest.watermark < seq);
    for write in &history.journal {
        let mut rest_of_batch =
            published.range(write.seq..).take_while(|(seq, _)| batch(**seq) == batch(write.seq));
        if !rest_of_batch.any(|(_, event)| event.key == write.key) {
            found.push((Breach::Loss, format!("{write:?} committed and was never published")));
        }
    }
}

/// By the first manifest that settles a write, its key's last event has it or a later one.
fn check_late_rows_arrive(
    history: &History,
    journal: &Journal,
    published: &BTreeMap<Seq, Event>,
    found: &mut Vec<Violation>,
) {
    let (mut manifests, mut events, mut rows) =
        (history.manifests.iter().peekable(), published.values().peekable(), HashMap::new());
    for write in &history.journal {
        while manifests.next_if(|manifest| manifest.settled < write.seq).is_some() {}
        let through = manifests.peek().map_or(Seq::MAX, |manifest| manifest.watermark);
        while let Some(event) = events.next_if(|event| event.seq <= through) {
            rows.insert(event.key, event.value);
        }
        let version = journal.version_at(write.key, write.seq);
        if rows
            .get(&write.key)
            .and_then(|value| journal.version_with(write.key, *value, version, WriteId::MAX))
            .is_none()
        {
            found.push((Breach::Loss, format!("{write:?} committed and was not published by {through}")));
        }
    }
}

fn check_order(history: &History, found: &mut Vec<Violation>) {
    let (mut seqs, mut lasts, mut homes) = (HashSet::new(), HashMap::new(), HashMap::new());
    let end = history.manifests.last().map_or(0, |manifest| manifest.watermark);
    for event in &history.events {
        let last = lasts.insert(event.partition, event.seq).unwrap_or(0);
        if !seqs.insert(event.seq) {
            found.push((Breach::DuplicateSeq, format!("{event:?} repeats a seq")));
        } else if event.seq < last || event.previous != last {
            found.push((Breach::Disorder, format!("{event:?} follows seq {last}")));
        } else if *homes.entry(event.key).or_insert(event.partition) != event.partition || event.seq > end {
            found.push((Breach::Disorder, format!("{event:?} is in a second partition, or has no manifest")));
        }
    }
    for pair in history.manifests.windows(2) {
        if pair[1].watermark < pair[0].watermark || pair[1].epoch < pair[0].epoch {
            found.push((Breach::Disorder, format!("{:?} follows {:?}", pair[1], pair[0])));
        }
    }
}

/// An event may be newer than its seq. It is never older, nor older than the key's previous event.
fn check_contents(
    history: &History,
    journal: &Journal,
    published: &BTreeMap<Seq, Event>,
    found: &mut Vec<Violation>,
) {
    let drawn_for: HashMap<_, _> = history.journal.iter().map(|write| (write.seq, write.key)).collect();
    let mut versions = HashMap::new();
    for event in published.values() {
        // A seq that the producer drew may lie above that of a write which is still open.
        let is_renumbered = history.has_late_rows && !drawn_for.contains_key(&event.seq);
        let own = if is_renumbered { 0 } else { journal.version_at(event.key, event.seq) };
        if !drawn_for.get(&event.seq).map_or(history.has_backfills || is_renumbered, |key| *key == event.key)
        {
            found.push((Breach::Phantom, format!("{event:?} has a seq that no write to its key committed")));
        } else if event.is_tombstone != event.value.is_none() {
            found.push((
                Breach::Resurrection,
                format!("{event:?} is a tombstone with content, or a row without"),
            ));
        } else {
            let version = versions.entry(event.key).or_insert(0);
            match journal.version_with(event.key, event.value, own.max(*version), WriteId::MAX) {
                Some(newer) => *version = newer,
                None => {
                    found.push((Breach::Disorder, format!("{event:?} is older than its seq, or never was")))
                }
            }
        }
    }
}

fn check_claims(history: &History, found: &mut Vec<Violation>) {
    let watermarks: HashSet<_> = history.manifests.iter().map(|manifest| manifest.watermark).collect();
    let mut highest = 0;
    for &Read { watermark, claim, .. } in &history.reads {
        match claim {
            Claim::Wait { acknowledged, .. } if watermark < acknowledged => found
                .push((Breach::EarlyWait, format!("it gave {watermark} after {acknowledged} had committed"))),
            Claim::View { has_hole: true } => found
                .push((Breach::FalseWatermark, format!("{watermark} has a hole, though Kafka lost nothing"))),
            Claim::View { .. } if watermark < highest => {
                found.push((Breach::FalseWatermark, format!("it fell from {highest} to {watermark}")))
            }
            _ if !watermarks.contains(&watermark) => {
                found.push((Breach::FalseWatermark, format!("{watermark} was served and never published")))
            }
            _ => {}
        }
        highest = highest.max(watermark);
    }
}

/// `seen` has the version of each key that earlier reads have shown, and `acknowledged` each write's place in that list.
fn check_read(
    read: &Read,
    journal: &Journal,
    acknowledged: &HashMap<WriteId, usize>,
    seen: &mut HashMap<Key, usize>,
    found: &mut Vec<Violation>,
) {
    let rows: HashMap<_, _> = read.rows.iter().copied().collect();
    if rows.len() != read.rows.len() {
        found.push((Breach::Phantom, format!("the read at {} has a key twice", read.watermark)));
    }
    for &key in journal.0.keys().chain(rows.keys().filter(|key| !journal.0.contains_key(key))) {
        let (value, seen) = (rows.get(&key).copied(), seen.entry(key).or_default());
        let (served, from) = (journal.version_at(key, read.settled), |least| {
            journal.version_with(key, value, least, read.last_begun)
        });
        let is_awaited = |write: &Write| matches!(read.claim, Claim::Wait { writes, .. } if acknowledged.get(&write.id).is_some_and(|place| *place < writes));
        let awaited = journal.of(key).iter().rposition(is_awaited).map_or(0, |place| place + 1);
        let least = served.max(*seen).max(awaited);
        if let Some(version) = from(least) {
            *seen = version;
            continue;
        }
        let is_deleted_since = |shown: usize| journal.of(key)[shown..*seen].iter().any(|write| write.deletes);
        let breach = match (from(0), from(*seen), read.claim) {
            (None, ..) => Breach::Phantom,
            (Some(shown), None, _) if value.is_some() && is_deleted_since(shown) => Breach::Resurrection,
            (_, None, _) => Breach::Regression,
            (_, Some(_), Claim::Wait { .. }) => Breach::EarlyWait,
            (_, Some(_), Claim::View { .. }) => Breach::FalseWatermark,
        };
        let due = least.checked_sub(1).map(|place| journal.of(key)[place]);
        found.push((
            breach,
            format!("at {}, key {key} has {value:?}, though {due:?} was due", read.watermark),
        ));
    }
}

/// Every reading of a pin must be what Kafka holds up to it, and so the same as every other.
fn check_pins(history: &History, published: &BTreeMap<Seq, Event>, found: &mut Vec<Violation>) {
    let mut pins: Vec<_> = history.pins.iter().collect();
    pins.sort_by_key(|read| read.pin);
    let (mut rows, mut events) = (Rows::new(), published.values().peekable());
    for read in pins {
        while let Some(event) = events.next_if(|event| event.seq <= read.pin) {
            match event.value {
                Some(value) => rows.insert(event.key, value),
                None => rows.remove(&event.key),
            };
        }
        if read.answer != Ok(digest(&rows)) {
            found.push((Breach::FlippedPin, format!("{read:?} is not what Kafka holds up to there")));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::history::{Manifest, PinRead};
    use super::*;

    /// Key 1 is written twice in one batch and then deleted. Key 2 is written once.
    fn sound() -> History {
        let write = |seq, key, deletes| Write { id: seq * 10, seq, key, deletes };
        let event = |previous, seq, key, value: Option<WriteId>| Event {
            partition: 0,
            seq,
            previous,
            key,
            is_tombstone: value.is_none(),
            value,
        };
        let read = |watermark, claim, rows: &[_]| Read {
            watermark,
            settled: watermark,
            claim,
            rows: rows.to_vec(),
            last_begun: 50,
        };
        History {
            journal: vec![write(1, 1, false), write(2, 1, false), write(4, 2, false), write(5, 1, true)],
            acknowledged: vec![10, 20, 50],
            events: vec![event(0, 2, 1, Some(20)), event(2, 4, 2, Some(40)), event(4, 5, 1, None)],
            manifests: [2, 4, 5]
                .map(|watermark| Manifest {
                    epoch: 1,
                    watermark,
                    settled: watermark,
                    consistent: None,
                    sent_at: 0,
                })
                .to_vec(),
            reads: vec![
                read(2, Claim::View { has_hole: false }, &[(1, 20)]),
                read(4, Claim::Wait { writes: 2, acknowledged: 4 }, &[(2, 40)]),
                read(5, Claim::View { has_hole: false }, &[(2, 40)]),
            ],
            pins: vec![PinRead { pin: 4, answer: Ok(digest(&[(1, 20), (2, 40)].into())) }],
            has_backfills: false,
            has_late_rows: false,
        }
    }

    /// Publishes key 1 again, in the second batch.
    fn backfill(history: &mut History, value: WriteId) {
        let again = Event { seq: 3, previous: 2, value: Some(value), ..history.events[0] };
        history.events[1].previous = again.seq;
        history.events.insert(1, again);
    }

    #[test]
    fn a_backfills_event_must_be_as_new_as_its_seq() {
        let breaches = |value| {
            let mut history = History { has_backfills: true, pins: Vec::new(), ..sound() };
            backfill(&mut history, value);
            check(&history).into_iter().map(|violation| violation.0).collect::<Vec<_>>()
        };
        assert_eq!([20, 10].map(breaches), [vec![], vec![Breach::Disorder]]);
    }

    #[test]
    fn a_seq_that_was_drawn_for_another_key_is_a_phantom_even_beside_a_backfill() {
        for has_backfills in [false, true] {
            let mut history = History { has_backfills, ..sound() };
            history.events[2].key = 2;
            let found = check(&history);
            assert!(found.iter().any(|violation| violation.0 == Breach::Phantom), "{found:?}");
        }
    }

    #[test]
    fn each_broken_promise_is_found_and_named() {
        assert_eq!(check(&sound()), []);
        type Damage = fn(&mut History);
        let cases: [(Breach, Damage); 20] = [
            (Breach::Loss, |history| history.acknowledged.push(30)),
            (Breach::Loss, |history| history.journal.push(Write { id: 60, seq: 6, key: 3, deletes: false })),
            (Breach::Loss, |history| {
                history.manifests.insert(0, Manifest { watermark: 1, ..history.manifests[0] })
            }),
            (Breach::DuplicateSeq, |history| history.events.push(history.events[2])),
            (Breach::Disorder, |history| history.events[1].previous = 3),
            (Breach::Disorder, |history| history.manifests[2].epoch = 0),
            (Breach::Disorder, |history| history.events[0].value = Some(10)),
            (Breach::Loss, |history| history.events[2].key = 2),
            (Breach::Phantom, |history| backfill(history, 20)),
            (Breach::Phantom, |history| history.reads[2].rows.push((3, 30))),
            (Breach::Resurrection, |history| history.events[1].is_tombstone = true),
            (Breach::Resurrection, |history| history.reads[2].rows.push((1, 20))),
            (Breach::Regression, |history| history.reads[2].rows.clear()),
            (Breach::FalseWatermark, |history| history.reads[0].rows[0].1 = 10),
            (Breach::FalseWatermark, |history| history.reads[2].watermark = 2),
            (Breach::FalseWatermark, |history| history.reads[0].watermark = 3),
            (Breach::EarlyWait, |history| {
                history.reads[1].claim = Claim::Wait { writes: 2, acknowledged: 5 }
            }),
            (Breach::EarlyWait, |history| history.reads[1].rows.clear()),
            (Breach::FlippedPin, |history| history.pins[0].pin = 5),
            (Breach::FlippedPin, |history| history.pins[0].answer = Err("refused".to_owned())),
        ];
        for (place, (breach, damage)) in cases.into_iter().enumerate() {
            let mut history = sound();
            damage(&mut history);
            let found = check(&history);
            assert_eq!(found.first().map(|violation| violation.0), Some(breach), "case {place}: {found:?}");
        }
    }

    #[test]
    fn a_late_write_must_be_published_by_the_time_it_is_settled_and_before_a_later_wait_returns() {
        let breaches = |change: fn(&mut History)| {
            // Key 2's write is passed at 5, and goes out as 6.
            let mut history = History { has_late_rows: true, pins: Vec::new(), reads: Vec::new(), ..sound() };
            let (late, delete) = (history.events[1], history.events[2]);
            history
                .events
                .splice(1.., [Event { previous: 2, ..delete }, Event { previous: 5, seq: 6, ..late }]);
            let manifest = |(watermark, settled)| Manifest { watermark, settled, ..history.manifests[0] };
            history.manifests = [(2, 2), (5, 3), (6, 6)].map(manifest).to_vec();
            history.acknowledged.push(40);
            let claim = Claim::Wait { writes: 3, acknowledged: 5 };
            history.reads.push(Read { watermark: 5, settled: 0, claim, rows: Vec::new(), last_begun: 50 });
            change(&mut history);
            check(&history).into_iter().map(|violation| violation.0).collect::<Vec<_>>()
        };
        assert_eq!(breaches(|_| {}), []);
        assert_eq!(breaches(|history| _ = history.events.pop()), [Breach::Loss]);
        assert_eq!(breaches(|history| history.manifests[1].settled = 4), [Breach::Loss]);
        assert_eq!(
            breaches(|history| history.reads[0].claim = Claim::Wait { writes: 4, acknowledged: 5 }),
            [Breach::EarlyWait]
        );
    }

    #[test]
    fn an_absent_row_is_not_excused_by_a_delete_that_had_not_begun() {
        let mut history = sound();
        history.reads[1].last_begun = 40;
        assert_eq!(check(&history)[0].0, Breach::Regression);
    }
}
