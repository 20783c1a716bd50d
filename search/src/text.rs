//! The text arm: a request's text, and how substrings are matched. [`crate::words`] matches words.

use tidemark_schemas::clickhouse::ident;
use tidemark_schemas::stream::Column;
use tidemark_text::snippet::Matches;
use tidemark_text::{Query, substrings};

use crate::query::{Candidate, Rows, Selection};
use crate::{Code, Failure, Result, Stream};

const MAX_BYTES: usize = 4096;
const MAX_SUBSTRINGS: usize = 32;
/// Enough for a question in prose.
const MAX_WORD_TERMS: usize = 64;

#[derive(Clone)]
pub enum Text {
    Substrings(Vec<String>),
    Words(Query),
}

impl Text {
    pub fn parse(stream: &Stream, given: &str, is_any: bool) -> Result<Self> {
        let too_large =
            |what: String| Failure::new(Code::TooLarge, format!("`text` has more than {what}"), "shorten it");
        if given.len() > MAX_BYTES {
            return Err(too_large(format!("{MAX_BYTES} bytes")));
        }
        let text = match &stream.schema().layout.words {
            Some(words) => Self::Words(Query::parse(words.analyzer(), given, is_any)),
            None => Self::Substrings(substrings::terms(given)),
        };
        let (wanted, excluded, limit) = match &text {
            Self::Substrings(terms) => (terms.len(), 0, MAX_SUBSTRINGS),
            Self::Words(query) => (query.wanted.len(), query.excluded.len(), MAX_WORD_TERMS),
        };
        match wanted {
            0 => Err(Failure::invalid(
                "`text` has no word to find",
                "give one that is not excluded, or leave `text` out",
            )),
            _ if wanted + excluded > limit => Err(too_large(format!("{limit} words and phrases"))),
            _ => Ok(text),
        }
    }

    pub fn matches(&self, text: &str) -> Matches {
        match self {
            Self::Substrings(terms) => substrings::matches(terms, text),
            Self::Words(query) => query.matches(text),
        }
    }
}

/// One condition from one for each term.
pub fn all_or_any(conditions: &[String], is_any: bool) -> String {
    format!("({})", conditions.join(if is_any { " OR " } else { " AND " }))
}

impl Rows<'_> {
    pub async fn matching(&self, text: &Text, is_any: bool, limit: usize) -> Result<Vec<Candidate>> {
        let reads = self.scope.stream().search.text.iter().map(|text| text.field.clone()).collect();
        let selection = Selection { reads, limit, ..self.everything() };
        self.select(match text {
            Text::Substrings(terms) => self.with_substrings(terms, is_any, selection)?,
            Text::Words(query) => self.with_words(query, is_any, selection).await?,
        })
        .await
    }

    /// The score uses nothing but the row, so that it holds still at a pin and says nothing of other scopes.
    fn with_substrings(&self, terms: &[String], is_any: bool, mut selection: Selection) -> Result<Selection> {
        let (stream, has_phrase) = (self.scope.stream(), terms.iter().any(|term| term.contains(' ')));
        for (place, text) in stream.search.text.iter().enumerate() {
            let folded = folded(stream.field(&text.field)?.1, has_phrase);
            selection.aliases.push(format!("{folded} AS _x__text{place}"));
        }
        let (mut shares, mut conditions) = (Vec::new(), Vec::new());
        for term in terms {
            let term = format!("upperUTF8({})", selection.parameters.bytes(term.as_bytes()));
            let mut occurs = Vec::new();
            for (place, text) in stream.search.text.iter().enumerate() {
                let count = format!("countSubstrings(_x__text{place}, {term})");
                // As in BM25, repeats add less and less, and count for less in a long text.
                shares.push(format!(
                    "{} * {count} / ({count} + 1 + length(_x__text{place}) / 1000)",
                    text.weight
                ));
                occurs.push(format!("position(_x__text{place}, {term}) > 0"));
            }
            conditions.push(all_or_any(&occurs, true));
        }
        selection.conditions.push(all_or_any(&conditions, is_any));
        Ok(Selection { score: Some(format!("arraySum([{}])", shares.join(", "))), ..selection })
    }
}

/// A column as terms are compared with it. Upper case also unites ß with ss, and the two forms of sigma.
fn folded(column: &Column, has_phrase: bool) -> String {
    let field = ident(&column.field);
    // The separator is not white space, so a phrase does not run from one element into the next.
    let text = if column.is_scalar() {
        format!("ifNull({field}, '')")
    } else {
        format!("arrayStringConcat({field}, char(31))")
    };
    if has_phrase {
        format!("upperUTF8(replaceRegexpAll({text}, '[\\\\s\\\\pZ]{{2,}}|[^\\\\S ]|[^\\\\PZ ]', ' '))")
    } else {
        format!("upperUTF8({text})")
    }
}
