//! The steps of a script, each of which is one line of text.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde_json::Value as Json;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Actor {
    /// Owns the tables, and migrates them.
    Owner,
    /// May only read and write rows.
    Writer,
    /// A superuser, for extensions and for the settings of roles.
    Dba,
}

impl Actor {
    pub const ALL: [Self; 3] = [Self::Owner, Self::Writer, Self::Dba];

    pub fn name(self) -> &'static str {
        match self {
            Self::Owner => "owner",
            Self::Writer => "writer",
            Self::Dba => "dba",
        }
    }
}

/// The name that a column of `order_by` starts with.
pub const ORDER_COLUMN: &str = "sorted";

/// A `[[stream]]` of the configuration file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stream {
    pub name: String,
    pub table: String,
    pub view: Option<String>,
    pub soft_delete: Option<String>,
    pub expiry: Option<String>,
    /// One column, which also gets the other settings of a layout.
    pub order_by: Option<String>,
    /// A column that must be above 0, for `where`.
    pub filter: Option<String>,
    /// Its table is partitioned by the list of its first column.
    pub archive: bool,
}

/// The file has no `[[stream]]` for a table whose name starts so, only a pattern for them all.
pub const MATCHED: &str = "matched_";

impl Stream {
    /// The keys that are set.
    pub fn settings(&self) -> impl Iterator<Item = (&'static str, Json)> {
        let optional = [
            ("view", &self.view),
            ("soft_delete", &self.soft_delete),
            ("expiry", &self.expiry),
            ("order_by", &self.order_by),
            ("where", &self.filter),
        ];
        let set = optional.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        let all = [("name", &self.name), ("table", &self.table)].into_iter().chain(set);
        all.map(|(key, value)| (key, value.as_str().into()))
            .chain(self.archive.then_some(("archive", true.into())))
    }

    fn parse(text: &str) -> Result<Self> {
        let settings: Json = serde_json::from_str(text)?;
        let get = |key: &str| settings[key].as_str().map(str::to_owned);
        let (name, table) = get("name").zip(get("table")).context("a stream needs a name and a table")?;
        Ok(Self {
            name,
            table,
            view: get("view"),
            soft_delete: get("soft_delete"),
            expiry: get("expiry"),
            order_by: get("order_by"),
            filter: get("where"),
            archive: settings["archive"] == true,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Sql {
        actor: Actor,
        /// `{database}` and a role such as `{produce}` stand for names that differ in each pipeline.
        text: String,
        /// docs/schema-changes.md allows that the pipeline then needs a command.
        disruptive: bool,
    },
    /// Adds the stream to the file. `init` runs before the next step of another kind.
    Stream(Stream),
    /// Gives the application new sessions, which take the settings of their roles and database.
    Reconnect,
    /// Asks for the verdict, and judges it.
    Check,
}

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Sql { actor, text, disruptive } => {
                write!(out, "{}{}> {text}", actor.name(), if *disruptive { "!" } else { "" })
            }
            Self::Stream(stream) => write!(out, "stream> {}", Json::from_iter(stream.settings())),
            Self::Reconnect => out.write_str("reconnect"),
            Self::Check => out.write_str("check"),
        }
    }
}

impl FromStr for Step {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        Ok(match line.split_once("> ").unwrap_or((line, "")) {
            ("check", _) => Self::Check,
            ("reconnect", _) => Self::Reconnect,
            ("stream", stream) => Self::Stream(Stream::parse(stream)?),
            (prompt, text) => {
                let actor = Actor::ALL.into_iter().find(|actor| actor.name() == prompt.trim_end_matches('!'));
                let actor = actor.with_context(|| format!("{line:?} is not a step"))?;
                Self::Sql { actor, text: text.to_owned(), disruptive: prompt.ends_with('!') }
            }
        })
    }
}

pub fn script(steps: &[Step]) -> String {
    steps.iter().map(|step| format!("{step}\n")).collect()
}

pub fn parse_script(text: &str) -> Result<Vec<Step>> {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(str::parse).collect()
}

pub fn identifier(name: &str) -> String {
    let is_plain = name.chars().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || it == '_');
    if is_plain && name != "select" && !name.starts_with(|it: char| it.is_ascii_digit()) {
        name.to_owned()
    } else {
        format!("\"{}\"", name.replace('"', "\"\""))
    }
}
