//! Finds the outbox, tests what the barrier assumes of it, and looks at who holds it up.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tidemark_connect::postgres::{Param, standby, transpose};
use tidemark_connect::{Error, Result};
use tidemark_rules::Seq;
use tidemark_rules::frontier::Holder;
use tidemark_rules::provenance::Provenance;
use tidemark_rules::snapshot::Order;
use tidemark_schemas::binding::Binding;
use tidemark_schemas::postgres::outbox::Outbox;
use tidemark_schemas::postgres::rows::RowQueries;
use tidemark_schemas::spec::OutboxSpec;

use crate::late_rows::{LAST_DRAWN, last_drawn};
use crate::pipeline::PipelineState;
use crate::store::Store;

pub(crate) const HOLDERS: &str = "FROM pg_locks l WHERE l.locktype = 'relation' AND l.relation = ANY ($1) AND l.mode = 'RowExclusiveLock' \
     AND l.granted AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// A sequence that the column owns, or that its default draws from.
const SEQUENCE: &str = "SELECT s.oid, format('%I.%I', n.nspname, s.relname) \
     FROM pg_class s JOIN pg_namespace n ON n.oid = s.relnamespace WHERE s.relkind = 'S' AND s.oid IN ( \
     SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND refobjid = $1 AND refobjsubid = $2 AND deptype = 'i' \
     UNION SELECT d.refobjid FROM pg_attrdef a JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = a.oid \
     WHERE a.adrelid = $1 AND a.adnum = $2)";

/// What one statement saw, having found that the barrier's assumptions hold.
#[derive(Clone, Debug)]
pub struct Guard {
    pub head: Seq,
    /// Differs after any restart of the server. `None` after a crash, until a producer names the new run.
    pub incarnation: Option<String>,
    pub server_started: SystemTime,
}

/// A transaction that has drawn a seq and not ended.
#[derive(Clone, Debug, Serialize)]
pub struct Blocker {
    pub virtual_transaction: String,
    pub pid: Option<i32>,
    pub user: Option<String>,
    pub application: Option<String>,
    /// The name that it was prepared under.
    pub prepared: Option<String>,
    /// PostgreSQL shows other roles' start times only to members of `pg_read_all_stats`.
    pub age_seconds: Option<f64>,
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.prepared, self.pid) {
            (Some(name), _) => write!(f, "prepared transaction {name:?}")?,
            (None, Some(pid)) => write!(f, "pid {pid}")?,
            (None, None) => write!(f, "transaction {}", self.virtual_transaction)?,
        }
        self.user.iter().try_for_each(|user| write!(f, ", user {user}"))?;
        self.application.iter().try_for_each(|application| write!(f, ", application {application:?}"))?;
        self.age_seconds.iter().try_for_each(|age| write!(f, ", open for {age:.0} s"))
    }
}

/// Committed changes that wait behind a seq that has not committed.
#[derive(Clone, Debug, Serialize)]
pub struct Gap {
    pub seq: Seq,
    pub age_seconds: Option<f64>,
    pub blockers: Vec<Blocker>,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let blockers: Vec<_> = self.blockers.iter().map(Blocker::to_string).collect();
        write!(f, "seq {} is held open by {}", self.seq, blockers.join(" or "))?;
        self.age_seconds.iter().try_for_each(|age| write!(f, ", and later changes have waited {age:.0} s"))
    }
}

