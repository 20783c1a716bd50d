//! How far a load may run ahead of the sinks. A live change waits behind all of it.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Seq;

/// How far beyond their flush interval the sinks may fall behind.
const SLACK: Duration = Duration::from_millis(250);
/// The window never shrinks below this many chunks, so that sinks that are merely far off do not starve the load.
const MIN_WINDOW: usize = 6;
/// Over how many allowances the sinks' speed is averaged, since they serve in steps.
const MEMORY: u32 = 3;

/// A load pauses while a chunk is overdue. That alone would let a quick producer bury slow sinks before the first
/// chunk falls due, so it also pauses once more is under way than they have lately served within the allowance.
/// Times count from any fixed moment.
#[derive(Clone, Debug)]
pub struct Pace {
    allowance: Duration,
    /// When each chunk was queued, and its last seq.
    unserved: VecDeque<(Duration, Seq)>,
    /// When each recent chunk was seen to be served.
    served: VecDeque<Duration>,
}

impl Pace {
    pub fn new(flush_interval: Duration) -> Self {
        Self { allowance: flush_interval + SLACK, unserved: VecDeque::new(), served: VecDeque::new() }
    }

    pub fn queued(&mut self, now: Duration, last: Seq) {
        self.unserved.push_back((now, last));
    }

    pub fn served(&mut self, now: Duration, watermark: Seq) {
        while self.unserved.pop_front_if(|(_, last)| *last <= watermark).is_some() {
            self.served.push_back(now);
        }
        self.served.drain(..self.outdated(now));
    }

    /// How many of the served chunks are too old to say how quick the sinks are.
    fn outdated(&self, now: Duration) -> usize {
        self.served.partition_point(|at| *at + self.allowance * MEMORY < now)
    }

    /// For when nothing is being served, and so no live change can be held up.
    pub fn forget(&mut self) {
        self.unserved.clear();
    }

    pub fn must_wait(&self, now: Duration) -> bool {
        let recent = self.served.len() - self.outdated(now);
        // A quarter more, or the load could never find out that the sinks have room.
        let window = (recent + recent / 4).div_ceil(MEMORY as usize).max(MIN_WINDOW);
        self.unserved.len() >= window
            || self.unserved.front().is_some_and(|(at, _)| *at + self.allowance < now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A minute of a producer that can queue a chunk every 10 ms, and of sinks that take `work` ms for each and
    /// report what they have done `delay` ms later. Returns the chunks served, and the longest that one took in ms.
    fn simulate(work: u64, delay: u64) -> (Seq, u64) {
        let mut pace = Pace::new(Duration::from_millis(500));
        let (mut served_at, mut free_at, mut watermark, mut longest) = (Vec::new(), 0, 0, 0);
        for millis in (0..60_000).step_by(10) {
            let now = Duration::from_millis(millis);
            watermark = served_at.partition_point(|at| *at <= millis) as Seq;
            pace.served(now, watermark);
            if !pace.must_wait(now) {
                free_at = free_at.max(millis) + work;
                served_at.push(free_at + delay);
                longest = longest.max(free_at + delay - millis);
                pace.queued(now, served_at.len() as Seq);
            }
        }
        (watermark, longest)
    }

    #[test]
    fn slow_sinks_are_kept_busy_and_not_buried() {
        for work in [20, 50, 100] {
            let (chunks, longest) = simulate(work, 300);
            assert!(longest <= 1150, "a chunk took {longest} ms at {work} ms each");
            assert!(chunks as u64 * work >= 45_000, "{chunks} chunks at {work} ms each");
        }
    }

    #[test]
    fn quick_sinks_let_the_load_reach_the_producers_speed() {
        assert!(simulate(1, 400).0 > 5000);
    }

    #[test]
    fn distant_sinks_do_not_starve_the_load() {
        assert!(simulate(1, 2000).0 >= 28 * MIN_WINDOW as Seq);
    }

    #[test]
    fn one_overdue_chunk_pauses_the_load_until_it_is_served_or_forgotten() {
        let (mut pace, at) = (Pace::new(Duration::from_millis(500)), Duration::from_millis);
        pace.queued(at(0), 7);
        assert_eq!([750, 751].map(|millis| pace.must_wait(at(millis))), [false, true]);
        pace.served(at(800), 6);
        assert!(pace.must_wait(at(800)));
        let mut forgetful = pace.clone();
        forgetful.forget();
        pace.served(at(800), 7);
        assert!(!pace.must_wait(at(800)) && !forgetful.must_wait(at(800)));
    }
}
