//! One connection. It uses no named statement and relies on no session state, so a transaction pooler may sit between.

use std::ops::Deref;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, TryStreamExt, future};
use tidemark_rules::backoff::Backoff;
use tidemark_schemas::postgres::settings;
use tokio::sync::{Mutex, MutexGuard};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row, SimpleQueryMessage, SimpleQueryRow};
use tokio_util::task::AbortOnDropHandle;

use super::dial::Opened;
use super::errors::{Reads, answer};
use super::{KeyText, PostgresEndpoint};
use crate::{Error, ErrorKind, Result, Server};

/// How long a statement on its own is tried again for a lock. It holds none in between.
const LOCK_PATIENCE: Duration = Duration::from_secs(8);

/// A value that can be bound without asking the server for its type.
pub trait Param: Sync {
    fn bound(&self) -> (Box<dyn ToSql + Send + Sync + '_>, Type);
}

macro_rules! params {
    ($($rust:ty => $sql:ident $(by $wrap:expr)?),+ $(,)?) => {
        $(impl Param for $rust {
            fn bound(&self) -> (Box<dyn ToSql + Send + Sync + '_>, Type) {
                ({ let value = self; $(let value = $wrap(value);)? Box::new(value) }, Type::$sql)
            }
        })+
    };
}

params! {
    bool => BOOL, i64 => INT8, f64 => FLOAT8, u32 => OID, &str => TEXT, String => TEXT, Option<&str> => TEXT,
    Option<u32> => OID, Option<i64> => INT8,
    serde_json::Value => JSONB, Option<serde_json::Value> => JSONB, Vec<i64> => INT8_ARRAY, Vec<u32> => OID_ARRAY,
    Vec<&str> => TEXT_ARRAY by key_texts, Vec<String> => TEXT_ARRAY by key_texts,
    Option<Vec<String>> => TEXT_ARRAY by optional_key_texts,
}

fn key_texts(texts: &[impl AsRef<str>]) -> Vec<KeyText<'_>> {
    texts.iter().map(|text| KeyText(text.as_ref().into())).collect()
}

fn optional_key_texts(texts: &Option<Vec<String>>) -> Option<Vec<KeyText<'_>>> {
    texts.as_deref().map(key_texts)
}

fn rows_of(messages: &[SimpleQueryMessage]) -> impl Iterator<Item = &SimpleQueryRow> {
    messages
        .iter()
        .filter_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None })
}

struct Connection {
    client: Client,
    shown: String,
    /// Its transactions are read-only unless they say otherwise.
    asks_to_write: bool,
    is_sql_ascii: bool,
    /// Held for the length of a transaction.
    turn: Mutex<()>,
    _task: AbortOnDropHandle<()>,
}

/// Runs each statement in a transaction of its own, unless it is the inside of a [`Transaction`]. After an error
/// that is [`ErrorKind::Unavailable`] it must be dropped.
pub struct Postgres {
    connection: Arc<Connection>,
    is_in_transaction: bool,
    /// Runs before each statement, unless it is empty.
    prelude: String,
}

/// Rolls back when it is dropped. Statements go through it: the connection that began it waits until it has ended.
pub struct Transaction<'a, T = Postgres> {
    inside: T,
    end: End<'a>,
}

struct End<'a> {
    postgres: &'a Postgres,
    is_open: bool,
    _turn: MutexGuard<'a, ()>,
}

impl Drop for End<'_> {
    fn drop(&mut self) {
        if self.is_open {
            // The first poll queues the request, and nothing depends on its answer.
            _ = self.postgres.connection.client.batch_execute("ROLLBACK").now_or_never();
        }
    }
}

impl<T> Deref for Transaction<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inside
    }
}

impl<'a, T> Transaction<'a, T> {
    /// The same transaction, seen through a wrapper of its connection.
    pub fn map<U>(self, wrap: impl FnOnce(T) -> U) -> Transaction<'a, U> {
        Transaction { inside: wrap(self.inside), end: self.end }
    }

    async fn finish(mut self, script: &str) -> Result<Vec<SimpleQueryMessage>> {
        let postgres = self.end.postgres;
        let messages = postgres.answer(postgres.connection.client.simple_query(script)).await?;
        self.end.is_open = false;
        Ok(messages)
    }

    pub async fn commit(self) -> Result<()> {
        self.finish("COMMIT").await.map(drop)
    }

    /// Runs one last statement and commits durably. Both go in one message, so
    /// that a client that freezes cannot leave the statement's row locked.
    pub async fn commit_with(self, statement: &str) -> Result<()> {
        let script = format!("SET LOCAL synchronous_commit = on; {statement}; COMMIT");
        self.finish(&script).await.map(drop)
    }
}

impl Postgres {
    pub async fn connect(endpoint: &PostgresEndpoint) -> Result<Self> {
        let Opened { client, connection, shown } =
            endpoint.open().await.map_err(|error| error.at(Server::Postgres))?;
        let greeted = answer(&shown, Reads::OwnTables, client.simple_query(settings::ON_CONNECT)).await?;
        let asks_to_write = rows_of(&greeted).any(|row| row.get(0) == Some("t"));
        let is_sql_ascii = rows_of(&greeted).any(|row| row.get(1) == Some("SQL_ASCII"));
        let connection = Connection {
            client,
            shown,
            asks_to_write,
            is_sql_ascii,
            turn: Mutex::default(),
            _task: connection,
        };
        Ok(Self { connection: Arc::new(connection), is_in_transaction: false, prelude: String::new() })
    }

