//! Comparisons that the reconciler has yet to make, after changes that fired no trigger.

use std::fmt;

use serde_json::{Value as Json, json};
use tidemark_connect::Result;
use tidemark_rules::Seq;
use tidemark_schemas::binding::Binding;
use tidemark_schemas::partitions::Slice;

use crate::store::{Store, from_json};
use crate::survey::Survey;

const JOINED_CHANGE: &str = "a table that its view joins was changed";

#[derive(Clone, Debug)]
pub struct Resync {
    pub id: i64,
    pub stream: String,
    pub reason: String,
    pub explained: bool,
    /// The only keys that have to be compared.
    pub slice: Option<Slice>,
    /// The first of the changes without a key that it stands for.
    seq: Option<Seq>,
    /// More of those may yet be added to it, so no pass can settle it.
    is_open: bool,
}

impl Resync {
    /// Whether a copy without it can lack a change up to `committed`. A joined table may be written all the time, and
    /// one who waits must not be held by what came later.
    pub fn concerns(&self, committed: Seq) -> bool {
        self.seq.is_none_or(|seq| seq <= committed)
    }
}

impl fmt::Display for Resync {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {} needs a resync, because {}", self.stream, self.reason)
    }
}

fn read(row: tokio_postgres::Row) -> Result<Resync> {
    Ok(Resync {
        id: row.get(0),
        stream: row.get(1),
        reason: row.get(2),
        explained: row.get(3),
        slice: row.get::<_, Option<Json>>(4).map(from_json).transpose()?,
        seq: row.get(5),
        is_open: row.get(6),
    })
}

impl Store {
    pub async fn add_resync(&self, stream: &str, reason: &str, explained: bool) -> Result<()> {
        self.add_resync_of(stream, reason, explained, None).await
    }

    pub(crate) async fn add_resync_of(
        &self,
        stream: &str,
        reason: &str,
        explained: bool,
        slice: Option<&Slice>,
    ) -> Result<()> {
        // The new id keeps a pass that began earlier from settling it.
        let sql = format!(
            "WITH replaced AS (DELETE FROM {0}.resyncs WHERE stream = $1 AND reason = $2 AND slice IS NOT DISTINCT FROM $4) \
             INSERT INTO {0}.resyncs (stream, reason, explained, slice) VALUES ($1, $2, $3, $4)",
            self.schema
        );
        tracing::warn!(stream, reason, "a resync is needed");
        self.query(&sql, &[&stream, &reason, &explained, &slice.map(|slice| json!(slice))]).await.map(drop)
    }

    /// Records a committed change that was queued without a key. A resync that no pass has begun already covers it.
    pub async fn add_keyless_change(&self, binding: &Binding, seq: Seq) -> Result<()> {
        let is_joined = !binding.joined().is_empty();
        let reason = if is_joined {
            JOINED_CHANGE
        } else {
            "the trigger could not read a key, or a large statement lost its buffered keys"
        };
        let sql = format!(
            "INSERT INTO {0}.resyncs (stream, reason, explained, seq) SELECT $1, $2, $3, $4 \
             WHERE NOT EXISTS (SELECT FROM {0}.resyncs WHERE stream = $1 AND seq <= $4 AND NOT is_begun) RETURNING id",
            self.schema
        );
        let added = self.query(&sql, &[&binding.name(), &reason, &is_joined, &seq]).await?;
        if !is_joined && !added.is_empty() {
            tracing::warn!(stream = binding.name(), reason, "a resync is needed");
        }
        Ok(())
    }

    /// The resyncs that a full pass which starts now can settle.
    pub async fn begin_resyncs(&self, stream: &str) -> Result<Vec<Resync>> {
        // The reconciler may not update the table. With nothing new the ids stay, so that a pass can be resumed.
        let sql = format!(
            "WITH keyless AS (DELETE FROM {0}.resyncs WHERE stream = $1 AND seq IS NOT NULL \
             AND EXISTS (SELECT FROM {0}.resyncs WHERE stream = $1 AND seq IS NOT NULL AND NOT is_begun) RETURNING *) \
             INSERT INTO {0}.resyncs (stream, reason, explained, seq, is_begun) \
             SELECT stream, reason, explained, min(seq), true FROM keyless GROUP BY 1, 2, 3",
            self.schema
        );
        self.query(&sql, &[&stream]).await?;
        let mut resyncs = self.resyncs().await?;
        resyncs.retain(|resync| resync.stream == stream && !resync.is_open);
        Ok(resyncs)
    }

    /// [`Self::resyncs`], and those that are still in the outbox. A heartbeat would otherwise vouch for the copy as
    /// soon as their seqs were served. The outbox is read first, since they pass from there.
    pub async fn resyncs_with_queued(&self, survey: &Survey) -> Result<Vec<Resync>> {
        let mut queued = Vec::new();
        let joins = survey.streams.iter().any(|stream| !stream.binding().joined().is_empty());
        if joins && survey.outbox.mapping.is_none() {
            let sql = format!(
                "SELECT 0::int8, stream, $1, true, NULL::jsonb, min(seq), true FROM {0}.outbox \
                 WHERE seq > (SELECT CASE WHEN has_late_rows THEN trimmed ELSE intent END FROM {0}.pipeline) \
                 AND cardinality(key) = 0 GROUP BY stream",
                self.schema
            );
            queued = self.query(&sql, &[&JOINED_CHANGE]).await?;
        }
        let mut resyncs = self.resyncs().await?;
        for row in queued {
            resyncs.push(read(row)?);
        }
        Ok(resyncs)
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
            "SELECT id, stream, reason, explained, slice, seq, seq IS NOT NULL AND NOT is_begun FROM {}.resyncs \
             UNION ALL SELECT 0, *, NULL, NULL, false FROM ({}) unrecorded ORDER BY id",
            self.schema,
            self.emptied_by_crash()
        );
        self.query(&sql, &[]).await?.into_iter().map(read).collect()
    }

    pub async fn settle_resyncs(&self, ids: Vec<i64>) -> Result<()> {
        self.query(&format!("DELETE FROM {}.resyncs WHERE id = ANY ($1)", self.schema), &[&ids])
            .await
            .map(drop)
    }
}
