//! One pipeline, with a PostgreSQL database, topics and a ClickHouse database of its own.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value as Json;
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::{Stage, Topic};

/// A file that is valid whatever a test has left behind.
const ANY_STREAM: &str = "[[stream]]\nname = 'any'\ntable = 'any'";

#[derive(Clone, Debug)]
pub struct Servers {
    pub postgres: String,
    pub kafka: String,
    pub clickhouse: String,
}

impl Servers {
    /// Those that all tests share. No test may stop them.
    pub fn shared() -> Self {
        assert!(std::env::var_os("TIDEMARK_TEST_SERVERS").is_some(), "run the tests with ./dev test");
        let variable = |name| {
            std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run the tests with ./dev test"))
        };
        Self {
            postgres: variable("TIDEMARK_POSTGRES_URL"),
            kafka: variable("TIDEMARK_KAFKA_BROKERS"),
            clickhouse: variable("TIDEMARK_CLICKHOUSE_URL"),
        }
    }
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    pub fn json(&self) -> Json {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

/// A connection to PostgreSQL.
pub struct Session(pub Client);

impl Session {
    pub async fn open(url: &str) -> Self {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await.expect("PostgreSQL answers");
        tokio::spawn(connection);
        Self(client)
    }

    /// The rows of all statements, a line each, with tabs between columns and `\N` for NULL.
    pub async fn sql(&self, sql: &str) -> String {
        let messages = self.0.simple_query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
        let line = |message: &SimpleQueryMessage| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|n| row.get(n).unwrap_or("\\N")).collect::<Vec<_>>().join("\t"))
            }
            _ => None,
        };
        messages.iter().filter_map(line).collect::<Vec<_>>().join("\n")
    }
}

pub struct Pipeline {
    /// Also the name of its databases.
    pub name: String,
    /// What the binary is given. A test may point these at a proxy, another role or another server.
    pub servers: Servers,
    pub environment: Vec<(String, String)>,
    /// What commands and stages are started from. A test may point it at a release.
    pub binary: PathBuf,
    /// How the test itself gets there.
    pub direct: Servers,
    server_url: String,
    folder: TempDir,
}

/// `TIDEMARK_BIN`, or the one that was built with the tests.
pub fn todays_binary() -> PathBuf {
    if let Some(path) = std::env::var_os("TIDEMARK_BIN").filter(|path| !path.is_empty()) {
        // Cargo runs tests in their package's folder, and a relative path is meant from the checkout.
        return Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    }
    let test = std::env::current_exe().expect("the test knows its path");
    test.ancestors().nth(2).expect("tests are built under target/PROFILE/deps").join("tidemark")
}

impl Pipeline {
    pub async fn new() -> Self {
        Self::on(Servers::shared()).await
    }

    pub async fn on(servers: Servers) -> Self {
        let name = format!("test_{:08x}", fastrand::u32(..));
        Session::open(&servers.postgres).await.sql(&format!("CREATE DATABASE {name}")).await;
        let mut url = reqwest::Url::parse(&servers.postgres).expect("the PostgreSQL URL is a URL");
        url.set_path(&name);
        let direct = Servers { postgres: url.into(), ..servers.clone() };
        let folder = TempDir::new().expect("there is a temporary folder");
        Self {
            name,
            servers: direct.clone(),
            environment: Vec::new(),
            binary: todays_binary(),
            direct,
            server_url: servers.postgres,
            folder,
        }
    }

    /// On the shared servers, after [`Self::install_items`].
    pub async fn with_items() -> Self {
        let pipeline = Self::new().await;
        pipeline.install_items("").await;
        pipeline
    }

