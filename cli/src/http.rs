//! `/metrics`, `/healthz` and `/readyz`.

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tidemark_connect::health::Health;
use tidemark_connect::{Error, Result, metrics};
use tokio::net::TcpListener;

const VARIABLE: &str = "TIDEMARK_LISTEN";
const DEFAULT_ADDRESS: &str = "127.0.0.1:9464";

/// Serves in the background until the process ends.
pub async fn start(pipeline: String, health: Health) -> Result<()> {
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
    let scrape =
        async move || ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics::render(&pipeline));
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(health);
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}

async fn ready(State(health): State<Health>) -> (StatusCode, String) {
    match health.troubles() {
        troubles if troubles.is_empty() => (StatusCode::OK, "ready\n".to_owned()),
        troubles => (StatusCode::SERVICE_UNAVAILABLE, troubles.join("\n") + "\n"),
    }
}
