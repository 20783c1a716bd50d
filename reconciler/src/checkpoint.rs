//! Lets a full pass carry on after an interruption, and records how one ended.

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use tidemark_connect::Result;
use tidemark_connect::clickhouse::Hole;

use crate::report::StreamReport;
use crate::subject::Subject;
use crate::walk::Position;

/// What was true when a pass began. A pass settles only what was owed by then, and is resumed only while all of
/// this still holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Premise {
    pub table_uuid: String,
    pub schema: (u32, u32),
    pub resyncs: Vec<i64>,
    pub holes: Vec<Hole>,
    pub repair: bool,
    pub brake: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub premise: Premise,
    pub position: Position,
    pub report: StreamReport,
}

impl Subject<'_> {
    /// One that cannot be read only costs a fresh start.
    pub async fn checkpoint(&self, runner: &str) -> Result<Option<Checkpoint>> {
        let sql = format!("SELECT passes -> $2 FROM {}.streams WHERE name = $1", self.store.schema);
        let stored: Option<Json> = self.store.one(&sql, &[&self.binding().name(), &runner]).await?.get(0);
        Ok(stored.and_then(|stored| serde_json::from_str(stored.as_str()?).ok()))
    }

    pub async fn save_checkpoint(&self, runner: &str, checkpoint: Option<&Checkpoint>) -> Result<()> {
        let sql = format!(
            "UPDATE {}.streams SET passes = passes || jsonb_build_object($2, $3) WHERE name = $1",
            self.store.schema
        );
        // As text, because jsonb refuses the NUL that a damaged key may hold.
        let text = checkpoint.map(|checkpoint| json!(checkpoint).to_string());
        self.store.query(&sql, &[&self.binding().name(), &runner, &text.as_deref()]).await.map(drop)
    }

    /// Records a full pass that reached its end or the brake. One that left nothing unmended closes the holes and
    /// the resyncs that it began with.
    pub async fn conclude(&self, premise: &Premise, report: &StreamReport) -> Result<()> {
        let (store, schema, stream) = (&self.store, &self.store.schema, self.binding().name());
        let unmended = report.unmended();
        let left = (unmended > 0).then(|| format!("the last full pass left {unmended} rows that differ; run `tidemark reconcile --once --repair`"));
        let finding = report.braked.clone().or(left);
        if finding.is_none() {
            self.close_holes(&premise.holes).await?;
            store
                .query(&format!("DELETE FROM {schema}.resyncs WHERE id = ANY ($1)"), &[&premise.resyncs])
                .await?;
        }
        let sql = format!(
            "UPDATE {schema}.streams SET finding = $2, verified = CASE WHEN $3 THEN $4 ELSE verified END, \
             verified_at = CASE WHEN $3 THEN now() ELSE verified_at END WHERE name = $1"
        );
        let is_clean = finding.is_none() && report.parked == 0;
        store
            .query(&sql, &[&stream, &finding.as_deref(), &is_clean, &report.watermark.unwrap_or(0)])
            .await
            .map(drop)
    }
}
