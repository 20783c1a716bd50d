//! Runs the product as its operator would: the file, the grants, the commands and the stages.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;

use super::failure::Fault;
use super::file::{self, Entry};
use super::mends::{self, Mend};
use super::oracle::Names;
use super::rights::{self, Grants};
use super::step::Stream;
use crate::pipeline::Pipeline;
use crate::process::{Finished, Process, tail};

/// Far above what any command takes on tables this small. `wait` has a timeout of its own.
const COMMAND_LIMIT: Duration = Duration::from_secs(120);

pub struct Operator<'a> {
    pub pipeline: Pipeline,
    pub entries: Vec<Entry>,
    pub names: Names,
    /// The commands since the verdict was last whole, with their errors.
    pub transcript: String,
    grants: &'a Grants,
    stages: Vec<(&'static str, Process)>,
    has_run_init: bool,
    has_archived: bool,
}

impl<'a> Operator<'a> {
    pub fn new(pipeline: Pipeline, grants: &'a Grants) -> Self {
        let (entries, names, transcript, stages) = Default::default();
        Self {
            pipeline,
            entries,
            names,
            transcript,
            grants,
            stages,
            has_run_init: false,
            has_archived: false,
        }
    }

    fn start(&self, part: &str, arguments: &str) -> Result<Process> {
        let role = rights::role(&self.pipeline.name, part);
        self.pipeline.start_with(arguments, &[("TIDEMARK_POSTGRES_USER", &role)])
    }

    pub async fn run(&self, arguments: &str) -> Result<Finished> {
        let sets_up = arguments.starts_with("init") || arguments.starts_with("uninstall");
        let process = self.start(if sets_up { "init" } else { "upkeep" }, arguments)?;
        if arguments.starts_with("wait") {
            return process.finish().await;
        }
        let hang = || Fault::Refusal.with(format!("{}$ tidemark {arguments}\nIt hangs.", self.transcript));
        tokio::time::timeout(COMMAND_LIMIT, process.finish()).await.map_err(|_| hang())?
    }

    /// Says whether there was such a table.
    pub async fn add(&mut self, stream: &Stream) -> Result<bool> {
        self.has_archived |= stream.archive;
        let entry = Entry::new(&self.pipeline.postgres, stream.clone()).await?;
        Ok(entry.map(|entry| self.entries.push(entry)).is_some())
    }

    /// Follows renames and drops in the file, and says whether that changed its text.
    pub async fn correct_file(&mut self) -> Result<bool> {
        let before = file::text(&self.pipeline.name, &self.entries);
        for entry in std::mem::take(&mut self.entries) {
            self.entries.extend(entry.corrected(&self.pipeline.postgres, &self.names).await?);
        }
        let after = file::text(&self.pipeline.name, &self.entries);
        self.pipeline.write_file(&after)?;
        Ok(after != before)
    }

    /// Gives the documented rights on each stream's table and view, which a migration may have lost.
    pub async fn grant(&self) -> Result<()> {
        let Pipeline { name, postgres, .. } = &self.pipeline;
        postgres.batch_execute(&self.grants.for_table(name, super::bystander::TABLE)).await?;
        for entry in &self.entries {
            let Some((table, read)) = entry.relations(postgres).await? else { continue };
            let grants = [table, read].map(|relation| self.grants.for_table(name, &relation.name));
            postgres.batch_execute(&grants.concat()).await?;
        }
        Ok(())
    }

    /// Sets up the streams that were added, and starts the stages if these are the first.
    pub async fn init(&mut self) -> Result<()> {
        self.correct_file().await?;
        self.grant().await?;
        self.has_run_init = true;
        self.obey(Mend::init()).await?;
        if self.stages.is_empty() {
            self.pipeline.postgres.batch_execute(&self.grants.after_init(&self.pipeline.name)).await?;
            for stage in ["produce", "sink", "reconcile"] {
                self.stages.push((stage, self.start(stage, stage)?));
            }
        }
        Ok(())
    }

    /// Runs the mend, and while that fails, what its error names in turn.
    pub async fn obey(&mut self, mend: Mend) -> Result<()> {
        let (mut named, mut tried) = (vec![mend], Vec::new());
        while let Some(mend) = named.into_iter().find(|mend| !tried.contains(mend)) {
            match self.attempt(&mend).await? {
                Ok(()) => return Ok(()),
                Err(error) => named = mends::in_text(&error),
            }
            tried.push(mend);
        }
        bail!(Fault::Refusal.with(&self.transcript))
    }

    async fn attempt(&mut self, mend: &Mend) -> Result<Result<(), String>> {
        let arguments = match mend {
            Mend::Command(arguments) => arguments,
            Mend::Sql(sql) => {
                let outcome = self.pipeline.postgres.batch_execute(sql).await;
                self.transcript += &format!("{sql}: {outcome:?}\n");
                return Ok(outcome.map_err(|error| error.to_string()));
            }
        };
        let Finished { code, stderr, .. } = self.run(arguments).await?;
        self.transcript += &format!("$ tidemark {arguments}\n{stderr}");
        match code {
            Some(0) if arguments.starts_with("init") => self.names.forget_renames(),
            Some(0) => {}
            // A pass fails over differences even once it has repaired them, so the next verdict decides.
            Some(_) if arguments.starts_with("reconcile") => {}
            _ => return Ok(Err(stderr)),
        }
        Ok(Ok(()))
    }

    pub fn require_running(&self) -> Result<()> {
        match self.stages.iter().find(|(_, process)| process.has_ended()) {
            Some((stage, process)) => {
                bail!(Fault::StageEnded.with(format!("{stage}: {}", tail(&process.log()?))))
            }
            None => Ok(()),
        }
    }

    pub fn logs(&self) -> Result<String> {
        self.stages.iter().map(|(stage, process)| Ok(format!("{stage}:\n{}\n", process.log()?))).collect()
    }

    pub async fn uninstall(&mut self) -> Result<()> {
        // One that has ended already is reported by `require_running`.
        join_all(self.stages.drain(..).map(|(_, process)| process.stop())).await;
        if self.has_run_init {
            let finished = self
                .run(if self.has_archived {
                    "uninstall --drop-data --drop-archive"
                } else {
                    "uninstall --drop-data"
                })
                .await?;
            if finished.code != Some(0) {
                bail!(Fault::Refusal.with(format!("$ tidemark uninstall --drop-data\n{}", finished.stderr)));
            }
        }
        Ok(())
    }
}