    /// Makes the table `items (id int PRIMARY KEY, v text)` a stream. `more` is appended to the file.
    pub async fn install_items(&self, more: &str) {
        self.sql("CREATE TABLE items (id int PRIMARY KEY, v text)").await;
        self.init(&format!("[[stream]]\nname = 'items'\ntable = 'items'\n{more}")).await;
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Writes the file. `{name}` is the pipeline's, and stages are made quick unless `rest` has their tables.
    pub fn configure(&self, rest: &str) {
        let quick = [
            ("[producer]", "flush_interval = '100ms'\nlease = '3s'"),
            ("[sink]", "flush_interval = '100ms'"),
        ];
        let mut text = format!("name = '{}'\n{}\n", self.name, rest.replace("{name}", &self.name));
        for (table, settings) in quick.into_iter().filter(|(table, _)| !rest.contains(table)) {
            text += &format!("{table}\n{settings}\n");
        }
        std::fs::write(self.folder().join("tidemark.toml"), text).expect("the folder is writable");
    }

    pub async fn init(&self, rest: &str) {
        self.configure(rest);
        self.ok(&["init"]).await;
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).current_dir(self.folder()).stdin(Stdio::null());
        command
            .env("TIDEMARK_POSTGRES_URL", &self.servers.postgres)
            .env("TIDEMARK_KAFKA_BROKERS", &self.servers.kafka);
        command
            .env("TIDEMARK_CLICKHOUSE_URL", &self.servers.clickhouse)
            .env("TIDEMARK_LISTEN", "127.0.0.1:0");
        for name in ["TIDEMARK_CONFIG", "TIDEMARK_SCHEMA_REGISTRY_URL", "TIDEMARK_LOG", "TIDEMARK_LOG_FORMAT"]
        {
            command.env_remove(name);
        }
        command.envs(self.environment.clone());
        command
    }

