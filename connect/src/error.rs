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
    /// Another process has taken over, or the state that this one relied on has changed.
    Superseded,
    NotInitialised,
    /// Nothing will change until an operator acts.
    Refused,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub problem: Problem,
    /// What also went wrong while cleaning up after this.
    pub cleanup: Option<Box<Error>>,
}

impl Error {
    pub fn new(kind: ErrorKind, cause: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { kind, problem: Problem::new(cause, mend), cleanup: None }
    }

    pub fn refused(cause: impl Into<String>, mend: impl Into<String>) -> Self {
        Self::new(ErrorKind::Refused, cause, mend)
    }

    pub fn superseded(cause: impl Into<String>) -> Self {
        Self::new(
            ErrorKind::Superseded,
            cause,
            "a running stage starts over by itself, and a command can be repeated",
        )
    }

    /// Says what was being done.
    pub fn during(mut self, what: impl fmt::Display) -> Self {
        self.problem.cause = format!("{what}: {}", self.problem.cause);
        self
    }

    /// The cause, for a report that is stored. A message about bad data ends by quoting that data, which is cut.
    pub fn without_values(&self) -> String {
        let cause = &self.problem.cause;
        let quoted = cause.find(": \"").filter(|_| self.kind == ErrorKind::BadData);
        cause[..quoted.unwrap_or(cause.len())].to_owned()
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
        Self { kind: ErrorKind::Refused, problem, cleanup: None }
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
