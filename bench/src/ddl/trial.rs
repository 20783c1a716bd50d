//! One script, played against a pipeline of its own and against a twin database without capture.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};

use super::application::{Application, Outcome};
use super::failure::{Failure, Fault};
use super::operator::Operator;
use super::rights::{self, Grants};
use super::step::{Actor, Step};
use super::verdict::{Check, Checked};
use crate::pipeline::{Pipeline, connect, variable};

pub struct Rig {
    pub binary: PathBuf,
    pub grants: Grants,
    pub patience: Duration,
}

#[derive(Default)]
pub struct Played {
    /// Those that took effect, up to the one that failed.
    pub steps: Vec<Step>,
    pub statements: usize,
    /// Statements that PostgreSQL refused in both databases, each with its message.
    pub refused: Vec<String>,
    /// Checks that ended with an equal copy.
    pub comparisons: usize,
    pub failure: Option<Failure>,
    pub logs: String,
}

pub struct Trial<'a> {
    operator: Operator<'a>,
    captured: Application,
    twin: Application,
    patience: Duration,
    init_is_due: bool,
    disrupted: bool,
    played: Played,
}

impl Rig {
    /// Plays the steps that `script` applies and then a check, and removes all that they made.
    pub async fn play(&self, script: impl AsyncFnOnce(&mut Trial) -> Result<()>) -> Result<Played> {
        static TRIALS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("ddl{}n{}", std::process::id(), TRIALS.fetch_add(1, Ordering::Relaxed));
        let (url, twin) = (variable("TIDEMARK_POSTGRES_URL")?, format!("{name}_twin"));
        let roles: Vec<_> = rights::parts().map(|part| rights::role(&name, part)).collect();

        let pipeline = Pipeline::create_for(&self.binary, &name).await?;
        let server = connect(&url).await?;
        server.batch_execute(&format!("CREATE DATABASE {twin}")).await?;
        let logins: String = roles.iter().map(|role| format!("CREATE ROLE {role} LOGIN;")).collect();
        server.batch_execute(&logins).await?;
        super::oracle::fix_settings(&pipeline.postgres).await?;
        let mut trial = Trial {
            operator: Operator::new(pipeline, &self.grants),
            captured: Application::set_up(&name, &name, &url).await?,
            twin: Application::set_up(&name, &twin, &url).await?,
            patience: self.patience,
            init_is_due: false,
            disrupted: false,
            played: Played::default(),
        };

        let outcome = async {
            script(&mut trial).await?;
            trial.apply(&Step::Check).await
        }
        .await;
        let Trial { mut operator, mut played, .. } = trial;
        played.logs = operator.logs()?;
        let outcome = outcome.and(operator.uninstall().await);
        operator.pipeline.discard().await?;
        server.batch_execute(&format!("DROP DATABASE {twin} WITH (FORCE)")).await?;
        server.batch_execute(&format!("DROP ROLE {}", roles.join(", "))).await?;
        played.failure = outcome.err().map(anyhow::Error::downcast).transpose()?;
        Ok(played)
    }

    pub async fn replay(&self, steps: &[Step]) -> Result<Played> {
        self.play(async |trial| {
            for step in steps {
                trial.apply(step).await?;
            }
            Ok(())
        })
        .await
    }
}

impl Trial<'_> {
    pub fn statements(&self) -> usize {
        self.played.statements
    }

    /// Says whether the step took effect. A fault of the product's is an error that holds a `Failure`.
    pub async fn apply(&mut self, step: &Step) -> Result<bool> {
        if *step == Step::Check && self.played.steps.last() == Some(step) {
            return Ok(true);
        }
        if self.init_is_due && !matches!(step, Step::Stream(_)) {
            self.init_is_due = false;
            self.operator.init().await?;
        }
        self.played.steps.push(step.clone());
        let took_effect = match step {
            Step::Sql { actor, text, disruptive } => self.execute(*actor, text, *disruptive).await?,
            Step::Stream(stream) => {
                let is_added = self.operator.add(stream).await?;
                self.init_is_due |= is_added;
                is_added
            }
            Step::Reconnect => {
                tokio::try_join!(self.captured.reconnect(), self.twin.reconnect())?;
                true
            }
            Step::Check => {
                self.check().await?;
                true
            }
        };
        if !took_effect {
            self.played.steps.pop();
        }
        Ok(took_effect)
    }

    async fn execute(&mut self, actor: Actor, sql: &str, disruptive: bool) -> Result<bool> {
        if disruptive {
            self.operator.names.note(&self.operator.pipeline.postgres).await?;
            for entry in &mut self.operator.entries {
                entry.note_table(&self.operator.pipeline.postgres).await?;
            }
        }
        self.played.statements += 1;
        let (captured, twin) =
            tokio::try_join!(self.captured.execute(actor, sql), self.twin.execute(actor, sql))?;
        if captured != twin {
            bail!(Fault::Interference.with(format!("with capture: {captured:?}\nwithout: {twin:?}")));
        }
        if let Outcome::Failed(refusal) = twin {
            self.played.refused.push(format!("{sql}: {}", refusal.message));
            return Ok(false);
        }
        self.disrupted |= disruptive && !self.operator.entries.is_empty();
        Ok(true)
    }

    async fn check(&mut self) -> Result<()> {
        if self.operator.entries.is_empty() {
            return Ok(());
        }
        super::bystander::require_flowing(&self.operator.pipeline, self.patience).await?;
        let check =
            Check { operator: &mut self.operator, disrupted: self.disrupted, patience: self.patience };
        let is_equal = check.run().await? == Checked::Equal;
        super::oracle::note_archives(&mut self.operator, is_equal).await?;
        if is_equal {
            self.played.comparisons += 1;
            self.disrupted = false;
            self.operator.transcript.clear();
            self.operator.names.note_shown(&self.operator.pipeline.postgres).await?;
        }
        Ok(())
    }
}
