//! A pipeline's roles, with the PostgreSQL grants of docs/security.md and no others.

use anyhow::{Context, Result, bail};

const PIPELINE_ROLES: [&str; 5] = ["init", "produce", "reconcile", "serve", "upkeep"];
const APPLICATION_ROLES: [&str; 2] = ["owner", "writer"];

/// The page's two blocks of SQL, which speak of a pipeline `shop` with a table `orders`.
pub struct Grants {
    for_table: String,
    after_init: String,
}

impl Grants {
    pub fn read(page: &str) -> Result<Self> {
        let (_, section) = page.split_once("### PostgreSQL grants").context("it has no PostgreSQL grants")?;
        let section = section.split("\n#").next().unwrap_or(section);
        let blocks: Vec<_> = section.split("```").filter_map(|block| block.strip_prefix("sql")).collect();
        let [for_table, after_init, ..] = blocks[..] else {
            bail!("it lacks the grants before or after init")
        };
        Ok(Self { for_table: for_table.to_owned(), after_init: after_init.to_owned() })
    }

    pub fn for_table(&self, pipeline: &str, table: &str) -> String {
        renamed(&self.for_table, pipeline).replace(" orders ", &format!(" {table} "))
    }

    pub fn after_init(&self, pipeline: &str) -> String {
        renamed(&self.after_init, pipeline) + "RESET search_path;"
    }
}

fn renamed(sql: &str, pipeline: &str) -> String {
    let sql = sql.replace("shop", pipeline).replace("orders_owner", &role(pipeline, "owner"));
    PIPELINE_ROLES.iter().fold(sql, |sql, it| sql.replace(&format!("tidemark_{it}"), &role(pipeline, it)))
}

pub fn role(pipeline: &str, part: &str) -> String {
    format!("{pipeline}_{part}")
}

pub fn parts() -> impl Iterator<Item = &'static str> {
    PIPELINE_ROLES.into_iter().chain(APPLICATION_ROLES)
}
