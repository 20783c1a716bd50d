//! How large a batch may grow.

use std::time::Duration;

/// Chooses how many keys to read at once so that their rows fit a byte budget. Row sizes are unknown
/// until they are read, so it starts small, follows what it sees, and shrinks when a read overflows.
#[derive(Clone, Debug)]
pub struct PageSize {
    rows: usize,
    max_rows: usize,
    max_bytes: usize,
}

impl PageSize {
    const FIRST: usize = 256;
    const GROWTH: usize = 8;

    pub fn new(max_rows: usize, max_bytes: usize) -> Self {
        Self { rows: Self::FIRST.min(max_rows), max_rows, max_bytes }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// A single row is always let through, so that the budget cannot stop the pipeline.
    pub fn overflows(&self, bytes: usize) -> bool {
        self.rows > 1 && bytes > self.max_bytes
    }

    pub fn record(&mut self, rows: usize, bytes: usize) {
        if rows > 0 {
            let fitting = self.max_bytes / 4 * 3 / bytes.div_ceil(rows).max(1);
            self.rows = fitting.min(self.rows * Self::GROWTH).clamp(1, self.max_rows);
        }
    }

    /// The read was given up after `rows` rows.
    pub fn shrink(&mut self, rows: usize) {
        self.rows = (rows.min(self.rows) / 2).max(1);
    }
}

/// Counts the keys that one step holds, and admits them up to a size, and one key more.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyBudget {
    pub keys: usize,
    pub bytes: usize,
    pub has_refused: bool,
}

impl KeyBudget {
    const MAX_BYTES: usize = 4 << 20;

    pub fn is_spent(&self) -> bool {
        self.bytes > Self::MAX_BYTES
    }

    pub fn admits(&mut self, key: &[u8]) -> bool {
        self.has_refused = self.is_spent();
        if !self.has_refused {
            (self.keys, self.bytes) = (self.keys + 1, self.bytes + key.len());
        }
        !self.has_refused
    }
}

/// How soon a batch that is not full may follow the last. One that comes after a quiet spell never waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cadence {
    pub shortest: Duration,
    pub longest: Duration,
}

impl Cadence {
    /// Small batches take a server one part in this many of its time.
    const SHARE: u32 = 4;

    pub fn fixed(interval: Duration) -> Self {
        Self { shortest: interval, longest: interval }
    }

    /// From the start of a batch that took `work` to the start of the next. So many busy tables, or a server that is
    /// slow or far off, get fewer and larger batches.
    pub fn after(self, work: Duration) -> Duration {
        work.saturating_mul(Self::SHARE).clamp(self.shortest, self.longest)
    }
}

/// What the last few batches took.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecentWork([Duration; 5]);

impl RecentWork {
    pub fn record(&mut self, took: Duration) {
        self.0.rotate_right(1);
        self.0[0] = took;
    }

    /// The median, for [`Cadence::after`]. One slow sync has delayed its own batch, and must not delay the next
    /// four times as long.
    pub fn usual(mut self) -> Duration {
        self.0.sort_unstable();
        self.0[self.0.len() / 2]
    }
}

/// When a sink's batch is due.
#[derive(Clone, Copy, Debug)]
pub struct FlushLimits {
    pub rows: usize,
    pub bytes: usize,
    pub interval: Duration,
}

impl FlushLimits {
    pub fn is_full(&self, rows: usize, bytes: usize) -> bool {
        rows >= self.rows || bytes >= self.bytes
    }

    /// The interval counts from the last flush, so a change after a quiet spell goes out at once and a
    /// busy table still gets one insert an interval.
    pub fn is_due(&self, rows: usize, bytes: usize, since_last_flush: Duration) -> bool {
        self.is_full(rows, bytes) || since_last_flush >= self.interval
    }

    /// How long a sink leaves records in Kafka after a flush into `tables` tables, if the producer has a backlog
    /// meanwhile. Each insert has a fixed cost, and records that have gathered are read one partition after another, so
    /// that a flush has a few large inserts. A full flush shows that they have gathered already.
    pub fn gathering(&self, rows: usize, bytes: usize, tables: usize) -> Duration {
        const FOR_EACH_TABLE: Duration = Duration::from_millis(100);
        const LONGEST: Duration = Duration::from_secs(5);
        let others = if self.is_full(rows, bytes) { 0 } else { tables.saturating_sub(1) };
        FOR_EACH_TABLE.saturating_mul(others as u32).min(LONGEST)
    }

    /// How much of a late flush's delay counts towards the next interval. Without it, a sink whose interval is
    /// the producer's would drift until every batch waits a whole one. The average rate stays within the limit.
    pub fn head_start(&self, since_last_flush: Duration) -> Duration {
        since_last_flush.saturating_sub(self.interval).min(self.interval / 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_grow_to_the_row_limit_and_shrink_to_the_byte_limit() {
        let mut page = PageSize::new(10_000, 1 << 20);
        page.record(256, 256 * 10);
        page.record(2048, 2048 * 10);
        assert_eq!(page.rows(), 10_000);
        page.record(100, 100 * 8192);
        assert_eq!(page.rows(), 96);
    }

    #[test]
    fn one_row_never_overflows() {
        let mut page = PageSize::new(10_000, 100);
        assert!(page.overflows(101));
        page.shrink(1);
        assert!(!page.overflows(usize::MAX));
    }

    #[test]
    fn only_a_late_flush_brings_the_next_forward_and_by_half_an_interval_at_most() {
        let limits = FlushLimits { rows: 10, bytes: 100, interval: Duration::from_millis(100) };
        let head_start = |since| limits.head_start(Duration::from_millis(since)).as_millis();
        assert_eq!([20, 100, 130, 5000].map(head_start), [0, 0, 30, 50]);
    }

    #[test]
    fn records_gather_only_after_a_flush_of_many_small_inserts() {
        let limits = FlushLimits { rows: 10, bytes: 100, interval: Duration::ZERO };
        let gathering = |(rows, tables)| limits.gathering(rows, 0, tables).as_millis();
        assert_eq!([(0, 0), (9, 1), (9, 4), (9, 300), (10, 300)].map(gathering), [0, 0, 300, 5000, 0]);
    }

    #[test]
    fn the_cadence_follows_the_work_unless_it_is_fixed() {
        let millis = Duration::from_millis;
        let after = |cadence: Cadence| [1, 30, 1000].map(|work| cadence.after(millis(work)).as_millis());
        assert_eq!(after(Cadence { shortest: millis(50), longest: millis(500) }), [50, 120, 500]);
        assert_eq!(after(Cadence::fixed(millis(200))), [200; 3]);
    }

    #[test]
    fn the_usual_work_ignores_a_slow_batch_or_two_and_follows_a_third() {
        let mut recent = RecentWork::default();
        let usual = [10, 10, 10, 900, 800, 700, 10, 10, 10].map(|took| {
            recent.record(Duration::from_millis(took));
            recent.usual().as_millis()
        });
        assert_eq!(usual, [0, 0, 10, 10, 10, 700, 700, 700, 10]);
    }

    #[test]
    fn each_limit_makes_a_batch_due() {
        let limits = FlushLimits { rows: 10, bytes: 100, interval: Duration::from_secs(1) };
        assert!(!limits.is_due(9, 99, Duration::from_millis(999)));
        assert!(limits.is_due(10, 0, Duration::ZERO));
        assert!(limits.is_due(0, 100, Duration::ZERO));
        assert!(limits.is_due(1, 1, Duration::from_secs(1)));
    }
}