impl Store {
    pub async fn outbox(&self, mapping: Option<&OutboxSpec>) -> Result<Outbox> {
        let table =
            mapping.map_or_else(|| format!("{}.outbox", self.schema), |mapping| mapping.table.clone());
        let oid = self.find_relation(&table).await.map_err(|error| error.during("the outbox"))?;
        let relation = self.describe_one(oid, 0).await?;
        let name = mapping.map_or("seq", |mapping| &mapping.seq);
        let unfit = |why: &str| {
            Error::refused(
                format!("column {name:?} of outbox {relation} {why}"),
                format!(
                    "set `seq` to an indexed bigserial or identity column, among: {}",
                    relation.column_list()
                ),
            )
        };
        let column = relation.column(name).ok_or_else(|| unfit("does not exist"))?;
        let number = i64::from(column.number);
        let sequence = self
            .optional(SEQUENCE, &[&oid, &number])
            .await?
            .ok_or_else(|| unfit("draws from no sequence"))?;
        let indexed = self
            .optional("SELECT FROM pg_index WHERE indrelid = $1 AND indkey[0] = $2", &[&oid, &number])
            .await?;
        indexed.ok_or_else(|| unfit("is not the first column of any index"))?;
        Ok(Outbox {
            relation,
            sequence_oid: sequence.get(0),
            sequence: sequence.get(1),
            mapping: mapping.cloned(),
        })
    }

    /// Reads the head, and refuses in the same statement whatever would make the barrier unsound.
    pub async fn guard(&self, outbox: &Outbox, floor: Seq) -> Result<Guard> {
        self.guard_with(outbox, floor, &self.incarnation()).await
    }

    pub(crate) fn incarnation(&self) -> String {
        format!(
            "(SELECT concat(token, date_part('epoch', pg_postmaster_start_time())) FROM {}.incarnation)",
            self.schema
        )
    }

    /// Draws seqs that no row will have. They rise, and come with the [`Guard::incarnation`] that gave them.
    pub async fn draw(&self, outbox: &Outbox, count: usize) -> Result<(Vec<Seq>, Option<String>)> {
        let sql = format!(
            "SELECT ARRAY(SELECT nextval($1) FROM (SELECT generate_series(1, $2)) each_seq), {}",
            self.incarnation()
        );
        let row = self.one(&sql, &[&outbox.sequence_oid, &(count as i64)]).await?;
        Ok((row.get(0), row.get(1)))
    }

    pub async fn may_watch_draws(&self, outbox: &Outbox) -> Result<bool> {
        let sql = "SELECT FROM pg_class WHERE oid = $1 AND has_sequence_privilege(oid, 'SELECT')";
        Ok(self.optional(sql, &[&outbox.sequence_oid]).await?.is_some())
    }

    /// Has the server look at the sequence every `tick` for about `patience`, and returns its last seq once that is above `after`.
    pub async fn next_draw(
        &self,
        outbox: &Outbox,
        after: Seq,
        tick: Duration,
        patience: Duration,
    ) -> Result<Option<Seq>> {
        // No snapshot hides a draw. `pg_sequence_last_value` would take a writer's lock, and so hold the barrier.
        let sql = format!(
            "SELECT drawn FROM (SELECT (SELECT last_value::int8 - (NOT is_called)::int FROM {} WHERE look > 0) AS drawn \
             FROM generate_series(1, $2) look OFFSET 0) looks \
             WHERE CASE WHEN drawn > $1 THEN true ELSE pg_sleep($3) IS NULL END LIMIT 1",
            outbox.sequence
        );
        // A sleep is rounded up to the next millisecond.
        let looks = patience.div_duration_f64(tick + Duration::from_millis(1)) as i64;
        Ok(self.optional(&sql, &[&after, &looks.max(1), &tick.as_secs_f64()]).await?.map(|row| row.get(0)))
    }

    /// The same tests, before the pipeline's own tables exist.
    pub async fn check_outbox(&self, outbox: &Outbox) -> Result<Seq> {
        Ok(self.guard_with(outbox, 0, "NULL::text").await?.head)
    }

