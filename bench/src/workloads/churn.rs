//! Whether the outbox stays small and quick: a narrow table is updated as fast as one writer can, with the
//! pipeline running.

use std::time::Instant;

use anyhow::Result;

use crate::harness::dataset::{Dataset, TABLE};
use crate::harness::figures::{Bound, Figures, Table};
use crate::harness::topics::until;
use crate::output::{count, during};
use crate::process::beside;

const OUTBOX: Table = Table { title: "The outbox under churn", shows_spread: true };
const SIZE: &str = "MB";
const POLL: &str = "Poll, ms";
const KEYS: u64 = 20_000;
const TRANSACTION_ROWS: u64 = 1000;
const TIMES: u64 = 20;
/// The file grows by whole runs of pages, and a poll's time is noisy.
const ALIKE: Bound = Bound::AtMost(1.25);

async fn write(dataset: &Dataset, changes: u64) -> Result<()> {
    let update = format!(
        "DO $$ BEGIN FOR t IN 0..{} - 1 LOOP
             SET LOCAL synchronous_commit = off;
             UPDATE {TABLE} SET revision = revision + 1
              WHERE id BETWEEN t::bigint * {TRANSACTION_ROWS} % {KEYS} + 1 AND t::bigint * {TRANSACTION_ROWS} % {KEYS} + {TRANSACTION_ROWS};
             COMMIT;
         END LOOP; END $$",
        changes / TRANSACTION_ROWS
    );
    dataset.pipeline.postgres.batch_execute(&update).await?;
    dataset.pipeline.served().await
}

/// Looks once the outbox is trimmed. The poll asks for the head and the page, as the producer does.
async fn look(dataset: &Dataset, row: &str, figures: &mut Figures) -> Result<()> {
    let (postgres, outbox) = (&dataset.pipeline.postgres, dataset.pipeline.outbox());
    let trimmed = format!("SELECT trimmed = intent, intent FROM tidemark_{}.pipeline", dataset.pipeline.name);
    until("the outbox was trimmed", async || Ok(postgres.query_one(&trimmed, &[]).await?.get(0))).await?;
    let watermark: i64 = postgres.query_one(&trimmed, &[]).await?.get(1);
    let above = format!("FROM {outbox} WHERE seq > (SELECT {watermark}::int8)");
    let poll = format!("SELECT max(seq) {above}; SELECT * {above} ORDER BY seq LIMIT (SELECT 20000)");
    const POLLS: u32 = 500;
    for _ in 0..9 {
        let began = Instant::now();
        for _ in 0..POLLS {
            postgres.batch_execute(&poll).await?;
        }
        figures.record(OUTBOX, row, POLL, (began.elapsed() / POLLS).as_secs_f64() * 1000.0);
    }
    let size = format!("SELECT pg_total_relation_size('{outbox}')::float8 / 1e6");
    figures.record(OUTBOX, row, SIZE, postgres.query_one(&size, &[]).await?.get(0));
    Ok(())
}

pub async fn run(first: u64, figures: &mut Figures) -> Result<()> {
    let create = format!(
        "CREATE TABLE {TABLE} (id bigint PRIMARY KEY, revision int NOT NULL) WITH (fillfactor = 40);
         INSERT INTO {TABLE} SELECT n, 0 FROM generate_series(1, {KEYS}) n"
    );
    let dataset = Dataset::with_tables(vec![TABLE.to_owned()], &create).await?;
    dataset.capture("").await?;
    let stages = dataset.pipeline.start_stages()?;
    dataset.pipeline.wait(&stages).await?;
    let [early, late] = [first, first * TIMES].map(|changes| format!("After {} changes", count(changes)));
    for (row, changes) in [(&early, first), (&late, first * (TIMES - 1))] {
        during("churning", beside(&[&stages.producer, &stages.sink], write(&dataset, changes))).await?;
        dataset.require_equal().await?;
        look(&dataset, row, figures).await?;
    }
    stages.stop().await?;
    for (what, column) in [("the outbox's size", SIZE), ("a poll's time", POLL)] {
        let growth = figures.median(OUTBOX, &late, column) / figures.median(OUTBOX, &early, column);
        figures.target(format_args!("Churn: {what} at the end, times that early on"), growth, ALIKE);
    }
    dataset.discard().await
}
