//! Where PostgreSQL is, and how to open a connection to it.

use std::time::Duration;

use secrecy::ExposeSecret;
use tokio_postgres::config::Host;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, NoTls};
use tokio_util::task::AbortOnDropHandle;

use crate::config::Environment;
use crate::error::with_sources;
use crate::{Error, ErrorKind, Result};

const VARIABLE: &str = "TIDEMARK_POSTGRES_URL";
const EXAMPLE: &str = "postgres://user@host:5432/database";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct PostgresEndpoint {
    config: tokio_postgres::Config,
}

impl PostgresEndpoint {
    pub fn from_environment() -> Result<Self> {
        let text = Environment.required(VARIABLE, EXAMPLE)?;
        let invalid = || {
            let mend =
                format!("write it like {EXAMPLE}, and percent-encode any reserved character in a password");
            Error::refused(format!("{VARIABLE} is not a PostgreSQL URL"), mend)
        };
        let mut config: tokio_postgres::Config =
            text.expose_secret().trim().parse().map_err(|_| invalid())?;
        // With an unescaped `@` in the password, the rest of it would be shown as the host.
        let spilt = |host: &Host| matches!(host, Host::Tcp(name) if name.contains('@'));
        if config.get_hosts().is_empty() || config.get_hosts().iter().any(spilt) {
            return Err(invalid());
        }
        if let Some(password) = Environment.optional("TIDEMARK_POSTGRES_PASSWORD")? {
            config.password(password.expose_secret());
        }
        if config.get_application_name().is_none() {
            config.application_name("tidemark");
        }
        config.keepalives_idle(Duration::from_secs(30));
        Ok(Self { config })
    }

    /// The scheme, host and port, which is all that logs may show.
    pub fn shown(&self) -> String {
        let port = self.config.get_ports().first().unwrap_or(&5432);
        match self.config.get_hosts().first() {
            Some(Host::Tcp(host)) => format!("postgres://{host}:{port}"),
            _ => format!("postgres://(socket):{port}"),
        }
    }

    /// Dropping the handle closes the socket at once, even in the middle of a large result.
    pub(super) async fn open(&self) -> Result<(Client, AbortOnDropHandle<()>)> {
        let failure = |kind, why: String, mend: &str| {
            Error::new(kind, format!("cannot connect to PostgreSQL at {}: {why}", self.shown()), mend)
        };
        let unreachable = format!("check that it is running, and the host and port in {VARIABLE}");
        let (client, connection) = match tokio::time::timeout(CONNECT_TIMEOUT, self.config.connect(NoTls))
            .await
        {
            Ok(Ok(opened)) => opened,
            Err(_) => {
                return Err(failure(
                    ErrorKind::Unavailable,
                    "it did not answer in time".to_owned(),
                    &unreachable,
                ));
            }
            Ok(Err(error)) => {
                let why = error
                    .as_db_error()
                    .map_or_else(|| with_sources(&error), |error| error.message().to_owned());
                return Err(match error.code() {
                    Some(&SqlState::INVALID_CATALOG_NAME) => {
                        failure(ErrorKind::Refused, why, &format!("check the database name in {VARIABLE}"))
                    }
                    code if code.is_some_and(|code| code.code().starts_with("28"))
                        || why.contains("password") =>
                    {
                        failure(
                            ErrorKind::Refused,
                            why,
                            &format!(
                                "check the user and password in {VARIABLE} or TIDEMARK_POSTGRES_PASSWORD, and pg_hba.conf"
                            ),
                        )
                    }
                    _ => failure(ErrorKind::Unavailable, why, &unreachable),
                });
            }
        };
        // The client's next request reports a broken connection.
        Ok((client, AbortOnDropHandle::new(tokio::spawn(async move { _ = connection.await }))))
    }
}
