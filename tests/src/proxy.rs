//! A loopback proxy, through which a server can be made to vanish for one pipeline alone.

use std::sync::{Arc, Mutex};

use reqwest::Url;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// What becomes of the requests that have some text in them.
#[derive(Clone, Copy, PartialEq)]
pub enum Trap {
    Cut(&'static str),
    /// They go on when the trap is changed.
    Hold(&'static str),
}

#[derive(Default)]
struct Requests {
    trap: watch::Sender<Option<Trap>>,
    /// What has passed since the trap was set.
    passed: Mutex<String>,
}

impl Requests {
    async fn relay(&self, mut client: ReadHalf<'_>, mut server: WriteHalf<'_>) -> std::io::Result<()> {
        let (mut buffer, mut trap) = (vec![0; 1 << 16], self.trap.subscribe());
        while let length @ 1.. = client.read(&mut buffer).await? {
            let set = *trap.borrow_and_update();
            if let Some(set) = set {
                let text = String::from_utf8_lossy(&buffer[..length]);
                match set {
                    Trap::Cut(part) if text.contains(part) => return Err(std::io::ErrorKind::Other.into()),
                    Trap::Hold(part) if text.contains(part) => _ = trap.changed().await,
                    _ => self.passed.lock().expect("no holder panics").push_str(&text),
                }
            }
            server.write_all(&buffer[..length]).await?;
        }
        server.shutdown().await
    }
}

pub struct Proxy {
    /// The target's URL with the proxy's address in it.
    pub url: String,
    is_up: Arc<watch::Sender<bool>>,
    requests: Arc<Requests>,
    accepting: JoinHandle<()>,
}

impl Proxy {
    pub async fn to(target: &str) -> Self {
        let mut url = Url::parse(target).expect("the target is a URL");
        let upstream = url.socket_addrs(|| None).expect("the URL has a host and a port")[0];
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port is free");
        let address = listener.local_addr().expect("it is bound");
        url.set_ip_host(address.ip()).and(url.set_port(Some(address.port()))).expect("the URL has a host");
        let is_up = Arc::new(watch::Sender::new(true));
        let requests = Arc::new(Requests::default());
        let (state, shared) = (is_up.clone(), requests.clone());
        let accepting = tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (mut is_up, requests) = (state.subscribe(), shared.clone());
                let relay = async move {
                    let mut server = TcpStream::connect(upstream).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    let ((from_client, mut to_client), (mut from_server, to_server)) =
                        (client.split(), server.split());
                    let replies = async {
                        tokio::io::copy(&mut from_server, &mut to_client).await?;
                        to_client.shutdown().await
                    };
                    tokio::try_join!(requests.relay(from_client, to_server), replies)
                };
                tokio::spawn(async move {
                    tokio::select! { biased; _ = is_up.wait_for(|up| !up) => {}, _ = relay => {} }
                });
            }
        });
        Self { url: url.into(), is_up, requests, accepting }
    }

    pub fn set_trap(&self, trap: Option<Trap>) {
        self.requests.passed.lock().expect("no holder panics").clear();
        self.requests.trap.send_replace(trap);
    }

    /// Whether a request with this text has passed since the trap was set.
    pub fn has_passed(&self, part: &str) -> bool {
        self.requests.passed.lock().expect("no holder panics").contains(part)
    }

    /// Going down cuts the open connections, and every new one.
    pub fn set_up(&self, up: bool) {
        self.is_up.send_replace(up);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}
