//! The stretch of a text that shows best why it was found.

use std::ops::Range;

/// Of a snippet.
pub const MAX_CHARACTERS: usize = 200;
/// Before its first match, unless the text ends early enough for more.
const LEAD: usize = 40;
/// For each term. Later ones are not considered.
const MAX_MATCHES: usize = 100;

/// Where in a text each term of a query occurs, in bytes.
pub struct Matches(Vec<Vec<Range<usize>>>);

/// Offsets count Unicode code points.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snippet {
    pub text: String,
    /// Where `text` starts in the whole.
    pub start: usize,
    /// In `text`, in order and apart.
    pub matches: Vec<Range<usize>>,
    /// How many of the query's terms it has.
    pub terms: usize,
}

impl Matches {
    pub(crate) fn of(terms: usize) -> Self {
        Self(vec![Vec::new(); terms])
    }

    pub(crate) fn add(&mut self, term: usize, span: Range<usize>) {
        if self.0[term].len() < MAX_MATCHES {
            self.0[term].push(span);
        }
    }

    /// Moves the spans to other units. `origin` is asked in rising order what each first and last byte stands for.
    pub(crate) fn relocate(&mut self, mut origin: impl FnMut(usize) -> Range<usize>) {
        let ends = self
            .0
            .iter_mut()
            .flatten()
            .flat_map(|span| [(span.start, false, &mut span.start), (span.end - 1, true, &mut span.end)]);
        let mut ends: Vec<_> = ends.collect();
        ends.sort_by_key(|(byte, ..)| *byte);
        for (byte, is_end, offset) in ends {
            let origin = origin(byte);
            *offset = if is_end { origin.end } else { origin.start };
        }
    }

    /// The first stretch with the most terms. `None` if there is no match.
    pub fn snippet(mut self, text: &str) -> Option<Snippet> {
        let (mut counted, mut characters) = (0, 0);
        self.relocate(|byte| {
            let start = text.floor_char_boundary(byte);
            characters += text[std::mem::replace(&mut counted, start)..start].chars().count();
            characters..characters + 1
        });
        let spans = self
            .0
            .iter()
            .enumerate()
            .flat_map(|(term, spans)| spans.iter().map(move |span| (span.clone(), term)));
        let mut spans: Vec<_> = spans.collect();
        spans.sort_by_key(|(span, _)| span.start);
        let terms_from = |first: usize| {
            let reach = spans[first].0.start + MAX_CHARACTERS - LEAD;
            let mut terms: Vec<_> = spans[first..]
                .iter()
                .take_while(|(span, _)| span.start < reach)
                .map(|(_, term)| term)
                .collect();
            terms.sort();
            terms.dedup();
            terms.len()
        };
        let (terms, first) =
            (0..spans.len()).rev().map(|first| (terms_from(first), first)).max_by_key(|(terms, _)| *terms)?;
        let (shown, text) = window(text, &spans[first].0);
        let mut matches = Vec::<Range<usize>>::new();
        for (span, _) in spans.iter().filter(|(span, _)| span.start < shown.end && span.end > shown.start) {
            let span = span.start.max(shown.start) - shown.start..span.end.min(shown.end) - shown.start;
            match matches.last_mut().filter(|last| span.start <= last.end) {
                Some(last) => last.end = last.end.max(span.end),
                None => matches.push(span),
            }
        }
        Some(Snippet { text, start: shown.start, matches, terms })
    }
}

/// The stretch around `first`, cut at spaces where there are any nearby.
fn window(text: &str, first: &Range<usize>) -> (Range<usize>, String) {
    let length = text.chars().count();
    let start = first.start.saturating_sub(LEAD).min(length.saturating_sub(MAX_CHARACTERS));
    let characters: Vec<char> = text.chars().skip(start).take(MAX_CHARACTERS).collect();
    let is_space = |place: &usize| characters[*place].is_whitespace();
    let head =
        (0..LEAD.min(first.start - start)).find(is_space).filter(|_| start > 0).map_or(0, |space| space + 1);
    let tail = ((first.end - start).max(MAX_CHARACTERS - LEAD / 2)..characters.len()).rfind(is_space);
    let tail = tail.filter(|_| start + characters.len() < length).unwrap_or(characters.len());
    (start + head..start + tail, characters[head..tail].iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Analyzer, Query, substrings};

    fn marked(matches: Matches, text: &str) -> String {
        let snippet = matches.snippet(text).unwrap();
        let mut characters: Vec<char> = snippet.text.chars().collect();
        assert!(text.chars().skip(snippet.start).take(characters.len()).eq(characters.iter().copied()));
        for span in snippet.matches.iter().rev() {
            characters.insert(span.end, ']');
            characters.insert(span.start, '[');
        }
        characters.into_iter().collect()
    }

    fn of_words(query: &str, text: &str) -> String {
        marked(Query::parse(Analyzer::of_language("english").unwrap(), query, true).matches(text), text)
    }

    #[test]
    fn offsets_count_the_characters_of_the_text_as_it_is_stored() {
        assert_eq!(
            of_words(
                "cafe \"next week\" runni* 東京塔 -b",
                "🙂 <b>CAFÉS</b> next,\n weeks; running 在東京塔"
            ),
            "🙂 <b>[CAFÉS]</b> [next,\n weeks]; [running] 在[東京塔]"
        );
        let text = "🙂 Straße,  green \n apples";
        assert_eq!(
            marked(substrings::matches(&substrings::terms("SSE \"green apple\""), text), text),
            "🙂 Stra[ße],  [green \n apple]s"
        );
    }

    #[test]
    fn a_long_text_is_cut_at_spaces_around_the_most_terms() {
        let filler = "filler ".repeat(100);
        let shown = of_words("red apple", &format!("red {filler}apple is red {filler}apple"));
        assert!(
            shown.starts_with("filler ") && shown.contains("[apple] is [red]") && shown.ends_with(" filler"),
            "{shown}"
        );
        assert!(shown.chars().count() <= MAX_CHARACTERS + 4);
        assert!(of_words("end", &format!("{filler}end")).ends_with("filler [end]"));
    }
}
