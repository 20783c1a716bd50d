//! Whose copy it is: how a database is told from its clones.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Where an installation lives. A dump or a `TEMPLATE` changes it, and a failover or a rename does not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Home {
    /// The system identifier, if the role may read it.
    pub system: Option<String>,
    pub oid: u32,
    pub name: String,
    /// The oid of the pipeline's own table. Without system identifiers it tells apart two servers whose databases
    /// have one oid.
    pub table: u32,
}

impl Home {
    pub fn is(&self, other: &Self) -> bool {
        self.oid == other.oid
            && match (&self.system, &other.system) {
                (Some(one), Some(other)) => one == other,
                _ => self.table == other.table,
            }
    }
}

impl fmt::Display for Home {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} (oid {}", self.name, self.oid)?;
        self.system.iter().try_for_each(|system| write!(f, ", system identifier {system}"))?;
        write!(f, ")")
    }
}

/// What the topics, and the ClickHouse tables, say of who feeds them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// `None` after `uninstall`.
    pub installation: Option<String>,
    /// `None` in format 1.
    #[serde(default)]
    pub home: Option<Home>,
}

/// What a database says of itself.
#[derive(Clone, Debug)]
pub struct Claimant {
    pub here: Home,
    /// `None` before `init`.
    pub installation: Option<String>,
    /// Where its state says that it lives. `None` until `init` or a producer has recorded that.
    pub home: Option<Home>,
    /// Its catalog shows that it was restored, or made from a template, after the pipeline was set up.
    pub looks_copied: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Relation {
    /// It is the owner, or there is none.
    Entitled,
    /// It has a copy of the owner's state.
    CloneOf(Option<Home>),
    Stranger(Option<Home>),
}

pub fn relate(claimant: &Claimant, owner: Option<&Owner>) -> Relation {
    let Some(owner) = owner.filter(|owner| owner.installation.is_some()) else { return Relation::Entitled };
    if owner.installation != claimant.installation {
        return Relation::Stranger(owner.home.clone());
    }
    match [&owner.home, &claimant.home].into_iter().flatten().find(|home| !home.is(&claimant.here)) {
        Some(home) => Relation::CloneOf(Some(home.clone())),
        // Whichever database is upgraded first records itself, so a clone must not get that far.
        None if owner.home.is_none() && claimant.home.is_none() && claimant.looks_copied => {
            Relation::CloneOf(None)
        }
        None => Relation::Entitled,
    }
}

/// Whether topics with this owner may be stored in tables with that one.
pub fn feeds(topics: &Owner, tables: &Owner) -> bool {
    match (&topics.installation, &topics.home, &tables.home) {
        (None, Some(topics), Some(tables)) => topics.is(tables),
        _ => topics.installation == tables.installation,
    }
}

/// One run of a PostgreSQL server, by when it started, in microseconds since 1970.
pub type ServerRun = i64;

/// A heartbeat, with when its producer saw that server, in milliseconds by the server's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Beat {
    pub server: ServerRun,
    pub observed_at: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heard {
    Nobody,
    Undecided,
    /// Another server with this very database feeds the copy.
    Rival(ServerRun),
}

/// A heartbeat that is this old says that its producer has gone, whatever the two clocks differ by.
const LONG_GONE_MILLIS: i64 = 60_000;

/// No failover loses this much. A database whose last leader is this far behind the last heartbeat is from a backup.
const LOST_MILLIS: i64 = 300_000;

/// Tells a physical clone from a server that has restarted or taken over. A fresh clone differs only in that
/// its original goes on beating.
#[derive(Clone, Debug)]
pub struct Listener {
    ours: Beat,
    /// When this database last had a leader, as far as it remembers.
    led_at: Option<i64>,
    lease: Duration,
    /// The last of another server's heartbeats, and when it was new.
    latest: Option<(Beat, Duration)>,
    /// When the first new one came.
    first_came: Option<Duration>,
}

impl Listener {
    pub fn new(ours: Beat, led_at: Option<i64>, lease: Duration) -> Self {
        Self { ours, led_at, lease, latest: None, first_came: None }
    }

