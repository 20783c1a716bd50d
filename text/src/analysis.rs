//! Turns text into words. They are stored, so a change to what this yields needs a rebuild of the streams that have them.

use std::borrow::Cow;
use std::ops::Range;

use caseless::Caseless;
use frostem::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;
use unicode_segmentation::UnicodeSegmentation;

/// No language has a longer word, and some stemmers take more than linear time.
const MAX_STEMMED_BYTES: usize = 100;

#[derive(Clone, Copy, Default)]
pub struct Analyzer {
    stemmer: Option<Stemmer>,
}

pub(crate) struct Word<'a> {
    /// In bytes of the text.
    pub span: Range<usize>,
    /// Without case and accents. It is never empty, and its ASCII is letters and digits.
    pub form: &'a str,
    pub stem: &'a str,
    /// It is one character of a script whose words cannot be told apart without a dictionary.
    pub is_unspaced: bool,
}

/// A column's words as ClickHouse holds them. Each stands between two spaces of its own, so that a word, a phrase and a
/// prefix are each one substring.
#[derive(Debug, Default)]
pub struct Stored {
    pub stems: String,
    /// For prefixes, since the start of a word may be longer than its stem. Empty without a language.
    pub forms: String,
}

pub(crate) fn push_word(stored: &mut String, word: &str) {
    stored.extend([" ", word, " "]);
}

/// Chinese, Japanese, Thai, Lao, Khmer and Burmese, and Korean, whose words have particles attached.
fn is_unspaced(c: char) -> bool {
    matches!(c, '\u{e00}'..='\u{eff}' | '\u{1000}'..='\u{109f}' | '\u{1100}'..='\u{11ff}' | '\u{1780}'..='\u{17ff}'
        | '\u{2e80}'..='\u{9fff}' | '\u{a960}'..='\u{a97f}' | '\u{ac00}'..='\u{d7ff}' | '\u{f900}'..='\u{faff}'
        | '\u{ff66}'..='\u{ffdc}' | '\u{20000}'..='\u{3ffff}')
}

/// The marks that people leave out when they type. Those of Indic scripts and of kana make other letters.
fn is_accent(c: char) -> bool {
    matches!(c, '\u{300}'..='\u{36f}' | '\u{591}'..='\u{5c7}' | '\u{640}' | '\u{64b}'..='\u{65f}' | '\u{670}'
        | '\u{1ab0}'..='\u{1aff}' | '\u{1dc0}'..='\u{1dff}' | '\u{20d0}'..='\u{20ff}' | '\u{fe00}'..='\u{fe2f}'
        | '\u{e0100}'..='\u{e01ef}')
}

/// Such as a soft hyphen.
fn is_invisible(c: char) -> bool {
    matches!(c, '\u{ad}' | '\u{200c}'..='\u{200f}' | '\u{2060}' | '\u{feff}')
}

fn fold(text: &str, form: &mut String) {
    form.clear();
    if text.is_ascii() {
        form.push_str(text);
        return form.make_ascii_lowercase();
    }
    let mut previous = ' ';
    let is_kept = |c: &char| {
        // й and ї are letters of their own, and their languages' stemmers need them.
        !is_accent(*c)
            | matches!((std::mem::replace(&mut previous, *c), c), ('и', '\u{306}') | ('і', '\u{308}'))
    };
    for c in text.nfkd().default_case_fold().nfkd().filter(is_kept).nfc() {
        match deunicode::deunicode_char(c) {
            // Latin letters that do not decompose, such as ø, ł and æ.
            Some(plain) if c < '\u{250}' => {
                form.extend(plain.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()))
            }
            _ if c.is_alphanumeric() || is_combining_mark(c) => form.push(c),
            _ => {}
        }
    }
}

/// Cuts one of Unicode's words further: at punctuation, so that `example.com` has `example`, and around each unspaced
/// character. `each` is told whether a piece is one of those.
fn each_piece(word: &str, mut each: impl FnMut(Range<usize>, bool)) {
    if word.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return each(0..word.len(), false);
    }
    let possessed = word.strip_suffix(['s', 'S']).and_then(|rest| rest.strip_suffix(['\'', '’']));
    let (word, mut start) = (possessed.unwrap_or(word), 0);
    for (place, grapheme) in word.grapheme_indices(true) {
        let is_letter = grapheme.starts_with(|c: char| c.is_alphanumeric() || is_invisible(c));
        let is_unspaced = is_letter && grapheme.starts_with(is_unspaced);
        if !is_letter || is_unspaced {
            each(start..place, false);
            start = place + grapheme.len();
        }
        if is_unspaced {
            each(place..start, true);
        }
    }
    each(start..word.len(), false);
}

