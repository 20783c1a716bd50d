//! Exactly the keys that a partition takes. A [`crate::partitions::Slice`] may have others too.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::binding::{Binding, Problem};
use crate::partitions::{self, Slice, Test};
use crate::source::Member;
use crate::types::Kind;

/// As [`partitions::Limit`], but by field, which a new generation keeps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub field: String,
    pub test: Test,
    pub values: Vec<String>,
}

/// The keys that meet all of `within`, and no whole list of `but`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    pub within: Vec<Limit>,
    /// The siblings of a default partition.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub but: Vec<Vec<Limit>>,
}

impl fmt::Display for Bounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = |Limit { field, test, values }: &Limit| {
            format!("{field} {} {}", test.operator(), values.join(", "))
        };
        let others = (!self.but.is_empty()).then(|| format!("outside {} other partitions", self.but.len()));
        let parts: Vec<_> = self.within.iter().map(limit).chain(others).collect();
        f.write_str(&if parts.is_empty() { "all keys".to_owned() } else { parts.join(" and ") })
    }
}

impl Bounds {
    pub(super) fn limits(&self) -> impl Iterator<Item = &Limit> {
        self.within.iter().chain(self.but.iter().flatten())
    }

    /// The keys of both, if they are lists or ranges that touch, under one parent.
    pub(super) fn join(&self, other: &Self) -> Option<Self> {
        let follows = |low: &Self, high: &Self| {
            let (end, before) = low.within.split_last().filter(|(end, _)| end.test == Test::Below)?;
            let place = high.within.iter().rposition(|limit| limit.test == Test::AtLeast)?;
            let (start, parent, rest) =
                (&high.within[place], &high.within[..place], &high.within[place + 1..]);
            let is_own = |limits: &[Limit], test| {
                limits.len() <= 1
                    && limits.iter().all(|limit| (&limit.field, limit.test) == (&end.field, test))
            };
            let touches = (&start.field, &start.values) == (&end.field, &end.values);
            (touches && is_own(before.strip_prefix(parent)?, Test::AtLeast) && is_own(rest, Test::Below))
                .then(|| [before, rest].concat())
        };
        let lists = || {
            let ((ours, parent), (theirs, same)) = (self.within.split_last()?, other.within.split_last()?);
            let mut values = ours.values.clone();
            values.extend(theirs.values.iter().filter(|value| !ours.values.contains(value)).cloned());
            (parent == same && ours.field == theirs.field && [ours.test, theirs.test] == [Test::Among; 2])
                .then(|| [parent, &[Limit { values, ..ours.clone() }]].concat())
        };
        let same = (self.within == other.within).then(|| self.within.clone());
        let within = same.or_else(|| follows(self, other)).or_else(|| follows(other, self)).or_else(lists)?;
        (self.but == other.but).then(|| Self { within, but: self.but.clone() })
    }
}

impl Binding {
    pub(super) fn bounds(&self, partition: u32) -> Result<Bounds, Problem> {
        let (table, mut bounds) = (&self.source.table, Bounds::default());
        let mut lineage: Vec<_> = table.lineage(partition).take_while(|(oid, _)| *oid != table.oid).collect();
        lineage.reverse();
        for (oid, member) in lineage {
            if member.bound.as_ref().is_some_and(|bound| bound.text == "DEFAULT") {
                for (_, sibling) in
                    table.members.iter().filter(|(other, it)| it.parent == member.parent && **other != oid)
                {
                    bounds.but.push(self.exact_limits(sibling)?);
                }
            } else {
                bounds.within.extend(self.exact_limits(member)?);
            }
        }
        Ok(bounds)
    }

    /// Those of each partition that holds rows itself.
    pub(super) fn leaf_bounds(&self) -> Result<Vec<Bounds>, Problem> {
        let table = &self.source.table;
        let leaves =
            table.members.iter().filter(|(oid, member)| **oid != table.oid && member.kind != Some('p'));
        leaves.map(|(oid, _)| self.bounds(*oid)).collect()
    }

    fn exact_limits(&self, member: &Member) -> Result<Vec<Limit>, Problem> {
        let exact = || {
            let bound = member.bound.as_ref().filter(|bound| bound.is_whole_key)?;
            let mut asked = partitions::tests(bound)?;
            asked.retain(|(test, values)| *test == Test::Among || !values.is_empty());
            let limits = self.limits(bound).filter(|limits| limits.len() == asked.len())?;
            let by_field = |partitions::Limit { place, test, values }| {
                let column = self.schema.key.get(place).filter(|column| column.kind() != Kind::Time)?;
                Some(Limit { field: column.field.clone(), test, values })
            };
            limits.into_iter().map(by_field).collect::<Option<Vec<_>>>()
        };
        exact().ok_or_else(|| {
            let is_hash = member.bound.as_ref().is_some_and(|bound| bound.text.starts_with("FOR VALUES WITH"));
            Problem::new(
                format!(
                    "`archive` cannot tell which rows are those of {}, which is {}",
                    member.name,
                    if is_hash { "a hash partition" } else { "not a range of one number, date, timestamp or uuid, nor a list of those, of text or of labels" }
                ),
                "set `archive = false` for this stream, or partition the table in another way",
            )
        })
    }

    /// A condition on the table for the rows within them. `None` for those of a default partition.
    pub fn condition_within(&self, bounds: &Bounds) -> Option<String> {
        let by_place = |Limit { field, test, values }: &Limit| {
            Some(partitions::Limit {
                place: self.schema.field(field)?.0,
                test: *test,
                values: values.clone(),
            })
        };
        let limits = bounds.within.iter().map(by_place).collect::<Option<Vec<_>>>()?;
        (bounds.but.is_empty() && !limits.is_empty()).then(|| self.slice_condition(&Slice(limits)))
    }
}