    async fn guard_with(&self, outbox: &Outbox, floor: Seq, incarnation: &str) -> Result<Guard> {
        let sql = format!(
            "SELECT {}, {incarnation}, pg_is_in_recovery(), s.seqcache, s.seqincrement, s.seqcycle, \
             (SELECT bool_and(relpersistence = 'p') FROM pg_class WHERE oid IN ($2, $3)), pg_postmaster_start_time() \
             FROM pg_sequence s WHERE s.seqrelid = $2",
            outbox.head("$1")
        );
        let row = self.one(&sql, &[&floor, &outbox.sequence_oid, &outbox.relation.oid]).await?;
        let sequence = &outbox.sequence;
        let refuse = |has: String, needs: &str| {
            Err(Error::refused(
                format!("sequence {sequence} has {has}, so a gap could be filled after it was passed"),
                format!("ALTER SEQUENCE {sequence} {needs}"),
            ))
        };
        match (row.get(2), row.get::<_, i64>(3), row.get::<_, i64>(4), row.get(5), row.get(6)) {
            (true, ..) => Err(standby()),
            (_, cache @ 2.., ..) => refuse(format!("CACHE {cache}"), "CACHE 1"),
            (_, _, increment, ..) if increment != 1 => {
                refuse(format!("INCREMENT {increment}"), "INCREMENT 1")
            }
            (_, _, _, true, _) => refuse("CYCLE".to_owned(), "NO CYCLE"),
            (.., false) => Err(Error::refused(
                format!("outbox {} or its sequence is unlogged, so a crash would empty it", outbox.relation),
                format!("ALTER TABLE {} SET LOGGED", outbox.relation.sql_name()),
            )),
            _ => Ok(Guard { head: row.get(0), incarnation: row.get(1), server_started: row.get(7) }),
        }
    }

    /// No change that has committed has a seq above this, and a copy that covers it has them all. Trimming cannot lower
    /// it, since it stays behind the intent.
    pub async fn head(&self, outbox: &Outbox) -> Result<Seq> {
        self.unless_late(outbox, &outbox.head("_tidemark.intent")).await
    }

    /// What a copy has to cover to have the rows up to `seq` that have committed.
    pub async fn covering(&self, outbox: &Outbox, seq: Seq) -> Result<Seq> {
        self.unless_late(outbox, &format!("{seq}::int8")).await
    }

    /// Where rows can be late, a seq says nothing of when it committed, and only the sequence's last value will do.
    async fn unless_late(&self, outbox: &Outbox, seq: &str) -> Result<Seq> {
        let sql = format!(
            "SELECT CASE WHEN has_late_rows THEN {LAST_DRAWN} ELSE {seq} END, current_user::text FROM {}.pipeline _tidemark",
            self.schema
        );
        last_drawn(outbox, &self.one(&sql, &[&outbox.sequence_oid]).await?)
    }

    /// Whether the sequence would hand out a seq that has already been passed, or has done so.
    pub async fn sequence_is_behind(&self, outbox: &Outbox, watermark: Seq) -> Result<bool> {
        let sql = format!(
            "SELECT CASE WHEN has_sequence_privilege($1, 'SELECT, USAGE') THEN pg_sequence_last_value($1) END, {} \
             FROM {}.pipeline _tidemark",
            outbox.has_reused_seq("_tidemark.trimmed"),
            self.schema
        );
        let row = self.one(&sql, &[&outbox.sequence_oid]).await?;
        Ok(row.get::<_, Option<Seq>>(0).is_some_and(|last| last < watermark) || row.get(1))
    }

    pub async fn holders(&self, outbox: &Outbox) -> Result<BTreeSet<Holder>> {
        self.holders_of(vec![outbox.sequence_oid]).await
    }

    /// The open transactions that have written to a stream's table.
    pub async fn writers(&self, binding: &Binding) -> Result<BTreeSet<Holder>> {
        self.holders_of(binding.source.table.members.keys().copied().collect()).await
    }

    /// Those that have drawn from one of these sequences, or written to one of these tables.
    pub(crate) async fn holders_of(&self, relations: Vec<u32>) -> Result<BTreeSet<Holder>> {
        let rows = self.query(&format!("SELECT l.virtualtransaction {HOLDERS}"), &[&relations]).await?;
        Ok(rows.iter().map(|row| Holder(row.get(0))).collect())
    }

    /// The first seq above `watermark`, and how long ago it was queued if the outbox says.
    pub async fn first_above(&self, outbox: &Outbox, watermark: Seq) -> Result<Option<(Seq, Option<f64>)>> {
        Ok(self.optional(&outbox.first_above(), &[&watermark]).await?.map(|row| (row.get(0), row.get(1))))
    }

