//! A query for words: `invoice "next week" -draft pay*`. Any text is a query.

use std::collections::VecDeque;
use std::ops::Range;

use crate::analysis::{Analyzer, push_word};
use crate::snippet::Matches;

/// Phones and word processors curl them.
const QUOTES: [char; 4] = ['"', '“', '”', '„'];

/// Words that must stand next to each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Term {
    stems: Vec<String>,
    /// The words as they were typed, if the last may be only the start of one.
    prefix: Option<Vec<String>>,
}

#[derive(Clone)]
pub struct Query {
    analyzer: Analyzer,
    pub wanted: Vec<Term>,
    pub excluded: Vec<Term>,
}

struct Typed {
    form: String,
    stem: String,
    is_unspaced: bool,
}

fn stored(words: &[String]) -> String {
    let mut stored = String::new();
    words.iter().for_each(|word| push_word(&mut stored, word));
    stored
}

impl Term {
    fn new(words: &[Typed], is_prefix: bool) -> Self {
        let has_prefix = is_prefix && words.last().is_some_and(|word| !word.is_unspaced);
        Self {
            stems: words.iter().map(|word| word.stem.clone()).collect(),
            prefix: has_prefix.then(|| words.iter().map(|word| word.form.clone()).collect()),
        }
    }

    /// Never empty.
    pub fn stems(&self) -> &[String] {
        &self.stems
    }

    /// What [`crate::Stored::stems`] has wherever the term occurs.
    pub fn in_stems(&self) -> String {
        stored(&self.stems)
    }

    /// What [`crate::Stored::forms`] has wherever it occurs as a prefix.
    pub fn in_forms(&self) -> Option<String> {
        self.prefix.as_ref().map(|forms| stored(forms).trim_end().to_owned())
    }

    /// Where it begins, if it ends with the last of `recent`.
    fn start_in(&self, recent: &VecDeque<(usize, Typed)>) -> Option<usize> {
        let first = recent.len().checked_sub(self.stems.len())?;
        let words = || recent.range(first..).map(|(_, word)| word);
        let is_prefix = |forms: &Vec<String>| {
            words().zip(forms).rev().enumerate().all(|(place, (word, form))| match place {
                0 => word.form.starts_with(form),
                _ => word.form == *form,
            })
        };
        (words().map(|word| &word.stem).eq(&self.stems) || self.prefix.as_ref().is_some_and(is_prefix))
            .then(|| recent[first].0)
    }
}

/// Where any word will do, what was typed without spaces or quotes falls apart: into words, and into overlapping pairs of
/// unspaced characters.
fn apart(words: &[Typed]) -> Vec<Range<usize>> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for run in words.chunk_by(|one, next| one.is_unspaced && next.is_unspaced) {
        let width = run.len().min(2);
        parts.extend((start..=start + run.len() - width).map(|first| first..first + width));
        start += run.len();
    }
    parts
}

/// The first word or phrase, whether it is quoted, and the rest. A quote that has no partner is punctuation.
fn split(text: &str) -> (&str, bool, &str) {
    if let Some((phrase, rest)) = text.strip_prefix(QUOTES).and_then(|opened| opened.split_once(QUOTES)) {
        return (phrase, true, rest);
    }
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, false, rest)
}

impl Query {
    /// With `is_any`, a row needs only one of the wanted terms.
    pub fn parse(analyzer: Analyzer, text: &str, is_any: bool) -> Self {
        let (mut query, mut rest) =
            (Self { analyzer, wanted: Vec::new(), excluded: Vec::new() }, text.trim_start());
        while !rest.is_empty() {
            // `--force` is a word.
            let excluded = rest.strip_prefix('-').filter(|after| !after.starts_with('-'));
            let (typed, is_quoted, after) = split(excluded.unwrap_or(rest));
            let is_prefix = typed.ends_with('*') || is_quoted && after.starts_with('*');
            let mut words = Vec::new();
            analyzer.each_word(typed, |word| words.push(Typed::from(word)));
            let whole = Some(0..words.len()).filter(|all| !all.is_empty());
            let falls_apart = is_any && !is_quoted && excluded.is_none();
            let terms = if excluded.is_some() { &mut query.excluded } else { &mut query.wanted };
            for part in if falls_apart { apart(&words) } else { whole.into_iter().collect() } {
                let term = Term::new(&words[part.clone()], is_prefix && part.end == words.len());
                if !terms.contains(&term) {
                    terms.push(term);
                }
            }
            rest = after.trim_start();
        }
        query
    }

    /// Of the wanted terms.
    pub fn matches(&self, text: &str) -> Matches {
        let longest = self.wanted.iter().map(|term| term.stems.len()).max().unwrap_or(1);
        let (mut matches, mut recent) = (Matches::of(self.wanted.len()), VecDeque::new());
        self.analyzer.each_word(text, |word| {
            let span = word.span.clone();
            if recent.len() == longest {
                recent.pop_front();
            }
            recent.push_back((span.start, Typed::from(word)));
            for (place, term) in self.wanted.iter().enumerate() {
                if let Some(start) = term.start_in(&recent) {
                    matches.add(place, start..span.end);
                }
            }
        });
        matches
    }
}

impl From<crate::analysis::Word<'_>> for Typed {
    fn from(word: crate::analysis::Word<'_>) -> Self {
        Self { form: word.form.to_owned(), stem: word.stem.to_owned(), is_unspaced: word.is_unspaced }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str, is_any: bool) -> String {
        let query = Query::parse(Analyzer::of_language("english").unwrap(), text, is_any);
        let shown = |sign: &str, term: &Term| match &term.prefix {
            Some(forms) => format!("{sign}{}*", forms.join("+")),
            None => format!("{sign}{}", term.stems.join("+")),
        };
        let wanted = query.wanted.iter().map(|term| shown("", term));
        wanted.chain(query.excluded.iter().map(|term| shown("-", term))).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn quotes_a_minus_and_a_star_have_a_meaning() {
        for (text, expected) in [
            ("Invoices \"next weeks\" -drafts invoice runni*", "invoic next+week runni* -draft"),
            ("“curled quotes” -\"not this\" \"next wee\"* \"a b*\"", "curl+quot next+wee* a+b* -not+this"),
            ("e-mail - --force 5\" * \"\"", "e+mail forc 5"),
            ("東京タワー*", "東+京+タ+ワ+ー"),
            ("-only", "-onli"),
        ] {
            assert_eq!(parsed(text, false), expected);
        }
    }

    #[test]
    fn with_any_only_quotes_and_exclusions_hold_words_together() {
        assert_eq!(
            parsed("heat-tran* \"a b\" -e-mail 東京塔x猫", true),
            "heat tran* a+b 東+京 京+塔 x 猫 -e+mail"
        );
    }
}
