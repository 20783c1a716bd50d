//! What PostgreSQL remembers of the reconciler's passes, and of its reclaiming.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use tidemark_connect::Result;
use tidemark_connect::postgres::Param;
use tidemark_rules::Seq;
use tidemark_schemas::binding::Problem;
use tidemark_schemas::stream::StreamSchema;

use crate::store::{Store, from_json};

pub const REPAIR: &str = "run `tidemark reconcile --once --repair`";

/// What a stream's last full pass left unmended.
#[derive(Clone, Debug)]
pub struct Leftover {
    pub problem: Problem,
    pub is_braked: bool,
}

impl Store {
    /// Says that a reconciler will be repairing for this long.
    pub async fn announce_reconciler(&self, duration: Duration) -> Result<()> {
        let sql = format!(
            "UPDATE {}.pipeline SET reconciler_until = clock_timestamp() + make_interval(secs => $1)",
            self.schema
        );
        self.query(&sql, &[&duration.as_secs_f64()]).await.map(drop)
    }

    /// One that cannot be read only costs a fresh start.
    pub async fn checkpoint<T: DeserializeOwned>(&self, stream: &str, runner: &str) -> Result<Option<T>> {
        let sql = format!("SELECT passes -> $2 FROM {}.streams WHERE name = $1", self.schema);
        let stored: Option<Json> = self.one(&sql, &[&stream, &runner]).await?.get(0);
        Ok(stored.and_then(|stored| serde_json::from_str(stored.as_str()?).ok()))
    }

    pub async fn save_checkpoint<T: Serialize>(
        &self,
        stream: &str,
        runner: &str,
        checkpoint: Option<&T>,
    ) -> Result<()> {
        let sql = format!(
            "UPDATE {}.streams SET passes = passes || jsonb_build_object($2, $3) WHERE name = $1",
            self.schema
        );
        // As text, because jsonb refuses the NUL that a damaged key may hold.
        let text = checkpoint.map(|checkpoint| json!(checkpoint).to_string());
        self.query(&sql, &[&stream, &runner, &text.as_deref()]).await.map(drop)
    }

    /// `verified` is the watermark at which the pass found the copy equal, if it did. The runner's checkpoint goes.
    pub async fn conclude_pass(
        &self,
        schema: &StreamSchema,
        runner: &str,
        leftover: Option<&Leftover>,
        verified: Option<Seq>,
    ) -> Result<()> {
        let sql = format!(
            "UPDATE {}.streams SET passes = passes - $7, finding = $2, finding_mend = $3, is_braked = $4, verified = coalesce($5, verified), \
             verified_at = CASE WHEN $5 IS NULL THEN verified_at ELSE now() END, is_unverified = is_unverified AND $2 IS NOT NULL \
             WHERE name = $1 AND (binding #>> '{{schema,generation}}')::int8 = $6",
            self.schema
        );
        let (cause, mend) =
            leftover.map(|left| (left.problem.cause.as_str(), left.problem.mend.as_str())).unzip();
        let is_braked = leftover.is_some_and(|left| left.is_braked);
        let params: [&dyn Param; 7] =
            [&schema.stream, &cause, &mend, &is_braked, &verified, &i64::from(schema.generation), &runner];
        self.query(&sql, &params).await.map(drop)
    }

    /// The streams whose new generation awaits a full pass.
    pub async fn unverified(&self) -> Result<BTreeSet<String>> {
        let sql = format!("SELECT name FROM {}.streams WHERE is_unverified", self.schema);
        Ok(self.query(&sql, &[]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Where no reconciler runs, a generation that is loaded has only the sinks' records to vouch for it.
    pub async fn waive_verification(&self) -> Result<()> {
        let sql = format!(
            "UPDATE {0}.streams SET is_unverified = false FROM {0}.pipeline WHERE is_unverified \
             AND reconciler_until < now() - interval '10 seconds' \
             AND NOT EXISTS (SELECT FROM {0}.loads WHERE stream = name AND list IS NULL)",
            self.schema
        );
        self.query(&sql, &[]).await.map(drop)
    }

    /// Why the service's last pass failed, if a server refused it.
    pub async fn note_refusal(&self, stream: &str, refusal: Option<&Problem>) -> Result<()> {
        let sql = format!(
            "UPDATE {}.streams SET passes = passes || jsonb_build_object('refusal', $2) \
             WHERE name = $1 AND coalesce(passes -> 'refusal', 'null') <> $2",
            self.schema
        );
        self.query(&sql, &[&stream, &json!(refusal)]).await.map(drop)
    }

    /// By stream, while the service runs.
    pub async fn refusals(&self) -> Result<BTreeMap<String, Problem>> {
        let sql = format!(
            "SELECT name, passes -> 'refusal' FROM {0}.streams, {0}.pipeline \
             WHERE passes -> 'refusal' <> 'null' AND reconciler_until > clock_timestamp()",
            self.schema
        );
        self.query(&sql, &[]).await?.iter().map(|row| Ok((row.get(0), from_json(row.get(1))?))).collect()
    }

    pub async fn note_reclaimed(&self, stream: &str) -> Result<()> {
        let sql = format!("UPDATE {}.streams SET reclaimed_at = now() WHERE name = $1", self.schema);
        self.query(&sql, &[&stream]).await.map(drop)
    }

    /// By stream. One that was never reclaimed counts from when it was added.
    pub async fn seconds_since_reclaim(&self) -> Result<BTreeMap<String, f64>> {
        let sql =
            format!("SELECT name, date_part('epoch', now() - reclaimed_at) FROM {}.streams", self.schema);
        Ok(self.query(&sql, &[]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// By stream.
    pub async fn leftovers(&self) -> Result<BTreeMap<String, Leftover>> {
        let sql = format!(
            "SELECT name, finding, coalesce(finding_mend, $1), is_braked FROM {}.streams WHERE finding IS NOT NULL",
            self.schema
        );
        let leftover = |row: tokio_postgres::Row| {
            (
                row.get(0),
                Leftover {
                    problem: Problem::new(row.get::<_, &str>(1), row.get::<_, &str>(2)),
                    is_braked: row.get(3),
                },
            )
        };
        Ok(self.query(&sql, &[&REPAIR]).await?.into_iter().map(leftover).collect())
    }
}