    /// The same connection or transaction, with one of [`settings`]' preludes around each statement.
    pub fn under(&self, prelude: &str) -> Self {
        Self { connection: self.connection.clone(), prelude: prelude.to_owned(), ..*self }
    }

    /// For a statement on Tidemark's own tables that sends or reads [`KeyText`], as any may under a prelude.
    pub fn with_keys(&self) -> Self {
        self.under(if self.connection.is_sql_ascii { settings::RAW_TEXT } else { "" })
    }

    pub fn is_closed(&self) -> bool {
        self.connection.client.is_closed()
    }

    async fn answer<T>(&self, request: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        answer(&self.connection.shown, Reads::OwnTables, request).await
    }

    /// `request` leaves in one go with the prelude, which does not outlast it.
    async fn after_prelude<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        if self.prelude.is_empty() {
            return request.await;
        }
        let client = &self.connection.client;
        let [raw, checked] =
            if self.connection.is_sql_ascii { [settings::RAW_TEXT, settings::CHECKED_TEXT] } else { [""; 2] };
        let script = format!("{raw}{}", self.prelude);
        let (prelude, outcome) = future::join(self.answer(client.simple_query(&script)), request).await;
        if self.is_in_transaction {
            // Not awaited: the caller may be leaving the rest of a large result unread.
            _ = client.batch_execute(&format!("{checked}{}", *settings::AFTER_PRELUDE)).now_or_never();
        }
        let grant = rows_of(&prelude?).find_map(|row| Some(row.try_get("grant").ok()??.to_owned()));
        outcome.map_err(|mut error| {
            let is_denied = error.code.as_deref() == Some(SqlState::INSUFFICIENT_PRIVILEGE.code());
            error.problem.mend = grant.filter(|_| is_denied).unwrap_or(error.problem.mend);
            error
        })
    }

    /// `request` must be sent when it is first polled. On its own, it leaves in one go with its BEGIN and its COMMIT.
    async fn under_settings<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let request = Box::pin(self.after_prelude(request));
        if self.is_in_transaction {
            return request.await;
        }
        let (_turn, client) = (self.connection.turn.lock().await, &self.connection.client);
        let [begin, commit] = [settings::begin(self.connection.asks_to_write, false), "COMMIT"]
            .map(|script| self.answer(client.batch_execute(script)));
        let (began, outcome, committed) = Box::pin(future::join3(begin, request, commit)).await;
        began.and(outcome).and_then(|value| committed.map(|()| value))
    }

    /// Hands over rows as they arrive. If `each` fails, the rest are still sent, unless the connection is dropped.
    pub async fn for_each(
        &self,
        sql: &str,
        params: &[&dyn Param],
        mut each: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let bound: Vec<_> = params.iter().map(|param| param.bound()).collect();
        let typed: Vec<_> =
            bound.iter().map(|(value, kind)| (&**value as &(dyn ToSql + Sync), kind.clone())).collect();
        let reads = if self.prelude.is_empty() { Reads::OwnTables } else { Reads::UsersRows };
        let (began, mut has_rows) = (Instant::now(), false);
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
        loop {
            let drain = async {
                let mut rows = pin!(self.connection.client.query_typed_raw(sql, typed.clone()).await?);
                while let Some(row) = rows.try_next().await? {
                    has_rows = true;
                    if let Err(error) = each(row) {
                        return Ok(Err(error));
                    }
                }
                Ok(Ok(()))
            };
            let outcome = self.under_settings(answer(&self.connection.shown, reads, drain)).await;
            let may_repeat = !has_rows && !self.is_in_transaction && began.elapsed() < LOCK_PATIENCE;
            match outcome {
                Err(error) if error.kind == ErrorKind::Busy && may_repeat => {
                    tokio::time::sleep(backoff.next_delay()).await
                }
                outcome => return outcome?,
            }
        }
    }

    pub async fn query(&self, sql: &str, params: &[&dyn Param]) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        let each = |row| {
            rows.push(row);
            Ok(())
        };
        self.for_each(sql, params, each).await.map(|()| rows)
    }

    pub async fn optional(&self, sql: &str, params: &[&dyn Param]) -> Result<Option<Row>> {
        Ok(self.query(sql, params).await?.into_iter().next())
    }

    pub async fn one(&self, sql: &str, params: &[&dyn Param]) -> Result<Row> {
        self.optional(sql, params)
            .await?
            .ok_or_else(|| Error::missing("a row of the pipeline's state is gone"))
    }

    /// Runs statements that bind nothing, such as DDL.
    pub async fn script(&self, sql: &str) -> Result<()> {
        self.under(&settings::before_ddl()).under_settings(self.bare(sql)).await
    }

    /// For a statement that no transaction may hold, such as VACUUM.
    pub async fn bare(&self, sql: &str) -> Result<()> {
        self.answer(self.connection.client.batch_execute(sql)).await
    }

    pub async fn begin(&self) -> Result<Transaction<'_>> {
        self.begin_with(false).await
    }

    /// All of its statements see the database as it is now.
    pub async fn begin_snapshot(&self) -> Result<Transaction<'_>> {
        self.begin_with(true).await
    }

    async fn begin_with(&self, one_snapshot: bool) -> Result<Transaction<'_>> {
        assert!(!self.is_in_transaction, "transactions do not nest");
        let end = End { postgres: self, is_open: true, _turn: self.connection.turn.lock().await };
        self.bare(settings::begin(self.connection.asks_to_write, one_snapshot)).await?;
        Ok(Transaction { inside: Self { is_in_transaction: true, ..self.under("") }, end })
    }
}
