//! Whether capture can queue changes into Tidemark's own outbox, and what it has left unqueued.

use serde::Serialize;
use tidemark_connect::{Result, metrics};
use tidemark_rules::space::{Mark, Room};
use tidemark_schemas::binding::Problem;
use tidemark_schemas::postgres::outbox::Outbox;
use tidemark_schemas::postgres::support::{lacking, render_with};

use crate::store::{Store, Transaction};

const MISSED: &str =
    "capture could not queue some changes, since the outbox was full, out of reach, truncated or restored";

/// Without a right to a sequence it reads as unused, and [`Store::lack_of_capture`] says so.
const STATE: &str = "SELECT CASE WHEN has_sequence_privilege(to_regclass({room_name}), 'SELECT') \
     THEN pg_sequence_last_value(to_regclass({room_name})) END, \
     (SELECT ARRAY[coalesce(CASE WHEN has_sequence_privilege(oid, 'SELECT') THEN pg_sequence_last_value(oid) END, 0), \
     xmin::text::int8, (SELECT count(*) FROM aclexplode(relacl))] FROM pg_class WHERE oid = to_regclass({missed_name})), \
     missed FROM {schema}.pipeline";

/// A captured table's own sequences that its trigger function may not read, as after the table was given another owner.
/// For each, the grant that mends that, and whether this role may make it.
const UNREADABLE: &str = "SELECT DISTINCT format('GRANT SELECT ON SEQUENCE %s TO %s', s.oid::regclass, f.proowner::regrole), \
     pg_has_role(s.relowner, 'USAGE') FROM pg_proc f JOIN pg_trigger t ON t.tgfoid = f.oid \
     JOIN pg_depend d ON (d.refclassid, d.refobjid, d.classid) = ('pg_class'::regclass, t.tgrelid, 'pg_class'::regclass) \
     JOIN pg_class s ON s.oid = d.objid WHERE f.pronamespace = to_regnamespace({schema_name}) AND starts_with(f.proname, {capture_prefix}) \
     AND CASE s.relkind WHEN 'S' THEN NOT has_sequence_privilege(f.proowner, s.oid, 'SELECT, USAGE') END ORDER BY 1";

#[derive(Clone, Debug)]
pub struct CaptureState {
    /// `None` while it is off.
    pub room: Option<Room>,
    /// `None` until `init` has installed this release's capture.
    pub mark: Option<Mark>,
    /// The last one for which resyncs were recorded.
    followed: Option<Mark>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct OutboxSize {
    pub bytes: u64,
    pub limit: Option<u64>,
}

impl OutboxSize {
    pub fn export(self) {
        metrics::OUTBOX_BYTES.set(self.bytes as i64);
        metrics::OUTBOX_LIMIT.set(self.limit.unwrap_or(0) as i64);
    }
}

impl CaptureState {
    fn has_draws(&self) -> bool {
        self.mark.unwrap_or_default().draws != self.followed.unwrap_or_default().draws
    }

    /// Whether changes may have gone unqueued that no resync is recorded for.
    pub fn has_missed(&self) -> bool {
        self.has_draws()
            || self
                .followed
                .is_some_and(|followed| self.mark.unwrap_or_default().may_have_failed_since(followed))
    }

    pub fn is_followed(&self) -> bool {
        self.mark == self.followed
    }

    pub fn is_installed(&self) -> bool {
        self.mark.is_some() || self.followed.is_some()
    }

    fn missed_problem(&self) -> Option<Problem> {
        let cause = match self.room {
            Some(Room { is_full: true, limit, .. }) => format!(
                "the outbox has passed `max_outbox_bytes` ({}), and capture has stopped queuing changes",
                bytesize::ByteSize(limit)
            ),
            _ => MISSED.to_owned(),
        };
        let mend = "a running producer drains the outbox, and the reconciler then resyncs every stream";
        self.has_missed().then(|| Problem::new(cause, mend))
    }
}

impl Store {
    fn own(&self, template: &str) -> String {
        render_with(template, &self.names, &[])
    }

    pub async fn capture_state(&self) -> Result<CaptureState> {
        let row = self.one(&self.own(STATE), &[]).await?;
        let room = row.get::<_, Option<i64>>(0).and_then(Room::from_number);
        let mark = |column| {
            let [draws, revision, grants] = row.get::<_, Option<Vec<i64>>>(column)?.try_into().ok()?;
            Some(Mark { draws, revision, grants })
        };
        Ok(CaptureState { room, mark: mark(1), followed: mark(2) })
    }

