//! What a table stores beside its rows for search. It is part of the layout, so a change to it is a rebuild.

use serde::{Deserialize, Serialize};
use tidemark_text::Analyzer;

use crate::binding::{Binding, Problem};
use crate::spec::{Matching, SearchSpec};

/// The words of some text columns, which the sink works out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Words {
    pub language: Option<String>,
    /// Sorted.
    pub fields: Vec<String>,
}

/// A vector column at unit length, for ClickHouse's index.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directions {
    pub field: String,
    pub dimensions: usize,
}

impl Words {
    pub fn analyzer(&self) -> Analyzer {
        self.language.as_deref().and_then(Analyzer::of_language).unwrap_or_default()
    }

    /// The column with a field's [`tidemark_text::Stored::stems`].
    pub fn stems(field: &str) -> String {
        format!("_x__stems_{field}")
    }

    /// The same for its forms. Without a language they are the stems.
    pub fn forms(&self, field: &str) -> String {
        if self.language.is_some() { format!("_x__forms_{field}") } else { Self::stems(field) }
    }

    /// The same for how many words it has, which ClickHouse works out.
    pub fn length(field: &str) -> String {
        format!("_x__length_{field}")
    }

    /// Those that follow a row's marks in an insert.
    pub fn inserted(&self) -> Vec<String> {
        let mut columns: Vec<_> =
            self.fields.iter().flat_map(|field| [Self::stems(field), self.forms(field)]).collect();
        columns.dedup();
        columns
    }
}

impl Directions {
    pub const COLUMN: &str = "_x__direction";
}

impl Binding {
    /// A column that the stream does not carry is left out, and [`crate::serving`] refuses it.
    fn field_named(&self, name: &str) -> Option<String> {
        self.column_named("", name, "", |_| true).ok().map(|column| column.field.clone())
    }

    pub(crate) fn words(&self, search: &SearchSpec) -> Result<Option<Words>, Problem> {
        let analyzer = match (search.matching, &search.language) {
            (Matching::Substring, None) => return Ok(None),
            (Matching::Substring, Some(_)) => {
                return Err(Problem::new(
                    "`search.language` is set, and substrings have none",
                    "add `match = \"words\"`, or remove it",
                ));
            }
            (Matching::Words, None) => Analyzer::default(),
            (Matching::Words, Some(language)) => Analyzer::of_language(language).ok_or_else(|| {
                let known: Vec<_> = Analyzer::languages().collect();
                Problem::new(
                    format!("`search.language` is {language:?}, which has no stemmer"),
                    format!(
                        "leave it out, as for Chinese, Japanese and Korean, or choose among [{}]",
                        known.join(", ")
                    ),
                )
            })?,
        };
        let mut fields: Vec<_> = search.text.iter().filter_map(|name| self.field_named(name)).collect();
        fields.sort();
        fields.dedup();
        let language = analyzer.language().map(str::to_owned);
        Ok((!fields.is_empty()).then_some(Words { language, fields }))
    }

    pub(crate) fn directions(&self, search: &SearchSpec) -> Result<Option<Directions>, Problem> {
        match (search.vector_index, &search.vector, search.dimensions) {
            (false, ..) => Ok(None),
            (true, Some(name), Some(dimensions)) => {
                Ok(self.field_named(name).map(|field| Directions { field, dimensions }))
            }
            _ => Err(Problem::new(
                "`search.vector_index` needs `vector` and `dimensions`",
                "set them, or remove it",
            )),
        }
    }
}
