//! The lease and the intent, which share one row in PostgreSQL.
//!
//! The lease's expiry only decides when a standby may try. Safety comes from the epoch, on which every
//! write here is conditional, and from Kafka's own fencing.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use serde_json::json;
use tidemark_connect::{Error, ErrorKind, Result, failpoint};
use tidemark_rules::Seq;
use tidemark_rules::recovery::Mark;
use tidemark_rules::snapshot::Order;
use tidemark_schemas::binding::Problem;
use tokio::sync::watch;

use crate::pipeline::PATIENT;
use crate::store::{Store, Transaction};

const STANDBY_POLL: Duration = Duration::from_millis(150);
const RENEWALS_PER_LEASE: u32 = 5;

pub struct Lease {
    store: Store,
    duration: Duration,
    pub epoch: i64,
    /// The highest intent of any earlier term.
    pub unmet: Seq,
    /// When the server that granted it had started.
    pub server_started: SystemTime,
    /// The last intent that this term has seen committed.
    intent: AtomicI64,
    has_intended: AtomicBool,
    /// The last manifest that this term has seen committed.
    pub published: watch::Sender<Seq>,
    /// What `status` should say. The outer `None` leaves an earlier term's report standing.
    problem: Mutex<Option<Option<Problem>>>,
}

/// [`tidemark_rules::recovery::may_intend`], as a condition on the pipeline's row.
pub fn may_intend(Mark { epoch, watermark }: Mark) -> String {
    format!("epoch = {epoch} AND ({watermark} = 0 OR (intent_epoch, intent) >= ({epoch}, {watermark}))")
}

fn deposed() -> Error {
    Error::superseded("this producer no longer leads: another has the lease, or PostgreSQL went back in time")
}

impl Lease {
    /// Stands by until the lease is free. `standing_by` is awaited once, if it is not free at first.
    pub async fn acquire(
        store: Store,
        duration: Duration,
        standing_by: impl Future<Output = Result<()>>,
    ) -> Result<Self> {
        store.migrate_if_outdated().await?;
        store.require_installed().await?;
        let host = nix::unistd::gethostname().unwrap_or_default();
        let name = format!("{} pid {}", host.to_string_lossy(), std::process::id());
        let take = format!(
            "UPDATE {}.pipeline SET epoch = epoch + 1, unmet = greatest(unmet, intent), leader = $1, \
             lease_until = clock_timestamp() + make_interval(secs => $2) \
             WHERE lease_until < clock_timestamp() RETURNING epoch, unmet, pg_postmaster_start_time()",
            store.schema
        );
        let mut standing_by = Some(standing_by);
        loop {
            if let Some(row) = store.optional(&take, &[&name, &duration.as_secs_f64()]).await? {
                let (intent, has_intended, published, problem) = Default::default();
                return Ok(Self {
                    store,
                    duration,
                    epoch: row.get(0),
                    unmet: row.get(1),
                    server_started: row.get(2),
                    intent,
                    has_intended,
                    published,
                    problem,
                });
            }
            if let Some(standing_by) = standing_by.take() {
                standing_by.await?;
            }
            tokio::time::sleep(STANDBY_POLL).await;
        }
    }

    pub fn report(&self, problem: Option<Problem>) {
        *self.problem.lock().unwrap_or_else(PoisonError::into_inner) = Some(problem);
    }

    /// A condition on the pipeline's row.
    pub(crate) fn is_ours(&self) -> String {
        may_intend(Mark { epoch: self.epoch, watermark: self.intent.load(Ordering::SeqCst) })
    }

    /// [`Self::commit_intent`] for the watermark at which a term begins. With it, the others learn of the term's order.
    pub async fn commit_first_intent(
        &self,
        store: &Store,
        through: Seq,
        order: Order,
        has_late_rows: bool,
    ) -> Result<()> {
        let transaction = store.begin().await?;
        transaction.bare(PATIENT).await?;
        let settings =
            format!(", in_snapshot_order = {}, has_late_rows = {has_late_rows}", order == Order::Snapshot);
        self.intend(transaction, through, &settings).await
    }

