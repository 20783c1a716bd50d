//! Tells where a key lies among the archived ranges and today's partitions.

use std::cmp::Ordering;

use serde_json::Value as Json;
use tidemark_rules::Seq;
use tidemark_rules::archive::Place;

use super::{Archived, Bounds, Limit};
use crate::binding::Binding;
use crate::partitions::Test;
use crate::stream::StreamSchema;
use crate::types::Kind;
use crate::value::{Value, value_of};

/// A [`Limit`] on a place in the key, with its values read.
#[derive(Clone, Debug)]
struct Read(usize, Test, Vec<Value<'static>>);

#[derive(Clone, Debug)]
struct Region {
    within: Vec<Read>,
    but: Vec<Vec<Read>>,
}

#[derive(Clone, Debug)]
pub struct Places {
    kinds: Vec<Kind>,
    archived: Vec<(Region, Seq)>,
    /// `None` where `archive` is off, and every key counts as taken.
    partitions: Option<Vec<Region>>,
}

fn order(ours: &Value<'_>, theirs: &Value<'_>) -> Option<Ordering> {
    match (ours, theirs) {
        (Value::Int(ours), Value::Int(theirs)) => Some(ours.cmp(theirs)),
        (Value::Bool(ours), Value::Bool(theirs)) => Some(ours.cmp(theirs)),
        (Value::Decimal(ours), Value::Decimal(theirs)) => Some(ours.cmp(theirs)),
        (Value::Uuid(ours), Value::Uuid(theirs)) => Some(ours.cmp(theirs)),
        _ => None,
    }
}

impl Region {
    /// A limit that cannot be read is left out of `within`, and takes its list out of `but`. Either keeps more rows.
    fn new(schema: &StreamSchema, bounds: &Bounds) -> Self {
        let read = |Limit { field, test, values }: &Limit| {
            let place = schema.key.iter().position(|column| column.field == *field)?;
            let values = values.iter().map(|text| value_of(&Json::from(&**text), schema.key[place].kind()));
            Some(Read(place, *test, values.collect::<Option<_>>()?))
        };
        Self {
            within: bounds.within.iter().filter_map(read).collect(),
            but: bounds.but.iter().filter_map(|limits| limits.iter().map(read).collect()).collect(),
        }
    }

    fn holds(&self, key: &[Value<'_>]) -> bool {
        let meets = |Read(place, test, values): &Read| {
            let order = || order(&key[*place], values.first()?);
            match test {
                Test::Among => values.contains(&key[*place]),
                Test::AtLeast => order().is_none_or(Ordering::is_ge),
                Test::Below => order().is_none_or(Ordering::is_lt),
                Test::AtMost => order().is_none_or(Ordering::is_le),
            }
        };
        self.within.iter().all(meets) && !self.but.iter().any(|limits| limits.iter().all(meets))
    }
}

impl Places {
    /// For the keys of `schema`. `ranges` may be another generation's.
    pub fn new(schema: &StreamSchema, ranges: &[Archived]) -> Self {
        Self {
            kinds: schema.key.iter().map(|column| column.kind()).collect(),
            archived: ranges
                .iter()
                .map(|range| (Region::new(schema, &range.bounds), range.through))
                .collect(),
            partitions: None,
        }
    }

    /// `None` if the stream has nothing to do with an archive.
    pub fn of(binding: &Binding) -> Option<Self> {
        let schema = &binding.schema;
        let leaves = binding.spec.archives().then(|| binding.leaf_bounds().ok()).flatten();
        let partitions =
            leaves.map(|leaves| leaves.iter().map(|bounds| Region::new(schema, bounds)).collect());
        (partitions.is_some() || schema.has_archive())
            .then(|| Self { partitions, ..Self::new(schema, &schema.serving.archive) })
    }

    /// `key` is the text of its columns. One that cannot be read was never in the copy.
    pub fn place<S: AsRef<str>>(&self, key: &[S]) -> Place {
        let values = self
            .kinds
            .iter()
            .enumerate()
            .map(|(place, kind)| Value::from_text(key.get(place)?.as_ref(), *kind));
        let Some(key) = values.collect::<Option<Vec<_>>>() else {
            return Place { archived_through: None, is_taken: true };
        };
        let holding = self.archived.iter().filter(|(region, _)| region.holds(&key));
        Place {
            archived_through: holding.map(|(_, through)| *through).max(),
            is_taken: self.partitions.as_ref().is_none_or(|all| all.iter().any(|region| region.holds(&key))),
        }
    }
}
