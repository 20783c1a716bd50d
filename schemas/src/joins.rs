//! The tables whose changes can alter any row of a stream's view. No key can be told from such a change, so their
//! trigger queues an empty one, which owes a resync.

use std::collections::{BTreeMap, BTreeSet};

use crate::binding::{Problem, RUN_INIT, Warning};
use crate::source::{Member, Relation, Source};

pub(crate) const ADOPT_OUTBOX: &str = "adopt an outbox that the application writes (docs/own-outbox.md)";

impl Source {
    /// The other tables that the view reads, with their partitions, and the stream's own if its rows depend on
    /// each other.
    pub fn joined(&self) -> BTreeMap<u32, &Member> {
        let Some(view) = &self.view else { return BTreeMap::new() };
        let mixes_rows = self.mixes_rows(view);
        let is_joined = |(oid, member): &(u32, &Member)| {
            matches!(member.kind, Some('r' | 'p' | 'm' | 'f'))
                && (mixes_rows || !self.table.members.contains_key(oid))
        };
        view.members.iter().map(|(oid, member)| (*oid, member)).filter(is_joined).collect()
    }

    /// Whether the view reaches its own table by more than one way, or through a window function.
    fn mixes_rows(&self, view: &Relation) -> bool {
        let mut leading: BTreeSet<u32> = self.table.members.keys().copied().collect();
        let ways = |member: &Member, leading: &BTreeSet<u32>| {
            member.reads.iter().filter(|oid| leading.contains(oid)).count()
        };
        while let Some((oid, _)) =
            view.members.iter().find(|(oid, member)| !leading.contains(oid) && ways(member, &leading) > 0)
        {
            leading.insert(*oid);
        }
        view.members.values().any(|member| ways(member, &leading) > usize::from(!member.has_window))
    }

    /// The joined table that has the trigger for `member`: itself, or the one whose partitions inherit it.
    pub fn join_root(&self, member: u32) -> Option<(u32, &Member)> {
        self.view.as_ref()?.lineage(member).last()
    }

    /// Refuses a view that reads what no trigger can watch.
    pub fn check_joins(&self) -> Result<(), Problem> {
        for member in self.joined().into_values() {
            let what = match member.kind {
                Some('m') => "materialized view",
                Some('f') => "foreign table",
                _ if member.is_hypertable => "TimescaleDB hypertable",
                _ => continue,
            };
            return Err(Problem::new(
                format!(
                    "view {} reads {what} {}, whose changes no trigger sees",
                    self.relation(),
                    member.name
                ),
                format!("take it out of the view, or {ADOPT_OUTBOX}"),
            ));
        }
        Ok(())
    }

    pub(crate) fn join_warning(&self) -> Option<Warning> {
        let unwatched = || {
            let member = self.joined().into_values().find(|member| !member.is_join_captured())?;
            let (view, name) = (self.relation(), &member.name);
            Some(Problem::new(
                format!("view {view} reads {name}, whose trigger is missing or disabled"),
                RUN_INIT,
            ))
        };
        self.check_joins().err().or_else(unwatched).map(|problem| Warning { problem, loses_changes: true })
    }
}

impl Member {
    pub fn is_join_captured(&self) -> bool {
        self.join_trigger.as_ref().is_some_and(|trigger| trigger.enabled == 'A')
    }
}
