//! `[[tables]]`: which tables a pattern matches, and the stream that it makes of each.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::binding::Problem;
use crate::names::stream_name;
use crate::postgres::{ident, qualified};
use crate::spec::{Matched, StreamSpec};

/// For one name. In quotes it is exact. Otherwise `*` and `?` are wildcards, and case does not count.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamePattern {
    pub text: String,
    is_quoted: bool,
}

impl NamePattern {
    pub fn matches(&self, name: &str) -> bool {
        if self.is_quoted {
            self.text == name
        } else {
            WildMatch::new_case_insensitive(&self.text).matches(name)
        }
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&if self.is_quoted { ident(&self.text) } else { self.text.clone() })
    }
}

/// Names with dots between them. Those that it leaves out on the left can be anything.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(Vec<NamePattern>);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut is_inside = false;
        let parts = text.split(|c| {
            is_inside ^= c == '"';
            c == '.' && !is_inside
        });
        let part = |part: &str| {
            let quoted = part.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
            let text = quoted.map_or(part.to_owned(), |inside| inside.replace("\"\"", "\""));
            let is_sound = quoted.map_or(!part.contains('"'), |_| ident(&text) == part);
            (is_sound && !text.is_empty()).then_some(NamePattern { text, is_quoted: quoted.is_some() })
        };
        let parts = parts.map(str::trim).map(part).collect::<Option<_>>();
        parts
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a pattern such as public.* or \"My Schema\".log_*"))
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(NamePattern::to_string).collect::<Vec<_>>().join("."))
    }
}

fn all_match(parts: &[NamePattern], table: &Candidate) -> bool {
    parts.len() <= 2
        && parts.iter().rev().zip([&table.name, &table.schema]).all(|(part, name)| part.matches(name))
}

impl Pattern {
    pub fn matches(&self, table: &Candidate) -> bool {
        all_match(&self.0, table)
    }

    pub fn last(&self) -> &NamePattern {
        self.0.last().expect("splitting a text gives a part")
    }

    /// Its last part, for a column, if the others match the table.
    pub fn of_columns(&self, table: &Candidate) -> Option<&NamePattern> {
        all_match(&self.0[..self.0.len() - 1], table).then(|| self.last())
    }
}

/// A table that a pattern can match.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Candidate {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub is_partitioned: bool,
    pub columns: Vec<String>,
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

/// `docs/whole-database.md` explains each key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct TablesSpec {
    pub include: Vec<Pattern>,
    pub except: Vec<Pattern>,
    pub prefix: String,
    pub exclude: Vec<Pattern>,
    #[serde(rename = "where")]
    pub filter: Option<String>,
    pub topic: Option<String>,
    pub archive: Option<bool>,
    #[serde(with = "humantime_serde")]
    pub pin_retention: Option<Duration>,
    pub soft_delete: Option<String>,
    pub deleted_values: Option<Vec<String>>,
    pub live_values: Option<Vec<String>>,
    pub expiry: Option<String>,
    pub expiry_zone: Option<String>,
    pub clamp_dates: Vec<String>,
}

impl TablesSpec {
    pub fn matches(&self, table: &Candidate) -> bool {
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(table));
        any(&self.include) && !any(&self.except)
    }

    pub fn name_of(&self, table: &Candidate) -> String {
        stream_name(&format!("{}{}", self.prefix, table.name))
    }

    /// The stream for a table that it matches. A `[[stream]]` wins key by key, so that one which is added for a
    /// layout does not undo an `exclude`, a `where` or an `archive`.
    pub fn stream(&self, table: &Candidate, named: Option<&StreamSpec>) -> StreamSpec {
        let mut spec = named.cloned().unwrap_or_else(|| StreamSpec {
            name: self.name_of(table),
            table: qualified(&table.schema, &table.name),
            ..StreamSpec::default()
        });
        let exclude: Vec<_> = self.exclude.iter().filter_map(|it| it.of_columns(table)).cloned().collect();
        let is_carried = |name: &&String| {
            table.columns.contains(name)
                && !exclude.iter().any(|pattern| pattern.matches(name))
                && named.is_none_or(|it| {
                    !it.exclude.contains(name) && it.columns.as_ref().is_none_or(|all| all.contains(name))
                })
        };
        // A marker that is left out is refused later, and not passed over.
        let has = |name: &&String| table.columns.contains(name);
        if let (None, Some(marker)) = (&spec.soft_delete, self.soft_delete.as_ref().filter(has)) {
            spec.soft_delete = Some(marker.clone());
            if spec.deleted_values.is_none() && spec.live_values.is_none() {
                (spec.deleted_values, spec.live_values) =
                    (self.deleted_values.clone(), self.live_values.clone());
            }
        }
        if let (None, Some(expiry)) = (&spec.expiry, self.expiry.as_ref().filter(has)) {
            (spec.expiry, spec.expiry_zone) =
                (Some(expiry.clone()), spec.expiry_zone.or(self.expiry_zone.clone()));
        }
        if spec.clamp_dates.is_empty() {
            spec.clamp_dates = self.clamp_dates.iter().filter(is_carried).cloned().collect();
        }
        spec.filter = spec.filter.or(self.filter.clone());
        spec.topic = spec.topic.or(self.topic.clone());
        spec.archive = spec.archive.or(self.archive.filter(|_| table.is_partitioned));
        spec.pin_retention = spec.pin_retention.or(self.pin_retention);
        spec.matched = Some(Matched { is_implied: named.is_none(), exclude });
        spec
    }
}

/// The one of `patterns` that matches the table. Two would leave open whose `exclude` holds.
pub fn matching<'a>(
    patterns: &'a [TablesSpec],
    table: &Candidate,
) -> Result<Option<&'a TablesSpec>, Problem> {
    let mut matching = patterns.iter().filter(|tables| tables.matches(table));
    match (matching.next(), matching.next()) {
        (first, None) => Ok(first),
        _ => Err(Problem::new(
            format!("two [[tables]] match {table}"),
            "add it to the `except` of one of them",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, schema: &str, name: &str) -> bool {
        let table = Candidate { schema: schema.to_owned(), name: name.to_owned(), ..Candidate::default() };
        let pattern = Pattern::try_from(pattern.to_owned()).unwrap();
        assert_eq!(Pattern::try_from(pattern.to_string()).as_ref(), Ok(&pattern));
        pattern.matches(&table)
    }

    #[test]
    fn quotes_are_exact_and_a_schema_may_be_left_out() {
        assert!(matches("public.*", "public", "a.b") && !matches("public.*", "other", "a"));
        assert!(matches("log_?", "any", "LOG_1") && !matches("log_?", "any", "log_12"));
        assert!(matches(r#""a.b" . "x""*""#, "a.b", "x\"*") && !matches(r#""x*""#, "a", "xy"));
        assert!(!matches(r#""users""#, "a", "Users") && !matches("db.a.b", "a", "b"));
        for bad in ["", "a.", "\"a", "a\"b\"", "\"\"", r#""a"b"c""#] {
            assert!(Pattern::try_from(bad.to_owned()).is_err(), "{bad}");
        }
    }
}
