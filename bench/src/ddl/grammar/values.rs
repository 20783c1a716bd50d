//! Chooses types, and values of them.

use super::builtins::{self, Builtin, USUAL_KEYS};
use super::model::{Column, Role, Shape, TYPE_SCHEMAS, Table, Type};
use super::{Dealer, own_types};
use crate::ddl::step::Actor;

/// It reads the same under any `standard_conforming_strings`, and stays on one line.
pub fn literal(text: &str) -> String {
    let escaped = text.replace('\\', "\\\\").replace('\n', "\\n").replace('\t', "\\t");
    format!("{}'{}'", if escaped == text { "" } else { "E" }, escaped.replace('\'', "''"))
}

impl Dealer {
    /// Adds the step that installs its extension, if that is needed.
    pub(super) fn builtin(&mut self, builtin: &'static Builtin) -> Type {
        if let Some(extension) = builtin.extension.filter(|it| !self.model.extensions.contains_key(it)) {
            let schema = self.pick(TYPE_SCHEMAS);
            // A deal that was taken back may have installed it.
            let sql = format!(
                "CREATE EXTENSION IF NOT EXISTS {extension}; ALTER EXTENSION {extension} SET SCHEMA {schema}"
            );
            self.say(Actor::Dba, sql);
            self.model.extensions.insert(extension, schema);
        }
        Type::Builtin(builtin)
    }

    pub(super) fn named_type(&mut self, name: &str) -> Type {
        self.builtin(Builtin::named(name))
    }

    /// One that can be in a key, an array or another type.
    pub(super) fn simple_type(&mut self) -> Type {
        let sortable: Vec<_> = builtins::ALL.iter().filter(|builtin| builtin.can_be_key).collect();
        let builtin = self.pick(&sortable);
        self.builtin(builtin)
    }

    pub(super) fn key_type(&mut self, table: &mut Table) -> Type {
        match self.random.u32(..20) {
            0..10 => {
                let name = self.pick(USUAL_KEYS);
                self.named_type(name)
            }
            10..15 => own_types::create(self, table),
            15..19 => self.simple_type(),
            _ => Type::Array(Box::new(self.simple_type())),
        }
    }

    pub(super) fn any_type(&mut self, table: &mut Table) -> Type {
        match self.random.u32(..20) {
            0..3 => {
                let name = self.pick(USUAL_KEYS);
                self.named_type(name)
            }
            3..8 => own_types::create(self, table),
            8..10 => Type::Array(Box::new(self.simple_type())),
            10 => Type::Array(Box::new(own_types::create(self, table))),
            11 if !table.own_types.is_empty() => Type::Own(self.random.usize(..table.own_types.len())),
            _ => {
                let place = self.random.usize(..builtins::ALL.len());
                self.builtin(&builtins::ALL[place])
            }
        }
    }

    pub(super) fn type_sql(&self, table: &Table, kind: &Type) -> String {
        match kind {
            Type::Builtin(builtin) => match self.model.extensions.get(builtin.name) {
                Some(schema) => format!("{schema}.{}", builtin.name),
                None => builtin.name.to_owned(),
            },
            Type::Array(element) => format!("{}[]", self.type_sql(table, element)),
            Type::Own(place) => table.own_types[*place].sql(),
        }
    }

    /// As the type's input function takes it.
    pub(super) fn text(&mut self, table: &Table, kind: &Type) -> String {
        match kind {
            Type::Builtin(builtin) => self.pick(&builtin.values.split('|').collect::<Vec<_>>()).to_owned(),
            Type::Array(element) => {
                let [a, b] = [(); 2].map(|()| self.member(table, element, "NULL"));
                match self.random.u32(..7) {
                    0 => "{}".to_owned(),
                    1 => format!("{{{{{a}}},{{{b}}}}}"),
                    2 => format!("[0:0]={{{a}}}"),
                    _ => format!("{{{a},{b}}}"),
                }
            }
            Type::Own(place) => match &table.own_types[*place].shape {
                Shape::Enum(labels) => self.pick(labels).to_owned(),
                Shape::Domain(base) => self.text(table, base),
                Shape::Composite(fields) => {
                    let members: Vec<_> = fields.iter().map(|(_, it)| self.member(table, it, "")).collect();
                    format!("({})", members.join(","))
                }
            },
        }
    }

    fn member(&mut self, table: &Table, kind: &Type, null: &str) -> String {
        if self.one_in(6) {
            return null.to_owned();
        }
        format!("\"{}\"", self.text(table, kind).replace('\\', "\\\\").replace('"', "\\\""))
    }

    /// SQL for a value that the column takes.
    pub(super) fn value(&mut self, table: &Table, column: &Column) -> String {
        let attached = table.partitions.iter().filter(|partition| partition.is_attached);
        match column.role {
            Role::Partition => self.pick(&attached.map(|it| it.value).collect::<Vec<_>>()).to_string(),
            Role::Reference => self.random.u32(1..=3).to_string(),
            _ if !column.not_null
                && self.one_in(if matches!(column.role, Role::Marker | Role::DeletedAt) { 2 } else { 6 }) =>
            {
                "NULL".to_owned()
            }
            // Any other time may stand for "never", and parks its row.
            Role::DeletedAt => format!(
                "least(greatest({}::timestamptz, '1972-01-01Z'), '2026-01-01Z')",
                literal(&self.text(table, &column.kind))
            ),
            _ => literal(&self.text(table, &column.kind)),
        }
    }
}
