//! A first load of ten times the rows, between two of the usual size.

use anyhow::Result;

use crate::harness::dataset::{Dataset, KeyType};
use crate::harness::figures::{Bound, Figures};

const USUAL: &str = "First load, two processes";
const LARGE: &str = "First load of ten times the rows";

pub async fn run(rows: u64, figures: &mut Figures) -> Result<()> {
    for (row, rows) in [(USUAL, rows), (LARGE, rows * 10), (USUAL, rows)] {
        let dataset = Dataset::filled(KeyType::Bigint, rows).await?;
        dataset.capture("").await?;
        figures.record_work(row, rows, &dataset.catch_up().await?);
        dataset.discard().await?;
    }
    let slowing = figures.rate(USUAL) / figures.rate(LARGE);
    figures.target(format_args!("{LARGE}: time for each row, times the usual"), slowing, Bound::AtMost(1.2));
    let largest = figures.largest_stage(&[USUAL, LARGE]);
    figures.target(format_args!("{LARGE}: MB in the largest stage"), largest, Bound::AtMost(100.0));
    Ok(())
}
