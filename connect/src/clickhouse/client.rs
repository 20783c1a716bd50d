//! Speaks ClickHouse's HTTP protocol.

use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use clickhouse::query::{BytesCursor, Query};
use clickhouse::{Client, Compression};
use hyper_tls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use secrecy::ExposeSecret;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidemark_rules::backoff::Backoff;
use tidemark_schemas::clickhouse::{profile, qualified};
use tidemark_schemas::codec::CodecError;
use tidemark_schemas::names::Names;

use super::cluster;
use super::errors::{PREFIX, classify, code};
use super::server::{Abilities, Remembered};
use crate::config::Environment;
use crate::{Error, ErrorKind, Result, Server};

/// How long the server may stay silent.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// For statements that read or rewrite a whole table.
pub(super) const LONG_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
/// How often something crosses a connection that waits, so that no load balancer takes it for dead.
const HEARTBEAT: Duration = Duration::from_secs(10);
/// How long a request is repeated for a quorum that is still forming.
const QUORUM_PATIENCE: Duration = Duration::from_secs(5);

const INSERT_SETTINGS: [(&str, &str); 7] = [
    // A load goes by the table's own key, so one batch can touch every partition of `partition_by`.
    ("max_partitions_per_insert_block", "2000"),
    // For `Float64` under `types`, which is otherwise not always the nearest.
    ("precise_float_parsing", "1"),
    // An insert must be on disk when it is answered.
    ("async_insert", "0"),
    // Deduplication would drop the replay of rows that were lost.
    ("insert_deduplicate", "0"),
    // Collapsing versions within an insert is a third of its cost, and every reader collapses them anyway.
    ("optimize_on_insert", "0"),
    ("input_format_with_types_use_header", "1"),
    ("input_format_skip_unknown_fields", "0"),
];

async fn in_time<T>(
    patience: Duration,
    request: impl Future<Output = clickhouse::error::Result<T>>,
) -> clickhouse::error::Result<T> {
    tokio::time::timeout(patience, request).await.unwrap_or(Err(clickhouse::error::Error::TimedOut))
}

fn query_on(client: &Client, sql: &str) -> Query {
    // Sets of keys travel in the text, and may be far above the default limit.
    client.query_raw(sql).with_setting("max_query_size", (sql.len() + (1 << 18)).to_string())
}

pub(super) fn long_query(client: &Client, sql: &str) -> Query {
    query_on(client, sql)
        .with_setting("send_progress_in_http_headers", "1")
        .with_setting("http_headers_progress_interval_ms", HEARTBEAT.as_millis().to_string())
}

#[derive(Clone)]
pub struct ClickHouse {
    pub(super) client: Client,
    /// The same, but under the profile's [`profile::OF_RESULTS`].
    pub(super) profiled: Client,
    shown: String,
    pub names: Names,
    pub(super) abilities: Remembered<Abilities>,
    pub(super) replicas: Remembered<u64>,
}

/// A result as it arrives.
pub struct Chunks<'a> {
    clickhouse: &'a ClickHouse,
    first: Option<Option<Bytes>>,
    cursor: BytesCursor,
    patience: Duration,
}

impl Chunks<'_> {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        match self.first.take() {
            Some(first) => Ok(first),
            None => in_time(self.patience, self.cursor.next())
                .await
                .map_err(|error| self.clickhouse.classify_of_rows(&error)),
        }
    }
}

impl ClickHouse {
    /// For a stage that can do without it. `None` only if no URL is set: any other mistake is an error.
    pub fn if_configured(names: &Names) -> Result<Option<Self>> {
        Environment.optional(&format!("{PREFIX}_URL"))?.map(|_| Self::from_environment(names)).transpose()
    }

