//! A text query: words, and phrases in double quotes. Every other character is only text.

use crate::{Code, Failure, Result};

const MAX_BYTES: usize = 4096;
const MAX_TERMS: usize = 32;

/// A phrase has single spaces between its words. A quote that has no partner is text.
pub fn parse(query: &str) -> Result<Vec<String>> {
    let too_large =
        |what: String| Failure::new(Code::TooLarge, format!("`text` has more than {what}"), "shorten it");
    if query.len() > MAX_BYTES {
        return Err(too_large(format!("{MAX_BYTES} bytes")));
    }
    let (mut terms, mut rest) = (Vec::<String>::new(), query.trim_start());
    while !rest.is_empty() {
        let phrase = rest.strip_prefix('"').and_then(|opened| opened.split_once('"'));
        let (term, after) = phrase.or_else(|| rest.split_once(char::is_whitespace)).unwrap_or((rest, ""));
        let term = term.split_whitespace().collect::<Vec<_>>().join(" ");
        if !term.is_empty() && !terms.contains(&term) {
            terms.push(term);
        }
        rest = after.trim_start();
    }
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
