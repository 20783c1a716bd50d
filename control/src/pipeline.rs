//! The pipeline's one row, and the schemas that it has published.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};
use tidemark_connect::{Error, ErrorKind, Result};
use tidemark_rules::Seq;
use tidemark_rules::ownership::{Home, ServerRun};
use tidemark_rules::recovery::Mark;
use tidemark_rules::snapshot::Order;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::names::Places;
use tidemark_schemas::patterns::TablesSpec;
use tidemark_schemas::postgres::outbox::Outbox;
use tidemark_schemas::spec::OutboxSpec;

use crate::store::{Store, Transaction, from_json};

/// For a transaction that holds nothing of the application's, and needs the row that the lease's renewals lock.
pub(crate) const PATIENT: &str = "SET LOCAL lock_timeout = '10s';";

#[derive(Clone, Debug)]
pub struct PipelineState {
    pub format: i32,
    pub installation: String,
    pub home: Option<Home>,
    /// The server of which this one was found to be a physical clone.
    pub rival: Option<ServerRun>,
    /// When it last had a leader that published, in milliseconds since 1970.
    pub led_at: Option<i64>,
    pub outbox: Option<OutboxSpec>,
    pub patterns: Vec<TablesSpec>,
    pub places: Places,
    pub epoch: i64,
    /// The producer whose lease has not run out.
    pub leader: Option<String>,
    pub intent: Mark,
    pub published: Seq,
    /// The last leader's.
    pub order: Order,
    /// Rows below the watermark may have yet to be published.
    pub has_late_rows: bool,
    /// The outbox has been emptied up to here.
    pub trimmed: Seq,
    /// What last stopped a leader, until one gets past it.
    pub problem: Option<Problem>,
    /// The last time that a server was found to have lost history, and what was done.
    pub incident: Option<String>,
    /// A reconciler service has been heard from lately.
    pub has_reconciler: bool,
}

impl Store {
    /// The row, in any format. `None` also in a dump of the schema alone, which has the tables and nothing in them.
    pub async fn installed(&self) -> Result<Option<PipelineState>> {
        if !self.has_table("pipeline").await? {
            return Ok(None);
        }
        match self.pipeline().await {
            Err(error) if error.kind == ErrorKind::Missing => Ok(None),
            state => state.map(Some),
        }
    }

    pub(crate) fn not_set_up(&self) -> Error {
        Error::new(
            ErrorKind::NotInitialised,
            format!("pipeline {:?} is not set up in this PostgreSQL database", self.names.pipeline()),
            "run `tidemark init`, or check the database in TIDEMARK_POSTGRES_URL",
        )
    }

    pub async fn pipeline(&self) -> Result<PipelineState> {
        // `init` reads the row before it migrates it, so the later columns are not asked for by name.
        let sql = format!(
            "SELECT format, installation::text, outbox, epoch, CASE WHEN lease_until > clock_timestamp() THEN leader END, \
             intent_epoch, intent, published, problem, \
             to_char(incident_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS') || ' UTC: ' || incident, \
             reconciler_until > clock_timestamp(), trimmed, to_jsonb(p), \
             (extract(epoch FROM (to_jsonb(p) ->> 'led_at')::timestamptz) * 1000)::int8 FROM {}.pipeline p",
            self.schema
        );
        let row = self.one(&sql, &[]).await?;
        let mut columns: Json = row.get(12);
        Ok(PipelineState {
            format: row.get(0),
            installation: row.get(1),
            home: from_json(columns["home"].take())?,
            rival: columns["rival"].as_i64(),
            led_at: row.get(13),
            outbox: row.get::<_, Option<Json>>(2).map(from_json).transpose()?,
            patterns: from_json::<Option<_>>(columns["patterns"].take())?.unwrap_or_default(),
            places: from_json::<Option<_>>(columns["places"].take())?.unwrap_or_default(),
            epoch: row.get(3),
            leader: row.get(4),
            intent: Mark { epoch: row.get(5), watermark: row.get(6) },
            published: row.get(7),
            order: if columns["in_snapshot_order"] == true { Order::Snapshot } else { Order::Strict },
            has_late_rows: columns["has_late_rows"] == true,
            trimmed: row.get(11),
            problem: row.get::<_, Option<Json>>(8).map(from_json).transpose()?,
            incident: row.get(9),
            has_reconciler: row.get(10),
        })
    }

