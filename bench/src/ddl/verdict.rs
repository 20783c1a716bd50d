//! Asks for the verdict while nothing writes, holds it against the copy, and does what it names.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::Value as Json;
use tokio::time::{MissedTickBehavior, interval};

use super::failure::Fault;
use super::mends::{self, Mend};
use super::operator::Operator;
use super::oracle::{self, Likeness};

/// The first `wait` is short, so that a mend which only `status` names is seen early. Later ones are longer.
const FIRST_WAIT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(500);
/// A verdict can be a moment old, so the same mend is followed once more.
const MAX_REPEATS: usize = 2;

#[derive(PartialEq)]
pub enum Checked {
    Equal,
    /// A row has a value that ClickHouse cannot hold, or no stream is left.
    Excused,
}

struct Verdict {
    is_whole: bool,
    timed_out: bool,
    status: Json,
    mends: Vec<Mend>,
    words: String,
}

pub struct Check<'a, 'grants> {
    pub operator: &'a mut Operator<'grants>,
    /// Whether a step since the copy was last equal may need a command.
    pub disrupted: bool,
    /// How long the pipeline may take, from the last command on.
    pub patience: Duration,
}

impl Check<'_, '_> {
    pub async fn run(mut self) -> Result<Checked> {
        let mut followed = Vec::new();
        let mut since = Instant::now();
        let mut polls = interval(POLL);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            polls.tick().await;
            let timeout = since.elapsed().max(FIRST_WAIT);
            let mut verdict = self.ask(timeout).await?;
            // On a busy machine a short `wait` proves nothing.
            let is_late = since.elapsed() > self.patience && timeout > self.patience / 2;
            verdict.mends.retain(|mend| followed.iter().filter(|it| *it == mend).count() < MAX_REPEATS);
            let next = if verdict.is_whole {
                self.judge_whole(verdict, is_late).await?
            } else {
                self.judge_not_whole(verdict, is_late).await?
            };
            match next {
                Next::Done(checked) => return Ok(checked),
                Next::AskAgain => {}
                Next::Follow(mend) => {
                    followed.push(mend.clone());
                    self.operator.obey(mend).await?;
                    since = Instant::now();
                }
            }
        }
    }

    async fn ask(&self, timeout: Duration) -> Result<Verdict> {
        self.operator.require_running()?;
        let began = Instant::now();
        let wait = self.operator.run(&format!("wait --timeout {}ms", timeout.as_millis())).await?;
        let timed_out = began.elapsed() >= timeout;
        let report = self.operator.run("status --json").await?;
        let status = report.json().unwrap_or_default();
        let mends = [mends::in_text(&wait.stderr), mends::in_status(&status), mends::in_text(&report.stderr)];
        let words = format!(
            "{}$ tidemark wait\n{}$ tidemark status --json\n{}whole: {}, problems: {}",
            self.operator.transcript, wait.stderr, report.stderr, status["whole"], status["problems"]
        );
        Ok(Verdict { is_whole: wait.code == Some(0), timed_out, status, mends: mends.concat(), words })
    }

    async fn judge_whole(&mut self, verdict: Verdict, is_late: bool) -> Result<Next> {
        let likeness = oracle::compare(self.operator).await?;
        if let Likeness::Different(how) = &likeness {
            bail!(Fault::Unequal.with(format!("{how}\n{}", verdict.words)));
        }
        let not_served = oracle::not_served_whole(self.operator).await?;
        let objection = if verdict.status["whole"] != true || !not_served.is_empty() {
            Fault::Disagreement
                .with(format!("not whole in _tidemark_served: {not_served:?}\n{}", verdict.words))
        } else if let Some(mend) = verdict.mends.into_iter().find(|mend| !mend.is_a_pass()) {
            self.restore().await?;
            return Ok(Next::Follow(mend));
        } else if let Likeness::UnderFormerNames(how) = likeness {
            Fault::NoWayOn.with(format!("{how}\n{}", verdict.words))
        } else {
            return Ok(if self.restore().await? {
                Next::Follow(Mend::init())
            } else {
                Next::Done(Checked::Equal)
            });
        };
        if is_late { Err(objection.into()) } else { Ok(Next::AskAgain) }
    }

    async fn judge_not_whole(&mut self, verdict: Verdict, is_late: bool) -> Result<Next> {
        let edited = self.restore().await?;
        if self.operator.entries.is_empty() {
            return Ok(Next::Done(Checked::Excused));
        }
        let first = |wanted: fn(&Mend) -> bool| verdict.mends.iter().find(|mend| wanted(mend)).cloned();
        if let Some(mend) = edited.then(Mend::init).or_else(|| first(Mend::releases_the_brake)) {
            return Ok(Next::Follow(mend));
        }
        match first(|mend| !mend.is_a_pass()) {
            Some(mend) if self.disrupted || mend.is_documented_grant() => return Ok(Next::Follow(mend)),
            // While `wait` is content to wait, the pipeline may yet do without it.
            Some(_) if is_late || !verdict.timed_out => bail!(Fault::NeedlessCommand.with(verdict.words)),
            _ => {}
        }
        if (is_late || !verdict.timed_out) && oracle::has_unholdable_value(self.operator).await? {
            return Ok(Next::Done(Checked::Excused));
        }
        if !is_late {
            return Ok(Next::AskAgain);
        }
        match (oracle::compare(self.operator).await?, first(Mend::is_a_pass)) {
            (Likeness::Different(_), Some(pass)) if self.disrupted => Ok(Next::Follow(pass)),
            (Likeness::Different(how), _) => bail!(Fault::NoWayOn.with(format!("{how}\n{}", verdict.words))),
            _ => bail!(Fault::HeldThoughEqual.with(verdict.words)),
        }
    }

    /// The two mends that are prose and not a command: to grant what is documented, and to edit the file.
    /// Says whether the file has changed.
    async fn restore(&mut self) -> Result<bool> {
        if !self.disrupted {
            return Ok(false);
        }
        self.operator.grant().await?;
        self.operator.correct_file().await
    }
}

enum Next {
    Done(Checked),
    AskAgain,
    Follow(Mend),
}
