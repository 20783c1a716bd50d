//! The servers that `./dev` started for this run.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::pipeline::{connect, variable};
use crate::process::{SERVER_SCRIPT, succeed};

fn folder(name: &str) -> Result<PathBuf> {
    Ok(Path::new(&variable("TIDEMARK_DEV_SERVERS")?).join(name))
}

pub fn pid(kind: &str) -> Result<u32> {
    let file = folder(kind)?.join("pid");
    Ok(std::fs::read_to_string(&file).with_context(|| file.display().to_string())?.trim().parse()?)
}

/// Runs `scripts/server` on the folders of these names, and returns the address that it prints.
pub async fn control(kind: &str, action: &str, folders: &[&str]) -> Result<String> {
    let mut command = Command::new(SERVER_SCRIPT);
    command.args([kind, action]);
    for name in folders {
        command.arg(folder(name)?);
    }
    Ok(succeed(&format!("{action} {kind}"), &mut command).await?.stdout.trim().to_owned())
}

/// Starts the PostgreSQL of this name with that level, and returns its URL. A change ends every connection.
pub async fn postgres_with_wal_level(name: &str, level: &str) -> Result<String> {
    let url = control("postgres", "start", &[name]).await?;
    let server = connect(&url).await?;
    if server.query_one("SHOW wal_level", &[]).await?.get::<_, &str>(0) != level {
        server.batch_execute(&format!("ALTER SYSTEM SET wal_level = {level}")).await?;
        control("postgres", "stop", &[name]).await?;
        control("postgres", "start", &[name]).await?;
    }
    Ok(url)
}
