//! The tables whose changes can alter any row of a stream's view. No key can be told from such a change, so their
//! trigger queues an empty one, which owes a resync.

use std::collections::{BTreeMap, BTreeSet};

use crate::binding::{Binding, Problem, RUN_INIT, Warning};
use crate::source::{Attribute, Member, Relation};

pub(crate) const ADOPT_OUTBOX: &str = "adopt an outbox that the application writes (docs/own-outbox.md)";

impl Binding {
    /// The other tables that the view reads, with their partitions, and the stream's own if a row of it can
    /// alter the view's rows under another key.
    pub fn joined(&self) -> BTreeMap<u32, &Member> {
        let Some(view) = &self.source.view else { return BTreeMap::new() };
        let mixes_rows =
            self.mixes_rows(view) || !self.table_key_columns().all(|key| self.passes_on(view, key));
        let is_joined = |(oid, member): &(u32, &Member)| {
            matches!(member.kind, Some('r' | 'p' | 'm' | 'f'))
                && (mixes_rows || !self.source.table.members.contains_key(oid))
        };
        view.members.iter().map(|(oid, member)| (*oid, member)).filter(is_joined).collect()
    }

    /// Whether a row of its own table can alter the view's rows for another.
    fn mixes_rows(&self, view: &Relation) -> bool {
        let mut leading: BTreeSet<u32> = self.source.table.members.keys().copied().collect();
        while let Some((oid, _)) = view.members.iter().find(|(oid, member)| {
            !leading.contains(oid) && member.outline.reads().any(|read| leading.contains(&read))
        }) {
            leading.insert(*oid);
        }
        view.members.values().any(|member| member.outline.mixes(&leading))
    }

    /// Whether the view's column of that name is the table's own, at any depth of views.
    pub(crate) fn passes_on(&self, view: &Relation, key: &Attribute) -> bool {
        let first = view.column(&key.name).map(|column| (view.oid, column.number));
        std::iter::successors(first, |(oid, number)| view.members.get(oid)?.outline.origin(*number))
            .take(view.members.len() + 1)
            .any(|origin| origin == (self.source.table.oid, key.number))
    }

    /// The joined table that has the trigger for `member`: itself, or the one whose partitions inherit it.
    pub fn join_root(&self, member: u32) -> Option<(u32, &Member)> {
        self.source.view.as_ref()?.lineage(member).last()
    }

    /// Refuses a view that reads what no trigger can watch.
    pub fn check_joins(&self) -> Result<(), Problem> {
        let mut parts = self.source.view.iter().flat_map(|view| view.members.values());
        if let Some(member) = parts.find(|member| member.outline.reads_clock()) {
            return Err(Problem::new(
                format!("view {} reads the current time, so its rows change with no write", member.name),
                "copy the time itself and compare it in ClickHouse, or name it in `expiry`",
            ));
        }
        if let Some(function) = &self.source.relation().reading_function {
            return Err(Problem::new(
                format!(
                    "view {} calls {function}, which may read a table or the time, where no change is seen",
                    self.source.relation()
                ),
                format!(
                    "read that table in the view itself; if the function reads only its arguments, run ALTER FUNCTION {function} IMMUTABLE"
                ),
            ));
        }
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
                    self.source.relation(),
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
            let (view, name) = (self.source.relation(), &member.name);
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
