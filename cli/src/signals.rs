//! Signals, for the commands that run until they get one.

use tidemark_connect::{Error, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub fn listen(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| {
        Error::refused(format!("cannot listen for signals: {error}"), "check the process's limits")
    })
}
