//! Where PostgreSQL is: what the environment says, in libpq's terms.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use secrecy::ExposeSecret;
use tokio_postgres::config::TargetSessionAttrs;

use super::conninfo::{self, Parameters};
use super::encryption::Encryption;
use crate::config::{Environment, TlsSources};
use crate::{Error, Result};

pub(super) const PREFIX: &str = "TIDEMARK_POSTGRES";
pub(super) const VARIABLE: &str = "TIDEMARK_POSTGRES_URL";
const EXAMPLE: &str = "postgres://user@host:5432/database";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// libpq's parameters that `tokio-postgres` reads by itself.
const PASSED_ON: [&str; 11] = [
    "user",
    "password",
    "dbname",
    "options",
    "application_name",
    "channel_binding",
    "sslnegotiation",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "tcp_user_timeout",
];
/// Ignoring one of these could leave a connection weaker than was asked for.
const UNSUPPORTED: [&str; 15] = [
    "gssdelegation",
    "gssencmode",
    "gsslib",
    "krbsrvname",
    "passfile",
    "replication",
    "require_auth",
    "requirepeer",
    "requiressl",
    "service",
    "ssl_max_protocol_version",
    "sslcertmode",
    "sslcompression",
    "sslcrl",
    "sslcrldir",
];
/// Values of those that ask for what is done anyway.
const HARMLESS: [(&str, &str); 4] =
    [("gssencmode", "disable"), ("gssencmode", "prefer"), ("sslcertmode", "allow"), ("sslcompression", "0")];

/// `target_session_attrs`. Its other values ask for a standby, which is of no use here.
const WANTED: [(&str, TargetSessionAttrs); 3] = [
    ("any", TargetSessionAttrs::Any),
    ("primary", TargetSessionAttrs::ReadWrite),
    ("read-write", TargetSessionAttrs::ReadWrite),
];

#[derive(Clone, Debug)]
pub(super) struct Host {
    /// A name, an address, or the folder of a Unix socket.
    pub name: String,
    /// `hostaddr`, which saves the look-up.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub fn is_socket(&self) -> bool {
        self.name.starts_with('/') && self.address.is_none()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { port, .. } if self.is_socket() => write!(f, "(socket):{port}"),
            Self { name, port, .. } if name.contains(':') => write!(f, "[{name}]:{port}"),
            Self { name, port, .. } => write!(f, "{name}:{port}"),
        }
    }
}

#[derive(Clone)]
pub struct PostgresEndpoint {
    /// All but the host and the `sslmode`, which change from one attempt to the next.
    pub(super) config: tokio_postgres::Config,
    pub(super) hosts: Vec<Host>,
    pub(super) encryption: Encryption,
    pub(super) shuffles: bool,
    /// For each attempt.
    pub(super) timeout: Duration,
}

fn invalid(why: &str) -> Error {
    let mend = format!("write it like {EXAMPLE}, and percent-encode any reserved character in a password");
    Error::refused(format!("{VARIABLE} is not a PostgreSQL URL: {why}"), mend)
}

fn bad_value(parameter: &str, mend: impl Into<String>) -> Error {
    Error::refused(format!("`{parameter}` in {VARIABLE} has a value that cannot be used"), mend)
}

/// The parameters that have yet to be read.
pub(super) struct Settings(Parameters);

impl Settings {
    pub fn take(&mut self, parameter: &str) -> Option<String> {
        self.0.remove(parameter)
    }

    pub fn take_if(&mut self, parameter: &str, value: &str) -> bool {
        self.0.get(parameter).is_some_and(|given| given == value) && self.take(parameter).is_some()
    }

    pub fn choice<T: Copy>(&mut self, parameter: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(given) = self.take(parameter) else { return Ok(None) };
        let chosen = choices.iter().find(|(name, _)| *name == given).map(|(_, choice)| Some(*choice));
        let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
        chosen.ok_or_else(|| bad_value(parameter, format!("choose one of {}", names.join(", "))))
    }

    fn number(&mut self, parameter: &str) -> Result<Option<u32>> {
        let parsed = self.take(parameter).map(|text| text.parse()).transpose();
        parsed.map_err(|_| bad_value(parameter, "give a whole number"))
    }

