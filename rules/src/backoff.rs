//! How long to wait before trying again.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first.min(longest) }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next;
        self.next = (delay * 2).min(self.longest);
        delay
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.first, self.longest);
    }
}

impl Default for Backoff {
    /// For a server that is away.
    fn default() -> Self {
        Self::new(Duration::from_millis(100), Duration::from_secs(3))
    }
}

/// The pause between looks at something that has been quiet for `quiet`. Most of an idle pipeline's cost is its looks.
pub fn relaxed(usual: Duration, quiet: Duration) -> Duration {
    const AFTER: Duration = Duration::from_secs(30);
    if quiet < AFTER { usual } else { usual * 5 }
}
