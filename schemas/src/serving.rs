//! How a stream is read: its history, its views' types and comments, the columns that make a row absent, and those that are searched.
//!
//! This is part of the stream's schema, so the sink and a reader learn it without PostgreSQL. Columns are given
//! by field, which a rename does not change.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::absence::{check_soft_delete, expiry_zone};
use crate::archive::Archived;
use crate::binding::{Binding, Problem};
use crate::casts::Cast;
use crate::spec::SearchSpec;
use crate::stream::Column;
use crate::types::{ColumnType, Kind};
use crate::value::Value;

/// A query's vector is bound as text, and ClickHouse takes 128 KiB for a parameter.
pub const MAX_DIMENSIONS: usize = 4096;
/// Of all the columns' comments together, since a schema has to fit a Kafka record.
const MAX_COMMENT_BYTES: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Serving {
    #[serde(with = "humantime_serde")]
    pub pin_retention: Option<Duration>,
    pub soft_delete: Option<String>,
    pub expiry: Option<String>,
    /// `None` for UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expiry_zone: Option<String>,
    pub search: Option<Search>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub clamp_dates: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub casts: BTreeMap<String, Cast>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub comments: BTreeMap<String, String>,
    /// `archive` is set. With the table dropped, all of its rows may exist only in the copy.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_archiving: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub archive: Vec<Archived>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Search {
    pub scope: Vec<ScopeField>,
    pub wildcards: Vec<String>,
    pub text: Vec<TextField>,
    pub vector: Option<String>,
    pub dimensions: Option<usize>,
    pub space: Option<String>,
    pub version: Option<String>,
    pub temporary: Option<String>,
    /// The labels of each enum column.
    pub labels: BTreeMap<String, Vec<String>>,
    pub guard: bool,
    /// Row-level security has to be applied, which only the guard can do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_policies: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScopeField {
    pub field: String,
    pub default: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TextField {
    pub field: String,
    pub weight: f32,
}

/// A weight that is not finite is refused.
impl Eq for TextField {}

impl Serving {
    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }

    /// Ties the specification's column names to the binding's columns.
    pub(crate) fn resolve(binding: &Binding) -> Result<Self, Problem> {
        let (spec, columns) = (&binding.spec, Columns(binding));
        if spec.pin_retention.is_some_and(|retention| retention < Duration::from_secs(1)) {
            return Err(Problem::new("`pin_retention` is below a second", "raise it, or leave it out"));
        }
        let is_moment = |column: &Column| {
            column.is_scalar() && matches!(column.kind(), Kind::Timestamp | Kind::TimestampTz)
        };
        let clamped = |name: &String| {
            let column = binding
                .column_named("clamp_dates", name, "a date or a timestamp", |c| c.kind().has_year())?;
            Ok::<_, Problem>(column.field.clone())
        };
        let soft_delete =
            columns.optional("soft_delete", &spec.soft_delete, "a single value", Column::is_scalar)?;
        check_soft_delete(spec, binding.attribute_of(soft_delete.as_ref()))?;
        let expiry = columns.optional("expiry", &spec.expiry, "a timestamp", is_moment)?;
        Ok(Self {
            clamp_dates: spec.clamp_dates.iter().map(clamped).collect::<Result<_, _>>()?,
            casts: binding.casts(),
            comment: binding
                .source
                .relation()
                .comment
                .clone()
                .or_else(|| binding.source.table.comment.clone()),
            comments: columns.comments(),
            is_archiving: spec.archives(),
            archive: binding.schema.serving.archive.clone(),
            pin_retention: spec.pin_retention,
            soft_delete,
            expiry_zone: expiry_zone(binding, binding.attribute_of(expiry.as_ref()))?,
            expiry,
            search: spec.search.as_ref().map(|search| columns.search(search)).transpose()?,
        })
    }
}

impl Binding {
    /// The column that `setting` names, which has to be what is `wanted`.
    pub(crate) fn column_named(
        &self,
        setting: &str,
        name: &str,
        wanted: &str,
        fits: impl Fn(&Column) -> bool,
    ) -> Result<&Column, Problem> {
        let carried = || self.schema.columns().filter(|column| !column.is_shape && column.attribute > 0);
        carried().find(|column| column.name == name && fits(column)).ok_or_else(|| {
            let flaw = match carried().any(|column| column.name == name) {
                true => format!("is not {wanted}"),
                false => "the stream does not carry".to_owned(),
            };
            let fitting: Vec<_> = carried().filter(|column| fits(column)).map(|c| c.name.as_str()).collect();
            Problem::new(
                format!("`{setting}` names column {name:?}, which {flaw}"),
                format!("remove it or choose among [{}], then run `tidemark init`", fitting.join(", ")),
            )
        })
    }
}

struct Columns<'a>(&'a Binding);