    fn hosts(&mut self) -> Result<Vec<Host>> {
        let [names, addresses, ports] = ["host", "hostaddr", "port"].map(|parameter| {
            self.take(parameter).map_or(Vec::new(), |list| list.split(',').map(str::to_owned).collect())
        });
        let count = names.len().max(addresses.len()).max(1);
        if ![names.len(), addresses.len()].iter().all(|length| [0, count].contains(length))
            || ![0, 1, count].contains(&ports.len())
        {
            return Err(invalid("its hosts, addresses and ports differ in number"));
        }
        let item = |list: &[String], place: usize| list.get(place).filter(|item| !item.is_empty()).cloned();
        let host = |place| {
            let address = item(&addresses, place);
            let port = item(&ports, if ports.len() == 1 { 0 } else { place });
            Ok(Host {
                name: item(&names, place).or(address.clone()).ok_or_else(|| invalid("it has no host"))?,
                address: (address.map(|address| address.parse()).transpose())
                    .map_err(|_| bad_value("hostaddr", "give an IP address"))?,
                port: port
                    .map_or(Ok(5432), |port| port.parse())
                    .map_err(|_| invalid("a port is not a number"))?,
            })
        };
        (0..count).map(host).collect()
    }

    fn driver_config(&mut self) -> Result<tokio_postgres::Config> {
        let name = self.take("fallback_application_name").unwrap_or_else(|| "tidemark".to_owned());
        self.0.entry("application_name".to_owned()).or_insert(name);
        let (mut text, mut config) = ("keepalives_idle=30".to_owned(), tokio_postgres::Config::new());
        for parameter in PASSED_ON {
            let Some(value) = self.take(parameter) else { continue };
            text += &format!(" {parameter}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"));
            config = text.parse().map_err(|_| bad_value(parameter, "see libpq's documentation"))?;
        }
        if let Some(count) = self.number("keepalives_count")?.filter(|count| *count > 0) {
            config.keepalives_retries(count);
        }
        Ok(config)
    }

    /// A name that libpq does not know is not quoted: it may be the tail of a password.
    fn refuse_the_rest(mut self) -> Result<()> {
        // Text is always read as UTF-8, and is never shown to whoever chose this.
        self.take("client_encoding");
        self.0.retain(|name, value| !HARMLESS.contains(&(name, value)));
        let what = match self.0.keys().next() {
            None => return Ok(()),
            Some(name) if UNSUPPORTED.contains(&name.as_str()) => format!("`{name}`, which is not supported"),
            Some(_) => "a parameter that is not known".to_owned(),
        };
        Err(Error::refused(format!("{VARIABLE} has {what}"), "docs/security.md lists those that it may have"))
    }
}

impl PostgresEndpoint {
    pub fn from_environment() -> Result<Self> {
        let text = Environment.required(VARIABLE, EXAMPLE)?;
        let mut parameters = conninfo::parse(text.expose_secret()).map_err(invalid)?;
        for (parameter, suffix) in [("user", "USER"), ("password", "PASSWORD")] {
            let value = Environment.optional(&format!("{PREFIX}_{suffix}"))?;
            parameters.extend(value.map(|value| (parameter.to_owned(), value.expose_secret().to_owned())));
        }
        let mut settings = Settings(parameters);
        let hosts = settings.hosts()?;
        let default = if hosts.len() > 1 { TargetSessionAttrs::ReadWrite } else { TargetSessionAttrs::Any };
        let mut config = settings.driver_config()?;
        config.target_session_attrs(settings.choice("target_session_attrs", &WANTED)?.unwrap_or(default));
        let seconds = settings.number("connect_timeout")?.filter(|seconds| *seconds > 0);
        let endpoint = Self {
            hosts,
            config,
            encryption: Encryption::new(&mut settings, TlsSources::from_environment(PREFIX)?)?,
            shuffles: settings.choice("load_balance_hosts", &[("disable", false), ("random", true)])?
                == Some(true),
            timeout: seconds.map_or(CONNECT_TIMEOUT, |seconds| Duration::from_secs(seconds.into())),
        };
        settings.refuse_the_rest().map(|()| endpoint)
    }

    /// The scheme, hosts and ports, which is all that logs may show.
    pub fn shown(&self) -> String {
        format!("postgres://{}", self.hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(","))
    }
}