    /// `last` is the newest heartbeat after listening for `elapsed`.
    pub fn hear(&mut self, elapsed: Duration, last: Option<Beat>) -> Heard {
        let Some(beat) = last.filter(|beat| beat.server != self.ours.server) else { return Heard::Nobody };
        if self.led_at.is_some_and(|led_at| beat.observed_at.saturating_sub(led_at) > LOST_MILLIS) {
            return Heard::Rival(beat.server);
        }
        if self.ours.observed_at.saturating_sub(beat.observed_at) >= LONG_GONE_MILLIS {
            return Heard::Nobody;
        }
        let (latest, came) = self.latest.get_or_insert((beat, elapsed));
        if beat != *latest {
            (*latest, *came) = (beat, elapsed);
            // A leader that froze can still send those that it had, all at once.
            if elapsed - *self.first_came.get_or_insert(elapsed) >= self.lease / 2 {
                return Heard::Rival(beat.server);
            }
        }
        if elapsed - *came >= self.lease { Heard::Nobody } else { Heard::Undecided }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn home(system: Option<&str>, oid: u32, table: u32) -> Home {
        Home { system: system.map(Into::into), oid, name: "shop".to_owned(), table }
    }

    #[test]
    fn without_system_identifiers_a_restore_is_known_by_its_tables() {
        assert!(
            home(Some("1"), 5, 7).is(&home(Some("1"), 5, 8)) && home(None, 5, 7).is(&home(Some("1"), 5, 7))
        );
        assert!(!home(Some("1"), 5, 7).is(&home(Some("2"), 5, 7)) && !home(None, 5, 7).is(&home(None, 5, 8)));
    }

    #[test]
    fn only_the_original_is_entitled_whichever_is_upgraded_first() {
        let (production, staging) = (home(Some("1"), 5, 7), home(Some("1"), 9, 7));
        let unrecorded = |here: &Home| Claimant {
            here: here.clone(),
            installation: Some("a".into()),
            home: None,
            looks_copied: *here == staging,
        };
        for recorded in [None, Some(production.clone())] {
            let owner = Owner { installation: Some("a".into()), home: recorded.clone() };
            assert_eq!(relate(&unrecorded(&production), Some(&owner)), Relation::Entitled);
            assert_eq!(relate(&unrecorded(&staging), Some(&owner)), Relation::CloneOf(recorded));
        }
    }

    /// What is decided, and after how many seconds, when the other server's heartbeats come at these seconds.
    fn listen(led_at: i64, beats: &[i64]) -> (Heard, u64) {
        let mut listener =
            Listener::new(Beat { server: 2, observed_at: 0 }, Some(led_at * 1000), Duration::from_secs(5));
        let heard = |second: u64| {
            let last = beats.iter().rfind(|at| **at <= second as i64);
            let beat = last.map(|at| Beat { server: 1, observed_at: at * 1000 });
            (listener.hear(Duration::from_secs(second), beat), second)
        };
        (0..).map(heard).find(|(heard, _)| *heard != Heard::Undecided).unwrap()
    }

    #[test]
    fn an_old_backup_is_a_clone_however_long_its_original_has_been_silent() {
        assert_eq!(
            [listen(-9000, &[-3600]), listen(-3700, &[-3600])],
            [(Heard::Rival(1), 0), (Heard::Nobody, 0)]
        );
    }

    #[test]
    fn only_heartbeats_that_go_on_make_a_rival() {
        assert_eq!(listen(-90, &[-1, 1, 3, 5, 7]), (Heard::Rival(1), 5));
        assert_eq!(listen(-90, &[-1]), (Heard::Nobody, 5));
        assert_eq!(listen(-90, &[-20, 2]), (Heard::Nobody, 7));
        assert_eq!([listen(-90, &[]), listen(-90, &[-90])], [(Heard::Nobody, 0); 2]);
    }
}
