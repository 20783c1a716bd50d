//! The streams that are paused, and those that the leader has suspended. [`tidemark_rules::suspension`] has the rules.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use tidemark_connect::suspension::Trouble;
use tidemark_connect::{Error, Result};
use tidemark_rules::suspension::{Cause, Hold};
use tidemark_schemas::binding::Problem;

use crate::store::{Store, Transaction, from_json};
use crate::streams::StreamState;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspension {
    /// `None` while the stream catches up.
    pub trouble: Option<Trouble>,
    pub hold: Hold,
    pub kept_bytes: u64,
    /// Its keys were too many and are forgotten, so it is rebuilt when it resumes.
    pub has_overflowed: bool,
}

/// By stream.
#[derive(Clone, Debug, Default)]
pub struct Suspensions {
    pub paused: BTreeMap<String, Trouble>,
    pub recorded: BTreeMap<String, Suspension>,
}

impl Suspensions {
    /// A pause counts from the command, and not from when the leader learns of it.
    pub fn trouble(&self, stream: &str) -> Option<&Trouble> {
        let recorded = self.recorded.get(stream).and_then(|suspension| suspension.trouble.as_ref());
        self.paused.get(stream).or(recorded.filter(|trouble| trouble.cause != Cause::Paused))
    }
}

impl Store {
    pub async fn suspensions(&self) -> Result<Suspensions> {
        let sql = format!(
            "SELECT name, (extract(epoch FROM paused_at) * 1000)::int8, suspension FROM {}.streams \
             WHERE paused_at IS NOT NULL OR suspension IS NOT NULL",
            self.schema
        );
        let mut found = Suspensions::default();
        for row in self.query(&sql, &[]).await? {
            let name: String = row.get(0);
            if let Some(since) = row.get(1) {
                let problem = Problem::new("it is paused", format!("run `tidemark resume {name}`"));
                found.paused.insert(name.clone(), Trouble { since, ..Trouble::new(Cause::Paused, problem) });
            }
            if let Some(suspension) = row.get::<_, Option<Json>>(2) {
                found.recorded.insert(name, from_json(suspension)?);
            }
        }
        Ok(found)
    }

    /// Says whether that changed anything.
    pub async fn set_paused(&self, stream: &str, is_paused: bool) -> Result<bool> {
        let sql = format!(
            "UPDATE {}.streams SET paused_at = CASE WHEN $2 THEN now() END, revision = revision + 1 \
             WHERE name = $1 AND (paused_at IS NULL) = $2 RETURNING true",
            self.schema
        );
        Ok(self.optional(&sql, &[&stream, &is_paused]).await?.is_some())
    }
}

impl Transaction<'_> {
    /// Also holds the stream's row, so that no new generation starts before this transaction ends. It must be committed
    /// through the lease.
    pub async fn record_suspension(
        &self,
        stream: &StreamState,
        suspension: Option<&Suspension>,
    ) -> Result<()> {
        let sql = format!(
            "UPDATE {}.streams SET suspension = $3 WHERE name = $1 AND revision = $2 RETURNING true",
            self.schema
        );
        let (name, suspension) = (stream.binding.name(), suspension.map(|suspension| json!(suspension)));
        let row = self.optional(&sql, &[&name, &stream.revision, &suspension]).await?;
        row.map(drop).ok_or_else(|| Error::changed(format!("stream {name} has changed")))
    }
}
