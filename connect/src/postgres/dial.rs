//! Opens a connection: each host in turn, with or without TLS as `sslmode` allows.
//!
//! `tokio-postgres` tries a host's addresses and tests the session. It has no second `sslmode` to fall back on, and of
//! several hosts it reports only the last one's failure.

use tokio_postgres::Client;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_util::task::AbortOnDropHandle;

use super::PostgresEndpoint;
use super::encryption::Handshake;
use super::endpoint::{Host, PREFIX, VARIABLE};
use crate::config::tls_failure;
use crate::error::with_sources;
use crate::{Error, ErrorKind, Result};

/// Dropping the handle closes the socket at once, even in the middle of a large result.
pub(super) struct Opened {
    pub client: Client,
    pub connection: AbortOnDropHandle<()>,
    /// The scheme, and the host that answered.
    pub shown: String,
}

fn unreachable(why: impl Into<String>) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        why,
        format!("check that it is running, and the host and port in {VARIABLE}"),
    )
}

fn explain(error: &tokio_postgres::Error) -> Error {
    let why = error.as_db_error().map_or_else(|| with_sources(error), |error| error.message().to_owned());
    if let Some(failure) = tls_failure(&why, PREFIX) {
        return failure;
    }
    // A pooler gives its refusals one code, so they are told apart by their words.
    let says = |marks: &[&str]| marks.iter().any(|mark| why.contains(mark));
    if says(&["does not allow writes"]) {
        let mend = format!("list the primary among the hosts in {VARIABLE}, or wait for the failover");
        return Error::new(ErrorKind::Unavailable, "it is a standby, or read-only", mend);
    }
    if error.code() == Some(&SqlState::TOO_MANY_CONNECTIONS) {
        let mend = "raise that limit, or connect through a pooler: a producer needs up to 10 connections";
        return Error::new(ErrorKind::Unavailable, why, mend);
    }
    let mend = if error.code() == Some(&SqlState::INVALID_CATALOG_NAME) || says(&["no such database"]) {
        format!("check the database name in {VARIABLE}")
    } else if says(&["does not support TLS"]) {
        "turn on `ssl` in the server, or choose a lower sslmode".to_owned()
    } else if says(&["channel binding"]) {
        "channel_binding=require needs TLS and a SCRAM password, and a server or pooler that offers it"
            .to_owned()
    } else if says(&["client certificate", "certificate authentication"]) {
        format!(
            "set sslcert and sslkey, or {PREFIX}_CERT_FILE and {PREFIX}_KEY_FILE, to this role's certificate"
        )
    } else if says(&["no encryption", "SSL required"]) {
        "use sslmode=verify-full, or allow this connection in pg_hba.conf".to_owned()
    } else if says(&["permission denied"]) {
        "GRANT CONNECT on the database to the role".to_owned()
    } else if error.code().is_some_and(|code| code.code().starts_with("28"))
        || says(&["password", "authentication failed", "no such user"])
    {
        format!("check the user and password in {VARIABLE} or {PREFIX}_PASSWORD, and pg_hba.conf")
    } else {
        return unreachable(why);
    };
    Error::refused(why, mend)
}

/// One error for several attempts. A server's refusal says more than the silence of another.
fn together(mut failures: Vec<Error>) -> Error {
    failures.dedup_by(|one, other| one.problem.cause == other.problem.cause);
    let causes: Vec<&str> = failures.iter().map(|failure| failure.problem.cause.as_str()).collect();
    match failures.iter().find(|failure| failure.kind == ErrorKind::Refused).or(failures.first()) {
        Some(main) => Error::new(main.kind, causes.join("; "), &main.problem.mend),
        None => unreachable("it has no host"),
    }
}

impl PostgresEndpoint {
    pub(super) async fn open(&self) -> Result<Opened> {
        let (mut hosts, mut failures) = (self.hosts.iter().collect::<Vec<_>>(), Vec::new());
        if self.shuffles {
            fastrand::shuffle(&mut hosts);
        }
        for host in hosts {
            match self.open_host(host).await {
                Ok(opened) => return Ok(opened),
                Err(error) => {
                    failures.push(error.during(format!("cannot connect to PostgreSQL at postgres://{host}")))
                }
            }
        }
        Err(together(failures))
    }

    async fn open_host(&self, host: &Host) -> Result<Opened> {
        let modes = if host.is_socket() { &[SslMode::Disable] } else { self.encryption.attempts() };
        let mut failures = Vec::new();
        for &mode in modes {
            let handshake = Handshake::new(&self.encryption, &host.name);
            let attempt = tokio::time::timeout(self.timeout, self.attempt(host, mode, handshake.clone()));
            let error = match attempt.await {
                Ok(Ok(opened)) => return Ok(opened),
                Ok(Err(error)) => error,
                Err(_) => unreachable("it did not answer in time"),
            };
            let may_differ =
                handshake.has_begun() || (mode == SslMode::Disable && error.kind == ErrorKind::Refused);
            failures.push(error);
            if !may_differ {
                break;
            }
        }
        Err(together(failures))
    }

    async fn attempt(&self, host: &Host, mode: SslMode, tls: Handshake) -> Result<Opened> {
        let mut config = self.config.clone();
        // An address that is silent leaves time for the host's others.
        config.host(&host.name).port(host.port).ssl_mode(mode).connect_timeout(self.timeout / 3);
        if let Some(address) = host.address {
            config.hostaddr(address);
        }
        let (client, connection) = config.connect(tls).await.map_err(|error| explain(&error))?;
        // The client's next request reports a broken connection.
        let connection = AbortOnDropHandle::new(tokio::spawn(async move { _ = connection.await }));
        Ok(Opened { client, connection, shown: format!("postgres://{host}") })
    }
}
