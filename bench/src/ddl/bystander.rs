//! A stream whose table no step touches. Whatever is done to the others, its changes must arrive with no command.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::failure::Fault;
use crate::pipeline::Pipeline;

pub const TABLE: &str = "public.bystander";
pub const STREAM: &str = "\n[[stream]]\nname = \"bystander\"\ntable = \"public.bystander\"\n";

pub async fn require_flowing(pipeline: &Pipeline, patience: Duration) -> Result<()> {
    let insert = format!("INSERT INTO {TABLE} SELECT count(*) + 1 FROM {TABLE} RETURNING id");
    let id: i64 = pipeline.postgres.query_one(&insert, &[]).await?.get(0);
    let (copied, began) =
        (format!("SELECT count() FROM {}.bystander WHERE id = {id}", pipeline.name), Instant::now());
    while !pipeline.clickhouse(&copied).await.is_ok_and(|count| count.trim() == "1") {
        if began.elapsed() > patience {
            bail!(Fault::HoldsAnother.with(format!("a row of {TABLE} has not arrived after {patience:?}")));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
