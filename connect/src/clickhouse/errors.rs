//! Sorts ClickHouse's errors by whether trying again can help.

use crate::config::tls_failure;
use crate::error::with_sources;
use crate::{Error, ErrorKind, Named, Server};

pub(super) const PREFIX: &str = "TIDEMARK_CLICKHOUSE";

/// `None` if the error did not come from the server itself.
pub(super) fn code(error: &clickhouse::error::Error) -> Option<u32> {
    let message = with_sources(error);
    message.split_once("Code: ")?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// `None` for a code that is not known here.
fn kind_and_mend(code: u32) -> Option<(ErrorKind, &'static str)> {
    use ErrorKind::{BadData, Missing, Refused, Unavailable};
    Some(match code {
        // A constraint, `throwIf`, or a conversion in something that the user attached to the table.
        6 | 38 | 41 | 69 | 70 | 72 | 131 | 153 | 321 | 349 | 376 | 395 | 407 | 469 => {
            (BadData, "correct the value")
        }
        // The database, table or column is not as it was.
        10 | 16 | 47 | 57 | 60 | 81 | 117 | 218 => {
            (Missing, "a running sink makes its tables again, and so does `tidemark init`")
        }
        192..=195 | 516 => {
            (Refused, "check TIDEMARK_CLICKHOUSE_USER and TIDEMARK_CLICKHOUSE_PASSWORD, or those in the URL")
        }
        164 | 497 => (Refused, "grant that to this stage's ClickHouse user, as docs/security.md lists"),
        452 => (Refused, "lift that constraint from the profile of this stage's ClickHouse user"),
        252 | 692 => (
            Unavailable,
            "it resumes when merges have caught up; if the stream's `partition_by` makes over 2,000 partitions, choose a coarser one and run `tidemark init`",
        ),
        254 | 265 | 285 | 286 | 289 | 319 | 341 | 369 | 384 | 517 | 571 => {
            (Unavailable, "it resumes when enough replicas are up and have caught up")
        }
        225 | 242 | 244 | 999 => (Unavailable, "check that the replica can reach Keeper"),
        // Time, memory, threads, disk space or a quota ran out.
        159 | 160 | 173 | 201..=203 | 241 | 243 | 439 | 473 | 745 => (
            Unavailable,
            "it resumes when the server has room; if it never does, raise the limit that is named",
        ),
        // A connection, a disk or an object store failed, or the server is starting or stopping.
        3
        | 23
        | 24
        | 32
        | 33
        | 74..=76
        | 95
        | 198
        | 209
        | 210
        | 216
        | 236
        | 279
        | 394
        | 425
        | 499
        | 500
        | 667
        | 696
        | 722
        | 735
        | 1000
        | 1001 => (Unavailable, "if it goes on, see the server's log"),
        _ => return None,
    })
}

/// The user's constraint or view that a message names.
fn blocker_in(code: u32, text: &str) -> Option<String> {
    let view = text.rsplit_once("while pushing to view ").map(|(_, rest)| ("view", rest));
    let constraint = text.split_once("DB::Exception: Constraint `").filter(|_| code == 469);
    let (kind, rest) = view.or(constraint.map(|(_, rest)| ("constraint", rest)))?;
    let name = rest.chars().filter(|c| *c != '`' || kind != "view");
    let name: String =
        name.take_while(|c| c.is_ascii_alphanumeric() || "_.-".contains(*c)).take(100).collect();
    Some(format!("{kind} {}", name.trim_end_matches('.')))
}

/// The code of a message that may quote a value, with the error's own name.
fn code_in_words(code: u32, text: &str) -> String {
    let is_own = |name: &&str| {
        name.len() > 2
            && name.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
    };
    let own = text.rsplit(". (").next().and_then(|tail| tail.split(')').next()).filter(is_own);
    format!("Code: {code}{}", own.map(|name| format!(" ({name})")).unwrap_or_default())
}

/// `server` is its address, as logs may show it. With `has_rows`, the request carried or evaluated users' values.
pub(super) fn classify(error: &clickhouse::error::Error, server: &str, has_rows: bool) -> Error {
    let text = with_sources(error);
    let (kind, mend) = match (code(error), tls_failure(&text, PREFIX)) {
        // Its code is that of a column that is missing.
        (Some(_), _) if text.contains("Cannot apply ALTER because it breaks") => {
            (ErrorKind::Refused, "drop the index or the projection that the server names")
        }
        (Some(code), _) => kind_and_mend(code).unwrap_or((
            ErrorKind::Refused,
            "trying again will not help; correct what the server names, and run `tidemark check`",
        )),
        (None, Some(failure)) => {
            return failure.during(format!("ClickHouse at {server}")).at(Server::ClickHouse);
        }
        (None, None) => (
            ErrorKind::Unavailable,
            "check that it is running, and that TIDEMARK_CLICKHOUSE_URL has its host and its HTTP port, with https:// if that port has TLS",
        ),
    };
    // The server goes on to quote the row or the query, either of which can hold a user's data.
    let marks = ["\n", " Column values", " In scope", " in scope", ": while executing"];
    let cut = marks.iter().filter_map(|mark| text.find(mark)).min().unwrap_or(text.len());
    let may_quote =
        |code: &u32| kind_and_mend(*code).map_or(has_rows, |(kind, _)| kind == ErrorKind::BadData);
    let blocker = code(error).and_then(|code| blocker_in(code, &text));
    let place = blocker.as_ref().map(|blocker| format!(", in {blocker}")).unwrap_or_default();
    let said = match code(error).filter(may_quote) {
        Some(code) => format!(
            "{}{place}; the server's log has the rest, which may quote a value",
            code_in_words(code, &text)
        ),
        None => {
            text[..cut].trim_start_matches("bad response: ").chars().take(400).collect::<String>() + &place
        }
    };
    let cause = format!("ClickHouse at {server}: {said}");
    Error {
        code: code(error).map(|code| code.to_string().into()),
        named: Named { blocker, ..Named::default() }.into(),
        ..Error::new(kind, cause, mend).at(Server::ClickHouse)
    }
}