impl Columns<'_> {
    /// A view's column that has none takes that of the table's column of its name.
    fn comments(&self) -> BTreeMap<String, String> {
        let comment = |column: &Column| {
            let attribute = self.0.attribute(column);
            let of_table = || self.0.source.table.column(&attribute.name)?.comment.clone();
            Some((column.field.clone(), attribute.comment.clone().or_else(of_table)?))
        };
        let mut bytes = 0;
        let fits = |(_, comment): &(String, String)| {
            bytes += comment.len();
            bytes <= MAX_COMMENT_BYTES
        };
        self.0
            .schema
            .columns()
            .filter(|column| !column.is_shape)
            .filter_map(comment)
            .take_while(fits)
            .collect()
    }

    fn optional(
        &self,
        setting: &str,
        name: &Option<String>,
        wanted: &str,
        fits: impl Fn(&Column) -> bool,
    ) -> Result<Option<String>, Problem> {
        name.as_ref()
            .map(|name| Ok(self.0.column_named(setting, name, wanted, fits)?.field.clone()))
            .transpose()
    }

    fn search(&self, spec: &SearchSpec) -> Result<Search, Problem> {
        check_references(spec)?;
        let is_text = |column: &Column| column.kind() == Kind::Text;
        let text = |name: &String| {
            let field = self.0.column_named("search.text", name, "text", is_text)?.field.clone();
            Ok(TextField { field, weight: spec.weights.get(name).copied().unwrap_or(1.0) })
        };
        let is_vector =
            |column: &Column| !column.is_scalar() && matches!(column.kind(), Kind::Float32 | Kind::Float64);
        let is_flag = |column: &Column| column.is_scalar() && column.kind() == Kind::Bool;
        let labels = |column: &Column| {
            let labels = self.0.attribute(column).enum_labels.clone().filter(|_| !column.is_shape)?;
            Some((column.field.clone(), labels))
        };
        self.check_dimensions(spec)?;
        Ok(Search {
            scope: spec.scope.iter().map(|name| self.scope(spec, name)).collect::<Result<_, _>>()?,
            wildcards: spec.wildcards.clone(),
            text: spec.text.iter().map(text).collect::<Result<_, Problem>>()?,
            vector: self.optional("search.vector", &spec.vector, "a vector or a real[]", is_vector)?,
            dimensions: spec.dimensions,
            space: spec.space.clone(),
            version: self.optional("search.version", &spec.version, "a single value", Column::is_scalar)?,
            temporary: self.optional("search.temporary", &spec.temporary, "boolean", is_flag)?,
            labels: self.0.schema.columns().filter_map(labels).collect(),
            guard: spec.guard,
            has_policies: !spec.ignore_policies && self.0.source.secured_tables().next().is_some(),
        })
    }

    /// With other `dimensions` than a `vector(n)` has, no search could find a row.
    fn check_dimensions(&self, spec: &SearchSpec) -> Result<(), Problem> {
        let is_named = |column: &&Column| {
            spec.vector.as_ref() == Some(&column.name) && column.column_type == ColumnType::Vector
        };
        let declared = self.0.schema.columns().find(is_named).and_then(|column| {
            self.0.attribute(column).declared.strip_suffix(')')?.rsplit_once('(')?.1.parse::<usize>().ok()
        });
        match (spec.dimensions, declared) {
            (Some(given), Some(declared)) if given != declared => Err(Problem::new(
                format!("`search.dimensions` is {given}, and the column is a vector({declared})"),
                "correct it, then run `tidemark init`",
            )),
            _ => Ok(()),
        }
    }

    /// Only a key column will do: a row that changes owner then leaves a tombstone in its old scope.
    fn scope(&self, spec: &SearchSpec, name: &str) -> Result<ScopeField, Problem> {
        let is_key = |column: &Column| self.0.schema.key.contains(column);
        let column = self.0.column_named("search.scope", name, "part of the key", is_key)?;
        let default = spec.defaults.get(name).cloned();
        let is_unfit = |text: &String| {
            text.is_empty()
                || spec.wildcards.contains(text)
                || Value::from_text(text, column.kind()).is_none()
        };
        if default.as_ref().is_some_and(is_unfit) {
            return Err(Problem::new(
                format!("the default for scope column {name:?} is empty, a wildcard, or not of its type"),
                "correct `search.defaults`",
            ));
        }
        Ok(ScopeField { field: column.field.clone(), default })
    }
}

fn check_references(spec: &SearchSpec) -> Result<(), Problem> {
    let stray = |setting: &str, name: &String, list: &str| {
        Problem::new(
            format!("`search.{setting}` names column {name:?}, which is not in `search.{list}`"),
            "add it there, or remove it",
        )
    };
    if let Some(name) = spec.defaults.keys().find(|name| !spec.scope.contains(name)) {
        return Err(stray("defaults", name, "scope"));
    }
    if let Some(name) = spec.guard_settings.values().find(|name| !spec.scope.contains(name)) {
        return Err(stray("guard_settings", name, "scope"));
    }
    if let Some(name) = spec.weights.keys().find(|name| !spec.text.contains(name)) {
        return Err(stray("weights", name, "text"));
    }
    // PostgreSQL's own settings have no dot, and a caller's scope must not reach one such as `role`.
    if let Some(name) = spec.guard_settings.keys().find(|name| !name.contains('.')) {
        return Err(Problem::new(
            format!("`search.guard_settings` has {name:?}, which is not an application's own setting"),
            "give it a prefix, as in \"app.tenant_id\"",
        ));
    }
    if spec.weights.values().any(|weight| !(weight.is_finite() && *weight > 0.0)) {
        return Err(Problem::new(
            "a weight in `search.weights` is not a positive number below 1e38",
            "correct it",
        ));
    }
    if spec.dimensions.is_some_and(|dimensions| !(1..=MAX_DIMENSIONS).contains(&dimensions)) {
        let mend = format!("choose between 1 and {MAX_DIMENSIONS}");
        return Err(Problem::new("`search.dimensions` is out of range", mend));
    }
    Ok(())
}
