//! The HTTP interface, which `openapi.json` describes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Bytes, to_bytes};
use axum::extract::{Path, Request as HttpRequest, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use tidemark_connect::config::{Config, Environment};
use tidemark_connect::health::{StageHealth, pause};
use tidemark_connect::{Error, ErrorKind, metrics};
use tidemark_rules::guard::Reason;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::allowance::{self, Allowance};
use crate::{Answer, Code, Failure, Operation, Result, Searcher};

const TOKEN_VARIABLE: &str = "TIDEMARK_SEARCH_TOKEN";
const ADDRESS_VARIABLE: &str = "TIDEMARK_SEARCH_LISTEN";
const DEFAULT_ADDRESS: &str = "127.0.0.1:9465";
const OPENAPI: &str = include_str!("../openapi.json");

const MAX_BODY_BYTES: usize = 256 << 10;
/// A body up to this size is read even though it is refused, so that its sender gets to hear why.
const MAX_DRAINED_BYTES: usize = 1 << 20;
/// Those that wait for a turn or a watermark included.
const MAX_REQUESTS: usize = 1024;
const BODY_PATIENCE: Duration = Duration::from_secs(10);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_PATIENCE: Duration = Duration::from_secs(5);

pub struct Server {
    searcher: Searcher,
    token: SecretString,
    requests: Semaphore,
}

impl Server {
    pub fn has_token() -> Result<bool, Error> {
        Ok(Environment.optional(TOKEN_VARIABLE)?.is_some())
    }

    pub fn new(config: &Config) -> Result<Self, Error> {
        let token = Environment.required(TOKEN_VARIABLE, "the output of `openssl rand -hex 32`")?;
        if token.expose_secret().is_empty()
            || !token.expose_secret().bytes().all(|byte| byte.is_ascii_graphic())
        {
            let cause = format!("{TOKEN_VARIABLE} is empty, or cannot be sent in a header");
            return Err(Error::refused(cause, "use printable ASCII without spaces"));
        }
        if config.streams.iter().all(|stream| stream.search.is_none()) {
            return Err(Error::refused(
                "no stream has a [stream.search]",
                "add one, as docs/search.md shows",
            ));
        }
        start_counters(config);
        Ok(Self { searcher: Searcher::new(config)?, token, requests: Semaphore::new(MAX_REQUESTS) })
    }

    /// Serves until `shutdown`, and then finishes the requests that it has.
    pub async fn run(self, health: StageHealth, shutdown: CancellationToken) -> Result<(), Error> {
        let cannot_listen = |error| {
            let mend =
                format!("set {ADDRESS_VARIABLE} to a free address, such as 0.0.0.0:9465 or 127.0.0.1:0");
            Error::refused(format!("the search server cannot listen: {error}"), mend)
        };
        let listener = TcpListener::bind(address()).await.map_err(cannot_listen)?;
        tracing::info!(search_address = %listener.local_addr().map_err(cannot_listen)?, "serving search");
        let server = Arc::new(self);
        let mut routes = Router::new()
            .route("/openapi.json", get(async || ([(header::CONTENT_TYPE, "application/json")], OPENAPI)));
        for operation in Operation::ALL {
            let handler = move |State(server): State<Arc<Self>>, Path(stream): Path<String>, request| async move {
                let began = Instant::now();
                respond(operation, server.handle(&stream, operation, request).await, began.elapsed())
            };
            routes = routes.route(&format!("/v1/streams/{{stream}}/{}", operation.name()), post(handler));
        }
        let unknown =
            async || refusal(Failure::new(Code::NotFound, "there is no such route", "see /openapi.json"));
        let routes = routes.fallback(unknown).method_not_allowed_fallback(unknown).with_state(server.clone());
        let serving = axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), routes)
            .with_graceful_shutdown(shutdown.clone().cancelled_owned());
        let (served, _) =
            tokio::join!(serving, shutdown.run_until_cancelled(server.probe(&health, &shutdown)));
        served.map_err(cannot_listen)
    }

    /// Readiness follows ClickHouse alone: without PostgreSQL no other replica could do better.
    async fn probe(&self, health: &StageHealth, shutdown: &CancellationToken) {
        let late =
            |_| Error::new(ErrorKind::Unavailable, "ClickHouse did not answer in time", "check its load");
        while !shutdown.is_cancelled() {
            match tokio::time::timeout(PROBE_PATIENCE, self.searcher.refresh()).await.map_err(late).flatten()
            {
                Ok(()) => health.ready(),
                Err(error) => _ = health.failed(&error),
            }
            pause(PROBE_INTERVAL, shutdown).await;
        }
    }

    /// Takes the same time wherever a wrong token differs.
    fn is_authorised(&self, headers: &HeaderMap) -> bool {
        let credentials =
            headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        credentials.is_some_and(|(scheme, given)| {
            let (given, token) = (given.trim_start().as_bytes(), self.token.expose_secret().as_bytes());
            let difference =
                given.iter().zip(token).fold(0, |all, (a, b)| std::hint::black_box(all | (a ^ b)));
            scheme.eq_ignore_ascii_case("bearer") && given.len() == token.len() && difference == 0
        })
    }

    async fn handle(&self, stream: &str, operation: Operation, request: HttpRequest) -> Result<Answer> {
        if !self.is_authorised(request.headers()) {
            let mend = format!("send `Authorization: Bearer` with the server's {TOKEN_VARIABLE}");
            return Err(Failure::new(Code::Unauthorized, "the token is missing or wrong", mend));
        }
        let _admitted = self.requests.try_acquire().map_err(|_| Failure::busy())?;
        let too_large = || {
            Failure::new(Code::TooLarge, format!("the body is above {MAX_BODY_BYTES} bytes"), "ask for less")
        };
        let length =
            request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
        if length > Some(MAX_DRAINED_BYTES) {
            return Err(too_large());
        }
        let body =
            tokio::time::timeout(BODY_PATIENCE, to_bytes(request.into_body(), MAX_DRAINED_BYTES)).await;
        let body = body.map_err(|_| Failure::invalid("the body did not arrive in time", "send it again"))?;
        let body = body.ok().filter(|body| body.len() <= MAX_BODY_BYTES).ok_or_else(too_large)?;
        self.searcher.answer(stream, operation, &crate::body::parse(&body)?).await
    }
}

