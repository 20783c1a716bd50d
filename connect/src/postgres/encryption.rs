//! What libpq's `sslmode` and its neighbours mean.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use openssl::error::ErrorStack;
use openssl::ssl::{SslConnector, SslVerifyMode, SslVersion};
use tokio_postgres::Socket;
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};

use super::endpoint::{PREFIX, Settings, VARIABLE};
use crate::config::{Pem, Tls, TlsSources};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const MODES: [(&str, Mode); 6] = [
    ("disable", Mode::Disable),
    ("allow", Mode::Allow),
    ("prefer", Mode::Prefer),
    ("require", Mode::Require),
    ("verify-ca", Mode::VerifyCa),
    ("verify-full", Mode::VerifyFull),
];
const VERSIONS: [(&str, SslVersion); 2] = [("TLSv1.2", SslVersion::TLS1_2), ("TLSv1.3", SslVersion::TLS1_3)];

#[derive(Clone)]
pub(super) struct Encryption {
    mode: Mode,
    tls: Tls,
    sends_name: bool,
    oldest_version: Option<SslVersion>,
    /// Made at the first handshake: loading the system's CAs is slow, and many servers have no TLS.
    connector: Arc<OnceLock<Result<SslConnector, ErrorStack>>>,
}

fn read(settings: &mut Settings, parameter: &str, instead: Option<Pem>) -> Result<Option<Pem>> {
    let Some(path) = settings.take(parameter).filter(|_| instead.is_none()) else { return Ok(instead) };
    let source = format!("the file that `{parameter}` in {VARIABLE} names");
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(Pem { source, text: text.into() })),
        Err(error) => {
            Err(Error::refused(format!("cannot read {source}: {error}"), "check its path and permissions"))
        }
    }
}

impl Encryption {
    pub fn new(settings: &mut Settings, variables: TlsSources) -> Result<Self> {
        let trusts_system = settings.take_if("sslrootcert", "system");
        let default = if trusts_system || variables.ca.is_some() { Mode::VerifyFull } else { Mode::Prefer };
        let mode = settings.choice("sslmode", &MODES)?.unwrap_or(default);
        let sources = TlsSources {
            ca: read(settings, "sslrootcert", variables.ca)?,
            certificate: read(settings, "sslcert", variables.certificate)?,
            key: read(settings, "sslkey", variables.key)?,
            key_password: variables.key_password.or(settings.take("sslpassword").map(Into::into)),
        };
        let tls = sources.parse(PREFIX)?;
        if !tls.has_ca() && (mode == Mode::VerifyCa || (trusts_system && mode != Mode::VerifyFull)) {
            return Err(Error::refused(
                "the system's CAs sign for anyone, so they prove nothing without the host name",
                format!("use sslmode=verify-full, or give your own CA in sslrootcert or {PREFIX}_CA_FILE"),
            ));
        }
        Ok(Self {
            mode,
            tls,
            sends_name: settings.choice("sslsni", &[("0", false), ("1", true)])?.unwrap_or(true),
            oldest_version: settings.choice("ssl_min_protocol_version", &VERSIONS)?,
            connector: Arc::default(),
        })
    }

    /// The ways to connect over TCP. The second is for a server that turns down the first.
    pub fn attempts(&self) -> &'static [SslMode] {
        match self.mode {
            Mode::Disable => &[SslMode::Disable],
            Mode::Allow => &[SslMode::Disable, SslMode::Require],
            Mode::Prefer => &[SslMode::Prefer, SslMode::Disable],
            Mode::Require | Mode::VerifyCa | Mode::VerifyFull => &[SslMode::Require],
        }
    }

    fn build(&self) -> Result<SslConnector, ErrorStack> {
        let mut builder = self.tls.openssl()?;
        // As in libpq, a CA that is given is checked in every mode.
        if self.mode < Mode::VerifyCa && !self.tls.has_ca() {
            builder.set_verify(SslVerifyMode::NONE);
        }
        if self.oldest_version.is_some() {
            builder.set_min_proto_version(self.oldest_version)?;
        }
        postgres_openssl::set_postgresql_alpn(&mut builder)?;
        Ok(builder.build())
    }
}

type Stream = postgres_openssl::TlsStream<Socket>;

/// One handshake, should the server agree to it.
#[derive(Clone)]
pub(super) struct Handshake {
    encryption: Encryption,
    host: String,
    has_begun: Arc<AtomicBool>,
}

impl Handshake {
    pub fn new(encryption: &Encryption, host: &str) -> Self {
        Self { encryption: encryption.clone(), host: host.to_owned(), has_begun: Arc::default() }
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::Relaxed)
    }
}

impl MakeTlsConnect<Socket> for Handshake {
    type Stream = Stream;
    type TlsConnect = Self;
    type Error = std::convert::Infallible;

    fn make_tls_connect(&mut self, _: &str) -> Result<Self, Self::Error> {
        Ok(self.clone())
    }
}

impl TlsConnect<Socket> for Handshake {
    type Stream = Stream;
    type Error = Box<dyn std::error::Error + Send + Sync>;
    type Future = BoxFuture<'static, Result<Stream, Self::Error>>;

    fn connect(self, socket: Socket) -> Self::Future {
        let Self { encryption, host, has_begun } = self;
        has_begun.store(true, Ordering::Relaxed);
        Box::pin(async move {
            let connector = encryption.connector.get_or_init(|| encryption.build()).clone()?;
            let session = (connector.configure()?)
                .verify_hostname(encryption.mode == Mode::VerifyFull)
                .use_server_name_indication(encryption.sends_name);
            postgres_openssl::TlsConnector::new(session, &host).connect(socket).await
        })
    }
}
