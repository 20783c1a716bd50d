//! Conditions on further columns. They are joined to the scope with AND, so they can only narrow it.

use serde_json::Value as Json;
use tidemark_schemas::casts::Cast;
use tidemark_schemas::clickhouse::casts::any;
use tidemark_schemas::clickhouse::dialect::Dialect;
use tidemark_schemas::clickhouse::ident;
use tidemark_schemas::stream::Column;
use tidemark_schemas::value::{Value, value_of};

use crate::error::quoted;
use crate::parameters::Parameters;
use crate::range::Range;
use crate::{Code, Failure, Object, Result, Stream};

const MAX_VALUES: usize = 200;
const MAX_VALUE_BYTES: usize = 8 << 10;

/// The column has one of the values or lies within the range. Of an array, one element does.
#[derive(Clone, Debug)]
pub struct Filter {
    pub column: Column,
    /// `None` is NULL.
    values: Vec<Option<Value<'static>>>,
    /// In place of values.
    range: Option<Range>,
    /// The field that is NULL when the column is. For an array, that is its shape.
    nullable: String,
    cast: Option<Cast>,
}

impl Filter {
    pub fn parse_all(stream: &Stream, given: &Object) -> Result<Vec<Self>> {
        let filters: Vec<_> =
            given.iter().map(|(name, json)| Self::parse(stream, name, json)).collect::<Result<_>>()?;
        if filters.iter().map(|filter| filter.values.len()).sum::<usize>() > MAX_VALUES {
            let mend = format!("give at most {MAX_VALUES}");
            return Err(Failure::new(Code::TooLarge, "the filters have too many values", mend));
        }
        Ok(filters)
    }

    fn parse(stream: &Stream, name: &str, json: &Json) -> Result<Self> {
        let is_offered =
            |column: &&Column| !column.is_shape && stream.search.vector.as_ref() != Some(&column.field);
        let offered = || stream.schema().columns().filter(is_offered);
        let column = offered().find(|column| column.name == name).ok_or_else(|| {
            let names: Vec<_> = offered().map(|column| column.name.as_str()).collect();
            let cause = format!("there is no column {} to filter on", quoted(name));
            Failure::invalid(cause, format!("choose among: {}", names.join(", ")))
        })?;
        let shape =
            stream.schema().columns().find(|other| other.is_shape && other.attribute == column.attribute);
        let labels = stream.search.labels.get(&column.field);
        let value = |json: &Json| match (json.as_str(), labels) {
            _ if json.is_null() && (column.is_scalar() || shape.is_some()) => Ok(None),
            (Some(text), _) if text.len() > MAX_VALUE_BYTES => {
                let mend = format!("keep it within {MAX_VALUE_BYTES} bytes");
                Err(Failure::new(
                    Code::TooLarge,
                    format!("a value of the filter on {name:?} is too long"),
                    mend,
                ))
            }
            (text, Some(labels)) if !labels.iter().any(|label| Some(label.as_str()) == text) => {
                Err(Failure::invalid(
                    format!("the filter on {name:?} has a value that its enum does not"),
                    format!("choose among: {}", labels.join(", ")),
                ))
            }
            _ => value_of(json, column.kind()).map(Some).ok_or_else(|| {
                let mend = format!("give a {}, or a list of them", Dialect::NEWEST.name_of(column.kind()));
                Failure::invalid(format!("the filter on {name:?} has a value that is not of its type"), mend)
            }),
        };
        let cast = stream.schema().serving.casts.get(&column.field).cloned();
        let (values, range) = match json {
            Json::Object(bounds) => (Vec::new(), Some(Range::parse(column, cast.as_ref(), bounds)?)),
            Json::Array(values) => (values.iter().map(value).collect::<Result<_>>()?, None),
            one => (vec![value(one)?], None),
        };
        Ok(Self {
            column: column.clone(),
            values,
            range,
            cast,
            nullable: shape.unwrap_or(column).field.clone(),
        })
    }

    /// An empty list of values matches nothing.
    pub fn predicate(&self, parameters: &mut Parameters) -> String {
        let (field, kind) = (ident(&self.column.field), self.column.kind());
        if let Some(range) = &self.range {
            return range.predicate(&self.column, self.cast.as_ref(), parameters);
        }
        let matches = |value: &Option<Value<'_>>| {
            let Some(value) = value else { return format!(" OR isNull({})", ident(&self.nullable)) };
            let given = parameters.value(value, kind);
            match &self.cast {
                Some(cast) => {
                    format!(" OR {}", any(self.column.column_type, &field, |text| cast.equals(text, &given)))
                }
                None if self.column.is_scalar() => format!(" OR {field} = {given}"),
                None => format!(" OR has({field}, {given})"),
            }
        };
        format!("(0{})", self.values.iter().map(matches).collect::<String>())
    }
}
