//! The outline of a view's query, which tells whether one row of a table can alter the view's rows for another.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// A query or a subquery begins.
    Open,
    Close,
    /// The open one groups, aggregates, ranks or limits its rows.
    Mixes,
    Reads(u32),
    ReadsCte(String),
    ReadsClock,
    /// The open one's next column is this column of this relation, or is computed if both are 0.
    Gives(u32, i16),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outline(Vec<Part>);

impl Outline {
    /// Each relation, as often as it occurs.
    pub fn reads(&self) -> impl Iterator<Item = u32> {
        self.0.iter().filter_map(|part| if let Part::Reads(oid) = part { Some(*oid) } else { None })
    }

    pub fn reads_clock(&self) -> bool {
        self.0.contains(&Part::ReadsClock)
    }

    /// The relation and the column that one of its own columns comes from. An aggregate's arguments count as columns,
    /// so it may be wrong for a query that mixes rows.
    pub fn origin(&self, column: i16) -> Option<(u32, i16)> {
        let mut depth = 0;
        let mut outermost = self.0.iter().filter_map(|part| {
            depth += i32::from(*part == Part::Open) - i32::from(*part == Part::Close);
            if let (Part::Gives(relation, column), 1) = (part, depth) {
                Some((*relation, *column))
            } else {
                None
            }
        });
        outermost.nth(usize::try_from(column).ok()?.checked_sub(1)?)
    }

    /// Whether it reads these relations twice, or under a query that mixes rows. A CTE may stand for any of them.
    pub fn mixes(&self, relations: &BTreeSet<u32>) -> bool {
        match self.reads().filter(|oid| relations.contains(oid)).count() {
            0 => return false,
            1 => {}
            _ => return true,
        }
        // For each open query: whether it mixes, and whether it reads one of them.
        let (mut open, mut ctes) = (Vec::<(bool, bool)>::new(), BTreeSet::new());
        for part in &self.0 {
            match part {
                Part::Open => open.push((false, false)),
                Part::Close if open.pop() == Some((true, true)) => return true,
                Part::Mixes => open.last_mut().into_iter().for_each(|query| query.0 = true),
                Part::ReadsCte(name) if !ctes.insert(name) => return true,
                Part::Reads(oid) if !relations.contains(oid) => {}
                Part::Reads(_) | Part::ReadsCte(_) => open.iter_mut().for_each(|query| query.1 = true),
                Part::Close | Part::ReadsClock | Part::Gives(..) => {}
            }
        }
        false
    }
}
