//! Two producers and two sinks. Only a fault ends one, and only that fault starts it again.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use tokio::sync::{Mutex, MutexGuard};

use crate::pipeline::Pipeline;
use crate::process::Process;

pub struct Stage {
    command: &'static str,
    name: String,
    pipeline: Rc<Pipeline>,
    logs: PathBuf,
    process: Option<Process>,
}

impl Stage {
    pub fn new(command: &'static str, number: usize, pipeline: &Rc<Pipeline>, logs: &Path) -> Result<Self> {
        let (name, pipeline, logs) = (format!("{command}-{number}"), pipeline.clone(), logs.to_owned());
        let mut stage = Self { command, name, pipeline, logs, process: None };
        stage.start()?;
        Ok(stage)
    }

    pub fn start(&mut self) -> Result<()> {
        self.process = Some(self.pipeline.start(self.command)?);
        Ok(())
    }

    /// Fails if it has exited by itself.
    pub fn process(&self) -> Result<&Process> {
        let process = self.process.as_ref().with_context(|| format!("{} is not running", self.name))?;
        process.usage().map(|_| process)
    }

    /// Returns once it has gone.
    pub async fn end(&mut self, signal: Signal) -> Result<()> {
        self.process()?.signal(signal)?;
        let Some(process) = self.process.take() else { return Ok(()) };
        super::append(&self.logs, &self.name, process.finish().await?.stderr.as_bytes());
        Ok(())
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let log = self.process.as_ref().and_then(|process| process.log().ok());
        super::append(&self.logs, &self.name, log.unwrap_or_default().as_bytes());
    }
}

/// A fault holds the lock of the stage that it injures.
pub struct Stages {
    pub producers: [Mutex<Stage>; 2],
    pub sinks: [Mutex<Stage>; 2],
}

impl Stages {
    pub fn start(pipeline: &Rc<Pipeline>, logs: &Path) -> Result<Self> {
        let stage = |command, number| Stage::new(command, number, pipeline, logs).map(Mutex::new);
        Ok(Self {
            producers: [stage("produce", 1)?, stage("produce", 2)?],
            sinks: [stage("sink", 1)?, stage("sink", 2)?],
        })
    }

    pub fn check_running(&self) -> Result<()> {
        for stage in self.producers.iter().chain(&self.sinks) {
            // One that is locked is being injured.
            if let Ok(stage) = stage.try_lock() {
                stage.process()?;
            }
        }
        Ok(())
    }

    /// The producer that the lease names, or the other one.
    pub async fn producer(&self, leader: &str, leads: bool) -> MutexGuard<'_, Stage> {
        let is_named =
            |stage: &Stage| stage.process().is_ok_and(|it| leader.ends_with(&format!(" {}", it.id())));
        let named =
            self.producers.iter().position(|stage| stage.try_lock().is_ok_and(|stage| is_named(&stage)));
        // If the leader is injured already, it is the other that is about to lead.
        let free = || self.producers.iter().position(|stage| stage.try_lock().is_ok());
        self.producers[named.or_else(free).unwrap_or(0) ^ usize::from(!leads)].lock().await
    }
}
