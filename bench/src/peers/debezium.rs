//! Debezium's PostgreSQL connector on Kafka Connect. The worker's settings are in `scripts/servers`.

use anyhow::{Context, Result, ensure};
use reqwest::{Method, Url};
use serde_json::{Value as Json, json};

use crate::harness::dataset::{Dataset, TABLE};
use crate::harness::servers;
use crate::harness::topics::until;
use crate::usage::{Usage, Usages};

/// One worker serves every trial, so that its JVM stays warm.
pub struct Connect {
    url: String,
    pid: u32,
    http: reqwest::Client,
}

impl Connect {
    pub async fn start() -> Result<Self> {
        servers::postgres_with_wal_level("postgres", "logical").await?;
        let url = servers::control("connect", "beside", &["connect", "kafka"]).await?;
        Ok(Self { url, pid: servers::pid("connect")?, http: reqwest::Client::builder().no_proxy().build()? })
    }

    pub async fn stop(self) -> Result<()> {
        servers::control("connect", "stop", &["connect"]).await?;
        servers::postgres_with_wal_level("postgres", "replica").await.map(drop)
    }

    pub fn usages(&self) -> Usages {
        vec![("Connect", Usage::of(self.pid))]
    }

    async fn call(&self, method: Method, path: &str, body: Option<&Json>) -> Result<String> {
        let request = self.http.request(method, format!("{}/connectors{path}", self.url));
        let request = if let Some(body) = body { request.json(body) } else { request };
        let response = request.send().await.context("Kafka Connect")?;
        let (status, text) = (response.status(), response.text().await?);
        ensure!(status.is_success(), "Kafka Connect refused {path}: {text}");
        Ok(text)
    }
}

pub struct Connector<'a> {
    connect: &'a Connect,
    dataset: &'a Dataset,
    pub topic: String,
}

impl<'a> Connector<'a> {
    /// It is made stopped. Its first start takes the snapshot.
    pub async fn create(connect: &'a Connect, dataset: &'a Dataset) -> Result<Self> {
        let (name, url) = (&dataset.pipeline.name, Url::parse(&dataset.pipeline.postgres_url)?);
        let config = json!({
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": url.host_str(),
            "database.port": url.port().context("PostgreSQL's URL has no port")?.to_string(),
            "database.user": url.username(),
            "database.dbname": name,
            "plugin.name": "pgoutput",
            "slot.name": name,
            "topic.prefix": name,
            "table.include.list": format!("public.{TABLE}"),
            "publication.autocreate.mode": "filtered",
            "decimal.handling.mode": "string",
            "max.batch.size": "8192",
            "max.queue.size": "32768",
            "poll.interval.ms": "10",
            "statistics.metrics.enabled": "false",
            "extended.headers.enabled": "false",
            "transforms": "flat",
            "transforms.flat.type": "io.debezium.transforms.ExtractNewRecordState",
            "transforms.flat.add.fields": "lsn",
            "transforms.flat.delete.tombstone.handling.mode": "rewrite",
        });
        let topic = dataset.topics.create(&format!("public.{TABLE}")).await?;
        let stopped = json!({"name": name, "config": config, "initial_state": "STOPPED"});
        connect.call(Method::POST, "", Some(&stopped)).await?;
        Ok(Self { connect, dataset, topic })
    }

    async fn call(&self, method: Method, action: &str) -> Result<String> {
        self.connect.call(method, &format!("/{}{action}", self.dataset.pipeline.name), None).await
    }

    /// Starts it, and returns once its topic has `events` more.
    pub async fn publish(&self, events: u64) -> Result<()> {
        let topics = &self.dataset.topics;
        let partitions = topics.partitions(false)?;
        let end = topics.written(&partitions)? + events as i64;
        self.call(Method::PUT, "/resume").await?;
        let fail = async {
            loop {
                tokio::time::sleep(std::time::Duration::from_secs(5)).await;
                let status = self.call(Method::GET, "/status").await?;
                ensure!(!status.contains("FAILED"), "Debezium has failed: {status}");
            }
        };
        tokio::select! {
            published = until("Debezium had published", async || Ok(topics.written(&partitions)? >= end)) => published,
            failed = fail => failed,
        }
    }

    async fn until_slot_is(&self, active: bool) -> Result<()> {
        let (pipeline, sql) =
            (&self.dataset.pipeline, "SELECT active FROM pg_replication_slots WHERE slot_name = $1");
        until("the slot changed hands", async || {
            Ok(pipeline.postgres.query_one(sql, &[&pipeline.name]).await?.get::<_, bool>(0) == active)
        })
        .await
    }

    pub async fn stop(&self) -> Result<()> {
        // Stopped between its snapshot and its stream, it would take the snapshot again.
        self.until_slot_is(true).await?;
        self.call(Method::PUT, "/stop").await?;
        self.until_slot_is(false).await
    }

    /// Call it once it is stopped. The slot goes with the database.
    pub async fn delete(self) -> Result<()> {
        self.call(Method::DELETE, "").await.map(drop)
    }
}
