//! What the user asked for. `init` copies it from the file into PostgreSQL, where the stages read it, so
//! a running pipeline follows an edit without a restart.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StreamSpec {
    pub name: String,
    /// As SQL would name it, so with double quotes around a part that needs them.
    pub table: String,
    /// Rows are read from here instead of from the table.
    pub view: Option<String>,
    pub key: Option<Vec<String>>,
    #[serde(default)]
    pub exclude: Vec<String>,
    /// In an adopted outbox: the columns that hold the key, if they are named differently.
    pub outbox_key: Option<Vec<String>>,
    /// In an adopted outbox: what its stream column holds for this stream, if not the stream's name.
    pub outbox_value: Option<String>,
}

impl StreamSpec {
    /// The relation that rows are read from.
    pub fn relation(&self) -> &str {
        self.view.as_deref().unwrap_or(&self.table)
    }

    pub fn outbox_value(&self) -> &str {
        self.outbox_value.as_deref().unwrap_or(&self.name)
    }
}

/// An outbox that the application writes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OutboxSpec {
    pub table: String,
    #[serde(default = "default_seq")]
    pub seq: String,
    /// The column that names a row's stream. Without one, every row is a change to every stream.
    pub stream: Option<String>,
    /// The column that says when a row was queued.
    pub time: Option<String>,
    pub op: Option<String>,
    #[serde(default = "default_upsert_ops")]
    pub upsert_ops: Vec<String>,
    #[serde(default = "default_delete_ops")]
    pub delete_ops: Vec<String>,
    /// Values for the other required columns, in the rows that Tidemark queues.
    #[serde(default)]
    pub fill: BTreeMap<String, serde_json::Value>,
    #[serde(default)]
    pub trim: bool,
}

fn default_seq() -> String {
    "seq".to_owned()
}

fn default_upsert_ops() -> Vec<String> {
    ["upsert", "insert", "update"].map(String::from).into()
}

fn default_delete_ops() -> Vec<String> {
    ["tombstone", "delete"].map(String::from).into()
}
