//! What PostgreSQL's catalog says about a relation. Comparing two of these shows the changes that fire
//! no trigger.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::defaults::Defaults;
use crate::outline::Outline;
use crate::postgres::{ident, qualified};
use crate::types::{ColumnType, Kind};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relation {
    /// The cluster's system identifier, or empty if the role may not read it.
    pub cluster: String,
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// `pg_class.relkind`.
    pub kind: char,
    pub has_children: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
    /// Those of its database.
    #[serde(default)]
    pub defaults: Defaults,
    pub columns: Vec<Attribute>,
    pub unique_indexes: Vec<UniqueIndex>,
    /// If it has no primary key: the columns that lead an index over all of its rows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexed: Vec<i16>,
    /// The relation and all that it is made of: partitions, and whatever a view reads.
    pub members: BTreeMap<u32, Member>,
    /// Those of a view's query.
    #[serde(default)]
    pub inputs: Inputs,
    /// The types and functions, other than PostgreSQL's own, that it and its columns are made of, at any depth.
    #[serde(default)]
    pub types: Vec<u32>,
    #[serde(default)]
    pub functions: Vec<u32>,
    /// One of those whose text names a table or the current time, or runs SQL that it builds.
    #[serde(default)]
    pub reading_function: Option<String>,
}

/// The state of each part of the catalog that decides how stored values read: an enum's label, a composite's fields,
/// a virtual column's expression, a function's body. Each is named by its oid.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inputs(BTreeMap<String, String>);

impl Inputs {
    /// Whether they are those of a virtual generated column.
    pub fn has_expression(&self) -> bool {
        self.0.keys().any(|name| name.starts_with("expression "))
    }

    /// One that is new or gone, such as a label that was added, changes no value by itself.
    pub fn differ_from(&self, earlier: &Self) -> bool {
        self.0.iter().any(|(name, state)| earlier.0.get(name).is_some_and(|then| then != state))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attribute {
    pub number: i16,
    pub name: String,
    pub not_null: bool,
    /// An INSERT may leave it out.
    pub has_default: bool,
    /// Old rows show a value without having been written: a default that it was added with, or a virtual one.
    pub has_missing: bool,
    /// The type as a user would write it.
    pub declared: String,
    pub is_array: bool,
    /// The type under any domains and the array. Format 1 stored no oid.
    #[serde(default)]
    pub type_oid: Option<u32>,
    pub type_schema: String,
    pub type_name: String,
    pub type_modifier: i32,
    pub enum_labels: Option<Vec<String>>,
    /// Of those labels.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub enum_oids: Vec<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
    /// It is pgvector's `vector`.
    #[serde(default)]
    pub is_vector: bool,
    #[serde(default)]
    pub inputs: Inputs,
    /// Format 1 stored this in place of `inputs`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub composite: Option<Composite>,
    /// It has no collation, or one that sorts by bytes.
    pub sorts_by_bytes: bool,
    #[serde(default)]
    pub traits: Traits,
}

/// What a type needs in order to print and compare alike in every session.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traits {
    /// Where its comparison operators are, if not in `pg_catalog`.
    pub operator_schema: Option<String>,
    pub has_money: bool,
    /// As `regclass` does, it prints names that leave out a schema on the path.
    pub has_object_names: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Composite {
    pub oid: u32,
    pub fields: Vec<i16>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UniqueIndex {
    pub primary: bool,
    pub columns: Vec<i16>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Quoted and qualified.
    pub name: String,
    /// `pg_class.relkind`.
    pub kind: Option<char>,
    #[serde(default)]
    pub is_hypertable: bool,
    /// Zero when it has no storage of its own.
    pub file: u32,
    pub is_partition: bool,
    #[serde(default)]
    pub has_row_security: bool,
    /// What it is a partition of.
    pub parent: Option<u32>,
    pub bound: Option<Bound>,
    /// A digest of a view's query.
    pub definition: Option<String>,
    #[serde(default)]
    pub outline: Outline,
    pub trigger: Option<Trigger>,
    /// The one that it has as one of [`crate::binding::Binding::joined`].
    pub join_trigger: Option<Trigger>,
}

/// The rows that a partition takes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bound {
    /// The first column of the partition key.
    pub column: String,
    pub is_whole_key: bool,
    /// As in `CREATE TABLE`.
    pub text: String,
}

/// The stream's capture trigger on one table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trigger {
    /// `pg_trigger.tgenabled`.
    pub enabled: char,
    /// Changes whenever the trigger is altered, so a spell of being disabled leaves a trace.
    pub revision: String,
}

/// Where a stream's rows come from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// Has the trigger and the key.
    pub table: Relation,
    pub view: Option<Relation>,
    /// The outbox's own file. Truncating it loses changes.
    pub outbox_file: u32,
}

