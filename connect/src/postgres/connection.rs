//! One connection. It uses no named statement and no session state, so a transaction pooler may sit between.

use std::pin::pin;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::TryStreamExt;
use tidemark_schemas::postgres::TEXT_SETTINGS;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row, SimpleQueryMessage};
use tokio_util::task::AbortOnDropHandle;

use super::PostgresEndpoint;
use super::dial::Opened;
use crate::error::with_sources;
use crate::{Error, ErrorKind, Result};

/// How long the server may stay silent. It is above `statement_timeout`, so that the server gives up first.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);

static BEGIN: LazyLock<String> = LazyLock::new(|| {
    let settings = [
        // A row hidden by a policy would look deleted. This makes it an error.
        ("row_security", "off"),
        // Below the default `deadlock_timeout`: in a deadlock with the application, we are the one to yield.
        ("lock_timeout", "400ms"),
        ("statement_timeout", "60s"),
        // A paused process must not sit on its locks.
        ("idle_in_transaction_session_timeout", "20s"),
        ("jit", "off"),
        ("enable_memoize", "off"),
        ("max_parallel_workers_per_gather", "0"),
    ];
    let set = |(name, value): &(&str, &str)| format!("SET LOCAL {name} = '{value}';");
    // An older snapshot would see a table that has been rewritten since as empty.
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;{}",
        settings.iter().chain(&TEXT_SETTINGS).map(set).collect::<String>()
    )
});

/// An extension's `=` must be found even when its schema is not on the role's path, or its index is not used.
const FIND_EXTENSIONS: &str = "SELECT set_config('search_path', concat_ws(', ', nullif(current_setting('search_path'), ''), \
     string_agg(DISTINCT extnamespace::regnamespace::text, ', ')), true) FROM pg_extension WHERE extname <> 'plpgsql'";

/// A value that can be bound without asking the server for its type.
pub trait Param: ToSql + Sync {
    fn sql_type(&self) -> Type;
}

macro_rules! params {
    ($($rust:ty => $sql:ident),+ $(,)?) => {
        $(impl Param for $rust {
            fn sql_type(&self) -> Type {
                Type::$sql
            }
        })+
    };
}

params! {
    bool => BOOL, i64 => INT8, f64 => FLOAT8, u32 => OID, &str => TEXT, String => TEXT, Option<&str> => TEXT,
    serde_json::Value => JSONB, Option<serde_json::Value> => JSONB, Vec<i64> => INT8_ARRAY, Vec<u32> => OID_ARRAY,
    Vec<&str> => TEXT_ARRAY, Vec<String> => TEXT_ARRAY, Option<Vec<String>> => TEXT_ARRAY,
}

/// After an error that is [`ErrorKind::Unavailable`] the connection must be dropped.
pub struct Postgres {
    client: Client,
    shown: String,
    in_transaction: AtomicBool,
    _connection: AbortOnDropHandle<()>,
}

impl Postgres {
    pub async fn connect(endpoint: &PostgresEndpoint) -> Result<Self> {
        let Opened { client, connection, shown } = endpoint.open().await?;
        Ok(Self { client, shown, in_transaction: false.into(), _connection: connection })
    }

