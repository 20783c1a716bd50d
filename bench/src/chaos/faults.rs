//! The faults, and the order in which a seed deals them.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Leader,
    Standby,
    Sink,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    PostgreSQL,
    Kafka,
    ClickHouse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillStage(Role),
    PauseStage(Role),
    EndStage(Role),
    KillServer(Service),
    PauseServer(Service),
    Cut(Service),
    Delay(Service),
    LoseReply(Service),
    ResetOffsets,
    Backfill,
    Replay,
    Merge,
    Reclaim,
    Promotion,
    Side(Upset),
}

/// What befalls the stream beside the one that is checked in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Upset {
    Lock,
    Pause,
    Refusal,
    Retype,
    Rebuild,
    /// A third stream is added, and an earlier one removed.
    FirstLoad,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = |role: &Role| format!("{role:?}").to_lowercase();
        match self {
            Self::KillStage(of) => write!(f, "kill -9, {}", role(of)),
            Self::PauseStage(of) => write!(f, "SIGSTOP, {}", role(of)),
            Self::EndStage(of) => write!(f, "SIGTERM, {}", role(of)),
            Self::KillServer(of) => write!(f, "kill -9, {of:?}"),
            Self::PauseServer(of) => write!(f, "SIGSTOP, {of:?}"),
            Self::Cut(to) => write!(f, "connections cut, {to:?}"),
            Self::Delay(to) => write!(f, "connections delayed, {to:?}"),
            Self::LoseReply(to) => write!(f, "reply to a write lost, {to:?}"),
            Self::ResetOffsets => f.write_str("offsets reset backward"),
            Self::Backfill => f.write_str("backfill"),
            Self::Replay => f.write_str("replay"),
            Self::Merge => f.write_str("forced merges"),
            Self::Reclaim => f.write_str("reclaim"),
            Self::Promotion => f.write_str("promotion of a stale standby"),
            Self::Side(upset) => f.write_str(match upset {
                Upset::Lock => "another table locked",
                Upset::Pause => "another stream paused",
                Upset::Refusal => "another stream refused",
                Upset::Retype => "another table retyped",
                Upset::Rebuild => "another stream rebuilt",
                Upset::FirstLoad => "first load of a new stream",
            }),
        }
    }
}

/// One fault of a burst.
#[derive(Debug)]
pub struct Blow {
    pub fault: Fault,
    /// From the start of the burst.
    pub after: Duration,
    pub lasts: Duration,
    /// For the choices that the fault itself makes.
    pub random: Rng,
}

/// Deals from a shuffled deck, so that even a short run meets most kinds.
pub struct Deck {
    random: Rng,
    left: Vec<Fault>,
}

impl Deck {
    pub fn new(random: Rng) -> Self {
        Self { random, left: Vec::new() }
    }

    fn draw(&mut self) -> Fault {
        use Fault::*;
        if self.left.is_empty() {
            // Those that are quick and strike at a commit come up more often.
            for role in [Role::Leader, Role::Leader, Role::Leader, Role::Standby, Role::Sink, Role::Sink] {
                self.left.extend([KillStage(role), PauseStage(role)]);
            }
            for to in [Service::PostgreSQL, Service::Kafka, Service::ClickHouse] {
                self.left.extend([KillServer(to), PauseServer(to), Cut(to), Cut(to), Delay(to), Delay(to)]);
                self.left.extend([LoseReply(to); 3]);
            }
            self.left.extend([EndStage(Role::Leader), EndStage(Role::Sink), ResetOffsets, Replay, Reclaim]);
            self.left.extend([Merge, Merge, Merge, Backfill, Backfill, Backfill]);
            let [lock, pause, refusal] = [Upset::Lock, Upset::Pause, Upset::Refusal];
            let upsets = [lock, lock, pause, pause, refusal, Upset::Retype, Upset::Rebuild, Upset::FirstLoad];
            self.left.extend(upsets.map(Side));
            self.random.shuffle(&mut self.left);
        }
        self.left.pop().expect("the deck was just filled")
    }

    /// Faults that overlap. One in six outlasts the lease and the sinks' session.
    pub fn burst(&mut self) -> Vec<Blow> {
        let size = self.random.u64(1..=24);
        let blow = |_| {
            let lasts = if self.random.u8(..6) == 0 { 2000..5000 } else { 50..1500 };
            Blow {
                fault: self.draw(),
                after: Duration::from_millis(self.random.u64(0..size * 400)),
                lasts: Duration::from_millis(self.random.u64(lasts)),
                random: self.random.fork(),
            }
        };
        (0..size).map(blow).collect()
    }
}
