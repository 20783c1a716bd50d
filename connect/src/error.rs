//! The one error type. Each has a cause, a mend, and a kind that says whether trying again can help.

use std::fmt;

use tidemark_schemas::binding::Problem;
use tidemark_schemas::codec::CodecError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A server is away or overloaded. The same request may succeed later.
    Unavailable,
    /// A lock was not free. The connection is fine.
    Busy,
    /// Something in the request's data was refused. Its neighbours may be fine.
    BadData,
    /// A result passed its limit, and fewer rows may not.
    TooLarge,
    /// Another process has taken over.
    Superseded,
    /// A table, a schema or a setting is no longer as it was read.
    Changed,
    /// A table, a column or a row of Tidemark's own is not there.
    Missing,
    NotInitialised,
    /// The pipeline's tables await a migration.
    Outdated,
    /// Nothing will change until an operator acts.
    Refused,
}

impl ErrorKind {
    /// Whether reading the state again and starting over can help.
    pub fn is_stale(self) -> bool {
        matches!(self, Self::Superseded | Self::Changed | Self::Missing)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Postgres,
    Kafka,
    ClickHouse,
    Registry,
}

impl Server {
    pub const ALL: [Self; 4] = [Self::Postgres, Self::Kafka, Self::ClickHouse, Self::Registry];

    /// As metrics and logs have it.
    pub fn label(self) -> &'static str {
        match self {
            Self::Postgres => "postgresql",
            Self::Kafka => "kafka",
            Self::ClickHouse => "clickhouse",
            Self::Registry => "registry",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub problem: Problem,
    pub server: Option<Server>,
    /// The server's own: a SQLSTATE, or a ClickHouse error's number.
    pub code: Option<Box<str>>,
    pub named: Box<Named>,
    /// What also went wrong while cleaning up after this.
    pub cleanup: Option<Box<Error>>,
}

/// What an error is about, as far as that is known.
#[derive(Clone, Debug, Default)]
pub struct Named {
    pub stream: Option<String>,
    pub column: Option<String>,
    /// A user's constraint or view that has refused a row.
    pub blocker: Option<String>,
}

const START_OVER: &str = "a running stage starts over by itself, and a command can be repeated";

impl Error {
    pub fn new(kind: ErrorKind, cause: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { kind, ..Problem::new(cause, mend).into() }
    }

    pub fn refused(cause: impl Into<String>, mend: impl Into<String>) -> Self {
        Self::new(ErrorKind::Refused, cause, mend)
    }

    pub fn superseded(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Superseded, cause, START_OVER)
    }

    pub fn changed(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Changed, cause, START_OVER)
    }

    pub fn missing(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Missing, cause, START_OVER)
    }

    /// Says which server it came from, unless that is known already.
    pub fn at(mut self, server: Server) -> Self {
        self.server.get_or_insert(server);
        self
    }

    /// Says what was being done.
    pub fn during(mut self, what: impl fmt::Display) -> Self {
        self.problem.cause = format!("{what}: {}", self.problem.cause);
        self
    }

    pub fn of_stream(mut self, stream: &str) -> Self {
        self.named.stream = Some(stream.to_owned());
        self.during(format_args!("stream {stream}"))
    }

    /// PostgreSQL has ended the statement, at its timeout or on request. The connection is fine.
    pub fn is_cancelled(&self) -> bool {
        self.server == Some(Server::Postgres) && self.code.as_deref() == Some("57014")
    }

    /// Whether a request about one table failed over something that the other tables share.
    pub fn is_servers(&self) -> bool {
        // Time or memory ran out, the table is read-only, or it has too many parts or mutations.
        let may_be_tables = self.server == Some(Server::ClickHouse)
            && matches!(self.code.as_deref(), Some("159" | "241" | "242" | "252" | "692"));
        self.kind == ErrorKind::Unavailable && !may_be_tables && !self.is_cancelled()
    }

    /// Keeps this as the error, whatever became of the clean-up.
    pub fn after_cleanup<T>(mut self, cleanup: Result<T>) -> Self {
        if let Err(second) = cleanup {
            self.cleanup = Some(Box::new(match self.cleanup.take() {
                Some(first) => first.after_cleanup::<()>(Err(second)),
                None => second,
            }));
        }
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.problem.fmt(f)?;
        match &self.cleanup {
            Some(cleanup) => write!(f, " (cleaning up also failed: {cleanup})"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self {
            kind: ErrorKind::Refused,
            problem,
            server: None,
            code: None,
            named: Box::default(),
            cleanup: None,
        }
    }
}

impl From<CodecError> for Error {
    fn from(error: CodecError) -> Self {
        Self::refused(
            format!("a row could not be read: {error}"),
            "if the ClickHouse table was altered by hand, run `tidemark init --rebuild STREAM`",
        )
    }
}

/// An error's message with those of its sources, which is where libraries keep the real cause.
pub fn with_sources(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut source = error.source();
    while let Some(cause) = source {
        let message = cause.to_string();
        if !text.contains(&message) {
            text = format!("{text}: {message}");
        }
        source = cause.source();
    }
    text
}