impl Source {
    /// The relation that rows are read from.
    pub fn relation(&self) -> &Relation {
        self.view.as_ref().unwrap_or(&self.table)
    }

    /// The members that a read names, itself or through a view. The policies of the others, its partitions, do not apply.
    pub fn named_members(&self) -> impl Iterator<Item = (u32, &Member)> {
        let members = &self.relation().members;
        let is_named = |member: &Member| member.parent.is_none_or(|parent| !members.contains_key(&parent));
        members.iter().filter(move |(_, member)| is_named(member)).map(|(oid, member)| (*oid, member))
    }

    pub fn secured_tables(&self) -> impl Iterator<Item = (u32, &Member)> {
        self.named_members().filter(|(_, member)| member.has_row_security)
    }

    pub fn members(&self) -> BTreeMap<u32, &Member> {
        let relations = self.view.iter().chain([&self.table]);
        relations.flat_map(|relation| &relation.members).map(|(oid, member)| (*oid, member)).collect()
    }
}

impl Relation {
    pub fn is_table(&self) -> bool {
        matches!(self.kind, 'r' | 'p')
    }

    /// Whether column numbers mean the same in both. A restored dump numbers them anew.
    pub fn is_same(&self, other: &Self) -> bool {
        let is_unknown = self.cluster.is_empty() || other.cluster.is_empty();
        (is_unknown || self.cluster == other.cluster) && self.oid == other.oid
    }

    /// A member, and then each member that it is a partition of.
    pub fn lineage(&self, oid: u32) -> impl Iterator<Item = (u32, &Member)> {
        let member = |oid| Some((oid, self.members.get(&oid)?));
        std::iter::successors(member(oid), move |(_, child)| member(child.parent?)).take(self.members.len())
    }

    pub fn sql_name(&self) -> String {
        qualified(&self.schema, &self.name)
    }

    pub fn column(&self, name: &str) -> Option<&Attribute> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn column_at(&self, number: i16) -> Option<&Attribute> {
        self.columns.iter().find(|column| column.number == number)
    }

    /// What `column` of the `earlier` description has become.
    pub fn successor(&self, earlier: &Self, column: &Attribute) -> Option<&Attribute> {
        if self.is_same(earlier) { self.column_at(column.number) } else { self.column(&column.name) }
    }

    pub fn column_list(&self) -> String {
        self.own_columns().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
    }

    /// Without those that [`crate::keyless`] adds.
    pub fn own_columns(&self) -> impl Iterator<Item = &Attribute> {
        self.columns.iter().filter(|column| column.number > 0)
    }
}

impl std::fmt::Display for Relation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

impl Attribute {
    /// The kind, if the type's binary form is one that we read.
    pub fn binary_kind(&self) -> Option<Kind> {
        Kind::of_builtin(&self.type_name, self.type_modifier).filter(|_| self.type_schema == "pg_catalog")
    }

