//! A text query: words, and phrases in double quotes. Every other character is only text.

use tidemark_rules::query;

use crate::{Code, Failure, Result};

const MAX_BYTES: usize = 4096;
const MAX_TERMS: usize = 32;

pub fn parse(query: &str) -> Result<Vec<String>> {
    let too_large =
        |what: String| Failure::new(Code::TooLarge, format!("`text` has more than {what}"), "shorten it");
    if query.len() > MAX_BYTES {
        return Err(too_large(format!("{MAX_BYTES} bytes")));
    }
    let terms = query::terms(query);
    match terms.len() {
        0 => Err(Failure::invalid("`text` has no word", "give one, or leave `text` out")),
        1..=MAX_TERMS => Ok(terms),
        _ => Err(too_large(format!("{MAX_TERMS} words and phrases"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pair_of_quotes_has_a_meaning() {
        assert_eq!(
            parse(" red  \"green \n apple\" red 東京\u{3000}塔").unwrap(),
            ["red", "green apple", "東京", "塔"]
        );
        assert_eq!(parse("5\" 100% \"a\\b").unwrap(), ["5\"", "100%", "\"a\\b"]);
        assert!(parse(" \"\" ").is_err());
    }
}