/// A counter's first rise shows in a rate only if it was scraped at 0.
fn start_counters(config: &Config) {
    for operation in Operation::ALL.map(Operation::name) {
        metrics::SEARCH_DURATION.with_label_values(&[operation]);
        for status in [StatusCode::OK, StatusCode::SERVICE_UNAVAILABLE] {
            metrics::SEARCH_REQUESTS.with_label_values(&[operation, status.as_str()]);
        }
    }
    for stream in config.streams.iter().filter(|stream| stream.search.is_some()) {
        for missing in ["text", "vector", "pin"] {
            metrics::SEARCH_DEGRADED.with_label_values(&[&*stream.name, missing]);
        }
        for reason in Reason::ALL {
            metrics::SEARCH_DROPPED.with_label_values(&[&*stream.name, reason.name()]);
        }
    }
}

/// Its own variable, else a free port if that is what TIDEMARK_LISTEN asks for.
fn address() -> String {
    let variable = |name| std::env::var(name).ok().filter(|address| !address.is_empty());
    let free = || variable("TIDEMARK_LISTEN").filter(|address| address.ends_with(":0"));
    variable(ADDRESS_VARIABLE).or_else(free).unwrap_or_else(|| DEFAULT_ADDRESS.to_owned())
}

/// An answer's JSON, which keeps the request's turn until it has been sent.
struct Encoded {
    json: Vec<u8>,
    _allowance: Arc<Allowance>,
}

impl AsRef<[u8]> for Encoded {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

/// Counts what is written to it.
struct Length(usize);

impl std::io::Write for Length {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Encoded {
    /// It is measured first, since escapes can make text six times as long.
    fn new(answer: Answer) -> Result<Self> {
        let (mut length, limit) = (Length(0), 2 * answer.allowance.max_bytes());
        serde_json::to_writer(&mut length, &answer).expect("an answer's keys are text");
        if length.0 > limit {
            return Err(allowance::too_large(format!("{limit} bytes of JSON")));
        }
        let mut json = Vec::with_capacity(length.0);
        serde_json::to_writer(&mut json, &answer).expect("it was written a moment ago");
        Ok(Self { json, _allowance: answer.allowance })
    }
}

fn respond(operation: Operation, outcome: Result<Answer>, took: Duration) -> Response {
    let response = match outcome.and_then(Encoded::new) {
        Ok(encoded) => {
            // Refusals are quick, and would flatter the figure.
            metrics::SEARCH_DURATION.with_label_values(&[operation.name()]).observe(took.as_secs_f64());
            ([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(encoded)).into_response()
        }
        Err(failure) => refusal(failure),
    };
    metrics::SEARCH_REQUESTS.with_label_values(&[operation.name(), response.status().as_str()]).inc();
    response
}

fn refusal(failure: Failure) -> Response {
    let body = Json(json!({"error": failure}));
    // After a body that was left unread the connection is closed, and a client must not try to use it again.
    let close = (header::CONNECTION, "close");
    let status = match failure.code {
        Code::Unauthorized => {
            return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer"), close], body)
                .into_response();
        }
        Code::InvalidRequest | Code::InvalidScope => StatusCode::BAD_REQUEST,
        Code::NotFound => return (StatusCode::NOT_FOUND, [close], body).into_response(),
        Code::Unguarded => StatusCode::FORBIDDEN,
        Code::NotServed => StatusCode::CONFLICT,
        Code::Unpinnable => StatusCode::GONE,
        Code::TooLarge => return (StatusCode::PAYLOAD_TOO_LARGE, [close], body).into_response(),
        Code::Unavailable | Code::GuardUnavailable => {
            tracing::warn!("{failure}");
            StatusCode::SERVICE_UNAVAILABLE
        }
    };
    (status, body).into_response()
}
