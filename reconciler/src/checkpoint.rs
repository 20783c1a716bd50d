//! Lets a full pass carry on after an interruption, and records how one ended.

use serde::{Deserialize, Serialize};
use tidemark_connect::Result;
use tidemark_connect::clickhouse::Hole;
use tidemark_control::passes::{Leftover, REPAIR};
use tidemark_schemas::binding::Problem;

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
    pub async fn checkpoint(&self, runner: &str) -> Result<Option<Checkpoint>> {
        self.store.checkpoint(self.binding().name(), runner).await
    }

    pub async fn save_checkpoint(&self, runner: &str, checkpoint: Option<&Checkpoint>) -> Result<()> {
        self.store.save_checkpoint(self.binding().name(), runner, checkpoint).await
    }

    /// Records a full pass that reached its end. One that left nothing unmended closes the holes and
    /// the resyncs that it began with.
    pub async fn conclude(
        &self,
        premise: &Premise,
        report: &StreamReport,
        brake: Option<Problem>,
    ) -> Result<()> {
        let unmended = report.unmended();
        let left = || Problem::new(format!("the last full pass left {unmended} rows that differ"), REPAIR);
        let is_braked = brake.is_some();
        let leftover =
            brake.or_else(|| (unmended > 0).then(left)).map(|problem| Leftover { problem, is_braked });
        if leftover.is_none() {
            self.close_holes(&premise.holes).await?;
        }
        let verified = (leftover.is_none() && report.parked == 0).then(|| report.watermark.unwrap_or(0));
        let transaction = self.store.begin().await?;
        transaction.conclude_pass(&self.binding().schema, leftover.as_ref(), verified).await?;
        if leftover.is_none() {
            transaction.settle_resyncs(premise.resyncs.clone()).await?;
        }
        transaction.commit().await
    }
}
