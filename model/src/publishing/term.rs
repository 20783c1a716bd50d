//! One producer's term, as `lease.rs`, `recovery.rs` and `publisher.rs` in `producer/src` run it.

use tidemark_rules::Seq;
use tidemark_rules::recovery::{Mark, Resume, may_intend, resume};
use tidemark_rules::versions::keep_last_of_each_key;

use super::Variant;
use super::servers::{Event, Kafka, Manifest, Postgres};

/// One is being sent while the next waits.
const MAX_INTENDED: usize = 2;

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
struct Batch {
    events: Vec<Event>,
    manifest: Manifest,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Stage {
    Leased,
    Fenced,
    HasManifest(Option<Mark>),
    CatchingUp(Mark),
    Leading,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub struct Term {
    /// The lease's epoch, and the last intent that this term saw committed.
    ours: Mark,
    kafka_epoch: u8,
    stage: Stage,
    read_through: Seq,
    hydrated: Option<Batch>,
    intended: Vec<Batch>,
    /// How many records of the first intended batch are sent. The manifest is its last.
    sent: usize,
    published: Seq,
    has_lost_primary: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Fence,
    ReadManifest,
    Resume,
    CatchUp,
    Hydrate {
        through: Seq,
    },
    Intend,
    Send,
    Commit,
    Renew,
    /// An idle poll finds another server than the one that granted the lease.
    StartOver,
}

impl Term {
    pub fn acquire(postgres: &mut Postgres) -> Self {
        postgres.epoch += 1;
        Self {
            ours: Mark { epoch: postgres.epoch, watermark: 0 },
            kafka_epoch: 0,
            stage: Stage::Leased,
            read_through: 0,
            hydrated: None,
            intended: Vec::new(),
            sent: 0,
            published: 0,
            has_lost_primary: false,
        }
    }

    pub fn holds_lease(&self, postgres: &Postgres) -> bool {
        may_intend(self.ours, postgres.epoch, postgres.intent)
    }

    pub fn is_fenced(&self, kafka: &Kafka) -> bool {
        self.stage != Stage::Leased && self.kafka_epoch != kafka.epoch
    }

    pub fn is_committing(&self) -> bool {
        self.intended.first().is_some_and(|batch| self.sent > batch.events.len())
    }

    /// The transaction that was reading has died with the old primary. Behind a pooler, the term need not.
    pub fn lose_primary(&mut self) {
        (self.hydrated, self.has_lost_primary) = (None, true);
        self.intended.iter_mut().for_each(|batch| batch.manifest.is_from_lost_primary = true);
    }

    /// Whether the term is still opening, and so talks to PostgreSQL in a way that a failover interrupts.
    pub fn is_opening(&self) -> bool {
        matches!(self.stage, Stage::CatchingUp(_))
            || self.hydrated.as_ref().is_some_and(|batch| batch.events.is_empty())
    }

    pub fn work(&self, postgres: &Postgres, mut offer: impl FnMut(Work)) {
        match self.stage {
            Stage::Leased => offer(Work::Fence),
            Stage::Fenced => offer(Work::ReadManifest),
            Stage::HasManifest(_) => offer(Work::Resume),
            Stage::CatchingUp(_) => offer(Work::CatchUp),
            Stage::Leading if self.hydrated.is_some() => offer(Work::Intend),
            Stage::Leading if self.intended.len() < MAX_INTENDED => {
                postgres.above(self.read_through).for_each(|row| offer(Work::Hydrate { through: row.seq }))
            }
            Stage::Leading => {}
        }
        let is_idle = self.hydrated.is_none() && postgres.above(self.read_through).next().is_none();
        if self.stage == Stage::Leading && self.has_lost_primary && is_idle {
            offer(Work::StartOver);
        }
        if !self.intended.is_empty() {
            offer(if self.is_committing() { Work::Commit } else { Work::Send });
        }
        if !self.holds_lease(postgres) || self.published > postgres.published {
            offer(Work::Renew);
        }
    }

    /// `None` ends the term.
    pub fn perform(
        &mut self,
        work: Work,
        postgres: &mut Postgres,
        kafka: &mut Kafka,
        variant: Option<Variant>,
    ) -> Option<()> {
        let require = |condition: bool| condition.then_some(());
        let last_manifest = |kafka: &Kafka| Stage::HasManifest(kafka.manifest.map(|manifest| manifest.mark));
        match work {
            Work::Fence if variant == Some(Variant::ManifestBeforeFence) => self.stage = last_manifest(kafka),
            Work::Fence => (self.kafka_epoch, self.stage) = (kafka.fence(), Stage::Fenced),
            Work::ReadManifest => self.stage = last_manifest(kafka),
            Work::Resume => {
                let Stage::HasManifest(last) = self.stage else { unreachable!("it is offered only then") };
                if variant == Some(Variant::ManifestBeforeFence) {
                    self.kafka_epoch = kafka.fence();
                }
                require(postgres.epoch == self.ours.epoch)?;
                match resume(postgres.intent, postgres.published, last) {
                    _ if variant == Some(Variant::PostgresIsTheAuthority) => {
                        self.lead_from(postgres.published)
                    }
                    Resume::Above(watermark) | Resume::KafkaWentBack(watermark) => self.lead_from(watermark),
                    Resume::PostgresWentBack(watermark) => {
                        self.stage = Stage::CatchingUp(Mark { watermark, ..last.unwrap_or_default() })
                    }
                }
            }
            Work::CatchUp => {
                let Stage::CatchingUp(mark) = self.stage else { unreachable!("it is offered only then") };
                require(postgres.epoch == self.ours.epoch)?;
                postgres.catch_up(mark);
                return None;
            }
            Work::Hydrate { through } => {
                let rows = postgres.above(self.read_through).take_while(|row| row.seq <= through);
                let mut events: Vec<_> = rows
                    .map(|row| Event { seq: row.seq, key: row.key, content: postgres.table[row.key] })
                    .collect();
                keep_last_of_each_key(&mut events, |event| &event.key);
                self.hydrated = Some(self.batch(events, through));
            }
            Work::Intend => {
                let batch = self.hydrated.take()?;
                if self.holds_lease(postgres) {
                    postgres.intent = batch.manifest.mark;
                } else {
                    require(variant == Some(Variant::UncheckedFence))?;
                }
                (self.ours, self.read_through) = (batch.manifest.mark, batch.manifest.mark.watermark);
                self.intended.push(batch);
            }
            Work::Send => {
                require(!self.is_fenced(kafka))?;
                match self.intended[0].events.get(self.sent) {
                    Some(event) => kafka.open_events.push(*event),
                    None => kafka.open_manifest = Some(self.intended[0].manifest),
                }
                self.sent += 1;
            }
            Work::Commit => {
                require(!self.is_fenced(kafka))?;
                kafka.commit();
                (self.published, self.sent) = (self.intended.remove(0).manifest.mark.watermark, 0);
            }
            Work::StartOver => return None,
            Work::Renew => {
                require(self.holds_lease(postgres))?;
                postgres.published = postgres.published.max(self.published);
            }
        }
        Some(())
    }

    /// A term opens with an empty batch.
    fn lead_from(&mut self, watermark: Seq) {
        (self.stage, self.hydrated) = (Stage::Leading, Some(self.batch(Vec::new(), watermark)));
    }

    fn batch(&self, events: Vec<Event>, watermark: Seq) -> Batch {
        Batch {
            events,
            manifest: Manifest { mark: Mark { watermark, ..self.ours }, is_from_lost_primary: false },
        }
    }
}
