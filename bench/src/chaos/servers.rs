//! The run's own servers, each behind a proxy.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::proxy::Proxy;
use crate::process::{SERVER_SCRIPT, succeed};
use crate::usage::children;

/// It is killed when dropped.
pub struct Server {
    kind: &'static str,
    pub folder: PathBuf,
    pub port: u16,
}

/// Below the ports that the kernel gives to outgoing connections, one of which could take it during a restart.
fn free_port() -> u16 {
    // A server binds its port later, so none is given out twice.
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..11_900).into());
    std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("the search has no end")
}

impl Server {
    pub fn new(kind: &'static str, folder: PathBuf) -> Result<Self> {
        let server = Self { kind, folder, port: free_port() };
        fs::create_dir_all(&server.folder)?;
        server.write("port", server.port)?;
        Ok(server)
    }

    fn write(&self, file: &str, text: impl ToString) -> Result<()> {
        Ok(fs::write(self.folder.join(file), text.to_string())?)
    }

    fn command(&self, action: &str) -> Command {
        let mut command = Command::new(SERVER_SCRIPT);
        // A JVM that is restarted this often never earns back what its optimising compiler costs.
        command
            .args([self.kind, action])
            .arg(&self.folder)
            .env("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1");
        command
    }

    /// `action` is as `scripts/server` takes it.
    pub async fn control(&self, action: &str, other: Option<&Server>) -> Result<()> {
        let mut command = self.command(action);
        command.args(other.map(|other| &other.folder));
        succeed(&format!("{action} {}", self.kind), &mut command).await.map(drop)
    }

    /// Sends it to every process of the server.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let pid: u32 = fs::read_to_string(self.folder.join("pid"))?.trim().parse()?;
        kill(Pid::from_raw(pid.try_into()?), signal).with_context(|| format!("{} has stopped", self.kind))?;
        for child in children(pid) {
            // A backend may just have ended.
            _ = kill(Pid::from_raw(child.try_into()?), signal);
        }
        Ok(())
    }

    /// A restart begins a new log, so this adds the present one to a file in `logs`.
    pub fn keep_log(&self, logs: &Path) {
        let name = self.folder.file_name().unwrap_or_default().to_string_lossy();
        super::append(logs, &name, &fs::read(self.folder.join("log")).unwrap_or_default());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.command("kill").output();
    }
}

/// A server, and the way to it that the product takes.
pub struct Node {
    pub server: Server,
    pub proxy: Proxy,
}

impl Node {
    async fn new(kind: &'static str, folder: PathBuf) -> Result<Self> {
        let server = Server::new(kind, folder)?;
        Ok(Self { proxy: Proxy::to(server.port).await?, server })
    }
}

pub struct Servers {
    pub postgres: Node,
    /// The writers' way to the primary, which no fault touches.
    pub application: Proxy,
    pub brokers: Vec<Node>,
    pub clickhouse: Node,
}

impl Servers {
    pub async fn start(folder: &Path, brokers: usize) -> Result<Self> {
        let postgres = Node::new("postgres", folder.join("postgres")).await?;
        let brokers = (1..=brokers).map(|id| Node::new("kafka", folder.join(format!("kafka-{id}"))));
        let servers = Self {
            application: Proxy::to(postgres.server.port).await?,
            postgres,
            brokers: try_join_all(brokers).await?,
            clickhouse: Node::new("clickhouse", folder.join("clickhouse")).await?,
        };
        servers.configure_kafka()?;
        try_join_all(servers.nodes().map(|node| node.server.control("start", None))).await?;
        Ok(servers)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        [&self.postgres, &self.clickhouse].into_iter().chain(&self.brokers)
    }

    pub fn kafka_address(&self) -> String {
        self.brokers.iter().map(|node| format!("127.0.0.1:{}", node.proxy.port)).collect::<Vec<_>>().join(",")
    }

    /// Each broker advertises its proxy, so replication goes through the faults as well.
    fn configure_kafka(&self) -> Result<()> {
        let controllers: Vec<_> = self.brokers.iter().map(|_| free_port()).collect();
        let voters: Vec<_> =
            (1..).zip(&controllers).map(|(id, port)| format!("{id}@127.0.0.1:{port}")).collect();
        let (voters, replicas) = (voters.join(","), self.brokers.len());
        let in_sync = replicas / 2 + 1;
        for ((id, node), controller) in (1..).zip(&self.brokers).zip(controllers) {
            let settings = [
                format!("node.id={id}\ncontroller.quorum.voters={voters}"),
                format!("advertised.listeners=PLAINTEXT://127.0.0.1:{}", node.proxy.port),
                format!("default.replication.factor={replicas}\nmin.insync.replicas={in_sync}"),
                format!("offsets.topic.replication.factor={replicas}"),
                format!("transaction.state.log.replication.factor={replicas}"),
                format!("transaction.state.log.min.isr={in_sync}"),
                // Short enough for a pause to move leaders, and for a killed broker to be let back in soon.
                "broker.session.timeout.ms=3000\nbroker.heartbeat.interval.ms=500\n".to_owned(),
            ];
            node.server.write("overrides.properties", settings.join("\n"))?;
            node.server.write("controller-port", controller)?;
            node.server.write("cluster-id", "TidemarkChaosClusterAA")?;
        }
        Ok(())
    }
}