    pub fn value_type(&self) -> ColumnType {
        let kind = self.binary_kind().unwrap_or(Kind::Text);
        if self.is_array {
            ColumnType::Array(kind)
        } else if self.is_vector {
            ColumnType::Vector
        } else if self.not_null {
            ColumnType::Required(kind)
        } else {
            ColumnType::Nullable(kind)
        }
    }

    /// ClickHouse cannot alter a sort key's type, so integer keys start as wide as they can become.
    pub fn key_kind(&self) -> Kind {
        match self.binary_kind().filter(|_| !self.is_array) {
            Some(kind) if kind.is_integer() => Kind::Int64,
            kind => kind.unwrap_or(Kind::Text),
        }
    }

    /// The type for a cast, without a modifier that could round or cut.
    pub fn cast(&self) -> String {
        format!("{}{}", qualified(&self.type_schema, &self.type_name), if self.is_array { "[]" } else { "" })
    }

    pub fn is_enum(&self) -> bool {
        self.enum_labels.is_some() && !self.is_array
    }

    /// `text` or `varchar`.
    pub fn is_varying_text(&self) -> bool {
        !self.is_array && self.binary_kind() == Some(Kind::Text) && self.type_name != "bpchar"
    }

    pub fn sql_name(&self) -> String {
        ident(&self.name)
    }
}

/// One column in two descriptions.
#[derive(Clone, Copy, Debug)]
pub struct ColumnChange<'a> {
    pub before: &'a Attribute,
    pub after: &'a Attribute,
    /// [`Relation::is_same`]. Otherwise oids mean nothing, and only names are left to go by.
    pub has_same_oids: bool,
}

impl ColumnChange<'_> {
    fn has_same_type(self) -> bool {
        let Self { before, after, has_same_oids } = self;
        let has_oid = has_same_oids && before.type_oid.is_some() && before.type_oid == after.type_oid;
        (has_oid && before.is_array == after.is_array) || before.cast() == after.cast()
    }

    /// Whether something that the column is made of has changed.
    fn has_other_inputs(self) -> bool {
        let Self { before, after, has_same_oids } = self;
        if before.type_oid.is_some() {
            return has_same_oids && after.inputs.differ_from(&before.inputs);
        }
        let is_relabelled = |(before, after): (&Vec<String>, &Vec<String>)| {
            !after.iter().filter(|label| before.contains(label)).eq(before)
        };
        let is_reshaped = |Composite { oid, fields }: &Composite| {
            let fields = crate::list(fields.iter().map(i16::to_string));
            has_same_oids && after.inputs.0.get(&format!("fields {oid}")).is_some_and(|now| *now != fields)
        };
        before.enum_labels.iter().zip(&after.enum_labels).any(is_relabelled)
            || before.composite.iter().any(is_reshaped)
    }

    /// Whether rows that were not rewritten may now be read as other values. `cidr` becomes `inet` that way, and a
    /// decimal becomes its text, which ClickHouse would print with other zeros.
    pub fn reads_differently(self) -> bool {
        let kinds = [self.before, self.after].map(Attribute::binary_kind);
        self.has_other_inputs() || (kinds.contains(&None) && (kinds != [None; 2] || !self.has_same_type()))
    }

    /// Whether the keys from before, queued or in the copy, can still be looked up. An enum's can be whatever its
    /// labels are, but an array or a composite with an old label no longer parses.
    pub fn keeps_keys(self) -> bool {
        let Self { before, after, .. } = self;
        let is_unchanged =
            self.has_same_type() && before.type_modifier == after.type_modifier && !self.has_other_inputs();
        let is_wider_array = before.is_array
            && after.is_array
            && [before, after].iter().all(|column| column.type_name != "bpchar")
            && before.binary_kind().zip(after.binary_kind()).is_some_and(|(from, to)| from.widens_to(to));
        before.key_kind() == after.key_kind()
            && (after.key_kind() != Kind::Text
                || is_unchanged
                || is_wider_array
                || (before.is_enum() && after.is_enum())
                || (before.is_varying_text() && after.is_varying_text()))
    }
}
