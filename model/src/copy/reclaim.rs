//! `tidemark reclaim`, as `reclaim.rs` and `prune.rs` in `reconciler/src` run it.

use tidemark_rules::Seq;
use tidemark_rules::reclaim::removable_through;

use super::Variant;
use super::log::{Event, Log};
use super::store::{Store, Table};

/// Each stage from `Covered` on, but for `Freeze`, deletes until it finds nothing to delete.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Stage {
    Oldest,
    Floor,
    Covered,
    Spent,
    Freeze,
    Buried,
    Tombstones,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub struct Reclaim {
    stage: Stage,
    served: Seq,
    removable: Seq,
    tombstones: Vec<Event>,
}

/// Starts a mutation, and says whether there was nothing for it to delete.
fn is_clear(table: &mut Table, condition: impl Fn(&Table, &Event) -> bool) -> bool {
    table.doomed = table.versions.iter().filter(|event| condition(table, event)).copied().collect();
    table.doomed.is_empty()
}

impl Reclaim {
    pub fn new(store: &Store) -> Self {
        Self { stage: Stage::Oldest, served: store.served, removable: 0, tombstones: Vec::new() }
    }

    /// The floors that its next step could set, since retention may allow any.
    pub fn floors(&self, store: &Store) -> std::ops::RangeInclusive<Seq> {
        store.floor..=if self.stage == Stage::Floor { self.served.max(store.floor) } else { store.floor }
    }

    /// Says whether it has finished.
    pub fn advance(&mut self, floor: Seq, log: &Log, store: &mut Store, variant: Option<Variant>) -> bool {
        let settled = floor.min(self.served);
        let is_up_to = |event: &Event, seq: Seq| Seq::from(event.seq) <= seq;
        let is_buried = |event: &Event| {
            is_up_to(event, self.served)
                && self.tombstones.iter().any(|tombstone| tombstone.key == event.key && tombstone != event)
        };
        let is_removable = |event: &Event| self.tombstones.contains(event) && is_up_to(event, self.removable);
        let (is_done, next) = match self.stage {
            Stage::Oldest => {
                let oldest = log.partitions.iter().filter_map(|partition| partition.held_from(0).first());
                let oldest = oldest.filter(|_| variant != Some(Variant::ReclaimIgnoresKafka));
                self.removable = removable_through(self.served, oldest.map(|event| event.seq.into()));
                (true, if store.history.versions.is_empty() { Stage::Freeze } else { Stage::Floor })
            }
            Stage::Floor => {
                store.floor = floor;
                (true, Stage::Covered)
            }
            Stage::Covered => {
                let is_covered = |table: &Table, event: &Event| {
                    is_up_to(event, settled) && table.newest(event.key, settled) != Some(*event)
                };
                (is_clear(&mut store.history, is_covered), Stage::Spent)
            }
            Stage::Spent => {
                let through = settled.min(self.removable);
                let is_spent = |_: &Table, event: &Event| event.content.is_none() && is_up_to(event, through);
                (is_clear(&mut store.history, is_spent), Stage::Freeze)
            }
            Stage::Freeze => {
                let is_newest = |event: &Event| store.rows.newest(event.key, Seq::MAX) == Some(*event);
                let tombstones = store.rows.versions.iter().filter(|event| event.content.is_none());
                self.tombstones = tombstones
                    .filter(|event| is_newest(event) && is_up_to(event, self.served))
                    .copied()
                    .collect();
                (true, Stage::Buried)
            }
            Stage::Buried => {
                let at_once = variant == Some(Variant::ReclaimInOneStep);
                let is_doomed = |_: &Table, event: &Event| is_buried(event) || at_once && is_removable(event);
                (is_clear(&mut store.rows, is_doomed), Stage::Tombstones)
            }
            Stage::Tombstones => return is_clear(&mut store.rows, |_, event| is_removable(event)),
        };
        if is_done {
            self.stage = next;
        }
        false
    }
}
