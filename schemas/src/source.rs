//! What PostgreSQL's catalog says about a relation. Comparing two of these shows the changes that fire
//! no trigger.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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
    pub columns: Vec<Attribute>,
    pub unique_indexes: Vec<UniqueIndex>,
    /// The relation and all that it is made of: partitions, and whatever a view reads.
    pub members: BTreeMap<u32, Member>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attribute {
    pub number: i16,
    pub name: String,
    pub not_null: bool,
    /// An INSERT may leave it out.
    pub has_default: bool,
    /// It was added with a default that old rows show without having been written.
    pub has_missing: bool,
    /// The type as a user would write it.
    pub declared: String,
    pub is_array: bool,
    /// The type under any domains and the array.
    pub type_schema: String,
    pub type_name: String,
    pub type_modifier: i32,
    pub enum_labels: Option<Vec<String>>,
    pub composite: Option<Composite>,
    /// It has no collation, or one that sorts by bytes.
    pub sorts_by_bytes: bool,
}

/// A composite type. Its values print differently once it gains or loses a field.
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
    /// Zero when it has no storage of its own.
    pub file: u32,
    pub is_partition: bool,
    /// A digest of a view's query.
    pub definition: Option<String>,
    pub trigger: Option<Trigger>,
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
        self.columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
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
        } else if self.type_name == "vector" && self.enum_labels.is_none() && self.composite.is_none() {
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

    /// Whether keys queued while the column was `earlier` still name the same rows.
    pub fn keeps_keys_of(&self, earlier: &Self) -> bool {
        let varying = |column: &Self| column.key_kind() == Kind::Text && column.binary_kind().is_some();
        let padded = self.type_name == "bpchar" || earlier.type_name == "bpchar";
        self.key_kind() == earlier.key_kind()
            && (self.key_kind() != Kind::Text
                || (self.cast() == earlier.cast() && self.type_modifier == earlier.type_modifier)
                || (varying(self) && varying(earlier) && !padded))
    }

    pub fn sql_name(&self) -> String {
        ident(&self.name)
    }
}
