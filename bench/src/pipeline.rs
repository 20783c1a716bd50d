//! One pipeline with default settings, in databases and topics of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

use crate::process::{Finished, Process, beside};
use crate::usage::Usages;

pub struct Pipeline {
    /// Also the name of its databases.
    pub name: String,
    pub postgres: Client,
    pub postgres_url: String,
    /// For the binary, over what it inherits.
    pub environment: Vec<(&'static str, String)>,
    binary: PathBuf,
    clickhouse_url: String,
    http: reqwest::Client,
    folder: TempDir,
}

/// A producer and a sink, each in its own process, with no reconciler to cover for them.
pub struct Stages {
    pub producer: Process,
    pub sink: Process,
}

impl Stages {
    pub fn usages(&self) -> Result<Usages> {
        Ok(vec![("Producer", self.producer.usage()?), ("Sink", self.sink.usage()?)])
    }

    pub async fn stop(self) -> Result<()> {
        self.producer.stop().await?;
        self.sink.stop().await
    }
}

pub fn variable(name: &str) -> Result<String> {
    std::env::var(name).ok().with_context(|| format!("{name} is not set; run this through ./dev"))
}

pub async fn connect(url: &str) -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.context("PostgreSQL")?;
    tokio::spawn(connection);
    Ok(client)
}

impl Pipeline {
    pub async fn create(name: &str) -> Result<Self> {
        Self::create_for(variable("TIDEMARK_BIN")?.as_ref(), name).await
    }

    pub async fn create_for(binary: &Path, name: &str) -> Result<Self> {
        // Says that the servers are disposable, so a run that fails need not drop what it made.
        variable("TIDEMARK_TEST_SERVERS")?;
        Self::new(binary, name, &variable("TIDEMARK_POSTGRES_URL")?, variable("TIDEMARK_CLICKHOUSE_URL")?)
            .await
    }

    pub async fn on(name: &str, postgres_url: &str, clickhouse_url: String) -> Result<Self> {
        Self::new(variable("TIDEMARK_BIN")?.as_ref(), name, postgres_url, clickhouse_url).await
    }

    async fn new(binary: &Path, name: &str, postgres_url: &str, clickhouse_url: String) -> Result<Self> {
        let binary = std::path::absolute(binary)?;
        let mut url = Url::parse(postgres_url)?;
        connect(url.as_str()).await?.batch_execute(&format!("CREATE DATABASE {name}")).await?;
        url.set_path(name);
        Ok(Self {
            name: name.to_owned(),
            postgres: connect(url.as_str()).await?,
            environment: vec![("TIDEMARK_POSTGRES_URL", url.to_string())],
            postgres_url: url.into(),
            binary,
            clickhouse_url,
            http: reqwest::Client::builder().no_proxy().build()?,
            folder: TempDir::new()?,
        })
    }

    /// Writes the file, with a stream named after each table, and returns its text.
    pub fn configure(&self, tables: &[&str]) -> Result<String> {
        let stream = |table| format!("[[stream]]\nname = \"{table}\"\ntable = \"{table}\"\n");
        let text = format!("name = \"{}\"\n{}", self.name, tables.iter().map(stream).collect::<String>());
        self.write_file(&text)?;
        Ok(text)
    }

    /// The same for the tables that match.
    pub fn configure_pattern(&self, pattern: &str) -> Result<String> {
        let text = format!("name = \"{}\"\n[[tables]]\ninclude = [\"{pattern}\"]\n", self.name);
        self.write_file(&text)?;
        Ok(text)
    }

    /// At once, since a stage may be starting.
    pub fn write_file(&self, text: &str) -> Result<()> {
        let next = self.folder.path().join("next.toml");
        std::fs::write(&next, text)?;
        Ok(std::fs::rename(next, self.folder.path().join("tidemark.toml"))?)
    }

    pub fn start(&self, arguments: &str) -> Result<Process> {
        self.start_with(arguments, &[])
    }

    pub fn start_with(&self, arguments: &str, environment: &[(&str, &str)]) -> Result<Process> {
        let mut command = Command::new(&self.binary);
        command.envs(environment.iter().copied());
        command.args(arguments.split(' ')).current_dir(self.folder.path());
        command.envs(self.environment.iter().cloned()).env("TIDEMARK_LISTEN", "127.0.0.1:0");
        Process::spawn(format!("tidemark {arguments}"), command.env_remove("TIDEMARK_CONFIG"))
    }

    pub fn start_stages(&self) -> Result<Stages> {
        Ok(Stages { producer: self.start("produce")?, sink: self.start("sink")? })
    }

    /// Runs a command that must exit with one of `codes`.
    pub async fn run(&self, arguments: &str, codes: &[i32]) -> Result<Finished> {
        self.start(arguments)?.finish().await?.with_code(codes)
    }

    /// Returns once all that is committed is served, and fails at once if a stage stops.
    pub async fn wait(&self, stages: &Stages) -> Result<()> {
        beside(&[&stages.producer, &stages.sink], self.served()).await
    }

    pub async fn served(&self) -> Result<()> {
        self.run("wait --timeout 30m", &[0]).await.map(drop)
    }

    /// Drops its two databases.
    pub async fn discard(self) -> Result<()> {
        self.clickhouse(&format!("DROP DATABASE IF EXISTS {} SYNC", self.name)).await?;
        let server = connect(&variable("TIDEMARK_POSTGRES_URL")?).await?;
        Ok(server.batch_execute(&format!("DROP DATABASE {} WITH (FORCE)", self.name)).await?)
    }

    pub async fn connect(&self) -> Result<Client> {
        connect(&self.postgres_url).await
    }

    /// The WAL's position in bytes, which rises while its files are reused.
    pub async fn wal_position(&self) -> Result<f64> {
        let sql = "SELECT (pg_current_wal_insert_lsn() - '0/0')::float8";
        Ok(self.postgres.query_one(sql, &[]).await?.get(0))
    }

    pub fn pgbench(&self, arguments: &str) -> Result<Process> {
        let mut command = Command::new("pgbench");
        Process::spawn(
            format!("pgbench {arguments}"),
            command.args(arguments.split(' ')).arg(&self.postgres_url),
        )
    }

    pub fn outbox(&self) -> String {
        format!("tidemark_{}.outbox", self.name)
    }

    /// SQL for the seq that the session drew last.
    pub fn own_seq(&self) -> String {
        format!("currval(pg_get_serial_sequence('{}', 'seq'))", self.outbox())
    }

    /// Rows come back as tab-separated text.
    pub async fn clickhouse(&self, sql: &str) -> Result<String> {
        let answer = self.clickhouse_bytes(sql.into()).await.with_context(|| format!("`{sql}`"))?;
        Ok(String::from_utf8(answer)?)
    }

    pub async fn clickhouse_bytes(&self, request: Vec<u8>) -> Result<Vec<u8>> {
        let settings = [("mutations_sync", "2"), ("output_format_decimal_trailing_zeros", "1")];
        let request = self.http.post(&self.clickhouse_url).query(&settings).body(request);
        let response = request.send().await.context("ClickHouse")?;
        let (status, answer) = (response.status(), response.bytes().await?);
        ensure!(status.is_success(), "ClickHouse refused: {}", String::from_utf8_lossy(&answer));
        Ok(answer.into())
    }
}
