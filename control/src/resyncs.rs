//! Comparisons that the reconciler has yet to make, after changes that fired no trigger.

use std::fmt;

use tidemark_connect::Result;

use crate::store::Store;

#[derive(Clone, Debug)]
pub struct Resync {
    pub id: i64,
    pub stream: String,
    pub reason: String,
    pub explained: bool,
}

impl fmt::Display for Resync {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {} is owed a resync, because {}", self.stream, self.reason)
    }
}

impl Store {
    pub async fn add_resync(&self, stream: &str, reason: &str, explained: bool) -> Result<()> {
        // The new id keeps a pass that began earlier from settling it.
        let sql = format!(
            "WITH replaced AS (DELETE FROM {0}.resyncs WHERE stream = $1 AND reason = $2) \
             INSERT INTO {0}.resyncs (stream, reason, explained) VALUES ($1, $2, $3)",
            self.schema
        );
        tracing::warn!(stream, reason, "a resync is owed");
        self.query(&sql, &[&stream, &reason, &explained]).await.map(drop)
    }

    /// A query for the resyncs that a crash or a failover has left owed, until a producer has recorded them. Either
    /// empties every unlogged table, and so `incarnation` too.
    fn emptied_by_crash(&self) -> String {
        format!(
            "SELECT name AS stream, 'a crash or a failover emptied its unlogged table' AS reason, true AS explained \
             FROM {0}.streams WHERE NOT EXISTS (SELECT FROM {0}.incarnation) AND (SELECT intent > 0 FROM {0}.pipeline) \
             AND EXISTS (SELECT FROM jsonb_object_keys((binding #> '{{source,table,members}}') \
             || coalesce(binding #> '{{source,view,members}}', '{{}}')) member \
             JOIN pg_class ON oid = member::oid WHERE relpersistence = 'u')",
            self.schema
        )
    }

    /// Names the server's new run after a crash, and records what the crash owes.
    pub async fn begin_incarnation(&self) -> Result<()> {
        let sql = format!(
            "WITH named AS (INSERT INTO {0}.incarnation DEFAULT VALUES ON CONFLICT DO NOTHING) \
             INSERT INTO {0}.resyncs (stream, reason, explained) {1}",
            self.schema,
            self.emptied_by_crash()
        );
        self.query(&sql, &[]).await.map(drop)
    }

    pub async fn resyncs(&self) -> Result<Vec<Resync>> {
        let sql = format!(
            "SELECT id, stream, reason, explained FROM {}.resyncs UNION ALL SELECT 0, * FROM ({}) unrecorded ORDER BY id",
            self.schema,
            self.emptied_by_crash()
        );
        let resync = |row: tokio_postgres::Row| Resync {
            id: row.get(0),
            stream: row.get(1),
            reason: row.get(2),
            explained: row.get(3),
        };
        Ok(self.query(&sql, &[]).await?.into_iter().map(resync).collect())
    }

    pub async fn settle_resyncs(&self, ids: Vec<i64>) -> Result<()> {
        self.query(&format!("DELETE FROM {}.resyncs WHERE id = ANY ($1)", self.schema), &[&ids])
            .await
            .map(drop)
    }
}
