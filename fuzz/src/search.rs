//! What a caller of search sends.

use tidemark_rules::query::{direction, terms};
use tidemark_schemas::codec::Cursor;

use crate::Target;
use crate::columns::{choose, seeds};

pub const CURSOR: Target = Target {
    name: "cursor",
    seeds: || {
        let key = |stream: &crate::columns::Stream| stream.layout.read_key(&stream.row()).unwrap().to_vec();
        seeds(|stream| Cursor { listing: 1, at: Some(9), after: key(stream) }.to_text().into_bytes())
    },
    decode: |input| {
        let (stream, text) = choose(input)?;
        let cursor = Cursor::from_text(str::from_utf8(text).ok()?)?;
        assert_eq!(Cursor::from_text(&cursor.to_text()).as_ref(), Some(&cursor));
        let key = stream.layout.read_key(&cursor.after).ok()?;
        assert_eq!(stream.layout.split_key(key), Ok(vec![key]));
        Some(())
    },
};

pub const TERMS: Target = Target {
    name: "terms",
    seeds: || vec![" red \"green \n apple\" red 東京\u{3000}塔 5\"".into()],
    decode: |input| {
        let query = str::from_utf8(input).ok()?;
        let terms = terms(query);
        for term in &terms {
            assert!(term.split(' ').all(|word| !word.is_empty() && query.contains(word)), "{term:?}");
        }
        let is_kept = |word: &str| terms.iter().any(|term| term.contains(word));
        assert!(
            query.split(|c: char| c == '"' || c.is_whitespace()).all(|word| word.is_empty() || is_kept(word))
        );
        Some(())
    },
};

/// A request's vector. Its numbers also stand for the values of scopes and filters.
pub const VECTOR: Target = Target {
    name: "vector",
    seeds: || seeds(|_| b"[1, -0.25, 3e38, 1e-45]".to_vec()),
    decode: |input| {
        let (stream, json) = choose(input)?;
        let kind = stream.schema().key[0].kind();
        for given in serde_json::from_slice::<Vec<serde_json::Value>>(json).ok()? {
            if let Some(value) = tidemark_schemas::value::value_of(&given, kind) {
                let stored = stream.layout.key_to_text(&value.to_row_binary(kind));
                assert_eq!(stored, Ok(vec![value.to_text(kind)]), "binding a value does not change it");
            }
        }
        let unit = direction(&serde_json::from_slice::<Vec<f32>>(json).ok()?).ok()?;
        let length: f64 = unit.iter().map(|number| f64::from(*number).powi(2)).sum();
        assert!((length - 1.0).abs() < 1e-4, "{unit:?}");
        Some(())
    },
};
