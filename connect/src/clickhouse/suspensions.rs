//! What the sinks say of the streams that they have suspended.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use tidemark_rules::suspension::Cause;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::clickhouse::suspensions::{TABLE, standing};

use super::ClickHouse;
use super::books::or_empty;
use crate::Result;
use crate::suspension::Trouble;

impl ClickHouse {
    /// `sink` is the same for all of one process's notes. `None` takes one back.
    pub async fn note_suspensions(&self, sink: &str, notes: &[(&str, Option<&Trouble>)]) -> Result<()> {
        let row = |(stream, trouble): &(&str, Option<&Trouble>)| match trouble {
            Some(Trouble { cause, problem, blocker, since }) => json!({
                "stream": stream, "sink": sink, "cause": cause, "reason": cause.reason(),
                "problem": problem.cause, "mend": problem.mend, "blocker": blocker, "since": since,
            }),
            None => json!({"stream": stream, "sink": sink}),
        };
        self.append(TABLE, &notes.iter().map(row).collect::<Vec<_>>()).await
    }

    /// By stream, the oldest.
    pub async fn suspensions(&self) -> Result<BTreeMap<String, Trouble>> {
        #[derive(Deserialize)]
        struct Note {
            stream: String,
            cause: Cause,
            problem: String,
            mend: String,
            blocker: Option<String>,
            since: i64,
        }
        let sql = format!(
            "SELECT stream, cause, problem, mend, blocker, since FROM {} ORDER BY since DESC",
            standing(&self.names)
        );
        let trouble = |Note { stream, cause, problem, mend, blocker, since }| {
            (stream, Trouble { cause, problem: Problem::new(problem, mend), blocker, since })
        };
        Ok(or_empty(self.rows(&sql).await)?.into_iter().map(trouble).collect())
    }
}