    /// The first thing that capture needs and does not have.
    pub async fn lack_of_capture(&self) -> Result<Option<Problem>> {
        let cause = match self.optional(&lacking(&self.names), &[]).await? {
            Some(row) => {
                let [role, privilege, kind, name] = [0, 1, 2, 3].map(|column| row.get::<_, &str>(column));
                let object = format!("{} {name}", kind.to_lowercase());
                match row.get::<_, Option<bool>>(4) {
                    None => format!("capture needs {object}, which is missing"),
                    Some(_) => {
                        format!("capture needs {privilege} on {object} for role {role}, which lacks it")
                    }
                }
            }
            None => {
                let is_on = self.own("SELECT FROM {room} WHERE is_called AND last_value <> 0");
                if self.optional(&is_on, &[]).await?.is_some() {
                    return Ok(None);
                }
                "capture is off, as it is in a subscriber to its own outbox".to_owned()
            }
        };
        Ok(Some(Problem::new(cause, "run `tidemark init`")))
    }

    /// It costs the copy nothing, and fails the application's `lastval()`.
    pub async fn unreadable_own_sequence(&self) -> Result<Option<Problem>> {
        Ok(self.optional(&self.own(UNREADABLE), &[]).await?.map(|row| {
            let mend =
                format!("run `tidemark init` as a member of the table's owner, or {}", row.get::<_, &str>(0));
            Problem::new(
                "capture may not read a captured table's sequence, so lastval() fails after an insert",
                mend,
            )
        }))
    }

    pub(crate) async fn grant_own_sequences(&self) -> Result<()> {
        for row in self.query(&self.own(UNREADABLE), &[]).await?.iter().filter(|row| row.get(1)) {
            self.script(row.get(0)).await?;
        }
        Ok(())
    }

    async fn record_mark(&self, Mark { draws, revision, grants }: Mark) -> Result<()> {
        let sql = format!("UPDATE {}.pipeline SET missed = $1", self.schema);
        self.query(&sql, &[&vec![draws, revision, grants]]).await.map(drop)
    }

    /// From here on, a change to the rights on `missed` counts too.
    pub(crate) async fn begin_following_marks(&self, state: &CaptureState) -> Result<()> {
        match state.mark.filter(|_| state.followed.is_none()) {
            Some(mark) => self.record_mark(Mark { draws: 0, ..mark }).await,
            None => Ok(()),
        }
    }

    /// The bytes of the outbox's own table and of its spare, with their indexes.
    pub async fn outbox_bytes(&self) -> Result<[u64; 2]> {
        let sql = "SELECT pg_total_relation_size({outbox_name}), coalesce(pg_total_relation_size(to_regclass({spare_name})), 0)";
        let row = self.one(&self.own(sql), &[]).await?;
        Ok([0, 1].map(|column| row.get::<_, i64>(column) as u64))
    }

    /// Of an adopted outbox too, which has no limit.
    pub async fn outbox_size(&self, outbox: &Outbox) -> Result<OutboxSize> {
        let sql = "SELECT coalesce(sum(pg_total_relation_size(member)), 0)::int8 FROM unnest($1) member";
        let bytes: i64 =
            self.one(sql, &[&outbox.relation.members.keys().copied().collect::<Vec<_>>()]).await?.get(0);
        Ok(OutboxSize { bytes: bytes as u64, limit: self.capture_state().await?.room.map(|room| room.limit) })
    }

    pub async fn set_room(&self, room: Room) -> Result<()> {
        self.query(&self.own("SELECT FROM {set_room}($1)"), &[&room.number()]).await.map(drop)
    }

    /// Truncates one of the outbox's tables if it has no row. It fails at once if anyone uses that table.
    pub async fn empty_outbox_table(&self, is_spare: bool) -> Result<()> {
        let table = self.own(if is_spare { "{spare}" } else { "{outbox}" });
        self.for_each(&self.own("SELECT FROM {empty}($1::regclass)"), &[&table], |_| Ok(())).await
    }

    /// Whether a transaction that has left a change unqueued may still commit it.
    pub async fn has_unqueued_writer(&self) -> Result<bool> {
        Ok(!self.holders_of(self.missed_sequence().await?).await?.is_empty())
    }

    async fn missed_sequence(&self) -> Result<Vec<u32>> {
        self.oids("to_regclass", vec![self.own("{missed}")]).await
    }

    /// [`CaptureState::missed_problem`], with the transaction that the resyncs wait for.
    pub(crate) async fn unqueued(&self, state: &CaptureState) -> Result<Option<Problem>> {
        let Some(mut problem) = state.missed_problem() else { return Ok(None) };
        if let Some(blocker) = self.blockers(self.missed_sequence().await?[0]).await?.first() {
            problem.mend = format!("let {blocker} end, which has such changes; then {}", problem.mend);
        }
        Ok(Some(problem))
    }
}

impl Transaction<'_> {
    /// Owes every stream a resync for any changes up to `state`'s mark, which must all have committed.
    pub async fn follow_mark(&self, state: &CaptureState) -> Result<()> {
        for stream in self.streams().await?.iter().filter(|_| state.has_missed()) {
            let explained = state.has_draws() && !stream.binding.loses_changes();
            self.add_resync(stream.binding.name(), MISSED, explained).await?;
        }
        self.record_mark(state.mark.unwrap_or_default()).await
    }
}
