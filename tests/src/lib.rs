//! What the tests share. They drive the `tidemark` binary as a user would, against real servers.

mod kafka;
mod pipeline;
mod progress;
mod proxy;
mod server;
mod stage;

use std::time::{Duration, Instant};

pub use kafka::{Record, Topic};
pub use pipeline::{Output, Pipeline, Servers, Session};
pub use proxy::{Proxy, Trap};
pub use server::Server;
pub use stage::Stage;

/// How long a condition may take. It is generous because it only ever matters to a test that fails.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(500)),
        )
        .await;
    }
}

/// Fails with the whole text unless it has every one of `parts`.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}
