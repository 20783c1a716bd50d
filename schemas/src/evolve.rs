//! What becomes of a stream when its table changes.

use tidemark_rules::Seq;

use crate::binding::{
    Asked, Binding, Problem, RUN_INIT, Start, check_key, check_not_hypertable, requested_key,
};
use crate::keyless::Keyless;
use crate::layout::{self, check_not_null};
use crate::partitions::Slice;
use crate::postgres::ddl::capture_settings;
use crate::selection::Selection;
use crate::serving::Serving;
use crate::source::{Attribute, ColumnChange, Source};
use crate::spec::StreamSpec;
use crate::stream::StreamSchema;
use crate::types::ColumnType;

const NEW_LAYOUT: &str = "its layout or its search settings, or a column that they name, changed";

/// Work that a change leaves behind, because it fired no trigger.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owed {
    /// The rows of a partition may be missing or stale.
    Load { partition: u32, reason: String },
    /// The rows in the copy lack the values that they have in this new column, so all are loaded again.
    Fill { attribute: i16, reason: String },
    /// A partition's rows may have vanished or changed, so the copy's keys within its bounds are compared.
    Recheck { slice: Slice, reason: String },
    /// Rows may also have vanished, which only a comparison of both sides can find.
    Resync {
        reason: String,
        /// The change explains any number of vanished rows, so the brake does not apply.
        explained: bool,
    },
    /// The binding starts a generation, whose first load covers all else. Its `since` has yet to be set.
    Rebuild { reason: String },
}

#[derive(Clone, Debug)]
pub struct Evolution {
    pub binding: Binding,
    pub owed: Vec<Owed>,
}

impl Evolution {
    pub fn owes_fill(&self) -> bool {
        self.owed.iter().any(|owed| matches!(owed, Owed::Fill { .. }))
    }

    pub fn is_rebuild(&self) -> bool {
        matches!(self.owed[..], [Owed::Rebuild { .. }])
    }

    /// The binding to store, given that no event of the earlier schemas has a seq above `published`.
    pub fn binding_after(&self, published: Seq) -> Binding {
        let mut binding = self.binding.clone();
        for column in &mut binding.schema.values {
            let is_its =
                |owed: &Owed| matches!(owed, Owed::Fill { attribute, .. } if *attribute == column.attribute);
            if self.owed.iter().any(is_its) {
                column.filled_after = Some(published);
            }
        }
        binding
    }
}

/// `init` refuses while any stream cannot follow, so one command has to name them all.
pub fn rebuild_mend<S: AsRef<str>>(streams: &[S]) -> String {
    let flags: String = streams.iter().map(|stream| format!(" --rebuild {}", stream.as_ref())).collect();
    format!("run `tidemark init{flags}`")
}

impl Binding {
    /// Follows the catalog as far as that is safe with nobody asked. Columns keep their old names.
    pub fn follow(&self, now: Source) -> Result<Evolution, Problem> {
        self.filter.iter().try_for_each(|filter| filter.check_names(&self.source.table, &now.table))?;
        self.evolve(
            Asked { spec: self.spec.clone(), filter: self.filter.clone(), ..Asked::default() },
            now,
            false,
        )
    }

    /// What `init` does: also takes on an edited specification and renamed columns.
    pub fn reinit(&self, asked: Asked, now: Source) -> Result<Evolution, Problem> {
        let Some(reason) = self.reason_to_restart(&asked, &now)? else {
            return self.evolve(asked, now, true);
        };
        let start = Start {
            generation: self.schema.generation + 1,
            since: self.schema.since,
            captures: !self.captured.is_empty(),
        };
        let owed = vec![Owed::Rebuild { reason: reason.to_owned() }];
        Ok(Evolution { binding: Self::new(asked, now, start, Some(self))?, owed })
    }

