//! What becomes of a stream when its table changes.

use crate::binding::{Binding, Problem, check_key, exclusions, requested_key};
use crate::serving::Serving;
use crate::source::{Attribute, Source};
use crate::spec::StreamSpec;
use crate::stream::StreamSchema;

/// Work that a change leaves behind, because it fired no trigger.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owed {
    /// Rows may be missing or stale. The producer queues those of a partition, or all of them.
    Load { partition: Option<u32>, reason: String },
    /// Rows may also have vanished, which only a comparison of both sides can find.
    Resync {
        reason: String,
        /// The change explains any number of vanished rows, so the brake does not apply.
        explained: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Evolution {
    pub binding: Binding,
    pub owed: Vec<Owed>,
}

impl Binding {
    /// Follows the catalog as far as that is safe with nobody asked. Columns keep their old names.
    pub fn follow(&self, now: Source) -> Result<Evolution, Problem> {
        self.evolve(self.spec.clone(), now, false)
    }

    /// What `init` does: also takes on an edited specification and renamed columns.
    pub fn reinit(&self, spec: StreamSpec, now: Source) -> Result<Evolution, Problem> {
        self.evolve(spec, now, true)
    }

    fn cannot_follow(&self, cause: String) -> Problem {
        Problem::new(cause, format!("run `tidemark init --rebuild {}`", self.name()))
    }

    fn evolve(&self, spec: StreamSpec, source: Source, adopt_names: bool) -> Result<Evolution, Problem> {
        let table_key = self.follow_key(&spec, &source)?;
        let excluded = exclusions(&spec, source.relation(), Some(self))?;
        let mut next = Self { spec, source, excluded, table_key, ..self.clone() };
        let mut owed = self.owed_to_storage(&next.source);
        self.follow_columns(&mut next, &mut owed)?;
        next.check_key_is_carried()?;

        let before = self.source.relation();
        for added in next.carry_new_columns() {
            let now = next.source.relation();
            let was_there = now.is_same(before) && before.column_at(added.number).is_some();
            if added.has_missing || was_there || !now.is_table() || !now.is_same(before) {
                owed.push(Owed::Load {
                    partition: None,
                    reason: format!("column {:?} was added", added.name),
                });
            }
        }
        next.take_freed_names();
        if adopt_names {
            if next.loses_changes() || self.loses_changes() {
                owed.push(Owed::Resync {
                    reason: "changes were not being captured".to_owned(),
                    explained: false,
                });
            }
            next.adopt_names(!self.captured.is_empty());
        }
        next.schema.serving = Serving::resolve(&next)?;
        let (before, after) = (&self.schema.serving, &next.schema.serving);
        if (&before.soft_delete, &before.expiry) != (&after.soft_delete, &after.expiry) {
            let reason = "`soft_delete` or `expiry` was changed".to_owned();
            owed.push(Owed::Resync { reason, explained: true });
        }
        let is_unclamped =
            |field: &String| !after.clamp_dates.contains(field) && next.schema.field(field).is_some();
        if before.clamp_dates.iter().any(is_unclamped) {
            // The server may now show stored dates as others.
            owed.push(Owed::Resync {
                reason: "a column was taken out of `clamp_dates`".to_owned(),
                explained: false,
            });
        }
        if next.schema != self.schema {
            next.schema.version += 1;
        }
        Ok(Evolution { binding: next, owed })
    }

    /// A column that is renamed to what a dropped one was called has replaced it, and queries ask for it by that name.
    fn take_freed_names(&mut self) {
        for place in 0..self.schema.values.len() {
            let column = &self.schema.values[place];
            let name = self.attribute(column).name.clone();
            let wanted = if column.is_shape { format!("{name}__shape") } else { name.clone() };
            let was_dropped = self.schema.retired.contains(&StreamSchema::plain_field(&name));
            if was_dropped && self.schema.columns().all(|other| other.name != wanted) {
                self.schema.values[place].name = wanted;
            }
        }
    }

    fn follow_key(&self, spec: &StreamSpec, now: &Source) -> Result<Vec<i16>, Problem> {
        let table = &now.table;
        let mut key = Vec::new();
        for column in self.table_key_columns() {
            let successor = table.successor(&self.source.table, column);
            let gone = || self.cannot_follow(format!("key column {:?} of {table} is gone", column.name));
            key.push(successor.ok_or_else(gone)?.number);
        }
        // A `key` that has not been edited still means the same columns, whatever they are called now.
        if spec.key.is_none() || spec.key != self.spec.key {
            let requested = requested_key(spec, table)?;
            if requested != key {
                let names = |key: &[i16]| -> Vec<&String> {
                    key.iter().filter_map(|number| Some(&table.column_at(*number)?.name)).collect()
                };
                let (old, new) = (names(&key), names(&requested));
                return Err(self.cannot_follow(format!("the key of {table} changed from {old:?} to {new:?}")));
            }
        }
        check_key(table, &key)?;
        Ok(key)
    }

    fn follow_columns(&self, next: &mut Self, owed: &mut Vec<Owed>) -> Result<(), Problem> {
        let now = next.source.relation();
        let successor = |before: &Attribute| now.successor(self.source.relation(), before);
        let retyped = |before: &Attribute, after: &Attribute| {
            let (name, from, to) = (&after.name, &before.declared, &after.declared);
            self.cannot_follow(format!(
                "column {name:?} of {now} changed from {from} to {to}, which the copy cannot follow"
            ))
        };
        let mut schema = self.schema.clone();
        for column in &mut schema.key {
            let before = self.attribute(column);
            let gone = || self.cannot_follow(format!("key column {:?} of {now} is gone", before.name));
            let after = successor(before).ok_or_else(gone)?;
            if !after.keeps_keys_of(before) {
                return Err(retyped(before, after));
            }
            owed.extend(owed_to_values(before, after));
            column.attribute = after.number;
        }
        for mut column in std::mem::take(&mut schema.values) {
            let before = self.attribute(&column);
            let Some(after) = successor(before).filter(|after| !next.is_excluded(after.number)) else {
                schema.retired.push(column.field);
                continue;
            };
            if !column.is_shape {
                column.column_type =
                    column.column_type.widened(after.value_type()).ok_or_else(|| retyped(before, after))?;
                owed.extend(owed_to_values(before, after));
            }
            column.attribute = after.number;
            schema.values.push(column);
        }
        next.schema = schema;
        Ok(())
    }

    fn owed_to_storage(&self, now: &Source) -> Vec<Owed> {
        let resync = |reason: String, explained| Owed::Resync { reason, explained };
        if !now.table.is_same(&self.source.table) || !now.relation().is_same(self.source.relation()) {
            return vec![resync(format!("{} was made anew", now.relation()), false)];
        }
        let mut owed = Vec::new();
        if now.outbox_file != self.source.outbox_file {
            owed.push(resync("the outbox was truncated or rewritten".to_owned(), false));
        }
        let (earlier, members) = (self.source.members(), now.members());
        for (oid, before) in &earlier {
            let name = &before.name;
            match members.get(oid) {
                None => owed.push(resync(format!("{name} was detached or dropped"), before.is_partition)),
                Some(after) if after.file != before.file => {
                    owed.push(resync(format!("{name} was truncated or rewritten"), true));
                }
                Some(after) if after.definition != before.definition => {
                    owed.push(resync(format!("view {name} was redefined"), false));
                }
                Some(after) if after.trigger != before.trigger => {
                    owed.push(resync(format!("the capture trigger on {name} was altered"), false));
                }
                Some(_) => {}
            }
        }
        for (oid, new) in
            members.iter().filter(|(oid, member)| !earlier.contains_key(oid) && member.file != 0)
        {
            let reason = format!("{} was attached", new.name);
            owed.push(if now.relation().is_table() {
                Owed::Load { partition: Some(*oid), reason }
            } else {
                resync(reason, false)
            });
        }
        owed
    }
}

/// Changes to a type that alter stored values without rewriting the table.
fn owed_to_values(before: &Attribute, after: &Attribute) -> Option<Owed> {
    let relabelled = match (&before.enum_labels, &after.enum_labels) {
        (Some(before), Some(after)) => !after.iter().filter(|label| before.contains(label)).eq(before),
        _ => false,
    };
    let reshaped =
        before.composite.iter().zip(&after.composite).any(|(before, after)| before.fields != after.fields);
    // `cidr` becomes `inet` with no rewrite, and the same bytes then print differently.
    let is_printed = |column: &Attribute| column.binary_kind().is_none() && column.enum_labels.is_none();
    let reprinted = is_printed(before) && before.composite.is_none() && before.type_name != after.type_name;
    let reason =
        || format!("the labels, the text form or the fields of the type of column {:?} changed", after.name);
    (relabelled || reshaped || reprinted).then(|| Owed::Resync { reason: reason(), explained: false })
}
