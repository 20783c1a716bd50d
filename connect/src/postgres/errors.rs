//! What PostgreSQL's answer to a request means, and the way on.

use std::time::Duration;

use tokio_postgres::error::{DbError, ErrorPosition, SqlState};

use crate::error::with_sources;
use crate::{Error, ErrorKind, Named, Result, Server};

/// How long the server may stay silent. It is above `statement_timeout`, so that the server gives up first.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reads {
    OwnTables,
    /// Any message that comes of evaluating one may quote a value, also of a column that is not copied.
    UsersRows,
}

/// `shown` is the server, as messages name it.
pub(super) async fn answer<T>(
    shown: &str,
    reads: Reads,
    request: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(answer) => answer.map_err(|error| classify(shown, reads, &error)),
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

/// Whether it is about the statement, a right, a lock or the server, and so not about a row.
fn is_of_statement(error: &DbError) -> bool {
    let is_raised = matches!(error.routine(), Some("exec_stmt_raise" | "PLy_output" | "PLy_elog_impl"));
    let is_of_server = matches!(&error.code().code()[..2], "08" | "25" | "40" | "53" | "55" | "57" | "58");
    matches!(error.position(), Some(ErrorPosition::Original(_)))
        || (!is_raised && (is_of_server || *error.code() == SqlState::INSUFFICIENT_PRIVILEGE))
}

/// What stands in for a message that may quote a value.
fn condition(code: &str) -> &'static str {
    match code {
        "22001" => "a value is too long for its type",
        "22003" | "22008" | "22015" => "a value is out of range",
        "22007" | "22P02" => "a value has invalid syntax for its type",
        "22012" => "division by zero",
        "22021" | "22P05" => "a value has a byte or a character that its encoding does not allow",
        "42883" => "a function or an operator does not exist",
        "42P01" => "a relation does not exist",
        "42703" => "a column does not exist",
        _ => match &code[..2] {
            "21" => "a subquery gave more than one row",
            "22" => "a value is invalid",
            "23" => "a value violates a constraint",
            "54" => "a value is above one of the server's limits",
            "P0" | "2F" | "38" | "39" => "a function raised an exception",
            _ => "a row could not be evaluated",
        },
    }
}

/// Leaves out the server's DETAIL, which can quote a whole row.
fn classify(shown: &str, reads: Reads, error: &tokio_postgres::Error) -> Error {
    let Some(error) = error.as_db_error() else { return away(shown, &with_sources(error)) };
    let (code, is_of_row) = (error.code().code(), reads == Reads::UsersRows && !is_of_statement(error));
    let see_row = "to see the server's message, select the stream's rows yourself";
    let (kind, mend) = match (error.code(), &code[..2]) {
        // These are as likely to be every row's: a function that is gone, or a damaged file.
        (_, "42" | "0A" | "3F" | "XX") if is_of_row => (ErrorKind::Refused, see_row),
        _ if is_of_row => (ErrorKind::BadData, see_row),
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
        (&SqlState::QUERY_CANCELED, _) => (
            ErrorKind::Unavailable,
            "see to it that the statement takes less than a minute, as with an index",
        ),
        (_, "08" | "25" | "53" | "57" | "58") => return away(shown, error.message()),
        (_, "22" | "P0") => (ErrorKind::BadData, "correct the value"),
        _ => (ErrorKind::Refused, "`tidemark check` tests what the pipeline needs"),
    };
    let cause = match is_of_row {
        true => format!("PostgreSQL: {} (SQLSTATE {code})", condition(code)),
        false => format!("PostgreSQL: {}", error.message()),
    };
    let named = Named { column: error.column().filter(|_| !is_of_row).map(Into::into), ..Named::default() };
    Error {
        code: Some(code.into()),
        named: named.into(),
        ..Error::new(kind, cause, mend).at(Server::Postgres)
    }
}
