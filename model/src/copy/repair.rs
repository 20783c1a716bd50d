//! A full pass with repair, as `pass.rs`, `confirm.rs` and `checkpoint.rs` in `reconciler/src` run it.

use tidemark_rules::Seq;
use tidemark_rules::comparison::{Copied, Judgement, Window};

use super::log::{Content, Log};
use super::store::{Hole, Store};
use super::{Copying, Variant};

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Stage {
    Walk,
    Source { served_before: Seq },
    Judge { served_before: Seq, source: Content },
    Queue,
    Outrank,
    Close,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub struct Pass {
    holes: Vec<Hole>,
    key: u8,
    stage: Stage,
    /// The next step waits until this is served.
    pub awaits: Seq,
}

impl Pass {
    pub fn new(store: &Store) -> Self {
        Self { holes: store.open_holes().collect(), key: 0, stage: Stage::Walk, awaits: 0 }
    }

    /// Says whether it has finished.
    pub fn advance(&mut self, model: &Copying, log: &mut Log, store: &mut Store) -> bool {
        let key = self.key;
        match self.stage {
            Stage::Walk if log.row(key) == store.rows.read(key, Seq::MAX) => self.next_key(model),
            Stage::Walk => self.stage = Stage::Source { served_before: store.served },
            Stage::Source { served_before } => {
                (self.stage, self.awaits) = (Stage::Judge { served_before, source: log.row(key) }, log.head())
            }
            Stage::Judge { served_before, source } => {
                let copied = store.rows.newest(key, Seq::MAX).map(|event| Copied {
                    seq: event.seq.into(),
                    content: event.content.map(u128::from),
                    intact: true,
                });
                match (Window { served_before, head_after: log.head() }).judge(source.map(u128::from), copied)
                {
                    Judgement::Equal => self.next_key(model),
                    Judgement::InFlight => (self.stage, self.awaits) = (Stage::Walk, log.head()),
                    Judgement::Differs(_) => self.stage = Stage::Queue,
                }
            }
            Stage::Queue => {
                log.queue(key);
                (self.stage, self.awaits) = (Stage::Walk, log.head());
            }
            Stage::Outrank => {
                if model.variant != Some(Variant::HoleClosedOverHeldEvents) {
                    self.queue_held_keys(model, log);
                }
                if model.variant != Some(Variant::HoleClosedAtOnce) {
                    self.awaits = log.head();
                }
                self.stage = Stage::Close;
            }
            Stage::Close => {
                for hole in &self.holes {
                    store.write_hole(Hole { mended_at: store.served.max(1), ..*hole });
                }
                return true;
            }
        }
        false
    }

    fn next_key(&mut self, model: &Copying) {
        self.key += 1;
        self.stage = if self.key < model.keys { Stage::Walk } else { Stage::Outrank };
    }

    fn queue_held_keys(&self, model: &Copying, log: &mut Log) {
        for key in 0..model.keys {
            let is_held = |hole: &Hole| {
                let mut held = log.partitions[hole.partition].held_from(0).iter();
                held.any(|event| event.key == key && hole.span.holds(event.seq.into()))
            };
            if self.holes.iter().any(is_held) {
                log.queue(key);
            }
        }
    }
}