    /// Why the stream needs another stored key or another topic, if it does.
    fn reason_to_restart(&self, asked: &Asked, now: &Source) -> Result<Option<&'static str>, Problem> {
        let (spec, table) = (&asked.spec, &now.table);
        let ordering = self.table_key_columns().take(self.schema.layout.order_by);
        let keeps_order = ordering
            .map(|column| table.successor(&self.source.table, column))
            .eq(layout::order_by(spec, table)?.into_iter().map(Some));
        if !keeps_order || spec.partition_by != self.spec.partition_by {
            return Ok(Some(NEW_LAYOUT));
        } else if spec.topic != self.spec.topic {
            return Ok(Some("its `topic` has changed"));
        }
        let Some(keyless) = &self.keyless else { return Ok(None) };
        let selection = Selection::of(spec, now.relation(), Some(self.selected()))?;
        let best = Keyless::of(table, &selection, spec.archives(), &asked.rows_per_value, Some(keyless));
        let has_key = requested_key(spec, now, &selection)?.is_some()
            && (spec.key.is_some() || !self.schema.has_archive());
        let stays = best == *keyless
            && keyless.fits((&self.source.table, table), &selection, spec.archives())
            && !(has_key || spec.view.is_some() || spec.search.is_some());
        Ok((!stays).then_some("it had no unique key, and its columns or its indexes have changed"))
    }

    /// The next generation, with the same columns under the same names.
    pub fn rebuilt(mut self, reason: String) -> Evolution {
        (self.schema.generation, self.schema.version) = (self.schema.generation + 1, 1);
        self.schema.values.iter_mut().for_each(|column| column.filled_after = None);
        Evolution { binding: self, owed: vec![Owed::Rebuild { reason }] }
    }

    fn cannot_follow(&self, cause: String) -> Problem {
        // `init` rebuilds a pattern's table unasked.
        let named = (!self.spec.is_implied()).then(|| self.name());
        Problem { needs_rebuild: true, ..Problem::new(cause, rebuild_mend(named.as_slice())) }
    }

    fn evolve(&self, asked: Asked, mut source: Source, adopt_names: bool) -> Result<Evolution, Problem> {
        let Asked { spec, filter, known, .. } = asked;
        check_not_hypertable(&source.table)?;
        let selection = Selection::of(&spec, source.relation(), Some(self.selected()))?;
        if let Some(keyless) = &self.keyless {
            if !keyless.fits((&self.source.table, &source.table), &selection, spec.archives()) {
                let cause = format!(
                    "{} has no unique key, and the columns that tell its rows apart have changed",
                    source.table
                );
                return Err(Problem::new(cause, RUN_INIT));
            }
            keyless.add_to(&mut source.table);
        }
        let table_key = self.follow_key(&spec, &source, &selection)?;
        let mut next = Self { spec, source, selection, filter, table_key, ..self.clone() };
        let mut owed = self.owed_to_storage(&next);
        // A volatile default leaves no trace but the rewrite.
        let is_rewritten = owed.iter().any(|owed| !matches!(owed, Owed::Load { .. }));
        let retyped = self.follow_columns(&mut next, &mut owed)?;
        next.check_key_is_carried()?;

        let before = self.source.relation();
        for added in next.carry_new_columns() {
            let now = next.source.relation();
            let is_new = now.is_table() && before.column_at(added.number).is_none();
            let was_null = is_new && !is_rewritten && !added.has_missing && !added.not_null;
            if !was_null {
                let reason = format!("column {:?} was added", added.name);
                owed.push(Owed::Fill { attribute: added.number, reason });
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
        next.settle_defaults(Some(self));
        next.check_filter()?;
        next.follow_archive(self, known.as_ref())?;
        match self.change_of_money(&next) {
            Some(cause) if self.key_lc_monetary() != next.key_lc_monetary() => {
                return Err(self.cannot_follow(cause));
            }
            reason => owed.extend(reason.map(|reason| Owed::Resync { reason, explained: false })),
        }
        next.schema.layout = next.layout(adopt_names)?;
        next.schema.serving = Serving::resolve(&next)?;
        let relaid = || (!self.schema.keeps_layout_in(&next.schema)).then(|| NEW_LAYOUT.to_owned());
        if let Some(cause) = retyped.or_else(relaid) {
            // A key that prints under other settings needs another trigger function, which only `init` makes.
            let keeps_capture = self.captured.is_empty() || capture_settings(self) == capture_settings(&next);
            return match adopt_names || keeps_capture {
                true => Ok(next.rebuilt(cause)),
                false => Err(self.cannot_follow(format!("{cause}, which the copy cannot follow"))),
            };
        }
        let (before, after) = (&self.schema.serving, &next.schema.serving);
        if !next.has_absence_of(self) {
            let reason = "`where`, `soft_delete` or `expiry` was changed".to_owned();
            owed.push(Owed::Resync { reason, explained: false });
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

    fn follow_key(
        &self,
        spec: &StreamSpec,
        now: &Source,
        selection: &Selection,
    ) -> Result<Vec<i16>, Problem> {
        let table = &now.table;
        let mut key = Vec::new();
        for (place, column) in self.table_key_columns().enumerate() {
            let successor = table.successor(&self.source.table, column);
            let gone = || match self.schema.identity().contains(&place) {
                true => self.cannot_follow(format!("key column {:?} of {table} is gone", column.name)),
                false => Problem::new(
                    format!("column {:?} of {table} is gone, and the copy is sorted by it", column.name),
                    "take it out of `order_by`, then run `tidemark init`",
                ),
            };
            key.push(successor.ok_or_else(gone)?.number);
        }
        let identity: Vec<i16> = self.schema.identity().into_iter().map(|place| key[place]).collect();
        // A `key` that has not been edited still means the same columns, whatever they are called now.
        // Nor does a unique index give way to another.
        let has_primary = table.unique_indexes.iter().any(|index| index.primary);
        let stands = match &spec.key {
            Some(_) => spec.key == self.spec.key,
            None => self.keyless.is_some() || !has_primary && check_key(table, &identity).is_ok(),
        };
        if !stands {
            let requested = requested_key(spec, now, selection)?.unwrap_or_default();
            if requested != identity {
                let names = |key: &[i16]| -> Vec<&String> {
                    key.iter().filter_map(|number| Some(&table.column_at(*number)?.name)).collect()
                };
                let (old, new) = (names(&identity), names(&requested));
                let new = if new.is_empty() { "none".to_owned() } else { format!("{new:?}") };
                return Err(self.cannot_follow(format!("the key of {table} changed from {old:?} to {new}")));
            }
        }
        check_key(table, &identity)?;
        let mut ordering =
            key.iter().take(self.schema.layout.order_by).filter_map(|number| table.column_at(*number));
        ordering.try_for_each(|column| check_not_null(table, column))?;
        Ok(key)
    }

    /// Returns the first change of type that the stream's table cannot take.
    fn follow_columns(&self, next: &mut Self, owed: &mut Vec<Owed>) -> Result<Option<String>, Problem> {
        let now = next.source.relation();
        let successor = |before: &Attribute| now.successor(self.source.relation(), before);
        let mut retyped = None;
        let mut retype = |before: &Attribute, after: &Attribute| {
            let (name, from, to) = (&after.name, &before.declared, &after.declared);
            let how = match from == to {
                true => format!("is of type {to}, whose labels or fields changed"),
                false => format!("changed from {from} to {to}"),
            };
            retyped.get_or_insert(format!("column {name:?} of {now} {how}"));
        };
        let has_same_oids = now.is_same(self.source.relation());
        let mut schema = self.schema.clone();
        for column in &mut schema.key {
            let before = self.attribute(column);
            let gone = || self.cannot_follow(format!("key column {:?} of {now} is gone", before.name));
            let after = successor(before).ok_or_else(gone)?;
            let change = ColumnChange { before, after, has_same_oids };
            if !change.keeps_keys() {
                retype(before, after);
                column.column_type = ColumnType::Required(after.key_kind());
            }
            // Any number of rows may now be under other keys.
            owed.extend(self.owed_to_values(change, true));
            column.attribute = after.number;
        }
        let mut new_arrays = Vec::new();
        for mut column in std::mem::take(&mut schema.values) {
            let before = self.attribute(&column);
            let is_carried =
                |after: &&Attribute| !next.is_excluded(after.number) && (after.is_array || !column.is_shape);
            let Some(after) = successor(before).filter(is_carried) else {
                schema.retired.push(column.field);
                continue;
            };
            if !column.is_shape {
                column.column_type = column.column_type.widened(after.value_type()).unwrap_or_else(|| {
                    retype(before, after);
                    after.value_type()
                });
                new_arrays.extend((after.is_array && !before.is_array).then_some(after));
                owed.extend(self.owed_to_values(ColumnChange { before, after, has_same_oids }, false));
            }
            column.attribute = after.number;
            schema.values.push(column);
        }
        new_arrays.into_iter().for_each(|array| schema.add_shape(array));
        next.schema = schema;
        Ok(retyped)
    }

    /// Changes to a type that alter stored values without rewriting the table.
    fn owed_to_values(&self, change: ColumnChange<'_>, is_key: bool) -> Option<Owed> {
        let reason = format!(
            "the labels, the text form or the fields of the type of column {:?} changed, or its expression",
            change.after.name
        );
        // A digest is of the values' text, which `timestamptz` writes otherwise than `timestamp`.
        let is_digested = self.keyless.is_some();
        let differs = change.reads_differently()
            || is_digested && change.before.binary_kind() != change.after.binary_kind();
        differs.then_some(Owed::Resync { reason, explained: is_key || is_digested })
    }

    fn owed_to_storage(&self, next: &Self) -> Vec<Owed> {
        let now = &next.source;
        let resync = |reason: String, explained| Owed::Resync { reason, explained };
        if !now.table.is_same(&self.source.table) || !now.relation().is_same(self.source.relation()) {
            return vec![resync(format!("{} was made anew", now.relation()), false)];
        }
        let mut owed = Vec::new();
        if now.outbox_file != self.source.outbox_file {
            owed.push(resync("the outbox was truncated, rewritten or made anew".to_owned(), false));
        }
        if now.relation().inputs.differ_from(&self.source.relation().inputs) {
            owed.push(resync(
                format!("a type or a function that {} uses was changed", now.relation()),
                false,
            ));
        }
        let (earlier, members) = (self.source.members(), now.members());
        let of_partition = |oid: u32, reason: String| match self.slice(oid) {
            Some(slice) => Owed::Recheck { slice, reason },
            None => resync(reason, true),
        };
        // A rewrite that can change keys, such as `ALTER … TYPE`, takes every partition.
        let is_partial = earlier.iter().any(|(oid, before)| {
            before.file != 0 && members.get(oid).is_some_and(|after| after.file == before.file)
        });
        for (oid, before) in &earlier {
            let name = &before.name;
            let (gone, rewritten) = (
                || format!("{name} was detached or dropped"),
                || format!("{name} was truncated or rewritten"),
            );
            match members.get(oid) {
                None if !before.is_partition => owed.push(resync(gone(), false)),
                // Its rows were in its own partitions.
                None if before.kind == Some('p') => {}
                None if self.spec.archives() || next.spec.archives() => {}
                None => owed.push(of_partition(*oid, gone())),
                Some(after) if after.file != before.file && !is_partial => {
                    owed.push(resync(rewritten(), true))
                }
                Some(after) if after.definition != before.definition => {
                    owed.push(resync(format!("view {name} was redefined"), false));
                }
                Some(after)
                    if (&after.trigger, &after.join_trigger) != (&before.trigger, &before.join_trigger) =>
                {
                    owed.push(resync(
                        format!("the capture trigger on {name} was altered"),
                        after.file != before.file,
                    ));
                }
                Some(after) if after.file != before.file => owed.push(of_partition(*oid, rewritten())),
                Some(_) => {}
            }
        }
        for (oid, new) in
            members.iter().filter(|(oid, member)| !earlier.contains_key(oid) && member.file != 0)
        {
            let reason = format!("{} was attached", new.name);
            owed.push(if now.relation().is_table() {
                Owed::Load { partition: *oid, reason }
            } else {
                resync(reason, false)
            });
        }
        owed
    }
}
