//! What the dealer remembers of the schema.

use std::collections::BTreeMap;

use super::builtins::Builtin;
use crate::ddl::step::{Stream, identifier};

/// Those of schemas.sql, as SQL names them.
pub const TABLE_SCHEMAS: &[&str] = &["public", "public", "\"Other Schema\""];
pub const TYPE_SCHEMAS: &[&str] = &["public", "public", "public", "\"Other Schema\"", "private"];

#[derive(Clone, Default)]
pub struct Model {
    pub tables: Vec<Table>,
    /// Each with its schema.
    pub extensions: BTreeMap<&'static str, &'static str>,
}

#[derive(Clone, Default)]
pub struct Table {
    /// Its stream's name, with which the names of its objects start.
    pub family: String,
    pub schema: &'static str,
    pub name: String,
    pub columns: Vec<Column>,
    /// Names that a drop or a rename has set free.
    pub former_names: Vec<String>,
    pub own_types: Vec<OwnType>,
    /// Empty unless it is partitioned, which is by the list of its first column.
    pub partitions: Vec<Partition>,
    pub view: Option<View>,
    /// Until it is in the file.
    pub stream: Option<Stream>,
    pub opening_inserts: u32,
    pub is_dropped: bool,
    /// Its key columns are under no constraint.
    pub is_keyless: bool,
    pub archives: bool,
}

impl Table {
    pub fn sql(&self) -> String {
        format!("{}.{}", self.schema, identifier(&self.name))
    }

    pub fn key(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| column.is_key())
    }
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    pub kind: Type,
    pub role: Role,
    pub not_null: bool,
    /// A view reads it, so PostgreSQL lets it be neither dropped nor retyped.
    pub is_viewed: bool,
}

impl Column {
    pub fn new(name: &str, kind: Type, role: Role) -> Self {
        let mut column = Self { name: name.to_owned(), kind, role, not_null: false, is_viewed: false };
        column.not_null = column.is_key();
        column
    }

    pub fn sql(&self) -> String {
        identifier(&self.name)
    }

    pub fn is_key(&self) -> bool {
        matches!(self.role, Role::Key | Role::Identity | Role::Partition)
    }

    pub fn is_free(&self) -> bool {
        self.role == Role::Plain && !self.is_viewed
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Key,
    Identity,
    Partition,
    Plain,
    Generated,
    /// Of `soft_delete`, `expiry`, `order_by` or `where`.
    Marker,
    /// A `soft_delete` that is a time.
    DeletedAt,
    /// By which the view joins another table.
    Reference,
}

#[derive(Clone)]
pub enum Type {
    Builtin(&'static Builtin),
    Array(Box<Type>),
    /// Its place among the table's own types.
    Own(usize),
}

#[derive(Clone)]
pub struct OwnType {
    pub schema: &'static str,
    pub name: String,
    pub shape: Shape,
}

impl OwnType {
    pub fn sql(&self) -> String {
        format!("{}.{}", self.schema, identifier(&self.name))
    }
}

#[derive(Clone)]
pub enum Shape {
    Enum(Vec<&'static str>),
    Domain(Type),
    Composite(Vec<(String, Type)>),
}

#[derive(Clone)]
pub struct Partition {
    /// In the schema `public`.
    pub name: String,
    pub value: u32,
    pub is_attached: bool,
}

#[derive(Clone)]
pub struct View {
    pub name: String,
    /// The other table that it reads.
    pub joined: Option<String>,
}
