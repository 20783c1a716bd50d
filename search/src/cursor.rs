//! Where a listing stands.
//!
//! It holds no scope, so not even a forged one can leave the scope of the request that brings it. Its digest is
//! there to turn a mix-up into an error.

use serde_json::json;
use tidemark_schemas::codec::Cursor;

use crate::parameters::MAX_BOUND_BYTES;
use crate::{Failure, NewestFirst, Request, Result, Scope};

/// For [`Cursor::listing`].
pub fn listing(scope: &Scope, request: &Request) -> u64 {
    let values: Vec<_> = scope.values().iter().map(|(column, value)| value.to_text(column.kind())).collect();
    let (schema, mut filters) = (scope.stream().schema(), json!(request.filters));
    filters.sort_all_objects();
    let mut identity = vec![json!(schema.stream), json!(schema.generation), json!(values), filters];
    identity.extend(
        request.newest_first.iter().filter(|it| **it != NewestFirst::Changed(false)).map(|it| json!(it)),
    );
    xxhash_rust::xxh3::xxh3_64(json!(identity).to_string().as_bytes())
}

pub fn damaged() -> Failure {
    Failure::invalid("the cursor is damaged", "pass it on as the last page gave it")
}

pub fn decode(text: &str, scope: &Scope, request: &Request) -> Result<Cursor> {
    let cursor = Cursor::from_text(text).ok_or_else(damaged)?;
    if cursor.listing != listing(scope, request) {
        return Err(Failure::invalid(
            "the cursor belongs to another scope, other filters, another order or another table",
            "repeat the first page's scope, filters and order, or start again without a cursor",
        ));
    }
    let key = &cursor.after[..];
    let is_key = key.len() <= MAX_BOUND_BYTES && scope.stream().table.layout().read_key(key) == Ok(key);
    if is_key { Ok(cursor) } else { Err(damaged()) }
}
