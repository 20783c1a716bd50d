//! A load's chunk that the reader publishes straight from a range of the table, with no outbox row.

use std::sync::Arc;

use tidemark_connect::postgres::KeyBound;
use tidemark_connect::{Result, failpoint};
use tidemark_control::Store;
use tidemark_rules::Seq;
use tokio::sync::oneshot;

use crate::plan::Plan;

/// What the loader asks of the reader. One that is dropped is declined, and the loader then queues its keys.
pub struct Scan {
    pub plan: Arc<Plan>,
    /// The stream's place in the plan.
    pub stream: usize,
    /// The condition on the rows of the partition that is loaded.
    pub partition: Option<String>,
    pub range: (KeyBound, KeyBound),
    /// In the range, when it was chosen.
    pub rows: usize,
    /// Is told the watermark of the batch that has the chunk.
    pub taken: oneshot::Sender<Seq>,
}

/// A scan, and the seqs that its rows will get.
pub struct Reservation {
    pub scan: Scan,
    /// In rising order, and never empty.
    pub seqs: Vec<Seq>,
    /// The run of the server that gave them. Another may give them out again.
    incarnation: Option<String>,
}

impl Reservation {
    pub async fn draw(store: &Store, scan: Scan) -> Result<Self> {
        // Rows may be inserted into the range before it is read.
        let count = scan.rows + scan.rows / 64 + 1;
        let (seqs, incarnation) = store.draw(&scan.plan.survey.outbox, count).await?;
        failpoint("after_reservation");
        Ok(Self { scan, seqs, incarnation })
    }

    pub fn last(&self) -> Seq {
        self.seqs[self.seqs.len() - 1]
    }

    pub fn holds_in(&self, plan: &Arc<Plan>, incarnation: &str) -> bool {
        Arc::ptr_eq(plan, &self.scan.plan) && self.incarnation.as_deref() == Some(incarnation)
    }
}
