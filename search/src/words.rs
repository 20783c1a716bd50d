//! Matches the stored words, and ranks by BM25. One query counts the scope's rows, and the next scores them.

use serde::Deserialize;
use tidemark_schemas::clickhouse::{derived, ident, merged};
use tidemark_schemas::derived::Words;
use tidemark_text::bm25::{B, K1, rarity};
use tidemark_text::{Query, Term};

use crate::Result;
use crate::parameters::Parameters;
use crate::query::{Rows, Selection};
use crate::text::all_or_any;

/// Without the second, an index could pass over a row's newest version and show an older one.
const WITH_INDEXES: &str = "SETTINGS use_skip_indexes_if_final = 1, use_skip_indexes_if_final_exact_mode = 1";
/// Stands in for a column's average where the scope's rows may not be counted.
const USUAL_LENGTH: f64 = 100.0;

/// No column of a table has one of these names.
#[derive(Deserialize)]
struct Counts {
    #[serde(rename = "_x__rows")]
    rows: u64,
    /// For each column.
    #[serde(rename = "_x__words")]
    words: Vec<u64>,
    /// The rows that have each term.
    #[serde(rename = "_x__matching")]
    matching: Vec<u64>,
}

struct Statistics {
    average_lengths: Vec<f64>,
    rarities: Vec<f64>,
}

/// A term's expressions.
struct Sought {
    /// Whether any column has it.
    occurs: String,
    /// A condition for the index, which holds wherever the term occurs.
    indexed: Option<String>,
    /// How often each column has it.
    counts: Vec<String>,
}

impl Rows<'_> {
    fn fields(&self) -> impl Iterator<Item = &str> {
        self.scope.stream().search.text.iter().map(|text| text.field.as_str())
    }

    /// The history has no index.
    fn may_use_text_indexes(&self) -> bool {
        let table = &self.scope.stream().table;
        let (schema, dialect) = (table.schema(), table.layout().dialect());
        let indexes = derived::text_indexes(schema, dialect);
        self.at.is_none()
            && dialect.skips_exactly
            && !merged::is_unsafe_to_split(schema)
            && !indexes.is_empty()
            && indexes.iter().all(|index| table.has_index(index))
    }

    fn seek(&self, term: &Term, parameters: &mut Parameters, has_indexes: bool) -> Sought {
        let words = self.scope.stream().schema().layout.words.as_ref();
        let in_stems = parameters.bind("String", term.in_stems());
        let in_forms = term.in_forms().map(|start| parameters.bind("String", start)).zip(words);
        let each_column = |function: &str, either: &str| -> Vec<String> {
            let of_field = |field| {
                let of_stems = format!("{function}({}, {in_stems})", ident(&Words::stems(field)));
                match &in_forms {
                    Some((start, words)) => {
                        format!("{either}({of_stems}, {function}({}, {start}))", ident(&words.forms(field)))
                    }
                    None => of_stems,
                }
            };
            self.fields().map(of_field).collect()
        };
        // A longer word is likely to be rarer.
        let longest =
            term.stems().iter().max_by_key(|stem| stem.len()).filter(|_| has_indexes && in_forms.is_none());
        let indexed = longest.map(|stem| {
            let stem = parameters.bind("String", stem.clone());
            let has_token = |field| format!("hasToken({}, {stem})", ident(&Words::stems(field)));
            all_or_any(&self.fields().map(has_token).collect::<Vec<_>>(), true)
        });
        let occurs = match &indexed {
            Some(indexed) if term.stems().len() == 1 => indexed.clone(),
            _ => format!("({} > 0)", each_column("position", "plus").join(" + ")),
        };
        Sought { occurs, indexed, counts: each_column("countSubstrings", "greatest") }
    }

    /// Of the scope's live rows at the pin, so that a score neither tells of another scope nor changes at a pin. Where policies
    /// hide some of those rows, it would tell which words they have, so nothing is counted.
    async fn statistics(&self, terms: &[Term], has_indexes: bool) -> Result<Statistics> {
        if self.scope.stream().has_policies() {
            let average_lengths = self.fields().map(|_| USUAL_LENGTH).collect();
            return Ok(Statistics { average_lengths, rarities: vec![1.0; terms.len()] });
        }
        let mut selection = Selection { settings: has_indexes.then_some(WITH_INDEXES), ..self.everything() };
        let sought: Vec<_> =
            terms.iter().map(|term| self.seek(term, &mut selection.parameters, has_indexes)).collect();
        let lengths: Vec<_> = self.fields().map(|field| ident(&Words::length(field))).collect();
        let mut indexed: Vec<_> = sought.iter().filter_map(|term| term.indexed.clone()).collect();
        if !indexed.is_empty() {
            // It holds for every row. ClickHouse answers `hasToken` from the index only if WHERE has it among ANDs and ORs.
            indexed.push(format!("{} >= 0", lengths[0]));
            selection.conditions.push(all_or_any(&indexed, true));
        }
        let aggregates = format!(
            "count() AS _x__rows, [{}] AS _x__words, [{}] AS _x__matching",
            lengths.iter().map(|length| format!("sum({length})")).collect::<Vec<_>>().join(", "),
            sought.iter().map(|term| format!("countIf({})", term.occurs)).collect::<Vec<_>>().join(", ")
        );
        let Counts { rows, words, matching } = self.aggregate(&aggregates, selection).await?;
        Ok(Statistics {
            average_lengths: words.iter().map(|words| (*words).max(1) as f64 / rows.max(1) as f64).collect(),
            rarities: matching.iter().map(|matching| rarity(rows, *matching)).collect(),
        })
    }

    pub async fn with_words(
        &self,
        query: &Query,
        is_any: bool,
        mut selection: Selection,
    ) -> Result<Selection> {
        let has_indexes = self.may_use_text_indexes();
        let Statistics { average_lengths, rarities } = self.statistics(&query.wanted, has_indexes).await?;
        let Selection { parameters, aliases, conditions, .. } = &mut selection;
        for (place, (text, average)) in
            self.scope.stream().search.text.iter().zip(average_lengths).enumerate()
        {
            let length = ident(&Words::length(&text.field));
            aliases.push(format!(
                "{:?} / ({:?} + {:?} * {length}) AS _x__weight{place}",
                text.weight,
                1.0 - B,
                B / average
            ));
        }
        let (mut shares, mut wanted) = (Vec::new(), Vec::new());
        for (term, rarity) in query.wanted.iter().zip(rarities) {
            let Sought { occurs, indexed, counts } = self.seek(term, parameters, has_indexes);
            let counts: Vec<_> = counts
                .iter()
                .enumerate()
                .map(|(place, count)| format!("{count} * _x__weight{place}"))
                .collect();
            // rarity × (K1 + 1) × count / (count + K1), with the count written once. Dividing by a count of 0 gives a share of 0.
            shares.push(format!("{:?} / (1 + {K1:?} / ({}))", rarity * (K1 + 1.0), counts.join(" + ")));
            wanted.push(match indexed.filter(|indexed| *indexed != occurs) {
                Some(indexed) => format!("({indexed} AND {occurs})"),
                None => occurs,
            });
        }
        conditions.push(all_or_any(&wanted, is_any));
        conditions.extend(
            query.excluded.iter().map(|term| format!("NOT {}", self.seek(term, parameters, false).occurs)),
        );
        Ok(Selection {
            score: Some(shares.join(" + ")),
            settings: has_indexes.then_some(WITH_INDEXES),
            ..selection
        })
    }
}
