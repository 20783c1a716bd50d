//! `status --watch`: a screen that is kept current, or else one line for each reading.

use std::io::{self, Write};
use std::pin::pin;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::json;
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_control::Context;
use tidemark_rules::Seq;
use tokio::signal::unix::SignalKind;

use super::reading::Status;
use super::screen::{Screen, printable};
use super::text::{self, Line, Tone};
use crate::arguments::Status as Options;
use crate::output::or_dash;
use crate::signals::listen;

/// Drawing goes on while a server keeps a reading waiting, and takes up a new window size.
const REDRAW_INTERVAL: Duration = Duration::from_millis(250);
/// A reading that takes longer than this is said to be late.
const LATE_AFTER: Duration = Duration::from_secs(3);

struct Reading {
    status: Status,
    at: Instant,
    /// Seqs a second, by which each watermark has moved since the reading before.
    rates: String,
}

#[derive(Default)]
struct Watch {
    last: Option<Reading>,
    /// Why there has been no reading since.
    failure: Option<Error>,
}

pub async fn run(context: &Context, options: &Options) -> Result<()> {
    // Before the screen is taken, so that no signal can leave it so.
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let mut quit = listen(SignalKind::quit())?;
    tokio::select! {
        biased;
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = quit.recv() => Ok(()),
        outcome = show(context, options) => outcome,
    }
}

/// Returns when nobody is reading any more.
async fn show(context: &Context, options: &Options) -> Result<()> {
    let screen = if options.json { None } else { Screen::open() };
    let mut stop =
        screen.is_some().then(|| listen(SignalKind::from_raw(Signal::SIGTSTP as i32))).transpose()?;
    let (mut watch, mut due) = (Watch::default(), Instant::now());
    loop {
        let mut reading = pin!(async move {
            tokio::time::sleep_until(due.into()).await;
            Status::read(context).await
        });
        let outcome = loop {
            let (Some(screen), Some(stop)) = (&screen, &mut stop) else { break reading.await };
            if screen.draw(&watch.frame(options.interval, due.elapsed())).is_err() {
                return Ok(());
            }
            tokio::select! {
                outcome = &mut reading => break outcome,
                _ = stop.recv() => drop(screen.suspend()),
                () = tokio::time::sleep(REDRAW_INTERVAL) => {}
            }
        };
        watch.take(outcome)?;
        due = Instant::now() + options.interval;
        if screen.is_none() {
            let line = if options.json {
                crate::output::printable(&watch.json()).into_owned()
            } else {
                watch.line()
            };
            if writeln!(io::stdout(), "{line}").is_err() {
                return Ok(());
            }
        }
    }
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

fn rates(before: Option<&Reading>, after: &Status) -> String {
    let rate = |of: fn(&Status) -> Option<Seq>| {
        let per_second = before.and_then(|before| {
            Some((of(after)? - of(&before.status)?).max(0) as f64 / before.at.elapsed().as_secs_f64())
        });
        or_dash(per_second.map(|rate| if rate < 10.0 { format!("{rate:.1}") } else { format!("{rate:.0}") }))
    };
    format!(
        "queued {}, published {}, served {}",
        rate(|status| Some(status.head)),
        rate(|status| Some(status.published)),
        rate(|status| status.served)
    )
}

impl Watch {
    /// Fails only over what was wrong from the start and that waiting will not mend, such as a missing variable.
    fn take(&mut self, outcome: Result<Status>) -> Result<()> {
        let is_first = self.last.is_none() && self.failure.is_none();
        match outcome {
            Ok(status) => {
                let rates = rates(self.last.as_ref(), &status);
                (self.last, self.failure) = (Some(Reading { status, at: Instant::now(), rates }), None);
            }
            Err(error)
                if is_first
                    && matches!(
                        error.kind,
                        ErrorKind::Refused | ErrorKind::NotInitialised | ErrorKind::Outdated
                    ) =>
            {
                return Err(error);
            }
            Err(error) => self.failure = Some(error),
        }
        Ok(())
    }

    fn current(&self) -> Option<&Reading> {
        self.last.as_ref().filter(|_| self.failure.is_none())
    }

    fn json(&self) -> String {
        let mut object = match self.current() {
            Some(reading) => json!(reading.status),
            None => json!({"error": self.failure.as_ref().map(|error| &error.problem)}),
        };
        object["time"] = now().into();
        object.to_string()
    }

    fn line(&self) -> String {
        let said = match self.current() {
            Some(Reading { status, rates, .. }) => {
                let (whole, lag, stuck_on) =
                    (text::whole(status).1, text::lag(status).1, text::stuck_on(status).1);
                format!("whole: {whole} | lag: {lag} | seqs/s: {rates} | stuck on: {stuck_on}")
            }
            None => format!("error: {}", or_dash(self.failure.as_ref())),
        };
        format!("{} {}", now(), printable(&said))
    }

    /// `waited` is how long the next reading has been under way.
    fn frame(&self, interval: Duration, waited: Duration) -> Vec<Line> {
        let title = format!("{}, every {}. Ctrl-C ends it.", now(), humantime::format_duration(interval));
        let mut lines = vec![Line::new(Tone::Faint, title), Line::new(Tone::Plain, "")];
        let is_late = waited > LATE_AFTER;
        if let Some(error) = &self.failure {
            lines.push(Line::new(Tone::Bad, format!("! {}", error.problem.cause)));
            lines.push(Line::new(Tone::Plain, format!("  hint: {}", error.problem.mend)));
        } else if is_late {
            lines[1] =
                Line::new(Tone::Doubtful, format!("A server has not answered for {}s.", waited.as_secs()));
        }
        let Some(Reading { status, at, rates }) = &self.last else { return lines };
        let mut report = text::summary(status);
        report.push(Line::labelled(Tone::Plain, "seqs/s", rates));
        report.extend(text::details(status, false));
        if self.failure.is_some() {
            let heading = format!("As it was {} ago:", text::age(at.elapsed().as_secs_f64()));
            lines.extend([Line::new(Tone::Plain, ""), Line::new(Tone::Plain, heading)]);
        }
        // An old "yes" in green would be taken for today's.
        if self.failure.is_some() || is_late {
            report.iter_mut().for_each(|line| line.tone = Tone::Faint);
        }
        lines.extend(report);
        lines
    }
}
