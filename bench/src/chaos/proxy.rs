//! A loopback proxy that can cut, delay, or lose a reply after the server has had the request.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, Debug, Default)]
pub enum Link {
    #[default]
    Sound,
    Cut,
    /// Each piece, in each direction.
    Delayed(Duration),
    /// A request that has this in it reaches the server, and the connection is cut as the reply comes.
    LosesReplyTo(fn(&[u8]) -> bool),
}

#[derive(Default)]
struct Shared {
    target: AtomicU16,
    link: watch::Sender<Link>,
    lost_replies: watch::Sender<u64>,
}

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(target: u16) -> Result<Self> {
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").await?, Arc::new(Shared::default()));
        let (port, state) = (listener.local_addr()?.port(), shared.clone());
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(state.clone().connect(client));
            }
        });
        let proxy = Self { port, shared, _accepting: AbortOnDropHandle::new(accepting) };
        proxy.point_at(target);
        Ok(proxy)
    }

    /// For new connections.
    pub fn point_at(&self, target: u16) {
        self.shared.target.store(target, Ordering::Relaxed);
    }

    pub fn set(&self, link: Link) {
        self.shared.link.send_replace(link);
    }

    /// Returns when the next reply has been lost.
    pub async fn lost_reply(&self) {
        _ = self.shared.lost_replies.subscribe().changed().await;
    }
}

impl Shared {
    async fn connect(self: Arc<Self>, mut client: TcpStream) {
        let relay = async {
            let mut server = TcpStream::connect(("127.0.0.1", self.target.load(Ordering::Relaxed))).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
            let is_doomed = AtomicBool::new(false);
            let request = |bytes: &[u8], link| {
                if matches!(link, Link::LosesReplyTo(is_wanted) if is_wanted(bytes)) {
                    is_doomed.store(true, Ordering::Relaxed);
                }
                true
            };
            let reply = |_: &[u8], _| {
                let is_lost = is_doomed.load(Ordering::Relaxed);
                if is_lost {
                    self.lost_replies.send_modify(|count| *count += 1);
                }
                !is_lost
            };
            tokio::try_join!(
                self.pump(from_client, to_server, request),
                self.pump(from_server, to_client, reply)
            )
        };
        let mut link = self.link.subscribe();
        tokio::select! { biased; _ = link.wait_for(|link| matches!(link, Link::Cut)) => {}, _ = relay => {} }
    }

    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        passes: impl Fn(&[u8], Link) -> bool,
    ) -> std::io::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = from.read(&mut buffer).await? {
            let link = *self.link.borrow();
            if !passes(&buffer[..length], link) {
                return Err(ErrorKind::ConnectionReset.into());
            }
            if let Link::Delayed(delay) = link {
                tokio::time::sleep(delay).await;
            }
            to.write_all(&buffer[..length]).await?;
        }
        to.shutdown().await
    }
}
