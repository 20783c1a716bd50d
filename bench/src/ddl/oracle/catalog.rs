//! A table or a view, as PostgreSQL's catalog has it.

use anyhow::Result;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};

use super::forms::Form;

#[derive(Clone)]
pub struct Relation {
    pub oid: u32,
    /// Qualified and quoted.
    pub name: String,
    pub columns: Vec<Column>,
}

#[derive(Clone)]
pub struct Column {
    pub number: i16,
    pub name: String,
    /// Of an array, that of its elements.
    pub form: Form,
    pub is_array: bool,
    pub is_key: bool,
}

impl Relation {
    /// The one that has this name, or else the one that has this oid.
    pub async fn find(postgres: &Client, name: &str, oid: u32) -> Result<Option<Self>> {
        let sql = "SELECT oid, format('%s.%I', relnamespace::regnamespace, relname)
                     FROM pg_class WHERE oid = coalesce(to_regclass($1)::oid, $2)";
        let found = postgres.query_typed(sql, &[(&name, Type::TEXT), (&oid, Type::OID)]).await?;
        let Some(found) = found.first() else { return Ok(None) };
        let oid: u32 = found.get(0);
        let columns = postgres.query_typed(include_str!("columns.sql"), &[(&oid, Type::OID)]).await?;
        let column = |row: &Row| Column {
            number: row.get("attnum"),
            name: row.get("attname"),
            form: Form::of(row.get("known_type"), row.get("modifier")),
            is_array: row.get("is_array"),
            is_key: row.get("is_key"),
        };
        Ok(Some(Self { oid, name: found.get(1), columns: columns.iter().map(column).collect() }))
    }
}
