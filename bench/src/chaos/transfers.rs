//! Two tables between which the writers move money, so that every snapshot of them sums to zero.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;

use super::checker::{Breach, Violation};
use super::history::{Event, Manifest, Seq};

pub const STREAMS: [&str; 2] = ["debits", "credits"];
pub const TABLES: &str = "CREATE TABLE debits AS SELECT generate_series(1, 100)::bigint id, 0::bigint AS value; \
     ALTER TABLE debits ADD PRIMARY KEY (id); CREATE TABLE credits (LIKE debits INCLUDING ALL); INSERT INTO credits TABLE debits";

/// The two halves of a transfer. Always in this order, so that writers do not deadlock.
pub fn halves(random: &mut Rng) -> [String; 2] {
    let amount = random.i64(1..1_000_000);
    [("debits", -amount), ("credits", amount)].map(|(table, amount)| {
        format!("UPDATE {table} SET value = value + {amount} WHERE id = {}", random.u8(1..=100))
    })
}

/// The sum in ClickHouse, at the newest consistent watermark.
pub fn sum_query(database: &str) -> String {
    format!(
        "WITH (SELECT max(consistent) FROM {database}._tidemark_served) AS snapshot SELECT snapshot, sum(value) FROM \
         (SELECT value FROM {database}.debits_at(watermark = snapshot) UNION ALL SELECT value FROM {database}.credits_at(watermark = snapshot))"
    )
}

/// Each watermark that a manifest calls consistent, with the sum of what Kafka holds up to it.
pub fn sums(manifests: &[Manifest], streams: &[Vec<Event>]) -> Vec<(Seq, i64)> {
    let mut events: Vec<_> = streams
        .iter()
        .enumerate()
        .flat_map(|(stream, events)| events.iter().map(move |event| (stream, event)))
        .collect();
    events.sort_by_key(|(_, event)| event.seq);
    let (mut events, mut balances) = (events.into_iter().peekable(), HashMap::new());
    let sum = |watermark: Seq| {
        while let Some((stream, event)) = events.next_if(|(_, event)| event.seq <= watermark) {
            balances.insert((stream, event.key), event.value.unwrap_or(0));
        }
        (watermark, balances.values().sum())
    };
    manifests
        .iter()
        .filter_map(|manifest| manifest.consistent)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .map(sum)
        .collect()
}

pub fn check(sums: &[(Seq, i64)], place: &str) -> impl Iterator<Item = Violation> {
    let uneven = sums.iter().filter(|(_, sum)| *sum != 0);
    uneven.map(move |(watermark, sum)| {
        (Breach::HalfTransfer, format!("at {watermark} the balances in {place} sum to {sum}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_transfer_is_a_breach_only_at_a_consistent_watermark() {
        let event = |seq, value| Event {
            partition: 0,
            seq,
            previous: 0,
            key: 1,
            is_tombstone: false,
            value: Some(value),
        };
        let streams = [vec![event(1, -5)], vec![event(2, 5)]];
        let breaches = |consistent| {
            let manifest = Manifest { epoch: 1, watermark: 2, settled: 2, consistent, sent_at: 0 };
            check(&sums(&[manifest], &streams), "Kafka").count()
        };
        assert_eq!([None, Some(1), Some(2)].map(breaches), [0, 1, 0]);
    }
}