    pub fn from_environment(names: &Names) -> Result<Self> {
        let endpoint = Environment.http_endpoint(PREFIX, "http://user@host:8123")?;
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(Duration::from_secs(10)));
        tcp.set_keepalive(Some(HEARTBEAT));
        tcp.set_keepalive_interval(Some(HEARTBEAT));
        tcp.enforce_http(false);
        let mut http = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
        // Below the server's keep-alive timeout, so that no request meets a closing connection.
        http.pool_idle_timeout(Duration::from_secs(2));
        // Each heartbeat of a long query is a header.
        let heartbeats = (LONG_TIMEOUT.as_secs() / HEARTBEAT.as_secs()) as usize;
        http.http1_max_headers(heartbeats + 100).http1_max_buf_size(heartbeats * 512);
        let client = match &endpoint.tls {
            Some(tls) => {
                Client::with_http_client(http.build(HttpsConnector::from((tcp, tls.connector()?.into()))))
            }
            None => Client::with_http_client(http.build(tcp)),
        };
        let mut client = client.with_url(endpoint.url.as_str()).with_compression(Compression::None);
        for (name, value) in
            [profile::OF_QUERIES, profile::OF_REQUESTS, &cluster::settings(names.cluster())].concat()
        {
            client = client.with_setting(name, value);
        }
        if let Some(user) = &endpoint.user {
            client = client.with_user(user);
        }
        if let Some(password) = &endpoint.password {
            client = client.with_password(password.expose_secret());
        } else if endpoint.user.is_some() && endpoint.tls.as_ref().is_some_and(|tls| tls.identity.is_some()) {
            client = client.with_header("X-ClickHouse-SSL-Certificate-Auth", "on");
        }
        Ok(Self {
            profiled: client.clone(),
            client: profile::OF_RESULTS
                .iter()
                .fold(client, |client, (name, value)| client.with_setting(*name, *value)),
            shown: endpoint.shown(),
            names: names.clone(),
            abilities: Remembered::new(),
            replicas: Remembered::new(),
        })
    }

    pub fn shown(&self) -> &str {
        &self.shown
    }

    /// A table in the pipeline's database, quoted.
    pub fn table(&self, name: &str) -> String {
        qualified(&self.names, name)
    }

    /// Makes a request, and again while a replica is catching up or another insert has its turn.
    pub(super) async fn unsorted_answer<T, F: Future<Output = clickhouse::error::Result<T>>>(
        &self,
        patience: Duration,
        request: impl Fn() -> F,
    ) -> clickhouse::error::Result<T> {
        let deadline = Instant::now() + QUORUM_PATIENCE;
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
        loop {
            // Boxed, because a request's future is large, and every caller's would hold several.
            match in_time(patience, Box::pin(request())).await {
                Err(error) if matches!(code(&error), Some(286 | 289)) && Instant::now() < deadline => {
                    tokio::time::sleep(backoff.next_delay()).await;
                }
                answer => return answer,
            }
        }
    }

    async fn answer<T, F: Future<Output = clickhouse::error::Result<T>>>(
        &self,
        patience: Duration,
        request: impl Fn() -> F,
    ) -> Result<T> {
        self.unsorted_answer(patience, request).await.map_err(|error| self.classify(&error))
    }

    pub(super) async fn fetch(&self, query: Query, format: &str, patience: Duration) -> Result<Bytes> {
        // Otherwise an error can be written as one more row, after a status of 200.
        let query = query.with_setting("http_write_exception_in_output_format", "0");
        self.answer(patience, || async { query.clone().fetch_bytes(format)?.collect().await }).await
    }

    pub(super) fn classify(&self, error: &clickhouse::error::Error) -> Error {
        classify(error, &self.shown, false)
    }

    fn classify_of_rows(&self, error: &clickhouse::error::Error) -> Error {
        classify(error, &self.shown, true)
    }

    async fn chunks(&self, query: Query, format: &str, patience: Duration) -> Result<Chunks<'_>> {
        let query = query.with_setting("http_write_exception_in_output_format", "0");
        let open = || async {
            let mut cursor = query.clone().fetch_bytes(format)?;
            Ok((cursor.next().await?, cursor))
        };
        let (first, cursor) =
            self.unsorted_answer(patience, open).await.map_err(|error| self.classify_of_rows(&error))?;
        Ok(Chunks { clickhouse: self, first: Some(first), cursor, patience })
    }

    /// The client for whatever may insert.
    pub(super) async fn writer(&self) -> Result<Client> {
        let client = self.client.clone();
        Ok(match self.quorum().await? {
            Some(quorum) => client.with_setting("insert_quorum", quorum.to_string()),
            None => client,
        })
    }

    fn query(&self, sql: &str) -> Query {
        query_on(&self.client, sql)
    }

    pub async fn execute(&self, sql: &str) -> Result<()> {
        let query = query_on(&self.writer().await?, sql).with_setting("async_insert", "0");
        self.answer(REQUEST_TIMEOUT, || query.clone().execute()).await
    }

    /// For a query that gives one row.
    pub(super) async fn one<T: DeserializeOwned>(&self, sql: &str) -> Result<T> {
        self.rows(sql).await?.pop().ok_or_else(|| self.not_clickhouse())
    }

    /// For small results. Columns are matched to fields by name.
    pub async fn rows<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        self.rows_of(self.query(sql), REQUEST_TIMEOUT).await
    }

    async fn rows_of<T: DeserializeOwned>(&self, query: Query, patience: Duration) -> Result<Vec<T>> {
        let query = query.with_setting("output_format_json_quote_64bit_integers", "0");
        let body = self.fetch(query, "JSONEachRow", patience).await?;
        serde_json::Deserializer::from_slice(&body)
            .into_iter()
            .collect::<Result<_, _>>()
            .map_err(|_| self.not_clickhouse())
    }

    /// For a query that gives one row of one `UInt64`.
    pub async fn count(&self, sql: &str) -> Result<u64> {
        let body = self.fetch(long_query(&self.client, sql), "RowBinary", LONG_TIMEOUT).await?;
        body[..].try_into().map(u64::from_le_bytes).map_err(|_| self.not_clickhouse())
    }

    /// A query whose `{pN:Type}` are bound to `parameters`.
    fn bind(&self, sql: &str, parameters: &[String], patience: Duration) -> Query {
        let query = self.query(sql).with_setting("max_execution_time", patience.as_secs().to_string());
        // Either of these would let a superseded version match, and a server's profile may have changed them.
        let query = query
            .with_setting("optimize_move_to_prewhere_if_final", "0")
            .with_setting("use_skip_indexes_if_final", "0");
        parameters.iter().enumerate().fold(query, |query, (n, value)| query.param(&format!("p{n}"), value))
    }

    /// The `RowBinaryWithNamesAndTypes` result of a query with parameters.
    pub async fn bound(&self, sql: &str, parameters: &[String], patience: Duration) -> Result<Chunks<'_>> {
        self.chunks(self.bind(sql, parameters, patience), "RowBinaryWithNamesAndTypes", patience).await
    }

    /// For a query with parameters that gives one row.
    pub async fn bound_one<T: DeserializeOwned>(
        &self,
        sql: &str,
        parameters: &[String],
        patience: Duration,
    ) -> Result<T> {
        self.rows_of(self.bind(sql, parameters, patience), patience)
            .await?
            .pop()
            .ok_or_else(|| self.not_clickhouse())
    }

    /// The RowBinary result of a query that may read much of a table between two rows.
    pub(super) async fn slow_chunks(&self, sql: &str) -> Result<Chunks<'_>> {
        self.chunks(long_query(&self.client, sql), "RowBinary", LONG_TIMEOUT).await
    }

    fn not_clickhouse(&self) -> Error {
        let cause = format!("the answer from {} is not the one that ClickHouse would give", self.shown);
        Error::new(
            ErrorKind::Unavailable,
            cause,
            "check that TIDEMARK_CLICKHOUSE_URL has ClickHouse's HTTP port",
        )
        .at(Server::ClickHouse)
    }

    /// Streams a RowBinary result. `row` is given the unread bytes, and returns how many the first row took.
    pub async fn stream(
        &self,
        sql: &str,
        mut row: impl FnMut(&[u8]) -> Result<usize, CodecError>,
    ) -> Result<()> {
        let mut chunks = self.chunks(self.query(sql), "RowBinary", REQUEST_TIMEOUT).await?;
        let mut unread = BytesMut::new();
        while let Some(chunk) = chunks.next().await? {
            unread.extend_from_slice(&chunk);
            while !unread.is_empty() {
                match row(&unread) {
                    Ok(length) => unread.advance(length),
                    Err(CodecError::Truncated) => break,
                    Err(error) => return Err(error.into()),
                }
            }
        }
        if unread.is_empty() { Ok(()) } else { Err(self.not_clickhouse()) }
    }

    pub async fn insert(&self, statement: &str, body: impl IntoIterator<Item = Bytes>) -> Result<()> {
        let body: Vec<Bytes> = body.into_iter().filter(|part| !part.is_empty()).collect();
        let writer = self.writer().await?;
        let send = || async {
            // Newer servers ignore `insert_deduplicate`, and older ones refuse the setting that replaced it. A
            // token that never repeats works on both.
            let token = format!("{:032x}", fastrand::u128(..));
            let insert =
                writer.insert_formatted_with(statement).with_setting("insert_deduplication_token", token);
            let mut insert = INSERT_SETTINGS
                .iter()
                .fold(insert, |insert, (name, value)| insert.with_setting(*name, *value));
            for part in &body {
                insert.send(part.clone()).await?;
            }
            insert.end().await
        };
        self.unsorted_answer(REQUEST_TIMEOUT, send).await.map_err(|error| self.classify_of_rows(&error))
    }

    /// Inserts into one of the bookkeeping tables. Fields are matched to columns by name.
    pub(super) async fn append<T: Serialize>(&self, table: &str, rows: &[T]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let lines: String = rows.iter().map(|row| format!("{}\n", serde_json::json!(row))).collect();
        self.insert(&format!("INSERT INTO {} FORMAT JSONEachRow", self.table(table)), [lines.into()]).await
    }
}
