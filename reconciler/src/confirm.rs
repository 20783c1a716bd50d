//! Decides which suspects really differ, and repairs them.

use std::collections::HashSet;

use tidemark_connect::Result;
use tidemark_connect::clickhouse::{ParkedRecord, ParkedState};
use tidemark_rules::Seq;
use tidemark_rules::comparison::{Difference, Judgement, Window};
use tidemark_rules::provenance::Provenance;

use crate::subject::{Key, Subject, can_be_sent};

/// How often a key that is being written is looked at before it is reported as unchecked.
const ROUNDS: usize = 4;
/// How many keys are queued at once, so that a live change never finds many ahead of it.
const REPAIR_CHUNK: usize = 5_000;
/// Parked records beyond this are left to `parked retry`.
const MAX_RETRIED_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub struct Finding {
    pub key: Key,
    pub kind: Difference,
    /// The copy's row has a seq above this one, which no repair could outrank.
    forged_above: Option<Seq>,
    /// Any event that was still to come has a higher seq.
    served: Seq,
}

#[derive(Default)]
pub struct Confirmed {
    pub findings: Vec<Finding>,
    pub in_flight: Vec<Key>,
}

impl Subject<'_> {
    /// One look at `keys`. [`Window`] says why the observations come in this order.
    async fn judge(&self, keys: Vec<Key>, after: Seq) -> Result<(Confirmed, Seq)> {
        let served_before = self.served(after).await?;
        let (source, _) = self.source_rows(&keys).await?;
        self.served(self.head().await?).await?;
        let mut copy = self.clickhouse.newest(&self.table, &keys).await?;
        // Only where PostgreSQL has no row, or one that expires between the two reads would seem to be missing.
        let absent: Vec<u8> =
            keys.iter().filter(|key| !source.contains_key(*key)).flatten().copied().collect();
        let queries = &self.table.queries;
        if let Some(sql) = queries.expired_keys(&queries.key_in(&absent)).filter(|_| !absent.is_empty()) {
            let expire = |key: &[u8]| copy.get_mut(key).into_iter().for_each(|row| row.content = None);
            self.clickhouse.stored_keys(&self.table, &sql, expire).await?;
        }
        let window = Window { served_before, head_after: self.head().await? };
        self.check_unchanged().await?;

        let mut confirmed = Confirmed::default();
        for key in keys {
            let copied = copy.get(&key).copied();
            if !source.contains_key(&key) && copied.is_some_and(|row| self.is_archived(&key, row.seq)) {
                continue;
            }
            match window.judge(source.get(&key).copied(), copied) {
                Judgement::Equal => {}
                Judgement::InFlight => confirmed.in_flight.push(key),
                Judgement::Differs(kind) => {
                    let forged_above = copied.filter(|row| window.is_forged(row)).map(|_| window.head_after);
                    confirmed.findings.push(Finding { key, kind, forged_above, served: served_before });
                }
            }
        }
        Ok((confirmed, window.head_after))
    }

    /// Leaves out rows that are missing because they are parked: queuing those would only park them again.
    pub async fn confirm(&self, suspects: Vec<Key>) -> Result<Confirmed> {
        let mut confirmed = Confirmed { findings: Vec::new(), in_flight: suspects };
        let mut after = 0;
        for _ in 0..ROUNDS {
            if confirmed.in_flight.is_empty() {
                break;
            }
            let (round, head) = self.judge(confirmed.in_flight, after).await?;
            confirmed.findings.extend(round.findings);
            (confirmed.in_flight, after) = (round.in_flight, head);
        }
        self.leave_out_parked(&mut confirmed.findings).await?;
        Ok(confirmed)
    }

    async fn leave_out_parked(&self, findings: &mut Vec<Finding>) -> Result<()> {
        if findings.iter().any(|finding| finding.kind == Difference::Missing) {
            self.each_parked_page(ParkedState::Dropped, |page| {
                let parked: HashSet<Key> =
                    page.iter().filter_map(|record| record.stored_key(&self.table)).collect();
                findings
                    .retain(|finding| finding.kind != Difference::Missing || !parked.contains(&finding.key));
            })
            .await?;
        }
        Ok(())
    }

    pub async fn each_parked_page(
        &self,
        state: ParkedState,
        mut each: impl FnMut(&[ParkedRecord]),
    ) -> Result<()> {
        let mut page = Vec::new();
        loop {
            page = self.clickhouse.parked(std::slice::from_ref(&self.table), state, page.last()).await?;
            if page.is_empty() {
                return Ok(());
            }
            each(&page);
        }
    }

    /// A parked row that a TRUNCATE took, or a rewrite corrected, is no difference, and has had no event to close its
    /// record. The keys are gathered first, since a row that is still unfit is parked again behind them.
    pub async fn retry_parked(&self) -> Result<()> {
        let (mut keys, mut bytes, width) = (Vec::new(), 0, self.table.schema().key.len());
        self.each_parked_page(ParkedState::Waiting, |page| {
            if bytes < MAX_RETRIED_BYTES {
                bytes +=
                    page.iter().map(|record| record.key.len() + size_of::<ParkedRecord>()).sum::<usize>();
                keys.extend(page.iter().filter_map(ParkedRecord::key_parts).filter(|key| key.len() == width));
            }
        })
        .await?;
        for keys in keys.chunks(REPAIR_CHUNK) {
            self.served(self.queue(Provenance::Repair, keys).await?).await?;
        }
        Ok(())
    }

    /// Queues the keys, waits until that is served, and returns how many no longer differ.
    pub async fn repair(&self, findings: &[Finding]) -> Result<u64> {
        let mut mended = 0;
        for findings in findings.chunks(REPAIR_CHUNK) {
            // Findings can be hours old, and their partition may have been archived since.
            if self.binding().spec.archives() {
                self.check_unchanged().await?;
            }
            self.remove_forged(findings).await?;
            let keys: Vec<Key> = findings.iter().map(|finding| finding.key.clone()).collect();
            let mut seq = 0;
            for provenance in [Provenance::Repair, Provenance::Removal] {
                let chosen = findings
                    .iter()
                    .filter(|it| it.kind.repair_deletes() == (provenance == Provenance::Removal));
                let keys: Vec<Key> = chosen.map(|finding| finding.key.clone()).collect();
                let mut texts = self.texts(&keys)?;
                texts.retain(|key| can_be_sent(key));
                seq = seq.max(self.queue(provenance, &texts).await?);
            }
            // A key that is in flight by now has been republished by a later change.
            let mut left = self.judge(keys.clone(), seq).await?.0.findings;
            if self.remove_strays(&left).await? {
                left = self.judge(keys, seq).await?.0.findings;
            }
            self.leave_out_parked(&mut left).await?;
            mended += (findings.len() - left.len()) as u64;
        }
        Ok(mended)
    }

    /// A genuine event that this catches is made good by the repair.
    async fn remove_forged(&self, findings: &[Finding]) -> Result<()> {
        let forged: Vec<_> = findings.iter().filter(|finding| finding.forged_above.is_some()).collect();
        let Some(above) = forged.iter().filter_map(|finding| finding.forged_above).min() else {
            return Ok(());
        };
        self.remove(&forged, &format!("_seq > {above}")).await
    }

    /// For extra rows that a repair has left. PostgreSQL cannot spell their keys, so no event will have one.
    async fn remove_strays(&self, left: &[Finding]) -> Result<bool> {
        let strays: Vec<_> = left.iter().filter(|finding| finding.kind == Difference::Extra).collect();
        let Some(served) = strays.iter().map(|finding| finding.served).min() else { return Ok(false) };
        self.remove(&strays, &format!("_seq <= {served}")).await.map(|()| true)
    }

    /// The one write to a stream's rows that does not come through Kafka.
    async fn remove(&self, findings: &[&Finding], versions: &str) -> Result<()> {
        let (queries, keys) = (
            &self.table.queries,
            findings.iter().flat_map(|finding| finding.key.clone()).collect::<Vec<u8>>(),
        );
        let history =
            self.table.history.as_ref().map(|_| self.clickhouse.history(self.table.schema()).table());
        for table in history.as_deref().into_iter().chain([queries.table()]) {
            let sql = format!("ALTER TABLE {table} DELETE WHERE {versions} AND {}", queries.key_in(&keys));
            self.clickhouse.mutate(&sql).await?;
        }
        Ok(())
    }
}
