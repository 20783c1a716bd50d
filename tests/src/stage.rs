//! A running `tidemark` process. It is killed when dropped, and its log is shown if the test is failing.

use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value as Json;
use tempfile::NamedTempFile;

use crate::eventually;

pub struct Stage {
    child: Child,
    log: NamedTempFile,
}

impl Stage {
    pub fn spawn(mut command: Command) -> Self {
        let log = NamedTempFile::new().expect("there is a temporary folder");
        let child =
            command.stdout(Stdio::null()).stderr(log.reopen().expect("the log can be opened")).spawn();
        Self { child: child.expect("the binary is built"), log }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap_or_default()
    }

    pub async fn logs(&self, part: &str) {
        eventually(&format!("the log mentions {part:?}"), async || self.log().contains(part)).await;
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).expect("the process exists");
    }

    fn process_status(&self, field: &str) -> String {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).expect("the process exists");
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().next())
            .unwrap_or_default()
            .to_owned()
    }

    pub async fn pause(&self) {
        self.signal(Signal::SIGSTOP);
        self.paused().await;
    }

    /// Waits until it has been stopped, as by a failpoint.
    pub async fn paused(&self) {
        eventually("the process is paused", async || self.process_status("State:") == "T").await;
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn peak_megabytes(&self) -> u64 {
        self.process_status("VmHWM:").parse::<u64>().expect("the process is alive") / 1024
    }

    pub async fn exited(&mut self) -> ExitStatus {
        eventually("the process has exited", async || {
            self.child.try_wait().is_ok_and(|status| status.is_some())
        })
        .await;
        self.child.wait().expect("it has exited")
    }

    /// Sends SIGTERM, requires a clean exit, and returns the log.
    pub async fn stop(mut self) -> String {
        self.signal(Signal::SIGTERM);
        assert!(self.exited().await.success());
        self.log()
    }

    /// Waits for the first line of the log that has `field`, and returns its text.
    pub async fn logged(&self, field: &str) -> String {
        let text = |line: &str| Some(serde_json::from_str::<Json>(line).ok()?[field].as_str()?.to_owned());
        let first = || self.log().lines().find_map(text);
        eventually(&format!("the log has {field}"), async || first().is_some()).await;
        first().expect("the log only grows")
    }

    /// Where it serves `/metrics`.
    pub async fn address(&self) -> String {
        self.logged("address").await
    }

    /// The status and the body of one of its routes.
    pub async fn get(&self, route: &str) -> (u16, String) {
        let url = format!("http://{}{route}", self.address().await);
        let response = crate::HTTP.get(url).send().await.expect("it listens");
        (response.status().as_u16(), response.text().await.expect("the body is text"))
    }

    pub async fn ready(&self) {
        eventually("the stage is ready", async || self.get("/readyz").await.0 == 200).await;
    }

    /// The sum of the series that start with `series`, or 0. The pipeline's label, which comes last, can be left out.
    pub async fn metric(&self, series: &str) -> f64 {
        let (_, text) = self.get("/metrics").await;
        text.lines()
            .filter(|line| line.starts_with(series.trim_end_matches('}')))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- the log of process {} ends:\n{}",
                self.child.id(),
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}