    /// Ends the transaction by recording, durably, that seqs up to `through` may be published.
    ///
    /// That flushes all that the transaction read, including rows that were committed asynchronously. Without it
    /// a crash could take those back and hand their seqs out again, below the watermark.
    pub async fn commit_intent(&self, transaction: Transaction<'_>, through: Seq) -> Result<()> {
        self.intend(transaction, through, "").await
    }

    async fn intend(&self, transaction: Transaction<'_>, through: Seq, settings: &str) -> Result<()> {
        failpoint("before_intent");
        self.commit_through(transaction, through, settings).await?;
        failpoint("after_intent");
        Ok(())
    }

    /// Commits durably, unless another producer leads by now.
    pub async fn commit_as_leader(&self, transaction: Transaction<'_>) -> Result<()> {
        self.commit_through(transaction, self.intent.load(Ordering::SeqCst), "").await
    }

    /// `settings` are further assignments to the pipeline's row.
    async fn commit_through(&self, transaction: Transaction<'_>, through: Seq, settings: &str) -> Result<()> {
        // Dividing by zero keeps a deposed leader's COMMIT, which is in the same message, from being run.
        let statement = format!(
            "WITH led AS (UPDATE {}.pipeline SET intent_epoch = {}, intent = {through}, led_at = now(){settings} WHERE {} RETURNING true) \
             SELECT 1 / count(*) FROM led",
            transaction.schema,
            self.epoch,
            self.is_ours()
        );
        let committed = transaction.0.commit_with(&statement).await;
        committed.map_err(|error| if error.kind == ErrorKind::BadData { deposed() } else { error })?;
        self.intent.store(through, Ordering::SeqCst);
        self.has_intended.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// Makes PostgreSQL remember all that Kafka has published, up to `mark`, and ends the term.
    pub async fn catch_up(&self, transaction: &Transaction<'_>, mark: Mark) -> Result<()> {
        let sql = format!(
            "UPDATE {}.pipeline SET epoch = greatest(epoch, $2), intent_epoch = $2, intent = $3, published = $3, \
             trimmed = 0, lease_until = '-infinity' WHERE epoch = $1 RETURNING true",
            transaction.schema
        );
        transaction
            .optional(&sql, &[&self.epoch, &mark.epoch, &mark.watermark])
            .await?
            .map(drop)
            .ok_or_else(deposed)
    }

    async fn extend(&self, seconds: f64) -> Result<()> {
        let sql = format!(
            "UPDATE {}.pipeline SET lease_until = clock_timestamp() + make_interval(secs => $1), published = greatest(published, $2), \
             problem = CASE WHEN $3 THEN $4 ELSE problem END, led_at = CASE WHEN $5 THEN now() ELSE led_at END WHERE {} RETURNING true",
            self.store.schema,
            self.is_ours()
        );
        let published = *self.published.borrow();
        let report = self.problem.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let problem = report.clone().flatten().map(|problem| json!(problem));
        let leads = self.has_intended.load(Ordering::SeqCst);
        let row =
            self.store.optional(&sql, &[&seconds, &published, &report.is_some(), &problem, &leads]).await?;
        row.map(drop).ok_or_else(deposed)
    }

    /// Also brings PostgreSQL's copy of the watermark up to date.
    pub async fn renew(&self) -> Result<()> {
        self.extend(self.duration.as_secs_f64()).await
    }

    /// Returns only when the lease is lost.
    pub async fn keep(&self) -> Result<Infallible> {
        loop {
            tokio::time::sleep(self.duration / RENEWALS_PER_LEASE).await;
            self.renew().await?;
        }
    }

    /// Lets a standby take over at once.
    pub async fn release(&self) -> Result<()> {
        failpoint("before_release");
        match tokio::time::timeout(self.duration, self.extend(-1.0)).await {
            Ok(Err(error)) if error.kind != ErrorKind::Superseded => Err(error),
            // Someone else has it, or it has run out by itself.
            _ => Ok(()),
        }
    }
}
