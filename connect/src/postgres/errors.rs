//! What PostgreSQL's answer to a request means, and the way on.

use std::time::Duration;

use tokio_postgres::error::SqlState;

use crate::error::{with_sources, without_values};
use crate::{Error, ErrorKind, Result, Server};

/// How long the server may stay silent. It is above `statement_timeout`, so that the server gives up first.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);

/// `shown` is the server, as messages name it.
pub(super) async fn answer<T>(
    shown: &str,
    request: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(answer) => answer.map_err(|error| classify(shown, &error)),
        Err(_) => Err(away(shown, "it did not answer in time")),
    }
}

fn away(shown: &str, why: &str) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("PostgreSQL at {shown}: {why}"),
        "check that it is running and reachable",
    )
    .at(Server::Postgres)
}

/// Leaves out the server's DETAIL, which can quote a whole row.
fn classify(shown: &str, error: &tokio_postgres::Error) -> Error {
    let Some(error) = error.as_db_error() else { return away(shown, &with_sources(error)) };
    let (kind, mend) = match (error.code(), &error.code().code()[..2]) {
        (&SqlState::LOCK_NOT_AVAILABLE, _) | (_, "40") => {
            (ErrorKind::Busy, "it is tried again once the lock is free")
        }
        (&SqlState::READ_ONLY_SQL_TRANSACTION, _) => {
            (ErrorKind::Refused, "point TIDEMARK_POSTGRES_URL at the primary")
        }
        (&SqlState::INSUFFICIENT_PRIVILEGE, _) if error.message().contains("row-level security") => (
            ErrorKind::Refused,
            "hidden rows would look deleted, so connect as the table's owner without FORCE ROW LEVEL SECURITY, or as a role with BYPASSRLS",
        ),
        (&SqlState::INSUFFICIENT_PRIVILEGE, _) => (
            ErrorKind::Refused,
            "grant that to the role (docs/security.md lists each stage's rights), or have a DBA run what `tidemark init --print` shows",
        ),
        (_, "08" | "25" | "53" | "57" | "58") => return away(shown, error.message()),
        (_, "22" | "P0") => (ErrorKind::BadData, "correct the value"),
        _ => (ErrorKind::Refused, "`tidemark check` tests what the pipeline needs"),
    };
    let cause = format!("PostgreSQL: {}", without_values(error.message(), kind));
    let (code, column) = (Some(error.code().code().into()), error.column().map(Into::into));
    Error { code, column, ..Error::new(kind, cause, mend).at(Server::Postgres) }
}
