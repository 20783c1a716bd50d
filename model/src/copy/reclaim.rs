//! `tidemark reclaim`, as `reconciler/src/reclaim` runs it.

use tidemark_rules::Seq;
use tidemark_rules::reclaim::removable_through;

use super::Variant;
use super::log::{Event, Log};
use super::store::{Store, Table};

/// Each stage from `Covered` on deletes until it finds nothing to delete.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Stage {
    Oldest,
    Floor,
    Covered,
    Spent,
    Buried,
    Tombstones,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub struct Reclaim {
    stage: Stage,
    served: Seq,
    removable: Seq,
}

/// Starts a mutation, and says whether there was nothing for it to delete.
fn is_clear(table: &mut Table, condition: impl Fn(&Table, &Event) -> bool) -> bool {
    table.doomed = table.versions.iter().filter(|event| condition(table, event)).copied().collect();
    table.doomed.is_empty()
}

impl Reclaim {
    pub fn new(store: &Store) -> Self {
        Self { stage: Stage::Oldest, served: store.served, removable: 0 }
    }

    /// The floors that its next step could set, since retention may allow any.
    pub fn floors(&self, store: &Store) -> std::ops::RangeInclusive<Seq> {
        store.floor..=if self.stage == Stage::Floor { self.served.max(store.floor) } else { store.floor }
    }

    /// Says whether it has finished.
    pub fn advance(&mut self, floor: Seq, log: &Log, store: &mut Store, variant: Option<Variant>) -> bool {
        let settled = floor.min(self.served);
        let is_up_to = |event: &Event, seq: Seq| Seq::from(event.seq) <= seq;
        let is_covered = |table: &Table, event: &Event, through: Seq| {
            is_up_to(event, through) && table.newest(event.key, through) != Some(*event)
        };
        let is_spent = |event: &Event, through: Seq| event.content.is_none() && is_up_to(event, through);
        let (is_done, next) = match self.stage {
            Stage::Oldest => {
                let oldest = log.partitions.iter().filter_map(|partition| partition.held_from(0).first());
                let oldest = oldest.filter(|_| variant != Some(Variant::ReclaimIgnoresKafka));
                self.removable = removable_through(self.served, oldest.map(|event| event.seq.into()));
                (true, if store.history.versions.is_empty() { Stage::Buried } else { Stage::Floor })
            }
            Stage::Floor => {
                store.floor = floor;
                (true, Stage::Covered)
            }
            Stage::Covered => {
                (is_clear(&mut store.history, |table, event| is_covered(table, event, settled)), Stage::Spent)
            }
            Stage::Spent => {
                let through = settled.min(self.removable);
                (is_clear(&mut store.history, |_, event| is_spent(event, through)), Stage::Buried)
            }
            Stage::Buried => {
                let at_once = variant == Some(Variant::ReclaimInOneStep);
                let is_doomed = |table: &Table, event: &Event| {
                    is_covered(table, event, self.served) || at_once && is_spent(event, self.removable)
                };
                (is_clear(&mut store.rows, is_doomed), Stage::Tombstones)
            }
            Stage::Tombstones => {
                return is_clear(&mut store.rows, |_, event| is_spent(event, self.removable));
            }
        };
        if is_done {
            self.stage = next;
        }
        false
    }
}
