//! A child process, which is killed when it is dropped.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value as Json;
use tempfile::NamedTempFile;

use crate::usage::{self, Usage};

pub const SERVER_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/server");

const POLL: Duration = Duration::from_millis(10);
const STOP_PATIENCE: Duration = Duration::from_secs(60);
/// How much of a failed command's output an error quotes.
const QUOTED_LINES: usize = 20;

pub struct Process {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

pub struct Finished {
    name: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub usage: Usage,
}

impl Process {
    pub fn spawn(name: String, command: &mut Command) -> Result<Self> {
        let (stdout, stderr) = (NamedTempFile::new()?, NamedTempFile::new()?);
        let child = command.stdin(Stdio::null()).stdout(stdout.reopen()?).stderr(stderr.reopen()?).spawn();
        Ok(Self { child: child.with_context(|| format!("cannot start `{name}`"))?, name, stdout, stderr })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> Result<String> {
        read(&self.stderr)
    }

    /// Does not reap it, so its CPU time can still be read.
    pub fn has_ended(&self) -> bool {
        usage::is_zombie(self.id())
    }

    pub fn usage(&self) -> Result<Usage> {
        ensure!(!self.has_ended(), "`{}` has stopped:\n{}", self.name, tail(&read(&self.stderr)?));
        Ok(Usage::of(self.id()))
    }

    pub async fn finish(mut self) -> Result<Finished> {
        // The peak of memory is gone once the process has ended, so it is read all along.
        let mut peak_bytes = 0;
        while !self.has_ended() {
            peak_bytes = peak_bytes.max(Usage::of(self.id()).peak_bytes);
            tokio::time::sleep(POLL).await;
        }
        let usage = Usage { peak_bytes, ..Usage::of(self.id()) };
        let code = self.child.wait()?.code();
        let (stdout, stderr) = (read(&self.stdout)?, read(&self.stderr)?);
        Ok(Finished { name: self.name.clone(), code, stdout, stderr, usage })
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.id().try_into()?), signal)?)
    }

    /// Sends SIGTERM, and requires a clean exit.
    pub async fn stop(self) -> Result<()> {
        self.signal(Signal::SIGTERM)?;
        let late = format!("`{}` did not stop on SIGTERM", self.name);
        tokio::time::timeout(STOP_PATIENCE, self.finish()).await.context(late)??.with_code(&[0]).map(drop)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Finished {
    pub fn with_code(self, expected: &[i32]) -> Result<Self> {
        ensure!(
            self.code.is_some_and(|code| expected.contains(&code)),
            "`{}` ended with {}, where {expected:?} was expected:\n{}",
            self.name,
            self.code.map_or("a signal".to_owned(), |code| format!("code {code}")),
            tail(&format!("{}{}", self.stdout, self.stderr))
        );
        Ok(self)
    }

    pub fn json(&self) -> Result<Json> {
        serde_json::from_str(&self.stdout)
            .with_context(|| format!("`{}` printed no JSON:\n{}", self.name, tail(&self.stderr)))
    }
}

/// Does `work`, and fails at once if one of `processes` stops.
pub async fn beside<T>(processes: &[&Process], work: impl Future<Output = Result<T>>) -> Result<T> {
    let watch = async {
        loop {
            processes.iter().try_for_each(|process| process.usage().map(drop))?;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::select! {
        outcome = work => outcome,
        stopped = watch => stopped,
    }
}

/// Runs a program to its end, which must be a clean one.
pub async fn succeed(name: &str, command: &mut Command) -> Result<Finished> {
    Process::spawn(name.to_owned(), command)?.finish().await?.with_code(&[0])
}

fn read(file: &NamedTempFile) -> Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(file.path())?).into_owned())
}

pub fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n")
}
