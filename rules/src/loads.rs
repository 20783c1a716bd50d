//! A load's life, and which load may take another's place.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Pending,
    Running,
    /// It is tried again from where it stopped.
    Failed,
    Cancelled,
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A chunk has gone out, and more follow.
    Advanced,
    Failed,
    /// The last chunk has gone out.
    Finished,
    /// Another load takes its place, or its partition is gone.
    Cancelled,
}

impl Phase {
    /// `None` once the load has ended.
    pub fn after(self, event: Event) -> Option<Self> {
        (!self.has_ended()).then_some(match event {
            Event::Advanced => Self::Running,
            Event::Failed => Self::Failed,
            Event::Finished => Self::Done,
            Event::Cancelled => Self::Cancelled,
        })
    }

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Cancelled | Self::Done)
    }
}

/// Which of a stream's rows a load is for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    /// By oid, which a rename does not change.
    pub partition: Option<u32>,
    /// A user's SQL condition.
    pub predicate: Option<String>,
}

impl Scope {
    pub fn covers(&self, other: &Self) -> bool {
        (self.partition.is_none() || self.partition == other.partition)
            && (self.predicate.is_none() || self.predicate == other.predicate)
    }
}

/// Whether a new load cancels an earlier one of its stream. One that is running keeps its progress, and so does a
/// first load, which is not paced. A user's condition that failed may never succeed, and the copy needs none of
/// its rows, so the user's next backfill withdraws it.
pub fn replaces(new: &Scope, is_backfill: bool, old: &Scope, phase: Phase, is_first: bool) -> bool {
    match phase {
        Phase::Pending => new.covers(old) && !is_first,
        Phase::Failed => new.covers(old) || (is_backfill && old.predicate.is_some()),
        Phase::Running | Phase::Cancelled | Phase::Done => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scopes() -> Vec<Scope> {
        let of = |partition| {
            [None, Some("a"), Some("b")].map(|text| Scope { partition, predicate: text.map(Into::into) })
        };
        [None, Some(1), Some(2)].into_iter().flat_map(of).collect()
    }

    /// The rows of a table that has one for each partition and condition.
    fn rows(scope: &Scope) -> Vec<(u32, &'static str)> {
        let all = [1, 2].into_iter().flat_map(|partition| ["a", "b"].map(|meets| (partition, meets)));
        all.filter(|(partition, meets)| {
            scope.partition.is_none_or(|only| only == *partition)
                && scope.predicate.as_ref().is_none_or(|only| only == meets)
        })
        .collect()
    }

    #[test]
    fn no_row_that_the_copy_needs_is_lost_with_a_replaced_load() {
        for (new, old) in scopes().iter().flat_map(|new| scopes().into_iter().map(move |old| (new, old))) {
            let has_its_rows = rows(&old).iter().all(|row| rows(new).contains(row));
            assert_eq!(new.covers(&old), has_its_rows);
            for phase in [Phase::Pending, Phase::Running, Phase::Failed] {
                let was_only_asked_for = phase == Phase::Failed && old.predicate.is_some();
                assert!(!replaces(new, true, &old, phase, false) || has_its_rows || was_only_asked_for);
                assert!(!replaces(new, false, &old, phase, false) || has_its_rows);
            }
        }
    }

    #[test]
    fn a_failed_load_can_go_on_and_one_that_ended_cannot() {
        assert_eq!(Phase::Failed.after(Event::Advanced), Some(Phase::Running));
        assert_eq!([Phase::Done, Phase::Cancelled].map(|phase| phase.after(Event::Advanced)), [None; 2]);
    }
}
