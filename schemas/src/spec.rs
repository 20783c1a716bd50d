//! What the user asked for. `init` copies it from the file into PostgreSQL, where the stages read it, so
//! a running pipeline follows an edit without a restart.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::patterns::NamePattern;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StreamSpec {
    /// Where the file has none, it is given the table's when it is read.
    #[serde(default)]
    pub name: String,
    /// As SQL would name it, so with double quotes around a part that needs them.
    pub table: String,
    /// Rows are read from here instead of from the table.
    pub view: Option<String>,
    pub key: Option<Vec<String>>,
    #[serde(default)]
    pub exclude: Vec<String>,
    /// The only columns that are carried.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<String>>,
    /// The only rows that are carried, as a condition in SQL.
    #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// A template, as [`crate::names::check_template`] takes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    /// The rows of a partition that is dropped or detached stay in the copy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<bool>,
    /// Set by `init`, and never by the file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub matched: Option<Matched>,
    /// In an adopted outbox: the columns that hold the key, if they are named differently.
    pub outbox_key: Option<Vec<String>>,
    /// In an adopted outbox: what its stream column holds for this stream, if not the stream's name.
    pub outbox_value: Option<String>,
    /// Keeps history, which pinned reads need.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    pub pin_retention: Option<Duration>,
    /// The column that marks a row as deleted. [`crate::absence::Deleted`] says by which values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub soft_delete: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted_values: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live_values: Option<Vec<String>>,
    /// A row counts as deleted from the time in this column.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expiry: Option<String>,
    /// The zone of that column's times, if its type has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expiry_zone: Option<String>,
    /// Columns whose dates the views show clamped to the years that every ClickHouse can show.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clamp_dates: Vec<String>,
    /// `docs/layout.md` explains these five.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub order_by: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition_by: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub types: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub codecs: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub indexes: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub search: Option<SearchSpec>,
}

/// What a stream has from the `[[tables]]` that matches its table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Matched {
    /// No `[[stream]]` names it.
    pub is_implied: bool,
    /// Patterns for columns, which the table need not have.
    pub exclude: Vec<NamePattern>,
}

/// `docs/search.md` explains each key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SearchSpec {
    pub scope: Vec<String>,
    #[serde(default)]
    pub defaults: BTreeMap<String, String>,
    #[serde(default)]
    pub wildcards: Vec<String>,
    #[serde(default)]
    pub text: Vec<String>,
    #[serde(default, rename = "match", skip_serializing_if = "Matching::is_default")]
    pub matching: Matching,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub language: Option<String>,
    #[serde(default)]
    pub weights: BTreeMap<String, f32>,
    pub vector: Option<String>,
    pub dimensions: Option<usize>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub vector_index: bool,
    pub space: Option<String>,
    pub version: Option<String>,
    pub temporary: Option<String>,
    #[serde(default = "default_guard")]
    pub guard: bool,
    pub guard_role: Option<String>,
    /// For each session setting, the scope column whose value it takes.
    #[serde(default)]
    pub guard_settings: BTreeMap<String, String>,
    /// Search may return rows that row-level security would hide.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignore_policies: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Matching {
    #[default]
    Substring,
    Words,
}

impl Matching {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

fn default_guard() -> bool {
    true
}

impl StreamSpec {
    /// The relation that rows are read from.
    pub fn relation(&self) -> &str {
        self.view.as_deref().unwrap_or(&self.table)
    }

    pub fn archives(&self) -> bool {
        self.archive == Some(true)
    }

    /// Whether only a pattern asks for it.
    pub fn is_implied(&self) -> bool {
        self.matched.as_ref().is_some_and(|matched| matched.is_implied)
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
