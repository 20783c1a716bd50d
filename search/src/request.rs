//! What a caller asks. `openapi.json` describes the same.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use tidemark_rules::Seq;

use crate::{Failure, Result};

pub type Object = serde_json::Map<String, Json>;

const DEFAULT_LIMIT: usize = 50;
pub(crate) const MAX_LIMIT: usize = 200;
const DEFAULT_WAIT_MS: u64 = 10_000;
const MAX_WAIT_MS: u64 = 600_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Search,
    Get,
    List,
}

impl Operation {
    pub const ALL: [Self; 3] = [Self::Search, Self::Get, Self::List];

    pub fn name(self) -> &'static str {
        match self {
            Self::Search => "search",
            Self::Get => "get",
            Self::List => "list",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(untagged, expecting = "`newest_first` to be true, or a column's name")]
pub enum NewestFirst {
    /// By when each row last changed.
    Changed(bool),
    By(String),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Request {
    pub scope: Object,
    pub filters: Object,
    pub text: Option<String>,
    /// A row needs only one of the words.
    pub any: bool,
    pub vector: Option<Vec<f32>>,
    /// The vector index is not used.
    pub exact: bool,
    /// The embedding space that `vector` is in.
    pub space: Option<String>,
    pub keys: Option<Vec<Object>>,
    pub newest_first: Option<NewestFirst>,
    pub cursor: Option<String>,
    /// Hits for each arm, or rows for a page.
    pub limit: Option<usize>,
    pub at: Option<Seq>,
    pub at_least: Option<Seq>,
    /// How long to wait for `at_least`.
    pub wait_ms: Option<u64>,
}

impl Request {
    pub(crate) fn limit(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT)
    }

    pub(crate) fn wait(&self) -> std::time::Duration {
        std::time::Duration::from_millis(self.wait_ms.unwrap_or(DEFAULT_WAIT_MS).min(MAX_WAIT_MS))
    }

    /// Refuses a field that the operation would have to ignore.
    pub(crate) fn check(&self, operation: Operation) -> Result<()> {
        let fields = [
            ("text", self.text.is_some(), operation == Operation::Search),
            ("vector", self.vector.is_some(), operation == Operation::Search),
            ("space", self.space.is_some(), self.vector.is_some()),
            ("any", self.any, self.text.is_some()),
            ("exact", self.exact, self.vector.is_some()),
            ("newest_first", self.newest_first.is_some(), operation == Operation::List),
            ("keys", self.keys.is_some(), operation == Operation::Get),
            ("cursor", self.cursor.is_some(), operation == Operation::List),
            ("limit", self.limit.is_some(), operation != Operation::Get),
        ];
        if let Some((name, ..)) = fields.iter().find(|(_, is_given, applies)| *is_given && !applies) {
            let cause = format!("`{name}` has no meaning in this {}", operation.name());
            return Err(Failure::invalid(cause, "leave it out"));
        }
        if !(1..=MAX_LIMIT).contains(&self.limit()) {
            let mend = format!("choose between 1 and {MAX_LIMIT}");
            return Err(Failure::invalid(format!("`limit` is {}", self.limit()), mend));
        }
        match (operation, self.at, self.at_least) {
            (_, Some(..0), _) | (_, _, Some(..0)) => {
                Err(Failure::invalid("a watermark is negative", "give one that an answer has carried"))
            }
            (_, Some(at), Some(at_least)) if at < at_least => {
                Err(Failure::invalid("`at` is below `at_least`", "leave one of them out"))
            }
            (Operation::Search, ..) if self.text.is_none() && self.vector.is_none() => {
                Err(Failure::invalid("there is nothing to search for", "give `text`, `vector` or both"))
            }
            (Operation::Get, ..) if self.keys.is_none() => {
                Err(Failure::invalid("there are no keys", "give `keys`"))
            }
            _ => Ok(()),
        }
    }
}
