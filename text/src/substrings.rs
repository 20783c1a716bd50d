//! A query for substrings: words, and phrases in double quotes. Every other character is only text.

use crate::snippet::Matches;

/// Each once. A phrase has single spaces between its words. A quote that has no partner is text.
pub fn terms(query: &str) -> Vec<String> {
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
    terms
}

/// In upper case and with single spaces, as ClickHouse compares it. Each character comes with the bytes that it stands for.
fn folded(text: &str) -> impl Iterator<Item = (char, std::ops::Range<usize>)> {
    let mut was_space = false;
    let is_kept =
        move |(_, c): &(usize, char)| !(std::mem::replace(&mut was_space, c.is_whitespace()) && was_space);
    text.char_indices().filter(is_kept).flat_map(|(place, c)| {
        let upper = if c.is_whitespace() { ' ' } else { c }.to_uppercase();
        upper.map(move |upper| (upper, place..place + c.len_utf8()))
    })
}

pub fn matches(terms: &[String], text: &str) -> Matches {
    let upper: String = folded(text).map(|(c, _)| c).collect();
    let mut matches = Matches::of(terms.len());
    for (place, term) in terms.iter().enumerate() {
        upper
            .match_indices(&term.to_uppercase())
            .for_each(|(start, found)| matches.add(place, start..start + found.len()));
    }
    let mut origins =
        folded(text).flat_map(|(c, origin)| std::iter::repeat_n(origin, c.len_utf8())).enumerate().peekable();
    matches.relocate(|byte| {
        while origins.next_if(|(place, _)| *place < byte).is_some() {}
        origins.peek().map_or(0..0, |(_, origin)| origin.clone())
    });
    matches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pair_of_quotes_has_a_meaning() {
        assert_eq!(
            terms(" red  \"green \n apple\" red 東京\u{3000}塔"),
            ["red", "green apple", "東京", "塔"]
        );
        assert_eq!(terms("5\" 100% \"a\\b"), ["5\"", "100%", "\"a\\b"]);
        assert!(terms(" \"\" ").is_empty());
    }
}
