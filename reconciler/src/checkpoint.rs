//! Lets a full pass carry on after an interruption, and records how one ended.

use serde::{Deserialize, Serialize};
use tidemark_connect::Result;
use tidemark_connect::clickhouse::Hole;
use tidemark_control::Transaction;
use tidemark_control::passes::{Leftover, REPAIR};
use tidemark_rules::Seq;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::stream::StreamSchema;

use crate::report::StreamReport;
use crate::subject::Subject;
use crate::walk::Position;

/// What was true when a pass began. A pass settles only what was owed by then, and is resumed only while all of
/// this still holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Premise {
    pub table_uuid: String,
    pub schema: (u32, u32),
    /// A rewrite moves the rows among the pages.
    pub files: Vec<u32>,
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

/// What is recorded of a full pass that reached its end.
pub struct Ending<'a> {
    schema: &'a StreamSchema,
    runner: &'static str,
    leftover: Option<Leftover>,
    verified: Option<Seq>,
    resyncs: Vec<i64>,
}

impl Ending<'_> {
    pub async fn record(self, transaction: &Transaction<'_>) -> Result<()> {
        transaction.conclude_pass(self.schema, self.runner, self.leftover.as_ref(), self.verified).await?;
        if self.leftover.is_none() && !self.resyncs.is_empty() {
            transaction.settle_resyncs(self.resyncs).await?;
        }
        Ok(())
    }
}

impl Subject<'_> {
    /// The runner's checkpoint, if it `may_resume` from that. Any other is discarded.
    pub async fn take_up(
        &self,
        runner: &str,
        premise: &Premise,
        may_resume: bool,
    ) -> Result<Option<Checkpoint>> {
        let Some(checkpoint) = self.store.checkpoint::<Checkpoint>(self.binding().name(), runner).await?
        else {
            return Ok(None);
        };
        let digests = checkpoint.position.digests();
        let is_valid = checkpoint.premise == *premise
            && match digests {
                Some(digests) => self.clickhouse.has_digests(digests).await?,
                None => true,
            };
        if is_valid && may_resume {
            return Ok(Some(checkpoint));
        }
        // A valid one may be that of a pass which is still running.
        if let Some(digests) = digests.filter(|_| !is_valid) {
            self.clickhouse.drop_digests(digests).await;
        }
        self.save_checkpoint(runner, None).await.map(|()| None)
    }

    pub async fn save_checkpoint(&self, runner: &str, checkpoint: Option<&Checkpoint>) -> Result<()> {
        self.store.save_checkpoint(self.binding().name(), runner, checkpoint).await
    }

    /// A pass that left nothing unmended closes the holes and the resyncs that it began with.
    pub async fn ending(
        &self,
        runner: &'static str,
        premise: Premise,
        report: &StreamReport,
        brake: Option<Problem>,
    ) -> Result<Ending<'_>> {
        let unmended = report.unmended();
        let left = || Problem::new(format!("the last full pass left {unmended} rows that differ"), REPAIR);
        let is_braked = brake.is_some();
        let leftover =
            brake.or_else(|| (unmended > 0).then(left)).map(|problem| Leftover { problem, is_braked });
        if leftover.is_none() {
            self.close_holes(&premise.holes).await?;
        }
        let verified = (leftover.is_none() && report.parked == 0).then(|| report.watermark.unwrap_or(0));
        Ok(Ending { schema: &self.binding().schema, runner, leftover, verified, resyncs: premise.resyncs })
    }
}
