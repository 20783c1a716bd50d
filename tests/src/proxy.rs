//! A loopback proxy, through which a server can be made to vanish for one pipeline alone.

use std::sync::Arc;

use reqwest::Url;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

pub struct Proxy {
    /// The target's URL with the proxy's address in it.
    pub url: String,
    is_up: Arc<watch::Sender<bool>>,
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
        let state = is_up.clone();
        let accepting = tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut is_up = state.subscribe();
                let relay = async move {
                    let mut server = TcpStream::connect(upstream).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                };
                tokio::spawn(async move {
                    tokio::select! { biased; _ = is_up.wait_for(|up| !up) => {}, _ = relay => {} }
                });
            }
        });
        Self { url: url.into(), is_up, accepting }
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
