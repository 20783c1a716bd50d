//! The configuration file, as an operator keeps it.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value as Json;
use tokio_postgres::Client;

use super::oracle::{Names, Relation};
use super::step::{MATCHED, ORDER_COLUMN, Stream};

/// Shorter flushes would spend in CPU what they save in waiting. No routine pass covers for a missed change.
const SETTINGS: &str = r#"
[producer]
flush_interval = "200ms"

[sink]
flush_interval = "200ms"

[reconciler]
summary_interval = "6h"

[kafka]
partitions = 1
"#;

#[derive(Clone, PartialEq)]
pub struct Entry {
    pub stream: Stream,
    /// The name and the oid that its table was last seen with, by which it is found after a rename.
    seen: (String, u32),
    /// With `archive`: the copy's rows for each value of the first column, when it was last equal. `None` if it has been excused since.
    pub counts: Option<BTreeMap<String, usize>>,
}

impl Entry {
    /// `None` if its table or view does not exist.
    pub async fn new(postgres: &Client, stream: Stream) -> Result<Option<Self>> {
        Self { seen: (stream.table.clone(), 0), stream, counts: None }
            .corrected(postgres, &Names::default())
            .await
    }

    async fn table(&self, postgres: &Client) -> Result<Option<Relation>> {
        match Relation::find(postgres, &self.stream.table, 0).await? {
            None => Relation::find(postgres, &self.seen.0, self.seen.1).await,
            named => Ok(named),
        }
    }

    /// The table, and the relation that the stream reads.
    pub async fn relations(&self, postgres: &Client) -> Result<Option<(Relation, Relation)>> {
        let table = self.table(postgres).await?;
        let read = match &self.stream.view {
            Some(view) => Relation::find(postgres, view, 0).await?,
            None => table.clone(),
        };
        Ok(table.zip(read))
    }

    /// Before a migration: a table that has replaced the entry's own may be renamed in turn.
    pub async fn note_table(&mut self, postgres: &Client) -> Result<()> {
        if let Some(table) = self.table(postgres).await? {
            self.seen = (table.name, table.oid);
        }
        Ok(())
    }

    /// With the names that its table and its markers have now.
    pub async fn corrected(&self, postgres: &Client, names: &Names) -> Result<Option<Self>> {
        let Some((table, read)) = self.relations(postgres).await? else { return Ok(None) };
        let mut stream = Stream { table: table.name.clone(), ..self.stream.clone() };
        for marker in [&mut stream.soft_delete, &mut stream.expiry, &mut stream.order_by, &mut stream.filter]
        {
            *marker = marker.take().and_then(|name| names.find(&read, &name)).map(|it| it.name.clone());
        }
        if let Some(place) = table.name.find(MATCHED) {
            stream.name = table.name[place..].to_owned();
        }
        Ok(Some(Self { stream, seen: (table.name, table.oid), counts: self.counts.clone() }))
    }
}

/// A renamed column is not partitioned by, so a rename also changes the layout.
fn layout(column: &Json) -> String {
    let partitioned = if column == ORDER_COLUMN {
        format!("partition_by = 'cityHash64({ORDER_COLUMN}) % 3'\n")
    } else {
        String::new()
    };
    format!(
        "order_by = [{column}]\ncodecs = {{ {column} = 'ZSTD' }}\nindexes = {{ {column} = 'set(8)' }}\n{partitioned}"
    )
}

pub fn text(name: &str, entries: &[Entry]) -> String {
    let mut text = format!("name = \"{name}\"\n{SETTINGS}{}", super::bystander::STREAM);
    text += &format!("\n[[tables]]\ninclude = [\"{MATCHED}*\"]\n");
    for entry in entries.iter().filter(|entry| !entry.stream.name.starts_with(MATCHED)) {
        text += "\n[[stream]]\n";
        // A JSON string is a TOML string too.
        text.extend(entry.stream.settings().map(|(key, value)| match key {
            "order_by" => layout(&value),
            "where" => format!("where = '{} > 0'\n", value.as_str().unwrap_or_default()),
            _ => format!("{key} = {value}\n"),
        }));
    }
    text
}
