//! The first load: every existing row is queued, published and stored.

use anyhow::Result;

use super::dataset::Dataset;
use super::meter::{Measurement, catch_up};

pub async fn run(dataset: &Dataset) -> Result<Measurement> {
    catch_up(dataset, "loading").await
}
