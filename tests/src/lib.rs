//! What the tests share. They drive the `tidemark` binary as a user would, against real servers.

mod acls;
mod foreign;
mod kafka;
mod pipeline;
mod progress;
mod proxy;
mod registry;
mod server;
mod stage;
mod tokens;
mod version;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use acls::{Acl, grant};
pub use foreign::{install, read_as_documented, read_with_java};
pub use kafka::{Record, Topic};
pub use pipeline::{Output, Pipeline, Servers, Session, todays_binary};
pub use proxy::{Proxy, Trap};
pub use registry::Registry;
pub use server::Server;
pub use stage::Stage;
pub use tokens::TokenServer;
pub use version::ClickHouseVersion;

/// How long a condition may take. It is generous because it only ever matters to a test that fails.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Making a client loads the system's CAs, which costs more than most requests. It keeps no connection, since
/// each test has a runtime of its own.
pub static HTTP: LazyLock<reqwest::Client> = LazyLock::new(|| {
    reqwest::Client::builder().pool_max_idle_per_host(0).build().expect("TLS can be set up")
});

/// Polls until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let (began, mut asked) = (Instant::now(), Instant::now());
    while !condition().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        // A condition that runs a command would otherwise take the processor from what it waits for.
        let rest = asked.elapsed().max(began.elapsed() / 10);
        tokio::time::sleep(rest.clamp(Duration::from_millis(20), Duration::from_millis(500))).await;
        asked = Instant::now();
    }
}

/// Fails with the whole text unless it has every one of `parts`.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}
