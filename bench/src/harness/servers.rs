//! The servers that `./dev` started for this run.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::pipeline::{connect, variable};
use crate::process::{SERVER_SCRIPT, succeed};

pub fn folder(kind: &str) -> Result<PathBuf> {
    Ok(Path::new(&variable("TIDEMARK_DEV_SERVERS")?).join(kind))
}

pub fn pid(kind: &str) -> Result<u32> {
    let file = folder(kind)?.join("pid");
    Ok(std::fs::read_to_string(&file).with_context(|| file.display().to_string())?.trim().parse()?)
}

/// Runs `scripts/server`, and returns the address that it prints.
pub async fn control(kind: &str, action: &str, other: Option<&str>) -> Result<String> {
    let mut command = Command::new(SERVER_SCRIPT);
    command.args([kind, action]).arg(folder(kind)?).args(other.map(folder).transpose()?);
    Ok(succeed(&format!("{action} {kind}"), &mut command).await?.stdout.trim().to_owned())
}

/// Restarts PostgreSQL if it has another level, which ends every connection.
pub async fn set_wal_level(level: &str) -> Result<()> {
    let server = connect(&variable("TIDEMARK_POSTGRES_URL")?).await?;
    if server.query_one("SHOW wal_level", &[]).await?.get::<_, &str>(0) != level {
        server.batch_execute(&format!("ALTER SYSTEM SET wal_level = {level}")).await?;
        control("postgres", "stop", None).await?;
        control("postgres", "start", None).await?;
    }
    Ok(())
}
