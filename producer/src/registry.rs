//! A client for a Confluent-compatible schema registry. Only the producer needs one: schemas also travel
//! through Kafka, with their ids, so the sink never waits for the registry.

use std::time::Duration;

use reqwest::{Method, StatusCode};
use secrecy::ExposeSecret;
use serde_json::{Value as Json, json};
use tidemark_connect::config::{Environment, HttpEndpoint, tls_failure};
use tidemark_connect::{Error, ErrorKind, Result, Server, with_sources};

const PREFIX: &str = "TIDEMARK_SCHEMA_REGISTRY";
const CONTENT_TYPE: &str = "application/vnd.schemaregistry.v1+json";
const MAX_ANSWER_BYTES: usize = 4 << 20;

pub struct Registry {
    endpoint: HttpEndpoint,
    client: reqwest::Client,
}

impl Registry {
    /// `None` when no registry is configured.
    pub fn from_environment() -> Result<Option<Self>> {
        if Environment.optional(&format!("{PREFIX}_URL"))?.is_none() {
            return Ok(None);
        }
        let endpoint = Environment.http_endpoint(PREFIX, "http://host:8081")?;
        let mut client = reqwest::Client::builder()
            .timeout(Duration::from_secs(10))
            .redirect(reqwest::redirect::Policy::none());
        if let Some(tls) = &endpoint.tls {
            client = client.tls_backend_preconfigured(tls.connector()?);
        }
        let client = client.build().map_err(|error| {
            Error::refused(format!("cannot make an HTTP client: {error}"), "check the system's TLS setup")
        })?;
        Ok(Some(Self { endpoint, client }))
    }

    pub fn shown(&self) -> String {
        self.endpoint.shown()
    }

    fn failure(&self, kind: ErrorKind, why: impl std::fmt::Display, mend: &str) -> Error {
        Error::new(kind, format!("the schema registry at {}: {why}", self.shown()), mend).at(Server::Registry)
    }

    fn away(&self, why: impl std::fmt::Display) -> Error {
        self.failure(ErrorKind::Unavailable, why, &format!("check that it is running, and {PREFIX}_URL"))
    }

    async fn request(&self, method: Method, path: &str, body: Option<Json>) -> Result<Json> {
        let url = format!("{}/{path}", self.endpoint.url.as_str().trim_end_matches('/'));
        let mut request = self.client.request(method, url).header("Accept", CONTENT_TYPE);
        if let Some(body) = body {
            request = request.header("Content-Type", CONTENT_TYPE).body(body.to_string());
        }
        if let Some(user) = &self.endpoint.user {
            request =
                request.basic_auth(user, self.endpoint.password.as_ref().map(ExposeSecret::expose_secret));
        }
        let mut response = request.send().await.map_err(|error| {
            let why = with_sources(&error.without_url());
            match tls_failure(&why, PREFIX) {
                Some(Error { kind, problem, .. }) => self.failure(kind, problem.cause, &problem.mend),
                None => self.away(why),
            }
        })?;
        let mut body = Vec::new();
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(|error| self.away(error.without_url()))?
            .filter(|_| body.len() < MAX_ANSWER_BYTES)
        {
            body.extend_from_slice(&chunk);
        }
        let answer = serde_json::from_slice::<Json>(&body);
        let status = response.status();
        let message = answer.as_ref().ok().and_then(|answer| answer["message"].as_str()).unwrap_or_default();
        let why = format!("{status} {message:.300}");
        match status {
            StatusCode::OK => answer.map_err(|_| self.away("its answer is not JSON")),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(self.failure(
                ErrorKind::Refused,
                why,
                &format!("check {PREFIX}_USER and {PREFIX}_PASSWORD"),
            )),
            StatusCode::CONFLICT | StatusCode::UNPROCESSABLE_ENTITY => Err(self.failure(
                ErrorKind::Refused,
                format!("it refuses {path}: {why}"),
                "once the topic's consumers can read the new schema, set the subject's compatibility level to \
                 NONE until it is registered; the subject's mode must allow writes",
            )),
            _ => Err(self.away(why)),
        }
    }

    /// Registers a topic's value schema, or finds it registered, and returns its id.
    pub(crate) async fn register(&self, topic: &str, avro: &Json) -> Result<u32> {
        let answer = self
            .request(
                Method::POST,
                &format!("subjects/{topic}-value/versions"),
                Some(json!({"schema": avro.to_string()})),
            )
            .await?;
        answer["id"]
            .as_u64()
            .and_then(|id| id.try_into().ok())
            .ok_or_else(|| self.away("its answer has no schema id"))
    }

    pub async fn check(&self) -> Result<()> {
        self.request(Method::GET, "subjects", None).await.map(drop)
    }
}
