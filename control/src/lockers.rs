//! Who keeps readers out of the application's tables.

use tidemark_connect::Result;
use tidemark_schemas::binding::{Binding, Problem};

use crate::outbox::Blocker;
use crate::store::Store;

/// A request that still waits keeps out all who come after it. The oldest comes first.
const LOCKS: &str = "WITH locks AS MATERIALIZED (SELECT * FROM pg_locks) \
     SELECT coalesce(i.indrelid, l.relation), l.virtualtransaction, l.pid, coalesce(a.usename, p.owner)::text, \
     nullif(a.application_name, ''), p.gid, CASE WHEN NOT l.granted THEN (pg_blocking_pids(l.pid))[1] END \
     FROM locks l LEFT JOIN pg_index i ON i.indexrelid = l.relation LEFT JOIN pg_stat_activity a ON a.pid = l.pid \
     LEFT JOIN pg_prepared_xacts p ON l.pid IS NULL AND p.transaction IN \
     (SELECT transactionid FROM locks WHERE virtualtransaction = l.virtualtransaction AND granted) \
     WHERE l.locktype = 'relation' AND l.mode = 'AccessExclusiveLock' AND coalesce(i.indrelid, l.relation) = ANY ($1) \
     AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database()) ORDER BY l.waitstart NULLS FIRST";

struct Lock {
    relation: u32,
    blocker: Blocker,
    /// The backend that it waits for, if it does. A prepared transaction is 0.
    behind: Option<i32>,
}

pub struct Lockers(Vec<Lock>);

impl Lockers {
    /// Who keeps the stream from being read, in short and as a problem.
    pub fn of(&self, binding: &Binding) -> Option<(String, Problem)> {
        let members = binding.source.members();
        let Lock { relation, blocker, behind } =
            self.0.iter().find(|lock| members.contains_key(&lock.relation))?;
        let behind = match behind {
            None => String::new(),
            Some(0) => ", which waits for a prepared transaction".to_owned(),
            Some(pid) => format!(", which waits for pid {pid}"),
        };
        let problem = Problem::new(
            format!("{} is locked by {blocker}{behind}", members[relation].name),
            "it resumes when that transaction ends",
        );
        Some((blocker.to_string(), problem))
    }
}

impl Store {
    pub async fn lockers<'a>(&self, streams: impl IntoIterator<Item = &'a Binding>) -> Result<Lockers> {
        let oids: Vec<u32> =
            streams.into_iter().flat_map(|binding| binding.source.members().into_keys()).collect();
        let lock = |row: tokio_postgres::Row| Lock {
            relation: row.get(0),
            blocker: Blocker {
                virtual_transaction: row.get(1),
                pid: row.get(2),
                user: row.get(3),
                application: row.get(4),
                prepared: row.get(5),
                age_seconds: None,
            },
            behind: row.get(6),
        };
        let rows = if oids.is_empty() { Vec::new() } else { self.query(LOCKS, &[&oids]).await? };
        Ok(Lockers(rows.into_iter().map(lock).collect()))
    }
}