    async fn answer<T>(&self, request: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
            Ok(answer) => answer.map_err(|error| self.classify(&error)),
            Err(_) => Err(self.away("it did not answer in time")),
        }
    }

    fn away(&self, why: &str) -> Error {
        Error::new(
            ErrorKind::Unavailable,
            format!("PostgreSQL at {}: {why}", self.shown),
            "check that it is running and reachable",
        )
    }

    /// Leaves out the server's DETAIL, which can quote a whole row.
    fn classify(&self, error: &tokio_postgres::Error) -> Error {
        let Some(error) = error.as_db_error() else { return self.away(&with_sources(error)) };
        let (kind, mend) = match (error.code(), &error.code().code()[..2]) {
            (&SqlState::LOCK_NOT_AVAILABLE, _) | (_, "40") => {
                (ErrorKind::Busy, "it is tried again once the lock is free")
            }
            (&SqlState::READ_ONLY_SQL_TRANSACTION, _) => {
                (ErrorKind::Refused, "point TIDEMARK_POSTGRES_URL at the primary")
            }
            (&SqlState::INSUFFICIENT_PRIVILEGE, _) if error.message().contains("row-level security") => (
                ErrorKind::Refused,
                "hidden rows would look deleted, so connect as the table's owner without FORCE ROW LEVEL SECURITY, or as a role with BYPASSRLS",
            ),
            (&SqlState::INSUFFICIENT_PRIVILEGE, _) => (
                ErrorKind::Refused,
                "grant that to the role (docs/security.md lists each stage's rights), or have a DBA run what `tidemark init --print` shows",
            ),
            (_, "08" | "25" | "53" | "57" | "58") => return self.away(error.message()),
            (_, "22" | "P0") => (ErrorKind::BadData, "correct the value"),
            _ => (ErrorKind::Refused, "`tidemark check` tests what the pipeline needs"),
        };
        Error::new(kind, format!("PostgreSQL: {}", error.message()), mend)
    }

    /// Hands over rows as they arrive. If `each` fails, the rest are still to come: drop the connection.
    pub async fn for_each(
        &self,
        sql: &str,
        params: &[&dyn Param],
        mut each: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let typed: Vec<_> =
            params.iter().map(|param| (*param as &(dyn ToSql + Sync), param.sql_type())).collect();
        let mut rows = pin!(self.answer(self.client.query_typed_raw(sql, typed)).await?);
        let drain = async {
            while let Some(row) = rows.try_next().await? {
                if let Err(error) = each(row) {
                    return Ok(Err(error));
                }
            }
            Ok(Ok(()))
        };
        self.answer(drain).await?
    }

    pub async fn query(&self, sql: &str, params: &[&dyn Param]) -> Result<Vec<Row>> {
        // A statement on its own runs at the role's default isolation, which may refuse a concurrent update.
        let mut retries = if self.in_transaction.load(Ordering::Relaxed) { 0 } else { 20 };
        loop {
            let mut rows = Vec::new();
            let outcome = self.for_each(sql, params, |row| {
                rows.push(row);
                Ok(())
            });
            match outcome.await {
                Err(error) if error.kind == ErrorKind::Busy && retries > 0 => retries -= 1,
                outcome => return outcome.map(|()| rows),
            }
        }
    }

    pub async fn optional(&self, sql: &str, params: &[&dyn Param]) -> Result<Option<Row>> {
        Ok(self.query(sql, params).await?.into_iter().next())
    }

    pub async fn one(&self, sql: &str, params: &[&dyn Param]) -> Result<Row> {
        self.optional(sql, params)
            .await?
            .ok_or_else(|| Error::superseded("a row of the pipeline's state is gone"))
    }

    /// Runs statements that bind nothing.
    pub async fn script(&self, sql: &str) -> Result<()> {
        self.answer(self.client.batch_execute(sql)).await
    }

    pub async fn begin(&self) -> Result<()> {
        self.in_transaction.store(true, Ordering::Relaxed);
        self.script(&format!("{}{FIND_EXTENSIONS}", *BEGIN)).await
    }

    pub async fn commit(&self) -> Result<()> {
        self.in_transaction.store(false, Ordering::Relaxed);
        self.script("COMMIT").await
    }

    pub async fn rollback(&self) -> Result<()> {
        self.in_transaction.store(false, Ordering::Relaxed);
        self.script("ROLLBACK").await
    }

    /// Runs one last statement and commits durably, and says whether the statement returned a row. Both go in
    /// one message, so that a client that freezes cannot leave the statement's row locked.
    pub async fn commit_with(&self, statement: &str) -> Result<bool> {
        self.in_transaction.store(false, Ordering::Relaxed);
        let script =
            format!("SET LOCAL synchronous_commit = on; SET LOCAL lock_timeout = '10s'; {statement}; COMMIT");
        let messages = self.answer(self.client.simple_query(&script)).await?;
        Ok(messages.iter().any(|message| matches!(message, SimpleQueryMessage::Row(_))))
    }

    /// Runs `work` in a transaction, and rolls back if it fails.
    pub async fn transaction<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.begin().await?;
        match work.await {
            Ok(value) => self.commit().await.map(|()| value),
            Err(error) if error.kind == ErrorKind::Unavailable => Err(error),
            Err(error) => Err(error.after_cleanup(self.rollback().await)),
        }
    }
}