impl Analyzer {
    /// By Snowball's name for it, or its ISO 639 code.
    pub fn of_language(language: &str) -> Option<Self> {
        Some(Self { stemmer: Some(Stemmer::try_from_name(language).ok()?) })
    }

    pub fn languages() -> impl Iterator<Item = &'static str> {
        Algorithm::all().iter().map(|algorithm| algorithm.name())
    }

    pub fn language(&self) -> Option<&'static str> {
        self.stemmer.map(|stemmer| stemmer.algorithm().name())
    }

    /// Accents go before stemming, so that a word that is typed without them always has the same stem.
    pub(crate) fn each_word(&self, text: &str, mut each: impl FnMut(Word<'_>)) {
        let mut form = String::new();
        for (start, word) in text.unicode_word_indices() {
            each_piece(word, |piece, is_unspaced| {
                let span = start + piece.start..start + piece.end;
                fold(&text[span.clone()], &mut form);
                if !form.is_empty() {
                    each(Word { span, form: &form, stem: &self.stem(&form), is_unspaced });
                }
            });
        }
    }

    fn stem<'a>(&self, form: &'a str) -> Cow<'a, str> {
        let stem = self.stemmer.filter(|_| form.len() <= MAX_STEMMED_BYTES).map(|stemmer| stemmer.stem(form));
        stem.filter(|stem| !stem.is_empty()).unwrap_or(form.into())
    }

    /// Appends a text, or an element of an array. No phrase runs from one into the next.
    pub fn store(&self, text: &str, Stored { stems, forms }: &mut Stored) {
        for stored in [&mut *stems, &mut *forms].into_iter().filter(|stored| stored.ends_with(' ')) {
            stored.push('.');
        }
        self.each_word(text, |word| {
            push_word(stems, word.stem);
            if self.stemmer.is_some() {
                push_word(forms, word.form);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stems(language: &str, text: &str) -> String {
        let mut stems = Vec::new();
        Analyzer::of_language(language)
            .unwrap_or_default()
            .each_word(text, |word| stems.push(word.stem.to_owned()));
        stems.join(" ")
    }

    /// A failure here means that stored words would no longer be found.
    #[test]
    fn words_are_what_they_were_when_they_were_stored() {
        for (language, text, expected) in [
            ("english", "Running invoices, John’s CAFÉS", "run invoic john cafe"),
            (
                "",
                "Running ann@example.com snake_case v1.2 l'avion",
                "running ann example com snake case v1 2 l avion",
            ),
            (
                "",
                "Straße Łódź SØREN İstanbul ﬁn Ｗｉｄｅ co\u{ad}op e\u{301}",
                "strasse lodz soren istanbul fin wide coop e",
            ),
            ("", "ΟΔΌΣ οδός Ёлка мой", "οδοσ οδοσ елка мой"),
            ("", "東京タワーに行った ｶﾞ 서울에서 x東y", "東 京 タ ワ ー に 行 っ た ガ 서 울 에 서 x 東 y"),
            ("", "हिन्दी مُحَمَّد 🙂 — \0", "हिन्दी محمد"),
            ("de", "Häuser Hauses", "haus haus"),
            ("russian", "красный красная", "красн красн"),
            ("spanish", "canciones canción cancion", "cancion cancion cancion"),
        ] {
            assert_eq!(stems(language, text), expected);
        }
    }

    #[test]
    fn a_phrase_does_not_run_from_one_element_into_the_next() {
        let mut stored = Stored::default();
        ["Red apples", "", "ripe"]
            .iter()
            .for_each(|text| Analyzer::of_language("en").unwrap().store(text, &mut stored));
        assert_eq!((&*stored.stems, &*stored.forms), (" red  appl . ripe ", " red  apples . ripe "));
    }
}
