//! What a caller of search sends.

use tidemark_rules::query::direction;
use tidemark_schemas::codec::Cursor;
use tidemark_text::snippet::{MAX_CHARACTERS, Snippet};
use tidemark_text::substrings::{self, terms};
use tidemark_text::{Analyzer, Query, Stored};

use crate::Target;
use crate::columns::{choose, seeds};

pub const CURSOR: Target = Target {
    name: "cursor",
    seeds: || {
        let key = |stream: &crate::columns::Stream| stream.layout.read_key(&stream.row()).unwrap().to_vec();
        seeds(|stream| {
            Cursor { listing: 1, at: Some(9), after: key(stream), value: Some("7".to_owned()) }
                .to_text()
                .into_bytes()
        })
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
        substrings::matches(&terms, query).snippet(query).inspect(|snippet| check_snippet(snippet, query));
        let is_kept = |word: &str| terms.iter().any(|term| term.contains(word));
        assert!(
            query.split(|c: char| c == '"' || c.is_whitespace()).all(|word| word.is_empty() || is_kept(word))
        );
        Some(())
    },
};

fn check_snippet(Snippet { text, start, matches, .. }: &Snippet, whole: &str) {
    let length = text.chars().count();
    assert!(length <= MAX_CHARACTERS && whole.chars().skip(*start).take(length).eq(text.chars()));
    assert!(matches.iter().all(|span| span.start < span.end && span.end <= length), "{matches:?}");
    assert!(!matches.is_empty() && matches.is_sorted_by(|one, next| one.end < next.start), "{matches:?}");
}

/// The first byte chooses the language and `any`. A query, then a bar, then a text to find it in.
pub const WORDS: Target = Target {
    name: "words",
    seeds: || {
        let seed = "Café \"next wee*\" -draft e-mail 東京塔 John’s|cafés, next week's e-mail 在東京塔 ﬁ\u{301} हिन्दी";
        (0..100).step_by(7).map(|choice| [&[choice], seed.as_bytes()].concat()).collect()
    },
    decode: |input| {
        let (choice, input) = input.split_first()?;
        let (typed, text) = str::from_utf8(input).ok()?.split_once('|')?;
        let analyzer = Analyzer::languages().nth(usize::from(choice / 2)).and_then(Analyzer::of_language);
        let (query, mut stored) =
            (Query::parse(analyzer.unwrap_or_default(), typed, choice % 2 == 1), Stored::default());
        for stem in query.wanted.iter().chain(&query.excluded).flat_map(|term| term.stems()) {
            // ClickHouse's `hasToken` refuses any other.
            assert!(
                !stem.is_empty() && stem.bytes().all(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii()),
                "{stem:?}"
            );
        }
        analyzer.unwrap_or_default().store(text, &mut stored);
        let forms = if analyzer.is_some() { &stored.forms } else { &stored.stems };
        let is_found = query.wanted.iter().any(|term| {
            stored.stems.contains(&term.in_stems())
                || term.in_forms().is_some_and(|start| forms.contains(&start))
        });
        let snippet = query.matches(text).snippet(text).inspect(|snippet| check_snippet(snippet, text));
        assert_eq!(snippet.is_some(), is_found, "a row is highlighted exactly if ClickHouse would find it");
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
