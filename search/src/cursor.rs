//! Where a listing stands.
//!
//! It holds no scope, so not even a forged one can leave the scope of the request that brings it. Its digest is
//! there to turn a mix-up into an error.

use serde::{Deserialize, Serialize};
use tidemark_rules::Seq;

use crate::parameters::MAX_BOUND_BYTES;
use crate::{Failure, Object, Result, Scope};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cursor {
    listing: u64,
    pub at: Option<Seq>,
    /// The last key, in hexadecimal.
    after: String,
}

fn listing(scope: &Scope, filters: &Object) -> u64 {
    let values: Vec<_> = scope.values().iter().map(|(column, value)| value.to_text(column.kind())).collect();
    let filters: std::collections::BTreeMap<_, _> = filters.iter().collect();
    let schema = scope.stream().schema();
    let identity = serde_json::json!([schema.stream, schema.generation, values, filters]);
    xxhash_rust::xxh3::xxh3_64(identity.to_string().as_bytes())
}

impl Cursor {
    pub fn encode(scope: &Scope, filters: &Object, at: Option<Seq>, after: &[u8]) -> String {
        let cursor = Self { listing: listing(scope, filters), at, after: hex::encode(after) };
        hex::encode(serde_json::json!(cursor).to_string())
    }

    /// Returns it with its last key.
    pub fn decode(text: &str, scope: &Scope, filters: &Object) -> Result<(Self, Vec<u8>)> {
        let damaged = || Failure::invalid("the cursor is damaged", "pass it on as the last page gave it");
        let cursor: Self =
            hex::decode(text).ok().and_then(|json| serde_json::from_slice(&json).ok()).ok_or_else(damaged)?;
        if cursor.listing != listing(scope, filters) {
            return Err(Failure::invalid(
                "the cursor belongs to another scope, other filters or another table",
                "repeat the first page's scope and filters, or start again without a cursor",
            ));
        }
        let layout = scope.stream().table.layout();
        let is_key = |key: &Vec<u8>| key.len() <= MAX_BOUND_BYTES && layout.read_key(key) == Ok(key);
        let after = hex::decode(&cursor.after).ok().filter(is_key).ok_or_else(damaged)?;
        Ok((cursor, after))
    }
}
