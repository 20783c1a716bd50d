//! The leader's heartbeats as the sinks have stored them, and the verdicts that ClickHouse's readers get from those.

use serde::{Deserialize, Serialize};
use serde_json::json;
use tidemark_rules::ownership::{Beat, ServerRun};
use tidemark_rules::verdict::{Reason, State};
use tidemark_schemas::clickhouse::ddl::SERVED_VIEW;
use tidemark_schemas::clickhouse::heartbeats::TABLE;

use super::books::or_empty;
use super::{ClickHouse, Table};
use crate::Result;

/// What one heartbeat says of one table. Times are milliseconds.
#[derive(Clone, Debug, Serialize)]
pub struct HeartbeatRow {
    pub stream: String,
    pub table_uuid: String,
    pub is_served: u8,
    pub observed_at: i64,
    /// How long it counts for.
    pub fresh_for: i64,
    pub server: ServerRun,
    pub reasons: Vec<Reason>,
}

/// A row of `_tidemark_served`.
#[derive(Clone, Debug, Deserialize)]
pub struct Recorded {
    pub stream: String,
    pub verdict: State,
    pub reasons: Vec<Reason>,
    pub as_of_millis: Option<i64>,
}

impl ClickHouse {
    pub async fn write_heartbeats(&self, rows: &[HeartbeatRow]) -> Result<()> {
        self.append(TABLE, rows).await
    }

    /// Lists the streams that a pattern asks for and that are not set up, in the row of no table.
    pub async fn write_uncaptured(&self, observed_at: i64, streams: &[String]) -> Result<()> {
        self.append(TABLE, &[json!({"table_uuid": "", "observed_at": observed_at, "reasons": streams})]).await
    }

    /// Has readers learn at once, and not when its last heartbeat runs out, why nothing feeds these tables.
    pub async fn mark_unfed(&self, tables: impl IntoIterator<Item = &Table>, reason: Reason) -> Result<()> {
        let row =
            |table: &Table| json!({"stream": table.stream(), "table_uuid": table.uuid, "reasons": [reason]});
        let rows: Vec<_> = tables.into_iter().map(row).collect();
        self.append(TABLE, &rows).await
    }

    pub async fn last_beat(&self) -> Result<Option<Beat>> {
        let sql = format!(
            "SELECT server, observed_at FROM {} WHERE server != 0 ORDER BY version DESC LIMIT 1",
            self.table(TABLE)
        );
        Ok(or_empty(self.rows(&sql).await)?.pop())
    }

    /// Of the streams that have anything served.
    pub async fn recorded_verdicts(&self) -> Result<Vec<Recorded>> {
        let sql = format!(
            "SELECT stream, verdict, reasons, toUnixTimestamp64Milli(as_of) AS as_of_millis FROM {}",
            self.table(SERVED_VIEW)
        );
        or_empty(self.rows(&sql).await)
    }
}
