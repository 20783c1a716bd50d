//! What a batch in snapshot order asks of PostgreSQL. [`tidemark_rules::snapshot`] says why, and in which order.

use std::collections::BTreeSet;

use tidemark_connect::{Error, Result};
use tidemark_rules::Seq;
use tidemark_rules::frontier::Holder;
use tidemark_rules::ledger::Span;
use tidemark_schemas::postgres::ident;
use tidemark_schemas::postgres::outbox::Outbox;
use tokio_postgres::Row;

use crate::outbox::HOLDERS;
use crate::store::Store;
use crate::survey::{Survey, Surveyed};

/// Of the sequence in `$1`. NULL without the right to read it.
pub(crate) const LAST_DRAWN: &str =
    "CASE WHEN has_sequence_privilege($1, 'SELECT, USAGE') THEN coalesce(pg_sequence_last_value($1), 0) END";

/// Whether the snapshot has a transaction of holder `l` as running or as yet to begin.
const IS_HIDDEN: &str = "EXISTS (SELECT FROM pg_locks own WHERE own.virtualtransaction = l.virtualtransaction \
     AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock' AND own.granted \
     AND (age(own.transactionid) <= age(pg_snapshot_xmax(pg_current_snapshot())::xid) \
     OR own.transactionid = ANY (ARRAY(SELECT pg_snapshot_xip(pg_current_snapshot())::xid))))";

/// Reads a row of [`LAST_DRAWN`] and the current user.
pub(crate) fn last_drawn(outbox: &Outbox, row: &Row) -> Result<Seq> {
    row.get::<_, Option<Seq>>(0).ok_or_else(|| {
        Error::refused(
            format!("in snapshot order this role has to read sequence {}", outbox.sequence),
            format!("GRANT SELECT ON SEQUENCE {} TO {}", outbox.sequence, ident(row.get(1))),
        )
    })
}

impl Store {
    pub async fn last_drawn(&self, outbox: &Outbox) -> Result<Seq> {
        let sql = format!("SELECT {LAST_DRAWN}, current_user::text");
        last_drawn(outbox, &self.one(&sql, &[&outbox.sequence_oid]).await?)
    }

    /// Whether this is the run of the server that a [`crate::Guard`] named.
    pub async fn is_in(&self, incarnation: &str) -> Result<bool> {
        let row = self.one(&format!("SELECT {}", self.incarnation()), &[]).await?;
        Ok(row.get::<_, Option<&str>>(0) == Some(incarnation))
    }

    /// The holders of the sequence's lock that had certainly not committed when this transaction took its snapshot.
    pub async fn hidden_holders(&self, outbox: &Outbox) -> Result<BTreeSet<Holder>> {
        let sql = format!(
            "WITH pg_locks AS MATERIALIZED (TABLE pg_catalog.pg_locks) SELECT l.virtualtransaction {HOLDERS} AND {IS_HIDDEN}"
        );
        Ok(self
            .query(&sql, &[&vec![outbox.sequence_oid]])
            .await?
            .iter()
            .map(|row| Holder(row.get(0)))
            .collect())
    }

    /// The outbox's first `limit` seqs in these spans, which must rise.
    pub async fn seqs_within(&self, outbox: &Outbox, spans: &[Span], limit: usize) -> Result<Vec<Seq>> {
        let (afters, throughs): (Vec<_>, Vec<_>) =
            spans.iter().map(|span| (span.after, span.through)).unzip();
        let rows = self.query(&outbox.seqs_within(), &[&afters, &throughs, &(limit as i64)]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// Whether the outbox has all that the copy lacks: no load, resync, rebuild or repair is pending, and capture is whole.
    pub async fn outbox_has_all(&self, survey: &Survey) -> Result<bool> {
        let is_captured =
            |stream: &Surveyed| matches!(stream.change, Ok(None)) && !stream.current().loses_changes();
        let sql = format!(
            "SELECT FROM {0}.loads WHERE list IS NULL AND is_needed UNION ALL SELECT FROM {0}.resyncs \
             UNION ALL SELECT FROM {0}.streams WHERE is_unverified OR finding IS NOT NULL LIMIT 1",
            self.schema
        );
        Ok(survey.streams.iter().all(is_captured)
            && self.optional(&sql, &[]).await?.is_none()
            && !self.capture_state().await?.has_missed())
    }
}
