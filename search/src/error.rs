//! Why a request has no answer.

use serde::Serialize;
use tidemark_connect::Error;
use tidemark_schemas::codec::CodecError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidRequest,
    InvalidScope,
    Unauthorized,
    /// Row-level security would be stepped around.
    Unguarded,
    NotFound,
    TooLarge,
    /// The served watermark is below the one that was asked for.
    NotServed,
    Unpinnable,
    Unavailable,
    GuardUnavailable,
}

#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    pub code: Code,
    pub cause: String,
    pub mend: String,
    /// A table is no longer as it was listed, so listing them again may be all that it takes.
    #[serde(skip)]
    pub(crate) is_stale: bool,
}

impl Failure {
    pub(crate) fn new(code: Code, cause: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { code, cause: cause.into(), mend: mend.into(), is_stale: false }
    }

    pub(crate) fn busy() -> Self {
        Self::new(Code::Unavailable, "the server has too many requests", "try again, or run more servers")
    }

    pub(crate) fn unguarded(cause: String) -> Self {
        let mend = "name a role that its policies apply to in `search.guard_role`, with the guard on, or set \
             `search.ignore_policies = true`; then run `tidemark init`";
        Self::new(Code::Unguarded, cause, mend)
    }

    pub(crate) fn invalid(cause: impl Into<String>, mend: impl Into<String>) -> Self {
        Self::new(Code::InvalidRequest, cause, mend)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}; {}", self.cause, self.mend)
    }
}

impl std::error::Error for Failure {}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let is_stale = error.kind.is_stale();
        Self { is_stale, ..Self::new(Code::Unavailable, error.problem.cause, error.problem.mend) }
    }
}

impl From<CodecError> for Failure {
    fn from(error: CodecError) -> Self {
        Error::from(error).into()
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::refused(failure.cause, failure.mend)
    }
}

/// Something that the caller wrote, cut to a length that suits a message.
pub(crate) fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(80).collect::<String>())
}
