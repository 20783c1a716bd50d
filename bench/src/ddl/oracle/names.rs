//! The names under which a view may show a column. A renamed one keeps its old name until `init`.

use std::collections::BTreeSet;

use anyhow::Result;
use tokio_postgres::Client;

use super::catalog::{Column, Relation};

/// A relation's oid, a column's number, and its name.
type Naming = (u32, i16, String);

#[derive(Default)]
pub struct Names {
    since_init: BTreeSet<Naming>,
    /// When the copy was last equal.
    shown: BTreeSet<Naming>,
}

impl Names {
    /// Call it before anything that may rename a column.
    pub async fn note(&mut self, postgres: &Client) -> Result<()> {
        self.since_init.extend(read(postgres).await?);
        Ok(())
    }

    pub async fn note_shown(&mut self, postgres: &Client) -> Result<()> {
        self.shown = read(postgres).await?;
        Ok(())
    }

    pub fn forget_renames(&mut self) {
        self.since_init.clear();
    }

    /// The present name comes first.
    pub fn allowed(&self, relation: &Relation, column: &Column) -> Vec<String> {
        let is_dropped = |number: i16| relation.columns.iter().all(|it| it.number != number);
        // Queries on the copy use that name, so it cannot wait for `init`.
        let replaces_another = (self.shown.iter())
            .any(|(oid, number, name)| *oid == relation.oid && *name == column.name && is_dropped(*number));
        let former = self.since_init.iter().filter(|(oid, number, name)| {
            (*oid, *number) == (relation.oid, column.number) && *name != column.name && !replaces_another
        });
        [&column.name].into_iter().chain(former.map(|(.., name)| name)).cloned().collect()
    }

    /// The column that has this name, or else the one that had it.
    pub fn find<'a>(&self, relation: &'a Relation, name: &str) -> Option<&'a Column> {
        let had_it = |it: &&Column| self.since_init.contains(&(relation.oid, it.number, name.to_owned()));
        relation.columns.iter().find(|it| it.name == name).or_else(|| relation.columns.iter().find(had_it))
    }
}

async fn read(postgres: &Client) -> Result<BTreeSet<Naming>> {
    // Users' objects have oids from 16384 on.
    let sql = "SELECT attrelid, attnum, attname::text FROM pg_attribute
                WHERE attrelid >= 16384 AND attnum > 0 AND NOT attisdropped";
    Ok(postgres.query_typed(sql, &[]).await?.iter().map(|row| (row.get(0), row.get(1), row.get(2))).collect())
}