    pub async fn tidemark(&self, arguments: &[&str]) -> Output {
        let output = tokio::process::Command::from(self.command(arguments)).kill_on_drop(true).output();
        let output = tokio::time::timeout(2 * crate::PATIENCE, output)
            .await
            .expect("the command ends")
            .expect("the binary is built");
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Output {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub async fn ok(&self, arguments: &[&str]) -> String {
        let output = self.tidemark(arguments).await;
        assert_eq!(output.code, 0, "tidemark {arguments:?}:\n{}", output.text());
        output.stdout
    }

    /// Runs a command that must fail, and returns all that it printed.
    pub async fn refused(&self, arguments: &[&str]) -> String {
        let output = self.tidemark(arguments).await;
        assert!(
            matches!(output.code, 1 | 2),
            "tidemark {arguments:?} exited with {}:\n{}",
            output.code,
            output.text()
        );
        output.text()
    }

    pub fn start(&self, arguments: &[&str]) -> Stage {
        Stage::spawn(self.command(arguments))
    }

    /// `failpoints` is as the `fail` crate reads it: `after_intent=2*off->return(SIGKILL)`.
    pub fn start_failing(&self, arguments: &[&str], failpoints: &str) -> Stage {
        let mut command = self.command(arguments);
        command.env("FAILPOINTS", failpoints);
        Stage::spawn(command)
    }

    /// The producer and the sink, with no reconciler to cover for them.
    pub fn run(&self) -> Stage {
        self.start(&["run", "--no-reconcile"])
    }

    pub async fn wait(&self) -> i64 {
        let printed = self.ok(&["wait", "--timeout", &crate::PATIENCE.as_secs().to_string()]).await;
        printed.trim().parse().expect("wait prints a watermark")
    }

    pub async fn status(&self) -> Json {
        let output = self.tidemark(&["status", "--json"]).await;
        output.json()
    }

    /// Waits until `status` reports a problem that mentions `part`, and returns its cause and mend.
    pub async fn problem(&self, part: &str) -> String {
        let mut found = None;
        crate::eventually(&format!("status mentions {part:?}"), async || {
            let problems = self.status().await["problems"].as_array().cloned().unwrap_or_default();
            let text = |problem: &Json| {
                format!(
                    "{}; {}",
                    problem["cause"].as_str().unwrap_or(""),
                    problem["mend"].as_str().unwrap_or("")
                )
            };
            found = problems.iter().map(text).find(|problem| problem.contains(part));
            found.is_some()
        })
        .await;
        found.unwrap_or_default()
    }

    pub async fn session(&self) -> Session {
        Session::open(&self.direct.postgres).await
    }

    /// As [`Session::sql`]. `{schema}` is the pipeline's own.
    pub async fn sql(&self, sql: &str) -> String {
        self.session().await.sql(&sql.replace("{schema}", &format!("tidemark_{}", self.name))).await
    }

    /// Runs SQL in ClickHouse, where `{db}` is the pipeline's database. Rows come back as [`Session::sql`] gives them.
    pub async fn try_clickhouse(&self, sql: &str) -> Result<String, String> {
        let request = crate::HTTP.post(&self.direct.clickhouse).query(&[("default_format", "TSVRaw")]);
        let response =
            request.body(sql.replace("{db}", &self.name)).send().await.map_err(|error| error.to_string())?;
        let succeeded = response.status().is_success();
        let text = response.text().await.map_err(|error| error.to_string())?;
        if succeeded { Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned()) } else { Err(text) }
    }

    pub async fn clickhouse(&self, sql: &str) -> String {
        self.try_clickhouse(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// How many stored rows a query reads.
    pub async fn rows_read(&self, sql: &str) -> u64 {
        let answer: Json =
            serde_json::from_str(&self.clickhouse(&format!("{sql} FORMAT JSON")).await).expect("it is JSON");
        assert_ne!(answer["rows"], 0, "{sql} finds nothing");
        answer["statistics"]["rows_read"].as_u64().expect("the answer has statistics")
    }

    /// Compares `columns` of a table and of the stream with its name, as the two servers print them.
    pub async fn assert_equal(&self, table: &str, columns: &str) {
        self.assert_equal_in(table, table, columns).await;
    }

    /// The same for the stream's exact view.
    pub async fn assert_exact(&self, table: &str, columns: &str) {
        self.assert_equal_in(table, &format!("{table}__exact"), columns).await;
    }

    async fn assert_equal_in(&self, table: &str, view: &str, columns: &str) {
        let sorted = |text: String| {
            let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
            lines.sort();
            lines
        };
        let source = sorted(self.sql(&format!("SELECT {columns} FROM {table}")).await);
        let copy = sorted(self.clickhouse(&format!("SELECT {columns} FROM {{db}}.{view}")).await);
        let first = source.iter().zip(&copy).find(|(source, copy)| source != copy);
        assert!(
            source == copy,
            "{table}: {} rows in PostgreSQL, {} in ClickHouse, first difference {first:?}",
            source.len(),
            copy.len()
        );
    }

    /// Waits, and then compares `items`.
    pub async fn assert_items_arrive(&self) {
        self.wait().await;
        self.assert_equal("items", "id, v").await;
    }

    /// Cleans up after a pipeline of which only some servers are shared. They must all still be running.
    pub async fn remove(mut self) {
        (self.servers, self.environment) = (self.direct.clone(), Vec::new());
        self.configure(ANY_STREAM);
        self.ok(&["uninstall", "--drop-data"]).await;
        Session::open(&self.server_url).await.sql(&format!("DROP DATABASE {} WITH (FORCE)", self.name)).await;
    }

    /// The topic `NAME.suffix`.
    pub fn topic(&self, suffix: &str) -> Topic {
        Topic { brokers: self.direct.kafka.clone(), name: format!("{}.{suffix}", self.name) }
    }
}

impl Drop for Pipeline {
    /// Servers that a test started are thrown away whole, but the shared ones may be somebody's own.
    fn drop(&mut self) {
        let shared = Servers::shared();
        if (&self.server_url, &self.direct.kafka, &self.direct.clickhouse)
            != (&shared.postgres, &shared.kafka, &shared.clickhouse)
        {
            return;
        }
        let (url, drop_database) =
            (self.server_url.clone(), format!("DROP DATABASE {} WITH (FORCE)", self.name));
        (self.servers, self.environment, self.binary) = (self.direct.clone(), Vec::new(), todays_binary());
        self.configure(ANY_STREAM);
        _ = self.command(&["uninstall", "--drop-data", "--drop-archive", "--timeout", "0s"]).output();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .expect("a runtime can be made");
        let cleaning = std::thread::spawn(move || {
            runtime.block_on(async { Session::open(&url).await.0.batch_execute(&drop_database).await })
        });
        _ = cleaning.join();
    }
}
