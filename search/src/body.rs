//! Reads a request's body. A gateway that has checked one `scope` must not have another served, so whatever JSON
//! readers could take differently is refused.

use std::collections::HashSet;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::error::quoted;
use crate::{Failure, Request, Result};

/// Any JSON in which no object has a key twice.
struct Unrepeated;

impl<'de> Deserialize<'de> for Unrepeated {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($visit:ident($($kind:ty)?)),+) => {
        $(fn $visit<E>(self $(, _: $kind)?) -> Result<Self, E> {
            Ok(self)
        })+
    };
}

impl<'de> Visitor<'de> for Unrepeated {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Self, A::Error> {
        while elements.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::<String>::new();
        while let Some((key, Self)) = entries.next_entry()? {
            if let Some(key) = keys.replace(key) {
                return Err(A::Error::custom(format_args!("it has the key {} twice", quoted(&key))));
            }
        }
        Ok(self)
    }
}

pub fn parse(body: &[u8]) -> Result<Request> {
    // As a map, since a struct would also be read from an array.
    let parsed = serde_json::Deserializer::from_slice(body)
        .deserialize_map(Unrepeated)
        .and_then(|_| serde_json::from_slice(body));
    parsed.map_err(|error| {
        let error: String = error.to_string().chars().take(300).collect();
        Failure::invalid(format!("the body is not a request: {error}"), "see /openapi.json")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_key_or_an_array_is_refused() {
        for body in [
            r#"{"scope": {"owner": "ann", "owner": "bob"}}"#,
            r#"{"scope": {"owner": "ann", "\u006fwner": "bob"}}"#,
            r#"{"keys": [{"id": 1, "id": 2}]}"#,
            r#"[{"owner": "ann"}]"#,
        ] {
            assert_eq!(
                parse(body.as_bytes()).err().map(|failure| failure.code),
                Some(crate::Code::InvalidRequest),
                "{body}"
            );
        }
        let alike = r#"{"scope": {"id": -1.5}, "filters": {"id": [null, true, "a"]}, "keys": [{"id": 1}, {"id": -2}]}"#;
        assert!(parse(alike.as_bytes()).is_ok());
    }
}
