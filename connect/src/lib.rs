//! Configuration, and the connections to the three servers.

pub mod clickhouse;
pub mod config;
mod error;
pub mod health;
pub mod kafka;
pub mod metrics;
pub mod postgres;
mod stale;
pub mod suspension;

pub use error::{Error, ErrorKind, Named, Result, Server, with_sources};
pub use stale::repeat_if_stale;

/// A named place at which a test can have the process signal itself, as with
/// `FAILPOINTS=after_intent=return(SIGKILL)`. It compiles to nothing without the binary's `failpoints` feature.
pub fn failpoint(_name: &str) {
    fail::fail_point!(_name, |signal: Option<String>| {
        _ = signal.and_then(|signal| signal.parse().ok()).map(nix::sys::signal::raise);
    });
}

/// Milliseconds since 1970.
pub fn unix_millis(time: std::time::SystemTime) -> i64 {
    time.duration_since(std::time::UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as i64)
}
