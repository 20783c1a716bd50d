//! `/metrics`, `/healthz` and `/readyz`.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tidemark_connect::clickhouse::ClickHouse;
use tidemark_connect::config::Config;
use tidemark_connect::health::Health;
use tidemark_connect::{Error, Result, metrics};
use tidemark_rules::verdict;
use tokio::net::TcpListener;

const VARIABLE: &str = "TIDEMARK_LISTEN";
const DEFAULT_ADDRESS: &str = "127.0.0.1:9464";
/// The other metrics are still wanted while ClickHouse is away.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(2);

/// Serves in the background until the process ends. With `clickhouse`, the metrics have the verdicts.
pub async fn start(config: &Config, health: Health, clickhouse: Option<ClickHouse>) -> Result<()> {
    let listener = match std::env::var(VARIABLE).ok().filter(|address| !address.is_empty()) {
        Some(address) => TcpListener::bind(address).await,
        // Several stages may share a host, and none of them was asked for this port.
        None => match TcpListener::bind(DEFAULT_ADDRESS).await {
            Err(_) => TcpListener::bind("127.0.0.1:0").await,
            bound => bound,
        },
    };
    let (address, listener) =
        listener.and_then(|listener| Ok((listener.local_addr()?, listener))).map_err(|error| {
            Error::refused(
                format!("cannot listen where {VARIABLE} says: {error}"),
                "set it to a free address, such as 0.0.0.0:9464 or 127.0.0.1:0",
            )
        })?;
    tracing::info!(%address, "listening for /metrics, /healthz and /readyz");
    metrics::BUILD.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
    let pipeline = config.name.clone();
    let streams: Vec<_> = config.streams.iter().map(|stream| stream.name.clone()).collect();
    let (has_patterns, matched) = (!config.tables.is_empty(), Arc::default());
    let scrape = move || async move {
        if let Some(clickhouse) = &clickhouse {
            export_verdicts(clickhouse, streams, has_patterns.then_some(&matched)).await;
        }
        ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics::render(&pipeline))
    };
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(health);
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}

/// Reads `_tidemark_served` for each scrape, so the two cannot differ. With patterns, that also says which streams
/// there are beside the file's, and `matched` remembers them for when it cannot be read.
async fn export_verdicts(
    clickhouse: &ClickHouse,
    mut streams: Vec<String>,
    matched: Option<&Arc<Mutex<Vec<String>>>>,
) {
    let recorded = tokio::time::timeout(VERDICT_TIMEOUT, Box::pin(clickhouse.recorded_verdicts())).await;
    let recorded = recorded.ok().and_then(Result::ok);
    let unlisted = if recorded.is_some() { verdict::Reason::Lag } else { verdict::Reason::Unobserved };
    if let Some(mut matched) = matched.map(|matched| matched.lock().unwrap_or_else(PoisonError::into_inner)) {
        if let Some(recorded) = &recorded {
            let fed = recorded.iter().filter(|row| !row.reasons.contains(&verdict::Reason::NotFed));
            *matched = fed.map(|row| row.stream.clone()).collect();
            // Scrapes are served on one thread, so none sees them gone.
            metrics::VERDICT.reset();
            metrics::AS_OF.reset();
        }
        streams.extend(matched.iter().cloned());
    }
    for stream in &streams {
        let row = recorded.iter().flatten().find(|row| row.stream == *stream);
        let state = row.map_or(unlisted.state(), |row| row.verdict);
        for each in verdict::State::ALL {
            metrics::VERDICT.with_label_values(&[stream, each.name()]).set((each == state).into());
        }
        if let Some(millis) = row.and_then(|row| row.as_of_millis) {
            metrics::AS_OF.with_label_values(&[stream]).set(millis as f64 / 1000.0);
        }
    }
}

async fn ready(State(health): State<Health>) -> (StatusCode, String) {
    match health.troubles() {
        troubles if troubles.is_empty() => (StatusCode::OK, "ready\n".to_owned()),
        troubles => (StatusCode::SERVICE_UNAVAILABLE, troubles.join("\n") + "\n"),
    }
}