    pub async fn record_incident(&self, what: &str) -> Result<()> {
        let sql = format!("UPDATE {}.pipeline SET incident = $1, incident_at = now()", self.schema);
        self.query(&sql, &[&what]).await.map(drop)
    }

    /// Raising the revisions makes a running producer read the mapping again.
    pub(crate) async fn set_mapping(&self, mapping: Option<&OutboxSpec>) -> Result<()> {
        let sql = format!(
            "WITH changed AS (UPDATE {0}.pipeline SET outbox = $1 WHERE outbox IS DISTINCT FROM $1 RETURNING true) \
             UPDATE {0}.streams SET revision = revision + 1 WHERE EXISTS (SELECT FROM changed)",
            self.schema
        );
        self.query(&sql, &[&mapping.map(|mapping| json!(mapping))]).await.map(drop)
    }

    pub(crate) async fn set_patterns(&self, patterns: &[TablesSpec]) -> Result<()> {
        let sql = format!(
            "UPDATE {}.pipeline SET patterns = $1, places = $2 WHERE (patterns, places) <> ($1, $2)",
            self.schema
        );
        self.query(&sql, &[&json!(patterns), &json!(self.names.places())]).await.map(drop)
    }

    /// Refuses a file that has the topics or the ClickHouse database elsewhere than they were set up.
    pub(crate) fn check_places(&self, state: &PipelineState) -> Result<()> {
        let (installed, ours) = (&state.places, self.names.places());
        let (key, value) = match () {
            () if installed.database != ours.database => ("clickhouse.database", &installed.database),
            () if installed.topic_template != ours.topic_template => {
                ("kafka.topic_template", &installed.topic_template)
            }
            () => return Ok(()),
        };
        let value = value.as_ref().map_or("its default".to_owned(), |value| format!("{value:?}"));
        Err(Error::refused(
            format!("the pipeline was set up with `{key}` at {value}, and the file says otherwise"),
            "put it back; to move the pipeline, run `tidemark uninstall` first, and everything is loaded again",
        ))
    }

    /// The keys and records of the published schemas that are not among `known`.
    pub async fn schemas_other_than(&self, known: Vec<String>) -> Result<Vec<(String, Vec<u8>)>> {
        let sql = format!("SELECT key, record::text FROM {}.schemas WHERE key <> ALL ($1)", self.schema);
        let rows = self.query(&sql, &[&known]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get::<_, String>(1).into_bytes())).collect())
    }

    pub async fn schema_keys(&self) -> Result<BTreeSet<String>> {
        Ok(self
            .query(&format!("SELECT key FROM {}.schemas", self.schema), &[])
            .await?
            .iter()
            .map(|row| row.get(0))
            .collect())
    }

    /// Records with one frame read alike, so the first under each key is enough to decode its events.
    pub async fn keep_schema(&self, key: &str, record: &[u8]) -> Result<()> {
        let sql = format!("INSERT INTO {}.schemas VALUES ($1, $2::json) ON CONFLICT DO NOTHING", self.schema);
        self.query(&sql, &[&key, &String::from_utf8_lossy(record).into_owned()]).await.map(drop)
    }
}

impl Transaction<'_> {
    /// Deletes the outbox's rows in `(after, through]`, and commits.
    pub async fn trim(self, outbox: &Outbox, after: Seq, through: Seq) -> Result<()> {
        self.script(&outbox.trim(after, through)).await?;
        let note =
            format!("{PATIENT} UPDATE {}.pipeline SET trimmed = greatest(trimmed, {through})", self.schema);
        // The note locks the lease's row, so it goes in one message with the commit.
        self.0.commit_with(&note).await
    }
}
