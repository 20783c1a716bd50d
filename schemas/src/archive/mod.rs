//! `archive`: the rows of a partition that is dropped or detached stay in the copy.
//!
//! A detach erases a partition's bounds, so they are taken from the description that was stored before it. They are part of
//! the stream's schema, and so are in Kafka and in the table's comment too, where they outlive PostgreSQL's state.

mod bounds;
mod generations;
mod places;

use serde::{Deserialize, Serialize};
use tidemark_rules::Seq;

pub use self::bounds::{Bounds, Limit};
pub use self::places::Places;
use crate::binding::{Binding, Problem};
use crate::stream::StreamSchema;

/// Until it is stored, a range keeps all of its rows.
const UNSEALED: Seq = Seq::MAX;
/// Ranges that touch are joined. The others have to fit a Kafka record.
const MAX_RANGES: usize = 1000;

/// Within these bounds, a row whose newest version is not above `through` is archived. A default partition, or one that is
/// attached again, may have later ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Archived {
    #[serde(flatten)]
    pub bounds: Bounds,
    pub through: Seq,
}

impl StreamSchema {
    pub fn has_archive(&self) -> bool {
        !self.serving.archive.is_empty()
    }

    /// Whether it has a range that has yet to be given its seq.
    pub fn has_unsealed_archive(&self) -> bool {
        self.serving.archive.iter().any(|range| range.through == UNSEALED)
    }

    /// Takes in the ranges of a schema that PostgreSQL has forgotten, as after a restore.
    pub fn remember_archive(&mut self, known: &Self) {
        let ours = &mut self.serving.archive;
        let forgotten: Vec<_> =
            known.serving.archive.iter().filter(|range| !ours.contains(range)).cloned().collect();
        ours.extend(forgotten);
    }

    /// Gives the new ranges their seq, which no change to their partitions lies above. Returns the ranges that may now
    /// cover live rows, which have to be published again.
    ///
    /// A new range is not joined to an earlier one until the next comes. That would raise the earlier one's seq above
    /// deletes of live rows that are still in the outbox.
    pub fn seal_archive(&mut self, through: Seq) -> Vec<Bounds> {
        if !self.has_unsealed_archive() {
            return Vec::new();
        }
        let (new, earlier): (Vec<_>, Vec<_>) =
            self.serving.archive.iter().cloned().partition(|range| range.through == UNSEALED);
        let sealed = new.into_iter().map(|range| Archived { through, ..range });
        self.serving.archive = [joined(earlier.clone()), joined(sealed.collect())].concat();
        let changed = self.serving.archive.iter().filter(|range| !earlier.contains(range));
        changed.map(|range| range.bounds.clone()).collect()
    }

    /// For a new generation, into which archived rows are carried with seqs up to its `since`.
    pub fn start_archive(&mut self) {
        self.seal_archive(self.since);
        self.serving.archive.iter_mut().for_each(|range| range.through = range.through.min(self.since));
    }
}

fn joined(mut ranges: Vec<Archived>) -> Vec<Archived> {
    let mut apart = Vec::<Archived>::new();
    while let Some(range) = ranges.pop() {
        let neighbour =
            apart.iter().enumerate().find_map(|(place, it)| Some((place, it.bounds.join(&range.bounds)?)));
        match neighbour {
            Some((place, bounds)) => {
                ranges.push(Archived { bounds, through: apart.remove(place).through.max(range.through) })
            }
            None => apart.insert(0, range),
        }
    }
    apart
}

impl Binding {
    fn add_to_archive(&mut self, gone: impl IntoIterator<Item = Bounds>) -> Result<(), Problem> {
        let archive = &mut self.schema.serving.archive;
        let count = archive.len();
        archive.extend(gone.into_iter().map(|bounds| Archived { bounds, through: UNSEALED }));
        if count >= MAX_RANGES && archive.len() > count {
            return Err(Problem::new(
                format!("its archive has {MAX_RANGES} ranges that do not touch, and can take no more"),
                generations::KEEP_THE_TABLE,
            ));
        }
        Ok(())
    }

    /// Archives the partitions that `before` had, and this one has not.
    fn archive_gone(&mut self, before: &Self) -> Result<(), Problem> {
        self.check_archive()?;
        if !self.spec.archives() && !before.spec.archives() {
            return Ok(());
        }
        let (then, now) = (&before.source.table, &self.source.table);
        let mut gone = Vec::new();
        if now.is_same(then) {
            // The highest that went stands for those below it.
            let has = |oid: &u32| now.members.contains_key(oid);
            for (oid, _) in
                then.members.iter().filter(|(oid, it)| !has(oid) && it.parent.as_ref().is_some_and(has))
            {
                gone.push(before.bounds(*oid)?);
            }
        } else {
            let present = self.leaf_bounds().unwrap_or_default();
            gone = before.leaf_bounds().unwrap_or_default();
            gone.retain(|bounds| !present.contains(bounds));
        }
        self.add_to_archive(gone)
    }

    /// For a change within a generation, or one whose rebuild keeps the key and the fields.
    pub(crate) fn follow_archive(
        &mut self,
        before: &Self,
        known: Option<&StreamSchema>,
    ) -> Result<(), Problem> {
        if let Some(known) = known.filter(|known| known.rank() >= before.schema.rank()) {
            self.schema.remember_archive(known);
        }
        self.archive_gone(before)?;
        if self.spec.archives() || self.schema.has_archive() {
            self.schema.allow_nulls_beyond(&before.schema);
        }
        Ok(())
    }

    /// Refuses a table whose archived rows could not be told from deleted ones.
    fn check_archive(&self) -> Result<(), Problem> {
        let cause = match () {
            () if !self.spec.archives() => return Ok(()),
            () if self.source.table.kind != 'p' => {
                format!("`archive` is set, and {} is not partitioned", self.source.table)
            }
            () if self.source.view.is_some() => {
                "`archive` cannot tell which rows of a `view` are a partition's".to_owned()
            }
            () if self.captured.is_empty() => "`archive` needs Tidemark's own outbox".to_owned(),
            () => return self.leaf_bounds().map(drop),
        };
        Err(Problem::new(cause, "set `archive = false` for this stream"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::partitions::Test;

    fn range(from: u8, to: u8, through: Seq) -> Archived {
        let limit =
            |test, value: u8| Limit { field: "day".to_owned(), test, values: vec![value.to_string()] };
        let within = vec![limit(Test::AtLeast, from), limit(Test::Below, to)];
        Archived { bounds: Bounds { within, but: Vec::new() }, through }
    }

    #[test]
    fn ranges_are_joined_only_where_they_touch() {
        let ranges = vec![range(3, 4, 30), range(1, 2, 10), range(6, 7, 60), range(2, 3, 20)];
        assert_eq!(joined(ranges), [range(1, 4, 30), range(6, 7, 60)]);
    }
}
