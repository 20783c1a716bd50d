//! Where a listing stands.
//!
//! It holds no scope, so not even a forged one can leave the scope of the request that brings it. Its digest is
//! there to turn a mix-up into an error.

use tidemark_rules::Seq;
use tidemark_schemas::codec::Cursor;

use crate::parameters::MAX_BOUND_BYTES;
use crate::{Failure, Object, Result, Scope};

fn listing(scope: &Scope, filters: &Object) -> u64 {
    let values: Vec<_> = scope.values().iter().map(|(column, value)| value.to_text(column.kind())).collect();
    let filters: std::collections::BTreeMap<_, _> = filters.iter().collect();
    let schema = scope.stream().schema();
    let identity = serde_json::json!([schema.stream, schema.generation, values, filters]);
    xxhash_rust::xxh3::xxh3_64(identity.to_string().as_bytes())
}

pub fn encode(scope: &Scope, filters: &Object, at: Option<Seq>, after: &[u8]) -> String {
    Cursor { listing: listing(scope, filters), at, after: after.to_vec() }.to_text()
}

pub fn decode(text: &str, scope: &Scope, filters: &Object) -> Result<Cursor> {
    let damaged = || Failure::invalid("the cursor is damaged", "pass it on as the last page gave it");
    let cursor = Cursor::from_text(text).ok_or_else(damaged)?;
    if cursor.listing != listing(scope, filters) {
        return Err(Failure::invalid(
            "the cursor belongs to another scope, other filters or another table",
            "repeat the first page's scope and filters, or start again without a cursor",
        ));
    }
    let key = &cursor.after[..];
    let is_key = key.len() <= MAX_BOUND_BYTES && scope.stream().table.layout().read_key(key) == Ok(key);
    if is_key { Ok(cursor) } else { Err(damaged()) }
}
