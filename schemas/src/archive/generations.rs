//! Lets a new generation take the archived rows of the last. They are carried over field by field.

use super::Bounds;
use crate::binding::{Binding, Problem};
use crate::casts::Cast;
use crate::keyless::LOCATOR;
use crate::stream::{Column, StreamSchema};
use crate::types::ColumnType;

pub(super) const KEEP_THE_TABLE: &str = "give the stream another `name` and run `tidemark init`: its present table then stays as it is, beside a new one";

impl StreamSchema {
    /// Archived rows have no value for a column that comes after them.
    pub(super) fn allow_nulls_beyond(&mut self, earlier: &Self) {
        for column in &mut self.values {
            let was_required = earlier
                .field(&column.field)
                .is_some_and(|(_, it)| matches!(it.column_type, ColumnType::Required(_)));
            if let (ColumnType::Required(kind), false) = (column.column_type, was_required) {
                column.column_type = ColumnType::Nullable(kind);
            }
        }
    }
}

impl Binding {
    /// For a new generation, before anything refers to its fields. `known` is what Kafka or ClickHouse has of the stream.
    pub(crate) fn inherit_archive(
        &mut self,
        earlier: Option<&Self>,
        known: Option<&StreamSchema>,
    ) -> Result<(), Problem> {
        let mut before = earlier.map(|earlier| &earlier.schema).or(known).cloned();
        if let Some((before, known)) =
            before.as_mut().zip(known).filter(|(before, known)| known.rank() >= before.rank())
        {
            before.remember_archive(known);
        }
        let archives =
            self.spec.archives() || before.as_ref().is_some_and(|before| before.serving.is_archiving);
        let Some(before) = before.filter(|before| archives || before.has_archive()) else {
            return self.check_archive();
        };
        self.take_fields(&before, earlier);
        self.schema.serving.archive.clone_from(&before.serving.archive);
        // Archived rows keep the labels that they had.
        let labels = before.serving.casts.iter().filter(|(_, cast)| matches!(cast, Cast::Enum(_)));
        self.schema.serving.casts = labels.map(|(field, cast)| (field.clone(), cast.clone())).collect();
        match earlier {
            Some(earlier) => self.archive_gone(earlier)?,
            // Nothing recorded the partitions that went while the stream was removed.
            None if archives => {
                self.check_archive()?;
                let present =
                    self.leaf_bounds().unwrap_or_default().into_iter().filter(|bounds| bounds.but.is_empty());
                let but = present.map(|bounds| bounds.within).collect();
                self.add_to_archive([Bounds { within: Vec::new(), but }])?
            }
            None => {}
        }
        if self.schema.has_archive() {
            self.check_key_suits(&before)?;
        }
        self.schema.allow_nulls_beyond(&before);
        Ok(())
    }

    /// Gives each column the field that it had. One that has replaced another under its name has that one's.
    fn take_fields(&mut self, before: &StreamSchema, earlier: Option<&Self>) {
        let now = self.source.relation();
        let successor =
            |old: &Column| Some(now.successor(earlier?.source.relation(), earlier?.attribute(old))?.number);
        let mut taken = StreamSchema { key: Vec::new(), values: Vec::new(), ..before.clone() };
        taken.retired.extend(before.columns().map(|old| old.field.clone()));
        for column in self.schema.key.iter_mut().chain(&mut self.schema.values) {
            let alike = || before.columns().filter(|old| old.is_shape == column.is_shape);
            let same = alike().find(|old| successor(old) == Some(column.attribute));
            let old =
                same.or_else(|| alike().find(|old| old.name == column.name && successor(old).is_none()));
            column.field = old.map_or_else(|| taken.fresh_field(&column.name), |old| old.field.clone());
            taken.values.push(column.clone());
        }
        taken.retired.retain(|field| self.schema.field(field).is_none());
        self.schema.retired = taken.retired;
    }

    /// Refuses a key that archived rows have no value for, or that would take two of them for one.
    fn check_key_suits(&self, before: &StreamSchema) -> Result<(), Problem> {
        let is_key = |field: &String| self.schema.key.iter().any(|column| column.field == *field);
        let mut identity = before.identity().into_iter().map(|place| &before.key[place]);
        let mut limits = self.schema.serving.archive.iter().flat_map(|range| range.bounds.limits());
        let suits =
            self.schema.key.iter().all(|new| new.attribute == LOCATOR || before.field(&new.field).is_some())
                && identity.all(|old| old.attribute == LOCATOR || is_key(&old.field))
                && limits.all(|limit| is_key(&limit.field));
        suits.then_some(()).ok_or_else(|| {
            Problem::new(
                format!("the new key of {} does not suit the rows in its archive: it must have all of the old key and the partition columns, and no column that came after those rows", self.source.table),
                KEEP_THE_TABLE,
            )
        })
    }
}