    /// The gap that holds up the pipeline.
    pub async fn holding_gap(&self, outbox: &Outbox, pipeline: &PipelineState) -> Result<Option<Gap>> {
        match pipeline.order {
            Order::Strict => self.gap(outbox, pipeline.intent.watermark, pipeline.has_late_rows).await,
            Order::Snapshot => Ok(None),
        }
    }

    /// The gap right above `watermark`, if a transaction holds it open. With `has_late_rows`, what waits behind it may
    /// be only seqs that the producer has drawn.
    pub async fn gap(&self, outbox: &Outbox, watermark: Seq, has_late_rows: bool) -> Result<Option<Gap>> {
        let age_seconds = match self.first_above(outbox, watermark).await? {
            Some((seq, age_seconds)) if seq > watermark + 1 => age_seconds,
            None if has_late_rows => None,
            _ => return Ok(None),
        };
        let blockers = self.blockers(outbox.sequence_oid).await?;
        Ok((!blockers.is_empty()).then_some(Gap { seq: watermark + 1, age_seconds, blockers }))
    }

    /// The oldest transactions that have drawn from a sequence. It takes a moment, in which the ordinary writers that
    /// also hold the lock finish.
    pub(crate) async fn blockers(&self, sequence: u32) -> Result<Vec<Blocker>> {
        let lingering: Vec<String> =
            self.holders_of(vec![sequence]).await?.into_iter().map(|holder| holder.0).collect();
        tokio::time::sleep(Duration::from_millis(if lingering.is_empty() { 0 } else { 100 })).await;
        let sql = format!(
            "SELECT h.virtualtransaction, h.pid, coalesce(a.usename, p.owner)::text, nullif(a.application_name, ''), p.gid, \
             date_part('epoch', clock_timestamp() - coalesce(a.xact_start, p.prepared)) AS age \
             FROM (SELECT l.* {HOLDERS} AND l.virtualtransaction = ANY ($2)) h LEFT JOIN pg_stat_activity a ON a.pid = h.pid \
             LEFT JOIN pg_prepared_xacts p ON h.pid IS NULL AND p.transaction IN \
             (SELECT transactionid FROM pg_locks WHERE virtualtransaction = h.virtualtransaction AND granted) \
             ORDER BY age DESC NULLS LAST LIMIT 5"
        );
        let blocker = |row: tokio_postgres::Row| Blocker {
            virtual_transaction: row.get(0),
            pid: row.get(1),
            user: row.get(2),
            application: row.get(3),
            prepared: row.get(4),
            age_seconds: row.get(5),
        };
        Ok(self.query(&sql, &[&vec![sequence], &lingering]).await?.into_iter().map(blocker).collect())
    }

    /// Fails as queuing keys would for want of a right or a fitting value, and queues nothing.
    pub async fn probe_queue(&self, outbox: &Outbox, binding: &Binding) -> Result<()> {
        outbox.page(&[binding])?;
        self.queue_keys::<&str>(outbox, binding, Provenance::Repair, &[]).await.map(drop)
    }

    /// Puts keys into the outbox, which is the one way into ClickHouse, and returns what a copy with them covers.
    pub async fn queue_keys<S: AsRef<str>>(
        &self,
        outbox: &Outbox,
        binding: &Binding,
        provenance: Provenance,
        keys: &[Vec<S>],
    ) -> Result<Seq> {
        let sql = outbox.queue(binding, provenance, &RowQueries::new(binding).given_keys())?;
        let columns =
            transpose(keys.iter().map(|key| key.iter().map(AsRef::as_ref)), binding.schema.key.len());
        let params: Vec<&dyn Param> = columns.iter().map(|column| column as &dyn Param).collect();
        match self.under(&outbox.brief_queue_prelude(binding)).one(&sql, &params).await?.get(1) {
            0 => Ok(0),
            seq => self.covering(outbox, seq).await,
        }
    }
}
