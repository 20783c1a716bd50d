//! Runs `examples/chat`, which tells its own story and checks it.

use std::process::Command;

use anyhow::Result;

use crate::output::{during, indented};
use crate::pipeline::Pipeline;
use crate::process::Process;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/chat/demo.py");

pub async fn run(meaning: bool) -> Result<()> {
    let pipeline = Pipeline::create("chat").await?;
    let mut command = Command::new("python3");
    command.arg(SCRIPT).args(meaning.then_some("--meaning"));
    command.env("TIDEMARK_POSTGRES_URL", &pipeline.postgres_url);
    let script = Process::spawn("examples/chat/demo.py".to_owned(), &mut command)?;
    indented(during("filling and searching", script.finish()).await?.with_code(&[0])?.stdout);
    Ok(())
}
